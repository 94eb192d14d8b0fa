//! When each of a process's threads runs.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use fastrand::Rng;

use crate::time::{MILLISECOND, Time};

/// The indexes of the threads. The lanes follow these, and then the workers.
pub(super) const CONTROL: usize = 0;
pub(super) const HUB: usize = 1;
pub(super) const JOURNAL: usize = 2;
pub(super) const CHECKPOINTS: usize = 3;
pub(super) const FIRST_LANE: usize = 4;

const SLOW_SYNC_TIME: Time = 400 * MILLISECOND;

/// The threads, for a fault that holds some of them up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thread {
    Control,
    Hub,
    Journal,
    Checkpoints,
    /// All the lanes.
    Lanes,
    /// The lane with this index, counted round.
    Lane(usize),
    /// All the workers.
    Workers,
    /// The worker with this index, counted round.
    Worker(usize),
}

pub(crate) struct Threads {
    slots: Vec<Slot>,
    pub(super) first_worker: usize,
    /// The longest that a sync takes.
    sync_time: Time,
    /// Until then each takes [`SLOW_SYNC_TIME`].
    pub(super) slow_until: Time,
}

struct Slot {
    wake_at: Time,
    held_until: Time,
    is_woken: Arc<Flag>,
}

#[derive(Default)]
pub(super) struct Flag(pub(super) AtomicBool);

impl Thread {
    /// All that an acknowledgement or a route passes through, apart from the workers.
    pub const STORE: [Self; 4] = [Self::Hub, Self::Journal, Self::Checkpoints, Self::Lanes];

    pub const ALL: [Self; 6] =
        [Self::Control, Self::Hub, Self::Journal, Self::Checkpoints, Self::Lanes, Self::Workers];
}

impl Threads {
    pub(super) fn new(lanes: usize, workers: usize, sync_time: Time, now: Time) -> Self {
        let first_worker = FIRST_LANE + lanes;
        let slot = |_| Slot { wake_at: now, held_until: now, is_woken: Arc::default() };
        Self {
            slots: (0..first_worker + workers).map(slot).collect(),
            first_worker,
            sync_time,
            slow_until: 0,
        }
    }

    pub(super) fn flag(&self, thread: usize) -> Arc<Flag> {
        self.slots[thread].is_woken.clone()
    }

    pub(super) fn waker(&self, thread: usize) -> Waker {
        self.flag(thread).into()
    }

    /// Schedules the threads that something has woken. A write takes effect at the end of its turn,
    /// so a writer's time passes before that.
    pub(crate) fn notice_wake_ups(&mut self, now: Time, rng: &mut Rng) {
        for (thread, slot) in self.slots.iter_mut().enumerate() {
            if slot.is_woken.0.load(Ordering::Relaxed) {
                slot.is_woken.0.store(false, Ordering::Relaxed);
                let most = match thread {
                    JOURNAL => self.sync_time,
                    CHECKPOINTS => 10 * self.sync_time,
                    _ if thread < self.first_worker => 100,
                    _ => 500,
                };
                slot.wake_at = slot.wake_at.min(now + rng.u64(1..most));
                if matches!(thread, JOURNAL | CHECKPOINTS)
                    && slot.held_until <= now
                    && now < self.slow_until
                {
                    slot.held_until = now + SLOW_SYNC_TIME;
                }
            }
        }
    }

    /// When a thread runs next, and its index.
    pub(crate) fn next_turn(&self) -> (Time, usize) {
        let times = self.slots.iter().map(|slot| slot.wake_at.max(slot.held_until));
        times.zip(0..).min().unwrap_or((Time::MAX, 0))
    }

    pub(crate) fn is_worker(&self, thread: usize) -> bool {
        thread >= self.first_worker
    }

    pub(super) fn begin_turn(&mut self, thread: usize) {
        self.slots[thread].wake_at = Time::MAX;
    }

    pub(super) fn wake(&mut self, thread: usize, at: Time) {
        self.slots[thread].wake_at = self.slots[thread].wake_at.min(at);
    }

    pub(super) fn wake_workers(&mut self) {
        self.indexes(Thread::Workers).for_each(|thread| self.wake(thread, 0));
    }

    pub(super) fn hold(&mut self, threads: &[Thread], until: Time) {
        for thread in threads {
            self.indexes(*thread).for_each(|index| self.slots[index].held_until = until);
        }
    }

    fn indexes(&self, thread: Thread) -> Range<usize> {
        let (lanes, workers) = (FIRST_LANE..self.first_worker, self.first_worker..self.slots.len());
        let one = match thread {
            Thread::Lanes => return lanes,
            Thread::Workers => return workers,
            Thread::Control => CONTROL,
            Thread::Hub => HUB,
            Thread::Journal => JOURNAL,
            Thread::Checkpoints => CHECKPOINTS,
            Thread::Lane(index) => lanes.start + index % lanes.len(),
            Thread::Worker(index) => workers.start + index % workers.len(),
        };
        one..one + 1
    }
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}
