//! From the first byte to CONNACK.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;

use keelmq_protocol::{
    self as protocol, ConnAck, DELAY_PREFIX, MAX_PACKET_SIZE, Packet, QoS, Reason, ReceiveWindow,
    Version, Violation,
};
use keelmq_storage::drops::DropCause;
use keelmq_storage::message::{Message, Parts};
use keelmq_storage::request::Request;
use keelmq_storage::session::{Connect, Connected, Will};
use tokio::sync::oneshot;

use super::input::{Aliases, check_depth, may_publish, next_frame};
use super::{Connection, End, Expiry, KeepAlive, Session, Socket, authenticate};
use crate::auth::{Gate, Login, SCRAM};
use crate::bridge::{BrokerId, SESSION_PREFIX};
use crate::config::{Limits, Listener};
use crate::node::Node;
use crate::outbound::{Encoder, Outbound};
use crate::rate::TOO_OFTEN;
use crate::registry::{Holder, Refusal};
use crate::worker::{Address, DRAINING, SharedWorker, Worker};
use crate::{Config, listener};

/// A stranger may make the broker hold this much. Five fields of the largest size fit easily.
const MAX_CONNECT_BYTES: usize = 1 << 20;

/// What is known of a client that has not been accepted, for its CONNACK and its log line.
pub(super) struct Stranger {
    /// `None` until its first packet names a version.
    version: Option<Version>,
    max_packet_size: usize,
    client_id: Option<Arc<str>>,
}

/// `None` if the client has been refused or has gone.
pub async fn accept(
    worker: SharedWorker,
    mut socket: Socket,
    listener: Arc<Listener>,
) -> Option<Connection> {
    let mut stranger =
        Stranger { version: None, max_packet_size: MAX_PACKET_SIZE, client_id: None };
    match stranger.admit(&worker, &mut socket, &listener).await {
        Ok((session, keep_alive, _presence)) => {
            tracing::debug!(client = &*session.client_id, peer = %socket.peer, "connected");
            Some(Connection { worker, socket, session, keep_alive, _presence })
        }
        Err(end) => {
            end.log(stranger.client_id.as_deref(), socket.peer);
            socket.close(stranger.refusal(&end).buffer).await;
            None
        }
    }
}

impl Stranger {
    pub(super) fn of(connect: &protocol::Connect<'_>) -> Self {
        let max_packet_size = (connect.maximum_packet_size)
            .map_or(MAX_PACKET_SIZE, |size| MAX_PACKET_SIZE.min(size as usize));
        Self { version: Some(connect.version), max_packet_size, client_id: None }
    }

    async fn admit(
        &mut self,
        worker: &SharedWorker,
        socket: &mut Socket,
        listener: &Arc<Listener>,
    ) -> Result<(Session, KeepAlive, Rc<()>), End> {
        let gate = worker.borrow().gate.clone();
        // A TLS listener has counted the attempt before its handshake.
        let attempts = gate.attempts.as_ref().filter(|_| listener.tls.is_none());
        let is_within_rate = attempts.is_none_or(|it| it.allow(socket.peer.ip()));
        let frame = self.read_connect(socket, &gate.config.limits).await?;
        // A reload may have come while the client kept silent.
        let gate = worker.borrow().gate.clone();
        let config = gate.config.clone();
        let Packet::Connect(connect) = Packet::decode(&frame, Version::V5)? else {
            return Err(NOT_CONNECT.into());
        };
        *self = Self::of(&connect);
        let certified_id = authenticate::certified(socket, listener.client_id_from())?;
        let client_id = match certified_id.unwrap_or(connect.client_id) {
            "" => assign_client_id()?,
            id => id.into(),
        };
        self.client_id = Some(client_id.clone());
        if !is_within_rate {
            return Err(TOO_OFTEN.into());
        }
        if client_id.starts_with(SESSION_PREFIX) {
            return Err(RESERVED_ID.into());
        }
        check_will(&connect, &config.limits)?;
        let certified_user = authenticate::certified(socket, listener.user_from())?;
        let (admission, last_word) = if let Some(user) = certified_user {
            (authenticate::by_certificate(user, &connect)?, None)
        } else if connect.auth_method.is_some() {
            let encoder = Encoder::new(Version::V5, self.max_packet_size, 0);
            let exchange = authenticate::by_exchange(&gate, socket, listener, &connect, encoder);
            exchange.await.map(|(admission, last_word)| (admission, Some(last_word)))?
        } else {
            (authenticate::by_password(&gate, socket, listener, &connect, &client_id).await?, None)
        };
        let presence = worker.borrow().presence.clone();
        let presence = presence.ok_or(Violation::new(Reason::ServerUnavailable, STOPPING))?;

        let node = worker.borrow().node.clone();
        check_service(&node)?;
        let started = tokio::time::timeout(config.limits.connect_timeout, node.bridges.started());
        started.await.or(Err(STARTING))?;
        let broker_id = if connect.broker_id.is_some() { BrokerId::of(&node).await } else { None };

        let lifetime = authenticate::lifetime(&admission, socket.certificate.as_deref());
        let login =
            authenticate::admit(&worker.borrow().gate, socket, listener, client_id, admission)?;
        let mut session = self.enter(&mut worker.borrow_mut(), &connect, login);
        worker.borrow_mut().clients.own(session.id).peer = Some(socket.peer);
        session._expiry =
            lifetime.map(|(time, why)| Expiry::start(worker.clone(), session.id, time, why));
        match take_session(worker, &session, &connect, &gate).await {
            Ok(connected) => {
                let words = (last_word.as_deref(), broker_id.as_deref());
                session.begin(&mut worker.borrow_mut(), &connect, connected, &config, words);
            }
            Err(end) => {
                session.vacate(&mut worker.borrow_mut(), &end);
                return Err(end);
            }
        }
        if !session.subscriptions.is_empty() {
            // If this fails the node has lost its lease, and the client has been dismissed.
            let announced = worker.borrow_mut().announce_routes();
            _ = announced.await;
        }
        let secs = imposed_keep_alive(&connect, &config.limits).unwrap_or(connect.keep_alive_secs);
        Ok((session, KeepAlive::new(secs), presence))
    }

