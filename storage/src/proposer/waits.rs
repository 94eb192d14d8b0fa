//! How a request waits for several things, which may finish in any order.

use std::collections::VecDeque;

use slab::Slab;

use super::waiter::{WaitId, Waiter};
use crate::ids::{ShardId, ShardSet};
use crate::request::Receipt;

pub(crate) struct Waits {
    open: Slab<Wait>,
    /// By shard.
    progress: Vec<ShardProgress>,
}

struct Wait {
    unfinished: u32,
    waiter: Waiter,
}

#[derive(Default)]
struct ShardProgress {
    applied: Milestone,
    /// The batch is applied, and its outbox entries are in all their targets.
    settled: Milestone,
    /// The batch is applied, and its outbox entries are routed and relayed. This and `arrived`
    /// count only where they are ahead of `settled`.
    relayed: Milestone,
    /// By target: the batch is relayed, and its outbox entries for that target have arrived. It is
    /// empty until it is needed.
    arrived: Vec<Milestone>,
    /// How many wait in `relayed` and `arrived`.
    arrival_waits: usize,
}

/// How far a shard's batches have come, and who waits for later ones.
#[derive(Default)]
struct Milestone {
    batch: u64,
    /// In order of batch.
    waiting: VecDeque<(u64, WaitId)>,
}

impl Waits {
    pub(crate) fn new(shards: u8) -> Self {
        Self {
            open: Slab::new(),
            progress: (0..shards).map(|_| ShardProgress::default()).collect(),
        }
    }

    /// Starts a wait with one part, which the caller finishes after it has added the others.
    #[inline]
    pub(crate) fn begin(&mut self, waiter: Waiter) -> WaitId {
        WaitId(self.open.insert(Wait { unfinished: 1, waiter }))
    }

    /// Another part of the same wait.
    #[inline]
    pub(crate) fn extend(&mut self, wait: WaitId) -> WaitId {
        self.open[wait.0].unfinished += 1;
        wait
    }

    pub(super) fn waiter(&mut self, wait: WaitId) -> &mut Waiter {
        &mut self.open[wait.0].waiter
    }

    #[inline]
    pub(super) fn await_applied(&mut self, shard: ShardId, batch: u64, wait: WaitId) {
        if self.progress[shard.index()].applied.batch < batch {
            let wait = self.extend(wait);
            self.progress[shard.index()].applied.expect(batch, wait);
        }
    }

    #[inline]
    pub(super) fn await_settled(&mut self, shard: ShardId, batch: u64, wait: WaitId) {
        if self.progress[shard.index()].settled.batch < batch {
            let wait = self.extend(wait);
            self.progress[shard.index()].settled.expect(batch, wait);
        }
    }

    /// Makes `wait` last until what `source` had posted by `batch` is relayed, and is in `targets`.
    pub(super) fn await_arrived(
        &mut self,
        source: ShardId,
        batch: u64,
        targets: ShardSet,
        wait: WaitId,
    ) {
        let shards = self.progress.len();
        let ShardProgress { settled, relayed, arrived, arrival_waits, .. } =
            self.progress[source.index()].with_targets(shards);
        let mut expect = |milestone: &mut Milestone| {
            if milestone.batch.max(settled.batch) < batch {
                milestone.expect(batch, wait);
                self.open[wait.0].unfinished += 1;
                *arrival_waits += 1;
            }
        };
        if targets.is_empty() {
            expect(relayed);
        }
        targets.iter().for_each(|target| expect(&mut arrived[target.index()]));
    }

    /// Starts a wait that ends when `batch` is applied.
    #[inline]
    pub(super) fn begin_for_batch(&mut self, waiter: Waiter, shard: ShardId, batch: u64) {
        let wait = self.begin(waiter);
        self.progress[shard.index()].applied.expect(batch, wait);
    }

    /// Finishes one part of a wait, and returns its waiter if that was the last.
    #[inline]
    pub(crate) fn finish(&mut self, wait: WaitId) -> Option<Waiter> {
        let open = &mut self.open[wait.0];
        open.unfinished -= 1;
        (open.unfinished == 0).then(|| self.open.remove(wait.0).waiter)
    }

    pub(crate) fn applied(&self, shard: ShardId) -> u64 {
        self.progress[shard.index()].applied.batch
    }

    pub(crate) fn settled(&self, shard: ShardId) -> u64 {
        self.progress[shard.index()].settled.batch
    }

