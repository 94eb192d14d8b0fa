//! What a client has to do and a server has not: subscribe, ping, keep to a rate, and end a link
//! on which messages have to be sent again. These run beside the bridge's connection.

use std::io;
use std::rc::Rc;
use std::task::Context;
use std::time::Duration;

use foldhash::HashMap;
use keelmq_protocol::{
    Packet, PacketId, Publish, Reason, RetainHandling, SubAck, Subscribe, SubscriptionOptions,
    Unsubscribe, Violation,
};
use keelmq_storage::drops::Drops;
use keelmq_storage::ids::{ConnectionId, ShardSet};

use super::probing::{Probing, Progress};
use crate::connection::Session;
use crate::end::End;
use crate::link::{self, Dialect, Link, PoisonDetector, Treatment, bridge_options, quote};
use crate::time::{Uptime, earliest};
use crate::worker::{Client, Worker};

/// How long a link goes on after one side has had no room, for the rest to be acknowledged.
const FULL_GRACE: Duration = Duration::from_secs(2);

const UNANSWERED: Violation =
    Violation::new(Reason::UnspecifiedError, "the upstream has not answered a SUBSCRIBE");
const FULL_THERE: Violation =
    Violation::new(Reason::QuotaExceeded, "the upstream has no room; its messages stay queued");
const FULL_HERE: Violation = Violation::new(
    Reason::QuotaExceeded,
    "the disk or a queue here has no room; incoming messages stay with the upstream",
);

pub(super) struct ClientTasks {
    pub(super) link: Rc<Link>,
    /// When the link began to send its queue.
    pub(super) opened_at: Option<Uptime>,
    startup: Startup,
    state_topic: Option<String>,
    /// The filter of each SUBSCRIBE and UNSUBSCRIBE that has had no answer.
    unanswered: HashMap<PacketId, String>,
    lacks_subscription: bool,
    /// The shards that were down at the last look. One of them may have missed the state message.
    down: ShardSet,
    next_ping: Uptime,
    /// When the link ends because one side has had no room.
    full_until: Option<Uptime>,
    /// The reason in the upstream's DISCONNECT.
    disconnect_reason: Option<Reason>,
    /// The bridge's drops before this link, and how many of this link's its status shows.
    earlier_drops: Drops,
    shown_drops: u64,
}

/// How the bridge's subscriptions on the upstream have to change.
pub(super) struct RemoteFilters {
    /// `None` if the upstream is certain to have them. Over MQTT 3, subscribing again would make it
    /// resend all its retained messages.
    pub(super) retain_handling: Option<RetainHandling>,
    pub(super) obsolete: Vec<String>,
}

enum Startup {
    /// The queue waits for the SUBACKs, so that no reply to one of its messages can be missed. They
    /// may be behind a message that takes minutes to arrive, so the time starts at a PINGRESP.
    AwaitSubAcks {
        deadline: Option<Uptime>,
    },
    Probing(Probing),
    Done,
}

impl ClientTasks {
    /// Sends the SUBSCRIBEs and UNSUBSCRIBEs.
    pub(super) fn new(
        link: Rc<Link>,
        id: ConnectionId,
        filters: RemoteFilters,
        state_topic: Option<String>,
        worker: &mut Worker,
    ) -> Self {
        let earlier_drops = link.status.report().drops.clone();
        Self {
            opened_at: None,
            startup: Startup::AwaitSubAcks { deadline: None },
            state_topic,
            unanswered: subscribe(&link, filters, worker.clients.own(id)),
            lacks_subscription: false,
            down: ShardSet::default(),
            next_ping: worker.now.uptime + ping_period(&link),
            full_until: None,
            disconnect_reason: None,
            earlier_drops,
            shown_drops: 0,
            link,
        }
    }

    /// Does what is due. To end the link, it tells the connection to close.
    pub(super) fn poll(
        &mut self,
        session: &Session,
        detector: &PoisonDetector,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) {
        let (client, now) = (worker.clients.own(session.id), worker.now.uptime);
        if self.link.paused_until.get().is_some_and(|until| until <= now) {
            self.link.paused_until.set(None);
            client.outbound.transmit(&worker.now);
        }
        // It pings while it sends, too. Only an answer shows that the link is not half open.
        if self.next_ping <= now {
            self.next_ping = now + ping_period(&self.link);
            client.outbound.reply(&Packet::PingReq);
        }
        // MQTT sends a message again only on a new connection (MQTT-4.4.0-1).
        if (client.withholds_acks || self.link.is_upstream_full.get())
            && *self.full_until.get_or_insert(now + FULL_GRACE) <= now
        {
            self.full_until = Some(Uptime::MAX);
            client.close(if client.withholds_acks { FULL_HERE } else { FULL_THERE });
        }
        let was_down = std::mem::replace(&mut self.down, worker.store.down());
        if !was_down.without(self.down).is_empty()
            && !matches!(self.startup, Startup::AwaitSubAcks { .. })
        {
            worker.publish_unanswered(session.id, &self.link.plan.state_message(true));
        }
        self.start_up(session, detector, worker, cx);
        self.show_drops(worker.clients.own(session.id));
    }

