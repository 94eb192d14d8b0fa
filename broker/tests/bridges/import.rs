//! A bridge that `keelmq import` has converted.

use keelmq::Config;
use keelmq::config::Bridge;

use crate::harness::{Broker, Mosquitto, Setup, Stop, Wan, Weather, command, each, messages};
use crate::site::*;
use crate::stand_in::Verdict::HangUp;
use crate::stand_in::{Rules, StandIn, connects, is_retained};

/// The sections from `[[bridges]]` on, and the notes on the lines of the bridge.
fn import(address: impl std::fmt::Display, lines: &str) -> (String, Vec<String>) {
    let setup = Setup::new("");
    let file = setup.write("m.conf", format!("connection hub\naddress {address}\n{lines}\n"));
    let output = command(env!("CARGO_BIN_EXE_keelmq")).arg("import").arg(file).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let [toml, notes] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    let notes = notes.lines().filter_map(|it| Some(it.split_once(".conf:")?.1.split_once(": ")?.1));
    let bridges = toml.find("\n[[bridges]]").map_or("", |at| &toml[at..]);
    (bridges.into(), notes.map(Into::into).collect())
}

fn converted(lines: &str) -> Bridge {
    Config::from_toml(&import("hub", lines).0).unwrap().bridges.remove(0)
}

#[tokio::test]
async fn a_clean_bridge_without_retained_messages_needs_one_attempt() {
    let hub = StandIn::start(Rules::judging(|packet| {
        let asks_too_much =
            connects(packet, |it| !it.clean_start || it.will.iter().any(|it| it.retain));
        (asks_too_much || is_retained(packet)).then_some(HangUp)
    }));
    let lines = "cleansession true\nbridge_outgoing_retain false\n\
        bridge_protocol_version mqttv311\ntopic t/# out 1";
    let edge = Broker::start(&import(hub.address, lines).0).await;
    edge.publish(messages("t/a", 1, 0..10).map(|it| it.retain())).await;
    hub.numbers("t/a", 10).await;
    assert_eq!(hub.state().attempts.len(), 1);
}

#[test]
fn the_state_is_where_mosquitto_had_it_on_both_sides() {
    let cases = [
        ("notification_topic health/bridge", "health/bridge", true),
        ("notification_topic health/bridge\nnotifications_local_only true", "health/bridge", false),
        (
            "notification_topic $SYS/bridge/state\nnotifications_local_only true",
            "$SYS/bridge/state",
            false,
        ),
        ("", "$SYS/broker/connection/box7/state", true),
    ];
    each(cases, async |(lines, topic, is_there_too)| {
        let hub = Mosquitto::start("").await;
        let wan = Wan::start(hub.address, ROUND_TRIP, Weather::Down);
        let lines = format!("remote_clientid box7\ntopic # both 1\n{lines}");
        let mut edge = Broker::start(&import(wan.address, &lines).0).await;
        let mut here = edge.subscriber(watcher(), topic, 1).await;
        let mut there = subscribed(hub.connect(watcher()).await, topic).await;
        there.subscribe("end", 1).await.unwrap();
        assert_eq!(texts(&mut here, 1).await, ["0"]);
        // A subscription that meets that publish may get it both retained and live.
        wan.set(Weather::Up);
        while here.receive().await.unwrap().text() != "1" {}
        assert!(!is_there_too || texts(&mut there, 1).await == ["1"]);
        for (weather, state) in [(Weather::Down, "0"), (Weather::Up, "1")] {
            wan.set(weather);
            assert_eq!(texts(&mut here, 1).await, [state]);
            assert!(!is_there_too || texts(&mut there, 1).await == [state]);
        }
        // Although `#` covers the topic, neither side gets the other's copy.
        edge.publish([text("end", "up")]).await;
        assert_eq!(texts(&mut there, 1).await, ["up"]);
        here.subscribe("last", 1).await.unwrap();
        there.publish(text("last", "down")).await.unwrap();
        assert_eq!(texts(&mut here, 1).await, ["down"]);

        edge.stop(Stop::Kill).await;
        wan.set(Weather::Down);
        edge.resume().await;
        let mut here = edge.subscriber(watcher(), topic, 1).await;
        while here.receive().await.unwrap().text() != "0" {}
    });
}

#[test]
fn values_are_read_as_mosquitto_reads_them() {
    let plain = converted("topic a/+ out \"\" \"\"\nkeepalive_interval 0\nrestart_timeout 9999 1");
    assert_eq!((plain.topics[0].qos, plain.keep_alive.as_secs()), (0, 5));
    assert_eq!([plain.min_retry_delay, plain.max_retry_delay].map(|it| it.as_secs()), [3600; 2]);
    assert_eq!((plain.clean_session, plain.forward_retain), (Some(false), true));
    let silent = converted("topic a\nnotifications false\nnotification_topic b");
    assert_eq!((silent.local_state_topic, silent.remote_state_topic), (None, None));
}

#[test]
fn each_line_that_makes_a_difference_is_named_and_no_other() {
    let same = "cleansession true\nlocal_cleansession false\nbridge_session_expiry_interval 0\n\
        round_robin true\nstart_type automatic\nidle_timeout 5\nthreshold 5\ntry_private true\n\
        bridge_attempt_unsubscribe true\nbridge_reload_type immediate\n\
        bridge_require_ocsp false\nbridge_tls_use_os_certs false\nbridge_tls_version tlsv1.2\n\
        bridge_outgoing_retain true\nbridge_max_packet_size 1000\nnotification_topic n";
    assert_eq!(import("hub", &format!("topic a\n{same}")).1, [""; 0]);
    assert!(import("a b", "topic a").1[0].starts_with("address: differs"));
    assert!(import("a b", "topic a\nround_robin true").1[0].starts_with("round_robin: differs"));
    let different = "cleansession true,local_cleansession true,bridge_session_expiry_interval 60,\
        start_type lazy,start_type once,try_private false,bridge_attempt_unsubscribe false,\
        bridge_reload_type lazy,bridge_bind_address ::1,bridge_ciphers x,bridge_ciphers_tls1.3 x,\
        bridge_max_topic_alias 5,bridge_receive_maximum 5,bridge_tcp_keepalive 1 2 3,\
        bridge_tcp_user_timeout 5,local_clientid x,local_username u,local_password p,restart_timeout 1 2 3,\
        bridge_tls_version tlsv1.1,bridge_protocol_version mqttv31,topic $share/g/a in";
    for line in different.split(',') {
        let (toml, notes) = import("hub", &format!("topic a\n{line}"));
        let named = Vec::from_iter(notes.iter().map(|it| it.split(':').next().unwrap()));
        assert_eq!(named, [line.split(' ').next().unwrap()]);
        assert_eq!(toml.is_empty(), line.contains("$share"), "{line}");
    }
}
