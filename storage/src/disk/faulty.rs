//! A simulated disk that fails when it is least expected.

use std::sync::Mutex;

use bytes::Bytes;

use super::interface::{Disk, DiskError, Durability, Family, Scan, Snapshot, Usage, Write};
use super::simulated::SimulatedDisk;
use crate::bodies::SharedBodies;

/// Fails a write that lies some way ahead, wherever in the store that falls.
#[derive(Default)]
pub struct FaultyDisk {
    pub inner: SimulatedDisk,
    fault: Mutex<Option<WriteFault>>,
}

#[derive(Clone, Copy)]
pub struct WriteFault {
    pub after_writes: u32,
    /// Whether the failed write is there all the same, though not synced.
    pub lands: bool,
}

impl From<SimulatedDisk> for FaultyDisk {
    fn from(inner: SimulatedDisk) -> Self {
        Self { inner, fault: Mutex::default() }
    }
}

impl FaultyDisk {
    pub fn plan(&self, fault: Option<WriteFault>) {
        *self.fault.lock().unwrap() = fault;
    }
}

impl Disk for FaultyDisk {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, DiskError> {
        self.inner.get(family, key)
    }

    fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        Disk::scan(&self.inner, family, from, until, visit)
    }

    fn write(&self, batch: &[Write], durability: Durability) -> Result<(), DiskError> {
        let mut planned = self.fault.lock().unwrap();
        if let Some(fault) = planned.take_if(|fault| fault.after_writes == 0) {
            self.inner.fail_next_write(fault.lands);
        }
        planned.iter_mut().for_each(|fault| fault.after_writes -= 1);
        self.inner.write(batch, durability)
    }

    fn is_low_on_space(&self) -> bool {
        self.inner.is_low_on_space()
    }

    fn usage(&self) -> Usage {
        self.inner.usage()
    }

    fn release_reserve(&self) {}

    fn count_written(&self, _bytes: u64) {}

    fn reclaim(&self) {}

    fn member(&self) -> Option<String> {
        self.inner.member()
    }

    fn set_member(&self, member: Option<&str>) -> Result<(), DiskError> {
        self.inner.set_member(member)
    }

    fn bodies(&self) -> &SharedBodies {
        self.inner.bodies()
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>, DiskError> {
        self.inner.snapshot()
    }
}
