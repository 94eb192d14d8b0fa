//! A machine with its disk and its clock, and the broker's process on it.

mod damage;
mod disks;
mod host;
mod login;
mod observer;
mod planes;
mod process;
mod setup;
mod shell;
mod store;
mod threads;
mod worker;

use std::time::Duration;

use fastrand::Rng;
use keelmq_cluster::{ClusterError, Seeds, Status};
use keelmq_session::time::Uptime;
use keelmq_storage::StoreError;
use keelmq_storage::disk::DiskError;
use keelmq_storage::time::Timestamp;

pub use self::damage::Damage;
pub use self::disks::Disks;
pub use self::host::NoHost;
pub use self::observer::Answer;
pub use self::process::Process;
pub use self::setup::{BRIDGE, Role, Setup};
pub use self::threads::Thread;
pub use self::worker::Dial;
use crate::history::History;
use crate::network::Transmitter;
use crate::time::{MILLISECOND, Time};

pub struct Node {
    pub setup: Setup,
    pub disks: Disks,
    pub process: Option<Box<Process>>,
    /// It has been drained, or is lost for good.
    pub is_retired: bool,
    /// How far its clock moves in 1,000 µs.
    pub clock_rate: u64,
    /// What its wall clock showed at the beginning, in milliseconds.
    pub epoch: u64,
    /// The longest that a sync takes.
    pub sync_time: Time,
}

impl Node {
    /// Leaves the node down if its recovery meets a fault.
    pub fn boot(&mut self, seeds: Seeds, transmitter: &Transmitter, now: Time, rng: &mut Rng) {
        let cluster = (seeds, transmitter.clone());
        match Process::start(
            &self.setup,
            (&self.disks, self.sync_time),
            cluster,
            (now, self.date(now)),
            rng,
        ) {
            Ok(process) => self.process = Some(Box::new(process)),
            Err(error) => self.fail(error),
        }
    }

    /// As `kill -9`: what was written stays, synced or not.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// As SIGTERM.
    pub fn terminate(&mut self, now: Time) {
        let uptime = self.uptime(now);
        self.process.iter_mut().for_each(|process| process.terminate(uptime));
    }

    pub fn is_up(&self) -> bool {
        self.process.is_some()
    }

    /// Whether it is up and not stopping.
    pub fn is_running(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.is_running())
    }

    pub fn is_leased(&self, now: Time) -> bool {
        self.process.as_ref().is_some_and(|it| it.shared.service.is_leased(self.uptime(now)))
    }

    /// The broker's time when the process started. It changes only when the cluster sets the clock.
    pub fn clock_offset(&self) -> Option<i64> {
        self.process.as_ref().map(|process| process.clock_offset())
    }

    /// Keeps these threads from running before `until`.
    pub fn hold(&mut self, threads: &[Thread], until: Time) {
        self.process.iter_mut().for_each(|process| process.threads.hold(threads, until));
    }

    /// Makes each sync take 400 ms until then, or until the process ends.
    pub fn slow_down(&mut self, until: Time) {
        self.process.iter_mut().for_each(|process| process.threads.slow_until = until);
    }

    /// `None` for a lone node too.
    pub fn status(&self, now: Time) -> Option<Status> {
        self.process.as_ref()?.status(self.uptime(now))
    }

    pub fn uptime(&self, now: Time) -> Uptime {
        let started = self.process.as_ref().map_or(now, |process| process.started);
        Duration::from_micros((now - started) * self.clock_rate / 1000)
    }

    /// Gives the thread with this index a turn.
    pub(crate) fn run(&mut self, thread: usize, history: &mut History, rng: &mut Rng) {
        let now = history.now;
        let (uptime, date) = (self.uptime(now), self.date(now));
        let Some(process) = &mut self.process else { return };
        match process.run(thread, uptime, date, history, rng) {
            Ok(_) if process.has_stopped() => self.kill(),
            Ok(wait) => {
                let micros = |wait: Duration| wait.min(LONGEST_WAIT).as_micros() as u64 * 1000;
                let at = wait.map(|wait| now + micros(wait).div_ceil(self.clock_rate) + 1);
                process.threads.wake(thread, at.unwrap_or(Time::MAX));
            }
            Err(error) => self.fail(error),
        }
    }

    fn date(&self, now: Time) -> Timestamp {
        Timestamp(self.epoch + now / MILLISECOND)
    }

    fn fail(&mut self, error: ClusterError) {
        tracing::warn!("the process ends: {error}");
        match error {
            ClusterError::Store(StoreError::Disk(DiskError::Unavailable { .. })) => {}
            ClusterError::Refused(_) => {}
            ClusterError::OldCopy if self.disks.may_be_harmed => {}
            error if error.damage().is_some() && self.disks.may_be_harmed => self.disks.set_aside(),
            ClusterError::HasLeft => self.is_retired = true,
            error => panic!("node {}: {error}", self.setup.index),
        }
        self.kill();
    }
}

/// Keeps a far deadline from overflowing.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
