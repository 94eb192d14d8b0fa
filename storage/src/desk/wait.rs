//! How a request waits for several things, which may finish in any order.

use std::collections::VecDeque;

use super::admission::Verdict;
use super::connect::Outcome;
use super::read::Read;
use super::{Cut, Desk, Errand};
use crate::replica::Chore;
use crate::{ConnectionId, Event, Host, Receipt, Reply, ShardId};

/// One of the things that a request waits for. It must be passed to [`Desk::finish`] once.
#[derive(Clone, Copy, Debug)]
pub struct Part(usize);

pub(super) struct Join {
    unfinished: u32,
    pub(super) waiter: Waiter,
}

/// What happens when the last part has finished.
pub(crate) enum Waiter {
    Receipt(Receipt),
    Released(ConnectionId, usize),
    Done(Reply<()>),
    Flush(Reply<()>),
    Connect(Box<Outcome>),
    Read(Box<Read>),
    Verdict(Box<Verdict>),
    Chore(ShardId, Chore),
    Flushed(u64),
    Cut(Box<Cut>, Reply<(Cut, u8)>),
}

/// How far a lane's batches have come, and who waits for later ones.
#[derive(Default)]
pub(super) struct Milestone {
    pub(super) batch: u64,
    /// In order of batch.
    waiting: VecDeque<(u64, Part)>,
}

impl Milestone {
    #[inline]
    pub(super) fn expect(&mut self, batch: u64, part: Part) {
        if self.waiting.back().is_none_or(|(last, _)| *last <= batch) {
            return self.waiting.push_back((batch, part));
        }
        let index = self.waiting.partition_point(|(other, _)| *other <= batch);
        self.waiting.insert(index, (batch, part));
    }

    #[inline]
    fn pop_reached(&mut self) -> Option<Part> {
        self.waiting.pop_front_if(|(batch, _)| *batch <= self.batch).map(|(_, part)| part)
    }
}

impl Desk {
    /// Starts a wait with one part, which the caller finishes after it has added the others.
    #[inline]
    pub(crate) fn begin(&mut self, waiter: Waiter) -> Part {
        Part(self.joins.insert(Join { unfinished: 1, waiter }))
    }

    /// Another part of the same wait.
    #[inline]
    pub(super) fn extend(&mut self, part: Part) -> Part {
        self.joins[part.0].unfinished += 1;
        part
    }

    pub(super) fn waiter(&mut self, part: Part) -> &mut Waiter {
        &mut self.joins[part.0].waiter
    }

    #[inline]
    pub(super) fn await_applied(&mut self, shard: ShardId, batch: u64, part: Part) {
        if self.lanes[shard.index()].applied.batch < batch {
            let part = self.extend(part);
            self.lanes[shard.index()].applied.expect(batch, part);
        }
    }

    #[inline]
    pub(super) fn await_settled(&mut self, shard: ShardId, batch: u64, part: Part) {
        if self.lanes[shard.index()].settled.batch < batch {
            let part = self.extend(part);
            self.lanes[shard.index()].settled.expect(batch, part);
        }
    }

    /// Like [`Self::await_settled`], for commands that others proposed and that may linger.
    pub(super) fn flush_lane(&mut self, shard: ShardId, batch: u64, part: Part) {
        self.hurry_lane(shard, batch);
        self.await_settled(shard, batch, part);
    }

    pub(super) fn hurry_lane(&mut self, shard: ShardId, batch: u64) {
        if self.lanes[shard.index()].sealed < batch {
            self.hurry();
        }
    }

    pub(super) fn on_applied(&mut self, shard: ShardId, batch: u64, host: &mut impl Host) {
        let applied = &mut self.lanes[shard.index()].applied;
        applied.batch = applied.batch.max(batch);
        while let Some(part) = self.lanes[shard.index()].applied.pop_reached() {
            self.finish(part, host);
        }
    }

    pub(super) fn on_settled(&mut self, shard: ShardId, batch: u64, host: &mut impl Host) {
        self.on_applied(shard, batch, host);
        let settled = &mut self.lanes[shard.index()].settled;
        settled.batch = settled.batch.max(batch);
        if !self.detours.is_empty() {
            self.detours.retain(|_, (via, posted)| *via != shard || *posted > batch);
        }
        while let Some(part) = self.lanes[shard.index()].settled.pop_reached() {
            self.finish(part, host);
        }
    }

    /// A reply whose receiver has gone is dropped.
    #[inline]
    pub fn finish(&mut self, part: Part, host: &mut impl Host) {
        self.joins[part.0].unfinished -= 1;
        if self.joins[part.0].unfinished > 0 {
            return;
        }
        match self.joins.remove(part.0).waiter {
            Waiter::Receipt(receipt) => host.notify(receipt.connection, Event::Committed(receipt)),
            Waiter::Released(connection, count) => host.notify(connection, Event::Released(count)),
            Waiter::Done(reply) => _ = reply.send(()),
            Waiter::Flush(reply) => {
                self.flushes -= 1;
                _ = reply.send(());
            }
            Waiter::Connect(outcome) => self.welcome(*outcome),
            Waiter::Read(read) => self.read_on(*read, host),
            Waiter::Verdict(verdict) => self.on_verdict(*verdict, host),
            Waiter::Chore(shard, chore) => self.errands.push_back(Errand::Done(shard, chore)),
            Waiter::Flushed(token) => self.errands.push_back(Errand::Flushed(token)),
            Waiter::Cut(cut, reply) => _ = reply.send((*cut, self.lanes.len() as u8)),
        }
    }

    /// Gives up on all that is under way, whose outcome will never be known.
    pub fn abandon(mut self, host: &mut impl Host) {
        for (_, join) in std::mem::take(&mut self.joins) {
            if let Waiter::Receipt(receipt) = join.waiter {
                host.notify(receipt.connection, Event::Abandoned(receipt));
            }
        }
        self.line.into_requests().for_each(|request| request.abandon(host));
    }
}
