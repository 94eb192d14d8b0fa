//! Messages that cross to other shards exactly once.
//!
//! A QoS 2 message commits together with its packet id, and a will together with the end of its
//! connection. Both wait here as numbered parcels until every target has committed its share.
//! A target remembers the last number from each origin, so forwarding again is harmless.
//! The notes between backlogs and their members travel in the same way.

use std::collections::{BTreeMap, VecDeque};

use keelmq_protocol::{Grant, Position};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::backlog::{Address, Lot, Note, Outcome, Seat};
use super::command::Share;
use super::queue::Amount;
use super::tables::Tables;
use crate::disk::Family;
use crate::format::{self, encode};
use crate::{
    ConnectionId, Delay, Message, Origin, Principal, SessionKey, ShardId, ShardSet, StoreError,
};

/// At this weight, what can wait on disk is not posted.
const CONGESTED_BYTES: usize = 32 << 20;

/// While its notes weigh this much, no backlog lends. Each loan is a copy of its message.
const MAX_NOTE_BYTES: usize = 8 << 20;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Outbox {
    /// The number of the last parcel posted. The first is 1.
    pub(super) last: u64,
    /// The last number that this shard has accepted from each origin, by index.
    pub(super) accepted: Vec<u64>,
    /// The parcels up to this number have been written by a checkpoint.
    pub(super) saved: u64,
    /// The notes of the log entry that is being applied.
    drafts: BTreeMap<Address, Vec<Note>>,
    #[serde(skip)]
    parcels: VecDeque<(u64, Item)>,
    #[serde(skip)]
    bytes: usize,
    /// The part of `bytes` that is notes.
    #[serde(skip)]
    note_bytes: usize,
    /// The loans among the drafts. They are made and sealed with no checkpoint between.
    #[serde(skip)]
    drafted_bytes: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Item {
    Parcel(Parcel),
    Notes(Address, Vec<Note>),
}

impl Item {
    pub(crate) fn parcel(&self) -> Option<&Parcel> {
        if let Self::Parcel(parcel) = self { Some(parcel) } else { None }
    }

    /// The parcel, if it has yet to be given its targets.
    pub(crate) fn unrouted(&self) -> Option<&Parcel> {
        self.parcel().filter(|parcel| parcel.targets.is_none())
    }

    fn weight(&self) -> usize {
        const OVERHEAD: usize = 256;
        OVERHEAD
            + match self {
                Self::Parcel(parcel) => parcel.message.as_stored().len(),
                Self::Notes(_, notes) => notes.iter().map(Note::weight).sum(),
            }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Parcel {
    pub(crate) message: Message,
    /// `None` for a will, a delayed message or a dead letter. It is routed when first forwarded.
    pub(crate) targets: Option<Targets>,
    /// Whose will or delayed message it is.
    pub(crate) author: Option<Principal>,
}

impl Parcel {
    pub(crate) fn routed(message: Message, targets: Targets) -> Box<Self> {
        Box::new(Self { message, targets: Some(targets), author: None })
    }
}

/// Places a share in the stream from one shard to another.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) origin: ShardId,
    pub(crate) number: u64,
    /// The previous parcel that went to this target, which must have arrived first.
    pub(crate) after: u64,
}

/// Everything that a message is stored for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Targets {
    /// The shards with a matching subscription.
    pub shards: ShardSet,
    /// The queues of shared subscriptions, and the streams.
    pub backlogs: SmallVec<[SessionKey; 1]>,
    /// It waits in its publisher's shard, and is routed anew at its time.
    pub delay: Option<Box<Delay>>,
    /// Whether it updates its topic's retained message.
    pub retain: bool,
    /// The other nodes that have connections to send it to.
    pub relays: Vec<Relay>,
}

/// What one node's connections get of a message, without a queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Relay {
    pub to: Origin,
    /// Whether it is for the ordinary subscriptions that match.
    pub to_subscribers: bool,
    /// The connections that are named, such as the members picked for shared subscriptions.
    pub members: Vec<(ConnectionId, Grant)>,
    /// The outbox that it comes from and its number there, since the next leader may repeat it.
    pub parcel: Option<(ShardId, u64)>,
}