    async fn read_connect(&mut self, socket: &mut Socket, limits: &Limits) -> Result<Vec<u8>, End> {
        let max_size = limits.max_packet_size as usize;
        let mut take = |input: &mut &[u8]| {
            if input.first().is_some_and(|first| first >> 4 != 1) {
                return Some(Err(NOT_CONNECT.into()));
            }
            self.version = protocol::Connect::version_of(input);
            // The refusal of a large CONNECT waits for the few bytes that name its version.
            let can_answer = self.version.is_some() || input.len() >= 16;
            match protocol::frame_len(input) {
                Ok(Some(len)) if len > input.len() && !can_answer => None,
                Ok(Some(len)) if len > MAX_CONNECT_BYTES && len <= max_size => {
                    Some(Err(End::dismissed(Reason::PacketTooLarge, "the CONNECT exceeds 1 MiB")))
                }
                _ => next_frame(input, max_size).map(|frame| frame.map(Vec::from)).transpose(),
            }
        };
        let read = async {
            loop {
                if let Some(frame) = poll_fn(|cx| socket.poll_input(cx, &mut take)).await? {
                    return frame;
                }
            }
        };
        let frame = tokio::time::timeout(limits.connect_timeout, read).await;
        frame.unwrap_or_else(|_| {
            self.version = None;
            let detail = "no CONNECT has arrived within limits.connect_timeout";
            Err(End::dismissed(Reason::MaximumConnectTime, detail))
        })
    }

    /// Gives the client a place on this worker, where the store's events can find it.
    pub(super) fn enter(
        &self,
        worker: &mut Worker,
        connect: &protocol::Connect<'_>,
        login: Login,
    ) -> Session {
        let (limits, version) = (&worker.config.limits, connect.version);
        let aliases = connect.topic_alias_maximum.unwrap_or(0).min(limits.max_topic_aliases);
        let encoder = Encoder::new(version, self.max_packet_size, aliases);
        let clock = worker.node.store.clock().clone();
        let mut outbound =
            Outbound::new(encoder, window(connect, limits), limits.max_send_buffer, clock);
        outbound.rights = worker.gate.rights(&login.principal);
        let client_id = login.principal.client_id.clone();
        let inbound =
            ReceiveWindow::new((version == Version::V5).then_some(limits.receive_maximum));
        let wants_reason_strings = connect.request_problem_information != Some(false);
        Session {
            id: worker.clients.insert(login, outbound, inbound, wants_reason_strings),
            client_id,
            version,
            is_bridge: connect.bridge,
            link: None,
            handle: None,
            is_persistent: false,
            has_stale_ids: false,
            may_outlive: requested_expiry(connect) > 0,
            will_may_overtake: worker.node.cluster.is_some()
                && connect.will.as_ref().is_some_and(|will| will.qos == QoS::AtMostOnce),
            max_packet_size: MAX_PACKET_SIZE.min(limits.max_packet_size as usize),
            aliases: Aliases::new(limits.max_topic_aliases),
            subscriptions: Default::default(),
            filter_bytes: 0,
            retained: Default::default(),
            leased_until: Default::default(),
            throttle: None,
            challenge: None,
            was_denied: false,
            was_refused: false,
            was_invalid: false,
            _expiry: None,
        }
    }

