//! A broker's disk writes, peak memory and busy threads, as Linux gives them in `/proc`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

/// What a run cost, summed over the broker's processes. Whatever `/proc` withholds is left empty.
#[derive(Debug, Default, Serialize)]
pub struct Footprint {
    /// Bytes written to disk for each payload byte published.
    pub write_amplification: Option<f64>,
    /// Since the broker started.
    pub peak_resident_bytes: Option<u64>,
    /// Each thread's share of the broker's CPU time. Linux cuts a name to 15 bytes, and threads
    /// that then have the same name count as one.
    pub threads: BTreeMap<String, f64>,
}

impl Footprint {
    /// Threads are measured from `start` to `end`. Writes and memory are measured until the run
    /// has `drained`, since a broker may put work off.
    pub fn new([start, end, drained]: [&Counters; 3], published_bytes: u64) -> Self {
        let written =
            start.written_bytes.zip(drained.written_bytes).filter(|_| published_bytes > 0);
        let mut threads = BTreeMap::<String, f64>::new();
        for (id, Thread { name, cpu_ns }) in &end.threads {
            let before = start.threads.get(id).map_or(0, |thread| thread.cpu_ns);
            if *cpu_ns > before {
                *threads.entry(name.clone()).or_default() += (cpu_ns - before) as f64;
            }
        }
        let total: f64 = threads.values().sum();
        threads.values_mut().for_each(|share| *share /= total);
        Self {
            write_amplification: written
                .map(|(from, to)| to.saturating_sub(from) as f64 / published_bytes as f64),
            peak_resident_bytes: drained.peak_resident_bytes,
            threads,
        }
    }
}

/// One reading of some processes.
#[derive(Clone, Default)]
pub struct Counters {
    written_bytes: Option<u64>,
    peak_resident_bytes: Option<u64>,
    /// By their folder in `/proc`.
    threads: BTreeMap<PathBuf, Thread>,
}

#[derive(Clone)]
struct Thread {
    name: String,
    cpu_ns: u64,
}

impl Counters {
    pub fn read(pids: &[u32]) -> Self {
        if pids.is_empty() {
            return Self::default();
        }
        let sum = |file, key| pids.iter().map(|&pid| field(pid, file, key)).sum::<Option<u64>>();
        let tasks = pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")));
        let folders = tasks.flatten().flatten().map(|entry| entry.path());
        Self {
            written_bytes: sum("io", "write_bytes:"),
            peak_resident_bytes: sum("status", "VmHWM:").map(|kib| kib * 1024),
            threads: folders
                .filter_map(|it| Thread::read(&it).map(|thread| (it, thread)))
                .collect(),
        }
    }
}

impl Thread {
    /// `schedstat` counts nanoseconds, where `stat` has only ticks of 10 ms.
    fn read(folder: &Path) -> Option<Self> {
        let text = |file| fs::read_to_string(folder.join(file)).ok();
        let cpu_ns = first_number(&text("schedstat")?)?;
        Some(Self { name: text("comm")?.trim_end().to_owned(), cpu_ns })
    }
}

/// The number on the line that starts with `key`.
fn field(pid: u32, file: &str, key: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    first_number(text.lines().find_map(|line| line.strip_prefix(key))?)
}

fn first_number(text: &str) -> Option<u64> {
    text.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counters(written_bytes: u64, threads: &[(&str, &str, u64)]) -> Counters {
        let thread = |&(id, name, cpu_ns): &(&str, &str, u64)| {
            (id.into(), Thread { name: name.into(), cpu_ns })
        };
        let threads = threads.iter().map(thread).collect();
        Counters { written_bytes: Some(written_bytes), peak_resident_bytes: None, threads }
    }

    #[test]
    fn threads_count_by_name_until_the_end_and_writes_until_the_drain() {
        let start = counters(1000, &[("1", "lane", 500), ("2", "main", 7), ("3", "gone", 9)]);
        let end = counters(
            2000,
            &[("1", "lane", 550), ("2", "main", 7), ("4", "lane", 25), ("5", "journal", 25)],
        );
        let drained = counters(3500, &[]);
        let footprint = Footprint::new([&start, &end, &drained], 1000);
        assert_eq!(footprint.write_amplification, Some(2.5));
        assert_eq!(footprint.threads, [("lane".into(), 0.75), ("journal".into(), 0.25)].into());
        assert_eq!(Footprint::new([&start, &end, &drained], 0).write_amplification, None);
    }
}
