//! The topics and filters that mean something to the checkers.

/// The one shared subscription.
pub const GROUP: &str = "$share/g/#";

/// Its subscription id, which tells its deliveries from the others.
pub const GROUP_ID: u32 = 99;

/// The one stream, and what it keeps.
pub const STREAM: &str = "s";
pub const STREAM_FILTER: &str = "t/#";

pub const REPLAY_PREFIX: &str = "$replay/earliest/";
pub const REPLAYS: [&str; 2] = ["$replay/earliest/t/#", "$replay/earliest/t/a"];

/// The first level of a dead letter's topic.
pub const DEAD: &str = "dead";

/// The topic of all delayed messages, and of no others.
pub const DELAYED: &str = "delayed";

/// The topics that the bridge carries to the upstream, and from it.
pub const BRIDGED_OUT: &str = "b/out";
pub const BRIDGED_IN: &str = "b/in";

/// No filter matches it, so a publish to it needs only the publisher's own shard.
pub const UNWANTED: &str = "$unwanted";

/// Each has the group and the stream too. One name begins with the other.
pub const TENANTS: [&str; 2] = ["acme", "acme-2"];

/// The group and each replay have an id of their own. Other subscriptions have none.
pub fn subscription_id(filter: &str) -> Option<u32> {
    let replay = REPLAYS.iter().position(|it| *it == filter).map(|at| GROUP_ID + 1 + at as u32);
    replay.or(filter.starts_with("$share/").then_some(GROUP_ID))
}
