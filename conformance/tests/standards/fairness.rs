//! The suite keeps to a broker's limits, and leaves nothing behind.

use std::time::Duration;

use keelmq_conformance::client::Client;
use keelmq_conformance::report::{Outcome, Report};
use keelmq_conformance::suite::Suite;
use keelmq_conformance::wire::{Connect, Packet, Property, Publish, Version};

use crate::mosquitto::Mosquitto;
use crate::proxy::{self, Fault};

async fn run(url: &str, names: &[&str]) -> Report {
    let mut suite = Suite::new(vec![url.parse().unwrap()]);
    suite.selection.names = names.iter().map(ToString::to_string).collect();
    suite.timeout = Duration::from_secs(30);
    suite.run().await.unwrap()
}

#[tokio::test]
async fn what_a_broker_rules_out_in_connack_is_skipped() {
    let broker = Mosquitto::start("max_qos 1\nretain_available false\nmax_topic_alias 0");
    let names = ["qos 2 gets pubrec", "gets the retained message", "highest alias"];
    let report = run(&broker.url(), &names).await;
    assert_eq!((report.summary.skipped, report.cases.len()), (5, 5), "{report}");
    for reason in ["Maximum QoS is 1", "no retained messages", "too few topic aliases"] {
        assert!(report.to_string().contains(reason), "{report}");
    }
}

#[tokio::test]
async fn a_broker_is_held_to_the_limits_that_it_announces() {
    let broker = Mosquitto::start("");
    let names = ["refuses a will above the maximum qos"];
    assert_eq!(run(&broker.url(), &names).await.cases[0].outcome, Outcome::Skipped);

    let announce = Fault::ToClient(|packet| {
        if let Packet::Connack(connack) = packet {
            connack.properties.0.push(Property::MaximumQos(1));
        }
    });
    let url = proxy::start(broker.address, announce, true).await;
    assert_eq!(run(&url, &names).await.cases[0].outcome, Outcome::Failed);
}

#[tokio::test]
async fn no_session_or_retained_message_is_left() {
    let broker = Mosquitto::start("");
    let names = ["a will can be retained", "a wildcard gets each", "messages wait for an absent"];
    let report = run(&broker.url(), &names).await;
    assert_eq!(report.summary.passed, 6, "{report}");

    let clients = broker.persistent_clients();
    assert_eq!(clients.len(), 2);
    for client_id in clients {
        assert!(!broker.has_session(&client_id).await, "{client_id}");
    }
    let target = broker.url().parse().unwrap();
    let mut client = Client::connect(&target, Connect::new(Version::V5, "last")).await.unwrap();
    client.subscribe("#", 1).await.unwrap();
    client.publish(Publish::new("end", "").qos(1)).await.unwrap();
    assert_eq!(client.receive().await.unwrap().topic, "end");
}
