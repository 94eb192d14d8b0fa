//! `[limits]`: what clients may cost.

use std::time::Duration;

use bytesize::{ByteSize, GIB, KIB, MIB, PIB, TIB};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::Mistakes;
use super::value::{CENTURY, HOUR, Period, SECOND, Size, is_unlimited};

// Other brokers read 0 as "no limit". Taken literally it would drop data, so it is refused.
pub(super) type PacketSize = Size<32, { 256 * MIB }>;
pub(super) type QueueSize = Size<1, PIB>;
pub(super) type ByteRate = Size<1, TIB>;
pub(super) type KeepAlive = Period<SECOND, { 65_535 * SECOND }>;

/// The budget has to have room for this many of the largest packet: one that is read, one that is
/// stored, one that is sent, and the other clients.
const PACKETS_PER_BUDGET: usize = 4;

/// What clients may cost. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// The largest packet that a client may send. At most 268,435,455 is announced.
    #[serde(with = "PacketSize")]
    pub max_packet_size: u32,
    /// Caps the queue of each session. A message counts its topic, properties and payload. Default:
    /// no limit, which a program writes as `u64::MAX`.
    #[serde(with = "QueueSize", skip_serializing_if = "is_unlimited")]
    pub max_queue_size: u64,
    /// Caps the messages in the queue of each session. Default: no limit.
    #[schemars(range(min = 1, max = 1_000_000_000_000_u64))]
    pub max_queue_messages: Option<u64>,
    pub queue_overflow: QueueOverflow,
    /// Whether persistent sessions queue their QoS 0 messages too, and so get them after an absence.
    pub queue_qos0: bool,
    /// Caps the unacknowledged messages on their way to one subscriber.
    #[schemars(range(min = 1, max = 65_535))]
    pub max_inflight: u16,
    /// Caps the unacknowledged publishes of one MQTT 5 client.
    #[schemars(range(min = 1, max = 65_535))]
    pub receive_maximum: u16,
    /// Memory for one slow connection. When it is full, QoS 0 messages are dropped, and a clean
    /// session with a QoS 1 or 2 message to receive is disconnected.
    #[serde(with = "Size::<KIB, { 2 * GIB }>")]
    pub max_send_buffer: usize,
    /// Memory for all unfinished packets, send buffers and pending logins together. Near it, the
    /// heaviest connections are not read from, or are closed. Default: 512 MiB, or a quarter of the
    /// container's or machine's memory if that is less, and at least four times `max_packet_size`.
    #[serde(with = "Size::<MIB, TIB>")]
    pub max_client_memory: Option<usize>,
    /// Caps the connections on all listeners together. Default: as many as open files allow, and at
    /// most one for each 8 KiB of memory.
    #[schemars(range(min = 1, max = 100_000_000))]
    pub max_connections: Option<usize>,
    /// Caps the subscriptions of each session.
    #[schemars(range(min = 1, max = 100_000_000))]
    pub max_subscriptions: usize,
    /// Caps the subscriptions of all sessions together. Default: one for each 2 KiB of the
    /// container's or machine's memory that the rest of the broker leaves.
    #[schemars(range(min = 1, max = 1_000_000_000_000_u64))]
    pub max_total_subscriptions: Option<u64>,
    /// Caps the persistent sessions, connected or not. Default: one for each 4 KiB of the container's
    /// or machine's memory that the rest of the broker leaves.
    #[schemars(range(min = 1, max = 1_000_000_000_000_u64))]
    pub max_sessions: Option<u64>,
    /// Caps the topics that have a retained message.
    #[schemars(range(min = 1, max = 1_000_000_000_000_u64))]
    pub max_retained_topics: u64,
    /// Caps the delayed messages that wait for their time.
    #[schemars(range(min = 1, max = 1_000_000_000_000_u64))]
    pub max_delayed_messages: u64,
    /// Caps the levels in a topic or filter.
    #[schemars(range(min = 1, max = 65_535))]
    pub max_topic_depth: usize,
    /// Caps the topic aliases of each connection, in each direction. 0 turns them off.
    #[schemars(range(min = 0, max = 65_535))]
    pub max_topic_aliases: u16,
    /// How long a new connection has to send CONNECT.
    #[serde(with = "Period::<1, HOUR>")]
    pub connect_timeout: Duration,
    /// Caps the keepalive of MQTT 5 clients, in whole seconds. Default: no cap.
    #[serde(with = "KeepAlive")]
    pub max_keep_alive: Option<Duration>,
    /// Publishes a second, for each connection. A faster client is slowed down. Default: no limit.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub max_message_rate: Option<u64>,
    /// Bytes of PUBLISH packets a second, for each connection. Default: no limit.
    #[serde(with = "ByteRate")]
    pub max_byte_rate: Option<u64>,
    /// Connection attempts a second from one address. Further ones are refused. Default: no limit.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub max_connection_rate: Option<u64>,
    /// Caps MQTT 5 session expiry, and applies to MQTT 3 persistent sessions. Default: no cap.
    #[serde(with = "Period::<SECOND, CENTURY>")]
    pub max_session_expiry: Option<Duration>,
}

/// What happens to a message for a queue that is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum QueueOverflow {
    /// The oldest messages make room for it.
    DropOldest,
    /// It is not queued for that session.
    DropNewest,
    /// Its publisher is refused.
    Reject,
}

impl Limits {
    pub(super) fn check(&self, mistakes: &mut Mistakes) {
        if self.max_client_memory.is_some_and(|bytes| bytes < self.min_client_memory()) {
            let least = ByteSize(self.min_client_memory() as u64);
            let message = format!("must be at least {least}, four times limits.max_packet_size");
            mistakes.add("limits.max_client_memory", message);
        }
    }

    pub(crate) fn min_client_memory(&self) -> usize {
        PACKETS_PER_BUDGET * self.max_packet_size as usize
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_packet_size: 16 << 20,
            max_queue_size: u64::MAX,
            max_queue_messages: None,
            queue_overflow: QueueOverflow::DropOldest,
            queue_qos0: false,
            max_inflight: 1024,
            receive_maximum: 1024,
            max_send_buffer: 16 << 20,
            max_client_memory: None,
            max_connections: None,
            max_subscriptions: 10_000,
            max_total_subscriptions: None,
            max_sessions: None,
            max_retained_topics: 100_000_000,
            max_delayed_messages: 100_000_000,
            max_topic_depth: 256,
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
