//! The queues of Mosquitto's bridges.

use std::collections::BTreeSet;
use std::fs;

use keelmq_conformance::wire::{Connect, Version};

use crate::harness::{Mosquitto, Setup, Stop, each, expect_numbers, message, messages, persistent};
use crate::source::{STORING, Source, import};

#[test]
fn what_a_bridge_had_queued_crosses_after_the_move() {
    let cases =
        [("", None), ("remote_clientid site7", None), ("local_clientid own", Some("to-hub=own"))];
    each(cases, async |(more, flag)| {
        let mut hub = Mosquitto::start("").await;
        // While Mosquitto tries to connect, it puts new messages ahead of those that it has queued.
        let bridge = format!(
            "connection to/hub\naddress {}\ntopic up/# out 1 \"\" site7/\nrestart_timeout 600\n{more}",
            hub.address
        );
        let mut edge = Source::start(&format!("{STORING}\n{bridge}")).await;
        let mut sensor = edge.connect(Connect::new(Version::V5, "sensor")).await;
        sensor.subscribe("$SYS/broker/connection/#", 0).await.unwrap();
        while sensor.receive().await.unwrap().text() != "1" {}
        hub.kill().await;
        while sensor.receive().await.unwrap().text() != "0" {}
        sensor.publish_all(messages("up/t", 1, 0..50)).await.unwrap();
        let file = edge.stop().await;

        let setup = edge.imported_config().0;
        if flag.is_some() {
            let said = import(&setup, &file, &[]).await.unwrap();
            assert!(said.warnings[0].contains("--bridge to-hub=ID"), "{said:?}");
            fs::remove_dir_all(setup.data_dir()).unwrap();
        }
        let flags = flag.map_or(vec![], |it| vec!["--bridge", it]);
        let said = import(&setup, &file, &flags).await.unwrap();
        assert_eq!((said.count("queued"), &said.warnings[..]), (50, &[][..]));

        hub.resume().await;
        let mut central = hub.connect(persistent(Version::V5, "central")).await;
        central.subscribe("site7/up/#", 1).await.unwrap();
        let edge = setup.start().await;
        edge.publish(messages("up/t", 1, 50..60)).await;
        expect_numbers(&mut central, 0..60).await;
    });
}

#[test]
fn a_bridge_gets_what_awaits_its_pubrel_and_the_retained_values_however_little_is_stored_of_it() {
    each(["cleansession true", "local_cleansession true"], async |line| {
        let mut hub = Mosquitto::start("").await;
        hub.kill().await;
        let bridge = format!("connection hub\naddress {}\ntopic up/# out 2\n{line}", hub.address);
        let mut edge = Source::start(&format!("{STORING}\n{bridge}")).await;
        let mut sensor = edge.connect(persistent(Version::V311, "sensor")).await;
        sensor.publish(message("up/value", 1, 0).retain()).await.unwrap();
        sensor.send(message("up/event", 2, 0).id(7)).await.unwrap();
        sensor.expect_pubrec(7).await.unwrap();
        let (file, setup) = (edge.stop().await, edge.imported_config().0);
        import(&setup, &file, &[]).await.unwrap();

        let mut edge = setup.start().await;
        let mut local =
            edge.subscriber(Connect::new(Version::V5, ""), "$SYS/+/connection/#", 1).await;
        assert_eq!(local.receive().await.unwrap().text(), "0");
        edge.session_where("$bridge/hub", |session| session.queued > 0).await;
        edge.stop(Stop::Term).await;

        hub.resume().await;
        let mut central = hub.connect(persistent(Version::V5, "central")).await;
        central.subscribe("up/#", 1).await.unwrap();
        edge.resume().await;
        // A hub that has lost the bridge's session is sent the retained values once more.
        let mut topics = BTreeSet::new();
        while topics.len() < 2 {
            topics.insert(central.receive().await.unwrap().topic);
        }
        assert_eq!(Vec::from_iter(topics), ["up/event", "up/value"]);
    });
}

#[tokio::test]
async fn the_queue_of_a_bridge_that_the_config_lacks_is_pointed_out() {
    let mut edge = Source::start(STORING).await;
    edge.subscribe_and_leave(persistent(Version::V311, "local.host.hub"), "#", 1).await;
    let (file, setup) = (edge.stop().await, Setup::new(""));
    let refusal = import(&setup, &file, &["--bridge", "hub=x"]).await.unwrap_err();
    assert!(refusal.ends_with("the config has no bridge called \"hub\""), "{refusal}");
    let said = import(&setup, &file, &[]).await.unwrap();
    assert!(said.warnings[0].contains("a bridge which the config lacks"), "{said:?}");
}
