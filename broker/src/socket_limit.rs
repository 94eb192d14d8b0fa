//! How many clients and sockets a broker takes, given the limit on open files.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Resource, getrlimit};

use crate::config::Limits;
use crate::machine_memory::machine_memory_bytes;

/// With its socket in the kernel, an idle connection takes most of this.
const BYTES_PER_CONNECTION: usize = 8 << 10;

/// Open files that are kept for the journal, RocksDB, the runtimes and the admin listener.
const RESERVED_FILES: usize = 256;

/// The admin listener's connections without a token. Those above the least are reserved too.
const MIN_ADMIN_GUESTS: usize = 32;
const MAX_ADMIN_GUESTS: usize = 256;

/// Sockets allowed beyond `max_connections`, for handshakes, takeovers and polite refusals.
const SPARE_SOCKETS: usize = 1024;

/// Counts the open sockets of all listeners.
#[derive(Default)]
pub struct OpenSockets(Arc<AtomicUsize>);

/// Counts as one open socket until it is dropped.
pub struct Permit(Arc<AtomicUsize>);

/// The limit on clients: the configured one, or else what memory allows. Open files cap both.
pub fn max_connections(limits: &Limits) -> usize {
    let sockets = max_open_sockets();
    let possible = sockets - (sockets / 16).min(SPARE_SOCKETS);
    limits.max_connections.unwrap_or(machine_memory_bytes() / BYTES_PER_CONNECTION).min(possible)
}

/// The limit on sockets. It logs a warning if open files allow fewer clients than are configured.
pub fn max_sockets(limits: &Limits) -> usize {
    let possible = max_connections(limits);
    if let Some(wanted) = limits.max_connections.filter(|wanted| *wanted > possible) {
        tracing::warn!(
            wanted,
            possible,
            "the limit on open files is too low for limits.max_connections; raise it with \
                 `ulimit -Hn`, or LimitNOFILE= under systemd"
        );
    }
    max_open_sockets().min(possible + SPARE_SOCKETS)
}

/// How many connections without a token the admin listener keeps open.
pub fn max_admin_guests() -> usize {
    (max_files() / 64).clamp(MIN_ADMIN_GUESTS, MAX_ADMIN_GUESTS)
}

fn max_open_sockets() -> usize {
    let (files, reserved) = (max_files(), RESERVED_FILES + max_admin_guests() - MIN_ADMIN_GUESTS);
    files - reserved.min(files / 2)
}

fn max_files() -> usize {
    let files = getrlimit(Resource::Nofile).current.and_then(|files| files.try_into().ok());
    files.unwrap_or(usize::MAX)
}

impl OpenSockets {
    pub fn count(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    /// `None` if `limit` sockets are open already.
    pub fn acquire(&self, limit: usize) -> Option<Permit> {
        let permit = Permit(self.0.clone());
        (self.0.fetch_add(1, Ordering::Relaxed) < limit).then_some(permit)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
