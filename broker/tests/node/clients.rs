//! Clients that people use: Mosquitto's, rumqttc, and `keelmq pub` and `sub`.

use std::process::Command;

use keelmq_conformance::wire::Publish;
use tokio::time::timeout;

use crate::harness::{Broker, PATIENCE, Stop, command, each, pairs};

#[derive(Clone, Copy, Debug)]
enum Tools {
    Mosquitto,
    Keelmq,
}

impl Tools {
    /// Runs `pub` or `sub` with arguments that are split at spaces, and returns what it printed.
    async fn run(self, broker: &Broker, verb: &str, arguments: &str) -> String {
        let mut tool: Command = match self {
            Self::Keelmq => broker.setup.command(&[verb]),
            Self::Mosquitto => command(format!("mosquitto_{verb}")),
        };
        let port = broker.setup.address(0).port().to_string();
        tool.args(["-h", "127.0.0.1", "-p", &port]).args(arguments.split(' '));
        let output = tokio::process::Command::from(tool).kill_on_drop(true).output();
        let output = timeout(PATIENCE, output).await.expect(arguments).unwrap();
        assert!(output.status.success(), "{self:?} {verb} {arguments}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

const TOOLS: [Tools; 2] = [Tools::Mosquitto, Tools::Keelmq];

#[test]
fn command_line_clients_of_every_version_talk_to_each_other() {
    each(pairs(TOOLS, TOOLS), async |(publisher, subscriber)| {
        let broker = Broker::start("").await;
        for ((from, to), qos) in pairs([("31", "5"), ("311", "31"), ("5", "311")], 0..=2) {
            let listen = format!("-V {to} -q {qos} -t greet/+ -v -C 1");
            let speak = async {
                broker.status_where(|status| status.subscriptions == 1).await;
                publisher
                    .run(&broker, "pub", &format!("-V {from} -q {qos} -t greet/de -m grüß"))
                    .await
            };
            let (heard, _) = tokio::join!(subscriber.run(&broker, "sub", &listen), speak);
            assert_eq!(heard, "greet/de grüß\n");
            broker.status_where(|status| status.subscriptions == 0).await;
        }
    });
}

#[test]
fn command_line_clients_find_their_queue_and_retained_message_after_kill_9() {
    each(pairs(TOOLS, ["311", "5"]), async |(tools, version)| {
        let mut broker = Broker::start("").await;
        let session = format!("-V {version} -q 1 -i reader --disable-clean-session -t jobs");
        tools.run(&broker, "pub", "-q 1 -r -t jobs -m first").await;
        assert_eq!(tools.run(&broker, "sub", &format!("{session} -C 1")).await, "first\n");
        tools.run(&broker, "pub", "-q 2 -r -t jobs -m second").await;
        broker.restart(Stop::Kill).await;
        assert_eq!(tools.run(&broker, "sub", "-t jobs -C 1").await, "second\n");
        let queued = broker.session("reader").await.unwrap().queued;
        // A tool may exit before it has acknowledged its last message.
        let heard = tools.run(&broker, "sub", &format!("{session} -C {queued}")).await;
        assert_eq!(heard.trim_start_matches("first\n"), "second\n");
    });
}

#[tokio::test]
async fn keelmq_pub_finds_the_port_in_the_config_and_reports_a_refusal() {
    let broker = Broker::start("[limits]\nqueue_overflow = 'reject'\nmax_queue_messages = 1").await;
    let away = crate::harness::persistent(keelmq_conformance::wire::Version::V5, "away");
    broker.subscribe_and_leave(away, "jobs", 1).await;
    let publish = async || broker.setup.keelmq(&["pub", "-q", "1", "-t", "jobs", "-m", "x"]).await;
    assert!(publish().await.status.success());
    let refused = publish().await;
    let error = String::from_utf8_lossy(&refused.stderr).to_lowercase();
    assert!(!refused.status.success() && error.contains("quota"), "{refused:?}");
}

/// The two halves of rumqttc have the same shape, and no trait in common.
macro_rules! rumqttc_test {
    ($name:ident, $($api:ident)::+, $($qos:ident)::+) => {
        #[tokio::test]
        async fn $name() {
            use $($api)::+::{AsyncClient, Event, Incoming, MqttOptions};
            use $($qos)::+::{AtLeastOnce, AtMostOnce, ExactlyOnce};
            let broker = Broker::start("").await;
            broker.publish([Publish::new("echo/kept", "kept").qos(1).retain()]).await;
            let options = MqttOptions::new("rumqttc", "127.0.0.1", broker.setup.address(0).port());
            let (client, mut events) = AsyncClient::new(options, 100);
            let mut next = async || loop {
                let event = timeout(PATIENCE, events.poll()).await.unwrap().unwrap();
                if let Event::Incoming(Incoming::Publish(message)) = event {
                    break (message.qos, String::from_utf8(message.payload.to_vec()).unwrap());
                }
            };
            client.subscribe("echo/+", ExactlyOnce).await.unwrap();
            assert_eq!(next().await, (AtLeastOnce, "kept".into()));
            for qos in [AtMostOnce, AtLeastOnce, ExactlyOnce] {
                for number in 0..50 {
                    client.publish("echo/live", qos, false, number.to_string()).await.unwrap();
                }
                for number in 0..50 {
                    assert_eq!(next().await, (qos, number.to_string()));
                }
            }
        }
    };
}

rumqttc_test!(rumqttc_exchanges_messages_in_mqtt_3, rumqttc, rumqttc::QoS);
rumqttc_test!(rumqttc_exchanges_messages_in_mqtt_5, rumqttc::v5, rumqttc::v5::mqttbytes::QoS);
