//! One client cannot send what another's library hangs up on.

use keelmq_conformance::wire::{
    Connack, Connect, Packet, Properties, Property, Publish, Version, Will,
};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use crate::harness::{Broker, PATIENCE, VERSIONS, command, each, pairs, persistent};
use crate::site::*;

const BAD_PROPERTY: u8 = 0x83;
const BAD_FILTER: u8 = 0x8F;
const BAD_TOPIC: u8 = 0x90;

const DISALLOWED: [char; 7] = ['\t', '\n', '\x7f', '\u{85}', '\u{fdd0}', '\u{ffff}', '\u{1fffe}'];

const PAHO: &str = r#"
import sys, paho.mqtt.client as mqtt
version = {"callback_api_version": mqtt.CallbackAPIVersion.VERSION2} if hasattr(mqtt, "CallbackAPIVersion") else {}
client = mqtt.Client(client_id="away", protocol=5, **version)
def on_message(client, _, message):
    print(message.payload.decode())
    if message.topic == "end":
        client.disconnect()
client.on_message = on_message
client.connect("127.0.0.1", int(sys.argv[1]), clean_start=False)
client.loop_forever()
"#;

const MQTT_JS: &str = r#"
const options = { protocolVersion: 5, clientId: 'away', clean: false, reconnectPeriod: 0 }
const client = require('mqtt').connect('mqtt://127.0.0.1:' + process.argv[1], options)
client.on('message', (topic, payload) => { console.log(String(payload)); if (topic === 'end') client.end() })
"#;

fn properties_with(character: char) -> [Property; 4] {
    let text = format!("some{character}text");
    [
        Property::ContentType(text.clone()),
        Property::ResponseTopic(text.clone()),
        Property::user(&text, "value"),
        Property::user("name", &text),
    ]
}

/// Each with the code that refuses it.
fn poisoned_messages() -> Vec<(Publish, u8)> {
    let message = |topic: &str| Publish::new(topic, "poison").qos(1);
    let mut all = Vec::new();
    for (prefix, character) in pairs(["", "$delayed/0/"], DISALLOWED) {
        all.push((message(&format!("{prefix}a/lamp{character}1")).retain(), BAD_TOPIC));
    }
    for property in DISALLOWED.into_iter().chain(['\u{feff}']).flat_map(properties_with) {
        all.push((message("a").with(property), BAD_PROPERTY));
    }
    let not_text = Publish::new("a", [0xff]).qos(1).with(Property::PayloadFormat(1));
    all.push((not_text, 0x99));
    all
}

#[test]
fn other_peoples_clients_get_what_was_published_after_the_poison() {
    each(["mosquitto_sub", "/usr/bin/python3", "node"], async |program| {
        let broker = Broker::start("").await;
        broker.subscribe_and_leave(persistent(Version::V5, "away"), "#", 1).await;
        let mut publisher = broker.client("publisher").await;
        for (message, expected) in poisoned_messages() {
            let code = publisher.try_publish(message.clone()).await.unwrap();
            assert_eq!(code, expected, "{message:?}");
        }
        let odd = Publish::new("\u{feff}\u{a0}\u{2028}\u{fffd}", "odd")
            .with(Property::ContentType(String::new()))
            .with(Property::CorrelationData(b"\0\t\xff".into()))
            .with(Property::user("", ""))
            .with(Property::user("__proto__", "温度"));
        broker.publish([odd.qos(1), Publish::new("end", "end").qos(1)]).await;

        let mut client = tokio::process::Command::from(command(program));
        match program {
            "mosquitto_sub" => {
                client.args("-h 127.0.0.1 -V 5 -i away -c -q 1 -t # -C 2 -p".split(' '))
            }
            "node" => client.args(["-e", MQTT_JS]).env("NODE_PATH", "/usr/share/nodejs"),
            _ => client.args(["-c", PAHO]),
        };
        let output =
            client.arg(broker.setup.address(0).port().to_string()).kill_on_drop(true).output();
        let output = tokio::time::timeout(PATIENCE, output).await.unwrap().unwrap();
        assert_eq!(output.stdout, b"odd\nend\n", "{output:?}");
        let warnings = broker.lines_with(&["WARN", "refused a publish"]);
        assert!(matches!(&warnings[..], [it] if it.has_all(&["publisher", "lamp", "control"])));
    });
}

#[tokio::test]
async fn a_publisher_that_cannot_be_told_no_is_disconnected() {
    let broker = Broker::start("").await;
    let mut watcher = broker.subscriber(anonymous("watcher"), "#", 1).await;
    for (version, qos) in
        pairs(VERSIONS, 0..=2).into_iter().filter(|it| it.0 != Version::V5 || it.1 == 0)
    {
        let id = format!("{version:?}at{qos}");
        let mut publisher = broker.connect(Connect::new(version, &id)).await;
        publisher.send(Publish::new("a/lamp\t1", "").qos(qos).id(qos.into())).await.unwrap();
        let farewell = publisher.expect_closed().await.unwrap();
        assert_eq!(farewell.map(|it| it.code), (version == Version::V5).then_some(BAD_TOPIC));
        broker.logged(&["closed", &id, "contains a control character"]).await;
    }
    broker.expect_no_more(&mut watcher, "a", 1).await;
}