impl Targets {
    pub fn is_empty(&self) -> bool {
        !self.queues() && !self.retain && self.relays.is_empty()
    }

    /// Whether it will wait anywhere on disk.
    #[inline]
    pub fn queues(&self) -> bool {
        !self.shards.is_empty() || !self.backlogs.is_empty() || self.delay.is_some()
    }

    /// One node gets one relay, whatever it is wanted for there.
    pub fn relay_to(&mut self, to: Origin) -> &mut Relay {
        let index = self.relays.iter().position(|relay| relay.to == to).unwrap_or_else(|| {
            let members = Vec::new();
            self.relays.push(Relay { to, to_subscribers: false, members, parcel: None });
            self.relays.len() - 1
        });
        &mut self.relays[index]
    }

    #[inline]
    pub(crate) fn shares(
        &self,
        message: &Message,
        shards: usize,
    ) -> impl Iterator<Item = (ShardId, Share)> {
        let retainer = self.retain.then(|| ShardId::of(message.parts().topic, shards));
        let mut all = self.shards;
        let delayer = self.delay.as_ref().map(|_| ShardId::of(message.parts().origin, shards));
        let backlogs = self.backlogs.iter().map(|backlog| backlog.shard);
        backlogs.chain(retainer).chain(delayer).for_each(|shard| all.insert(shard));
        all.iter().map(move |shard| {
            let mut backlogs = SmallVec::new();
            for backlog in self.backlogs.iter().filter(|backlog| backlog.shard == shard) {
                backlogs.push(backlog.id);
            }
            let share = Share {
                message: message.clone(),
                to_subscribers: self.shards.contains(shard),
                barred: Vec::new(),
                backlogs,
                delay: self.delay.as_ref().filter(|_| delayer == Some(shard)).cloned(),
                retain: retainer == Some(shard),
            };
            (shard, share)
        })
    }
}

impl Outbox {
    pub(super) fn post(&mut self, parcel: Parcel) {
        self.last += 1;
        self.push(self.last, Item::Parcel(parcel));
    }

    pub(super) fn note(&mut self, to: Address, note: Note) {
        self.drafts.entry(to).or_default().push(note);
    }

    pub(super) fn lend(&mut self, lot: Lot) {
        let (to, note) = (lot.seat.session.shard.into(), Note::Lend(lot));
        self.drafted_bytes += note.weight();
        self.note(to, note);
    }

    pub(super) fn bytes_to_lend(&self) -> usize {
        MAX_NOTE_BYTES.saturating_sub(self.note_bytes + self.drafted_bytes)
    }

    pub(crate) fn can_lend(&self) -> bool {
        self.bytes_to_lend() > 0
    }

    /// The parts of the [`Note::Settle`] that a loan's outcome is added to.
    pub(super) fn settlement(
        &mut self,
        to: SessionKey,
        from: Seat,
    ) -> (&mut Amount, &mut Vec<(Position, Outcome)>) {
        let notes = self.drafts.entry(to.shard.into()).or_default();
        if !matches!(notes.last(), Some(Note::Settle { backlog, seat, .. }) if (*backlog, *seat) == (to.id, from))
        {
            let (freed, outcomes) = Default::default();
            notes.push(Note::Settle { backlog: to.id, seat: from, freed, outcomes });
        }
        match notes.last_mut() {
            Some(Note::Settle { freed, outcomes, .. }) => (freed, outcomes),
            _ => unreachable!("one has just been added"),
        }
    }

    /// Posts the notes of a log entry, together for each address.
    pub(super) fn seal(&mut self) {
        self.drafted_bytes = 0;
        while let Some((to, notes)) = self.drafts.pop_first() {
            self.last += 1;
            self.push(self.last, Item::Notes(to, notes));
        }
    }

