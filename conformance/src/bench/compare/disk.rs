//! The floor that the disk sets for a broker that syncs before it acknowledges.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Instant;
use std::{fmt, io};

use serde::Serialize;

use super::machine::bypass_cache;
use crate::bench::outcome::{latency, median};

/// Direct I/O needs addresses, offsets and lengths that are multiples of the disk's block.
const BLOCK: usize = 4096;
const MIB: usize = 1 << 20;
const FILE_MIB: usize = 32;
const SMALL_WRITES: usize = 201;

/// Each write overwrites blocks that the file already has, and is followed by `fdatasync`. That
/// is the cheapest sync there is, because the file system has no metadata to record.
#[derive(Serialize)]
pub struct Disk {
    /// The median time of a 4 KiB write.
    pub sync_us: f64,
    /// With writes of 1 MiB.
    sync_mib_per_second: f64,
    direct_io: bool,
}

impl Disk {
    pub fn measure(folder: &Path) -> io::Result<Self> {
        let mut buffer = vec![0; MIB + BLOCK];
        fastrand::fill(&mut buffer);
        let noise = &buffer[buffer.as_ptr().align_offset(BLOCK)..][..MIB];
        let file = tempfile::NamedTempFile::new_in(folder)?;
        let file = file.as_file();
        let direct_io = bypass_cache(file);

        // `fallocate` would not do: the first write to each of its blocks still changes metadata.
        write_and_sync(file, noise, FILE_MIB)?;
        let small_us = write_and_sync(file, &noise[..BLOCK], SMALL_WRITES)?;
        let large_us = write_and_sync(file, noise, FILE_MIB)?;
        Ok(Self {
            sync_us: median(small_us).unwrap_or_default(),
            sync_mib_per_second: FILE_MIB as f64 * 1e6 / large_us.iter().sum::<f64>(),
            direct_io,
        })
    }

    /// A disk's speed drifts as a broker's does, so it too is measured in each round.
    pub fn median(rounds: &[Self]) -> Self {
        let of = |part: fn(&Self) -> f64| median(rounds.iter().map(part).collect());
        Self {
            sync_us: of(|disk| disk.sync_us).unwrap_or_default(),
            sync_mib_per_second: of(|disk| disk.sync_mib_per_second).unwrap_or_default(),
            direct_io: rounds.iter().all(|disk| disk.direct_io),
        }
    }
}

/// Writes `bytes` `count` times from the start of the file on, and returns each time in µs.
fn write_and_sync(file: &File, bytes: &[u8], count: usize) -> io::Result<Vec<f64>> {
    let timed = |index: usize| {
        let start = Instant::now();
        file.write_all_at(bytes, (index * bytes.len()) as u64)?;
        file.sync_data().map(|()| start.elapsed().as_secs_f64() * 1e6)
    };
    (0..count).map(timed).collect()
}

impl fmt::Display for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sync, rate) = (latency(self.sync_us), self.sync_mib_per_second);
        let how = if self.direct_io { "with O_DIRECT" } else { "through the page cache" };
        write!(f, "Its disk overwrites and syncs 4 KiB in {sync}, ")?;
        write!(f, "and 1 MiB at a time at {rate:.0} MiB/s, {how}")
    }
}
