//! The machine's cores and disk.

use std::path::Path;
use std::{fmt, fs, io};

use serde::Serialize;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

pub use self::os::{allowed_cores, bypass_cache, is_in_memory, pin_thread};
use super::disk::Disk;
use crate::bench::Error;

#[derive(Serialize)]
pub struct Machine {
    cpu: String,
    cores: usize,
    memory_bytes: u64,
    system: String,
    #[serde(flatten)]
    pub disk: Disk,
}

impl Machine {
    pub fn describe(disk: Disk) -> Result<Self, Error> {
        let wanted = RefreshKind::nothing()
            .with_cpu(CpuRefreshKind::nothing())
            .with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(wanted).map_err(Error::setup)?;
        Ok(Self {
            cpu: system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim()).to_owned(),
            cores: system.cpus().len(),
            memory_bytes: system.total_memory(),
            system: System::kernel_long_version().map_err(Error::setup)?,
            disk,
        })
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cpu, cores, memory_bytes, system, disk } = self;
        let memory = indicatif::BinaryBytes(*memory_bytes);
        write!(f, "{cpu}, {cores} cores, {memory}, {system}. {disk}")
    }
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
    use rustix::fs::{OFlags, fcntl_setfl};
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    use super::{Path, fs, io};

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

    /// Sets `O_DIRECT`, and says whether the file system has it.
    pub fn bypass_cache(file: &fs::File) -> bool {
        fcntl_setfl(file, OFlags::DIRECT).is_ok()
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
    use super::{Path, fs, io};

    pub fn allowed_cores() -> io::Result<Vec<usize>> {
        Err(unsupported())
    }

    pub fn pin_thread(_: usize) -> io::Result<()> {
        Err(unsupported())
    }

    pub fn bypass_cache(_: &fs::File) -> bool {
        false
    }

    pub fn is_in_memory(_: &Path) -> io::Result<bool> {
        Err(unsupported())
    }

    fn unsupported() -> io::Error {
        io::Error::new(io::ErrorKind::Unsupported, "a comparison needs Linux, to pin processes")
    }
}