    /// Takes a packet that is no part of a message's handshake.
    pub(super) fn on_packet(&mut self, packet: Packet<'_>, now: Uptime) -> Result<(), End> {
        match packet {
            Packet::PingResp => {
                if let Startup::AwaitSubAcks { deadline } = &mut self.startup {
                    deadline.get_or_insert(now + self.link.plan.answer_timeout());
                }
            }
            Packet::UnsubAck(ack) => _ = self.unanswered.remove(&ack.id),
            Packet::SubAck(ack) => self.on_suback(&ack),
            Packet::Disconnect(it) => {
                self.disconnect_reason = Some(it.reason);
                let why = quote(it.reason, it.reason_string);
                return Err(io::Error::other(format!("the upstream has ended it: {why}")).into());
            }
            other => {
                let detail = format!("the upstream has sent an unexpected {}", other.name());
                return Err(End::closed(Reason::ProtocolError, detail));
            }
        }
        Ok(())
    }

    /// There is nothing to read. Closes the link if a SUBACK is overdue, and returns whether it is.
    pub(super) fn on_silence(&mut self, client: &mut Client, now: Uptime) -> bool {
        let is_overdue =
            matches!(self.startup, Startup::AwaitSubAcks { deadline: Some(at) } if at <= now);
        if is_overdue {
            client.close(UNANSWERED);
            self.startup = Startup::Done;
        }
        is_overdue
    }

    pub(super) fn deadline(&self) -> Option<Uptime> {
        let startup = match &self.startup {
            Startup::AwaitSubAcks { deadline } => *deadline,
            Startup::Probing(probing) => probing.deadline(),
            Startup::Done => None,
        };
        earliest([startup, Some(self.next_ping), self.full_until, self.link.paused_until.get()])
    }

    /// Whether the upstream has confirmed all the subscriptions of the plan, and no others.
    pub(super) fn is_subscribed(&self) -> bool {
        self.unanswered.is_empty() && !self.lacks_subscription
    }

    /// Whether a message that was sent may be why the upstream has ended the link.
    pub(super) fn may_be_caused_by_message(&self, end: &End) -> bool {
        use Reason::*;
        let is_closed = matches!(end, End::Lost(error) if error.kind() != io::ErrorKind::TimedOut);
        let unrelated = [
            ServerShuttingDown,
            SessionTakenOver,
            KeepAliveTimeout,
            QuotaExceeded,
            ReceiveMaximumExceeded,
            MessageRateTooHigh,
            ServerBusy,
        ];
        is_closed && self.disconnect_reason.is_none_or(|reason| !unrelated.contains(&reason))
    }

    fn start_up(
        &mut self,
        session: &Session,
        detector: &PoisonDetector,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) {
        if let Startup::AwaitSubAcks { .. } = self.startup {
            if !self.unanswered.is_empty() {
                return;
            }
            self.report_link(session.id, detector, worker);
            worker.clients.own(session.id).outbound.release_out_of_turn();
            let Treatment::Try(suspect) = self.link.treatment else {
                self.startup = Startup::Done;
                return self.open(session.id, u16::MAX, worker);
            };
            self.startup =
                Startup::Probing(Probing::begin(suspect, &self.link, session, detector, worker));
        }
        while let Startup::Probing(probing) = &mut self.startup {
            match probing.poll(&self.link, session, detector, worker, cx) {
                Progress::Waiting => return,
                Progress::SendSuspect => self.open(session.id, 1, worker),
                Progress::Widen(window) => {
                    self.clear_problem();
                    self.open(session.id, window, worker);
                    if window == u16::MAX {
                        self.startup = Startup::Done;
                    }
                }
            }
        }
    }

