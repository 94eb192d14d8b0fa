//! `keelmq run`: serves until it is told to stop or the store fails, and reloads on SIGHUP.

use std::path::Path;

use keelmq::{Broker, Config};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::{Error, logging, runtime, systemd};

pub fn run(config: Config, file: Option<&Path>) -> Result<(), Error> {
    let level = logging::init(&config.log);
    raise_open_file_limit();
    let broker = runtime()?.block_on(async {
        // Listening before the start lets a signal that comes during recovery end it cleanly.
        let mut terminate = signal(SignalKind::terminate()).map_err(Error::Runtime)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Runtime)?;
        let mut hang_up = signal(SignalKind::hangup()).map_err(Error::Runtime)?;
        let mut broker = Broker::start(config)?;
        systemd::notify("READY=1");
        loop {
            tokio::select! {
                _ = terminate.recv() => break tracing::info!(signal = "SIGTERM", "shutting down"),
                _ = interrupt.recv() => break tracing::info!(signal = "SIGINT", "shutting down"),
                () = broker.failed() => break,
                _ = hang_up.recv() => if let Err(error) = reload(&mut broker, file, &level) {
                    tracing::error!(cause = error.to_string(), "not reloaded; nothing has changed");
                }
            }
        }
        Ok::<_, Error>(broker)
    })?;
    systemd::notify("STOPPING=1");
    broker.shutdown()?;
    tracing::info!("stopped");
    Ok(())
}

fn reload(broker: &mut Broker, file: Option<&Path>, level: &logging::Level) -> Result<(), Error> {
    let config = Config::load(file)?;
    let new_level = config.log.level;
    let reloaded = broker.reload(config)?;
    level.set(new_level);
    if !reloaded.needs_restart.is_empty() {
        tracing::warn!(keys = reloaded.needs_restart.join(", "), "these changes need a restart");
    }
    tracing::info!("reloaded the config");
    Ok(())
}

/// Each connection is an open file, and the usual soft limit is 1,024.
fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}
