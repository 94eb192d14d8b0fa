//! The progress bar, and the way to stop a run early.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};

use super::Error;

const STEPS_PER_RUN: u64 = 100;

/// A bar on standard error, drawn only if that is a terminal.
pub struct Progress {
    bar: ProgressBar,
    runs_begun: AtomicU64,
    interrupted: Arc<AtomicBool>,
}

impl Progress {
    /// Takes over SIGINT and SIGTERM, so that an interrupted run still removes what it made.
    pub fn new(runs: usize) -> Result<Self, Error> {
        let interrupted = Arc::new(AtomicBool::new(false));
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let (mut signal, interrupted) =
                (signal(kind).map_err(Error::setup)?, interrupted.clone());
            tokio::spawn(async move {
                signal.recv().await;
                interrupted.store(true, Relaxed);
            });
        }
        let style = ProgressStyle::with_template("{msg:36} {wide_bar} {percent:>3}% {elapsed:>4}");
        let bar = ProgressBar::new(STEPS_PER_RUN.saturating_mul(runs as u64))
            .with_style(style.expect("the template is valid"))
            .with_finish(indicatif::ProgressFinish::AndClear);
        Ok(Self { bar, runs_begun: AtomicU64::new(0), interrupted })
    }

    pub fn begin(&self, run: String) {
        self.runs_begun.fetch_add(1, Relaxed);
        self.bar.set_message(run);
    }

    /// Shows how much of the current run is done, and fails if the user wants it stopped.
    pub fn show(&self, fraction: f64) -> Result<(), Error> {
        let runs = self.runs_begun.load(Relaxed).saturating_sub(1) as f64 + fraction.min(1.0);
        self.bar.set_position((runs * STEPS_PER_RUN as f64) as u64);
        if self.interrupted.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// Runs `print` with the bar out of the way.
    pub fn suspend<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
    }
}