    fn on_suback(&mut self, ack: &SubAck<'_>) {
        let filter = self.unanswered.remove(&ack.id);
        let Some((filter, &reason)) = filter.as_deref().zip(ack.reasons.first()) else { return };
        let Link { plan, status, .. } = &*self.link;
        if reason.is_error() {
            self.lacks_subscription = true;
            let why = quote(reason, ack.reason_string);
            let problem = format!("the upstream refuses {filter:?}: {why}");
            status.set_problem("the link lacks a subscription", problem);
        } else if plan.incoming.filters().get(filter).is_some_and(|qos| reason.code() < *qos as u8)
        {
            let (bridge, qos) = (&*plan.name, reason.code());
            tracing::warn!(bridge, filter, qos, "the upstream grants a lower QoS");
        }
    }

    /// Says that the link is up: in the status, in the log, and on the state topics of both sides.
    fn report_link(&self, id: ConnectionId, detector: &PoisonDetector, worker: &mut Worker) {
        let Link { plan, status, agreement, treatment, .. } = &*self.link;
        let state = link::State::Connected(agreement.dialect.version());
        status.enter(state, &plan.urls[agreement.url], worker.now.uptime);
        status.report().connects += 1;
        // While the upstream keeps hanging up, a new link is no news and solves no problem.
        if detector.failures() == 0 || matches!(treatment, Treatment::DeadLetter(_)) {
            self.clear_problem();
            log_link(&self.link);
        }
        worker.publish_unanswered(id, &plan.state_message(true));
        if let Some(topic) = &self.state_topic {
            let state = Publish { topic, payload: b"1", retain: true, ..Publish::default() };
            worker.clients.own(id).outbound.reply(&Packet::Publish(state));
        }
    }

    fn clear_problem(&self) {
        self.link.status.report().problem.take_if(|_| !self.lacks_subscription);
    }

    /// Sends the queue, with up to `window` messages unacknowledged.
    fn open(&mut self, id: ConnectionId, window: u16, worker: &mut Worker) {
        self.opened_at.get_or_insert(worker.now.uptime);
        let client = worker.clients.own(id);
        client.outbound.window.set_limit(window.min(self.link.agreement.window));
        if client.close_reason.is_none() && !self.link.is_upstream_full.get() {
            client.outbound.open(&worker.now);
        }
    }

    pub(super) fn show_drops(&mut self, client: &Client) {
        if client.outbound.drops.total() > self.shown_drops {
            let mut drops = client.outbound.drops.clone();
            self.shown_drops = drops.total();
            drops.add_all(&self.earlier_drops);
            self.link.status.report().drops = drops;
        }
    }
}

fn ping_period(link: &Link) -> Duration {
    Duration::from_secs(link.agreement.keep_alive_secs.into())
}

/// Sends one filter in each packet, since some brokers take only a few. Returns them by packet id.
fn subscribe(
    link: &Link,
    filters: RemoteFilters,
    client: &mut Client,
) -> HashMap<PacketId, String> {
    let (mut sent, mut unused) = (HashMap::default(), client.outbound.window.end());
    let mut id_for = |filter: &str| {
        unused = unused.next();
        sent.insert(unused.packet_id(), filter.into());
        unused.packet_id()
    };
    for filter in &filters.obsolete {
        let (id, filters) = (id_for(filter), vec![&**filter]);
        client.outbound.reply(&Packet::Unsubscribe(Unsubscribe { id, filters }));
    }
    if let Some(retain_handling) = filters.retain_handling {
        for (filter, qos) in link.plan.incoming.filters() {
            let options = SubscriptionOptions { retain_handling, ..bridge_options(qos) };
            let (id, filters) = (id_for(filter), vec![(filter, options)]);
            client.outbound.reply(&Packet::Subscribe(Subscribe {
                id,
                subscription_id: None,
                filters,
            }));
        }
    }
    sent
}

fn log_link(Link { plan, agreement, .. }: &Link) {
    let (bridge, version) = (&*plan.name, agreement.dialect.version());
    let (url, window) = (&*plan.urls[agreement.url], agreement.window);
    tracing::info!(bridge, url, %version, window, "the link is up");
    if plan.outgoing.filters().values().any(|qos| *qos > agreement.max_qos) {
        let qos = agreement.max_qos as u8;
        tracing::warn!(bridge, qos, "the upstream takes only a lower QoS");
    }
    if agreement.dialect == Dialect::V311 && !plan.incoming.filters().is_empty() {
        tracing::warn!(bridge, "the upstream knows no bridges, and may echo what it is sent");
    }
}
