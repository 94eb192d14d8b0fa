//! Requests that read. They become queries, which no log holds.

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use super::{Desk, Errand, Part, Waiter};
use crate::replica::{Answer, Page, Query};
use crate::shard::Gathered;
use crate::{
    Finding, Host, Inspection, Reply, RetainedCursor, RetainedPage, RetainedQuery, SessionReport,
    ShardId, ShardSet, Totals,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueryId(u64);

pub(super) struct Question {
    shard: ShardId,
    query: Query,
    part: Part,
}

pub(crate) enum Read {
    /// Asks these shards, once what was submitted earlier is applied.
    Ask(ShardSet, Query, Part),
    Session(Option<SessionReport>, Reply<Option<SessionReport>>),
    Totals(Totals, Reply<Totals>),
    Finding(Option<Finding>, Reply<Finding>),
    Retained(Scan),
    Snapshot(Result<Page, String>, Reply<Result<Page, String>>),
}

/// The reading of one page of retained messages.
pub(crate) struct Scan {
    pattern: Box<str>,
    /// `None` after the last shard.
    cursor: Option<RetainedCursor>,
    is_flushed: bool,
    read_at: Position,
    page: Gathered,
    reply: Reply<RetainedPage>,
}

impl Desk {
    /// The query of an [`Errand::Ask`], unless it has been answered.
    pub fn query(&self, id: QueryId) -> Option<&Query> {
        self.questions.get(&id).map(|question| &question.query)
    }

    /// What a new leader of `shard` has to be asked again.
    pub fn unanswered(&self, shard: ShardId) -> impl Iterator<Item = (QueryId, &Query)> {
        let of_shard = self.questions.iter().filter(move |(_, question)| question.shard == shard);
        of_shard.map(|(id, question)| (*id, &question.query))
    }

    pub(super) fn ask(&mut self, shard: ShardId, query: Query, part: Part) {
        self.last_question.0 += 1;
        let part = self.extend(part);
        self.questions.insert(self.last_question, Question { shard, query, part });
        self.errands.push_back(Errand::Ask(shard, self.last_question));
    }

    pub(super) fn on_answer(&mut self, id: QueryId, answer: Answer, host: &mut impl Host) {
        let Some(Question { shard, part, .. }) = self.questions.remove(&id) else { return };
        let shards = self.lanes.len();
        match self.waiter(part) {
            Waiter::Read(read) => read.take(answer, shards),
            Waiter::Verdict(verdict) => verdict.take(shard, answer),
            _ => {}
        }
        self.finish(part, host);
    }

    pub(super) fn read_session(
        &mut self,
        client_id: String,
        reply: Reply<Option<SessionReport>>,
        host: &mut impl Host,
    ) {
        let shard = self.shard_of(client_id.as_bytes());
        let read = Read::Session(None, reply);
        self.read([shard].into_iter().collect(), Query::Session(client_id), read, host);
    }

    pub(super) fn read_totals(&mut self, reply: Reply<Totals>, host: &mut impl Host) {
        let read = Read::Totals(Totals::default(), reply);
        self.read(self.shard_ids().collect(), Query::Totals, read, host);
    }

    /// A snapshot does not change, so this waits for no earlier request.
    pub(super) fn read_snapshot(
        &mut self,
        shard: ShardId,
        query: Query,
        reply: Reply<Result<Page, String>>,
        host: &mut impl Host,
    ) {
        let part = self.begin(Waiter::Read(Box::new(Read::Snapshot(Err(String::new()), reply))));
        self.ask(shard, query, part);
        self.finish(part, host);
    }

    pub(super) fn inspect(
        &mut self,
        shard: ShardId,
        inspection: Box<Inspection>,
        reply: Reply<Finding>,
        host: &mut impl Host,
    ) {
        let read = Read::Finding(None, reply);
        self.read([shard].into_iter().collect(), Query::Inspect(inspection), read, host);
    }

    fn read(&mut self, shards: ShardSet, query: Query, read: Read, host: &mut impl Host) {
        let answered = self.begin(Waiter::Read(Box::new(read)));
        let asked = self.begin(Waiter::Read(Box::new(Read::Ask(shards, query, answered))));
        for shard in self.shard_ids() {
            // In a cluster, a shard that is down must not hold up questions to the others.
            if self.is_alone() || shards.contains(shard) {
                self.flush_lane(shard, self.latest_batch(shard), asked);
            }
        }
        self.finish(asked, host);
    }

    /// An update that reached the subscriber before this began must be in the page, or the page
    /// would undo it. So the end of the queue is read first, and then all updates are awaited.
    pub(super) fn read_retained(
        &mut self,
        RetainedQuery { pattern, mut cursor, reader }: RetainedQuery,
        reply: Reply<RetainedPage>,
        host: &mut impl Host,
    ) {
        if is_literal(&pattern) {
            cursor.shard = self.shard_of(pattern.as_bytes());
        }
        let (cursor, read_at, page) = (Some(cursor), Position::default(), Gathered::default());
        let scan = Scan { pattern, cursor, is_flushed: false, read_at, page, reply };
        let part = self.begin(Waiter::Read(Box::new(Read::Retained(scan))));
        if let Some(tenure) = reader {
            self.ask(tenure.session.shard, Query::QueueEnd(tenure), part);
        }
        self.finish(part, host);
    }

    pub(super) fn await_retained_everywhere(&mut self, queues: ShardSet, part: Part) {
        self.await_retained(queues, part);
        let part = self.extend(part);
        self.errands.push_back(Errand::FlushPeers(queues, part));
    }

    pub(super) fn await_retained(&mut self, queues: ShardSet, part: Part) {
        for shard in self.shard_ids() {
            self.flush_lane(shard, self.lanes[shard.index()].last_retained, part);
        }
        for shard in queues.iter() {
            self.hurry_lane(shard, self.latest_batch(shard));
            self.await_applied(shard, self.latest_batch(shard), part);
        }
    }

    pub(super) fn read_on(&mut self, read: Read, host: &mut impl Host) {
        match read {
            Read::Ask(shards, query, part) => {
                shards.iter().for_each(|shard| self.ask(shard, query.clone(), part));
                self.finish(part, host);
            }
            Read::Session(report, reply) => _ = reply.send(report),
            Read::Totals(totals, reply) => _ = reply.send(totals),
            Read::Finding(finding, reply) => _ = finding.map(|it| reply.send(it)),
            Read::Retained(scan) => self.scan_on(scan, host),
            Read::Snapshot(page, reply) => _ = reply.send(page),
        }
    }

    fn scan_on(&mut self, mut scan: Scan, host: &mut impl Host) {
        let Some(RetainedCursor { shard, from }) =
            scan.cursor.clone().filter(|_| !scan.page.spent.is_full())
        else {
            let Scan { cursor: next, read_at, page, reply, .. } = scan;
            return drop(reply.send(RetainedPage { messages: page.messages, next, read_at }));
        };
        let query = Query::Retained(scan.pattern.clone(), from, scan.page.spent);
        let is_flushed = std::mem::replace(&mut scan.is_flushed, true);
        let part = self.begin(Waiter::Read(Box::new(Read::Retained(scan))));
        if is_flushed {
            self.ask(shard, query, part);
        } else {
            self.await_retained_everywhere(ShardSet::default(), part);
        }
        self.finish(part, host);
    }
}

impl Read {
    fn take(&mut self, answer: Answer, shards: usize) {
        match (self, answer) {
            (Self::Session(report, _), Answer::Session(answer)) => *report = answer,
            (Self::Totals(sum, _), Answer::Totals(totals)) => sum.add(&totals),
            (Self::Finding(finding, _), Answer::Inspect(answer)) => *finding = Some(answer),
            (Self::Retained(scan), Answer::QueueEnd(end)) => scan.read_at = end,
            (Self::Retained(scan), Answer::Retained(more, rest)) => scan.take(more, rest, shards),
            (Self::Snapshot(page, _), Answer::Snapshot(answer)) => *page = answer,
            _ => {}
        }
    }
}

impl Scan {
    fn take(&mut self, more: Gathered, rest: Option<Box<[u8]>>, shards: usize) {
        self.page.messages.extend(more.messages);
        self.page.spent = more.spent;
        let Some(RetainedCursor { shard, .. }) = self.cursor.take() else { return };
        let next = ShardId(shard.0 + 1);
        if let Some(from) = rest {
            self.cursor = Some(RetainedCursor { shard, from });
        } else if next.index() < shards && !is_literal(&self.pattern) {
            self.cursor = Some(RetainedCursor { shard: next, from: Box::default() });
        }
    }
}

pub(super) fn is_literal(pattern: &str) -> bool {
    // A search for one character goes a word at a time, and one for either does not.
    !pattern.contains('+') && !pattern.contains('#')
}
