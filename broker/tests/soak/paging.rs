//! An operator pages through very many sessions while a publisher times its acknowledgements.

use std::cell::Cell;
use std::time::{Duration, Instant};

use keelmq_conformance::wire::Version;

use crate::harness::{Broker, expect_numbers, message, persistent};
use crate::scale::{device, leave_sessions};

/// `KEELMQ_SESSIONS` sets another size.
#[tokio::test]
async fn paging_a_million_sessions_leaves_traffic_alone() {
    let count = std::env::var("KEELMQ_SESSIONS").map_or(1_000_000, |it| it.parse().unwrap());
    let broker = Broker::start("").await;
    leave_sessions(&broker, 0..count);

    let quiet =
        beside_traffic(&broker, "nothing", tokio::time::sleep(Duration::from_secs(5))).await;
    let page_all = async {
        let (mut seen, mut cursor) = (0, String::new());
        loop {
            let page =
                broker.call("GET", &format!("sessions?limit=1000&search=device{cursor}")).await;
            for session in page["sessions"].as_array().unwrap() {
                assert_eq!(session["client_id"], device(seen));
                seen += 1;
            }
            let Some(next) = page["next"].as_str() else { break assert_eq!(seen, count) };
            cursor = format!("&cursor={next}");
        }
    };
    let walk_all = async {
        for query in ["sort=queued", "sort=oldest_age", "sort=dropped", "search=nobody"] {
            broker.call("GET", &format!("sessions?{query}")).await;
        }
    };
    let paging = beside_traffic(&broker, "all pages", page_all).await;
    let walking = beside_traffic(&broker, "four walks", walk_all).await;
    assert!(paging.max(walking) < 3 * quiet + Duration::from_millis(25));
}

/// Passes stored messages one at a time until `work` is done. Returns the 99th percentile of the
/// wait for their acknowledgements.
async fn beside_traffic(broker: &Broker, name: &str, work: impl Future<Output = ()>) -> Duration {
    let mut reader = broker.subscriber(persistent(Version::V5, "reader"), "jobs", 1).await;
    let (mut writer, mut waits) = (broker.client("writer").await, Vec::new());
    let (started, is_done) = (Instant::now(), Cell::new(false));
    let traffic = async {
        while !is_done.get() {
            let (number, sent) = (waits.len(), Instant::now());
            writer.publish(message("jobs", 1, number)).await.unwrap();
            waits.push(sent.elapsed());
            expect_numbers(&mut reader, number..number + 1).await;
        }
    };
    tokio::join!(traffic, async {
        work.await;
        is_done.set(true);
    });
    reader.disconnect().await.unwrap();
    waits.sort();
    let [median, p99, worst] = [50, 99, 100].map(|it| waits[(waits.len() - 1) * it / 100]);
    let (took, messages) = (started.elapsed(), waits.len());
    println!(
        "beside {name}, {took:.1?}: {messages} acks, median {median:.1?}, p99 {p99:.1?}, worst {worst:.1?}"
    );
    p99
}
