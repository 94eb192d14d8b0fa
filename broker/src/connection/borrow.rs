//! Subscriptions that take from a backlog: `$share/GROUP/FILTER` and `$replay/FROM/FILTER`.

use std::time::SystemTime;

use keelmq_protocol::{Filter, REPLAY_PREFIX, Reason, Violation};
use keelmq_storage::request::Request;
use keelmq_storage::session::{Change, Connect, Replay};
use keelmq_storage::time::Timestamp;

use super::{Connection, End};
use crate::config::parse_duration;
use crate::worker::Worker;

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

/// Whether a valid filter takes from a backlog.
pub fn takes_assignments(filter: &str) -> bool {
    filter.starts_with(REPLAY_PREFIX) || Filter::parse(filter).is_ok_and(|it| it.group.is_some())
}

/// `None` unless `filter` asks for a replay.
pub fn parse_replay(filter: Filter<'_>, worker: &Worker) -> Result<Option<Replay>, Violation> {
    let Some(rest) = filter.pattern.strip_prefix(REPLAY_PREFIX) else { return Ok(None) };
    let (from, pattern) = rest.split_once('/').filter(|it| !it.1.is_empty()).ok_or(MALFORMED)?;
    if filter.group.is_some() || takes_assignments(pattern) {
        return Err(SHARED);
    }
    let from = parse_start(from, worker.node.store.clock().now()).ok_or(MALFORMED)?;
    let is_own = |name: &str| worker.config.streams.iter().any(|it| it.name == name);
    let streams = worker.node.routes.read().streams_of(pattern, is_own);
    if streams.is_empty() {
        return Err(NO_STREAM);
    }
    Ok(Some(Replay { streams, pattern: pattern.into(), from }))
}

fn parse_start(text: &str, now: Timestamp) -> Option<Timestamp> {
    if text == "earliest" {
        return Some(Timestamp::default());
    }
    let Ok(time) = humantime::parse_rfc3339(text) else {
        return Some(now.before(parse_duration(text)?));
    };
    // The broker's clock does not follow when the wall clock is set, so a date counts as an age.
    Some(match SystemTime::now().duration_since(time) {
        Ok(age) => now.before(age),
        Err(ahead) => now.after(ahead.duration()),
    })
}

impl Connection {
    /// Commits a change to such subscriptions, which the store has to know of for any session.
    pub(super) async fn commit_seats(&mut self, change: Change) -> Result<(), End> {
        if self.session.handle.is_none() {
            self.enrol().await?;
        }
        let Some(handle) = self.session.handle else { return Ok(()) };
        let done = {
            let mut worker = self.worker.borrow_mut();
            worker.clients.own(self.session.id).outbound.expect_loans();
            worker.ask(|reply| Request::Change(handle, change, reply))
        };
        Ok(self.wait(done).await?)
    }

    /// Has the store make a record of a clean session, for as long as this connection lasts.
    async fn enrol(&mut self) -> Result<(), End> {
        let connected = {
            let mut worker = self.worker.borrow_mut();
            let client = worker.clients.own(self.session.id);
            let connect = Box::new(Connect {
                client_id: self.session.client_id.to_string(),
                identity: client.login.principal.identity.clone(),
                may_replace_user: true,
                connection: self.session.id,
                clean_start: true,
                expiry_secs: 0,
                will: None,
                window: client.outbound.window.limit(),
                bridge: None,
                starts_over: false,
                takes_assignments: true,
            });
            worker.ask(|reply| Request::Connect(connect, reply))
        };
        self.session.handle = self.wait(connected).await?.ok().and_then(|it| it.handle);
        Ok(())
    }
}
