//! A machine with its disk and its clock, and the process on it, wired as the real one is.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keelmq_cluster::{
    ClusterError, Control, Data, Health, Moment, Plane, Seeds, Settings, Status, Uptime, View,
    identify,
};
use keelmq_storage::StoreError;
use keelmq_storage::disk::DiskError;
use keelmq_storage::time::{ClockReading, Timestamp};

use crate::broker::Broker;
use crate::faulty_disk::FaultyDisk;
use crate::history::History;
use crate::network::Wire;
use crate::{MILLISECOND, Time};

const HEALTH_INTERVAL: Duration = Duration::from_millis(50);

pub struct Node {
    pub settings: Settings,
    pub disk: Arc<FaultyDisk>,
    pub process: Option<Box<Process>>,
    /// It has been drained, or is lost for good.
    pub is_retired: bool,
    /// How far its clock moves in 1,000 µs.
    pub clock_rate: u64,
    /// What its wall clock showed at the beginning, in milliseconds.
    pub epoch: u64,
    /// The longest that a commit keeps its thread busy.
    pub sync_time: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Thread {
    Control,
    Commit,
    Worker,
}

impl Thread {
    pub const ALL: [Self; 3] = [Self::Control, Self::Commit, Self::Worker];
}

pub struct Process {
    pub control: Control<Wire>,
    data: Data<Broker, Wire>,
    phase: Phase,
    started: Time,
    start: ClockReading,
    /// The date, which does not drift with the monotonic clock.
    wall: Timestamp,
    /// The broker's time at `started`, which the cluster sets.
    dial: i64,
    /// By thread: when it wants to run, and before when it cannot.
    wake_at: [Time; 3],
    held_until: [Time; 3],
    /// By plane.
    frames: [Vec<Vec<u8>>; 2],
    view: Option<View>,
    is_view_new: bool,
    health: Option<(Uptime, Health)>,
    next_health: Uptime,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// After SIGTERM, until the data plane has handed over.
    Stopping,
    /// The control plane goes on until this time at most.
    BowingOut(Uptime),
    Stopped,
}

impl Node {
    /// Leaves the node down if its recovery meets a fault.
    pub fn boot(&mut self, seeds: Seeds, wire: &Wire, now: Time, rng: &mut Rng) {
        let mut open = || {
            let (id, settings) = (identify(&*self.disk, rng.u64(..))?, self.settings.clone());
            let wall = Timestamp(self.epoch + now / MILLISECOND);
            let ends = (Broker::default(), wire.clone());
            let (data, start) =
                Data::open(id, settings.clone(), self.disk.clone(), ends, wall, rng.u64(..))?;
            let (disk, has_data) = (self.disk.clone(), data.has_data());
            Ok((Control::open(settings, disk, wire.clone(), has_data, rng.u64(..))?, data, start))
        };
        let (mut control, data, start) = match open() {
            Ok(opened) => opened,
            Err(error) => return self.fail(error),
        };
        control.set_seeds(seeds);
        self.process = Some(Box::new(Process {
            control,
            data,
            phase: Phase::Running,
            started: now,
            start,
            wall: start.wall,
            dial: start.now.0 as i64,
            wake_at: [now; 3],
            held_until: [now; 3],
            frames: Default::default(),
            view: None,
            is_view_new: false,
            health: None,
            next_health: Uptime::ZERO,
        }));
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn terminate(&mut self) {
        if let Some(process) = self.process.as_mut().filter(|it| it.phase == Phase::Running) {
            process.phase = Phase::Stopping;
            process.data.host().shut_down();
            process.wake(Thread::Worker, 0);
        }
    }

    pub fn is_up(&self) -> bool {
        self.process.is_some()
    }

    /// It changes only when the cluster sets the clock.
    pub fn clock_offset(&self) -> Option<i64> {
        self.process.as_ref().map(|process| process.dial)
    }

    pub fn is_running(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.phase == Phase::Running)
    }

    pub fn hold(&mut self, threads: &[Thread], until: Time) {
        if let Some(process) = &mut self.process {
            threads.iter().for_each(|thread| process.held_until[*thread as usize] = until);
        }
    }

    pub fn receive(&mut self, frame: Vec<u8>, now: Time) {
        let (Some(process), Some(plane)) = (&mut self.process, Plane::of(&frame)) else { return };
        process.frames[plane as usize].push(frame);
        process.wake(if plane == Plane::Control { Thread::Control } else { Thread::Commit }, now);
    }

    pub fn wake(&mut self, thread: Thread, at: Time) {
        self.process.iter_mut().for_each(|process| process.wake(thread, at));
    }

    pub fn next_turn(&self) -> Option<(Time, Thread)> {
        let process = self.process.as_ref()?;
        let at = |thread: usize| process.wake_at[thread].max(process.held_until[thread]);
        Thread::ALL.into_iter().map(|thread| (at(thread as usize), thread)).min()
    }

