//! Waits for a disk that is full or failing to work again. Nothing that needs it is acknowledged meanwhile.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;

use super::interface::{Disk, DiskError, Durability, Family, Pace, Scan, Snapshot, Usage, Write};
use crate::bodies::SharedBodies;

/// How an operation that has failed is tried again. The journal and the checkpoints share one.
pub struct Retry {
    /// How often an operation is tried while the store starts or stops.
    limited_tries: u32,
    interval: Duration,
    retries_forever: AtomicBool,
    /// How many operations are waiting for the disk to work again.
    failing: AtomicUsize,
}

pub(crate) struct RetryingDisk {
    disk: Arc<dyn Disk>,
    retry: Arc<Retry>,
}

impl Default for Retry {
    fn default() -> Self {
        Self::new(10, Duration::from_millis(100))
    }
}

impl Retry {
    pub fn new(limited_tries: u32, interval: Duration) -> Self {
        Self { limited_tries, interval, retries_forever: false.into(), failing: 0.into() }
    }

    /// For work on a store that is not running.
    pub fn never() -> Self {
        Self::new(1, Duration::ZERO)
    }

    pub(crate) fn keep_trying(&self) {
        self.retries_forever.store(true, Ordering::Relaxed);
    }

    pub(crate) fn stop_trying(&self) {
        self.retries_forever.store(false, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn is_failing(&self) -> bool {
        self.failing.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn run<T>(
        &self,
        mut attempt: impl FnMut() -> Result<T, DiskError>,
    ) -> Result<T, DiskError> {
        let mut tries = 1;
        loop {
            match attempt() {
                Err(error @ DiskError::Unavailable { .. })
                    if tries < self.limited_tries
                        || self.retries_forever.load(Ordering::Relaxed) =>
                {
                    if tries == 1 && self.failing.fetch_add(1, Ordering::Relaxed) == 0 {
                        tracing::error!("{error}; nothing is acknowledged until it works again");
                    }
                    tries = tries.saturating_add(1);
                    std::thread::sleep(self.interval);
                }
                Ok(value) if tries > 1 => {
                    if self.failing.fetch_sub(1, Ordering::Relaxed) == 1 {
                        tracing::info!("the disk works again");
                    }
                    return Ok(value);
                }
                result => return result,
            }
        }
    }
}

impl RetryingDisk {
    pub(crate) fn new(disk: Arc<dyn Disk>, retry: Arc<Retry>) -> Self {
        Self { disk, retry }
    }
}

impl Disk for RetryingDisk {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, DiskError> {
        self.retry.run(|| self.disk.get(family, key))
    }

    fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        // A retry goes on after the last key shown.
        let mut rest = from.to_vec();
        self.retry.run(|| {
            self.disk.scan(family, &rest.clone(), until, &mut |key, value| {
                let step = visit(key, value);
                rest.clear();
                match &step {
                    Scan::Seek(to) => rest.extend(to),
                    Scan::Next | Scan::Stop => rest.extend(key.iter().chain(&[0])),
                }
                step
            })
        })
    }

    fn write(&self, batch: &[Write], durability: Durability) -> Result<(), DiskError> {
        self.retry.run(|| self.disk.write(batch, durability))
    }

    fn is_low_on_space(&self) -> bool {
        self.disk.is_low_on_space()
    }

    fn usage(&self) -> Usage {
        self.disk.usage()
    }

    fn release_reserve(&self) {
        self.disk.release_reserve();
    }

    fn count_written(&self, bytes: u64) {
        self.disk.count_written(bytes);
    }

    fn reclaim(&self) {
        self.disk.reclaim();
    }

    fn set_shards(&self, shards: u8) -> Result<(), DiskError> {
        self.retry.run(|| self.disk.set_shards(shards))
    }

    fn member(&self) -> Option<String> {
        self.disk.member()
    }

    fn set_member(&self, member: Option<&str>) -> Result<(), DiskError> {
        self.disk.set_member(member)
    }

    fn verify(&self, pace: Pace<'_>) -> Result<(), DiskError> {
        self.disk.verify(pace)
    }

    fn bodies(&self) -> &SharedBodies {
        self.disk.bodies()
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>, DiskError> {
        self.retry.run(|| self.disk.snapshot())
    }
}