    /// The CONNACK for `end`, where the client's version has one.
    fn refusal(&self, end: &End) -> Encoder {
        let mut encoder = Encoder::new(Version::V311, self.max_packet_size, 0);
        let End::Dismissed(reason, detail) = end else { return encoder };
        let reason = match *reason {
            Reason::ServerShuttingDown => Reason::ServerUnavailable,
            reason => reason,
        };
        if self.version == Some(Version::V5) {
            encoder.version = Version::V5;
        } else if reason.v3_connack_code().is_none() {
            return encoder;
        }
        let connack = ConnAck { reason, reason_string: Some(detail), ..ConnAck::default() };
        encoder.packet(&Packet::ConnAck(Box::new(connack)));
        encoder
    }
}

const NOT_CONNECT: Violation = Violation::protocol("the first packet is not a CONNECT");
const STOPPING: &str = "the broker is shutting down";
const STARTING: Violation =
    Violation::new(Reason::ServerUnavailable, "the queues of the bridges are still being made");
const RESERVED_ID: Violation = Violation::new(
    Reason::ClientIdentifierNotValid,
    "client ids that start with $bridge/ are those of the broker's own bridges",
);
const OTHER_USER: Violation = Violation::new(
    Reason::NotAuthorized,
    "the client id belongs to another user's session (auth.allow_takeover_across_users)",
);

fn check_service(node: &Node) -> Result<(), Violation> {
    if node.cluster.as_ref().is_some_and(|cluster| cluster.service.is_draining()) {
        return Err(DRAINING);
    }
    let detail = "this node is not in touch with its cluster";
    node.is_leased().then_some(()).ok_or(Violation::new(Reason::ServerUnavailable, detail))
}

fn check_will(connect: &protocol::Connect<'_>, limits: &Limits) -> Result<(), End> {
    if let Some(will) = &connect.will {
        check_depth(will.topic, limits.max_topic_depth)?;
        will.properties.check(will.payload)?;
        if will.topic.starts_with(DELAY_PREFIX) {
            let detail = "a will takes a Will Delay Interval, and no $delayed topic";
            return Err(End::dismissed(Reason::TopicNameInvalid, detail));
        }
    }
    Ok(())
}

/// Closes the connection that has the client id, if any, and then asks the store for the session.
async fn take_session(
    worker: &SharedWorker,
    session: &Session,
    connect: &protocol::Connect<'_>,
    gate: &Gate,
) -> Result<Connected, End> {
    let (node, limits) = (worker.borrow().node.clone(), &gate.config.limits);
    let identity = worker.borrow().clients.login(session.id).principal.identity.clone();
    let may_replace_user = gate.config.auth.allow_takeover_across_users;
    if gate.has_users() && !may_replace_user {
        // The store has the last word, but meanwhile a claim would shut out the session's owner.
        let client_id = session.client_id.to_string();
        let stored = worker.borrow_mut().ask(|reply| Request::ReadSession(client_id, reply));
        if stored.await?.is_some_and(|stored| stored.user.as_deref() != identity.user.as_deref()) {
            return Err(OTHER_USER.into());
        }
    }
    let limit = listener::max_connections(limits);
    let holder = Holder { connection: session.id, user: identity.user.clone() };
    let claimed = node.registry.claim(session.client_id.clone(), holder, may_replace_user, limit);
    let previous = claimed.map_err(|refusal| match refusal {
        Refusal::OtherUser => OTHER_USER.into(),
        Refusal::Full => {
            let detail = format!("there are {limit} connections already (limits.max_connections)");
            End::dismissed(Reason::QuotaExceeded, detail)
        }
    })?;
    if let Some(previous) = previous {
        // MQTT-3.1.4-3
        let (successor, vacated) = oneshot::channel();
        node.call(previous.worker(), move |worker| worker.clients.evict(previous, successor)).await;
        _ = vacated.await;
    }
    let request = Box::new(Connect {
        client_id: session.client_id.to_string(),
        identity,
        may_replace_user,
        connection: session.id,
        clean_start: connect.clean_start,
        expiry_secs: cap_expiry(requested_expiry(connect), limits),
        will: connect
            .will
            .as_ref()
            .and_then(|will| session.accept_will(&mut worker.borrow_mut(), will)),
        window: window(connect, limits),
        bridge: None,
        starts_over: false,
        takes_assignments: false,
    });
    let connected = worker.borrow_mut().ask(|reply| Request::Connect(request, reply));
    connected.await?.map_err(|_| OTHER_USER.into())
}

