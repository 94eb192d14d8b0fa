//! Reads the filters that take from a backlog: `$share/GROUP/FILTER` and `$replay/FROM/FILTER`.

use keelmq_protocol::{Filter, Namespace, REPLAY_PREFIX, Reason, Violation};
use keelmq_storage::session::Replay;
use keelmq_storage::time::Timestamp;

use crate::worker::Worker;

/// `humantime` can overflow on a longer number, and no real age needs one.
const MAX_AGE_DIGITS: usize = 11;

const MALFORMED: Violation = Violation::new(
    Reason::TopicFilterInvalid,
    "a replay is $replay/FROM/FILTER, where FROM is earliest, a time such as \
     2030-01-31T12:00:00Z, or an age such as 1h",
);

const SHARED: Violation = Violation::new(Reason::TopicFilterInvalid, "a replay cannot be shared");

const NO_STREAM: Violation = Violation::new(
    Reason::TopicFilterInvalid,
    "no stream keeps the topics of this replay ([[streams]])",
);

/// Whether a valid filter names a group or a replay. The store must know of such a subscription
/// even if the session is clean.
pub(super) fn takes_from_backlog(filter: &str) -> bool {
    filter.starts_with(REPLAY_PREFIX) || Filter::parse(filter).is_ok_and(|it| it.group.is_some())
}

/// `None` unless `filter` asks for a replay.
///
/// A tenant replays only its own streams. One that several tenants share is not emptied when one of
/// them is deleted, so the next tenant of that name would read its predecessor's messages.
pub(super) fn parse_replay(
    filter: Filter,
    tenant: Option<&Namespace>,
    worker: &Worker,
) -> Result<Option<Replay>, Violation> {
    let Some(rest) = filter.pattern.strip_prefix(REPLAY_PREFIX) else { return Ok(None) };
    let (from, pattern) = rest.split_once('/').filter(|it| !it.1.is_empty()).ok_or(MALFORMED)?;
    if filter.group.is_some() || takes_from_backlog(pattern) {
        return Err(SHARED);
    }
    let from = parse_start(from, worker).ok_or(MALFORMED)?;
    let is_own = |name: &str| worker.settings.streams.iter().any(|it| it == name);
    let prefix = tenant.map_or("", Namespace::prefix);
    let streams = worker.shared.routes.read().streams_of(pattern, prefix, is_own);
    if streams.is_empty() {
        return Err(NO_STREAM);
    }
    Ok(Some(Replay { streams, pattern: pattern.into(), from }))
}

fn parse_start(text: &str, worker: &Worker) -> Option<Timestamp> {
    let now = worker.now.timestamp;
    if text == "earliest" {
        return Some(Timestamp::default());
    }
    let Ok(date) = humantime::parse_rfc3339(text) else {
        let is_short = text.bytes().filter(u8::is_ascii_digit).count() <= MAX_AGE_DIGITS;
        return Some(now.before(is_short.then(|| humantime::parse_duration(text).ok())??));
    };
    // The broker's clock does not follow when the wall clock is set, so a date becomes an age.
    Some(match worker.shell.date().duration_since(date) {
        Ok(age) => now.before(age),
        Err(ahead) => now.after(ahead.duration()),
    })
}
