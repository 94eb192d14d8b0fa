//! Messages that cross to other shards exactly once.
//!
//! A QoS 2 message commits together with its packet id, and a will together with the end of its
//! connection. Both wait here as numbered outbox entries until every target has committed its part.
//! A target remembers the last number from each source shard, so forwarding again is harmless. The
//! shard messages between backlogs and their members travel in the same way.
//!
//! This module is the stored state. `replica/forwarder.rs` does the forwarding.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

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

/// The most shard messages in one item. Its target applies an item in one command.
const MAX_ITEM_MESSAGES: usize = 256;

/// While its shard messages weigh this much, no backlog assigns. Each assignment is a copy of its
/// message.
const MAX_SHARD_MESSAGE_BYTES: usize = 8 << 20;

/// While its wills and delayed messages weigh this much, further ones wait on disk. All shards of a
/// node may reach this at once.
const MAX_WILL_BYTES: usize = 1 << 20;

/// While this many of them have no targets yet, further ones wait on disk too. Those with many
/// recipients get their targets slowly, and all later entries wait behind them.
const MAX_UNROUTED_WILLS: usize = 32;

/// How far past those limits a will may go if a CONNECT or an operator waits for it.
const AWAITED_WILL_BYTES: usize = 2 << 20;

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
    /// The numbers of the entries, by the hash of their client's id.
    #[serde(skip)]
    by_client: BTreeSet<(u64, u64)>,
    #[serde(skip)]
    load: Load,
    /// The weight of the assignments among the drafts. It is not stored, since no checkpoint comes
    /// between making them and sealing them.
    #[serde(skip)]
    drafted_bytes: usize,
    /// The header stores this at its end.
    #[serde(skip)]
    pub(super) down: Option<DownShards>,
}

/// What some items weigh. Nothing for a shard that is down counts as a shard message or as a will,
/// so that it holds up none of those for other shards.
#[derive(Clone, Copy, Debug, Default)]
struct Load {
    bytes: usize,
    /// The part of `bytes` that is shard messages.
    message_bytes: usize,
    /// The part that is wills and delayed messages.
    will_bytes: usize,
    /// How many of those have no targets yet.
    unrouted_wills: usize,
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

    fn load(&self, down: Option<DownShards>) -> Load {
        let bytes = self.weight();
        match self {
            Self::Entry(OutboxEntry { message, targets, author }) => {
                let is_held_up = down.zip(targets.as_ref()).is_some_and(|(down, targets)| {
                    targets.all_shards(message, down.of.into()).overlaps(down.shards)
                });
                let will_bytes = if author.is_some() && !is_held_up { bytes } else { 0 };
                let unrouted_wills = usize::from(author.is_some() && targets.is_none());
                Load { bytes, message_bytes: 0, will_bytes, unrouted_wills }
            }
            Self::ShardMessages(to, _)
                if down.is_some_and(|down| down.shards.contains(to.shard(down.of.into()))) =>
            {
                Load::default()
            }
            Self::ShardMessages(..) => Load { bytes, message_bytes: bytes, ..Load::default() },
        }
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

impl Load {
    fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.message_bytes += other.message_bytes;
        self.will_bytes += other.will_bytes;
        self.unrouted_wills += other.unrouted_wills;
    }

    fn subtract(&mut self, other: Self) {
        self.bytes -= other.bytes;
        self.message_bytes -= other.message_bytes;
        self.will_bytes -= other.will_bytes;
        self.unrouted_wills -= other.unrouted_wills;
    }
}

fn client_of(entry: &OutboxEntry) -> &[u8] {
    match &entry.author {
        Some(author) => author.client_id.as_bytes(),
        None => entry.message.parts().publisher,
    }
}

impl Outbox {
    pub(crate) fn post(&mut self, entry: OutboxEntry) {
        self.append(OutboxItem::Entry(entry));
    }

    pub(crate) fn send(&mut self, to: ShardHash, message: ShardMessage) {
        self.drafts.entry(to).or_default().push(message);
    }

    /// Takes back the shard messages that have not been posted.
    pub(super) fn take_drafts(&mut self) -> BTreeMap<ShardHash, Vec<ShardMessage>> {
        self.drafted_bytes = 0;
        std::mem::take(&mut self.drafts)
    }

