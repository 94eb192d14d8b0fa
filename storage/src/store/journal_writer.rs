//! Gathers the records of all lanes, and writes them with one sync. What arrives meanwhile makes up
//! the next write.
//!
//! Records become durable in the order in which they are appended.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;
use std::time::Duration;

use super::space::{Space, SpaceLevel};
use crate::disk::{Disk, DiskError, Family, Retry};
use crate::error::StoreError;
use crate::format::{CLOCK_KEY, covered_key, decode, encode};
use crate::ids::ShardId;
use crate::journal::{Journal, Record};
use crate::time::{ClockReading, Timestamp};

/// How long a write that nobody waits for may be put off, so that later records can share it.
const LINGER: Duration = Duration::from_millis(500);

/// Records of this weight are written at once, whoever waits.
const MAX_LINGERING_BYTES: usize = 128 << 10;

/// A write takes no further records at this weight. The workers then have its acknowledgements to
/// send while the disk works on the next.
const WRITE_BYTES: usize = 1 << 20;

const CONGESTED_BYTES: usize = 8 << 20;

/// What a write takes of the journal at the least.
const BLOCK_BYTES: u64 = 4 << 10;

/// After this long without a write, the journal records how far it is synced.
const MARK_AFTER: Duration = Duration::from_secs(1);

/// Dereferences to the journal, for reading what has been written.
pub struct JournalWriter {
    journal: Journal,
    disk: Arc<dyn Disk>,
    retry: Arc<Retry>,
    queue: Mutex<Queue>,
    /// Held during a write, and until its actions have run. It is true once a write has failed.
    writing: Mutex<bool>,
    durable: AtomicU64,
    unwritten_bytes: AtomicUsize,
    written_bytes: AtomicU64,
    space: Mutex<Space>,
    /// A copy, because every publish asks.
    is_low_on_space: AtomicBool,
    waker: OnceLock<Waker>,
}

/// Counts the calls of [`JournalWriter::append`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Appended(u64);

type Action = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    writes: VecDeque<Write>,
    appended: Appended,
    /// The latest time that a lane has given, which every write stores, and the last that one has.
    time: Option<ClockReading>,
    stored_time: Option<ClockReading>,
    /// When the writes must begin.
    due: Option<Timestamp>,
    is_writing: bool,
    /// When the journal is marked, unless there is another write first.
    mark_at: Option<Timestamp>,
    /// Another thread has written, and does not know the time.
    is_mark_wanted: bool,
}

#[derive(Default)]
struct Write {
    records: Vec<Record>,
    bytes: usize,
    last: Appended,
    /// They run once the records are durable.
    actions: Vec<Action>,
}

impl JournalWriter {
    pub(super) fn new(journal: Journal, disk: Arc<dyn Disk>, retry: Arc<Retry>) -> Self {
        let space = Space::of(&*disk);
        Self {
            space: space.into(),
            is_low_on_space: (space.level >= SpaceLevel::Low).into(),
            journal,
            disk,
            retry,
            queue: Mutex::default(),
            writing: Mutex::default(),
            durable: 0.into(),
            unwritten_bytes: 0.into(),
            written_bytes: 0.into(),
            waker: OnceLock::new(),
        }
    }

    /// `waker` is woken when [`Self::step`] has work sooner than it said.
    pub fn set_waker(&self, waker: &Waker) {
        self.waker.get_or_init(|| waker.clone());
    }

    /// Where the broker's clock resumes. `wall` is the date in milliseconds.
    pub fn resume_clock(&self, wall: Timestamp) -> Result<ClockReading, StoreError> {
        let stored = self.value(CLOCK_KEY).map(|it| decode::<ClockReading>(Family::Meta, &it));
        let time = stored.transpose()?.unwrap_or_default().resume(wall);
        self.queue().stored_time = Some(time);
        Ok(time)
    }

    /// Adds records that survive a crash together or not at all. [`Self::commit`] or
    /// [`Self::flush`] has to follow.
    pub fn append(&self, records: impl IntoIterator<Item = Record>) -> Appended {
        self.append_weighing(records, 0)
    }

