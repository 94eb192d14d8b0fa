//! One of each kind of stored state. None of it runs out within a century.

use std::net::SocketAddr;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Ack, Connect, Packet, Property, Subscribe, Version, Will};

use crate::harness::{Broker, expect_numbers, message, messages, number, padded};

/// Every name begins with one of these.
pub const HALVES: [&str; 2] = ["early", "late"];

const CENTURY_SECS: u32 = 3_155_760_000;
/// A body of this size is stored apart from its queue entry.
const LARGE_BYTES: usize = 3000;

pub fn config(upstream: SocketAddr) -> String {
    let queues = HALVES.map(|half| {
        format!(
            "[[queues]]\ngroup = '{half}'\ndead_letter = 'dead'\ndead_letter_max_age = '100y'\n"
        )
    });
    format!(
        "storage.shards = 2\n{}\
         [[streams]]\nname = 'history'\nfilter = '+/stream'\n\
         [[bridges]]\nname = 'hub'\nurl = 'mqtt://{upstream}'\ntopics = [{{ filter = '+/up' }}]",
        queues.concat()
    )
}

pub async fn listen_upstream(hub: &Broker) -> Client {
    hub.subscriber(Connect::new(Version::V5, "central"), "+/up", 1).await
}

fn session(half: &str, name: &str) -> Connect {
    Connect::new(Version::V5, format!("{half}-{name}")).persistent(u32::MAX)
}

/// Returns the connections that are to be open when the broker ends.
pub async fn fill(broker: &Broker, half: &str) -> Vec<Client> {
    let topic = |name: &str| format!("{half}/{name}");
    let lasting = || Property::MessageExpiry(CENTURY_SECS);

    // Two queues that share their bodies, and a subscription with options.
    for name in ["first", "second"] {
        let mut client = broker.connect(session(half, name)).await;
        let subscribe = Subscribe::new(topic("queue"), 1).with(Property::SubscriptionId(7));
        client.subscribe_with(subscribe).await.unwrap();
        client.disconnect().await.unwrap();
    }
    let small = message(&topic("queue"), 1, 0).with(lasting()).with(Property::user("k", "v"));
    broker.publish([small, padded(message(&topic("queue"), 1, 1), LARGE_BYTES)]).await;
    broker.publish([message(&topic("retained"), 1, 2).retain().with(lasting())]).await;
    broker.publish([message(&topic("up"), 1, 3)]).await;
    broker.publish([message(&format!("$delayed/{CENTURY_SECS}/{half}"), 1, 4)]).await;

    // QoS 2 handshakes that stand at each of their stages.
    let mut receiver = broker.subscriber(session(half, "receiver"), &topic("once"), 2).await;
    let mut sender = broker.connect(session(half, "sender")).await;
    sender.publish(message(&topic("once"), 2, 0)).await.unwrap();
    sender.send(message(&topic("once"), 2, 1).id(9)).await.unwrap();
    sender.expect_pubrec(9).await.unwrap();
    let released = receiver.expect_publish().await.unwrap();
    receiver.send(Packet::Pubrec(Ack::new(released.id))).await.unwrap();
    receiver.expect_pubrel(released.id).await.unwrap();
    receiver.expect_publish().await.unwrap();

    let will = Will::new(topic("will"), "000005").qos(1).with(Property::WillDelay(CENTURY_SECS));
    let mortal = broker.connect(session(half, "mortal").will(will)).await;

    // A reader that is halfway through the stream.
    let replay = format!("$replay/earliest/{half}/stream");
    let mut reader = broker.subscriber(session(half, "reader"), &replay, 1).await;
    broker.publish(messages(&topic("stream"), 1, 0..2)).await;
    expect_numbers(&mut reader, 0..2).await;
    reader.disconnect().await.unwrap();
    broker.session_where(&format!("{half}-reader"), |it| !it.connected && it.queued == 0).await;
    broker.publish(messages(&topic("stream"), 1, 2..4)).await;

    // A dead letter, a job that is lent, and one that waits.
    let member = session(half, "member").with(Property::ReceiveMaximum(1));
    let mut member = broker.subscriber(member, &format!("$share/{half}/{half}/job"), 1).await;
    broker.publish(messages(&topic("job"), 1, 0..3)).await;
    let refused = member.expect_publish().await.unwrap();
    member.send(Packet::Puback(Ack::new(refused.id).reason(0x80))).await.unwrap();
    member.expect_publish().await.unwrap();
    vec![receiver, sender, mortal, member]
}

pub async fn expect(broker: &Broker, upstream: &mut Client) {
    let delayed = broker.call("GET", "delayed").await;
    for (index, half) in HALVES.into_iter().enumerate() {
        let topic = |name: &str| format!("{half}/{name}");
        for name in ["first", "second"] {
            let mut client = broker.connect(session(half, name)).await;
            let [small, large] = &client.receive_many(2).await.unwrap()[..] else { unreachable!() };
            assert_eq!((number(small), small.properties.user()), (0, vec![("k", "v")]));
            assert!(small.properties.message_expiry().is_some());
            assert_eq!(large.payload, padded(message("", 1, 1), LARGE_BYTES).payload);
            broker.publish([message(&topic("queue"), 0, 2)]).await;
            assert_eq!(client.receive().await.unwrap().properties.subscription_ids(), [7]);
        }
        let clean = Connect::new(Version::V5, "");
        let mut watcher = broker.subscriber(clean, &topic("retained"), 1).await;
        expect_numbers(&mut watcher, 2..3).await;
        assert_eq!(upstream.receive().await.unwrap().topic, topic("up"));
        assert_eq!(delayed["messages"][index]["topic"], half);

        let mut sender = broker.connect(session(half, "sender")).await;
        sender.publish(message(&topic("once"), 2, 1).id(9).dup()).await.unwrap();
        let mut receiver = broker.connect(session(half, "receiver")).await;
        receiver.expect_pubrel(1).await.unwrap();
        let again = receiver.receive().await.unwrap();
        assert_eq!((number(&again), again.id, again.dup), (1, 2, true));
        broker.expect_no_more(&mut receiver, &topic("once"), 2).await;

        watcher.subscribe(topic("will"), 1).await.unwrap();
        broker.connect(session(half, "mortal").clean_start(true)).await;
        expect_numbers(&mut watcher, 5..6).await;

        expect_numbers(&mut broker.connect(session(half, "reader")).await, 2..4).await;
        watcher.subscribe(format!("$replay/earliest/{half}/stream"), 1).await.unwrap();
        expect_numbers(&mut watcher, 0..4).await;

        let mut member = broker.connect(session(half, "member")).await;
        expect_numbers(&mut member, 1..3).await;
        broker.call("POST", &format!("queues/{half}/dead-letters/retry")).await;
        expect_numbers(&mut member, 0..1).await;
    }
}
