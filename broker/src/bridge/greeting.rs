//! From dialling an upstream to its CONNACK.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::time::Duration;

use keelmq_protocol::{ConnAck, Connect, MAX_PACKET_SIZE, Packet, QoS, Reason, Version, Will};
use tokio::time::{Instant, timeout};

use super::Plan;
use crate::config::{Limits, ProtocolVersion, Url};
use crate::connection::{End, Socket, next_frame};
use crate::listener::Permit;
use crate::outbound::Encoder;
use crate::transport;

/// An MQTT 3 broker cannot say how many open publishes it takes. This many suit QoS 1.
const V3_WINDOW: u16 = 20;
const MAX_CONNACK_BYTES: usize = 1 << 20;
const MAX_PATIENCE: Duration = Duration::from_secs(30);

/// What a bridge says of itself.
pub struct Greeting<'a> {
    pub plan: &'a Plan,
    pub limits: &'a Limits,
    pub client_id: &'a str,
    pub broker_id: Option<&'a str>,
    pub state_topic: Option<String>,
    pub memory: &'a mut Memory,
}

/// What the attempts have shown of the session at the other end.
#[derive(Default)]
pub struct Memory {
    /// A CONNACK has said that there was none, and the session here has yet to start over.
    pub was_lost: bool,
    /// Where it is certain to have all subscriptions.
    pub subscribed_at: Option<Url>,
    /// The dialects in which a CONNECT has had no answer since the last link. Such a CONNECT may
    /// have made a new session, which the next CONNACK then calls present.
    pub unanswered: Vec<Dialect>,
}

/// What the upstream has agreed to.
pub struct Agreement {
    pub url: Url,
    pub dialect: Dialect,
    pub window: u16,
    /// Whether a QoS 2 message has its PUBREL before the next message is sent. In MQTT 3 Mosquitto
    /// acknowledges and discards what exceeds its window, and that may be as small as one.
    pub releases_each: bool,
    pub max_packet_size: u32,
    pub max_aliases: u16,
    pub max_qos: QoS,
    pub takes_retained: bool,
    pub keep_alive_secs: u16,
    /// Only a KeelMQ has one.
    pub broker_id: Option<String>,
    pub state_topic: Option<String>,
    pub round_trip: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    V5,
    /// With the bit by which Mosquitto's bridges ask for No Local and Retain As Published.
    V311Bridge,
    V311,
}

enum Failure {
    /// The upstream says that it does not speak the dialect.
    Unspoken,
    /// It may mean the same by hanging up, or the link may have failed.
    HungUp(String),
    Other(String),
}

impl Dialect {
    pub fn version(self) -> Version {
        if self == Self::V5 { Version::V5 } else { Version::V311 }
    }
}

/// How long an upstream may take to answer.
pub fn patience(plan: &Plan) -> Duration {
    (plan.config.keep_alive * 2).min(MAX_PATIENCE)
}

