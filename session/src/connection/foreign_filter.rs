//! Filters that have a special meaning on other brokers. As ordinary filters they would be granted,
//! and their subscribers would wait for ever.

use keelmq_protocol::{Reason, Violation};

/// EMQX's clients subscribe to `$queue/FILTER` to join a group that has no name.
const QUEUE_PREFIX: &str = "$queue/";

/// With these, EMQX allows one subscriber to a topic, and Eclipse Amlen shares a subscription.
const UNSUPPORTED_PREFIXES: [&str; 2] = ["$exclusive/", "$SharedSubscription/"];

/// The filter that means the same here.
pub(super) fn translate(filter: &str) -> Box<str> {
    if filter.starts_with(QUEUE_PREFIX) { format!("$share/{filter}").into() } else { filter.into() }
}

pub(super) fn check(filter: &str) -> Result<(), Violation> {
    if UNSUPPORTED_PREFIXES.iter().any(|prefix| filter.starts_with(prefix)) {
        let detail = "this prefix is another broker's; subscribe to $share/GROUP/FILTER";
        return Err(Violation::new(Reason::TopicFilterInvalid, detail));
    }
    Ok(())
}
