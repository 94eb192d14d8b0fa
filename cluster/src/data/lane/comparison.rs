//! Compares the replicas of a shard, without adding to its log.
//!
//! The leader names the last entry of its log. Each replica takes a snapshot when it has applied
//! that entry, reads it slowly, and sends its digest. One that differs from a majority is told.

use std::collections::BTreeMap;

use keelmq_storage::StoreError;
use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::replica::{DigestReader, Replica};

use super::context::ShardContext;
use super::copy::LocalCopy;
use crate::data::message::{CompareStep, ShardTraffic};

/// How long a replica waits to reach the entry.
const PATIENCE_TICKS: u64 = 100;

/// This node's part in the comparisons of one shard.
#[derive(Default)]
pub(super) struct Comparer {
    /// While this node leads one.
    round: Option<Round>,
    task: Option<Task>,
}

struct Round {
    index: u64,
    voters: usize,
    awaited: Vec<Incarnation>,
    digests: BTreeMap<Incarnation, u64>,
}

/// The making of this node's digest.
struct Task {
    leader: Incarnation,
    index: u64,
    waited_ticks: u64,
    /// `None` until the entry is applied.
    reader: Option<DigestReader>,
}

impl Comparer {
    /// Asks all replicas that can be reached, this one included. It must lead the shard.
    pub(super) fn begin(&mut self, copy: &LocalCopy, cx: &mut ShardContext<'_>) {
        let (id, index, voters) =
            (copy.replica.id(), copy.raft.last_index(), &copy.raft.config().voters);
        let others = Vec::from_iter(voters.iter().filter_map(|node| cx.view.incarnation_of(*node)));
        let Some(own) = cx.view.incarnation.filter(|_| !others.is_empty()) else { return };
        others
            .iter()
            .for_each(|to| cx.send(*to, id, ShardTraffic::Compare(index, CompareStep::Ask)));
        self.on_step(own, index, CompareStep::Ask, copy, cx);
        let awaited = others.into_iter().chain([own]).collect();
        self.round = Some(Round { index, voters: voters.len(), awaited, digests: BTreeMap::new() });
    }

    pub(super) fn on_step(
        &mut self,
        from: Incarnation,
        index: u64,
        step: CompareStep,
        copy: &LocalCopy,
        cx: &mut ShardContext<'_>,
    ) {
        let id = copy.replica.id();
        match step {
            CompareStep::Ask => {
                self.answer(id, None, cx);
                self.task = Some(Task { leader: from, index, waited_ticks: 0, reader: None });
            }
            CompareStep::Digest(digest) => self.on_digest(from, index, digest),
            CompareStep::Outvoted => cx.exchange.comparison().outvoted.insert(id),
        }
    }

    /// Has to be called before each entry is applied.
    #[inline]
    pub(super) fn on_applied(&mut self, replica: &mut Replica) -> Result<(), StoreError> {
        if let Some(task) =
            self.task.as_mut().filter(|it| it.reader.is_none() && it.index == replica.applied())
        {
            task.reader = Some(replica.begin_digest()?);
        }
        Ok(())
    }

    pub(super) fn tick(&mut self) {
        self.task.iter_mut().for_each(|task| task.waited_ticks += 1);
    }

    /// Reads on within `budget_bytes`, and gives the verdict once all have answered.
    pub(super) fn advance(
        &mut self,
        copy: &mut LocalCopy,
        budget_bytes: &mut usize,
        cx: &mut ShardContext<'_>,
    ) -> Result<(), StoreError> {
        let id = copy.replica.id();
        // A snapshot keeps deleted messages on the disk.
        if copy.raft.is_blank() || cx.lane.store.storage().journal.is_low_on_space() {
            self.answer(id, None, cx);
        }
        self.on_applied(&mut copy.replica)?;
        match &mut self.task {
            Some(Task { reader: Some(reader), .. }) => match reader.read(budget_bytes) {
                Ok(None) => {}
                Ok(digest) => self.answer(id, digest, cx),
                Err(error) => {
                    // The scrub of this node's files will report it, if it is damage.
                    tracing::warn!(shard = id.0, "cannot compare a replica: {error}");
                    self.answer(id, None, cx);
                }
            },
            Some(task)
                if task.index < copy.replica.applied() || task.waited_ticks > PATIENCE_TICKS =>
            {
                self.answer(id, None, cx)
            }
            Some(_) | None => {}
        }
        if let Some(round) = self.round.take_if(|round| round.awaited.is_empty()) {
            round.conclude(id, cx);
        }
        Ok(())
    }

    pub(super) fn is_leading(&self) -> bool {
        self.round.is_some()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.round.is_none() && self.task.is_none()
    }

    pub(super) fn forget(&mut self, gone: Incarnation) {
        self.task.take_if(|task| task.leader == gone);
        self.round.iter_mut().for_each(|round| round.awaited.retain(|it| *it != gone));
    }

    fn answer(&mut self, id: ShardId, digest: Option<u64>, cx: &mut ShardContext<'_>) {
        let Some(Task { leader, index, .. }) = self.task.take() else { return };
        match cx.view.incarnation == Some(leader) {
            true => self.on_digest(leader, index, digest),
            false => cx.send(leader, id, ShardTraffic::Compare(index, CompareStep::Digest(digest))),
        }
    }

    fn on_digest(&mut self, from: Incarnation, index: u64, digest: Option<u64>) {
        if let Some(round) = self.round.as_mut().filter(|it| it.index == index) {
            round.awaited.retain(|it| *it != from);
            round.digests.extend(digest.map(|digest| (from, digest)));
        }
    }
}

impl Round {
    fn conclude(self, id: ShardId, cx: &mut ShardContext<'_>) {
        let votes = |digest: &u64| self.digests.values().filter(|it| *it == digest).count();
        let Some(commonest) = self.digests.values().copied().max_by_key(votes) else { return };
        let outvoted = Vec::from_iter(self.digests.iter().filter(|(_, it)| **it != commonest));
        if outvoted.is_empty() {
            return cx.exchange.comparison().agreeing.set(id, self.digests.len() > 1);
        }
        tracing::error!(shard = id.0, entry = self.index, "the replicas of a shard differ");
        cx.exchange.comparison().differing.insert(id);
        for (to, _) in outvoted.into_iter().filter(|_| 2 * votes(&commonest) > self.voters) {
            match cx.view.incarnation == Some(*to) {
                true => cx.exchange.comparison().outvoted.insert(id),
                false => cx.send(*to, id, ShardTraffic::Compare(self.index, CompareStep::Outvoted)),
            }
        }
    }
}