    fn push(&mut self, number: u64, item: Item) {
        let weight = item.weight();
        self.bytes += weight;
        self.note_bytes += if item.parcel().is_none() { weight } else { 0 };
        self.parcels.push_back((number, item));
    }

    pub(crate) fn is_congested(&self) -> bool {
        self.bytes >= CONGESTED_BYTES
    }

    pub(crate) fn last(&self) -> u64 {
        self.last
    }

    /// The log says that the parcels up to this one are in all their targets.
    pub(crate) fn confirmed(&self) -> u64 {
        self.parcels.front().map_or(self.last, |(number, _)| number - 1)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.parcels.is_empty()
    }

    pub(super) fn has_parcel_of(&self, client_id: &str) -> bool {
        self.parcels.iter().rev().filter_map(|(_, item)| item.parcel()).any(|parcel| match &parcel
            .author
        {
            Some(author) => *author.client_id == *client_id,
            None => parcel.message.parts().origin == client_id.as_bytes(),
        })
    }

    pub(crate) fn after(&self, number: u64) -> impl Iterator<Item = &(u64, Item)> {
        self.parcels.range(self.parcels.partition_point(|(posted, _)| *posted <= number)..)
    }

    pub(super) fn route(&mut self, number: u64, targets: Targets, tables: &mut Tables) {
        let Ok(index) = self.parcels.binary_search_by_key(&number, |(posted, _)| *posted) else {
            return;
        };
        let (_, Item::Parcel(parcel)) = &mut self.parcels[index] else { return };
        // A leader that has been replaced may route it too, and the first in the log counts.
        parcel.targets.get_or_insert(targets);
        if number <= self.saved {
            tables.put(Family::Outbox, tables.key(&[number], &[]), encode(&self.parcels[index].1));
        }
    }

    /// Another cluster gives the same numbers to other nodes and connections.
    pub(super) fn forget_relays(&mut self, tables: &mut Tables) {
        for (number, item) in &mut self.parcels {
            let Item::Parcel(parcel) = item else { continue };
            parcel.targets.iter_mut().for_each(|targets| targets.relays.clear());
            if *number <= self.saved {
                tables.put(Family::Outbox, tables.key(&[*number], &[]), encode(item));
            }
        }
    }

    pub(super) fn confirm(&mut self, up_to: u64, tables: &mut Tables) {
        while let Some((number, item)) = self.parcels.pop_front_if(|(number, _)| *number <= up_to) {
            let weight = item.weight();
            self.bytes -= weight;
            self.note_bytes -= if item.parcel().is_none() { weight } else { 0 };
            if number <= self.saved {
                tables.delete(Family::Outbox, tables.key(&[number], &[]));
            }
        }
    }

    /// Whether the share with this stamp is the next from its origin. If so it counts as taken.
    pub(super) fn accept(&mut self, stamp: Stamp) -> bool {
        if self.accepted.len() <= stamp.origin.index() {
            self.accepted.resize(stamp.origin.index() + 1, 0);
        }
        let accepted = &mut self.accepted[stamp.origin.index()];
        let is_next = (stamp.after..stamp.number).contains(accepted);
        if is_next {
            *accepted = stamp.number;
        }
        is_next
    }

    pub(super) fn save(&mut self, tables: &mut Tables) {
        for (number, parcel) in self.after(self.saved) {
            tables.put(Family::Outbox, tables.key(&[*number], &[]), encode(parcel));
        }
        self.saved = self.last;
        self.parcels.shrink_to_fit();
    }

    pub(super) fn load(&mut self, tables: &Tables) -> Result<(), StoreError> {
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

    #[test]
    fn a_target_neither_skips_nor_repeats() {
        let mut outbox = Outbox::default();
        let mut accept = |after, number| outbox.accept(Stamp { origin: ShardId(3), number, after });
        assert!(accept(0, 2));
        assert!(!accept(0, 2), "a repeat");
        assert!(!accept(5, 9), "parcel 5 is missing");
        assert!(accept(2, 5));
        assert!(accept(0, 9), "a restarted origin knows of no previous parcel");
    }
}
