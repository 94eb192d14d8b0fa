//! `keelmq backup` and `keelmq restore`, with the real binary.

#[path = "../harness/mod.rs"]
pub mod harness;

mod failures;
mod load;
mod state;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Output;

use keelmq_conformance::wire::Version;

use crate::harness::{Broker, Setup, messages, padded, persistent};

const ARCHIVE: &str = "keelmq.backup";

/// Runs `keelmq COMMAND FOLDER`. The result has what it printed.
async fn run(setup: &Setup, command: &str, folder: &Path) -> Result<String, String> {
    let Output { status, stdout, stderr } =
        setup.keelmq(&[command, folder.to_str().unwrap()]).await;
    match status.code() {
        Some(0) => Ok(String::from_utf8(stdout).unwrap()),
        Some(1) => Err(String::from_utf8(stderr).unwrap()),
        _ => panic!("{command} ended with {status}: {}", String::from_utf8_lossy(&stderr)),
    }
}

async fn back_up(broker: &Broker) -> PathBuf {
    let folder = broker.setup.path("backup");
    run(&broker.setup, "backup", &folder).await.unwrap();
    folder
}

async fn restored(folder: &Path) -> Broker {
    let setup = Setup::new("");
    run(&setup, "restore", folder).await.unwrap();
    setup.start().await
}

/// Leaves the session `away` with `count` messages of 100 kB on the topic `bulk`.
async fn fill(broker: &Broker, count: usize) {
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "bulk", 1).await;
    broker.publish(messages("bulk", 1, 0..count).map(|it| padded(it, 100_000))).await;
}

/// A backup that has begun, and goes on only when the test reads it.
struct Paused(Box<dyn Read + Send>);

impl Paused {
    fn begin(broker: &Broker, token: &str) -> Result<Self, ureq::Error> {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let request = agent.post(format!("http://{}/api/v1/backup", broker.setup.admin_address()));
        let response = request.header("Authorization", format!("Bearer {token}")).send_empty()?;
        Ok(Self(Box::new(response.into_body().into_reader())))
    }

    fn finish(mut self, folder: &Path) -> io::Result<u64> {
        std::fs::create_dir_all(folder)?;
        io::copy(&mut self.0, &mut File::create(folder.join(ARCHIVE))?)
    }
}
