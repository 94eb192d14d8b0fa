//! Writes the shards' checkpoints to the disk in the background, in order, and several with one sync.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;

use super::journal_writer::{Appended, JournalWriter};
use crate::disk::{Disk, Durability, Family, Write};
use crate::error::StoreError;
use crate::format::{SYNC_POINT_KEY, encode};

/// The memory that the changes of all shards may take before the heaviest are checkpointed. As much
/// again may wait to be written, and on a large volume with room half as much more.
const BUDGET_BYTES: u64 = 16 << 20;

/// On a small volume the budget is less. If that fills up, the reserve has to hold the checkpoints
/// twice, in RocksDB's log and in its tables, and leave room for consumers to drain.
const BUDGETS_IN_RESERVE: u64 = 8;

/// Keys that are written together.
pub struct Checkpoint {
    pub(crate) writes: Vec<Write>,
    /// The last entry of its shard's log that it covers, if the log may be trimmed for it.
    pub(crate) covers: Option<u64>,
    weight: usize,
    /// A checkpoint must not hold what a crash could take from the log.
    after: Appended,
    /// How much the journal had written when this was submitted.
    since: u64,
    is_written: AtomicBool,
}

pub struct CheckpointWriter {
    disk: Arc<dyn Disk>,
    journal: Arc<JournalWriter>,
    budget_bytes: usize,
    /// They stay here while they are being written.
    queue: Mutex<VecDeque<Arc<Checkpoint>>>,
    /// Held during a write. It is true once a write has failed.
    writing: Mutex<bool>,
    writes: AtomicU64,
    unwritten_bytes: AtomicUsize,
    /// The `since` of the first in the queue.
    oldest: AtomicU64,
    /// Whether the next step tidies the disk, and whether that is because the node is idle.
    tidying: Mutex<Option<bool>>,
    waker: OnceLock<Waker>,
    /// They are woken after each write.
    watchers: Mutex<Vec<Waker>>,
}

impl Checkpoint {
    pub fn is_written(&self) -> bool {
        self.is_written.load(Ordering::Acquire)
    }
}

impl CheckpointWriter {
    pub(super) fn new(disk: Arc<dyn Disk>, journal: Arc<JournalWriter>) -> Self {
        let affordable = disk.usage().reserve_bytes / BUDGETS_IN_RESERVE;
        // The reserve stops growing with the volume at this size.
        let is_large = affordable >= BUDGET_BYTES / 2;
        Self {
            budget_bytes: if is_large { BUDGET_BYTES } else { affordable.max(1) } as usize,
            disk,
            journal,
            queue: Mutex::default(),
            writing: Mutex::default(),
            writes: 0.into(),
            unwritten_bytes: 0.into(),
            oldest: u64::MAX.into(),
            tidying: Mutex::default(),
            waker: OnceLock::new(),
            watchers: Mutex::default(),
        }
    }

    /// `waker` is woken when [`Self::step`] has work.
    pub fn set_waker(&self, waker: &Waker) {
        self.waker.get_or_init(|| waker.clone());
    }

    pub(crate) fn watch(&self, waker: &Waker) {
        lock(&self.watchers).push(waker.clone());
    }

    /// Queues writes that are no checkpoint of a running replica, such as a snapshot's chunk.
    pub fn submit_writes(&self, writes: Vec<Write>) -> Arc<Checkpoint> {
        let weight = writes.iter().map(Write::size).sum();
        let checkpoint = self.submit(writes, weight, None);
        self.wake();
        checkpoint
    }

    /// Queues a checkpoint. [`Self::wake`] or [`Self::flush`] has to follow.
    pub(crate) fn submit(
        &self,
        writes: Vec<Write>,
        weight: usize,
        covers: Option<u64>,
    ) -> Arc<Checkpoint> {
        // These are read under the lock, so that they rise along the queue.
        let mut queue = lock(&self.queue);
        let (after, since) = (self.journal.appended(), self.journal.written_bytes());
        let is_written = false.into();
        let checkpoint = Arc::new(Checkpoint { writes, covers, weight, after, since, is_written });
        queue.push_back(checkpoint.clone());
        self.unwritten_bytes.fetch_add(weight, Ordering::Relaxed);
        self.oldest.store(queue[0].since, Ordering::Relaxed);
        checkpoint
    }

    pub(crate) fn wake(&self) {
        self.waker.get().into_iter().for_each(Waker::wake_by_ref);
    }

    /// Has the next step measure the free space, and give back what it can if that is low or the
    /// node `is_idle`.
    pub(crate) fn tidy(&self, is_idle: bool) {
        *lock(&self.tidying) = Some(is_idle);
        self.wake();
    }

