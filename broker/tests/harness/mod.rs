//! Runs the real `keelmq` binary for black-box tests, on Linux.
//!
//! A test target takes it in with `#[path = "../harness/mod.rs"] pub mod harness;`. Everything
//! here panics on failure, and a broker that is dropped by a panic prints the end of its log.

mod admin;
mod broker;
mod certificates;
mod cluster;
mod harm;
mod log;
mod mosquitto;
mod setup;
mod sick_disk;
mod traffic;
mod usage;
mod volume;
mod wan;

use std::fmt::Debug;
use std::time::{Duration, Instant};

pub use admin::{Session, Status, escape};
pub use broker::{Broker, Stop};
pub use certificates::{Authority, Issued, Key, LOOPBACK_NAMES};
pub use cluster::{Cluster, ClusterStatus};
pub use harm::{copy_over, flip_bit};
pub use log::Line;
pub use mosquitto::{Mosquitto, reserve_port};
pub use setup::Setup;
pub use sick_disk::Syncs;
pub use traffic::{VERSIONS, expect_numbers, message, messages, number, padded, persistent};
pub use usage::{Files, files};
pub use volume::Volume;
pub use wan::{Wan, Weather};

/// How long anything may take. Only a failing test waits this long, so it suits a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub const MIB: u64 = 1 << 20;

/// Polls until `check` succeeds. Its last error explains a timeout.
pub async fn eventually<T, E: Debug>(
    what: &str,
    mut check: impl AsyncFnMut() -> Result<T, E>,
) -> T {
    let started = Instant::now();
    loop {
        match check().await {
            Ok(value) => return value,
            Err(last) => assert!(started.elapsed() < PATIENCE, "waited for {what}; saw {last:?}"),
        }
        let pause = (started.elapsed() / 10).clamp(Duration::from_millis(5), PATIENCE / 300);
        tokio::time::sleep(pause).await;
    }
}

/// Runs `test` on all cases at once, each on a thread named after it, so that a panic names its case.
pub fn each<C: Debug + Send>(cases: impl IntoIterator<Item = C>, test: impl AsyncFn(C) + Sync) {
    let test = &test;
    std::thread::scope(|scope| {
        for case in cases {
            let thread = std::thread::Builder::new().name(format!("{case:?}"));
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            thread.spawn_scoped(scope, move || runtime.unwrap().block_on(test(case))).unwrap();
        }
    });
}

/// Every pairing of one of `left` with one of `right`.
pub fn pairs<L: Clone, R: Clone>(
    left: impl IntoIterator<Item = L>,
    right: impl IntoIterator<Item = R>,
) -> Vec<(L, R)> {
    let right = Vec::from_iter(right);
    let with = |left: L| right.iter().map(move |right| (left.clone(), right.clone()));
    left.into_iter().flat_map(with).collect()
}

/// A command that dies with the thread that spawns it, even if the tests are killed.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> std::process::Command {
    let mut command = std::process::Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).arg(program).stdin(std::process::Stdio::null());
    // The settings of whoever runs the tests must not reach the broker.
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"KEELMQ_") {
            command.env_remove(name);
        }
    }
    command
}

/// The variable that puts a program under libfaketime, for `env` or [`Setup::launcher`]. The loader
/// expands `$LIB`.
///
/// The `faketime` command will not do. It fails if a process that was killed under the library has
/// left a semaphore behind, and had the same process id.
pub const PRELOAD_FAKETIME: &str = "LD_PRELOAD=/usr/$LIB/faketime/libfaketimeMT.so.1";
