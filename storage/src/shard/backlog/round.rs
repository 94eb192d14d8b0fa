//! One round of assigning: which member of a group gets which job.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use keelmq_protocol::{Grant, Position, Terms};

use super::context::BacklogContext;
use super::job::{Job, KeyOwners, OrderingKey, Worker};
use crate::ids::Epoch;
use crate::log::{Amount, Assigner, AssignmentBatch, MemberConnection, MemberId};
use crate::message::Message;
use crate::policy::Dispatch;
use crate::shard::queue::{Entry, MAX_HANDED_OUT_BYTES};

/// The most entries that are read from the queue at once.
const MAX_PAGE_LEN: u64 = 256;

/// A member's window while jobs wait for their last try: one of those, and one other.
const LAST_TRY_WINDOW: u16 = 2;

pub(crate) struct AssignmentRound {
    dispatch: Dispatch,
    /// The connected members, in order of member id.
    candidates: Vec<Candidate>,
    /// Those with room, by index: first the least loaded, then the one that has waited longest.
    ready: BTreeSet<(u64, u64, usize)>,
    /// The ordering keys in which a job waits, which no later one may overtake.
    blocked: BTreeSet<OrderingKey>,
    is_window_narrowed: bool,
    turn: u64,
    /// How many more bytes of assignments the outbox has room for.
    bytes_left: usize,
}

struct Candidate {
    member_id: MemberId,
    connection: MemberConnection,
    terms: Terms,
    assigned: Amount,
    since: u64,
    last_turn: u64,
    last_try: Option<Position>,
    entries: Vec<(Position, Grant, Message)>,
}

impl AssignmentRound {
    pub(crate) fn new(
        dispatch: Dispatch,
        workers: &BTreeMap<MemberId, Worker>,
        turn: u64,
        bytes_left: usize,
    ) -> Self {
        let candidates = Vec::from_iter(workers.iter().filter_map(|(member_id, worker)| {
            Some(Candidate {
                member_id: *member_id,
                connection: worker.member.connection?,
                terms: worker.member.terms,
                assigned: worker.assigned,
                since: worker.since,
                last_turn: worker.last_turn,
                last_try: worker.last_try,
                entries: Vec::new(),
            })
        }));
        let ready =
            candidates.iter().enumerate().filter_map(|(index, it)| it.rank(index)).collect();
        Self {
            dispatch,
            candidates,
            ready,
            blocked: BTreeSet::new(),
            is_window_narrowed: false,
            turn,
            bytes_left,
        }
    }

    /// Whether a later job could still be assigned.
    pub(crate) fn has_room(&self) -> bool {
        self.bytes_left > 0
            && !self.ready.is_empty()
            && (self.dispatch != Dispatch::Single || self.blocked.is_empty())
    }

    pub(super) fn page_len(&self) -> usize {
        let room = |candidate: &Candidate| {
            u64::from(candidate.connection.window).saturating_sub(candidate.assigned.len)
        };
        self.candidates.iter().map(room).sum::<u64>().min(MAX_PAGE_LEN) as usize
    }

    pub(super) fn is_denied_to_all(&self, job: &Job) -> bool {
        self.candidates.iter().all(|candidate| job.denied.contains(&candidate.member_id))
    }

