//! `keelmq run`: serves until it is told to stop or the store fails, and reloads on SIGHUP.

use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::{Error, logging, runtime, systemd};
use crate::{Broker, Config, Reloaded};

pub fn run(config: Config, file: Option<&Path>) -> Result<(), Error> {
    let level = logging::init(&config.log);
    raise_open_file_limit();
    let broker = runtime()?.block_on(async {
        // Listening before the start lets a signal that comes during recovery end it cleanly.
        let mut terminate = signal(SignalKind::terminate()).map_err(Error::Runtime)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Runtime)?;
        let mut hang_up = signal(SignalKind::hangup()).map_err(Error::Runtime)?;
        let (reloader, mut reloads) = mpsc::channel(1);
        let mut broker = Broker::start_with(config, Some(reloader))?;
        systemd::notify("READY=1");
        loop {
            tokio::select! {
                _ = terminate.recv() => break tracing::info!(signal = "SIGTERM", "shutting down"),
                _ = interrupt.recv() => break tracing::info!(signal = "SIGINT", "shutting down"),
                () = broker.failed() => break,
                _ = hang_up.recv() => drop(reload(&mut broker, file, &level)),
                Some(reply) = reloads.recv() => {
                    _ = reply.send(reload(&mut broker, file, &level));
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

fn reload(
    broker: &mut Broker,
    file: Option<&Path>,
    level: &logging::Level,
) -> Result<Reloaded, String> {
    let config = Config::load(file).map_err(crate::Error::from);
    let reloaded = config.and_then(|config| Ok((config.log.level, broker.reload(config)?)));
    let (new_level, reloaded) = reloaded
        .map_err(|error| error.to_string())
        .inspect_err(|cause| tracing::error!(cause, "not reloaded; nothing has changed"))?;
    level.set(new_level);
    if !reloaded.needs_restart.is_empty() {
        tracing::warn!(keys = reloaded.needs_restart.join(", "), "these changes need a restart");
    }
    tracing::info!("reloaded the config");
    Ok(reloaded)
}

/// Each connection is an open file, and the usual soft limit is 1,024.
fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
}
