//! Cases can fail: each of these passes through an honest proxy, and fails once it breaks a rule.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use keelmq_conformance::report::{Outcome, Report};
use keelmq_conformance::statement::{Statement, statements};
use keelmq_conformance::suite::Suite;
use keelmq_conformance::wire::Packet::{self, *};
use keelmq_conformance::wire::{Property, Version};

use crate::mosquitto::Mosquitto;
use crate::proxy::{self, Fault, Fault::*};

/// Edits the packets that match a pattern, or with `=> drop` loses them.
macro_rules! on {
    ($pattern:pat $(if $guard:expr)? => drop) => {
        |packet| if matches!(&*packet, $pattern $(if $guard)?) { *packet = Raw(Vec::new()) }
    };
    ($pattern:pat => $edit:expr) => {
        |packet| if let $pattern = packet { $edit; }
    };
}

/// The name of a case, and a fault that it must find.
#[rustfmt::skip]
const SAMPLES: &[(&str, Fault)] = &[
    ("a byte order mark is kept", ToClient(on!(Publish(p) => p.topic = p.topic.replace('\u{FEFF}', "")))),
    ("rejects a surrogate in a topic name", ToBroker(on!(Raw(_) => drop))),
    ("rejects SUBSCRIBE with flags 0000", ToBroker(on!(Raw(bytes) => bytes[0] = 0x82))),
    ("refuses CONNECT with flags in its fixed header", ToBroker(on!(Raw(bytes) => bytes[0] = 0x10))),
    ("rejects AUTH with flags 0001", ToBroker(on!(Raw(_) => drop))),
    ("rejects PUBLISH with QoS 3", ToBroker(on!(Publish(p) => p.qos = p.qos.min(2)))),
    ("rejects packet type 0", ToBroker(on!(Raw(_) => drop))),
    ("connect gets one connack", ToClient(|packet| if let Connack(_) = packet { twice(packet) })),
    ("session present tells whether one was found", ToClient(on!(Connack(p) => p.session_present = false))),
    ("an unknown authentication method is refused", ToBroker(on!(Connect(p) => p.properties.0.clear()))),
    ("silence ends a connection and sends its will", ToBroker(cut_short)),
    ("a clean start discards the session", ToBroker(on!(Connect(p) => p.clean_start = false))),
    ("a clean session lasts as long as its connection", ToClient(on!(Publish(p) if p.payload == b"late" => drop))),
    ("messages wait for an absent client", ToClient(on!(Publish(p) if p.qos == 1 => drop))),
    ("disconnect discards the will", ToBroker(on!(Disconnect(_) => drop))),
    ("a will waits for its delay", ToBroker(on!(Connect(p) => p.will.iter_mut().for_each(|will| will.properties.0.clear())))),
    ("pingreq gets pingresp", ToClient(on!(Pingresp => drop))),
    ("qos 1 gets puback", ToClient(on!(Puback(p) => p.id ^= 1))),
    ("qos 2 gets pubrec and pubcomp", ToClient(on!(Pubcomp(_) => drop))),
    ("pubrec gets pubrel", ToClient(on!(Pubrel(p) => p.id += 1))),
    ("rejects PUBREL with flags 0000", ToBroker(on!(Raw(bytes) => bytes[0] = 0x62))),
    ("qos 1 is sent again until puback", ToClient(on!(Publish(p) if p.dup => drop))),
    ("what is sent again has dup set", ToClient(on!(Publish(p) => p.dup = false))),
    ("pubrel is sent again until pubcomp", ToBroker(on!(Pubcomp(_) => drop))),
    ("queued messages arrive in order", ToClient(on!(Publish(p) => p.payload.reverse()))),
    ("queued messages expire", ToBroker(on!(Publish(p) => p.properties.0.clear()))),
    ("a forwarded message loses retain", ToClient(on!(Publish(p) => p.retain = true))),
    ("a live message keeps user properties", ToClient(on!(Publish(p) => p.properties.0.reverse()))),
    ("the broker uses no alias unless allowed", ToClient(on!(Publish(p) => p.properties.0.push(Property::TopicAlias(1))))),
    ("no more than the receive maximum is in flight", ToBroker(on!(Connect(p) => p.properties.0.retain(|property| property.id() != 0x21)))),
    ("suback and unsuback fit a small client", ToClient(on!(Unsuback(p) => p.properties.0.push(Property::ReasonString("long ".repeat(20)))))),
    ("several filters get one suback in order", ToClient(on!(Suback(p) => p.reasons.reverse()))),
    ("unsubscribe stops messages", ToBroker(on!(Unsubscribe(p) => p.filters[0].push('x')))),
    ("unsuback has a code for each filter in order", ToClient(on!(Unsuback(p) => p.reasons.reverse()))),
    ("the filter a/+ matches what it should", ToBroker(on!(Subscribe(p) => p.filters[0].0 = p.filters[0].0.replace('+', "#")))),
    ("the filter # passes over", ToBroker(on!(Subscribe(p) => p.filters[0].0 = p.filters[0].0.replace('#', "$SYS/#")))),
    ("each message goes to one member of a group", ToBroker(on!(Subscribe(p) => unshare(&mut p.filters[0].0)))),
    ("payloads arrive intact at each width of length", ToClient(on!(Publish(p) => p.payload.truncate(65_535)))),
    ("a text frame ends the connection", TakesText),
];

