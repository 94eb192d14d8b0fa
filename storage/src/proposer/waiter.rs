//! What is done when a wait ends.

use std::collections::BTreeMap;

use keelmq_protocol::Position;

use super::admission::Leftover;
use super::slices::Slices;
use crate::admin::{Finding, SessionReport, Totals};
use crate::ids::{ConnectionId, Cut, QueueId, ShardId, ShardSet};

use crate::query::{Answer, Query, RetainedMatches};
use crate::request::{Receipt, Reply, RetainedPage};
use crate::session::{Connected, OtherUser, RetainedCursor};
use crate::snapshot::SnapshotPage;
use crate::store::Completion;

/// Names a wait. Each copy that the proposer hands out stands for one thing that the request waits
/// for, and must be finished once.
#[derive(Clone, Copy, Debug)]
pub struct WaitId(pub(crate) usize);

pub(crate) enum Waiter {
    Receipt(Receipt),
    /// A receipt whose wait for a shard that is down has been given up.
    Unavailable(Receipt),
    Released(ConnectionId, usize),
    /// A slice of a wide publish is applied, and these are still to be proposed.
    Slices(Box<Slices>),
    Done(Reply<()>),

    Connect(Box<ConnectOutcome>),
    Read(Box<Read>),
    Verdict(Box<Verdict>),
    LeaderTask(ShardId, LeaderTask),
    Complete(Completion),
    Cut(Box<Cut>, Reply<(Cut, u8)>),
}

/// Something that a leader has proposed and waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LeaderTask {
    Tick,
    /// The relays of the outbox entries with these numbers.
    Relay {
        first: u64,
        last: u64,
    },
    /// One shard's part of them.
    Forward {
        target: ShardId,
        first: u64,
        last: u64,
    },
}

pub(crate) type ConnectReply = Reply<Result<Connected, OtherUser>>;

/// The answer to a CONNECT, held back until what it waits for is stored.
pub(crate) struct ConnectOutcome {
    pub(crate) reply: ConnectReply,
    pub(crate) result: Result<Connected, OtherUser>,
}

/// What the shards have said of the publish that is held for admission under this number.
pub(crate) struct Verdict {
    pub(crate) connection: ConnectionId,
    pub(crate) number: u64,
    pub(crate) full: Vec<(ShardId, Vec<QueueId>)>,
    pub(super) is_resend: bool,
}

impl Verdict {
    pub(crate) fn take(&mut self, shard: ShardId, answer: Answer) {
        match answer {
            Answer::Full(full) if !full.is_empty() => self.full.push((shard, full)),
            Answer::Received(is_resend) => self.is_resend = is_resend,
            _ => {}
        }
    }
}

pub(crate) enum Read {
    /// Asks these shards, once what was submitted earlier is applied.
    Ask(ShardSet, Query, WaitId),
    Session(Option<SessionReport>, Reply<Option<SessionReport>>),
    Totals(Totals, Reply<Totals>),
    Finding(Option<Finding>, Reply<Finding>),
    Retained(RetainedScan),
    /// Finishes a part of the wait for this connection's CONNECT, once the answer has named the
    /// targets of the leftover.
    OutboxTargets(ConnectionId, Leftover, WaitId),
    Snapshot(Result<SnapshotPage, String>, Reply<Result<SnapshotPage, String>>),
}

/// The reading of one page of retained messages.
pub(crate) struct RetainedScan {
    pub(crate) pattern: Box<str>,
    /// `None` after the last shard.
    pub(crate) cursor: Option<RetainedCursor>,
    pub(super) is_flushed: bool,
    /// The shards not to read, and those of them that the cursor has passed.
    pub(super) skip: ShardSet,
    pub(super) skipped: ShardSet,
    pub(crate) read_at: Position,
    pub(crate) page: RetainedMatches,
    /// The shard whose turn it is.
    pub(super) asked: ShardId,
    /// All that some of the later shards have. `None` until they have been asked.
    pub(super) ahead: Option<BTreeMap<ShardId, RetainedMatches>>,
    pub(crate) reply: Reply<RetainedPage>,
}

impl Read {
    pub(crate) fn take(&mut self, from: ShardId, answer: Answer, shards: usize) {
        match (self, answer) {
            (Self::Session(report, _), Answer::Session(answer)) => *report = answer,
            (Self::Totals(sum, _), Answer::Totals(totals)) => sum.add(&totals),
            (Self::Finding(finding, _), Answer::Inspect(answer)) => *finding = Some(answer),
            (Self::Retained(scan), Answer::QueueEnd(end)) => scan.read_at = end,
            (Self::Retained(scan), Answer::Retained(more, rest)) => {
                scan.take(from, more, rest, shards)
            }
            (Self::Snapshot(page, _), Answer::Snapshot(answer)) => *page = answer,
            (Self::OutboxTargets(_, leftover, _), Answer::OutboxTargets(targets)) => {
                leftover.targets = targets
            }
            _ => {}
        }
    }
}

impl RetainedScan {
    fn take(
        &mut self,
        from: ShardId,
        more: RetainedMatches,
        rest: Option<Box<[u8]>>,
        shards: usize,
    ) {
        if from != self.asked {
            self.ahead.get_or_insert_default().extend(rest.is_none().then_some((from, more)));
            return;
        }
        self.page.messages.extend(more.messages);
        self.page.spent = more.spent;
        let within = rest.map(|rest| RetainedCursor { shard: from, from: rest });
        self.cursor = within.or_else(|| self.start_after(from, shards));
    }

    /// Moves the cursor past the shards that are not read, or have answered ahead of their turn.
    pub(super) fn move_on(&mut self, shards: usize) {
        while let Some(RetainedCursor { shard, .. }) = self.cursor {
            let ahead = self.ahead.as_mut().filter(|_| !self.page.spent.is_full());
            if self.skip.contains(shard) {
                self.skipped.insert(shard);
            } else if let Some(more) = ahead.and_then(|ahead| ahead.remove(&shard)) {
                self.page.messages.extend(more.messages);
                self.page.spent.add_ahead(more.spent);
            } else {
                return;
            }
            self.cursor = self.start_after(shard, shards);
        }
    }

    fn start_after(&self, shard: ShardId, shards: usize) -> Option<RetainedCursor> {
        let next = ShardId(shard.0 + 1);
        (next.index() < shards && !is_literal(&self.pattern))
            .then(|| RetainedCursor { shard: next, from: Box::default() })
    }
}

pub(super) fn is_literal(pattern: &str) -> bool {
    // Two searches for one character each are faster than one search for either.
    !pattern.contains('+') && !pattern.contains('#')
}
