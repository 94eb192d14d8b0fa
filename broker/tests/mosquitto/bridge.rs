//! A real Mosquitto, which bridges into KeelMQ with its stock settings.

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Publish, Version};

use crate::harness::{Broker, Mosquitto, each};

const STATE: &str = "$SYS/broker/connection/edge/state";

/// Returns it with a client of its own.
async fn start_mosquitto(hub: &Broker, version: &str) -> (Mosquitto, Client) {
    let conf = format!(
        "connection hub\naddress {}\nremote_clientid edge\nbridge_protocol_version {version}\n\
         topic t/# both 1",
        hub.setup.address(0)
    );
    let mosquitto = Mosquitto::start(&conf).await;
    let client = mosquitto.connect(Connect::new(Version::V5, "local")).await;
    (mosquitto, client)
}

async fn texts(client: &mut Client, count: usize) -> Vec<String> {
    let messages = client.receive_many(count).await.unwrap();
    messages.iter().map(|message| message.text().into_owned()).collect()
}

#[test]
fn messages_cross_both_ways_once_and_the_state_is_kept() {
    each(["mqttv31", "mqttv311", "mqttv50"], async |version| {
        let hub = Broker::start("").await;
        let mut monitor = hub.connect(Connect::new(Version::V5, "monitor")).await;
        monitor.subscribe(STATE, 1).await.unwrap();
        let (mut mosquitto, mut local) = start_mosquitto(&hub, version).await;
        assert_eq!(texts(&mut monitor, 1).await, ["1"]);
        hub.session_where("edge", |session| session.subscriptions == 1).await;

        let mut central = hub.connect(Connect::new(Version::V5, "central")).await;
        central.subscribe("t/#", 1).await.unwrap();
        local.subscribe("t/#", 1).await.unwrap();
        // An echo would arrive before the message of the next round.
        for round in ["up 1", "down 1", "up 2", "down 2", "up 3"] {
            let sender = if round.starts_with("up") { &mut local } else { &mut central };
            sender
                .publish(Publish::new(format!("t/{round}"), round).qos(1).retain())
                .await
                .unwrap();
            assert_eq!(texts(&mut central, 1).await, [round]);
            assert_eq!(texts(&mut local, 1).await, [round]);
        }
        // Each side has kept the other's message as retained.
        for (client, round) in [(&mut local, "down 1"), (&mut central, "up 1")] {
            client.subscribe(format!("t/{round}"), 1).await.unwrap();
            assert_eq!(texts(client, 1).await, [round]);
        }

        mosquitto.kill().await;
        assert_eq!(texts(&mut monitor, 1).await, ["0"]);
        monitor.subscribe(STATE, 1).await.unwrap();
        assert!(monitor.receive().await.unwrap().retain);
    });
}
