//! Free space: the watermark, and the reserve that lets consumers drain a full volume.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::lock;
use crate::disk::Usage;
use crate::folder::data_dir::RESERVE;

const DEFAULT_WATERMARK_BYTES: u64 = 256 << 20;
const MAX_RESERVE_BYTES: u64 = 64 << 20;
const MEASURE_INTERVAL: Duration = Duration::from_millis(100);
/// How long a released reserve stays free at least, so that the retry it was meant for gets it.
const RELEASE_PERIOD: Duration = Duration::from_secs(2);

/// Any thread may ask. One that finds another measuring takes the last reading, and does not wait.
pub(super) struct Space {
    gauge: Mutex<Gauge>,
    reading: Mutex<Reading>,
    /// What has been written since the last measurement.
    written_bytes: AtomicU64,
}

#[derive(Clone, Copy)]
struct Reading {
    is_low: bool,
    usage: Usage,
}

impl Space {
    pub(super) fn new(folder: &Path, volume_bytes: u64, min_free_space: Option<u64>) -> Self {
        let reserve_bytes = reserve_bytes(volume_bytes);
        let gauge = Gauge {
            folder: folder.into(),
            watermark_bytes: min_free_space
                .unwrap_or(DEFAULT_WATERMARK_BYTES.min(volume_bytes / 5)),
            reserve_bytes,
            has_reserve: fs::metadata(folder.join(RESERVE))
                .is_ok_and(|it| it.len() == reserve_bytes),
            released_at: None,
            is_low: false,
            is_critical: false,
            room_bytes: u64::MAX,
            measured_at: None,
        };
        let reading = gauge.reading(0);
        Self { gauge: gauge.into(), reading: reading.into(), written_bytes: 0.into() }
    }

    pub(super) fn is_low(&self, measure_store: impl FnOnce() -> u64) -> bool {
        self.read(measure_store).is_low
    }

    pub(super) fn usage(&self, measure_store: impl FnOnce() -> u64) -> Usage {
        self.read(measure_store).usage
    }

    pub(super) fn count_written(&self, bytes: u64) {
        self.written_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    pub(super) fn release_reserve(&self) {
        lock(&self.gauge).release_reserve();
    }

    /// Releases the reserve if a flush or a compaction would be likely to fail without it.
    pub(super) fn release_reserve_if_tight(&self) {
        let mut gauge = lock(&self.gauge);
        if volume(&gauge.folder).is_ok_and(|it| it.free_bytes < gauge.reserve_bytes / 2) {
            gauge.release_reserve();
        }
    }

    fn read(&self, measure_store: impl FnOnce() -> u64) -> Reading {
        if let Ok(mut gauge) = self.gauge.try_lock()
            && gauge.is_stale(self.written_bytes.load(Ordering::Relaxed))
        {
            self.written_bytes.store(0, Ordering::Relaxed);
            gauge.measure();
            let reading = gauge.reading(measure_store());
            *lock(&self.reading) = reading;
        }
        *lock(&self.reading)
    }
}

/// Asks the volume, and keeps the reserve.
struct Gauge {
    folder: PathBuf,
    watermark_bytes: u64,
    reserve_bytes: u64,
    has_reserve: bool,
    released_at: Option<Instant>,
    is_low: bool,
    is_critical: bool,
    room_bytes: u64,
    measured_at: Option<Instant>,
}

impl Gauge {
    fn reading(&self, stored_bytes: u64) -> Reading {
        let Self { is_low, is_critical, room_bytes, reserve_bytes, .. } = *self;
        Reading { is_low, usage: Usage { stored_bytes, room_bytes, reserve_bytes, is_critical } }
    }

    fn release_reserve(&mut self) {
        let removed = fs::remove_file(self.folder.join(RESERVE));
        self.has_reserve &= removed.is_err_and(|error| error.kind() != io::ErrorKind::NotFound);
        self.released_at = Some(Instant::now());
        self.measured_at = None;
    }

    fn is_stale(&self, written_bytes: u64) -> bool {
        written_bytes >= self.reserve_bytes / 32
            || self.measured_at.is_none_or(|at| at.elapsed() >= MEASURE_INTERVAL)
    }

    fn measure(&mut self) {
        self.measured_at = Some(Instant::now());
        // If the volume cannot even be asked, the next write will report why.
        let Ok(Volume { free_bytes, .. }) = volume(&self.folder) else { return };
        // A released reserve is for draining, so it never counts as room for new messages.
        let missing_reserve_bytes = if self.has_reserve { 0 } else { self.reserve_bytes };
        let hysteresis_bytes = if self.is_low { self.reserve_bytes / 4 } else { 0 };
        let needed_bytes =
            self.watermark_bytes.saturating_add(missing_reserve_bytes + hysteresis_bytes);
        self.room_bytes = free_bytes.saturating_sub(needed_bytes);
        let floor_bytes = self.reserve_bytes.min(self.watermark_bytes / 2);
        self.is_critical = free_bytes < floor_bytes + missing_reserve_bytes;
        let is_low = free_bytes < needed_bytes;
        if is_low != self.is_low {
            self.is_low = is_low;
            self.log_transition(free_bytes.saturating_sub(missing_reserve_bytes));
        }

        // While space is low, a reserve is made only from room that draining can do without.
        let has_room = !is_low || free_bytes >= 4 * self.reserve_bytes;
        let is_due = self.released_at.is_none_or(|at| at.elapsed() >= RELEASE_PERIOD);
        if !self.has_reserve && has_room && is_due {
            match allocate(&self.folder.join(RESERVE), self.reserve_bytes) {
                Ok(()) => self.has_reserve = true,
                Err(_) => self.release_reserve(),
            }
        }
    }

    fn log_transition(&self, free_bytes: u64) {
        let (folder, watermark_bytes) = (self.folder.display(), self.watermark_bytes);
        if self.is_low {
            tracing::warn!(
                free_bytes,
                watermark_bytes,
                "free space at {folder} is under storage.min_free_space: messages that need \
                 storing are refused until consumers drain or space is freed"
            );
        } else {
            tracing::info!(
                free_bytes,
                watermark_bytes,
                "free space at {folder} is above storage.min_free_space again"
            );
        }
    }
}

pub(crate) fn reserve_bytes(volume_bytes: u64) -> u64 {
    MAX_RESERVE_BYTES.min(volume_bytes / 8)
}

pub struct Volume {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

pub fn volume(path: &Path) -> io::Result<Volume> {
    let stats = rustix::fs::statvfs(path)?;
    // A file system without a limit, such as ramfs, reports no blocks at all.
    let bytes = |blocks: u64| match stats.f_blocks {
        0 => u64::MAX,
        _ => blocks.saturating_mul(stats.f_frsize),
    };
    Ok(Volume { total_bytes: bytes(stats.f_blocks), free_bytes: bytes(stats.f_bavail) })
}

fn allocate(path: &Path, bytes: u64) -> io::Result<()> {
    let mut file = File::create(path)?;
    match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes) {
        Err(Errno::OPNOTSUPP) => io::copy(&mut io::repeat(0).take(bytes), &mut file).map(drop),
        allocated => Ok(allocated?),
    }
}
