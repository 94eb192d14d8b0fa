//! Sends `tracing` events to standard error.

use std::io::{self, IsTerminal};

use keelmq::config::{Log, LogFormat, LogLevel};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

/// Changes the log level of the running process.
pub struct Level(reload::Handle<LevelFilter, Registry>);

/// Installs the global subscriber, which a process can do only once.
pub fn init(log: &Log) -> Level {
    let (level, handle) = reload::Layer::new(filter(log.level));
    // A failed write would be reported with `eprintln!`, which panics if nobody reads the log.
    let output = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let output = match log.format {
        LogFormat::Text => output.with_ansi(wants_colour()).boxed(),
        LogFormat::Json => output.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(level).with(output).init();
    Level(handle)
}

impl Level {
    pub fn set(&self, level: LogLevel) {
        _ = self.0.reload(filter(level));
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

fn wants_colour() -> bool {
    io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}
