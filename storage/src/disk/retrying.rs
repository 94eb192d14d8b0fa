//! Waits for a disk that is full or failing to work again. Nothing is acknowledged meanwhile.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;

use super::interface::{Disk, DiskError, Durability, Family, Scan, Snapshot, Usage, Write};
use crate::bodies::SharedBodies;

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// How often an operation is tried while the store starts or stops.
const LIMITED_TRIES: u32 = 10;

pub(crate) struct RetryingDisk {
    disk: Box<dyn Disk>,
    retries_forever: AtomicBool,
    failing: AtomicBool,
}

impl RetryingDisk {
    pub(crate) fn new(disk: Box<dyn Disk>) -> Self {
        Self { disk, retries_forever: false.into(), failing: false.into() }
    }

    pub(crate) fn keep_trying(&self) {
        self.retries_forever.store(true, Ordering::Relaxed);
    }

    pub(crate) fn stop_trying(&self) {
        self.retries_forever.store(false, Ordering::Relaxed);
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.failing.load(Ordering::Relaxed)
    }

    fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T, DiskError>) -> Result<T, DiskError> {
        let mut tries = 1;
        loop {
            match attempt() {
                Err(error @ DiskError::Unavailable { .. })
                    if tries < LIMITED_TRIES || self.retries_forever.load(Ordering::Relaxed) =>
                {
                    if !self.failing.swap(true, Ordering::Relaxed) {
                        tracing::error!("{error}; nothing is acknowledged until it works again");
                    }
                    tries = tries.saturating_add(1);
                    std::thread::sleep(RETRY_INTERVAL);
                }
                Ok(value) if tries > 1 => {
                    self.failing.store(false, Ordering::Relaxed);
                    tracing::info!("the disk works again");
                    return Ok(value);
                }
                result => return result,
            }
        }
    }
}

impl Disk for RetryingDisk {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, DiskError> {
        self.retry(|| self.disk.get(family, key))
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
        self.retry(|| {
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
        self.retry(|| self.disk.write(batch, durability))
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

    fn bodies(&self) -> &SharedBodies {
        self.disk.bodies()
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>, DiskError> {
        self.retry(|| self.disk.snapshot())
    }
}
