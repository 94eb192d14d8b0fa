//! Repeated stops under QoS 1 and 2 load.

use std::time::Duration;

use keelmq_conformance::durability::{self, Options};
use keelmq_conformance::wire::Version;

use crate::harness::{Broker, PATIENCE, Stop, each};

async fn assert_survives(toml: &str, mqtt: Version, stop: Stop, rounds: usize) {
    let mut broker = Broker::start(toml).await;
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let options = Options {
        rounds,
        mqtt,
        seed: Some(seed),
        interval: Duration::from_millis(250),
        recovery: PATIENCE,
        patience: PATIENCE / 2,
        ..Options::default()
    };
    let targets = [broker.target()];
    let restart = async |_round| {
        broker.restart(stop).await;
        Ok(())
    };
    let report = durability::run(&targets, &options, restart).await.unwrap();
    assert!(report.verdict.passed(), "{report}");
    assert!(
        report.broken_connections >= rounds && report.verdict.acknowledged > rounds,
        "{report}"
    );
}

#[test]
fn kill_9_loses_reorders_and_repeats_nothing() {
    each([Version::V311, Version::V5], async |mqtt| {
        assert_survives("", mqtt, Stop::Kill, 10).await
    });
}

#[tokio::test]
async fn os_durability_survives_kill_9_too() {
    assert_survives("storage.durability = 'os'", Version::V5, Stop::Kill, 4).await;
}

#[tokio::test]
async fn sigterm_loses_reorders_and_repeats_nothing() {
    assert_survives("", Version::V5, Stop::Term, 4).await;
}
