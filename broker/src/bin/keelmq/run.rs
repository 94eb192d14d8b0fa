//! `keelmq run`: serves until it is told to stop or fails beyond healing, and reloads on SIGHUP.

use std::path::Path;

use keelmq::{Broker, Config, Reloaded};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use crate::error::Error;
use crate::logging::Logger;
use crate::{memory, runtime, systemd};

pub fn run(config: Config, file: Option<&Path>) -> Result<(), Error> {
    let log = Logger::start(&config.log);
    raise_open_file_limit();
    let broker = runtime::new()?.block_on(async {
        // The handlers come first, so that a signal during recovery leads to a clean shutdown.
        let mut terminate = signal(SignalKind::terminate()).map_err(Error::Runtime)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Runtime)?;
        let mut hang_up = signal(SignalKind::hangup()).map_err(Error::Runtime)?;
        let (mut broker, mut reloads) = Broker::start_with_reloads(config)?;
        systemd::notify("READY=1");
        loop {
            tokio::select! {
                _ = terminate.recv() => break tracing::info!(signal = "SIGTERM", "shutting down"),
                _ = interrupt.recv() => break tracing::info!(signal = "SIGINT", "shutting down"),
                () = broker.failed() => broker = broker.heal()?,
                _ = hang_up.recv() => drop(reload(&mut broker, file, &log)),
                Some(request) = reloads.recv() => request.reply(reload(&mut broker, file, &log)),
                () = sleep(memory::RELEASE_INTERVAL) => memory::release(&broker),
            }
        }
        Ok::<_, Error>(broker)
    })?;
    systemd::notify("STOPPING=1");
    broker.shutdown()?;
    log.flush();
    tracing::info!("stopped");
    Ok(())
}

fn reload(
    broker: &mut Broker,
    file: Option<&Path>,
    log: &Logger,
) -> Result<Reloaded, keelmq::Error> {
    let config = Config::load(file).map_err(keelmq::Error::from);
    let reloaded = config.and_then(|config| Ok((config.log.level, broker.reload(config)?)));
    let (new_level, reloaded) = reloaded.inspect_err(|error| {
        tracing::error!(cause = error.to_string(), "not reloaded; nothing has changed");
    })?;
    log.set_level(new_level);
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
