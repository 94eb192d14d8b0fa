//! Gives each of Mosquitto's records its place among KeelMQ's sessions and messages.

use foldhash::HashSet;
use keelmq::{Config, config};
use keelmq_protocol::{Filter, Lift, PacketId, QoS, TENANT_PREFIX, Terms, matches};
use keelmq_session::link::{SESSION_PREFIX, session_id, state_message, state_topic};
use keelmq_storage::ids::QueueKey;
use keelmq_storage::import::{Import, NewSession};
use keelmq_storage::message::Message;
use keelmq_storage::session::{self, Subscription, Will};
use keelmq_storage::time::Timestamp;

use super::bridges::{self, BridgeIds, LOCAL_PREFIX};
use super::deliveries::{Begun, InFlight};
use super::error::{Cause, Place};
use super::messages::{Messages, Mounted, timestamp};
use super::owners::Owners;
use super::progress::Progress;
use super::record::{self, Client, Delivery, Handshake, MessageId, Record, WillDelay};
use super::report::Report;
use super::store::Store;
use super::tenants::{Tenant, Tenants};

const NO_CLIENT: &str = "a record belongs to a client that is not stored";
const NOT_MOUNTED: &str = "left out a subscription or a message of a tenant's session, since it is \
    not under the mount point; if that is not TENANT/, import again with --mount-point TENANT=PREFIX";
const NO_MESSAGE: &str = "a record refers to a message that is not stored";

/// What decides where a record goes.
pub struct Destinations<'a> {
    pub config: &'a Config,
    pub bridges: &'a BridgeIds<'a>,
    pub tenants: &'a Tenants,
    pub owners: Owners,
}

pub struct Transfer<'a> {
    store: &'a dyn Store,
    import: &'a mut Import,
    config: &'a Config,
    bridges: &'a BridgeIds<'a>,
    tenants: &'a Tenants,
    messages: Messages<'a>,
    owners: Owners,
    date: Timestamp,
    /// The client ids of the sessions that are left out.
    left_out: HashSet<Box<str>>,
    /// The sessions whose deliveries have been seen, and the last of those.
    filled: HashSet<QueueKey>,
    queue: Option<OpenQueue<'a>>,
    /// The subscriptions that Mosquitto has stored for bridges.
    bridge_filters: HashSet<(QueueKey, Box<str>)>,
    report: Report,
}

#[derive(Clone, Copy)]
struct Session<'a> {
    key: QueueKey,
    bridge: Option<&'a config::Bridge>,
    tenant: Option<&'a Tenant>,
}

/// The queue that is being filled.
struct OpenQueue<'a> {
    session: Session<'a>,
    /// `None` once they are stored.
    in_flight: Option<InFlight>,
}

impl<'a> Transfer<'a> {
    pub fn new(
        store: &'a dyn Store,
        import: &'a mut Import,
        Destinations { config, bridges, tenants, owners }: Destinations<'a>,
        date: Timestamp,
        report: Report,
    ) -> Result<Self, Cause> {
        let messages = Messages::new(store, bridges, tenants)?;
        let (left_out, filled, queue, bridge_filters) = Default::default();
        Ok(Self {
            store,
            import,
            config,
            bridges,
            tenants,
            messages,
            owners,
            date,
            left_out,
            filled,
            queue,
            bridge_filters,
            report,
        })
    }

    pub fn run(mut self, progress: &mut Progress) -> Result<Report, Cause> {
        let (store, mut done) = (self.store, 0);
        progress.begin("importing", store.record_count());
        store.for_each(&mut |place, record| {
            self.add(place, record)?;
            done += 1;
            Ok(progress.set(done)?)
        })?;
        self.store_in_flight()?;
        self.remark_on_the_whole();
        self.config.bridges.iter().try_for_each(|bridge| self.complete_bridge(bridge))?;
        Ok(self.report)
    }

    fn add(&mut self, place: Place, record: Record<'_>) -> Result<(), Cause> {
        match record {
            Record::Client(client) => self.add_client(place, &client),
            Record::Delivery(client_id, delivery) => self.add_delivery(place, client_id, delivery),
            Record::Unreleased(client_id, id, message) => {
                self.add_unreleased(place, client_id, id, message)
            }
            Record::Subscription(client_id, filter, terms) => {
                self.subscribe(place, client_id, filter, terms)
            }
            Record::Retained(id) => self.retain(place, id),
            Record::Will(message, delay) => self.add_will(place, &message, delay),
        }
    }

