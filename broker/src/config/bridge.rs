//! `[[bridges]]`: a connection to another broker, and the topics that cross it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use humantime::format_duration;
use keelmq_protocol::validate_topic;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use super::bridge_topic::BridgeTopic;
use super::error::Mistakes;
use super::limits::{ByteRate, KeepAlive, Limits, PacketSize, QueueOverflow, QueueSize};
use super::remote::{ClientTls, Url};
use super::value::{DAY, FilePath, Period};

const MAX_NAME_LEN: usize = 64;

/// A connection to another broker, called the upstream. `docs/bridges.md` explains it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default = "Bridge::blank", deny_unknown_fields)]
#[schemars(extend("required" = ["name", "url", "topics"]))]
#[non_exhaustive]
pub struct Bridge {
    /// The bridge's queue is stored under this name.
    pub name: String,
    /// The upstream, such as `mqtts://hub.example.com:8883`.
    pub url: Url,
    /// Tried in turn when `url` fails.
    pub fallback_urls: Vec<Url>,
    /// The topics that cross the bridge.
    pub topics: Vec<BridgeTopic>,
    /// The client id at the upstream. Default: `NODE.NAME` at the first connection, then stored.
    pub client_id: Option<String>,
    /// The user name at the upstream.
    pub username: Option<String>,
    /// The password itself, which is used instead of `password_file`.
    pub password: Option<Password>,
    /// Holds the password.
    #[serde(with = "FilePath")]
    pub password_file: Option<PathBuf>,
    pub tls: ClientTls,
    /// Default: try MQTT 5, and fall back to 3.1.1.
    pub protocol_version: Option<ProtocolVersion>,
    /// Whether the session at the upstream ends with each link. The queue here stays either way.
    /// Default: only if the upstream refuses a persistent session, and has never kept one.
    pub clean_session: Option<bool>,
    /// Whether outgoing messages keep their retain flag, if the upstream takes that.
    pub forward_retain: bool,
    /// How often the bridge pings the upstream.
    #[serde(with = "KeepAlive")]
    pub keep_alive: Duration,
    /// The first delay before connecting again. It doubles with each attempt.
    #[serde(with = "Period::<10, DAY>")]
    pub min_retry_delay: Duration,
    /// The longest delay before connecting again. It must be at least `min_retry_delay`.
    #[serde(with = "Period::<10, DAY>")]
    pub max_retry_delay: Duration,
    /// Whether messages that would go out at QoS 0 are queued, and sent at QoS 1.
    pub queue_qos0: bool,
    /// Caps the bytes in the bridge's queue. Default: as in `[limits]`.
    #[serde(with = "QueueSize")]
    pub max_queue_size: Option<u64>,
    /// Caps the messages in the bridge's queue. Default: as in `[limits]`.
    #[schemars(range(min = 1, max = 1_000_000_000_000_u64))]
    pub max_queue_messages: Option<u64>,
    /// What the bridge's queue does when it is full. Default: as in `[limits]`.
    pub queue_overflow: Option<QueueOverflow>,
    /// Caps the unacknowledged messages on their way upstream. Default: the upstream's Receive
    /// Maximum, or in MQTT 3.1.1, 20 at QoS 1 and one at QoS 2.
    #[schemars(range(min = 1, max = 65_535))]
    pub max_inflight: Option<u16>,
    /// The largest packet to send, for an upstream that does not announce its limit.
    #[serde(with = "PacketSize")]
    pub max_packet_size: Option<u32>,
    /// Caps the outgoing messages in a second. Default: what the upstream is found to take.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub max_message_rate: Option<u64>,
    /// Caps the bytes of outgoing messages in a second. Default: no limit.
    #[serde(with = "ByteRate")]
    pub max_byte_rate: Option<u64>,
    /// A topic where this broker retains `1` while the bridge is connected, and `0` otherwise.
    /// `%c` stands for the client id.
    pub local_state_topic: Option<String>,
    /// A topic where the upstream retains `1` while the bridge is connected, and `0` afterwards.
    /// `%c` stands for the client id.
    pub remote_state_topic: Option<String>,
    /// Whether messages get the user property that lets a broker detect a loop.
    pub mark_origin: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum ProtocolVersion {
    #[serde(rename = "3.1.1")]
    V311,
    #[serde(rename = "5")]
    V5,
}

/// Text that `Debug`, `Serialize` and error messages do not show.
#[derive(Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[schemars(extend("writeOnly" = true))]
pub struct Password(pub String);

impl Bridge {
    pub fn new(name: impl Into<String>, url: Url, topics: Vec<BridgeTopic>) -> Self {
        Self {
            name: name.into(),
            url,
            fallback_urls: Vec::new(),
            topics,
            client_id: None,
            username: None,
            password: None,
            password_file: None,
            tls: ClientTls::default(),
            protocol_version: None,
            clean_session: None,
            forward_retain: true,
            keep_alive: Duration::from_secs(60),
            min_retry_delay: Duration::from_secs(1),
            max_retry_delay: Duration::from_secs(30),
            queue_qos0: false,
            max_queue_size: None,
            max_queue_messages: None,
            queue_overflow: None,
            max_inflight: None,
            max_packet_size: None,
            max_message_rate: None,
            max_byte_rate: None,
            local_state_topic: None,
            remote_state_topic: None,
            mark_origin: true,
        }
    }

