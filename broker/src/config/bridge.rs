//! `[[bridges]]`: a connection to another broker, and the topics that cross it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use keelmq_protocol::validate_topic;
use toml::Value;

use super::error::Mistakes;
use super::limits::{
    BYTE_RATE, KEEP_ALIVE, OVERFLOWS, PACKET_SIZE, QUEUE_MESSAGES, QUEUE_SIZE, WINDOW,
};
use super::reader::Section;
use super::value::{self, Period};
use super::{BridgeTopic, ClientTls, Config, QueueOverflow, Url};

const RETRY_DELAY: Period = Period(Duration::from_millis(10), Duration::from_secs(86_400));
const MAX_NAME_LEN: usize = 64;

/// `docs/bridges.md` explains what a bridge does.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Bridge {
    /// Its queue is stored under this name.
    pub name: String,
    pub url: Url,
    /// Tried in turn when `url` fails.
    pub fallback_urls: Vec<Url>,
    pub topics: Vec<BridgeTopic>,
    /// `None` is `NODE.NAME` at its first link, and then stored.
    pub client_id: Option<String>,
    pub username: Option<String>,
    /// Takes the place of `password_file`.
    pub password: Option<Password>,
    pub password_file: Option<PathBuf>,
    pub tls: ClientTls,
    /// `None` tries MQTT 5 and falls back to 3.1.1.
    pub protocol_version: Option<ProtocolVersion>,
    pub keep_alive: Duration,
    pub min_retry_delay: Duration,
    pub max_retry_delay: Duration,
    /// Whether what would go out at QoS 0 is queued, and sent at QoS 1.
    pub queue_qos0: bool,
    /// `None`, here and in the next two, is the value in `[limits]`.
    pub max_queue_size: Option<u64>,
    pub max_queue_messages: Option<u64>,
    pub queue_overflow: Option<QueueOverflow>,
    /// `None` is the upstream's Receive Maximum, or in MQTT 3.1.1 20 at QoS 1 and one at QoS 2.
    pub max_inflight: Option<u16>,
    /// The largest packet to send, for an upstream that does not announce its limit.
    pub max_packet_size: Option<u32>,
    /// The bytes of outgoing messages in a second.
    pub max_byte_rate: Option<u64>,
    /// Where the upstream retains `1` while the link is up, and then `0`. `%c` is the client id.
    pub remote_state_topic: Option<String>,
    /// Whether messages get the user property by which a loop is noticed.
    pub mark_origin: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProtocolVersion {
    V311,
    V5,
}

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Eq)]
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
            keep_alive: Duration::from_secs(60),
            min_retry_delay: Duration::from_secs(1),
            max_retry_delay: Duration::from_secs(30),
            queue_qos0: false,
            max_queue_size: None,
            max_queue_messages: None,
            queue_overflow: None,
            max_inflight: None,
            max_packet_size: None,
            max_byte_rate: None,
            remote_state_topic: None,
            mark_origin: true,
        }
    }

    pub(crate) fn urls(&self) -> impl Iterator<Item = &Url> {
        [&self.url].into_iter().chain(&self.fallback_urls)
    }

    pub(super) fn read(section: &Section) -> Option<Self> {
        let (name, url) = (section.require("name", value::text), section.require("url", url));
        let topics = section.list("topics", BridgeTopic::read).unwrap_or_default();
        let is_complete = name.is_some() && url.is_some();
        let mut it = Self::new(name.unwrap_or_default(), url.unwrap_or(Url::UNSET), topics);
        section.set("fallback_urls", urls, &mut it.fallback_urls);
        it.client_id = section.get("client_id", value::text);
        it.username = section.get("username", value::text);
        it.password = section.get("password", password);
        it.password_file = section.path("password_file");
        it.tls = ClientTls::read(&section.section("tls"));
        it.protocol_version = section.get("protocol_version", protocol_version);
        section.set("keep_alive", KEEP_ALIVE.parse(), &mut it.keep_alive);
        section.set("min_retry_delay", RETRY_DELAY.parse(), &mut it.min_retry_delay);
        it.max_retry_delay = it.max_retry_delay.max(it.min_retry_delay);
        section.set("max_retry_delay", RETRY_DELAY.parse(), &mut it.max_retry_delay);
        section.set("queue_qos0", value::boolean, &mut it.queue_qos0);
        it.max_queue_size = section.get("max_queue_size", QUEUE_SIZE.parse());
        it.max_queue_messages = section.get("max_queue_messages", QUEUE_MESSAGES.parse());
        it.queue_overflow = section.get("queue_overflow", value::choice(&OVERFLOWS));
        it.max_inflight = section.get("max_inflight", WINDOW.parse());
        it.max_packet_size = section.get("max_packet_size", PACKET_SIZE.parse());
        it.max_byte_rate = section.get("max_byte_rate", BYTE_RATE.parse());
        it.remote_state_topic = section.get("remote_state_topic", value::text);
        section.set("mark_origin", value::boolean, &mut it.mark_origin);
        is_complete.then_some(it)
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

    fn check_ranges(&self, at: &str, mistakes: &mut Mistakes) {
        let results = [
            ("keep_alive", KEEP_ALIVE.check(self.keep_alive).err()),
            ("min_retry_delay", RETRY_DELAY.check(self.min_retry_delay).err()),
            ("max_retry_delay", RETRY_DELAY.check(self.max_retry_delay).err()),
            ("max_queue_size", self.max_queue_size.and_then(|it| QUEUE_SIZE.check(it).err())),
            (
                "max_queue_messages",
                self.max_queue_messages.and_then(|it| QUEUE_MESSAGES.check(it).err()),
            ),
            ("max_inflight", self.max_inflight.and_then(|it| WINDOW.check(it).err())),
            ("max_packet_size", self.max_packet_size.and_then(|it| PACKET_SIZE.check(it).err())),
            ("max_byte_rate", self.max_byte_rate.and_then(|it| BYTE_RATE.check(it).err())),
        ];
        for (key, error) in results {
            error.into_iter().for_each(|error| mistakes.add(format!("{at}.{key}"), error));
        }
    }
}