    /// The same for records that count for at least `bytes`.
    pub fn append_weighing(
        &self,
        records: impl IntoIterator<Item = Record>,
        bytes: usize,
    ) -> Appended {
        let queue = &mut *self.queue();
        queue.appended.0 += 1;
        let write = match queue.writes.back_mut() {
            Some(write) if write.bytes < WRITE_BYTES || write.actions.is_empty() => write,
            _ => queue.writes.push_back_mut(Write::default()),
        };
        let before = write.records.len();
        write.records.extend(records);
        let bytes = bytes.max(write.records[before..].iter().map(Record::weight).sum());
        (write.bytes, write.last) = (write.bytes + bytes, queue.appended);
        self.unwritten_bytes.fetch_add(bytes, Ordering::Relaxed);
        queue.appended
    }

    /// Has all that is appended written, soon or at once, and then runs `action` on whichever thread.
    /// Actions run in order.
    pub fn commit(
        &self,
        is_urgent: bool,
        time: ClockReading,
        action: impl FnOnce() + Send + 'static,
    ) {
        self.commit_by((!is_urgent).then(|| time.now.after(LINGER)), Some(time), action);
    }

    /// The same at once, for a caller that has no reading of the clock to store.
    pub fn commit_now(&self, action: impl FnOnce() + Send + 'static) {
        self.commit_by(None, None, action);
    }

    fn commit_by(
        &self,
        deadline: Option<Timestamp>,
        time: Option<ClockReading>,
        action: impl FnOnce() + Send + 'static,
    ) {
        let mut queue = self.queue();
        queue.time = time.or(queue.time);
        if queue.writes.is_empty() && !queue.is_writing {
            drop(queue);
            return action();
        }
        if queue.writes.is_empty() {
            let last = queue.appended;
            queue.writes.push_back(Write { last, ..Write::default() });
        }
        let write = queue.writes.back_mut().expect("there is one now");
        write.actions.push(Box::new(action));
        let may_linger = (1..MAX_LINGERING_BYTES).contains(&write.bytes);
        let due = deadline.filter(|_| may_linger).unwrap_or_default();
        if queue.due.is_none_or(|earlier| due < earlier) {
            queue.due = Some(due);
            drop(queue);
            self.waker.get().into_iter().for_each(Waker::wake_by_ref);
        }
    }

    /// Stores `time` if the wall clock has been set since the last write, which the next start would
    /// otherwise take for downtime.
    pub(crate) fn follow_wall_clock(&self, time: ClockReading) {
        if self.queue().stored_time.is_some_and(|last| time.has_stepped_since(last)) {
            self.append([clock_record(time)]);
            self.commit(true, time, || ());
        }
    }

    /// For a lone node: records that the checkpoint of `shard` has covered the entry at `index`.
    pub(crate) fn record_covered(&self, shard: ShardId, index: u64, time: ClockReading) {
        self.append([Record::Value(covered_key(shard).into(), Some(encode(&index).into()))]);
        self.commit(false, time, || ());
    }

    /// The last index that is recorded so. A checkpoint that is behind it has been damaged.
    pub(crate) fn covered(&self, shard: ShardId) -> Result<u64, StoreError> {
        self.value(&covered_key(shard)).map_or(Ok(0), |it| decode(Family::Meta, &it))
    }

    /// Makes the next write if it is due, and returns when to call again if nothing wakes it first.
    pub fn step(&self, now: Timestamp) -> Result<Option<Timestamp>, StoreError> {
        let mut queue = self.queue();
        if std::mem::take(&mut queue.is_mark_wanted) {
            queue.mark_at = Some(now.after(MARK_AFTER));
        }
        // A cluster may set the clock back.
        let is_due = |at: &mut Timestamp| *at <= now || *at > now.after(MARK_AFTER);
        if queue.due.as_mut().is_some_and(is_due) {
            queue.mark_at = Some(now.after(MARK_AFTER));
            drop(queue);
            self.write_next()?;
            queue = self.queue();
        } else if queue.mark_at.take_if(is_due).is_some() {
            drop(queue);
            self.while_writing(|| self.journal.mark())?;
            queue = self.queue();
        }
        Ok(queue.due.or(queue.mark_at))
    }

    /// Returns once all that has been appended is durable.
    pub fn flush(&self) -> Result<(), StoreError> {
        self.flush_up_to(self.appended())
    }

    /// Returns once the records up to `last` would survive a power cut, whatever the durability.
    pub(super) fn sync_up_to(&self, last: Appended) -> Result<(), StoreError> {
        self.flush_up_to(last)?;
        if self.journal.syncs_each_write() {
            Ok(())
        } else {
            Ok(self.retry.run(|| self.journal.sync())?)
        }
    }

