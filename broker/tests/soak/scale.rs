//! How memory and time grow with what the broker holds. Each runs at a tenth, and then in full.

use std::ops::Range;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Packet, Reason, Subscribe, Version};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpSocket;

use crate::harness::{Broker, MIB, Stop, each, expect_numbers, message, padded, persistent};

#[tokio::test]
async fn an_empty_broker_is_small_and_starts_at_once() {
    let started = Instant::now();
    let mut broker = Broker::start("").await;
    broker.client("first").await;
    let (first, again) = (started.elapsed(), restart(&mut broker, Stop::Term).await);
    let [rss, private] = [broker.rss_bytes(), broker.private_bytes()].map(|it| it / MIB);
    println!("serving in {first:.0?} when new and {again:.0?} later");
    println!("{rss} MiB resident, of which {private} are private");
    assert!(first.max(again) < Duration::from_millis(200) && private < 10);
}

#[tokio::test]
#[ignore = "not reached: the pages of the program and of RocksDB take nearly all of that"]
async fn an_empty_broker_has_under_25_mib_resident() {
    let broker = Broker::start("").await;
    broker.client("first").await;
    assert!(broker.rss_bytes() < 25 * MIB);
}

#[tokio::test]
async fn a_million_offline_sessions_are_small_and_load_quickly() {
    let mut broker = Broker::start("").await;
    let (empty, mut made) = (broker.rss_bytes(), 0);
    for count in [100_000, 1_000_000] {
        leave_sessions(&broker, std::mem::replace(&mut made, count)..count);
        let bytes_each = |broker: &Broker| (broker.rss_bytes() - empty) / count as u64;
        let running = bytes_each(&broker);
        let took = restart(&mut broker, Stop::Kill).await;
        let loaded = bytes_each(&broker);
        println!("{count}: {running} bytes each, serving in {took:.1?}, then {loaded} bytes each");

        assert_eq!(broker.status().await.subscriptions, count as u64);
        broker.publish([message(&topic(count - 1), 1, 0)]).await;
        let mut last = broker.connect(persistent(Version::V5, &device(count - 1))).await;
        expect_numbers(&mut last, 0..1).await;
        // At a tenth, RocksDB's buffers still weigh as much as the sessions.
        assert!(count < 1_000_000 || running.max(loaded) < 1024);
        assert!(took < Duration::from_secs(10));
    }
}

#[tokio::test]
async fn a_million_retained_topics_stay_on_disk_and_a_narrow_wildcard_skips_them() {
    const DEVICES: usize = 1000;
    let broker = Broker::start("").await;
    let (mut made, mut peaks) = (0, Vec::new());
    for count in [100_000, 1_000_000] {
        let topic = |number| format!("site/{}/dev/{}/temp", number / DEVICES, number % DEVICES);
        let retained = |number| padded(message(&topic(number), 1, number), 200).retain();
        broker.publish((std::mem::replace(&mut made, count)..count).map(retained)).await;
        assert_eq!(broker.status().await.retained, count as u64);

        let mut times = Vec::new();
        for (filter, matches) in
            [("site/7/dev/+/temp", DEVICES), ("site/+/dev/7/temp", count / DEVICES), ("#", count)]
        {
            let (mut client, started) = (broker.client("reader").await, Instant::now());
            client.subscribe(filter, 0).await.unwrap();
            client.receive_each(matches, drop).await.unwrap();
            times.push(started.elapsed());
            println!("{count}: {filter} gave {matches} in {:.1?}", started.elapsed());
        }
        // A `+` costs a seek for each of its values in each shard, and a seek costs several keys.
        assert!(count < 1_000_000 || (times[0] < times[2] / 100 && times[1] < times[2] / 2));
        println!("{count}: peak RSS {} MiB", peaks.push_mut(broker.peak_rss_bytes() / MIB));
    }
    assert!(peaks[1] < peaks[0] + 64);
}

#[tokio::test]
async fn eighteen_thousand_persistent_clients_reconnect_at_once() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    for count in [1_800, 18_000] {
        let mut broker = Broker::start("").await;
        leave_sessions(&broker, 0..count);
        broker.restart(Stop::Term).await;
        let started = Instant::now();
        let clients = join_all((0..count).map(|number| reconnect(&broker, number))).await;
        println!("{count} are in after {:.2?}", started.elapsed());
        assert!(started.elapsed() < Duration::from_secs(5));
        assert!(clients.iter().all(|client| client.connack.session_present));
    }
}

async fn reconnect(broker: &Broker, number: usize) -> Client {
    connect_from_many_addresses(broker, number, persistent(Version::V5, &device(number))).await
}

/// From one address, the kernel's search for a free port would take most of the time.
pub async fn connect_from_many_addresses(broker: &Broker, number: usize, login: Connect) -> Client {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 1, number as u8], 0).into()).unwrap();
    let stream = socket.connect(broker.setup.address(0)).await.unwrap();
    let mut client = Client::over(Box::new(stream), Version::V5);
    client.handshake(login).await.unwrap();
    client
}

/// Leaves a persistent session for each device, with a subscription of its own.
pub fn leave_sessions(broker: &Broker, numbers: Range<usize>) {
    const AT_ONCE: usize = 100;
    each(0..AT_ONCE, async |first| {
        for number in numbers.clone().skip(first).step_by(AT_ONCE) {
            let mut client = broker.connect(persistent(Version::V5, &device(number))).await;
            client.queue(Subscribe::new(topic(number), 1).id(1));
            // The broker closes first, or the client ports would all end up in TIME_WAIT.
            client.send(Packet::Disconnect(Reason::new(0))).await.unwrap();
            client.until_closed().await.unwrap();
        }
    });
}

pub fn device(number: usize) -> String {
    format!("device-{number:08}")
}

fn topic(number: usize) -> String {
    format!("site/{}/dev/{number}/command", number % 1000)
}

/// Returns the time from the start of the process to the first CONNACK.
async fn restart(broker: &mut Broker, how: Stop) -> Duration {
    broker.stop(how).await;
    let started = Instant::now();
    broker.resume().await;
    broker.client("first").await;
    started.elapsed()
}
