//! `[limits]`: what one client may cost.

use std::time::Duration;

use bytesize::{GIB, KIB, MIB, PIB};

use super::error::Mistakes;
use super::reader::Section;
use super::value::{self, Count, Period, Size};

// Other brokers read 0 as "no limit". Taken literally it would drop data, so it is refused.
pub(super) const PACKET_SIZE: Size = Size(32, 256 * MIB);
pub(super) const QUEUE_SIZE: Size = Size(1, PIB);
pub(super) const QUEUE_MESSAGES: Count = Count(1, 1_000_000_000_000);
pub(super) const WINDOW: Count = Count(1, u16::MAX as u64);
const SEND_BUFFER: Size = Size(KIB, 2 * GIB);
const CONNECTIONS: Count = Count(1, 100_000_000);
const SUBSCRIPTIONS: Count = Count(1, 100_000_000);
const TOPIC_DEPTH: Count = Count(1, u16::MAX as u64);
const TOPIC_ALIASES: Count = Count(0, u16::MAX as u64);
const RATE: Count = Count(1, 1_000_000_000);
pub(super) const BYTE_RATE: Size = Size(1, 1024 * GIB);
const CONNECT_TIMEOUT: Period = Period(Duration::from_millis(1), Duration::from_secs(3600));
pub(super) const KEEP_ALIVE: Period =
    Period(Duration::from_secs(1), Duration::from_secs(u16::MAX as u64));
// A hundred years stays under the four-byte interval that MQTT 5 reserves for "never".
const SESSION_EXPIRY: Period = Period(Duration::from_secs(1), Duration::from_secs(3_155_760_000));

pub(super) const OVERFLOWS: [(&str, QueueOverflow); 3] = [
    ("drop-oldest", QueueOverflow::DropOldest),
    ("drop-newest", QueueOverflow::DropNewest),
    ("reject", QueueOverflow::Reject),
];

/// Sizes are in bytes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// The largest packet that a client may send. At most 268,435,455 is announced.
    pub max_packet_size: u32,
    /// For each session. A message counts its topic, properties and payload. `u64::MAX` is no limit.
    pub max_queue_size: u64,
    /// For each session. `None` is no limit.
    pub max_queue_messages: Option<u64>,
    pub queue_overflow: QueueOverflow,
    /// Caps the unacknowledged messages on their way to one subscriber.
    pub max_inflight: u16,
    /// The unacknowledged publishes that an MQTT 5 client may have open.
    pub receive_maximum: u16,
    /// Memory for one slow connection. Past it QoS 0 is dropped, and a clean session that is owed
    /// QoS 1 or 2 is disconnected.
    pub max_send_buffer: usize,
    /// `None` is as many as open files allow.
    pub max_connections: Option<usize>,
    /// For each session.
    pub max_subscriptions: usize,
    /// Levels in a topic or filter.
    pub max_topic_depth: usize,
    /// For each connection, in each direction. 0 turns them off.
    pub max_topic_aliases: u16,
    /// How long a new connection has to send CONNECT.
    pub connect_timeout: Duration,
    /// Caps the keepalive of MQTT 5 clients, in whole seconds. `None` is no cap.
    pub max_keep_alive: Option<Duration>,
    /// Publishes a second, for each connection. A faster client is slowed down.
    pub max_message_rate: Option<u64>,
    /// The same, in the bytes of those packets.
    pub max_byte_rate: Option<u64>,
    /// Connection attempts a second, for each address. The others are refused.
    pub max_connection_rate: Option<u64>,
    /// Caps MQTT 5 session expiry, and applies to MQTT 3 persistent sessions. `None` is no cap.
    pub max_session_expiry: Option<Duration>,
}

/// What happens to a message for a queue that is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueOverflow {
    /// The oldest messages make room for it.
    DropOldest,
    /// It is not queued for that session.
    DropNewest,
    /// Its publisher is refused.
    Reject,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_packet_size: 16 << 20,
            max_queue_size: u64::MAX,
            max_queue_messages: None,
            queue_overflow: QueueOverflow::DropOldest,
            max_inflight: 1024,
            receive_maximum: 1024,
            max_send_buffer: 16 << 20,
            max_connections: None,
            max_subscriptions: 10_000,
            max_topic_depth: 128,
            max_topic_aliases: 64,
            connect_timeout: Duration::from_secs(10),
            max_keep_alive: None,
            max_message_rate: None,
            max_byte_rate: None,
            max_connection_rate: None,
            max_session_expiry: None,
        }
    }
}