    /// Makes one write, and returns whether there is more to do.
    pub fn step(&self) -> Result<bool, StoreError> {
        // The journal may be waiting for the room that tidying gives back.
        let first = lock(&self.queue).front().map(|it| it.after);
        let has_more =
            !first.is_some_and(|it| self.journal.is_stuck_before(it)) && self.write_next()?;
        let tidying = lock(&self.tidying).take();
        if let Some(is_idle) = tidying {
            self.disk.bodies().sweep();
            let is_low = self.journal.measure_space();
            if is_low {
                self.journal.shrink();
            }
            if is_low || is_idle {
                let _writing = lock(&self.writing);
                self.disk.reclaim();
            }
        }
        Ok(has_more)
    }

    /// Returns once all that has been submitted is on the disk.
    pub fn flush(&self) -> Result<(), StoreError> {
        let last = lock(&self.queue).back().cloned();
        while last.as_ref().is_some_and(|it| !it.is_written()) {
            self.write_next()?;
        }
        Ok(())
    }

    /// How many writes have succeeded.
    pub(super) fn writes(&self) -> u64 {
        self.writes.load(Ordering::Relaxed)
    }

    pub(crate) fn budget_bytes(&self) -> usize {
        self.budget_bytes
    }

    /// The checkpoints that wait take all that they may, or keep half of the journal from being reused.
    pub(super) fn is_congested(&self) -> bool {
        self.has_backlog(3)
    }

    /// `Some` if it is two thirds of the way to congestion, with a number that changes at each write.
    #[inline]
    pub fn falling_behind(&self) -> Option<u64> {
        self.has_backlog(2).then(|| self.writes())
    }

    /// Whether so many thirds of what makes it congested are waiting.
    #[inline]
    fn has_backlog(&self, thirds: u64) -> bool {
        let age = self.journal.written_bytes().saturating_sub(self.oldest.load(Ordering::Relaxed));
        let budget = self.budget_bytes as u64;
        let has_room = budget == BUDGET_BYTES && !self.journal.is_low_on_space();
        let most_bytes = if has_room { budget + budget / 2 } else { budget };
        3 * self.unwritten_bytes.load(Ordering::Relaxed) as u64 >= thirds * most_bytes
            || 3 * age >= thirds * (self.journal.capacity_bytes() / 2)
    }

    /// Whether work that cannot be put off has to wait for the disk.
    pub(crate) fn is_far_behind(&self) -> bool {
        self.unwritten_bytes.load(Ordering::Relaxed) >= 2 * self.budget_bytes
    }

    fn write_next(&self) -> Result<bool, StoreError> {
        let mut has_failed = lock(&self.writing);
        if *has_failed {
            return Err(StoreError::Stopped);
        }
        let round = self.next_round();
        let Some(last) = round.last() else { return Ok(false) };
        self.journal.sync_up_to(last.after)?;
        let (key, value) = (SYNC_POINT_KEY.into(), encode(&self.journal.sync_point()).into());
        let sync_point = Write::Put { family: Family::Meta, key, value };
        let writes = round.iter().flat_map(|it| &it.writes).cloned();
        let writes = Vec::from_iter(writes.chain([sync_point]));
        self.disk.write(&writes, Durability::Fsync).inspect_err(|_| *has_failed = true)?;
        self.writes.fetch_add(1, Ordering::Relaxed);
        self.journal.measure_space();

        let mut queue = lock(&self.queue);
        for checkpoint in queue.drain(..round.len()) {
            self.unwritten_bytes.fetch_sub(checkpoint.weight, Ordering::Relaxed);
            checkpoint.is_written.store(true, Ordering::Release);
        }
        self.oldest.store(queue.front().map_or(u64::MAX, |it| it.since), Ordering::Relaxed);
        let has_more = !queue.is_empty();
        drop(queue);
        lock(&self.watchers).iter().for_each(Waker::wake_by_ref);
        Ok(has_more)
    }

    /// The first in the queue, up to the budget. Those that the journal has caught up with go alone,
    /// since on a full volume the journal may need the room that they free.
    fn next_round(&self) -> Vec<Arc<Checkpoint>> {
        let (queue, mut weight) = (lock(&self.queue), 0);
        let is_ready = |it: &Checkpoint| self.journal.is_durable(it.after);
        let takes_all = queue.front().is_some_and(|first| !is_ready(first));
        let fits = |it: &&Arc<Checkpoint>| {
            weight += it.weight;
            weight - it.weight < self.budget_bytes && (takes_all || is_ready(it))
        };
        queue.iter().take_while(fits).cloned().collect()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