    pub(super) fn has_arrived(&self, source: ShardId, batch: u64, target: ShardId) -> bool {
        let progress = &self.progress[source.index()];
        batch
            <= progress
                .arrived
                .get(target.index())
                .map_or(0, |it| it.batch)
                .max(progress.settled.batch)
    }

    /// Returns the last batch that has now arrived in every target.
    pub(super) fn set_arrived(&mut self, source: ShardId, batch: u64, except: ShardSet) -> u64 {
        let shards = self.progress.len();
        let ShardProgress { relayed, arrived, .. } =
            self.progress[source.index()].with_targets(shards);
        relayed.advance(batch);
        for target in ShardId::all(arrived.len() as u8).filter(|it| !except.contains(*it)) {
            arrived[target.index()].advance(batch);
        }
        arrived.iter().map(|it| it.batch).min().unwrap_or(batch)
    }

    pub(super) fn set_applied(&mut self, shard: ShardId, batch: u64) {
        self.progress[shard.index()].applied.advance(batch);
    }

    pub(super) fn set_settled(&mut self, shard: ShardId, batch: u64) {
        self.progress[shard.index()].settled.advance(batch);
    }

    /// The next wait whose batch has been applied. The caller finishes it.
    #[inline]
    pub(super) fn pop_applied(&mut self, shard: ShardId) -> Option<WaitId> {
        self.progress[shard.index()].applied.pop_reached()
    }

    /// The next wait whose batch is settled, or has arrived where that wait needs it.
    #[inline]
    pub(super) fn pop_arrived(&mut self, shard: ShardId) -> Option<WaitId> {
        let progress = &mut self.progress[shard.index()];
        if progress.arrival_waits > 0
            && let Some(wait) = progress.pop_arrival()
        {
            return Some(wait);
        }
        progress.settled.pop_reached()
    }

    /// Ends the parts for which receipts wait on `shard`, and makes those receipts fail. The caller
    /// finishes the parts. Those without a receipt have held up the next slice of such a publish.
    pub(super) fn give_up_on(&mut self, shard: ShardId) -> Vec<(Option<Receipt>, WaitId)> {
        let mut parts = Vec::new();
        let mut give_up = |milestone: &mut Milestone| {
            let before = milestone.waiting.len();
            milestone.waiting.retain(|(_, wait)| {
                let waiter = &mut self.open[wait.0].waiter;
                let receipt = match *waiter {
                    Waiter::Receipt(receipt) | Waiter::Unavailable(receipt) => Some(receipt),
                    Waiter::Slices(_) => None,
                    _ => return true,
                };
                receipt.into_iter().for_each(|receipt| *waiter = Waiter::Unavailable(receipt));
                parts.push((receipt, *wait));
                false
            });
            before - milestone.waiting.len()
        };
        for (index, progress) in self.progress.iter_mut().enumerate() {
            let ShardProgress { applied, relayed, arrived, arrival_waits, .. } = progress;
            if index == shard.index() {
                give_up(applied);
                *arrival_waits -=
                    arrived.iter_mut().chain([relayed]).map(&mut give_up).sum::<usize>();
            } else {
                *arrival_waits -= arrived.get_mut(shard.index()).map_or(0, &mut give_up);
            }
        }
        parts
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn into_waiters(self) -> impl Iterator<Item = Waiter> {
        self.open.into_iter().map(|(_, open)| open.waiter)
    }
}

impl ShardProgress {
    fn with_targets(&mut self, shards: usize) -> &mut Self {
        self.arrived.resize_with(shards, Milestone::default);
        self
    }

    fn pop_arrival(&mut self) -> Option<WaitId> {
        let wait = self.arrived.iter_mut().chain([&mut self.relayed]).find_map(|milestone| {
            milestone.advance(self.settled.batch);
            milestone.pop_reached()
        })?;
        self.arrival_waits -= 1;
        Some(wait)
    }
}

impl Milestone {
    #[inline]
    fn expect(&mut self, batch: u64, wait: WaitId) {
        if self.waiting.back().is_none_or(|(last, _)| *last <= batch) {
            return self.waiting.push_back((batch, wait));
        }
        let index = self.waiting.partition_point(|(other, _)| *other <= batch);
        self.waiting.insert(index, (batch, wait));
    }

    #[inline]
    fn pop_reached(&mut self) -> Option<WaitId> {
        self.waiting.pop_front_if(|(batch, _)| *batch <= self.batch).map(|(_, wait)| wait)
    }

    fn advance(&mut self, batch: u64) {
        self.batch = self.batch.max(batch);
    }
}
