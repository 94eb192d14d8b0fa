//! The machine's cores and disk.

use std::io::Write;
use std::path::Path;
use std::time::Instant;
use std::{fmt, fs, io};

use serde::Serialize;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

pub use self::os::{allowed_cores, is_in_memory, pin_thread};
use crate::bench::Error;
use crate::bench::outcome::{latency, median};

#[derive(Serialize)]
pub struct Machine {
    cpu: String,
    cores: usize,
    memory_bytes: u64,
    system: String,
    /// The median time to append 4 KiB to a file in the brokers' folder and sync it.
    sync_us: f64,
}

impl Machine {
    pub fn describe(folder: &Path) -> Result<Self, Error> {
        let wanted = RefreshKind::nothing()
            .with_cpu(CpuRefreshKind::nothing())
            .with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(wanted).map_err(Error::setup)?;
        Ok(Self {
            cpu: system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim()).to_owned(),
            cores: system.cpus().len(),
            memory_bytes: system.total_memory(),
            system: System::kernel_long_version().map_err(Error::setup)?,
            sync_us: sync_us(folder).map_err(Error::setup)?,
        })
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cpu, cores, memory_bytes, system, sync_us } = self;
        let (memory, sync) = (indicatif::BinaryBytes(*memory_bytes), latency(*sync_us));
        write!(f, "{cpu}, {cores} cores, {memory}, {system}; its disk syncs 4 KiB in {sync}")
    }
}

fn sync_us(folder: &Path) -> io::Result<f64> {
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    let mut sync = || {
        let started = Instant::now();
        file.write_all(&[b'.'; 4096])?;
        file.as_file().sync_data().map(|()| started.elapsed().as_secs_f64() * 1e6)
    };
    let times = (0..101).map(|_| sync()).collect::<io::Result<_>>()?;
    Ok(median(times).unwrap_or_default())
}

/// Whether two CPUs are one, or are threads of one core and so would slow each other.
pub fn share_a_core(first: usize, second: usize) -> bool {
    let siblings = |cpu| {
        fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok()
    };
    first == second || siblings(first).is_some_and(|list| Some(list) == siblings(second))
}

#[cfg(target_os = "linux")]
mod os {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    use super::{Path, io};

    pub fn allowed_cores() -> io::Result<Vec<usize>> {
        let allowed = sched_getaffinity(None)?;
        Ok((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect())
    }

    /// Pins the calling thread, and with it each process that it starts.
    pub fn pin_thread(core: usize) -> io::Result<()> {
        let mut cores = CpuSet::new();
        cores.set(core);
        Ok(sched_setaffinity(None, &cores)?)
    }

    /// Whether a sync in this folder costs nothing, which would flatter a broker that stores.
    pub fn is_in_memory(folder: &Path) -> io::Result<bool> {
        const TMPFS_MAGIC: u32 = 0x0102_1994;
        const RAMFS_MAGIC: u32 = 0x8584_58F6;
        Ok(matches!(rustix::fs::statfs(folder)?.f_type as u32, TMPFS_MAGIC | RAMFS_MAGIC))
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use super::{Path, io};

    pub fn allowed_cores() -> io::Result<Vec<usize>> {
        Err(unsupported())
    }

    pub fn pin_thread(_: usize) -> io::Result<()> {
        Err(unsupported())
    }

    pub fn is_in_memory(_: &Path) -> io::Result<bool> {
        Err(unsupported())
    }

    fn unsupported() -> io::Error {
        io::Error::new(io::ErrorKind::Unsupported, "a comparison needs Linux, to pin processes")
    }
}