    fn add_client(&mut self, place: Place, client: &Client<'_>) -> Result<(), Cause> {
        let Some(session) = self.new_session(client) else {
            self.left_out.insert(client.id.into());
            return Ok(());
        };
        if client.id.is_empty() || self.import.find(&session.client_id).is_some() {
            return Err(place.damaged("its client id is empty, or is that of an earlier client"));
        }
        if session.identity.is_unclaimed() {
            let kind =
                "the owner of a session is unknown, so it belongs to whoever resumes it first";
            self.report.warn(kind, format_args!("{:?}", client.id));
        }
        self.report.sessions += 1;
        Ok(self.import.add_session(session).map(drop)?)
    }

    /// `None` if the session is left out.
    fn new_session(&mut self, client: &Client<'_>) -> Option<NewSession> {
        let id = client.id;
        // Mosquitto stores no expiry for a bridge.
        if let Some(session) = self.bridges.find(id) {
            if self.import.find(&session.client_id).is_some() {
                let kind =
                    "left out a second queue of one bridge; choose one with --bridge NAME=ID";
                self.report.warn(kind, format_args!("{id:?}"));
                return None;
            }
            return Some(session);
        }
        if id.starts_with(SESSION_PREFIX) || id.starts_with(TENANT_PREFIX) {
            let kind = "left out a session, since client ids that start with $bridge/ or $tenant/ are \
                reserved";
            self.report.warn(kind, format_args!("{id:?}"));
            return None;
        }
        if id.starts_with(LOCAL_PREFIX) {
            let kind = "a session may be that of a bridge which the config lacks; if so, add the \
                        bridge and import again, with --bridge NAME=ID if need be";
            self.report.warn(kind, format_args!("{id:?}"));
        }
        let expiry_secs = self.time_left(client);
        self.report.expired_sessions += u64::from(expiry_secs == 0);
        let login = client.login.filter(|_| !client.is_from_before_1_6());
        let identity =
            self.owners.identify(login, self.tenants.of_client(id).map(|it| it.namespace.tenant()));
        (expiry_secs > 0).then(|| NewSession {
            client_id: self.tenants.client_id(id).into(),
            identity,
            expiry_secs,
            bridge: None,
        })
    }

    /// In seconds, as a Session Expiry Interval.
    fn time_left(&self, client: &Client<'_>) -> u32 {
        let cap = self.config.limits.max_session_expiry.map(|cap| cap.as_secs());
        // The date counts, since the SQLite plugin does not store an interval that a DISCONNECT has
        // set. But a session that never expires has one only from `persistent_client_expiration`.
        let left = match client.expiry_date {
            Some(date) if client.expiry_secs != u32::MAX || cap.is_some() => self.secs_until(date),
            _ if client.is_from_before_1_6() => u32::MAX,
            _ => client.expiry_secs,
        };
        cap.unwrap_or(u64::MAX).min(left.into()) as u32
    }

    fn secs_until(&self, date: u64) -> u32 {
        timestamp(date).since(self.date).as_millis().div_ceil(1000).try_into().unwrap_or(u32::MAX)
    }

