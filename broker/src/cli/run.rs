//! `keelmq run`: serves until a signal comes or the store fails.

use keelmq::{Broker, Config};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::{Error, logging, runtime};

pub fn run(config: Config) -> Result<(), Error> {
    logging::init(&config.log);
    raise_open_file_limit();
    let broker = runtime()?.block_on(async {
        // Listening before the start lets a signal that comes during recovery end it cleanly.
        let mut terminate = signal(SignalKind::terminate()).map_err(Error::Runtime)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Runtime)?;
        let broker = Broker::start(config)?;
        tokio::select! {
            _ = terminate.recv() => tracing::info!(signal = "SIGTERM", "shutting down"),
            _ = interrupt.recv() => tracing::info!(signal = "SIGINT", "shutting down"),
            () = broker.failed() => {}
        }
        Ok::<_, Error>(broker)
    })?;
    broker.shutdown()?;
    tracing::info!("stopped");
    Ok(())
}

/// Each connection is an open file, and the usual soft limit is 1,024.
fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}
