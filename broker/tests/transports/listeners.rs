//! What holds for every kind of listener.

use keelmq_conformance::wire::{Connect, Publish, Version};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::harness::{Authority, Broker, PATIENCE, Stop, each, eventually};
use crate::site::{Scheme, Site, connect, reload};

#[test]
fn messages_of_every_size_cross_in_both_directions() {
    each(Scheme::WRAPPED, async |scheme| {
        let site = Site::start("", "").await;
        let (mut near, mut far) =
            (site.connect(scheme, "a").await, site.connect(scheme, "b").await);
        far.subscribe("t", 2).await.unwrap();
        // On both sides of the lengths at which frames and records change their form.
        let sizes = (110..130).chain(16_370..16_390).chain(65_520..65_540).chain([0, 3 << 20]);
        for (turn, size) in sizes.enumerate() {
            let payload: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
            near.publish(Publish::new("t", payload.clone()).qos(turn as u8 % 3)).await.unwrap();
            assert!(far.receive().await.unwrap().payload == payload, "{size} bytes");
        }
    });
}

#[test]
fn a_subscriber_that_reads_late_gets_its_whole_backlog() {
    each(Scheme::WRAPPED, async |scheme| {
        let site = Site::start("", "").await;
        let mut late = site.connect(scheme, "late").await;
        late.subscribe("t", 0).await.unwrap();
        // More than the kernel buffers, so that writes are cut short.
        let payload = |number: usize| vec![number as u8; 1 + number * 97];
        let mut source = site.connect(Scheme::Mqtt, "source").await;
        source.publish_all((0..500).map(|it| Publish::new("t", payload(it)).qos(1))).await.unwrap();
        for number in 0..500 {
            assert!(late.receive().await.unwrap().payload == payload(number), "message {number}");
        }
    });
}

#[tokio::test]
async fn an_idle_connection_keeps_no_buffer_from_its_traffic() {
    let site = Site::start("node.workers = 1", "").await;
    let (target, mut clients) = (site.target(Scheme::Wss), Vec::new());
    let mut grow = async |count| {
        for _ in 0..count {
            let id = clients.len().to_string();
            let mut client = connect(&target, Connect::new(Version::V5, &id)).await.unwrap();
            client.subscribe(&id, 0).await.unwrap();
            client.publish(Publish::new(&id, vec![1; 40_000])).await.unwrap();
            client.receive().await.unwrap();
            clients.push(client);
        }
        site.broker.memory_bytes("RssAnon")
    };
    // The allocator takes memory in large steps, so the margin is wide. One kept buffer exceeds it.
    let (before, after) = (grow(50).await, grow(400).await);
    let each = after.saturating_sub(before) / 400;
    assert!(each < 32 << 10, "{each} bytes for each connection");
}

#[tokio::test]
async fn a_shutdown_tells_every_client_and_waits_for_no_handshake() {
    let mut site = Site::start("limits.connect_timeout = '1h'", "").await;
    let mut clients = Vec::new();
    for scheme in Scheme::WRAPPED {
        let silent = TcpStream::connect(site.broker.setup.address(scheme as usize)).await.unwrap();
        clients.push((site.connect(scheme, &format!("{scheme:?}")).await, silent));
    }
    site.broker.stop(Stop::Term).await;
    for (mut client, _) in clients {
        assert_eq!(client.expect_closed().await.unwrap().map(|reason| reason.code), Some(0x8B));
    }
}

#[tokio::test]
async fn a_handshake_that_stalls_is_closed() {
    // The four have the same line, which a lower level would only count.
    let site = Site::start("limits.connect_timeout = '200ms'\nlog.level = 'debug'", "").await;
    let starts: [(_, &[u8]); 4] = [
        (Scheme::Mqtts, b""),
        (Scheme::Mqtts, b"\x16\x03\x01\x02\x00\x01"),
        (Scheme::Ws, b"GET / HTTP/1.1\r\n"),
        (Scheme::Wss, b""),
    ];
    for (scheme, start) in starts {
        let mut tcp = TcpStream::connect(site.broker.setup.address(scheme as usize)).await.unwrap();
        tcp.write_all(start).await.unwrap();
        _ = timeout(PATIENCE, tcp.read_to_end(&mut Vec::new())).await.unwrap();
        let peer = tcp.local_addr().unwrap().to_string();
        site.broker.logged(&["WARN", &peer, "limits.connect_timeout"]).await;
    }
}

#[tokio::test]
async fn a_client_on_the_wrong_kind_of_listener_is_explained() {
    let site = Site::start("", "").await;
    for (scheme, cause) in [(Scheme::Mqtts, "does not speak TLS"), (Scheme::Ws, "has not asked")] {
        let plain = format!("mqtt://{}", site.broker.setup.address(scheme as usize));
        assert!(connect(&plain.parse().unwrap(), Connect::new(Version::V5, "a")).await.is_err());
        site.broker.logged(&["WARN", cause]).await;
    }
}

#[tokio::test]
async fn max_connections_counts_one_listeners_clients_across_a_reload() {
    let config = |limit| format!("[[listeners]]\n[[listeners]]\n{limit}");
    let mut broker = Broker::start(&config("")).await;
    let capped = broker.setup.url(1).parse().unwrap();
    let enter = async || connect(&capped, Connect::new(Version::V5, "")).await;
    let (first, mut second) = (enter().await.unwrap(), enter().await.unwrap());
    broker.setup.configure(&config("max_connections = 2"));
    reload(&mut broker).await;
    eventually("the limit", async || enter().await.err().ok_or("a third is in")).await;
    broker.logged(&["WARN", "max_connections", &broker.setup.address(1).to_string()]).await;
    broker.connect(Connect::new(Version::V5, "elsewhere")).await;

    first.disconnect().await.unwrap();
    let _third = eventually("the free place", enter).await;
    assert!(enter().await.is_err());
    second.ping().await.unwrap();
}

#[tokio::test]
async fn ipv6_serves_beside_ipv4() {
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this machine has no IPv6 loopback");
    }
    let authority = Authority::new("site");
    let tls = authority.server().toml();
    let broker =
        Broker::start(&format!("[[listeners]]\n[[listeners]]\nbind='[::1]:0'\n{tls}")).await;
    let address = broker.logged(&["listening", "mqtts"]).await.fields["address"].take();
    let url = format!("mqtts://{}", address.as_str().unwrap());
    let target = keelmq_conformance::target::Target::new(&url, &authority.options(None)).unwrap();
    let mut six = connect(&target, Connect::new(Version::V5, "six")).await.unwrap();
    six.subscribe("t", 0).await.unwrap();
    let mut four = broker.connect(Connect::new(Version::V5, "four")).await;
    four.publish(Publish::new("t", "across")).await.unwrap();
    assert_eq!(six.receive().await.unwrap().text(), "across");
}
