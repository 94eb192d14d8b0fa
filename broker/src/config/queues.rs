//! `[[queues]]` and `[[streams]]`: the declared work queues, and what is kept for replay.

use std::time::Duration;

use bytesize::PIB;
use keelmq_protocol::{DELAY_PREFIX, Filter, REPLAY_PREFIX, intersection, validate_topic};

use super::error::Mistakes;
use super::reader::Section;
use super::value::{self, Count, Period, Size};

const DAY: Duration = Duration::from_secs(86_400);

const DELIVERIES: Count = Count(1, 1_000_000);
const ACK_TIMEOUT: Period = Period(Duration::from_secs(1), DAY.saturating_mul(30));
const AGE: Period = Period(Duration::from_secs(1), Duration::from_secs(3_155_760_000));
const STREAM_SIZE: Size = Size(1, PIB);

/// Declares the shared subscriptions `$share/GROUP/...` a queue, whose backlog outlives its members.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Queue {
    pub group: String,
    /// `$share/GROUP/FILTER` collects from the start, before it has had a member.
    pub filter: Option<String>,
    pub dispatch: Dispatch,
    /// How often a message is sent before the group gives up on it. `None` is no limit.
    pub max_deliveries: Option<u32>,
    /// A member that holds a message for longer is disconnected. `None` is no limit.
    pub ack_timeout: Option<Duration>,
    /// What the group gives up on is published as `DEAD_LETTER/TOPIC`. With `None` it is dropped.
    pub dead_letter: Option<String>,
    /// How long a dead letter can be listed and sent back. `Duration::MAX` is no limit.
    pub dead_letter_max_age: Duration,
}

/// Which member of a group gets a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dispatch {
    /// The least busy one that has room.
    Spread,
    /// The same one for each topic, so that a topic stays in order.
    Sticky,
    /// One gets all, and the others stand by.
    Single,
}

/// Keeps the messages that match a filter, for `$replay/FROM/FILTER`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Stream {
    pub name: String,
    pub filter: String,
    /// `None` is no limit.
    pub max_age: Option<Duration>,
    /// In bytes. A message counts its topic, properties and payload. `u64::MAX` is no limit.
    pub max_size: u64,
}

impl Queue {
    pub fn new(group: impl Into<String>) -> Self {
        Self {
            group: group.into(),
            filter: None,
            dispatch: Dispatch::Spread,
            max_deliveries: None,
            ack_timeout: None,
            dead_letter: None,
            dead_letter_max_age: Duration::MAX,
        }
    }

    pub(super) fn read(section: &Section) -> Option<Self> {
        let dispatch = value::choice(&[
            ("spread", Dispatch::Spread),
            ("sticky", Dispatch::Sticky),
            ("single", Dispatch::Single),
        ]);
        let mut queue = Self::new(section.require("group", value::text).unwrap_or_default());
        queue.filter = section.get("filter", value::text);
        section.set("dispatch", dispatch, &mut queue.dispatch);
        queue.max_deliveries = section.get("max_deliveries", DELIVERIES.parse());
        queue.ack_timeout = section.get("ack_timeout", ACK_TIMEOUT.parse());
        queue.dead_letter = section.get("dead_letter", value::text);
        section.set("dead_letter_max_age", AGE.parse(), &mut queue.dead_letter_max_age);
        Some(queue)
    }
}

impl Stream {
    pub fn new(name: impl Into<String>, filter: impl Into<String>) -> Self {
        Self { name: name.into(), filter: filter.into(), max_age: None, max_size: u64::MAX }
    }

    pub(super) fn read(section: &Section) -> Option<Self> {
        let text = |key| section.require(key, value::text).unwrap_or_default();
        let mut stream = Self::new(text("name"), text("filter"));
        stream.max_age = section.get("max_age", AGE.parse());
        section.set("max_size", STREAM_SIZE.parse(), &mut stream.max_size);
        Some(stream)
    }
}

pub(super) fn check_queues(queues: &[Queue], mistakes: &mut Mistakes) {
    for (index, queue) in queues.iter().enumerate() {
        let mut check =
            |key: &str, result| mistakes.check(&format!("queues[{index}].{key}"), result);
        let twin = queues[..index].iter().position(|other| other.group == queue.group);
        check("group", check_name(&queue.group, twin.map(|at| format!("queues[{at}]"))));
        check("filter", queue.filter.as_deref().map_or(Ok(()), check_filter));
        check(
            "max_deliveries",
            queue.max_deliveries.map_or(Ok(()), |it| DELIVERIES.check(it).map(drop)),
        );
        check("ack_timeout", queue.ack_timeout.map_or(Ok(()), |it| ACK_TIMEOUT.check(it)));
        check("dead_letter", queue.dead_letter.as_deref().map_or(Ok(()), check_prefix));
        if queue.dead_letter_max_age < Duration::MAX {
            check("dead_letter_max_age", AGE.check(queue.dead_letter_max_age));
        }
    }
}

pub(super) fn check_streams(streams: &[Stream], mistakes: &mut Mistakes) {
    for (index, stream) in streams.iter().enumerate() {
        let mut check =
            |key: &str, result| mistakes.check(&format!("streams[{index}].{key}"), result);
        let twin = streams[..index].iter().position(|other| other.name == stream.name);
        check("name", check_name(&stream.name, twin.map(|at| format!("streams[{at}]"))));
        let overlap = || check_overlap(&stream.filter, &streams[..index]);
        check("filter", check_filter(&stream.filter).and_then(|()| overlap()));
        check("max_age", stream.max_age.map_or(Ok(()), |it| AGE.check(it)));
        if stream.max_size < u64::MAX {
            check("max_size", STREAM_SIZE.check(stream.max_size).map(drop));
        }
    }
}

/// `twin` is an earlier entry with the same name.
fn check_name(name: &str, twin: Option<String>) -> Result<(), String> {
    if name.contains('/') || validate_topic(name).is_err() {
        return Err(format!("must be a name without \"/\", \"+\" or \"#\", not {name:?}"));
    }
    twin.map_or(Ok(()), |twin| Err(format!("{name:?} is taken by {twin}")))
}

fn check_prefix(prefix: &str) -> Result<(), String> {
    validate_topic(prefix).map_err(|error| format!("must be a topic, but {}", error.detail))?;
    if prefix.ends_with('/') {
        return Err("must not end with \"/\", which is added".into());
    }
    check_not_reserved(prefix)
}

fn check_filter(filter: &str) -> Result<(), String> {
    check_not_reserved(filter)?;
    let parsed = Filter::parse(filter);
    parsed.map(drop).map_err(|error| format!("must be a topic filter, but {}", error.detail))
}

fn check_overlap(filter: &str, earlier: &[Stream]) -> Result<(), String> {
    let overlap = earlier.iter().find_map(|it| Some((&it.name, intersection(&it.filter, filter)?)));
    overlap.map_or(Ok(()), |(name, both)| {
        Err(format!("shares {both:?} with the stream {name:?}, but a topic can be in only one"))
    })
}

fn check_not_reserved(topic: &str) -> Result<(), String> {
    let levels = format!("{topic}/");
    let reserved = ["$SYS/", "$share/", DELAY_PREFIX, REPLAY_PREFIX];
    match reserved.into_iter().find(|prefix| levels.starts_with(prefix)) {
        Some(prefix) => Err(format!("must not be under {prefix}, which is the broker's own")),
        None => Ok(()),
    }
}