    /// `None` if it is left out.
    fn session(&mut self, place: Place, client_id: &str) -> Result<Option<Session<'a>>, Cause> {
        if self.left_out.contains(client_id) {
            return Ok(None);
        }
        match self.find(client_id) {
            None => self.contradict(place, NO_CLIENT).map(|()| None),
            found => Ok(found),
        }
    }

    fn find(&self, client_id: &str) -> Option<Session<'a>> {
        let Some(NewSession { client_id: own, .. }) = self.bridges.find(client_id) else {
            let key = self.import.find(&self.tenants.client_id(client_id))?;
            return Some(Session { key, bridge: None, tenant: self.tenants.of_client(client_id) });
        };
        let bridge = self.config.bridges.iter().find(|it| *session_id(&it.name) == *own);
        Some(Session { key: self.import.find(&own)?, bridge, tenant: None })
    }

    fn add_delivery(
        &mut self,
        place: Place,
        client_id: &str,
        delivery: Delivery,
    ) -> Result<(), Cause> {
        let Some(session) = self.session(place, client_id)? else {
            self.report.expired_messages += 1;
            // A message that is never read would be reported as one that belongs to no session.
            return self
                .messages
                .read_shared(delivery.message, Mounted::Stays, &mut self.report)
                .map(drop);
        };
        if self.queue.as_ref().is_none_or(|queue| queue.session.key != session.key) {
            self.store_in_flight()?;
            if !self.filled.insert(session.key) {
                return Err(place.damaged("it is apart from the other messages of its client"));
            }
            self.queue = Some(OpenQueue { session, in_flight: Some(InFlight::default()) });
        }
        match self.queue.as_mut().and_then(|queue| queue.in_flight.as_mut()) {
            Some(in_flight) if delivery.handshake != Handshake::Queued && !in_flight.is_full() => {
                in_flight.add(place, delivery);
                Ok(())
            }
            _ => {
                self.store_in_flight()?;
                self.store_delivery(session, place, None, delivery)
            }
        }
    }

    fn store_in_flight(&mut self) -> Result<(), Cause> {
        let Some(OpenQueue { session, in_flight }) = &mut self.queue else { return Ok(()) };
        let (session, in_flight) = (*session, in_flight.take());
        let mut all = in_flight.into_iter().flat_map(InFlight::into_queue);
        all.try_for_each(|(place, begun, delivery)| {
            self.store_delivery(session, place, begun, delivery)
        })
    }

    fn store_delivery(
        &mut self,
        session: Session<'_>,
        place: Place,
        begun: Begun,
        Delivery { message, mut grant, handshake }: Delivery,
    ) -> Result<(), Cause> {
        let Some(message) = self.read_for(session, message)? else {
            return self.contradict(place, NO_MESSAGE);
        };
        if session.tenant.is_some_and(|it| it.namespace.localize(message.topic()).is_none()) {
            self.report.warn(NOT_MOUNTED, format_args!("{:?}", message.topic()));
            return Ok(());
        }
        // All that a bridge has queued goes at QoS 1 or higher.
        if session.bridge.is_some() {
            grant.qos = grant.qos.max(QoS::AtLeastOnce);
        }
        match (begun, handshake) {
            (Some((position, stage)), _) => {
                self.import.add_begun(
                    session.key,
                    session::Delivery { position, stage, grant, message },
                )?;
            }
            // The client has the message, and under a new packet id it would take it again.
            (None, Handshake::Released(_)) => return Ok(()),
            _ if message.parts().has_expired(self.date) => {
                self.report.expired_messages += 1;
                return Ok(());
            }
            _ => self.import.enqueue(session.key, message, grant)?,
        }
        self.report.queued += 1;
        Ok(())
    }

    /// With the topic by which the session knows it.
    fn read_for(&mut self, session: Session<'_>, id: MessageId) -> Result<Option<Message>, Cause> {
        let mut read = |mounted| self.messages.read_shared(id, mounted, &mut self.report);
        if session.tenant.is_some() {
            return read(Mounted::MovesToTenant);
        }
        let message = read(Mounted::Stays)?;
        let moved = message
            .as_ref()
            .map(Message::topic)
            .and_then(|topic| self.tenants.of_topic(topic)?.topic(topic));
        match session.bridge.zip(moved) {
            Some((bridge, topic))
                if bridges::subscriptions(bridge).any(|it| matches(&it.filter, &topic)) =>
            {
                read(Mounted::MovesToTenant)
            }
            _ => Ok(message),
        }
    }

    /// KeelMQ passes a QoS 2 message on at once, and keeps only its packet id until the PUBREL.
    fn add_unreleased(
        &mut self,
        place: Place,
        client_id: &str,
        id: PacketId,
        message: MessageId,
    ) -> Result<(), Cause> {
        let message = self.messages.read_public(message, &mut self.report)?.flatten();
        let Some(session) = self.session(place, client_id)? else { return Ok(()) };
        self.import.add_received(session.key, id, !self.store.is_final());
        // Mosquitto stores no message if its ACL has denied the publish.
        Ok(message.map_or(Ok(()), |message| self.import.publish(message))?)
    }

    fn subscribe(
        &mut self,
        place: Place,
        client_id: &str,
        filter: &str,
        terms: Terms,
    ) -> Result<(), Cause> {
        // Mosquitto stores the subscriptions of a bridge with `local_cleansession`, but not its session.
        if self.find(client_id).is_none() {
            if self.bridges.find(client_id).is_none() && !self.left_out.contains(client_id) {
                let kind = "left out a subscription whose session is not stored";
                self.report.warn(kind, format_args!("{client_id:?}"));
            }
            return Ok(());
        }
        let Some(session) = self.session(place, client_id)? else { return Ok(()) };
        if let Err(why) = Filter::parse(filter) {
            return self.contradict(place, why.detail);
        }
        let Some(filter) = &self.filter_for(session, client_id, filter) else { return Ok(()) };
        if is_special(filter) {
            let kind =
                "a subscription may get nothing, since its prefix has a special meaning here";
            self.report.warn(kind, format_args!("{filter:?} of {client_id:?}"));
        }
        self.bridge_filters.extend(session.bridge.map(|_| (session.key, filter.as_str().into())));
        let is_queued = self.config.limits.queue_qos0 && session.bridge.is_none();
        let lift = if is_queued { Lift::queueing_qos0(filter) } else { Lift::Never };
        self.report.subscriptions += 1;
        let (filter, terms) = (filter.as_str().into(), Terms { lift, ..terms });
        Ok(self.import.subscribe(session.key, Subscription { filter, terms, retained: None })?)
    }

    /// `None` if the subscription is left out.
    fn filter_for(
        &mut self,
        session: Session<'_>,
        client_id: &str,
        filter: &str,
    ) -> Option<String> {
        let example = format_args!("{filter:?} of {client_id:?}");
        if filter.starts_with(TENANT_PREFIX) {
            self.report.warn("left out a subscription, since $tenant/ is reserved", example);
            return None;
        }
        let moved =
            session.tenant.or(self.tenants.of_topic(filter)).and_then(|it| it.filter(filter));
        match (session, moved) {
            (Session { tenant: Some(_), .. }, None) => {
                self.report.warn(NOT_MOUNTED, example);
                return None;
            }
            (Session { tenant: Some(_), .. }, moved) => return moved,
            (Session { bridge: Some(bridge), .. }, Some(moved))
                if bridges::subscriptions(bridge).any(|it| *it.filter == moved) =>
            {
                return Some(moved);
            }
            (_, Some(_)) => {
                let kind = "a subscription from outside a tenant no longer gets that tenant's \
                    messages, which are under $tenant/NAME/";
                self.report.warn(kind, example);
            }
            (_, None) => {}
        }
        Some(filter.into())
    }

    /// Adds what Mosquitto has not stored of a bridge. The bridge would do so as it starts, but too
    /// late for the wills and the QoS 2 messages that are published then.
    fn complete_bridge(&mut self, bridge: &config::Bridge) -> Result<(), Cause> {
        let (name, session) = (&bridge.name, bridges::session(bridge, None));
        let found = self.import.find(&session.client_id);
        if found.is_none() && bridge.clean_session != Some(true) {
            self.report.remark(format!(
                "no queue was found for the bridge {name}. If it had a local_clientid, empty the data \
                 folder, and import again with --bridge {name}=ID"
            ));
        }
        let key = found.map_or_else(|| self.import.add_session(session), Ok)?;
        for subscription in bridges::subscriptions(bridge) {
            if self.bridge_filters.insert((key, subscription.filter.clone())) {
                self.import.subscribe(key, subscription)?;
            }
        }
        Ok(self.import.retain(&state_message(name, &state_topic(name), false))?)
    }

    fn retain(&mut self, place: Place, id: MessageId) -> Result<(), Cause> {
        let Some(message) = self.messages.read_public(id, &mut self.report)? else {
            return self.contradict(place, NO_MESSAGE);
        };
        match message {
            None => {}
            Some(message) if message.parts().has_expired(self.date) => {
                self.report.expired_messages += 1
            }
            // These were Mosquitto's own.
            Some(message) if message.topic().starts_with("$SYS/") => {}
            Some(message) => {
                if is_special(message.topic()) {
                    let kind = "a retained message is out of reach of subscribers, since its prefix has \
                                a special meaning here";
                    self.report.warn(kind, format_args!("{:?}", message.topic()));
                }
                self.import.retain(&message)?;
                self.report.retained += 1;
            }
        }
        Ok(())
    }

    /// A will is still stored if Mosquitto has crashed. Its client's connection has ended with that.
    fn add_will(
        &mut self,
        place: Place,
        will: &record::Message<'_>,
        delay: WillDelay,
    ) -> Result<(), Cause> {
        let Some(message) = self.messages.convert_public(place, will, &mut self.report)? else {
            return Ok(());
        };
        let delay_secs = match delay {
            WillDelay::Secs(secs) => secs,
            WillDelay::Until(date) => self.secs_until(date),
        };
        Ok(match self.import.find(&self.tenants.client_id(will.publisher)) {
            Some(key) => self.import.set_will(key, Will { message, delay_secs, expiry_secs: None }),
            None => self.import.publish(message),
        }?)
    }

    /// For a record that does not fit the others.
    fn contradict(&mut self, place: Place, problem: &'static str) -> Result<(), Cause> {
        if self.store.is_consistent() {
            let advice =
                "If Mosquitto still starts on it, stop it, and import the file that it writes";
            return Err(place.damaged(format!("{problem}. {advice}")));
        }
        self.report.warn(problem, format_args!("{place}; it is left out"));
        Ok(())
    }

    fn remark_on_the_whole(&mut self) {
        if !self.store.is_final() {
            self.report.remark(
                "Mosquitto had not stopped when it wrote this, so what it has received since is \
                 missing. If it is still running, stop it, empty the data folder and import again",
            );
        }
        if let count @ 1.. = self.store.unread_messages() {
            self.report.remark(format!(
                "messages that are neither retained nor in a stored session's queue: {count}. They \
                 were for clients whose sessions Mosquitto does not store, or the file is cut short"
            ));
        }
    }
}

/// Whether a filter or a topic, which is an ordinary one in Mosquitto, means something else here.
fn is_special(topic: &str) -> bool {
    let prefixes = ["$queue/", "$delayed/", "$replay/", "$exclusive/", "$SharedSubscription/"];
    prefixes.iter().any(|prefix| topic.starts_with(prefix))
}
