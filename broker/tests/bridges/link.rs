//! How the link is made and watched, and what crosses it.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use keelmq_conformance::wire::{Packet, Property, Subscribe, Version};

use crate::harness::{
    Authority, Broker, Key, Mosquitto, Setup, Stop, Wan, Weather, command, each, expect_numbers,
    message, messages, padded, pairs, reserve_port,
};
use crate::script::Script;
use crate::site::*;

/// A listener for the user `ada`, and with TLS for the holders of a certificate: as Mosquitto's
/// config, as KeelMQ's, and as what a bridge needs for it.
fn listener(scheme: &str, address: SocketAddr, passwd: &Path, ca: &Authority) -> [String; 3] {
    let mut conf =
        format!("password_file {}\nlistener {} 127.0.0.1\n", passwd.display(), address.port());
    let mut toml = format!(
        "[[listeners]]\n[[listeners]]\nbind = '{address}'\nauth.password_file = {passwd:?}\n"
    );
    let mut login = format!("{BOTH}\nusername = 'ada'\npassword_file = 'password'\n");
    if scheme.starts_with("ws") {
        conf += "protocol websockets\nsocket_domain ipv4\n";
        toml += "transport = 'websocket'\n";
    }
    if ["mqtts", "wss"].contains(&scheme) {
        let (server, client, ca) = (ca.server(), ca.client("edge"), ca.cert());
        let [roots, cert, key] = [&ca, &server.cert, &server.key].map(|it| it.display());
        conf +=
            &format!("cafile {roots}\ncertfile {cert}\nkeyfile {key}\nrequire_certificate true");
        toml += &format!("{}tls.client_ca = {ca:?}", server.toml());
        login += &format!("{}tls.ca_file = {ca:?}", client.toml());
    }
    [conf, toml, login]
}

#[test]
fn each_transport_works_with_mosquitto_and_with_keelmq() {
    each(pairs(["mqtt", "mqtts", "ws", "wss"], ["mosquitto", "keelmq"]), async |(scheme, hub)| {
        let (authority, (_port, address)) = (Authority::new("site"), reserve_port());
        let (mut passwd, file) = (command("mosquitto_passwd"), authority.path("passwd"));
        passwd.args(["-c", "-b"]).arg(&file).args(["ada", "secret"]);
        assert!(passwd.status().unwrap().success());
        let [conf, toml, login] = listener(scheme, address, &file, &authority);
        let (mosquitto, keelmq);
        let central = if hub == "mosquitto" {
            mosquitto = Mosquitto::start(&conf).await;
            mosquitto.connect(watcher()).await
        } else {
            keelmq = Broker::start(&toml).await;
            keelmq.connect(watcher()).await
        };
        let path = if scheme.starts_with("ws") { "/mqtt" } else { "" };
        let edge = Setup::new(&bridge_at(&format!("{scheme}://{address}{path}"), &login));
        edge.write("password", "secret\n");
        let edge = edge.start().await;
        edge.until_state("1").await;

        let mut central = subscribed(central, "t/up").await;
        let mut local = edge.subscriber(watcher(), "t/down", 1).await;
        let sized = |topic| [10, 70_000, 300_000].map(|bytes| padded(message(topic, 1, 0), bytes));
        edge.publish(sized("t/up")).await;
        central.publish_all(sized("t/down")).await.unwrap();
        for client in [&mut central, &mut local] {
            let arrived = client.receive_many(3).await.unwrap();
            assert!(arrived.iter().zip(sized("t")).all(|(it, sent)| it.payload == sent.payload));
        }
    });
}

#[tokio::test]
async fn a_link_that_fails_says_why() {
    let (authority, stranger) = (Authority::new("site"), Authority::new("stranger"));
    let misnamed = authority.issue("hub", Key::EcPkcs8, &["subjectAltName=DNS:elsewhere.test"]);
    let closed = "[[listeners]]\nauth.allow_anonymous = false";
    let hub = Broker::start(&format!("[[listeners]]\n{}{closed}", misnamed.toml())).await;
    let [trusted, untrusted] =
        [&authority, &stranger].map(|it| format!("tls.ca_file = {:?}", it.cert()));
    let mut edge = Broker::start("").await;
    for (listener, settings, words) in [
        (0, &*untrusted, "issuer is not trusted; name it with tls.ca_file"),
        (0, &*trusted, "not valid for name"),
        (1, "", "refused: not authorized"),
        (0, &format!("{trusted}\ntls.verify_host = false"), "the link is up"),
    ] {
        edge.reload(&bridge_at(&hub.setup.url(listener), &format!("{OUT}\n{settings}"))).await;
        edge.logged(&[words]).await;
    }
}

