//! Turns Ctrl-C and SIGTERM into errors, so that a command can undo what it has half made.

use std::io;

use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    runtime: Runtime,
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let catch = |kind| runtime.block_on(async { signal(kind) });
        let (interrupt, terminate) =
            (catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?);
        Ok(Self { runtime, interrupt, terminate })
    }

    /// Waits for `work`, unless a signal comes first.
    pub fn race<T>(&mut self, work: impl Future<Output = T>) -> io::Result<T> {
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                _ = self.interrupt.recv() => Err(io::Error::other("it was interrupted")),
                _ = self.terminate.recv() => Err(io::Error::other("it was terminated")),
                done = work => Ok(done),
            }
        })
    }

    /// Fails if a signal has come.
    pub fn check(&mut self) -> io::Result<()> {
        // The runtime learns of a signal only when it has a turn.
        self.race(tokio::task::yield_now())
    }
}