/// Mosquitto gives every CONNACK of MQTT 5 some properties, which tells the versions apart.
fn twice(packet: &mut Packet) {
    let is_v5 = packet.properties().is_some_and(|properties| !properties.0.is_empty());
    *packet = Raw(packet.encode(if is_v5 { Version::V5 } else { Version::V311 }).repeat(2));
}

/// A second CONNECT ends the connection at once. Mosquitto checks keepalives only every six seconds.
fn cut_short(packet: &mut Packet) {
    if let Connect(connect) = &*packet
        && connect.will.is_some()
    {
        *packet = Raw(packet.encode(connect.version).repeat(2));
    }
}

fn unshare(filter: &mut String) {
    if let Some((_, rest)) = filter.strip_prefix("$share/").and_then(|rest| rest.split_once('/')) {
        *filter = rest.to_owned();
    }
}

async fn run(broker: &Mosquitto, case: &str, fault: Fault, is_active: bool) -> Report {
    let url = proxy::start(broker.address, fault, is_active).await;
    let mut suite = Suite::new(vec![url.parse().unwrap()]);
    suite.selection.names = vec![case.to_owned()];
    suite.strict = true;
    suite.timeout = Duration::from_secs(if is_active { 10 } else { 30 });
    suite.run().await.unwrap()
}

/// Such as 3.1 for 3.1.2-4.
fn section(statement: &Statement) -> (Version, String) {
    (statement.version, statement.id.split(['.', '-']).take(2).collect::<Vec<_>>().join("."))
}

#[tokio::test]
async fn a_sample_from_every_section_finds_its_broken_rule() {
    let broker = &Mosquitto::start("");
    let runs = SAMPLES.iter().map(async |&(case, fault)| {
        tokio::join!(run(broker, case, fault, false), run(broker, case, fault, true))
    });
    let tested = statements().iter().filter(|statement| statement.untested.is_none());
    let mut unsampled: BTreeSet<_> = tested.map(section).collect();
    let mut surprises = String::new();
    for (honest, broken) in join_all(runs).await {
        for (report, expected) in [(&honest, Outcome::Passed), (&broken, Outcome::Failed)] {
            let others = report.cases.iter().filter(|case| case.outcome != expected);
            surprises.extend(others.map(ToString::to_string));
        }
        for statement in broken.cases.iter().flat_map(|case| &case.statements) {
            unsampled.remove(&section(statement));
        }
    }
    assert!(surprises.is_empty(), "{surprises}");
    assert!(unsampled.is_empty(), "no sample for {unsampled:?}");
}
