//! From the first byte to CONNACK.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;

use keelmq_protocol::{
    self as protocol, ConnAck, MAX_PACKET_SIZE, Packet, Reason, ReceiveWindow, Version, Violation,
};
use keelmq_storage::{Connect, Connected, Message, Parts, Request, Will};
use tokio::sync::oneshot;

use super::input::{Aliases, check_depth, next_frame};
use super::{Connection, End, KeepAlive, Session, Socket};
use crate::config::{Limits, Listener};
use crate::outbound::{Encoder, Outbound};
use crate::worker::{Address, SharedWorker, Worker};
use crate::{Config, listener};

/// A stranger may make the broker hold this much. Five fields of the largest size fit easily.
const MAX_CONNECT_BYTES: usize = 1 << 20;

/// What is known of a client that has not been accepted, for its CONNACK and its log line.
struct Stranger {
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
    async fn admit(
        &mut self,
        worker: &SharedWorker,
        socket: &mut Socket,
        listener: &Listener,
    ) -> Result<(Session, KeepAlive, Rc<()>), End> {
        let config = worker.borrow().config.clone();
        let frame = self.read_connect(socket, &config.limits).await?;
        let Packet::Connect(connect) = Packet::decode(&frame, Version::V5)? else {
            return Err(NOT_CONNECT.into());
        };
        self.max_packet_size = (connect.maximum_packet_size)
            .map_or(MAX_PACKET_SIZE, |size| MAX_PACKET_SIZE.min(size as usize));
        let client_id = match connect.client_id {
            "" => assign_client_id()?,
            id => id.into(),
        };
        self.client_id = Some(client_id.clone());
        check(&connect, &config, listener)?;
        let presence = worker.borrow().presence.clone();
        let presence = presence.ok_or(Violation::new(Reason::ServerUnavailable, STOPPING))?;

        let mut session = self.enter(&mut worker.borrow_mut(), &connect, client_id);
        match take_session(worker, &session, &connect, &config.limits).await {
            Ok(connected) => session.begin(&mut worker.borrow_mut(), &connect, connected, &config),
            Err(end) => {
                session.vacate(&mut worker.borrow_mut(), &end);
                return Err(end);
            }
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
    fn enter(
        &self,
        worker: &mut Worker,
        connect: &protocol::Connect<'_>,
        client_id: Arc<str>,
    ) -> Session {
        let (limits, version) = (&worker.config.limits, connect.version);
        let aliases = connect.topic_alias_maximum.unwrap_or(0).min(limits.max_topic_aliases);
        let encoder = Encoder::new(version, self.max_packet_size, aliases);
        let clock = *worker.node.store.clock();
        let outbound =
            Outbound::new(encoder, window(connect, limits), limits.max_send_buffer, clock);
        let inbound =
            ReceiveWindow::new((version == Version::V5).then_some(limits.receive_maximum));
        let wants_reason_strings = connect.request_problem_information != Some(false);
        Session {
            id: worker.clients.insert(outbound, inbound, wants_reason_strings),
            client_id,
            version,
            is_bridge: connect.bridge,
            tenure: None,
            is_persistent: false,
            may_outlive: requested_expiry(connect) > 0,
            max_packet_size: MAX_PACKET_SIZE.min(limits.max_packet_size as usize),
            aliases: Aliases::new(limits.max_topic_aliases),
            subscriptions: Default::default(),
            retained: Default::default(),
            leased_until: Default::default(),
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

fn check(connect: &protocol::Connect<'_>, config: &Config, listener: &Listener) -> Result<(), End> {
    if connect.auth_method.is_some() {
        let detail = "no authentication method is offered"; // MQTT-4.12.0-1
        return Err(End::dismissed(Reason::BadAuthenticationMethod, detail));
    }
    if !config.allows_anonymous(listener) {
        return Err(End::dismissed(Reason::NotAuthorized, "auth.allow_anonymous is false"));
    }
    if let Some(will) = &connect.will {
        check_depth(will.topic, config.limits.max_topic_depth)?;
        will.properties.check_payload(will.payload)?;
    }
    Ok(())
}

/// Closes the connection that has the client id, if any, and then asks the store for the session.
async fn take_session(
    worker: &SharedWorker,
    session: &Session,
    connect: &protocol::Connect<'_>,
    limits: &Limits,
) -> Result<Connected, End> {
    let node = worker.borrow().node.clone();
    let limit = listener::max_connections(limits);
    let claimed = node.registry.claim(session.client_id.clone(), session.id, limit);
    let previous = claimed.map_err(|_| {
        let detail = format!("there are {limit} connections already (limits.max_connections)");
        End::dismissed(Reason::QuotaExceeded, detail)
    })?;
    if let Some(previous) = previous {
        // MQTT-3.1.4-3
        let (successor, vacated) = oneshot::channel();
        node.call(previous.worker(), move |worker| worker.clients.evict(previous, successor)).await;
        _ = vacated.await;
    }
    let request = Box::new(Connect {
        client_id: session.client_id.to_string(),
        user: None,
        may_replace_user: true,
        connection: session.id,
        clean_start: connect.clean_start,
        expiry_secs: cap_expiry(requested_expiry(connect), limits),
        will: connect.will.as_ref().map(|will| to_store(will, &session.client_id)),
        window: window(connect, limits),
    });
    let connected = worker.borrow_mut().ask(|reply| Request::Connect(request, reply));
    let detail = "the client id belongs to another user's session";
    connected.await?.map_err(|_| End::dismissed(Reason::NotAuthorized, detail))
}

impl Session {
    /// Sends CONNACK, and takes up what the store has kept of the session.
    fn begin(
        &mut self,
        worker: &mut Worker,
        connect: &protocol::Connect<'_>,
        connected: Connected,
        config: &Config,
    ) {
        (self.tenure, self.is_persistent) = (connected.tenure, connected.persistent);
        let (limits, requested) = (&config.limits, requested_expiry(connect));
        let connack = ConnAck {
            session_present: connected.resumed,
            session_expiry_secs: Some(cap_expiry(requested, limits)).filter(|&it| it != requested),
            server_keep_alive_secs: imposed_keep_alive(connect, limits),
            receive_maximum: Some(limits.receive_maximum),
            maximum_packet_size: Some(self.max_packet_size as u32),
            assigned_client_id: connect.client_id.is_empty().then_some(&self.client_id),
            topic_alias_maximum: Some(limits.max_topic_aliases).filter(|&max| max > 0),
            ..ConnAck::default()
        };
        let client = worker.clients.own(self.id);
        if client.outbound.encoder.packet(&Packet::ConnAck(Box::new(connack))) == 0 {
            // Nothing else may be sent first (MQTT-3.2.0-1), and the buffer was empty.
            client.outbound.encoder = Encoder::new(self.version, 0, 0);
            let detail = "the client's Maximum Packet Size leaves no room for a CONNACK";
            client.dismiss(Violation::new(Reason::PacketTooLarge, detail));
        }
        client.inbound.resume(connected.received);
        client.outbound.resume(connected.persistent, connected.begun);
        // A connection that is about to be closed sends nothing that the next must repeat.
        if client.dismissal.is_none() {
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
        origin: client_id.as_bytes(),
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
