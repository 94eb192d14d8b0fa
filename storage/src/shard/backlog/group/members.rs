//! A group's members, indexed so that neither a job nor a join has to look at all of them.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::{Position, QoS};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::job::OrderingKey;
use crate::format::encode;
use crate::log::{Amount, Member, MemberId};
use crate::shard::queue::MAX_HANDED_OUT_BYTES;

/// A member's window while jobs wait for their last try: one of those, and one other.
const LAST_TRY_WINDOW: u64 = 2;

/// How many members compete for an ordering key. More would share the keys out more evenly.
const RIVALS: usize = 32;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Worker {
    pub(super) member: Member,
    pub(super) assigned: Amount,
    /// The turns at which it connected, and at which it was last assigned a job.
    pub(super) since: u64,
    pub(super) last_turn: u64,
    /// The one job that it holds on that job's last allowed delivery.
    pub(super) last_try: Option<Position>,
    /// Whether it has done a job of a declared queue. Format 1 has no such field, so this is stored
    /// beside the worker.
    #[serde(skip)]
    pub(super) has_worked: bool,
    #[serde(skip)]
    is_changed: bool,
}

/// First the least loaded, then the one that has waited longest.
type Rank = (u64, u64, MemberId);

#[derive(Debug, Default)]
pub(super) struct Members {
    by_id: BTreeMap<MemberId, Worker>,
    loads: Loads,
    /// The connected ones, by [`Worker::since`].
    by_since: BTreeMap<u64, MemberId>,
    /// The connected ones, by a hash of their id. `None` serves only as a bound.
    ring: BTreeSet<(u64, Option<MemberId>)>,
    /// How many are persistent sessions at QoS 1 or 2.
    keepers: usize,
    /// Those that the next checkpoint writes or deletes.
    changed: Vec<MemberId>,
}

/// What follows from the jobs that the connected members hold.
#[derive(Debug, Default)]
struct Loads {
    /// Those with room: first the ones that hold no last try, then the others.
    ready: [BTreeSet<Rank>; 2],
    /// How many more jobs fit their windows, and how many fit the narrowed ones.
    room: u64,
    narrow_room: u64,
}

impl Members {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(super) fn connected(&self) -> usize {
        self.by_since.len()
    }

    /// Whether any member has asked that messages be kept while it is away.
    pub(super) fn has_keeper(&self) -> bool {
        self.keepers > 0
    }