    pub fn run(&mut self, thread: Thread, history: &mut History, rng: &mut Rng) {
        let (now, writes) = (history.now, self.disk.inner.writes());
        let (uptime, Some(process)) = (self.uptime(now), &mut self.process) else { return };
        process.wake_at[thread as usize] = Time::MAX;
        process.wall = Timestamp(self.epoch + now / MILLISECOND);
        let wait = match thread {
            Thread::Control => process.run_control(uptime, &self.settings),
            Thread::Commit => process.run_commit(uptime, now + rng.u64(..500)),
            Thread::Worker => Ok(process.run_worker(uptime, history)),
        };
        match wait {
            Ok(_) if process.phase == Phase::Stopped => self.kill(),
            Ok(wait) => {
                let micros = |wait: Duration| wait.as_micros() as u64 * 1000;
                let at = wait.map(|wait| now + micros(wait).div_ceil(self.clock_rate) + 1);
                process.wake(thread, at.unwrap_or(Time::MAX));
                if self.disk.inner.writes() > writes {
                    process.held_until[thread as usize] = now + rng.u64(1..self.sync_time);
                }
            }
            Err(error) => self.fail(error),
        }
    }

    pub fn broker(&mut self) -> Option<&mut Broker> {
        Some(self.process.as_mut()?.data.host())
    }

    pub fn status(&self, now: Time) -> Option<Status> {
        Some(self.process.as_ref()?.control.status(self.uptime(now)))
    }

    pub fn uptime(&self, now: Time) -> Uptime {
        let started = self.process.as_ref().map_or(now, |process| process.started);
        Duration::from_micros((now - started) * self.clock_rate / 1000)
    }

    fn fail(&mut self, error: ClusterError) {
        tracing::warn!("the process ends: {error}");
        match error {
            ClusterError::Store(StoreError::Disk(DiskError::Unavailable { .. })) => {}
            ClusterError::Refused(_) => {}
            ClusterError::HasLeft => self.is_retired = true,
            error => panic!("node {}: {error}", self.settings.name),
        }
        self.kill();
    }
}

/// How long a thread waits if nothing wakes it.
type Wait = Option<Duration>;

impl Process {
    fn wake(&mut self, thread: Thread, at: Time) {
        self.wake_at[thread as usize] = self.wake_at[thread as usize].min(at);
    }

    fn run_control(&mut self, uptime: Uptime, settings: &Settings) -> Result<Wait, ClusterError> {
        let now = Moment { uptime, time: self.read(uptime).now };
        for frame in self.frames[Plane::Control as usize].drain(..) {
            self.control.receive(&frame, now)?;
        }
        if let Some((at, health)) = self.health.take() {
            self.control.set_health(health, at);
        }
        let wake_at = self.control.step(now)?;
        if let Some(time) = self.control.take_time(now) {
            self.dial = time.0 as i64 - uptime.as_millis() as i64;
        }
        for (_, decision) in self.control.take_decisions() {
            tracing::info!(?decision);
        }
        let view = self.control.view();
        if view != self.view {
            (self.view, self.is_view_new) = (view, true);
            self.wake(Thread::Commit, 0);
        }
        if let Phase::BowingOut(since) = self.phase
            && (since + settings.failure_timeout <= uptime || self.control.can_stop_cleanly())
        {
            self.phase = Phase::Stopped;
        }
        Ok(Some(wake_at.saturating_sub(uptime)))
    }

    fn run_commit(&mut self, uptime: Uptime, soon: Time) -> Result<Wait, ClusterError> {
        if let Phase::BowingOut(_) = self.phase {
            return Ok(None);
        }
        let time = self.read(uptime);
        for request in std::mem::take(&mut self.data.host().requests) {
            self.data.submit(request, time.now);
        }
        let is_stopping = self.phase == Phase::Stopping && !self.data.host().has_links();
        if is_stopping && self.data.stop(time, uptime)? {
            (self.phase, self.health) =
                (Phase::BowingOut(uptime), Some((uptime, Health::stopped())));
            self.wake(Thread::Control, 0);
            return Ok(None);
        }
        if std::mem::take(&mut self.is_view_new) {
            self.data.set_view(self.view.clone())?;
        }
        self.frames[Plane::Data as usize].drain(..).for_each(|frame| self.data.receive(&frame));
        let wait = self.data.step(time, uptime)?;
        if self.next_health <= uptime {
            self.next_health = uptime + HEALTH_INTERVAL;
            self.health = Some((uptime, self.data.health()));
        }
        if self.data.host().needs_worker() {
            self.wake(Thread::Worker, soon);
        }
        Ok(Some(wait))
    }

    fn run_worker(&mut self, uptime: Uptime, history: &mut History) -> Wait {
        let latest = self.read(uptime).now.after(self.control.clock_lag());
        self.data.host().work(uptime, latest, history);
        if !self.data.host().requests.is_empty() {
            self.wake(Thread::Commit, 0);
        }
        None
    }

    fn read(&self, uptime: Uptime) -> ClockReading {
        let now = Timestamp(self.dial.saturating_add_unsigned(uptime.as_millis() as u64) as u64);
        ClockReading { now, wall: self.wall.max(self.start.wall.after(uptime)) }
    }
}
