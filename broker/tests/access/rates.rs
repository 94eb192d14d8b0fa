//! Only that a limit holds is asserted: a loaded machine may be slower still.

use std::time::{Duration, Instant};

use keelmq_conformance::client::Client;
use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Publish, Version};

use crate::harness::{Authority, Broker, each, eventually};
use crate::site::*;

#[test]
fn a_fast_publisher_is_slowed_down_and_loses_nothing() {
    each(["max_message_rate = 100", "max_byte_rate = '100 kB'"], async |limit| {
        let broker = Broker::start(&format!("limits.{limit}")).await;
        let mut subscriber = broker.connect(anonymous("")).await;
        subscriber.subscribe("#", 0).await.unwrap();
        let (mut publisher, started) = (broker.connect(anonymous("")).await, Instant::now());
        (0..252).for_each(|n| publisher.queue(Publish::new(n.to_string(), [0; 1000])));
        let (sent, received) = tokio::join!(publisher.flush(), subscriber.receive_many(252));
        sent.unwrap();
        let topics = received.unwrap().into_iter().map(|message| message.topic);
        assert!(topics.eq((0..252).map(|n| n.to_string())));
        // The first second's worth passes at once.
        assert!(started.elapsed() >= Duration::from_millis(1500));
    });
}

#[tokio::test]
async fn a_paused_client_still_receives_outlasts_its_keepalive_and_can_be_taken_over() {
    let broker = Broker::start("limits.max_byte_rate = 10").await;
    let mut paused = broker.connect(anonymous("a").keep_alive(3)).await;
    paused.subscribe("in", 0).await.unwrap();
    paused.publish(Publish::new("out", [0; 50_000]).qos(1)).await.unwrap();
    paused.expect_silence(Duration::from_secs(6)).await.unwrap();
    broker.connect(anonymous("")).await.publish(Publish::new("in", "")).await.unwrap();
    paused.receive().await.unwrap();
    assert_eq!(code(&broker, anonymous("a")).await, 0);
    assert_eq!(farewell(&mut paused).await.0, 0x8E);
}

#[tokio::test]
async fn an_address_that_connects_too_often_is_refused_for_a_while() {
    let broker = Broker::start("limits.max_connection_rate = 3").await;
    let (started, mut accepted) = (Instant::now(), 0);
    for (version, refusal) in [(Version::V5, 0x9F), (Version::V311, 3)].repeat(15) {
        match code(&broker, Connect::new(version, "")).await {
            0 => accepted += 1,
            code => assert_eq!(code, refusal),
        }
    }
    assert!((3.0..=3.0 + 3.0 * started.elapsed().as_secs_f64()).contains(&f64::from(accepted)));

    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.2:0".parse().unwrap()).unwrap();
    let stream = socket.connect(broker.setup.address(0)).await.unwrap();
    let mut neighbour = Client::over(Box::new(stream), Version::V5);
    assert_eq!(neighbour.handshake(anonymous("")).await.unwrap().reason, 0);
    let is_let_in =
        async || (code(&broker, anonymous("")).await == 0).then_some(()).ok_or("refused");
    eventually("the next turn", is_let_in).await;
}

#[tokio::test]
async fn an_address_that_connects_too_often_gets_no_tls_handshake() {
    let authority = Authority::new("site");
    let listener = format!("[[listeners]]\n{}", authority.server().toml());
    let broker = Broker::start(&format!("limits.max_connection_rate = 1\n{listener}")).await;
    let target = Target::new(&broker.setup.url(0), &authority.options(None)).unwrap();
    let is_shut_out = async || match Client::open(&target, Version::V5).await {
        Ok(mut client) => {
            // An attempt counts once, so no CONNECT is refused after its handshake.
            assert_eq!(client.handshake(anonymous("")).await.unwrap().reason, 0);
            Err("it has shaken hands")
        }
        Err(_) => Ok(()),
    };
    eventually("a refusal", is_shut_out).await;
    broker.logged(&["the handshake failed", "limits.max_connection_rate"]).await;
    eventually("the next turn", async || Client::connect(&target, anonymous("")).await).await;
}