    fn flush_up_to(&self, last: Appended) -> Result<(), StoreError> {
        while !self.is_durable(last) {
            self.write_next()?;
            self.queue().is_mark_wanted = true;
            self.waker.get().into_iter().for_each(Waker::wake_by_ref);
        }
        Ok(())
    }

    pub(super) fn seal(&self) -> Result<(), StoreError> {
        self.flush()?;
        self.while_writing(|| self.journal.seal())
    }

    /// Drops what has not been written. Its actions refer to the store, and would keep it open.
    pub fn discard(&self) {
        *self.writing.lock().unwrap_or_else(PoisonError::into_inner) = true;
        let unwritten = std::mem::take(&mut self.queue().writes);
        drop(unwritten);
    }

    /// Whether a flush up to `last` would have to wait for a disk that is full or failing.
    pub(super) fn is_stuck_before(&self, last: Appended) -> bool {
        self.retry.is_failing() && !self.is_durable(last)
    }

    pub fn appended(&self) -> Appended {
        self.queue().appended
    }

    pub fn is_durable(&self, appended: Appended) -> bool {
        appended.0 <= self.durable.load(Ordering::Acquire)
    }

    /// Roughly how much it has written since the start.
    #[inline]
    pub fn written_bytes(&self) -> u64 {
        self.written_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn is_congested(&self) -> bool {
        let limit = CONGESTED_BYTES.min(self.capacity_bytes() as usize / 4);
        self.unwritten_bytes.load(Ordering::Relaxed) >= limit
    }

    /// As of the last write, or of the last [`Self::measure_space`].
    #[inline]
    pub fn is_low_on_space(&self) -> bool {
        self.is_low_on_space.load(Ordering::Relaxed)
    }

    /// As of the same time. It never waits for the disk.
    pub fn space(&self) -> Space {
        *self.space.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn measure_space(&self) -> bool {
        let space = Space::of(&*self.disk);
        *self.space.lock().unwrap_or_else(PoisonError::into_inner) = space;
        let is_low = space.level >= SpaceLevel::Low;
        if is_low != self.is_low_on_space() {
            self.is_low_on_space.store(is_low, Ordering::Relaxed);
        }
        is_low
    }

    fn write_next(&self) -> Result<(), StoreError> {
        let mut has_failed = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        if *has_failed {
            return Err(StoreError::Stopped);
        }
        let Some(Write { records, bytes, last, actions }) = self.queue().begin_write() else {
            return Ok(());
        };
        if !records.is_empty() {
            self.write(&records).inspect_err(|_| *has_failed = true)?;
            self.written_bytes.fetch_add(bytes as u64 + BLOCK_BYTES, Ordering::Relaxed);
        }
        self.unwritten_bytes.fetch_sub(bytes, Ordering::Relaxed);
        self.durable.store(last.0, Ordering::Release);
        actions.into_iter().for_each(|action| action());
        self.queue().is_writing = false;
        Ok(())
    }

    /// Each attempt writes all the bytes again, because a failed sync may have dropped them.
    fn write(&self, records: &[Record]) -> Result<(), DiskError> {
        let before = self.file_bytes();
        let attempt = || self.journal.write(records).inspect_err(|_| self.disk.release_reserve());
        self.retry.run(attempt)?;
        if let grown @ 1.. = self.file_bytes().saturating_sub(before) {
            self.disk.count_written(grown);
            self.measure_space();
        }
        Ok(())
    }

    fn while_writing(&self, act: impl Fn() -> Result<(), DiskError>) -> Result<(), StoreError> {
        let has_failed = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        if *has_failed { Err(StoreError::Stopped) } else { Ok(self.retry.run(act)?) }
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Queue {
    fn begin_write(&mut self) -> Option<Write> {
        self.due.take_if(|_| self.writes.len() <= 1);
        let mut write = self.writes.pop_front()?;
        self.is_writing = true;
        if !write.records.is_empty() {
            write.records.extend(self.time.map(clock_record));
            self.stored_time = self.time.or(self.stored_time);
        }
        Some(write)
    }
}

impl Deref for JournalWriter {
    type Target = Journal;

    fn deref(&self) -> &Journal {
        &self.journal
    }
}

pub(crate) fn clock_record(time: ClockReading) -> Record {
    Record::Value(CLOCK_KEY.into(), Some(encode(&time).into()))
}