impl Session {
    /// As in Mosquitto, a forbidden will does not keep its client out.
    fn accept_will(&self, worker: &mut Worker, will: &protocol::Will<'_>) -> Option<Will> {
        if may_publish(worker.clients.own(self.id), will.topic) {
            return Some(to_store(will, &self.client_id));
        }
        let (client, topic) = (&*self.client_id, will.topic);
        tracing::warn!(client, topic, "dropped a will: not authorized");
        worker.clients.count_drop(DropCause::NotAuthorized);
        None
    }

    /// Sends CONNACK, and takes up what the store has kept of the session.
    fn begin(
        &mut self,
        worker: &mut Worker,
        connect: &protocol::Connect<'_>,
        connected: Connected,
        config: &Config,
        (last_word, broker_id): (Option<&str>, Option<&str>),
    ) {
        (self.handle, self.is_persistent) = (connected.handle, connected.persistent);
        let (limits, requested) = (&config.limits, requested_expiry(connect));
        let connack = ConnAck {
            session_present: connected.resumed,
            session_expiry_secs: Some(cap_expiry(requested, limits)).filter(|&it| it != requested),
            server_keep_alive_secs: imposed_keep_alive(connect, limits),
            receive_maximum: Some(limits.receive_maximum),
            maximum_packet_size: Some(self.max_packet_size as u32),
            assigned_client_id: connect.client_id.is_empty().then_some(&self.client_id),
            topic_alias_maximum: Some(limits.max_topic_aliases).filter(|&max| max > 0),
            auth_method: last_word.and(Some(SCRAM)), // MQTT-4.12.0-5
            auth_data: last_word.map(str::as_bytes),
            broker_id,
            ..ConnAck::default()
        };
        let client = worker.clients.own(self.id);
        if client.outbound.encoder.packet(&Packet::ConnAck(Box::new(connack))) == 0 {
            // Nothing else may be sent first (MQTT-3.2.0-1), and the buffer was empty.
            client.outbound.encoder = Encoder::new(self.version, 0, 0);
            let detail = "the client's Maximum Packet Size leaves no room for a CONNACK";
            client.dismiss(Violation::new(Reason::PacketTooLarge, detail));
        }
        self.has_stale_ids = connected.is_received_stale;
        client.inbound.resume(connected.received);
        client.outbound.resume(connected.persistent, connected.begun);
        // A connection that is about to be closed sends nothing that the next must repeat.
        if client.dismissal.is_none() {
            client.outbound.drop_blocking_resends(&self.client_id);
            client.outbound.open();
        }
        self.adopt(worker, connected.subscriptions);
    }
}

/// Only MQTT 5 can tell a client to ping more often than it meant to (MQTT-3.1.2-21).
fn imposed_keep_alive(connect: &protocol::Connect<'_>, limits: &Limits) -> Option<u16> {
    let max_secs = u16::try_from(limits.max_keep_alive?.as_secs()).ok()?;
    let is_within = (1..=max_secs).contains(&connect.keep_alive_secs);
    (connect.version == Version::V5 && !is_within).then_some(max_secs)
}

fn window(connect: &protocol::Connect<'_>, limits: &Limits) -> u16 {
    connect.receive_maximum.unwrap_or(u16::MAX).min(limits.max_inflight)
}

fn requested_expiry(connect: &protocol::Connect<'_>) -> u32 {
    match connect.version {
        Version::V5 => connect.session_expiry_secs.unwrap_or(0),
        Version::V31 | Version::V311 if connect.clean_start => 0,
        Version::V31 | Version::V311 => u32::MAX,
    }
}

pub fn cap_expiry(secs: u32, limits: &Limits) -> u32 {
    limits.max_session_expiry.map_or(secs, |max| u64::from(secs).min(max.as_secs()) as u32)
}

fn to_store(will: &protocol::Will<'_>, client_id: &str) -> Will {
    let message = Message::new(Parts {
        qos: will.qos,
        retain: will.retain,
        expires_at: None,
        topic: will.topic.as_bytes(),
        publisher: client_id.as_bytes(),
        properties: will.properties.as_bytes(),
        payload: will.payload,
    });
    Will { message, delay_secs: will.delay_secs, expiry_secs: will.expiry_secs }
}

/// As long as any client must be able to use again, and too random to collide (MQTT-3.1.3-6).
fn assign_client_id() -> Result<Arc<str>, End> {
    let random = getrandom::u64().map_err(|error| {
        End::dismissed(Reason::ServerUnavailable, format!("cannot make a client id: {error}"))
    })?;
    Ok(format!("keelmq{random:016x}").into())
}