    pub(crate) fn urls(&self) -> impl Iterator<Item = &Url> {
        [&self.url].into_iter().chain(&self.fallback_urls)
    }

    /// The defaults for serde. The required keys get placeholders, which a file has to replace.
    fn blank() -> Self {
        Self::new("", Url::UNSET, Vec::new())
    }

    fn check_state_topics(&self, at: &str, mistakes: &mut Mistakes) {
        let topics = [("local", &self.local_state_topic), ("remote", &self.remote_state_topic)];
        for (side, topic) in topics {
            if let Some(Err(violation)) = topic.as_deref().map(validate_topic) {
                mistakes.add(format!("{at}.{side}_state_topic"), violation.detail);
            }
        }
    }

    fn check_login(&self, at: &str, mistakes: &mut Mistakes) {
        let password = self.password.as_ref().map(|it| &it.0);
        let texts = [("client_id", self.client_id.as_ref()), ("username", self.username.as_ref())];
        for (key, text) in texts.into_iter().chain([("password", password)]) {
            if text.is_some_and(|it| it.is_empty() || it.len() > 65_535 || it.contains('\0')) {
                mistakes.add(format!("{at}.{key}"), "must be 1 to 65,535 bytes, without NUL");
            }
        }
        let has_password = password.is_some() || self.password_file.is_some();
        let may_speak_v3 = self.protocol_version != Some(ProtocolVersion::V5);
        if has_password && self.username.is_none() && may_speak_v3 {
            let rule = "must be set with a password, unless protocol_version is \"5\"";
            mistakes.add(format!("{at}.username"), rule);
        }
        self.tls.check(&format!("{at}.tls"), mistakes);
        if let Some(plain) = self.urls().find(|url| !url.is_tls)
            && self.tls != ClientTls::default()
        {
            let why = format!("is set, but {plain} has no TLS; use mqtts:// or wss://");
            mistakes.add(format!("{at}.tls"), why);
        }
    }
}

pub(super) fn check_bridges(bridges: &[Bridge], limits: &Limits, mistakes: &mut Mistakes) {
    for (index, bridge) in bridges.iter().enumerate() {
        let (at, name) = (format!("bridges[{index}]"), &bridge.name);
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if !(1..=MAX_NAME_LEN).contains(&name.len()) || !name.chars().all(is_plain) {
            let rule = format!("must be 1 to {MAX_NAME_LEN} letters, digits, `-`, `_` and `.`");
            mistakes.add(format!("{at}.name"), rule);
        } else if bridges[..index].iter().any(|other| other.name == *name) {
            mistakes.add(format!("{at}.name"), "another bridge has this name");
        }
        if bridge.topics.is_empty() {
            mistakes.add(format!("{at}.topics"), "must list one topic at least");
        }
        for (index, topic) in bridge.topics.iter().enumerate() {
            topic.check(&format!("{at}.topics[{index}]"), mistakes);
        }
        bridge.check_state_topics(&at, mistakes);
        let reject = QueueOverflow::Reject;
        if bridge.queue_overflow == Some(reject) && limits.queue_overflow != reject {
            let rule = "can be \"reject\" only if limits.queue_overflow is too";
            mistakes.add(format!("{at}.queue_overflow"), rule);
        }
        if bridge.min_retry_delay > bridge.max_retry_delay {
            let [min, max] = [bridge.min_retry_delay, bridge.max_retry_delay].map(format_duration);
            let rule = format!("must be at least min_retry_delay, which is {min}, not {max}");
            mistakes.add(format!("{at}.max_retry_delay"), rule);
        }
        bridge.check_login(&at, mistakes);
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}

impl Serialize for Password {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_none()
    }
}