impl Greeting<'_> {
    /// Tries each URL once. The error says what went wrong with each.
    pub async fn deliver(&mut self) -> Result<(Socket, Agreement), String> {
        let mut problems = Vec::new();
        for url in self.plan.config.urls() {
            let mut outcome = self.negotiate(url).await;
            // MQTT 3.1.1 loses properties, so a link that came up in between must not lead to it.
            if let Ok((socket, agreement, true)) = outcome {
                let mut farewell = Encoder::new(agreement.dialect.version(), MAX_PACKET_SIZE, 0);
                farewell.packet(&Packet::Disconnect(Default::default()));
                socket.close(farewell.buffer).await;
                outcome = self.negotiate(url).await;
            }
            match outcome {
                Ok((socket, agreement, _)) => return Ok((socket, agreement)),
                Err(problem) => problems.push(format!("{url}: {problem}")),
            }
        }
        Err(problems.join("; "))
    }

    /// Also returns whether a better dialect was only hung up on.
    async fn negotiate(&mut self, url: &Url) -> Result<(Socket, Agreement, bool), String> {
        let dialects: &[Dialect] = match self.plan.config.protocol_version {
            None => &[Dialect::V5, Dialect::V311Bridge, Dialect::V311],
            Some(ProtocolVersion::V5) => &[Dialect::V5],
            Some(ProtocolVersion::V311) => &[Dialect::V311Bridge, Dialect::V311],
        };
        let (mut hung_up, patience) = (None, patience(self.plan));
        for &dialect in dialects {
            match timeout(patience, self.attempt(url, dialect)).await {
                Ok(Ok((socket, agreement))) => return Ok((socket, agreement, hung_up.is_some())),
                Ok(Err(Failure::Unspoken)) => {}
                Ok(Err(Failure::HungUp(problem))) => _ = hung_up.get_or_insert(problem),
                Ok(Err(Failure::Other(problem))) => return Err(problem),
                Err(_) => return Err(format!("no answer within {} s", patience.as_secs())),
            }
        }
        Err(hung_up.unwrap_or_else(|| "it refuses the version (protocol_version)".into()))
    }

    async fn attempt(
        &mut self,
        url: &Url,
        dialect: Dialect,
    ) -> Result<(Socket, Agreement), Failure> {
        let arrival = transport::dial(url, &self.plan.config.tls).await;
        let arrival = arrival.map_err(|error| Failure::Other(error.to_string()))?;
        let mut socket = Socket::new(arrival, Permit::default());
        let mut encoder = Encoder::new(dialect.version(), MAX_PACKET_SIZE, 0);
        encoder.packet(&Packet::Connect(Box::new(self.connect(dialect))));
        // If the answer is lost, so is the news that the session is a new one.
        let (subscribed_at, sent_at) = (self.memory.subscribed_at.take(), Instant::now());
        let is_first_doubt = !self.memory.unanswered.contains(&dialect);
        self.memory.unanswered.extend(is_first_doubt.then_some(dialect));
        let frame = exchange(&mut socket, encoder).await.map_err(|end| match &end {
            End::Lost(error) if error.kind() == ErrorKind::InvalidData => {
                Failure::Other(error.to_string())
            }
            End::Lost(_) => Failure::HungUp("it has closed the connection".into()),
            _ => Failure::HungUp("its answer is not MQTT".into()),
        })?;
        let connack = match Packet::decode(&frame, dialect.version()) {
            Ok(Packet::ConnAck(connack)) => connack,
            _ => return Err(Failure::HungUp("its answer is not a valid CONNACK".into())),
        };
        self.memory.unanswered.pop_if(|_| is_first_doubt);
        let is_new = !connack.reason.is_error() && !connack.session_present;
        self.memory.was_lost |= is_new;
        self.memory.subscribed_at = subscribed_at.filter(|_| !is_new);
        match connack.reason {
            Reason::Success => Ok((socket, self.agree(url, dialect, &connack, sent_at.elapsed()))),
            Reason::UnsupportedProtocolVersion => Err(Failure::Unspoken),
            reason => {
                Err(Failure::Other(format!("refused: {}", quote(reason, connack.reason_string))))
            }
        }
    }

    fn connect(&self, dialect: Dialect) -> Connect<'_> {
        let (config, limits) = (&self.plan.config, self.limits);
        let will = |topic| Will {
            topic,
            payload: b"0",
            qos: QoS::AtLeastOnce,
            retain: true,
            ..Will::default()
        };
        Connect {
            version: dialect.version(),
            bridge: dialect == Dialect::V311Bridge,
            clean_start: false,
            keep_alive_secs: config.keep_alive.as_secs() as u16,
            client_id: self.client_id,
            will: self.state_topic.as_deref().map(will),
            username: config.username.as_deref(),
            password: self.plan.password.as_deref().map(str::as_bytes),
            session_expiry_secs: Some(u32::MAX),
            receive_maximum: Some(limits.receive_maximum),
            // Otherwise an upstream could have this broker hold packets of up to 256 MiB.
            maximum_packet_size: Some(limits.max_packet_size),
            topic_alias_maximum: Some(limits.max_topic_aliases).filter(|&max| max > 0),
            broker_id: self.broker_id,
            ..Connect::default()
        }
    }

    fn agree(&self, url: &Url, dialect: Dialect, it: &ConnAck, round_trip: Duration) -> Agreement {
        let config = &self.plan.config;
        let unannounced = if dialect == Dialect::V5 { u16::MAX } else { V3_WINDOW };
        let window = it.receive_maximum.into_iter().chain(config.max_inflight).min();
        let sizes = it.maximum_packet_size.into_iter().chain(config.max_packet_size);
        // MQTT-3.1.2-21
        let imposed_secs = it.server_keep_alive_secs.filter(|&secs| secs > 0);
        Agreement {
            url: url.clone(),
            dialect,
            window: window.unwrap_or(unannounced),
            releases_each: dialect != Dialect::V5 && window.is_none(),
            max_packet_size: sizes.fold(MAX_PACKET_SIZE as u32, u32::min),
            max_aliases: it.topic_alias_maximum.unwrap_or(0),
            max_qos: it.maximum_qos.unwrap_or(QoS::ExactlyOnce),
            takes_retained: it.retain_available.unwrap_or(true),
            keep_alive_secs: imposed_secs.unwrap_or(config.keep_alive.as_secs() as u16),
            broker_id: it.broker_id.map(String::from),
            state_topic: self.state_topic.clone(),
            round_trip,
        }
    }
}

/// Sends what `encoder` holds, and reads one packet.
async fn exchange(socket: &mut Socket, mut encoder: Encoder) -> Result<Vec<u8>, End> {
    let take = |input: &mut &[u8]| {
        next_frame(input, MAX_CONNACK_BYTES).map(|frame| frame.map(Vec::from)).transpose()
    };
    loop {
        let read = poll_fn(|cx| {
            socket.write(cx, &mut encoder.buffer);
            socket.poll_input(cx, take)
        });
        if let Some(frame) = read.await? {
            return frame;
        }
    }
}

/// The upstream's own words are quoted and cut short, since they end up in logs and terminals.
pub fn quote(reason: Reason, detail: Option<&str>) -> String {
    let detail = detail.map(|text| format!(" ({:?})", &text[..text.floor_char_boundary(200)]));
    format!("{reason}{}", detail.unwrap_or_default())
}
