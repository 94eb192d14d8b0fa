//! One round of assigning: which member of a group gets which job.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::Position;

use super::job::{Job, OrderingKey};
use super::{Group, LOOKAHEAD};
use crate::drops::DropCause;
use crate::error::StoreError;
use crate::log::{Assigner, AssignmentBatch, MemberId};
use crate::message::Message;
use crate::policy::Dispatch;
use crate::shard::backlog::context::BacklogContext;
use crate::shard::queue::Entry;
use crate::shard::slice::{KEY_UNITS, Slice};

/// The most entries that are read from the queue at once.
const MAX_PAGE_LEN: u64 = 256;

/// Far more than [`LOOKAHEAD`] jobs wait once many members have given theirs back. A round passes
/// over this many whose members are busy, and leaves the rest until those have room.
const MAX_PASSED: usize = 2 * LOOKAHEAD;

/// The work of sending a member a batch, beyond that for its jobs.
const BATCH_UNITS: usize = 4;

pub(super) struct Round<'a, 'c> {
    group: &'a mut Group,
    cx: &'a mut BacklogContext<'c>,
    slice: &'a mut Slice,
    dispatch: Dispatch,
    batches: BTreeMap<MemberId, AssignmentBatch>,
    /// The ordering keys in which a job waits, which no later one may overtake.
    blocked: BTreeSet<OrderingKey>,
    /// Set once a job is on its last try. That would otherwise wait behind a whole window of newer
    /// jobs.
    is_window_narrowed: bool,
    /// How many more bytes of assignments the outbox has room for.
    bytes_left: usize,
    /// How many waiting jobs it has passed over, although some connected member may take them.
    passed: usize,
}

impl<'a, 'c> Round<'a, 'c> {
    pub(super) fn new(
        group: &'a mut Group,
        slice: &'a mut Slice,
        cx: &'a mut BacklogContext<'c>,
    ) -> Self {
        Self {
            dispatch: group.dispatch(),
            batches: BTreeMap::new(),
            blocked: BTreeSet::new(),
            is_window_narrowed: false,
            bytes_left: cx.outbox.bytes_to_assign(),
            passed: 0,
            group,
            cx,
            slice,
        }
    }

    /// Assigns the jobs that wait, and then new ones, while any member has room. Returns whether it
    /// has stopped only because its slice is spent.
    pub(super) fn run(mut self) -> Result<bool, StoreError> {
        self.offer_waiting()?;
        if self.may_go_on() && self.group.waiting.len() >= LOOKAHEAD && self.cx.queue.has_waiting()
        {
            self.group.list_blocked(self.cx)?;
        }
        self.open_new()?;
        let has_more = self.slice.is_spent() && self.has_room();
        // This is counted last, since another round would pass over the same jobs.
        self.slice.spend(self.passed / 4);
        self.batches.into_values().for_each(|batch| self.cx.outbox.assign(batch));
        Ok(has_more)
    }

    fn offer_waiting(&mut self) -> Result<(), StoreError> {
        let mut from = Position::default();
        while (self.passed < MAX_PASSED || self.cx.is_format_1)
            && let Some(&at) = self.group.waiting.range(from..).next()
            && self.may_go_on()
        {
            from = at.next();
            self.offer(at)?;
        }
        Ok(())
    }

