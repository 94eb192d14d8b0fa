//! All four features at once, through a backup, a repair and the loss of nodes.

use std::fs;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Property, Publish, Version};
use serde_json::json;

use crate::dead_letters::{POLICY, refuse};
use crate::harness::{Broker, Setup, Stop, each, expect_numbers, files, message, messages, padded};
use crate::replay::STREAM;
use crate::site::{SIZES, Site};
use crate::{GROUP, hold, numbers, worker};

const REPLAY: &str = "$replay/earliest/sensors/#";

fn config() -> String {
    format!("{POLICY}dispatch = 'single'\n{STREAM}")
}

/// Leaves job 0 as a dead letter, jobs 1 to 5 with the member that it returns, and more behind
/// them. A reader is halfway through the stream, and three delayed messages wait.
async fn fill(broker: &Broker) -> Client {
    let mut reader = broker.subscriber(worker("reader", 10), REPLAY, 1).await;
    broker.publish(messages("sensors/a", 1, 0..50)).await;
    expect_numbers(&mut reader, 0..50).await;
    reader.disconnect().await.unwrap();
    broker.session_where("reader", |it| !it.connected && it.queued == 0).await;
    broker.publish(messages("sensors/a", 1, 50..100)).await;

    let mut member = broker.subscriber(worker("a", 5), GROUP, 1).await;
    broker.subscribe_and_leave(worker("b", 5), GROUP, 1).await;
    broker.publish(messages("jobs/a", 1, 0..40)).await;
    let held = hold(&mut member, 5).await;
    refuse(&mut member, &held[0]).await;
    assert_eq!(numbers(&hold(&mut member, 1).await), [5]);

    broker.subscribe_and_leave(worker("patient", 5), "later", 1).await;
    broker.publish(messages("$delayed/3600/later", 1, 1..3)).await;
    broker.publish([message("$delayed/3/later", 1, 0)]).await;
    member
}

async fn expect_all(broker: &Broker) {
    let mut member = broker.connect(worker("b", 5)).await;
    expect_numbers(&mut member, 1..40).await;
    let retried = broker.call("POST", "queues/workers/dead-letters/retry").await;
    assert_eq!(retried, json!({"retried": 1, "left": 0}));
    expect_numbers(&mut member, 0..1).await;
    broker.expect_no_more(&mut member, "jobs/a", 1).await;

    let mut reader = broker.connect(worker("reader", 10)).await;
    expect_numbers(&mut reader, 50..100).await;
    let mut newcomer = broker.subscriber(Connect::new(Version::V5, "new"), REPLAY, 1).await;
    expect_numbers(&mut newcomer, 0..100).await;
    broker.expect_no_more(&mut reader, "sensors/a", 1).await;

    let mut patient = broker.connect(worker("patient", 5)).await;
    expect_numbers(&mut patient, 0..1).await;
    broker.expect_no_more(&mut patient, "later", 1).await;
    let delayed = broker.call("GET", "delayed").await;
    assert_eq!(
        (&delayed["pending"], &delayed["messages"][1]["payload"]),
        (&json!(2), &json!("000002"))
    );
}

async fn run(setup: &Setup, args: &[&str]) -> String {
    let output = setup.keelmq(args).await;
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn all_outlives_the_death_of_each_node() {
    each(SIZES, async |size| {
        let mut site = Site::start(size, &config()).await;
        let _member = fill(site.node(0)).await;
        for _ in 0..3 {
            site.crash().await;
        }
        expect_all(site.node(0)).await;
    });
}

#[tokio::test]
async fn clean_members_and_readers_go_on_without_gap_or_repeat_when_another_node_dies() {
    let mut site = Site::start(3, &config()).await;
    let clean = |id| Connect::new(Version::V5, id).with(Property::ReceiveMaximum(5)).keep_alive(0);
    site.node(0).publish(messages("sensors/a", 1, 0..100)).await;
    for round in 0..3 {
        // This one is not the next to die.
        let node = site.node(2 - round);
        let mut member = node.subscriber(clean("member"), GROUP, 1).await;
        let mut reader = node.subscriber(clean("reader"), REPLAY, 1).await;
        node.publish(messages("jobs/a", 1, 0..100)).await;
        tokio::join!(expect_numbers(&mut member, 0..30), expect_numbers(&mut reader, 0..30));
        tokio::join!(
            site.crash(),
            expect_numbers(&mut member, 30..100),
            expect_numbers(&mut reader, 30..100),
        );
        site.node(0).expect_no_more(&mut member, "jobs/a", 1).await;
        member.disconnect().await.unwrap();
    }
}

#[test]
fn all_comes_back_from_a_backup() {
    each(SIZES, async |size| {
        let site = Site::start(size, &config()).await;
        let _member = fill(site.node(0)).await;
        let setup = Setup::new(&config());
        let folder = setup.path("backup");
        run(&site.node(1).setup, &["backup", folder.to_str().unwrap()]).await;
        run(&setup, &["restore", folder.to_str().unwrap()]).await;
        expect_all(&setup.start().await).await;
    });
}

/// The damage is to retained messages, but makes every backlog start over with its members.
#[tokio::test]
async fn a_repair_keeps_all_that_is_readable() {
    let mut broker = Broker::start(&config()).await;
    let bulk = |n| padded(message(&format!("bulk/{n}"), 1, n), 2000).retain();
    broker.publish((0..500).map(bulk)).await;
    let _member = fill(&broker).await;
    // The stop makes a checkpoint, and the start moves it to tables.
    broker.restart(Stop::Term).await;
    broker.stop(Stop::Term).await;
    assert!(!run(&broker.setup, &["repair"]).await.contains("damaged-1"));

    let mut tables = files(&broker.setup.data_dir().join("db"));
    tables.retain(|path, _| path.extension().is_some_and(|it| it == "sst"));
    for (table, _) in tables.into_iter().filter(|(_, (bytes, _))| *bytes > 500_000) {
        let mut bytes = fs::read(&table).unwrap();
        bytes[100_000] ^= 0xFF;
        fs::write(table, bytes).unwrap();
    }
    let told = run(&broker.setup, &["repair"]).await;
    assert!(told.contains("damaged-1"), "{told}");
    broker.resume().await;
    assert!(broker.status().await.retained < 500);
    expect_all(&broker).await;
}

#[test]
fn a_stream_misses_nothing_that_follows_the_reload_which_adds_it() {
    each(SIZES, async |size| {
        let mut site = Site::start(size, "").await;
        let mut publisher = site.node(1).client("p").await;
        site.configure(STREAM);
        site.node(0).call("POST", "reload").await;
        assert_eq!(publisher.try_publish(Publish::new("sensors/a", "0").qos(1)).await.unwrap(), 0);
        expect_numbers(&mut site.node(2).subscriber(worker("r", 1), REPLAY, 1).await, 0..1).await;
    });
}
