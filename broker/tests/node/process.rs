//! Starting and stopping.

use std::fs;
use std::net::{SocketAddr, TcpListener};

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Version};
use rustix::process::Signal;

use crate::harness::{Broker, Setup, Stop, each, expect_numbers, files, messages, persistent};

#[tokio::test]
async fn start_up_says_what_listens_and_where_the_data_is() {
    let broker = Broker::start("log.format = 'text'\n[[listeners]]\n[[listeners]]").await;
    let setup = &broker.setup;
    let addresses =
        [("mqtt", setup.address(0)), ("mqtt", setup.address(1)), ("admin", setup.admin_address())];
    for (protocol, address) in addresses {
        assert_eq!(broker.lines_with(&["listening", protocol, &address.to_string()]).len(), 1);
    }
    assert!(!broker.lines_with(&[setup.data_dir().to_str().unwrap()]).is_empty());
    assert!(broker.lines_with(&[&broker.token()]).is_empty());
    assert!(broker.log().iter().all(|line| line.has_all(&[" INFO "])), "{:?}", broker.log());
}

#[tokio::test]
async fn port_0_is_logged_as_the_port_it_became() {
    let broker = Broker::start("[[listeners]]\nbind = '127.0.0.1:0'").await;
    let line = broker.logged(&["listening", "\"mqtt\""]).await;
    let address: SocketAddr = line.fields["address"].as_str().unwrap().parse().unwrap();
    let target = format!("mqtt://{address}").parse().unwrap();
    Client::connect(&target, Connect::new(Version::V5, "c")).await.unwrap();
    assert!(broker.log().iter().all(|line| line.fields.is_object()), "{:?}", broker.log());
}

#[tokio::test]
async fn a_port_that_is_taken_stops_the_start_and_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    for section in ["[[listeners]]", "[admin]"] {
        let error = Setup::new(&format!("{section}\nbind = '{address}'")).refusal().await;
        assert!(error.contains(&address.to_string()) && error.contains("in use"), "{error}");
    }
}

#[tokio::test]
async fn a_second_process_is_kept_out_of_the_data_folder() {
    let mut broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "a", 1).await;
    let second = Setup::new(&format!("node.data_dir = {:?}", broker.setup.data_dir()));
    let error = second.refusal().await;
    assert!(error.contains("in use") && error.contains(&broker.pid().to_string()), "{error}");
    broker.publish(messages("a", 1, 0..3)).await;

    broker.stop(Stop::Kill).await;
    let second = second.start().await;
    expect_numbers(&mut second.connect(persistent(Version::V5, "away")).await, 0..3).await;
}

#[tokio::test]
async fn data_of_a_newer_format_is_refused_and_left_untouched() {
    let mut broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "a", 1).await;
    broker.stop(Stop::Kill).await;
    let path = broker.setup.data_dir().join("manifest.toml");
    let mut manifest: toml::Table = fs::read_to_string(&path).unwrap().parse().unwrap();
    manifest["format"] = 999.into();
    fs::write(&path, manifest.to_string()).unwrap();
    let before = files(&broker.setup.data_dir());
    let error = broker.setup.refusal().await;
    assert!(error.contains("format 999") && error.contains("newer"), "{error}");
    assert_eq!(files(&broker.setup.data_dir()), before);
}

#[tokio::test]
async fn the_number_of_shards_cannot_change() {
    let mut broker = Broker::start("storage.shards = 64").await;
    broker.stop(Stop::Term).await;
    broker.setup.configure("storage.shards = 1");
    let error = broker.setup.refusal().await;
    assert!(error.contains("64 shards"), "{error}");
}

#[test]
fn a_signal_to_stop_tells_mqtt_5_clients_why_and_waits_for_nobody() {
    each([Signal::TERM, Signal::INT], async |signal| {
        let mut broker = Broker::start("limits.connect_timeout = '1h'").await;
        let _silent = Client::open(&broker.target(), Version::V5).await.unwrap();
        let _unread = broker.subscriber(Connect::new(Version::V5, "unread"), "flood", 0).await;
        let flood = messages("flood", 0, 0..150).map(|it| crate::harness::padded(it, 100_000));
        broker.publish(flood).await;
        let clients = [
            broker.client("clean").await,
            broker.connect(persistent(Version::V5, "stored")).await,
            broker.connect(Connect::new(Version::V311, "old")).await,
        ];
        broker.signal(signal);
        for mut client in clients {
            let told = client.expect_closed().await.unwrap().map(|reason| reason.code);
            assert_eq!(told, (client.version() == Version::V5).then_some(0x8B));
        }
        assert!(broker.wait().await.success());
    });
}

#[tokio::test]
async fn sigterm_keeps_the_acks_that_it_has_read() {
    let mut broker = Broker::start("").await;
    let mut reader = broker.subscriber(persistent(Version::V5, "reader"), "a", 1).await;
    broker.publish(messages("a", 1, 0..50)).await;
    expect_numbers(&mut reader, 0..50).await;
    reader.ping().await.unwrap();
    broker.restart(Stop::Term).await;
    assert_eq!(broker.session("reader").await.unwrap().queued, 0);
}

#[tokio::test]
async fn the_debug_log_is_not_buried_under_the_options_of_rocksdb() {
    let broker = Broker::start("log.level = 'debug'").await;
    assert!(broker.log().len() < 50, "{:#?}", broker.log());
}