#[tokio::test]
async fn the_system_roots_are_trusted_by_default() {
    let authority = Authority::new("public");
    let hub = Broker::start(&format!("[[listeners]]\n{}", authority.server().toml())).await;
    let mut edge = Setup::new(&bridge_at(&hub.setup.url(0), OUT));
    edge.launcher = vec![format!("SSL_CERT_FILE={}", authority.cert().display()).into()];
    edge.start().await.until_state("1").await;
}

#[tokio::test]
async fn a_fallback_address_takes_over() {
    let hub = Broker::start("").await;
    let [main, spare] = [(); 2].map(|()| Wan::start(hub.setup.address(0), ROUND_TRIP, Weather::Up));
    let fallback = format!("{OUT}\nfallback_urls = ['mqtt://{}']", spare.address);
    let edge = Broker::start(&bridge(main.address, &fallback)).await;
    let mut central = hub.subscriber(watcher(), "t/#", 2).await;
    edge.until_state("1").await;
    assert_eq!(spare.attempts(), 0);
    main.set(Weather::Down);
    edge.publish(messages("t/a", 2, 0..10)).await;
    expect_numbers(&mut central, 0..10).await;
    edge.logged(&["the link is up", &spare.address.to_string()]).await;
}

#[tokio::test]
async fn the_version_falls_back_but_not_because_a_link_was_down() {
    const UNSUPPORTED: [u8; 4] = [0x20, 2, 0, 1];
    let (script, address) = Script::start().await;
    let edge = Broker::start(&bridge(address, OUT)).await;
    edge.publish([text("t/a", "m")]).await;
    for level in [5, 0x84] {
        let mut call = script.pick_up().await;
        assert_eq!(call.level, level);
        call.send_bytes(&UNSUPPORTED).await;
    }
    let mut call = script.accept(false).await;
    assert_eq!((call.level, &*call.publish().await.text()), (4, "m"));
    drop(call);

    // The next link begins where the last has ended. If that fails, all versions get another try.
    assert_eq!(script.pick_up().await.level, 4);
    for is_second_round in [false, true] {
        for _with_and_without_user_property in 0..2 {
            assert_eq!(script.pick_up().await.level, 5);
        }
        let mut call = script.accept(true).await;
        assert_eq!(call.level, 0x84);
        match call.next().await {
            Packet::Publish(message) => assert!(is_second_round && message.text() == "m"),
            other => assert!(!is_second_round && matches!(other, Packet::Disconnect(_))),
        }
    }
}

#[tokio::test]
async fn a_half_open_link_is_noticed_and_both_sides_show_the_state() {
    let hub = Broker::start("").await;
    let wan = Wan::start(hub.setup.address(0), ROUND_TRIP, Weather::Down);
    let more = format!("{OUT}\nkeep_alive = '4s'\nremote_state_topic = 'state/%c'");
    let mut edge = Broker::start(&bridge(wan.address, &more)).await;
    let mut here = edge.subscriber(watcher(), STATE, 0).await;
    let mut there = hub.subscriber(watcher(), "state/edge", 0).await;
    assert_eq!(texts(&mut here, 1).await, ["0"]);
    for (weather, state) in [(Weather::Up, "1"), (Weather::Silent, "0"), (Weather::Up, "1")] {
        wan.set(weather);
        assert_eq!([texts(&mut here, 1).await, texts(&mut there, 1).await], [[state]; 2]);
    }
    edge.logged(&["WARN", "the link is down", "one and a half keepalives"]).await;

    // Pings keep an idle link up.
    there.expect_silence(Duration::from_secs(7)).await.unwrap();
    edge.stop(Stop::Term).await;
    assert_eq!(texts(&mut there, 1).await, ["0"]);
}