    pub(super) fn get(&self, id: MemberId) -> Option<&Worker> {
        self.by_id.get(&id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (MemberId, &Worker)> {
        self.by_id.iter().map(|(id, worker)| (*id, worker))
    }

    /// Adds a member or updates it, at `turn`. Returns whether its connection has changed.
    pub(super) fn join(&mut self, id: MemberId, member: Member, turn: u64) -> bool {
        let (since, assigned) = (turn, Amount::default());
        let mut worker = Worker {
            member,
            assigned,
            since,
            last_turn: turn,
            last_try: None,
            has_worked: false,
            is_changed: false,
        };
        if let Some(old) = self.remove(id) {
            if old.member.connection == worker.member.connection {
                worker.since = old.since;
            }
            (worker.assigned, worker.last_try) = (old.assigned, old.last_try);
            (worker.has_worked, worker.is_changed) = (old.has_worked, old.is_changed);
        }
        let is_new = worker.since == turn;
        self.insert(id, worker, true);
        is_new
    }

    pub(super) fn insert(&mut self, id: MemberId, mut worker: Worker, is_changed: bool) {
        if is_changed {
            worker.mark_changed(id, &mut self.changed);
        }
        self.loads.add(id, &worker);
        self.keepers += usize::from(worker.is_keeper());
        if worker.member.connection.is_some() {
            self.by_since.insert(worker.since, id);
            self.ring.insert(point_of(id));
        }
        self.by_id.insert(id, worker);
    }

    pub(super) fn remove(&mut self, id: MemberId) -> Option<Worker> {
        let mut worker = self.by_id.remove(&id)?;
        worker.mark_changed(id, &mut self.changed);
        self.loads.subtract(id, &worker);
        self.keepers -= usize::from(worker.is_keeper());
        if worker.member.connection.is_some() {
            self.by_since.remove(&worker.since);
            self.ring.remove(&point_of(id));
        }
        Some(worker)
    }

    /// Changes what a member holds. `edit` must leave its `member` and `since` alone.
    #[inline]
    pub(super) fn edit<T>(
        &mut self,
        id: MemberId,
        edit: impl FnOnce(&mut Worker) -> T,
    ) -> Option<T> {
        let worker = self.by_id.get_mut(&id)?;
        worker.mark_changed(id, &mut self.changed);
        self.loads.subtract(id, worker);
        let result = edit(worker);
        self.loads.add(id, worker);
        Some(result)
    }

    /// Shows `write` the members that have changed. One that has left has no value.
    pub(super) fn save(&mut self, mut write: impl FnMut(MemberId, Option<Vec<u8>>)) {
        for id in std::mem::take(&mut self.changed) {
            let value = self.by_id.get_mut(&id).map(|worker| {
                worker.is_changed = false;
                encode(&(&*worker, worker.has_worked))
            });
            write(id, value);
        }
    }

    /// How many more jobs fit the windows of all connected members.
    pub(super) fn room(&self, is_narrowed: bool) -> u64 {
        if is_narrowed { self.loads.narrow_room } else { self.loads.room }
    }

    /// Whether any member takes another job.
    #[inline]
    pub(super) fn has_room(&self, is_narrowed: bool) -> bool {
        self.least_loaded(&BTreeSet::new(), is_narrowed, false).is_some()
    }

    /// The first in rank that has room and is not `denied`. A member holds one last try at most.
    #[inline]
    pub(super) fn least_loaded(
        &self,
        denied: &BTreeSet<MemberId>,
        is_narrowed: bool,
        is_last_try: bool,
    ) -> Option<MemberId> {
        let first_of = |ready: &BTreeSet<Rank>| {
            let ranks = ready.iter().take_while(|(len, ..)| !is_narrowed || *len < LAST_TRY_WINDOW);
            ranks.copied().find(|(.., id)| !denied.contains(id))
        };
        let sets = &self.loads.ready[..if is_last_try { 1 } else { 2 }];
        sets.iter().filter_map(first_of).min().map(|(.., id)| id)
    }

    /// Those that have connected after the turn `after`, from the one that did so first.
    pub(super) fn connected_since(&self, after: u64) -> impl Iterator<Item = (u64, MemberId)> {
        self.by_since.range(after + 1..).map(|(since, id)| (*since, *id))
    }

    /// The connected member that `key` sticks to. Of the members that follow the key on the ring, it
    /// is the one with the highest hash of both. So a member that comes or goes moves few keys. In
    /// format 1 all members compete.
    pub(super) fn owner_of(
        &self,
        key: OrderingKey,
        denied: &BTreeSet<MemberId>,
        is_format_1: bool,
    ) -> Option<MemberId> {
        let following = self.ring.range((key, None)..).chain(self.ring.range(..(key, None)));
        let rivals = following.filter_map(|(_, id)| *id).filter(|id| !denied.contains(id));
        let affinity = |id: &MemberId| xxh3_64_with_seed(&key.to_le_bytes(), seed_of(*id));
        rivals.take(if is_format_1 { usize::MAX } else { RIVALS }).max_by_key(affinity)
    }
}

fn point_of(id: MemberId) -> (u64, Option<MemberId>) {
    (xxh3_64(&seed_of(id).to_le_bytes()), Some(id))
}

fn seed_of(MemberId { session, .. }: MemberId) -> u64 {
    session.id.0 << 8 | u64::from(session.shard.0)
}

impl Worker {
    /// It is assigned no more than it takes at once, so that a slow member keeps no job from the
    /// others.
    #[inline]
    pub(super) fn has_room(&self, is_narrowed: bool) -> bool {
        self.assigned
            .is_under(Amount { len: self.window(is_narrowed), bytes: MAX_HANDED_OUT_BYTES })
    }

    #[inline]
    fn window(&self, is_narrowed: bool) -> u64 {
        let window = self.member.connection.map_or(0, |it| it.window.into());
        if is_narrowed { LAST_TRY_WINDOW.min(window) } else { window }
    }

    #[inline]
    fn room(&self, is_narrowed: bool) -> u64 {
        self.window(is_narrowed).saturating_sub(self.assigned.len)
    }

    fn is_keeper(&self) -> bool {
        self.member.is_persistent && self.member.terms.options.qos > QoS::AtMostOnce
    }

    #[inline]
    fn mark_changed(&mut self, id: MemberId, changed: &mut Vec<MemberId>) {
        if !std::mem::replace(&mut self.is_changed, true) {
            changed.push(id);
        }
    }
}

impl Loads {
    #[inline]
    fn add(&mut self, id: MemberId, worker: &Worker) {
        self.room += worker.room(false);
        self.narrow_room += worker.room(true);
        if worker.has_room(false) {
            self.set_of(worker).insert((worker.assigned.len, worker.last_turn, id));
        }
    }

    #[inline]
    fn subtract(&mut self, id: MemberId, worker: &Worker) {
        self.room -= worker.room(false);
        self.narrow_room -= worker.room(true);
        if worker.has_room(false) {
            self.set_of(worker).remove(&(worker.assigned.len, worker.last_turn, id));
        }
    }

    #[inline]
    fn set_of(&mut self, worker: &Worker) -> &mut BTreeSet<Rank> {
        &mut self.ready[usize::from(worker.last_try.is_some())]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::{Epoch, QueueId, QueueKey, ShardId};
    use crate::log::MemberConnection;

    fn join(members: &mut Members, number: u64) {
        let session = QueueKey { shard: ShardId(number as u8 % 64), id: QueueId(number / 64) };
        let member = Member {
            client_id: "".into(),
            identity: Default::default(),
            is_persistent: true,
            terms: Default::default(),
            connection: Some(MemberConnection { epoch: Epoch(1), window: 1 }),
            replay: None,
        };
        members.join(MemberId { session, number: 1 }, member, number + 1);
    }

    #[test]
    fn keys_are_shared_out_among_many_members_and_a_new_one_moves_few() {
        let mut members = Members::default();
        (0..200).for_each(|number| join(&mut members, number));
        let owners = |members: &Members| {
            let keys = (0..20_000u64).map(|topic| xxh3_64(&topic.to_le_bytes()));
            Vec::from_iter(keys.flat_map(|key| members.owner_of(key, &BTreeSet::new(), false)))
        };
        let (before, mut shares) = (owners(&members), BTreeMap::<_, u32>::new());
        before.iter().for_each(|id| *shares.entry(id).or_default() += 1);
        assert_eq!(shares.len(), 200);
        assert!(shares.values().all(|share| (50..200).contains(share)), "{shares:?}");

        join(&mut members, 200);
        let moved = before.iter().zip(owners(&members)).filter(|(old, new)| *old != new).count();
        assert!((1..300).contains(&moved), "{moved} have moved");
    }
}