pub(super) fn check(config: &Config, mistakes: &mut Mistakes) {
    for (index, bridge) in config.bridges.iter().enumerate() {
        let (at, name) = (format!("bridges[{index}]"), &bridge.name);
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if !(1..=MAX_NAME_LEN).contains(&name.len()) || !name.chars().all(is_plain) {
            let rule = format!("must be 1 to {MAX_NAME_LEN} letters, digits, `-`, `_` and `.`");
            mistakes.add(format!("{at}.name"), rule);
        } else if config.bridges[..index].iter().any(|other| other.name == *name) {
            mistakes.add(format!("{at}.name"), "another bridge has this name");
        }
        if bridge.topics.is_empty() {
            mistakes.add(format!("{at}.topics"), "must list one topic at least");
        }
        for (index, topic) in bridge.topics.iter().enumerate() {
            topic.check(&format!("{at}.topics[{index}]"), mistakes);
        }
        if let Some(Err(violation)) = bridge.remote_state_topic.as_deref().map(validate_topic) {
            mistakes.add(format!("{at}.remote_state_topic"), violation.detail);
        }
        let reject = QueueOverflow::Reject;
        if bridge.queue_overflow == Some(reject) && config.limits.queue_overflow != reject {
            let rule = "can be \"reject\" only if limits.queue_overflow is too";
            mistakes.add(format!("{at}.queue_overflow"), rule);
        }
        bridge.check_login(&at, mistakes);
        bridge.check_ranges(&at, mistakes);
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}

fn url(value: &Value) -> Result<Url, String> {
    value::text(value)?.parse()
}

/// A list, or one text with commas, as a variable has to give it.
fn urls(value: &Value) -> Result<Vec<Url>, String> {
    match value {
        Value::Array(list) => list.iter().map(url).collect(),
        other => value::text(other)?.split(',').map(str::parse).collect(),
    }
}

/// The error does not quote it.
fn password(value: &Value) -> Result<Password, String> {
    value.as_str().map(|text| Password(text.into())).ok_or_else(|| "must be text in quotes".into())
}

fn protocol_version(value: &Value) -> Result<ProtocolVersion, String> {
    match value {
        Value::Integer(5) => Ok(ProtocolVersion::V5),
        _ => value::choice(&[("5", ProtocolVersion::V5), ("3.1.1", ProtocolVersion::V311)])(value),
    }
}
