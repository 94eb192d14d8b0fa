//! Shows how far an import has come, and notices when it is interrupted.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::signals::Signals;

const LOOK_INTERVAL: Duration = Duration::from_millis(50);

/// Where there is no terminal for a bar, a line is written this often.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    signals: Signals,
    next_look: Instant,
    next_line: Instant,
}

impl Progress {
    pub fn new() -> io::Result<Self> {
        let style = ProgressStyle::with_template("{msg:9} {bar:30} {percent}%, {elapsed}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(1).with_style(style).with_finish(ProgressFinish::AndClear);
        let now = Instant::now();
        Ok(Self { bar, signals: Signals::catch()?, next_look: now, next_line: now })
    }

    /// Begins a stage, which is complete at `total`.
    pub fn begin(&mut self, stage: &'static str, total: u64) {
        self.bar.set_message(stage);
        self.bar.set_length(total.max(1));
        self.bar.set_position(0);
        self.write_line();
    }

    /// Fails if the command has been interrupted.
    pub fn set(&mut self, done: u64) -> io::Result<()> {
        let now = Instant::now();
        if now < self.next_look {
            return Ok(());
        }
        self.next_look = now + LOOK_INTERVAL;
        self.bar.set_position(done);
        if now >= self.next_line {
            self.write_line();
        }
        self.signals.check()
    }

    fn write_line(&mut self) {
        self.next_line = Instant::now() + LINE_INTERVAL;
        if self.bar.is_hidden() {
            let percent = 100 * self.bar.position() / self.bar.length().unwrap_or(1);
            _ = writeln!(io::stderr(), "{}: {}%", self.bar.message(), percent.min(100));
        }
    }
}
