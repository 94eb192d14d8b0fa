//! One round of lending: which member of a group gets which job.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::{Grant, Position, Terms};

use super::group::{Group, Job, Lane};
use super::{Attendance, Dispatch, Lender, Lot, Scope, Seat};
use crate::Message;
use crate::ids::Epoch;
use crate::shard::entry::Entry;
use crate::shard::queue::Amount;
use crate::shard::session::MAX_HANDED_OUT_BYTES;

/// The most entries that are read from the queue at once.
const PAGE_LEN: u64 = 256;

/// A member's window while jobs wait for their last try: one of those, and one other.
const TRIAL_WINDOW: u16 = 2;

pub(super) struct Round {
    dispatch: Dispatch,
    /// The connected members, in order of seat.
    takers: Vec<Taker>,
    /// Those with room, by index: first the least loaded, then the one that has waited longest.
    ready: BTreeSet<(u64, u64, usize)>,
    /// The lanes in which a job waits, which no later one may overtake.
    blocked: BTreeSet<Lane>,
    is_narrowed: bool,
    turn: u64,
    /// What the outbox still takes.
    bytes_left: usize,
}

struct Taker {
    seat: Seat,
    attendance: Attendance,
    terms: Terms,
    lent: Amount,
    since: u64,
    last_turn: u64,
    on_trial: Option<Position>,
    entries: Vec<(Position, Grant, Message)>,
}

impl Round {
    pub(super) fn new(group: &Group, bytes_left: usize) -> Self {
        let takers = Vec::from_iter(group.workers.iter().filter_map(|(seat, worker)| {
            Some(Taker {
                seat: *seat,
                attendance: worker.member.attendance?,
                terms: worker.member.terms,
                lent: worker.lent,
                since: worker.since,
                last_turn: worker.last_turn,
                on_trial: worker.on_trial,
                entries: Vec::new(),
            })
        }));
        let ready = takers.iter().enumerate().filter_map(|(index, it)| it.rank(index)).collect();
        Self {
            dispatch: group.dispatch(),
            takers,
            ready,
            blocked: BTreeSet::new(),
            is_narrowed: false,
            turn: group.turn,
            bytes_left,
        }
    }

    /// Whether a later job could still be lent.
    pub(super) fn has_room(&self) -> bool {
        self.bytes_left > 0
            && !self.ready.is_empty()
            && (self.dispatch != Dispatch::Single || self.blocked.is_empty())
    }

    pub(super) fn page_len(&self) -> usize {
        let room =
            |taker: &Taker| u64::from(taker.attendance.window).saturating_sub(taker.lent.len);
        self.takers.iter().map(room).sum::<u64>().min(PAGE_LEN) as usize
    }

    pub(super) fn is_barred_for_all(&self, job: &Job) -> bool {
        self.takers.iter().all(|taker| job.barred.contains(&taker.seat))
    }

    /// The member that takes `job` now. Jobs must be asked about in the order of the queue.
    pub(super) fn choose(&mut self, job: &Job, group: &Group) -> Option<usize> {
        if job.lane.is_some_and(|lane| self.blocked.contains(&lane)) {
            return None;
        }
        let is_on_trial = group.is_on_trial(job);
        if is_on_trial && !std::mem::replace(&mut self.is_narrowed, true) {
            self.narrow();
        }
        let may_read = |index: &usize| !job.barred.contains(&self.takers[*index].seat);
        let may_try = |index: &usize| !is_on_trial || self.takers[*index].on_trial.is_none();
        let Some(lane) = job.lane else {
            return self.ready.iter().map(|(.., index)| *index).filter(may_read).find(may_try);
        };
        let candidates = (0..self.takers.len()).filter(may_read);
        let chosen = match self.dispatch {
            Dispatch::Single => candidates.min_by_key(|index| self.takers[*index].since),
            // A member that comes or goes moves only its own share of the topics.
            _ => candidates.max_by_key(|index| self.takers[*index].affinity(lane)),
        };
        // A lane changes hands only when its last holder has settled all that it has.
        let is_free = |index: &usize| {
            let taker = &self.takers[*index];
            taker.rank(*index).is_some()
                && group.lanes.get(&lane).is_none_or(|(holder, _)| *holder == taker.connection())
        };
        let chosen = chosen.filter(is_free).filter(may_try);
        self.blocked.extend(chosen.is_none().then_some(lane));
        chosen
    }

    pub(super) fn lend(
        &mut self,
        index: usize,
        job: &mut Job,
        entry: &Entry,
        message: Message,
        lanes: &mut BTreeMap<Lane, ((Seat, Epoch), u32)>,
    ) {
        let taker = &mut self.takers[index];
        taker.rank(index).into_iter().for_each(|rank| _ = self.ready.remove(&rank));
        self.turn += 1;
        self.bytes_left = self.bytes_left.saturating_sub(message.as_stored().len());
        taker.last_turn = self.turn;
        taker.lent.add(entry);
        self.ready.extend(taker.rank(index));

        job.holder = Some(taker.seat);
        if let Some(lane) = job.lane {
            lanes.entry(lane).or_insert((taker.connection(), 0)).1 += 1;
        }
        let parts = message.parts();
        let grant = taker.terms.grant_apart(parts.qos, parts.retain);
        taker.entries.push((entry.position, grant, message));
    }

    pub(super) fn try_on(&mut self, index: usize, job: Position) {
        self.takers[index].on_trial = Some(job);
    }

    /// Otherwise each last try would wait behind a whole window of newer jobs.
    fn narrow(&mut self) {
        for Taker { attendance, .. } in &mut self.takers {
            attendance.window = attendance.window.min(TRIAL_WINDOW);
        }
        self.ready.retain(|(.., index)| self.takers[*index].rank(*index).is_some());
    }

    /// Sends each member what it has been given.
    pub(super) fn finish(self, group: &mut Group, scope: &mut Scope<'_>) {
        group.turn = self.turn;
        let ack_timeout = group.policy.as_ref().and_then(|policy| policy.ack_timeout);
        for taker in self.takers.into_iter().filter(|taker| !taker.entries.is_empty()) {
            let Taker { seat, attendance, lent, last_turn, on_trial, entries, .. } = taker;
            if let Some(it) = group.workers.get_mut(&seat) {
                (it.lent, it.last_turn, it.on_trial) = (lent, last_turn, on_trial);
            }
            let lender = Lender::Group { epoch: attendance.epoch, ack_timeout };
            scope.outbox.lend(Lot { backlog: scope.key, seat, lender, entries });
        }
    }
}

impl Taker {
    /// Its place among the ready, if it has room. It is lent no more than it takes at once, so
    /// that a slow member keeps no job from the others.
    fn rank(&self, index: usize) -> Option<(u64, u64, usize)> {
        let window = Amount { len: self.attendance.window.into(), bytes: MAX_HANDED_OUT_BYTES };
        self.lent.is_under(window).then_some((self.lent.len, self.last_turn, index))
    }

    fn connection(&self) -> (Seat, Epoch) {
        (self.seat, self.attendance.epoch)
    }

    fn affinity(&self, lane: Lane) -> u64 {
        let session = self.seat.session;
        let seed = session.id.0 << 8 | u64::from(session.shard.0);
        xxhash_rust::xxh3::xxh3_64_with_seed(&lane.to_le_bytes(), seed)
    }
}