    fn open_new(&mut self) -> Result<(), StoreError> {
        let mut page = Vec::new();
        // No new job may overtake one that has not been looked at.
        while (self.passed < MAX_PASSED || self.cx.is_format_1)
            && self.group.waiting.len() < LOOKAHEAD
            && self.cx.queue.has_waiting()
            && self.may_go_on()
        {
            let len = self.group.members.room(self.is_window_narrowed).min(MAX_PAGE_LEN) as usize;
            let queue = &self.cx.queue;
            queue.read_up_to(len, (queue.mark, queue.tail), self.cx.tables, &mut page)?;
            if page.is_empty() {
                break;
            }
            for entry in page.drain(..) {
                if !self.may_go_on() {
                    break;
                }
                self.open(entry)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn may_go_on(&self) -> bool {
        !self.slice.is_spent() && self.has_room()
    }

    /// Whether a later job could still be assigned.
    #[inline]
    fn has_room(&self) -> bool {
        self.bytes_left > 0
            && (self.dispatch != Dispatch::Single || self.blocked.is_empty())
            && self.group.members.has_room(self.is_window_narrowed)
    }

    /// Makes a job of the next entry of the queue.
    fn open(&mut self, entry: Entry) -> Result<(), StoreError> {
        self.cx.queue.pass(&entry);
        let (at, message) = (entry.position, entry.message(self.cx.tables)?);
        self.slice.spend_on_message(entry.size as usize);
        let ordering_key = match self.dispatch {
            Dispatch::Spread => None,
            Dispatch::Sticky => Some(xxhash_rust::xxh3::xxh3_64(message.parts().topic)),
            Dispatch::Single => Some(0),
        };
        self.group.jobs.push(at, Job { ordering_key, ..Job::default() });
        match self.choose(at, false) {
            Some(member_id) => self.assign(member_id, &entry, message, false),
            None => _ = self.group.waiting.insert(at),
        }
        Ok(())
    }

    /// Assigns a job that waits, if it can.
    fn offer(&mut self, at: Position) -> Result<(), StoreError> {
        let job = &self.group.jobs[at];
        let is_last_try = self.group.is_last_try(job);
        // In a declared queue it waits for a member that can take it.
        let is_unreadable = self.group.declared.is_none() && !self.group.has_candidate(job);
        let mut chosen = None;
        if !is_unreadable {
            // Later jobs of its ordering key do not wait for a member that may never come.
            if !self.cx.is_format_1 && self.group.is_denied_to_connected(at) {
                return Ok(());
            }
            chosen = self.choose(at, is_last_try);
            if chosen.is_none() {
                self.passed += 1;
                return Ok(());
            }
        }
        let Some(entry) = self.cx.queue.get(at, self.cx.tables)? else { return Ok(()) };
        self.slice.spend(KEY_UNITS);
        let Some(member_id) = chosen else {
            return self.group.close(&entry, Some(DropCause::NotAuthorized), self.cx);
        };
        self.group.waiting.remove(&at);
        self.slice.spend_on_message(entry.size as usize);
        self.assign(member_id, &entry, entry.message(self.cx.tables)?, is_last_try);
        Ok(())
    }

    /// The member that takes a job now. Jobs must be asked about in the order of the queue.
    fn choose(&mut self, at: Position, is_last_try: bool) -> Option<MemberId> {
        let Group { members, jobs, key_owners, .. } = &*self.group;
        let Job { ordering_key, denied, .. } = &jobs[at];
        if ordering_key.is_some_and(|key| self.blocked.contains(&key)) {
            return None;
        }
        self.is_window_narrowed |= is_last_try;
        let Some(key) = *ordering_key else {
            return members.least_loaded(denied, self.is_window_narrowed, is_last_try);
        };
        let chosen = match self.dispatch {
            Dispatch::Single => {
                members.connected_since(0).map(|(_, id)| id).find(|id| !denied.contains(id))
            }
            _ => members.owner_of(key, denied, self.cx.is_format_1),
        };
        let is_free = |id: &MemberId| {
            let Some(worker) = members.get(*id) else { return false };
            let connection = worker.member.connection.map(|it| (*id, it.epoch));
            // An ordering key moves to another member only when the last has finished all its jobs.
            key_owners.get(&key).is_none_or(|(owner, _)| Some(*owner) == connection)
                && worker.has_room(self.is_window_narrowed)
                && (!is_last_try || worker.last_try.is_none())
        };
        let chosen = chosen.filter(is_free);
        self.blocked.extend(chosen.is_none().then_some(key));
        chosen
    }

    fn assign(&mut self, member_id: MemberId, entry: &Entry, message: Message, is_last_try: bool) {
        let Group { members, jobs, key_owners, turn, policy, .. } = &mut *self.group;
        let (at, parts) = (entry.position, message.parts());
        *turn += 1;
        let taken = members.edit(member_id, |worker| {
            worker.last_turn = *turn;
            worker.assigned.add(entry.size);
            worker.last_try = is_last_try.then_some(at).or(worker.last_try);
            let grant = worker.member.terms.grant_from_backlog(parts.qos, parts.retain);
            worker.member.connection.map(|connection| (connection.epoch, grant))
        });
        let Some(((epoch, grant), job)) = taken.flatten().zip(jobs.get_mut(at)) else {
            unreachable!("a connected member has just been chosen for this job");
        };
        (job.assignee, job.epoch) = (Some(member_id), epoch);
        if let Some(key) = job.ordering_key {
            key_owners.entry(key).or_insert(((member_id, epoch), 0)).1 += 1;
        }
        self.bytes_left = self.bytes_left.saturating_sub(message.as_stored().len());
        let batch = self.batches.entry(member_id).or_insert_with(|| {
            self.slice.spend(BATCH_UNITS);
            let ack_timeout = policy.as_ref().and_then(|policy| policy.ack_timeout);
            let assigner = Assigner::Group { epoch, ack_timeout };
            AssignmentBatch { backlog: self.cx.key, member_id, assigner, entries: Vec::new() }
        });
        batch.entries.push((at, grant, message));
    }
}
