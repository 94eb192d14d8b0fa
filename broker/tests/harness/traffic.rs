//! Clients and numbered messages that many tests need.

use std::ops::Range;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Publish, Version};

use super::Broker;

pub const VERSIONS: [Version; 3] = [Version::V31, Version::V311, Version::V5];

/// A session that lasts a day, or for good in MQTT 3.
pub fn persistent(version: Version, id: &str) -> Connect {
    Connect::new(version, id).persistent(86_400)
}

/// A message whose payload is its number, in six digits or more.
pub fn message(topic: &str, qos: u8, number: usize) -> Publish {
    Publish::new(topic, format!("{number:06}")).qos(qos)
}

pub fn messages(topic: &str, qos: u8, numbers: Range<usize>) -> impl Iterator<Item = Publish> {
    numbers.map(move |number| message(topic, qos, number))
}

/// The number that [`message`] was given.
pub fn number(message: &Publish) -> usize {
    let digits = message.payload.split(|byte| *byte == b' ').next().unwrap();
    str::from_utf8(digits).unwrap().parse().unwrap()
}

/// Fills a payload up to `bytes` with noise that does not compress, and keeps its number.
pub fn padded(mut message: Publish, bytes: usize) -> Publish {
    let mut noise = fastrand::Rng::with_seed(number(&message) as u64);
    message.payload.push(b' ');
    let start = message.payload.len();
    message.payload.extend(vec![0; bytes - start]);
    noise.fill(&mut message.payload[start..]);
    message
}

/// Receives and acknowledges exactly these numbers, in order.
pub async fn expect_numbers(client: &mut Client, mut numbers: Range<usize>) {
    let count = numbers.len();
    let check = |message| assert_eq!(Some(number(&message)), numbers.next());
    client.receive_each(count, check).await.unwrap();
}

impl Broker {
    /// An MQTT 5 client with a clean session.
    pub async fn client(&self, id: &str) -> Client {
        self.connect(Connect::new(Version::V5, id)).await
    }

    pub async fn subscriber(&self, connect: Connect, filter: &str, qos: u8) -> Client {
        let mut client = self.connect(connect).await;
        assert_eq!(client.subscribe(filter, qos).await.unwrap(), qos & 3);
        client
    }

    /// Leaves a persistent session behind that has one subscription.
    pub async fn subscribe_and_leave(&self, connect: Connect, filter: &str, qos: u8) {
        let id = connect.client_id.clone();
        self.subscriber(connect, filter, qos).await.disconnect().await.unwrap();
        self.session_where(&id, |session| !session.connected).await;
    }

    /// Publishes from a connection of its own, and returns once all is acknowledged.
    pub async fn publish(&self, messages: impl IntoIterator<Item = Publish>) {
        let mut publisher = self.client("").await;
        publisher.publish_all(messages).await.unwrap();
        publisher.ping().await.unwrap();
        publisher.disconnect().await.unwrap();
    }

    /// Shows that `client` is owed nothing more, since a new message on `topic` is its next.
    pub async fn expect_no_more(&self, client: &mut Client, topic: &str, qos: u8) {
        self.publish([Publish::new(topic, "the end").qos(qos)]).await;
        let next = client.receive().await.unwrap();
        assert!(next.payload == b"the end", "another message came\n{}", client.transcript());
    }
}