impl Limits {
    pub(super) fn read(section: &Section) -> Self {
        let mut limits = Self::default();
        section.set("max_packet_size", PACKET_SIZE.parse(), &mut limits.max_packet_size);
        section.set("max_queue_size", QUEUE_SIZE.parse(), &mut limits.max_queue_size);
        section.set("queue_overflow", value::choice(&OVERFLOWS), &mut limits.queue_overflow);
        section.set("max_inflight", WINDOW.parse(), &mut limits.max_inflight);
        section.set("receive_maximum", WINDOW.parse(), &mut limits.receive_maximum);
        section.set("max_send_buffer", SEND_BUFFER.parse(), &mut limits.max_send_buffer);
        section.set("max_subscriptions", SUBSCRIPTIONS.parse(), &mut limits.max_subscriptions);
        section.set("max_topic_depth", TOPIC_DEPTH.parse(), &mut limits.max_topic_depth);
        section.set("max_topic_aliases", TOPIC_ALIASES.parse(), &mut limits.max_topic_aliases);
        section.set("connect_timeout", CONNECT_TIMEOUT.parse(), &mut limits.connect_timeout);
        limits.max_queue_messages = section.get("max_queue_messages", QUEUE_MESSAGES.parse());
        limits.max_connections = section.get("max_connections", CONNECTIONS.parse());
        limits.max_keep_alive = section.get("max_keep_alive", KEEP_ALIVE.parse());
        limits.max_session_expiry = section.get("max_session_expiry", SESSION_EXPIRY.parse());
        limits.max_message_rate = section.get("max_message_rate", RATE.parse());
        limits.max_byte_rate = section.get("max_byte_rate", BYTE_RATE.parse());
        limits.max_connection_rate = section.get("max_connection_rate", RATE.parse());
        limits
    }

    pub(super) fn check(&self, mistakes: &mut Mistakes) {
        mistakes.check("limits.max_packet_size", PACKET_SIZE.check(self.max_packet_size));
        mistakes.check("limits.max_inflight", WINDOW.check(self.max_inflight));
        mistakes.check("limits.receive_maximum", WINDOW.check(self.receive_maximum));
        mistakes.check("limits.max_send_buffer", SEND_BUFFER.check(self.max_send_buffer));
        mistakes.check("limits.max_subscriptions", SUBSCRIPTIONS.check(self.max_subscriptions));
        mistakes.check("limits.max_topic_depth", TOPIC_DEPTH.check(self.max_topic_depth));
        mistakes.check("limits.connect_timeout", CONNECT_TIMEOUT.check(self.connect_timeout));
        if self.max_queue_size < u64::MAX {
            mistakes.check("limits.max_queue_size", QUEUE_SIZE.check(self.max_queue_size));
        }
        if let Some(messages) = self.max_queue_messages {
            mistakes.check("limits.max_queue_messages", QUEUE_MESSAGES.check(messages));
        }
        if let Some(connections) = self.max_connections {
            mistakes.check("limits.max_connections", CONNECTIONS.check(connections));
        }
        if let Some(rate) = self.max_message_rate {
            mistakes.check("limits.max_message_rate", RATE.check(rate));
        }
        if let Some(rate) = self.max_byte_rate {
            mistakes.check("limits.max_byte_rate", BYTE_RATE.check(rate));
        }
        if let Some(rate) = self.max_connection_rate {
            mistakes.check("limits.max_connection_rate", RATE.check(rate));
        }
        if let Some(keep_alive) = self.max_keep_alive {
            mistakes.check("limits.max_keep_alive", KEEP_ALIVE.check(keep_alive));
        }
        if let Some(expiry) = self.max_session_expiry {
            mistakes.check("limits.max_session_expiry", SESSION_EXPIRY.check(expiry));
        }
    }
}
