//! What Prometheus is shown.

use std::collections::BTreeMap;
use std::fs::File;

use keelmq_conformance::wire::Version;

use crate::harness::{Broker, command, eventually, messages, persistent};

/// Each series with its value. A scrape leaves out the figures that the store is slow to give.
pub async fn scrape(broker: &Broker) -> BTreeMap<String, f64> {
    eventually("a whole scrape", async || {
        let series = scrape_once(broker).await;
        let is_whole =
            series["store_up"] == 1.0 && series.contains_key("store_oldest_message_age_seconds");
        if is_whole { Ok(series) } else { Err(series) }
    })
    .await
}

/// Fails if promtool finds anything wrong.
pub async fn scrape_once(broker: &Broker) -> BTreeMap<String, f64> {
    let (code, text) =
        broker.http_get("/metrics", Some(&format!("Bearer {}", broker.token()))).await;
    assert_eq!(code, 200);
    let file = File::open(broker.setup.write("scrape", &text)).unwrap();
    let verdict = command("promtool").args(["check", "metrics"]).stdin(file).output().unwrap();
    assert!(verdict.status.success(), "{verdict:?}\n{text}");
    let samples = text.lines().filter(|line| !line.starts_with('#'));
    let sample = |(series, value): (&str, &str)| {
        (series.strip_prefix("keelmq_").unwrap().into(), value.parse().unwrap())
    };
    samples.map(|line| sample(line.rsplit_once(' ').unwrap())).collect()
}

#[tokio::test]
async fn the_metrics_follow_the_traffic_and_their_series_are_fixed() {
    let broker = Broker::start("limits.max_queue_messages = 3").await;
    let idle = scrape(&broker).await;
    assert_eq!(idle["store_oldest_message_age_seconds"], 0.0);
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "jobs", 1).await;
    let mut client = broker.client("writer").await;
    for message in messages("jobs", 1, 0..5) {
        client.publish(message.retain()).await.unwrap();
    }
    let busy = eventually("an old message", async || match scrape(&broker).await {
        busy if busy["store_oldest_message_age_seconds"] > 0.2 => Ok(busy),
        other => Err(other),
    })
    .await;
    assert!(busy.keys().eq(idle.keys()));
    for (series, value) in [
        ("ready", 1),
        ("connections", 1),
        ("connections_accepted_total", 2),
        ("messages_received_total", 5),
        ("commit_latency_seconds_count", 5),
        ("commit_latency_seconds_bucket{le=\"+Inf\"}", 5),
        ("store_offline_sessions", 1),
        ("store_queued_messages", 3),
        ("store_queued_bytes", 30),
        ("store_retained_messages", 1),
        ("store_messages_dropped_total{cause=\"overflow\"}", 2),
        ("messages_dropped_total{cause=\"overflow\"}", 0),
        ("disk_low_on_space", 0),
    ] {
        assert_eq!(busy[series], f64::from(value), "{series}");
    }
    assert!(busy["store_oldest_message_age_seconds"] < scrape(&broker).await["uptime_seconds"]);
    assert!(busy["disk_free_bytes"] < busy["disk_size_bytes"]);
}
