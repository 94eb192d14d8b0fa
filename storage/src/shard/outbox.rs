//! Messages that cross to other shards exactly once.
//!
//! A QoS 2 message commits together with its packet id, and a will together with the end of its
//! connection. Both wait here as numbered outbox entries until every target has committed its part.
//! A target remembers the last number from each source shard, so forwarding again is harmless. The
//! shard messages between backlogs and their members travel in the same way.
//!
//! This module is the stored state. `replica/forwarder.rs` does the forwarding.

use std::collections::BTreeMap;

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use super::tables::Tables;
use crate::disk::Family;
use crate::error::StoreError;
use crate::format::{self, encode};
use crate::ids::{QueueKey, ShardHash, ShardSet};
use crate::log::{
    Amount, AssignmentBatch, DownShards, MemberId, OutboxEntry, OutboxSeq, Outcome, ShardMessage,
};
use crate::route::Targets;

/// At this weight the outbox is congested, and messages that can wait on disk are not posted.
const CONGESTED_BYTES: usize = 32 << 20;

/// While its shard messages weigh this much, no backlog assigns. Each assignment is a copy of its
/// message.
const MAX_SHARD_MESSAGE_BYTES: usize = 8 << 20;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Outbox {
    /// The number of the last outbox entry posted. The first is 1.
    pub(crate) last: u64,
    /// The last number that this shard has accepted from each source shard, by index.
    pub(crate) accepted: Vec<u64>,
    /// The outbox entries up to this number have been written by a checkpoint.
    pub(crate) saved: u64,
    /// The shard messages of the log entry that is being applied.
    drafts: BTreeMap<ShardHash, Vec<ShardMessage>>,
    /// By number. An item leaves once it is in its own targets, so there may be gaps.
    #[serde(skip)]
    items: BTreeMap<u64, OutboxItem>,
    #[serde(skip)]
    bytes: usize,
    /// The part of `bytes` that is shard messages for shards that are up.
    #[serde(skip)]
    message_bytes: usize,
    /// The weight of the assignments among the drafts. It is not stored, since no checkpoint comes
    /// between making them and sealing them.
    #[serde(skip)]
    drafted_bytes: usize,
    /// The header stores this at its end.
    #[serde(skip)]
    pub(super) down: Option<DownShards>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum OutboxItem {
    Entry(OutboxEntry),
    ShardMessages(ShardHash, Vec<ShardMessage>),
}

impl OutboxItem {
    pub(crate) fn entry(&self) -> Option<&OutboxEntry> {
        if let Self::Entry(entry) = self { Some(entry) } else { None }
    }

    /// The entry, if it has yet to be given its targets.
    pub(crate) fn unrouted(&self) -> Option<&OutboxEntry> {
        self.entry().filter(|entry| entry.targets.is_none())
    }

    fn weight(&self) -> usize {
        const OVERHEAD: usize = 256;
        OVERHEAD
            + match self {
                Self::Entry(entry) => entry.message.as_stored().len(),
                Self::ShardMessages(_, messages) => messages.iter().map(ShardMessage::weight).sum(),
            }
    }
}

impl Outbox {
    pub(crate) fn post(&mut self, entry: OutboxEntry) {
        self.last += 1;
        self.push(self.last, OutboxItem::Entry(entry));
    }

    pub(crate) fn send(&mut self, to: ShardHash, message: ShardMessage) {
        self.drafts.entry(to).or_default().push(message);
    }

    pub(super) fn assign(&mut self, batch: AssignmentBatch) {
        let (to, message) = (batch.member_id.session.shard.into(), ShardMessage::Assign(batch));
        self.drafted_bytes += message.weight();
        self.send(to, message);
    }

    pub(super) fn bytes_to_assign(&self) -> usize {
        MAX_SHARD_MESSAGE_BYTES.saturating_sub(self.message_bytes + self.drafted_bytes)
    }

    pub(crate) fn can_assign(&self) -> bool {
        self.bytes_to_assign() > 0
    }

    /// The parts of the [`ShardMessage::Outcomes`] that an assignment's outcome is added to.
    pub(super) fn outcomes_for(
        &mut self,
        to: QueueKey,
        from: MemberId,
    ) -> (&mut Amount, &mut Vec<(Position, Outcome)>) {
        let messages = self.drafts.entry(to.shard.into()).or_default();
        let is_open = matches!(
            messages.last(),
            Some(ShardMessage::Outcomes { backlog, member_id, .. })
                if (*backlog, *member_id) == (to.id, from)
        );
        if !is_open {
            let (freed, outcomes) = Default::default();
            messages.push(ShardMessage::Outcomes {
                backlog: to.id,
                member_id: from,
                freed,
                outcomes,
            });
        }
        match messages.last_mut() {
            Some(ShardMessage::Outcomes { freed, outcomes, .. }) => (freed, outcomes),
            _ => unreachable!("one has just been added"),
        }
    }

    /// Posts the shard messages of a log entry, as one item for each target.
    pub(crate) fn seal(&mut self) {
        self.drafted_bytes = 0;
        while let Some((to, messages)) = self.drafts.pop_first() {
            self.last += 1;
            self.push(self.last, OutboxItem::ShardMessages(to, messages));
        }
    }

    fn push(&mut self, number: u64, item: OutboxItem) {
        let (bytes, message_bytes) = self.weigh(&item);
        (self.bytes, self.message_bytes) = (self.bytes + bytes, self.message_bytes + message_bytes);
        self.items.insert(number, item);
    }

    /// What an item adds to `bytes`, and to `message_bytes`.
    fn weigh(&self, item: &OutboxItem) -> (usize, usize) {
        let is_down =
            |to: &ShardHash, down: DownShards| down.shards.contains(to.shard(down.of.into()));
        match item {
            OutboxItem::Entry(_) => (item.weight(), 0),
            OutboxItem::ShardMessages(to, _) if self.down.is_some_and(|it| is_down(to, it)) => {
                (0, 0)
            }
            OutboxItem::ShardMessages(..) => (item.weight(), item.weight()),
        }
    }

    pub(crate) fn down(&self) -> Option<DownShards> {
        self.down
    }

    pub(super) fn set_down(&mut self, down: Option<DownShards>) {
        (self.down, self.bytes, self.message_bytes) = (down, 0, 0);
        std::mem::take(&mut self.items).into_iter().for_each(|(number, it)| self.push(number, it));
    }

    pub(crate) fn is_congested(&self) -> bool {
        self.bytes >= CONGESTED_BYTES
    }

    pub(crate) fn last(&self) -> u64 {
        self.last
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(crate) fn has_entry_of(&self, client_id: &str) -> bool {
        self.entries_of(client_id).next().is_some()
    }

    /// The shards that a client's routed entries go to, in a store of `shards`.
    pub(crate) fn targets_of(&self, client_id: &str, shards: usize) -> ShardSet {
        let targets = |it: &OutboxEntry| Some(it.targets.as_ref()?.all_shards(&it.message, shards));
        self.entries_of(client_id).filter_map(targets).flat_map(ShardSet::iter).collect()
    }

    fn entries_of(&self, client_id: &str) -> impl Iterator<Item = &OutboxEntry> {
        let entries = self.items.values().rev().filter_map(OutboxItem::entry);
        entries.filter(move |entry| match &entry.author {
            Some(author) => *author.client_id == *client_id,
            None => entry.message.parts().publisher == client_id.as_bytes(),
        })
    }

    pub(crate) fn after(&self, number: u64) -> impl Iterator<Item = (u64, &OutboxItem)> {
        self.items.range(number.saturating_add(1)..).map(|(number, item)| (*number, item))
    }

    pub(crate) fn route(&mut self, number: u64, targets: Targets, tables: &mut Tables) {
        let Some(item) = self.items.get_mut(&number) else { return };
        let OutboxItem::Entry(entry) = item else { return };
        // A leader that has been replaced may route it too, and the first in the log counts.
        entry.targets.get_or_insert(targets);
        if number <= self.saved {
            tables.put(Family::Outbox, tables.key(&[number], &[]), encode(item));
        }
    }

    pub(super) fn forget_relays(&mut self, tables: &mut Tables) {
        for (number, item) in &mut self.items {
            let OutboxItem::Entry(entry) = item else { continue };
            let relays = entry.targets.as_mut().map(|targets| std::mem::take(&mut targets.relays));
            if *number <= self.saved && relays.is_some_and(|relays| !relays.is_empty()) {
                tables.put(Family::Outbox, tables.key(&[*number], &[]), encode(item));
            }
        }
    }

    pub(super) fn confirm_up_to(&mut self, last: u64, tables: &mut Tables) {
        self.confirm(self.items.range(..=last).map(|(number, _)| *number).collect(), tables);
    }

    pub(super) fn confirm(&mut self, numbers: Vec<u64>, tables: &mut Tables) {
        for number in numbers {
            let Some(item) = self.items.remove(&number) else { continue };
            let (bytes, message_bytes) = self.weigh(&item);
            (self.bytes, self.message_bytes) =
                (self.bytes - bytes, self.message_bytes - message_bytes);
            if number <= self.saved {
                tables.delete(Family::Outbox, tables.key(&[number], &[]));
            }
        }
    }

    /// Whether `seq` is the next from its source shard. If so, it is recorded as accepted.
    pub(crate) fn accept(&mut self, seq: OutboxSeq) -> bool {
        if self.accepted.len() <= seq.source.index() {
            self.accepted.resize(seq.source.index() + 1, 0);
        }
        let accepted = &mut self.accepted[seq.source.index()];
        let is_next = (seq.after..seq.number).contains(accepted);
        if is_next {
            *accepted = seq.number;
        }
        is_next
    }

    pub(super) fn save(&mut self, tables: &mut Tables) {
        for (number, item) in self.after(self.saved) {
            tables.put(Family::Outbox, tables.key(&[number], &[]), encode(item));
        }
        self.saved = self.last;
    }

    pub(crate) fn load(&mut self, tables: &Tables) -> Result<(), StoreError> {
        tables.scan_all(Family::Outbox, |key, value| {
            let (number, _) = format::split_key(Family::Outbox, key)?;
            self.push(number, format::decode(Family::Outbox, value)?);
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::ShardId;

    #[test]
    fn a_target_neither_skips_nor_repeats() {
        let mut outbox = Outbox::default();
        let mut accept =
            |after, number| outbox.accept(OutboxSeq { source: ShardId(3), number, after });
        assert!(accept(0, 2));
        assert!(!accept(0, 2), "a repeat");
        assert!(!accept(5, 9), "entry 5 is missing");
        assert!(accept(2, 5));
        assert!(accept(0, 9), "a restarted source knows of no previous entry");
    }
}
