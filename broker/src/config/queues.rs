//! `[[queues]]` and `[[streams]]`: the declared work queues, and what is kept for replay.

use std::time::Duration;

use bytesize::PIB;
use keelmq_protocol::{
    DELAY_PREFIX, Filter, Namespace, REPLAY_PREFIX, TENANT_GROUP_PREFIX, intersection,
    validate_topic,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::Mistakes;
use super::value::{CENTURY, DAY, Period, SECOND, Size, is_unlimited};

/// Makes the shared subscriptions `$share/GROUP/...` a queue, which keeps its messages while it has
/// no members.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default = "Queue::blank", deny_unknown_fields)]
#[schemars(extend("required" = ["group"]))]
#[non_exhaustive]
pub struct Queue {
    /// The `GROUP` of `$share/GROUP/FILTER`.
    pub group: String,
    /// The tenant whose group it is. Its filter and its dead letters are in that tenant too.
    pub tenant: Option<String>,
    /// Makes `$share/GROUP/FILTER` collect messages before it has had a member.
    pub filter: Option<String>,
    pub dispatch: Dispatch,
    /// How often a message is sent before the group gives up on it. Default: no limit.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub max_deliveries: Option<u32>,
    /// A member that holds a message for longer is disconnected. Default: no limit.
    #[serde(with = "Period::<SECOND, { 30 * DAY }>")]
    pub ack_timeout: Option<Duration>,
    /// A message that the group gives up on is published to `DEAD_LETTER/TOPIC`. Default: it is
    /// dropped.
    pub dead_letter: Option<String>,
    /// How long a dead letter can be listed and sent back. Default: no limit, which a program
    /// writes as `Duration::MAX`.
    #[serde(with = "Period::<SECOND, CENTURY>", skip_serializing_if = "is_forever")]
    pub dead_letter_max_age: Duration,
}

/// Which member of a group gets a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default = "Stream::blank", deny_unknown_fields)]
#[schemars(extend("required" = ["name", "filter"]))]
#[non_exhaustive]
pub struct Stream {
    /// The messages are stored under this name, so a renamed stream starts empty.
    pub name: String,
    /// The topics to keep. No topic may match two streams.
    pub filter: String,
    /// The tenant whose topics those are.
    pub tenant: Option<String>,
    /// Older messages are removed. Default: no limit.
    #[serde(with = "Period::<SECOND, CENTURY>")]
    pub max_age: Option<Duration>,
    /// Above this size the oldest messages are removed. A message counts its topic, properties and
    /// payload. Default: no limit, which a program writes as `u64::MAX`.
    #[serde(with = "Size::<1, PIB>", skip_serializing_if = "is_unlimited")]
    pub max_size: u64,
}

impl Queue {
    pub fn new(group: impl Into<String>) -> Self {
        Self {
            group: group.into(),
            tenant: None,
            filter: None,
            dispatch: Dispatch::Spread,
            max_deliveries: None,
            ack_timeout: None,
            dead_letter: None,
            dead_letter_max_age: Duration::MAX,
        }
    }

    /// The group's name outside its tenant.
    pub fn qualified_group(&self) -> String {
        namespace(&self.tenant).map_or(self.group.clone(), |it| it.qualify_group(&self.group))
    }

    /// The same for its filter.
    pub fn qualified_filter(&self) -> Option<String> {
        self.filter.as_deref().map(|filter| qualify(&self.tenant, filter))
    }

    /// The defaults for serde. The required keys get placeholders, which a file has to replace.
    fn blank() -> Self {
        Self::new("")
    }
}

impl Stream {
    pub fn new(name: impl Into<String>, filter: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            filter: filter.into(),
            tenant: None,
            max_age: None,
            max_size: u64::MAX,
        }
    }

    /// Its filter outside its tenant.
    pub fn qualified_filter(&self) -> String {
        qualify(&self.tenant, &self.filter)
    }

    /// The defaults for serde. The required keys get placeholders, which a file has to replace.
    fn blank() -> Self {
        Self::new("", "")
    }
}

fn namespace(tenant: &Option<String>) -> Option<Namespace> {
    Namespace::new(tenant.as_deref()?).ok()
}

fn qualify(tenant: &Option<String>, filter: &str) -> String {
    namespace(tenant).map_or(filter.into(), |it| it.qualify(filter))
}

fn is_forever(age: &Duration) -> bool {
    *age == Duration::MAX
}

pub(super) fn check_queues(queues: &[Queue], mistakes: &mut Mistakes) {
    for (index, queue) in queues.iter().enumerate() {
        let mut check =
            |key: &str, result| mistakes.check(&format!("queues[{index}].{key}"), result);
        let twin = queues[..index]
            .iter()
            .position(|other| other.qualified_group() == queue.qualified_group());
        check("group", check_name(&queue.group, twin.map(|at| format!("queues[{at}]"))));
        if queue.group.starts_with(TENANT_GROUP_PREFIX) {
            check(
                "group",
                Err(format!("must not start with {TENANT_GROUP_PREFIX}; set tenant instead")),
            );
        }
        check("tenant", check_tenant(queue.tenant.as_deref()));
        check("filter", queue.filter.as_deref().map_or(Ok(()), check_filter));
        check("dead_letter", queue.dead_letter.as_deref().map_or(Ok(()), check_prefix));
    }
}

pub(super) fn check_streams(streams: &[Stream], mistakes: &mut Mistakes) {
    for (index, stream) in streams.iter().enumerate() {
        let mut check =
            |key: &str, result| mistakes.check(&format!("streams[{index}].{key}"), result);
        let twin = streams[..index].iter().position(|other| other.name == stream.name);
        check("name", check_name(&stream.name, twin.map(|at| format!("streams[{at}]"))));
        let overlap = || check_overlap(&stream.qualified_filter(), &streams[..index]);
        check("tenant", check_tenant(stream.tenant.as_deref()));
        check("filter", check_filter(&stream.filter).and_then(|()| overlap()));
    }
}

pub(super) fn check_tenant(name: Option<&str>) -> Result<(), String> {
    let Some(name) = name else { return Ok(()) };
    Namespace::new(name).map(drop).map_err(|why| format!("cannot be {name:?}: {}", why.detail))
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
    let overlap = earlier
        .iter()
        .find_map(|it| Some((&it.name, intersection(&it.qualified_filter(), filter)?)));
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
