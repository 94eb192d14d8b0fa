//! A bridge's backlog at full size, and on a long link.

use std::time::{Duration, Instant};

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::Version;

use crate::harness::{
    Broker, MIB, Mosquitto, Stop, Wan, Weather, expect_numbers, messages, padded, persistent,
};
use crate::site::{Edge, Hub, Kind, OUT, bridge, subscribed, watcher};

const ROUND_TRIP: Duration = Duration::from_millis(100);

/// How many windows' worth cross the long link.
const WINDOWS: usize = 50;

#[tokio::test]
async fn a_million_messages_of_an_outage_arrive_in_order_in_flat_memory() {
    const STEP: usize = 250_000;
    for kind in [Kind::Mosquitto5, Kind::Cluster] {
        let hub = Hub::configured(kind, "max_inflight_messages 1000", "").await;
        let mut edge = Broker::start(&hub.bridge(OUT)).await;
        let mut peaks = Vec::new();
        for step in 0..4 {
            let numbers = step * STEP..(step + 1) * STEP;
            edge.publish(messages("t/a", 1, numbers).map(|it| padded(it, 1000))).await;
            peaks.push(edge.peak_rss_bytes() / MIB);
        }
        println!("{kind:?}: queued {} MiB, with peaks of {peaks:?} MiB", edge.disk_bytes() / MIB);
        let started = Instant::now();
        edge.restart(Stop::Kill).await;
        edge.client("first").await;
        let restart = started.elapsed();

        let central = hub.connect(persistent(Version::V5, "central").keep_alive(0)).await;
        let (mut central, started) = (subscribed(central, "t/#").await, Instant::now());
        hub.wan.set(Weather::Up);
        expect_numbers(&mut central, 0..4 * STEP).await;
        assert_eq!(edge.drained().await.dropped, 0);
        let (time, peak) = (started.elapsed(), edge.peak_rss_bytes() / MIB);
        println!("restarted in {restart:.2?}; drained in {time:.1?}, with a peak of {peak} MiB");
        assert!(peaks[3] < peaks[0] + 48 && peaks[3].max(peak) < 250);
        assert!(restart < Duration::from_secs(3));
    }
}

#[tokio::test]
async fn a_backlog_fills_the_window_of_a_long_link() {
    for (window, payload_bytes, qos) in
        [(20, 100, 1), (1000, 100, 1), (1000, 4000, 1), (20, 100, 2), (1000, 100, 2)]
    {
        let hub = Mosquitto::start(&format!("max_inflight_messages {window}")).await;
        let central = subscribed(hub.connect(watcher()).await, "t/#").await;
        cross("Mosquitto", hub.address, central, window, payload_bytes, qos).await;

        let hub = Broker::start(&format!("limits.receive_maximum = {window}")).await;
        let central = hub.subscriber(watcher(), "t/#", 1).await;
        cross("KeelMQ", hub.setup.address(0), central, window, payload_bytes, qos).await;
    }
}

async fn cross(
    upstream: &str,
    address: std::net::SocketAddr,
    mut central: Client,
    window: usize,
    payload_bytes: usize,
    qos: u8,
) {
    let (wan, count) = (Wan::start(address, ROUND_TRIP, Weather::Down), WINDOWS * window);
    let edge = Broker::start(&bridge(wan.address, OUT)).await;
    edge.publish(messages("t/a", qos, 0..count).map(|it| padded(it, payload_bytes))).await;
    wan.set(Weather::Up);
    expect_numbers(&mut central, 0..window).await;
    let started = Instant::now();
    expect_numbers(&mut central, window..count).await;
    let rate = (count - window) as f64 / started.elapsed().as_secs_f64();
    // A message at QoS 2 keeps its place in the window for two round trips.
    let percent = 100.0 * rate * (ROUND_TRIP * qos.into()).as_secs_f64() / window as f64;
    let case = format!("{upstream}, window {window}, {payload_bytes} B, QoS {qos}");
    println!("{case}: {rate:.0}/s, {percent:.0}%");
    assert!(percent >= 80.0);
}