#[tokio::test]
async fn an_alias_does_not_smuggle_a_refused_topic_in() {
    let broker = Broker::start("").await;
    let mut publisher = broker.client("").await;
    for topic in ["a\tb", ""] {
        let message = Publish::new(topic, "").qos(2).with(Property::TopicAlias(1));
        assert_eq!(publisher.try_publish(message).await.unwrap(), BAD_TOPIC);
    }
}

#[tokio::test]
async fn a_poisoned_will_keeps_its_client_out() {
    let broker = Broker::start("").await;
    assert_eq!(code(&broker, anonymous("").will(Will::new("a\tb", ""))).await, BAD_TOPIC);
    for property in properties_with('\u{ffff}') {
        let will = Will { properties: Properties(vec![property]), ..Will::new("a", "") };
        assert_eq!(code(&broker, anonymous("").will(will)).await, BAD_PROPERTY);
    }
}

#[tokio::test]
async fn the_admin_api_refuses_poison_too() {
    let broker = Broker::start("").await;
    for (body, field) in [
        (json!({ "topic": "a\tb" }), "the topic"),
        (json!({ "topic": "a", "properties": { "content_type": "a\nb" } }), "the content type"),
        (json!({ "topic": "a", "properties": { "response_topic": "\u{85}" } }), "response topic"),
        (json!({ "topic": "a", "properties": { "user": [["a", "\u{feff}"]] } }), "a user property"),
    ] {
        let (status, answer) = broker.request("POST", "publish", Some(&body)).await;
        assert!(status == 400 && answer.to_string().contains(field), "{body}: {answer}");
    }
}

/// Dead letters carry the name of their group in a property.
#[tokio::test]
async fn a_filter_may_hold_any_character_but_the_name_of_a_group_may_not() {
    let broker = Broker::start("").await;
    let mut client = broker.client("").await;
    for (filter, expected) in [("a\tb/#", 1), ("$share/g/a\tb", 1), ("$share/g\th/a", BAD_FILTER)] {
        let subscribe = keelmq_conformance::wire::Subscribe::new(filter, 1);
        assert_eq!(client.subscribe_with(subscribe).await.unwrap().reasons, [expected]);
    }
}

#[tokio::test]
async fn an_odd_client_id_reaches_others_only_in_a_payload() {
    let broker = Broker::start("").await;
    let mut watcher = broker.subscriber(anonymous("watcher"), "$SYS/events/#", 0).await;
    let _odd = broker.client("a\t\u{ffff}").await;
    let event = watcher.receive().await.unwrap();
    assert_eq!(
        (&*event.topic, &event.properties),
        ("$SYS/events/connected", &Properties::default())
    );
    let event: serde_json::Value = serde_json::from_slice(&event.payload).unwrap();
    assert_eq!(event["client_id"], "a\t\u{ffff}");
}

#[tokio::test]
async fn a_bridge_takes_no_poison_in_and_keeps_its_link() {
    let upstream = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, topics) =
        (upstream.local_addr().unwrap(), "[{ filter = '#', direction = 'in' }]");
    let bridge = format!("[[bridges]]\nname = 'up'\nurl = 'mqtt://{address}'\ntopics = {topics}");
    let broker = Broker::start(&bridge).await;
    let mut watcher = broker.subscriber(anonymous("watcher"), "#", 1).await;

    let (mut link, _) = upstream.accept().await.unwrap();
    link.readable().await.unwrap();
    let poisoned =
        [Publish::new("a\tb", ""), Publish::new("a", "").with(Property::user("k", "\n"))];
    let mut packets = vec![Packet::Connack(Connack::default())];
    for (id, (qos, message)) in (1..).zip(pairs([0, 1], poisoned)) {
        packets.push(message.qos(qos).id(id * u16::from(qos)).into());
    }
    packets.push(Publish::new("end", "").into());
    for packet in packets {
        link.write_all(&packet.encode(Version::V5)).await.unwrap();
    }
    assert!(topics_before(&mut watcher, "end").await.is_empty());
    for fate in ["dropped a message", "kept a message as a dead letter"] {
        broker.logged(&["WARN", fate, "the topic contains a control"]).await;
    }
    let letters = broker.call("GET", "bridges/up/dead-letters").await["messages"].take();
    let details =
        Vec::from_iter(letters.as_array().unwrap().iter().map(|it| it["detail"].to_string()));
    let [topic, property] = &details[..] else { panic!("{letters}") };
    assert!(topic.contains("the topic contains") && property.contains("a user property contains"));
}