    pub(super) fn assign(&mut self, batch: AssignmentBatch) {
        let (to, message) = (batch.member_id.session.shard.into(), ShardMessage::Assign(batch));
        self.drafted_bytes += message.weight();
        self.send(to, message);
    }

    pub(super) fn bytes_to_assign(&self) -> usize {
        MAX_SHARD_MESSAGE_BYTES.saturating_sub(self.load.message_bytes + self.drafted_bytes)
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

    /// Posts the shard messages of a log entry. Format 1 makes one item for each target.
    pub(crate) fn seal(&mut self, is_format_1: bool) {
        self.drafted_bytes = 0;
        while let Some((to, messages)) = self.drafts.pop_first() {
            if is_format_1 || messages.len() <= MAX_ITEM_MESSAGES {
                self.append(OutboxItem::ShardMessages(to, messages));
                continue;
            }
            let mut messages = messages.into_iter();
            while messages.len() > 0 {
                let some = messages.by_ref().take(MAX_ITEM_MESSAGES).collect();
                self.append(OutboxItem::ShardMessages(to, some));
            }
        }
    }

    fn append(&mut self, item: OutboxItem) {
        self.last += 1;
        self.insert(self.last, item);
    }

    fn insert(&mut self, number: u64, item: OutboxItem) {
        self.load.add(item.load(self.down));
        self.by_client.extend(item.entry().map(|entry| (xxh3_64(client_of(entry)), number)));
        self.items.insert(number, item);
    }

    pub(crate) fn down(&self) -> Option<DownShards> {
        self.down
    }

    pub(super) fn set_down(&mut self, down: Option<DownShards>) {
        (self.down, self.load) = (down, Load::default());
        self.items.values().for_each(|item| self.load.add(item.load(down)));
    }

    pub(crate) fn is_congested(&self) -> bool {
        self.load.bytes >= CONGESTED_BYTES
    }

    /// Whether a will or a delayed message may be posted.
    pub(crate) fn takes_will(&self) -> bool {
        self.wills_to_take() > 0
    }

    /// How many may be posted, if they are small.
    pub(super) fn wills_to_take(&self) -> usize {
        let count = MAX_UNROUTED_WILLS.saturating_sub(self.load.unrouted_wills);
        if self.has_bytes_for_will() { count } else { 0 }
    }

    fn has_bytes_for_will(&self) -> bool {
        self.load.will_bytes < MAX_WILL_BYTES && !self.is_congested()
    }

    pub(super) fn takes_awaited_will(&self) -> bool {
        self.load.will_bytes < MAX_WILL_BYTES + AWAITED_WILL_BYTES
            && self.load.bytes < CONGESTED_BYTES + AWAITED_WILL_BYTES
    }

    /// Whether anything may be waiting for entries to leave.
    pub(crate) fn is_full(&self) -> bool {
        !self.has_bytes_for_will() || !self.can_assign()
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
        let hash = xxh3_64(client_id.as_bytes());
        let numbers = self.by_client.range((hash, 0)..=(hash, u64::MAX));
        let entries = numbers.filter_map(|(_, number)| self.items.get(number)?.entry());
        entries.filter(move |entry| client_of(entry) == client_id.as_bytes())
    }

    pub(crate) fn after(&self, number: u64) -> impl Iterator<Item = (u64, &OutboxItem)> {
        self.items.range(number.saturating_add(1)..).map(|(number, item)| (*number, item))
    }

    pub(crate) fn route(&mut self, number: u64, targets: Targets, tables: &mut Tables) {
        let Some(item) = self.items.get_mut(&number) else { return };
        let before = item.load(self.down);
        let OutboxItem::Entry(entry) = item else { return };
        // A leader that has been replaced may route it too, and the first in the log counts.
        entry.targets.get_or_insert(targets);
        self.load.subtract(before);
        self.load.add(item.load(self.down));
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
            self.load.subtract(item.load(self.down));
            if let Some(entry) = item.entry() {
                self.by_client.remove(&(xxh3_64(client_of(entry)), number));
            }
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
            self.insert(number, format::decode(Family::Outbox, value)?);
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
