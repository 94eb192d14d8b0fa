//! Memory, disk and start-up at full size. `./x soak` runs these, one at a time, in a release build.

#[path = "../harness/mod.rs"]
pub mod harness;

#[allow(dead_code, reason = "the soak needs only a part of it")]
#[path = "../bridges/site.rs"]
pub mod site;

mod backlogs;
mod bridges;
mod cluster;
mod fleets;
mod paging;
mod scale;
mod workloads;

use std::time::Duration;

use harness::MIB;
use workloads::{Backlog, Visit, acknowledged_traffic, client_churn};

async fn assert_light(backlog: Backlog) {
    let cost = backlog.run().await;
    assert!(cost.peak_rss_bytes < 250 * MIB, "{cost:?}");
    assert!(cost.slowest_start < Duration::from_secs(3), "{cost:?}");
}

#[tokio::test]
async fn two_gigabytes_of_small_messages_wait_on_disk() {
    assert_light(Backlog { sessions: 100, messages_each: 20_000, payload_bytes: 1000 }).await;
}

#[tokio::test]
async fn two_gigabytes_of_large_messages_wait_on_disk() {
    assert_light(Backlog { sessions: 20, messages_each: 1000, payload_bytes: 100_000 }).await;
}

#[tokio::test]
async fn ten_million_acknowledged_messages_level_off() {
    acknowledged_traffic(10_000_000, 256).await.assert_level(16);
}

#[tokio::test]
async fn a_million_client_ids_level_off() {
    client_churn(1_000_000, 64, &[Visit::Clean, Visit::WithWill, Visit::Persistent])
        .await
        .assert_level(16);
}
