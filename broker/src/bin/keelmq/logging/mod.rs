//! Sends `tracing` events to standard error. An event that repeats is one line, and then counts.

mod format;
mod record;
mod repeats;

use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use keelmq::config::{Log, LogLevel};
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry, reload};

use self::format::Format;
use self::record::Record;
use self::repeats::Repeats;

/// The modules that log what an operator has done, of which every line is written.
const OPERATOR_TARGETS: [&str; 4] =
    ["keelmq::admin", "keelmq::broker", "keelmq::reload", "keelmq::run"];

/// A value is cut at this length. An operator gets all mistakes of a config in one value.
const MAX_VALUE_BYTES: usize = 1 << 10;
const MAX_OPERATOR_VALUE_BYTES: usize = 16 << 10;

const COUNT_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The log of the running process. Dropping it writes the counts that are left.
pub struct Logger {
    level: reload::Handle<LevelFilter, Registry>,
    output: Output,
}

#[derive(Clone)]
struct Output {
    format: Format,
    /// Never locked during a write, so an event that is only counted does not wait for a full pipe.
    repeats: Arc<Mutex<Repeats>>,
}

impl Logger {
    /// Installs the global subscriber, which a process can do only once.
    pub fn start(log: &Log) -> Self {
        let (filter, level) = reload::Layer::new(filter(log.level));
        let output = Output { format: Format::new(log.format), repeats: Arc::default() };
        tracing_subscriber::registry().with(filter).with(output.clone()).init();
        let counter = output.clone();
        let counting = thread::Builder::new().name("keelmq-log".into()).spawn(move || {
            loop {
                thread::sleep(COUNT_CHECK_INTERVAL);
                counter.write_counts(|repeats| repeats.take_due(Instant::now()));
            }
        });
        if let Err(error) = counting {
            tracing::warn!("the counts of repeated events are written only at the end: {error}");
        }
        Self { level, output }
    }

    pub fn set_level(&self, level: LogLevel) {
        _ = self.level.reload(filter(level));
    }

    /// Writes all counts now.
    pub fn flush(&self) {
        self.output.write_counts(Repeats::take_all);
    }
}

impl Drop for Logger {
    fn drop(&mut self) {
        self.flush();
    }
}

impl<S: Subscriber> Layer<S> for Output {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let target = event.metadata().target();
        if OPERATOR_TARGETS.iter().any(|module| target.starts_with(module)) {
            return self.write(&Record::of(event, MAX_OPERATOR_VALUE_BYTES));
        }
        let record = Record::of(event, MAX_VALUE_BYTES);
        // Whoever asks for these levels wants to see each event.
        let is_complete = LevelFilter::current() >= LevelFilter::DEBUG;
        if is_complete || self.repeats().admit(&record, Instant::now()) {
            self.write(&record);
        }
    }
}

impl Output {
    fn write_counts(&self, take: impl FnOnce(&mut Repeats) -> Vec<Record>) {
        // Taken first, so that a flush waits for the counts that another thread is writing.
        let _stderr = io::stderr().lock();
        let counts = take(&mut self.repeats());
        counts.iter().for_each(|count| self.write(count));
    }

    /// The broker serves on if nobody reads its log any more.
    fn write(&self, record: &Record) {
        _ = io::stderr().write_all(self.format.line(record).as_bytes());
    }

    fn repeats(&self) -> MutexGuard<'_, Repeats> {
        self.repeats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn filter(level: LogLevel) -> LevelFilter {
    match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    }
}
