//! Messages that cross to other shards exactly once.
//!
//! A QoS 2 message commits together with its packet id, and a will together with the end of its
//! connection. Both wait here as numbered parcels until every target has committed its share.
//! A target remembers the last number from each origin, so forwarding again is harmless.

use std::collections::VecDeque;

use keelmq_protocol::Grant;
use serde::{Deserialize, Serialize};

use super::command::Share;
use super::tables::Tables;
use crate::disk::Family;
use crate::format::{self, encode};
use crate::{ConnectionId, Message, Origin, Principal, SessionKey, ShardId, ShardSet, StoreError};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Outbox {
    /// The number of the last parcel posted. The first is 1.
    pub(super) last: u64,
    /// The last number that this shard has accepted from each origin, by index.
    pub(super) accepted: Vec<u64>,
    /// The parcels up to this number have been written by a checkpoint.
    pub(super) saved: u64,
    #[serde(skip)]
    parcels: VecDeque<(u64, Parcel)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Parcel {
    pub(crate) message: Message,
    /// `None` for a will, which is routed when it is first forwarded.
    pub(crate) targets: Option<Targets>,
    /// Whose will it is.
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
    /// The members picked for shared subscriptions.
    pub members: Vec<(SessionKey, Grant)>,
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
        self.shards.is_empty() && self.members.is_empty() && !self.retain && self.relays.is_empty()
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

    pub(crate) fn shares(
        &self,
        message: &Message,
        shards: usize,
    ) -> impl Iterator<Item = (ShardId, Share)> {
        let retainer = self.retain.then(|| ShardId::of(message.parts().topic, shards));
        let mut all = self.shards;
        let members = self.members.iter().map(|(member, _)| member.shard);
        members.chain(retainer).for_each(|shard| all.insert(shard));
        all.iter().map(move |shard| {
            let members = self.members.iter().filter(|(member, _)| member.shard == shard);
            let share = Share {
                message: message.clone(),
                to_subscribers: self.shards.contains(shard),
                barred: Vec::new(),
                members: members.map(|(member, grant)| (member.id, grant.clone())).collect(),
                retain: retainer == Some(shard),
            };
            (shard, share)
        })
    }
}

impl Outbox {
    pub(super) fn post(&mut self, parcel: Parcel) {
        self.last += 1;
        self.parcels.push_back((self.last, parcel));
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
        self.parcels.iter().rev().any(|(_, parcel)| match &parcel.author {
            Some(author) => *author.client_id == *client_id,
            None => parcel.message.parts().origin == client_id.as_bytes(),
        })
    }

    pub(crate) fn after(&self, number: u64) -> impl Iterator<Item = &(u64, Parcel)> {
        self.parcels.range(self.parcels.partition_point(|(posted, _)| *posted <= number)..)
    }

    pub(super) fn route(&mut self, number: u64, targets: Targets, tables: &mut Tables) {
        let Ok(index) = self.parcels.binary_search_by_key(&number, |(posted, _)| *posted) else {
            return;
        };
        let (_, parcel) = &mut self.parcels[index];
        // A leader that has been replaced may route it too, and the first in the log counts.
        parcel.targets.get_or_insert(targets);
        if number <= self.saved {
            tables.put(Family::Outbox, tables.key(&[number], &[]), encode(parcel));
        }
    }

    /// Another cluster gives the same numbers to other nodes and connections.
    pub(super) fn forget_relays(&mut self, tables: &mut Tables) {
        for (number, parcel) in &mut self.parcels {
            parcel.targets.iter_mut().for_each(|targets| targets.relays.clear());
            if *number <= self.saved {
                tables.put(Family::Outbox, tables.key(&[*number], &[]), encode(parcel));
            }
        }
    }

    pub(super) fn confirm(&mut self, up_to: u64, tables: &mut Tables) {
        while let Some((number, _)) = self.parcels.pop_front_if(|(number, _)| *number <= up_to) {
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
            self.parcels.push_back((number, format::decode(Family::Outbox, value)?));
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