#[tokio::test]
async fn a_subscribe_waits_out_a_slow_message_but_not_an_upstream_that_ignores_it() {
    let (script, address) = Script::start().await;
    let edge = Broker::start(&bridge(address, &format!("{BOTH}\nkeep_alive = '4s'"))).await;
    let mut local = edge.subscriber(watcher(), "t/#", 1).await;
    let (mut call, mut bytes) = (script.accept(true).await, Vec::new());
    Packet::from(padded(message("t/a", 1, 0), 50_000).id(1)).encode_into(Version::V5, &mut bytes);
    // This takes ten seconds, and an answer may take eight.
    for part in bytes.chunks(1000) {
        call.send_bytes(part).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    expect_numbers(&mut local, 0..1).await;
    loop {
        match call.next_or_ping().await {
            Packet::Pingreq => call.send(Packet::Pingresp).await,
            Packet::Disconnect(_) => break,
            _ => {}
        }
    }
    edge.logged(&["WARN", "the link is down", "has not answered a SUBSCRIBE"]).await;
}

#[test]
fn properties_the_retain_flag_and_the_remaining_expiry_cross_both_ways() {
    each([Kind::Mosquitto5, Kind::Cluster], async |kind| {
        let hub = Hub::start(kind).await;
        let prefixes = "local_prefix = 'here/', remote_prefix = 'there/'";
        let topics = format!("topics = [{{ filter = '#', direction = 'both', {prefixes} }}]");
        let edge = Broker::start(&hub.bridge(&topics)).await;
        let rich = |topic| {
            (text(topic, "m").retain().with(Property::MessageExpiry(600)))
                .with(Property::ContentType("text/csv".into()))
                .with(Property::ResponseTopic("reply".into()))
                .with(Property::CorrelationData(vec![0, 1]))
                .with(Property::user("site", "7"))
        };
        let (mut local, mut central) =
            (edge.connect(watcher()).await, hub.connect(watcher()).await);
        central.publish(rich("there/down")).await.unwrap();
        local.publish(rich("here/up")).await.unwrap();
        for (client, filter) in [(&mut central, "there/up"), (&mut local, "here/down")] {
            client.subscribe(filter, 1 | Subscribe::RETAIN_AS_PUBLISHED).await.unwrap();
        }
        edge.session_where(SESSION, |it| it.oldest_age_seconds > Some(2.1)).await;
        hub.wan.set(Weather::Up);
        for client in [&mut central, &mut local] {
            let arrived = client.receive().await.unwrap();
            let it = &arrived.properties;
            assert!(arrived.retain && (400..599).contains(&it.message_expiry().unwrap()), "{it:?}");
            assert_eq!(
                (it.content_type().unwrap(), it.response_topic().unwrap()),
                ("text/csv".into(), "reply".into())
            );
            assert_eq!((it.correlation_data().unwrap(), it.user()[0]), (vec![0, 1], ("site", "7")));
        }
    });
}

#[tokio::test]
async fn qos_0_and_statistics_cross_a_link_that_is_up_without_being_queued() {
    let hub = Broker::start("").await;
    let topics = "topics = [{ filter = 't/#', qos = 0 }, \
        { filter = '$SYS/broker/version', remote_prefix = 'edge/' }]";
    let mut central = hub.subscriber(watcher(), "#", 2).await;
    let edge = Broker::start(&bridge(hub.setup.address(0), topics)).await;
    assert_eq!(central.receive().await.unwrap().topic, "edge/$SYS/broker/version");
    edge.until_state("1").await;
    central.unsubscribe("#").await.unwrap();
    let mut central = hub.subscriber(watcher(), "t/#", 2).await;
    edge.publish([text("t/a", "m")]).await;
    assert_eq!(central.receive().await.unwrap().qos, 0);
}

#[tokio::test]
async fn the_whole_window_is_sent_before_any_answer() {
    let (script, address) = Script::start().await;
    let edge = Broker::start(&bridge(address, &format!("{OUT}\nmax_inflight = 1000"))).await;
    edge.publish(messages("t/a", 1, 0..1100).map(|it| padded(it, 4000))).await;
    let mut call = script.accept(false).await;
    for _ in 0..1000 {
        call.publish().await;
    }
    call.send(text("elsewhere", "m").id(1)).await;
    assert!(matches!(call.next().await, Packet::Puback(_)));
}

#[tokio::test]
async fn the_rate_cap_holds_a_backlog_back() {
    let hub = Broker::start("").await;
    let wan = Wan::start(hub.setup.address(0), ROUND_TRIP, Weather::Down);
    let edge =
        Broker::start(&bridge(wan.address, &format!("{OUT}\nmax_byte_rate = '100 kB'"))).await;
    edge.publish(messages("t/a", 1, 0..301).map(|it| padded(it, 1000))).await;
    let (mut central, started) = (hub.subscriber(watcher(), "t/#", 1).await, Instant::now());
    wan.set(Weather::Up);
    expect_numbers(&mut central, 0..301).await;
    // The first second's worth goes at once.
    assert!(started.elapsed() >= Duration::from_secs(2));
}