    /// The member that takes `job` now. Jobs must be asked about in the order of the queue.
    pub(super) fn choose(
        &mut self,
        job: &Job,
        is_last_try: bool,
        key_owners: &KeyOwners,
    ) -> Option<usize> {
        if job.ordering_key.is_some_and(|ordering_key| self.blocked.contains(&ordering_key)) {
            return None;
        }

        if is_last_try && !std::mem::replace(&mut self.is_window_narrowed, true) {
            self.narrow();
        }
        let may_read = |index: &usize| !job.denied.contains(&self.candidates[*index].member_id);
        let may_try = |index: &usize| !is_last_try || self.candidates[*index].last_try.is_none();
        let Some(ordering_key) = job.ordering_key else {
            return self.ready.iter().map(|(.., index)| *index).filter(may_read).find(may_try);
        };
        let candidates = (0..self.candidates.len()).filter(may_read);
        let chosen = match self.dispatch {
            Dispatch::Single => candidates.min_by_key(|index| self.candidates[*index].since),
            // A member that comes or goes moves only its own share of the topics.
            _ => candidates.max_by_key(|index| self.candidates[*index].affinity(ordering_key)),
        };
        // An ordering key moves to another member only when the last has finished all its jobs.
        let is_free = |index: &usize| {
            let candidate = &self.candidates[*index];
            candidate.rank(*index).is_some()
                && key_owners
                    .get(&ordering_key)
                    .is_none_or(|(assignee, _)| *assignee == candidate.connection())
        };
        let chosen = chosen.filter(is_free).filter(may_try);
        self.blocked.extend(chosen.is_none().then_some(ordering_key));
        chosen
    }

    pub(crate) fn assign(
        &mut self,
        index: usize,
        job: &mut Job,
        entry: &Entry,
        message: Message,
        key_owners: &mut KeyOwners,
    ) {
        let candidate = &mut self.candidates[index];
        candidate.rank(index).into_iter().for_each(|rank| _ = self.ready.remove(&rank));
        self.turn += 1;
        self.bytes_left = self.bytes_left.saturating_sub(message.as_stored().len());
        candidate.last_turn = self.turn;
        candidate.assigned.add(entry.size);
        self.ready.extend(candidate.rank(index));

        job.assignee = Some(candidate.member_id);
        if let Some(ordering_key) = job.ordering_key {
            key_owners.entry(ordering_key).or_insert((candidate.connection(), 0)).1 += 1;
        }
        let parts = message.parts();
        let grant = candidate.terms.grant_from_backlog(parts.qos, parts.retain);
        candidate.entries.push((entry.position, grant, message));
    }

    pub(super) fn set_last_try(&mut self, index: usize, job: Position) {
        self.candidates[index].last_try = Some(job);
    }

    /// Shrinks each member's window. Otherwise each last try would wait behind a whole window of
    /// newer jobs.
    fn narrow(&mut self) {
        for Candidate { connection, .. } in &mut self.candidates {
            connection.window = connection.window.min(LAST_TRY_WINDOW);
        }
        self.ready.retain(|(.., index)| self.candidates[*index].rank(*index).is_some());
    }

    /// Sends each member its batch, and returns the group's new turn.
    pub(crate) fn finish(
        self,
        workers: &mut BTreeMap<MemberId, Worker>,
        ack_timeout: Option<Duration>,
        cx: &mut BacklogContext<'_>,
    ) -> u64 {
        for candidate in
            self.candidates.into_iter().filter(|candidate| !candidate.entries.is_empty())
        {
            let Candidate { member_id, connection, assigned, last_turn, last_try, entries, .. } =
                candidate;
            if let Some(it) = workers.get_mut(&member_id) {
                (it.assigned, it.last_turn, it.last_try) = (assigned, last_turn, last_try);
            }
            let assigner = Assigner::Group { epoch: connection.epoch, ack_timeout };
            cx.outbox.assign(AssignmentBatch { backlog: cx.key, member_id, assigner, entries });
        }
        self.turn
    }
}

impl Candidate {
    /// Its sort key in `ready`, if it has room. It is assigned no more than it takes at once, so
    /// that a slow member keeps no job from the others.
    fn rank(&self, index: usize) -> Option<(u64, u64, usize)> {
        let window = Amount { len: self.connection.window.into(), bytes: MAX_HANDED_OUT_BYTES };
        self.assigned.is_under(window).then_some((self.assigned.len, self.last_turn, index))
    }

    fn connection(&self) -> (MemberId, Epoch) {
        (self.member_id, self.connection.epoch)
    }

    fn affinity(&self, ordering_key: OrderingKey) -> u64 {
        let session = self.member_id.session;
        let seed = session.id.0 << 8 | u64::from(session.shard.0);
        xxhash_rust::xxh3::xxh3_64_with_seed(&ordering_key.to_le_bytes(), seed)
    }
}
