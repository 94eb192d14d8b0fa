//! Directives that `keelmq import` converts, and what clients then see.

use std::fs;

use keelmq::config::Tls;
use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Publish, Version, Will};

use crate::harness::{
    Broker, Setup, command, expect_numbers, message, messages, padded, persistent,
};
use crate::import::{import, try_import};

/// `more` follows a listener on the harness's port, which takes anyone.
async fn start(mut setup: Setup, more: &str) -> Broker {
    let conf =
        format!("allow_anonymous true\nlistener {} 127.0.0.1\n{more}", setup.address(0).port());
    let imported = try_import(&setup, conf).unwrap();
    assert_eq!(imported.notes, "");
    setup.configure(&imported.toml);
    setup.start().await
}

async fn code(broker: &Broker, connect: Connect) -> u8 {
    let mut client = Client::open(&broker.target(), connect.version).await.unwrap();
    client.handshake(connect).await.unwrap().reason
}

#[tokio::test]
async fn mosquittos_defaults_take_201_levels_and_17_mib_and_keep_20_in_flight() {
    let broker = start(Setup::new(""), "").await;
    let deep = ["a"; 201].join("/");
    let mut device = broker.subscriber(persistent(Version::V311, "device"), &deep, 1).await;
    let large = padded(message(&deep, 1, 0), 17 << 20);
    broker.publish([large.clone()]).await;
    assert!(device.receive().await.unwrap().payload == large.payload);

    broker.publish(messages(&deep, 1, 0..25)).await;
    let mut window = Vec::new();
    for _ in 0..20 {
        window.push(device.expect_publish().await.unwrap());
    }
    device.ping().await.unwrap();
    device.expect_silence(Default::default()).await.unwrap();
    for it in &window {
        device.acknowledge(it).await.unwrap();
    }
    expect_numbers(&mut device, 20..25).await;
}

#[tokio::test]
async fn qos_0_is_queued_and_the_data_goes_to_the_persistence_location() {
    let more = "queue_qos0_messages true\npersistence true\npersistence_location store/";
    let broker = start(Setup::new(""), more).await;
    assert!(broker.setup.path("store/keelmq/manifest.toml").exists());
    broker.subscribe_and_leave(persistent(Version::V311, "device"), "t", 0).await;
    broker.publish(messages("t", 0, 0..3)).await;
    expect_numbers(&mut broker.connect(persistent(Version::V311, "device")).await, 0..3).await;
}

#[tokio::test]
async fn a_client_id_needs_its_prefix_and_must_not_be_empty() {
    let broker = start(Setup::new(""), "clientid_prefixes site-").await;
    for (id, expected) in [("site-7", 0), ("other", 0x87), ("", 0x87)] {
        assert_eq!(code(&broker, Connect::new(Version::V5, id)).await, expected, "{id}");
    }
    broker.logged(&["auth.client_id_prefixes", "other"]).await;

    let broker = start(Setup::new(""), "allow_zero_length_clientid false").await;
    for (version, id, expected) in
        [(Version::V5, "a", 0), (Version::V5, "", 0x85), (Version::V311, "", 2)]
    {
        assert_eq!(code(&broker, Connect::new(version, id)).await, expected, "{id}");
    }
}

#[tokio::test]
async fn the_user_name_becomes_the_client_id() {
    let setup = Setup::new("");
    assert!(setup.passwd(&["ann"], "secret").status.success());
    setup.write("acl", "pattern readwrite of/%c");
    let broker =
        start(setup, "use_username_as_clientid true\npassword_file passwd\nacl_file acl").await;
    let ann = |id| persistent(Version::V5, id).login("ann", "secret");
    let mut first =
        broker.subscriber(ann("first").will(Will::new("of/ann", "gone").qos(1)), "of/#", 1).await;
    assert_eq!(first.try_publish(Publish::new("of/first", "").qos(1)).await.unwrap(), 0x87);

    let mut second = broker.connect(ann("")).await;
    assert!(second.connack.session_present);
    assert_eq!(second.connack.properties.assigned_client_id().unwrap(), "ann");
    assert_eq!(second.receive().await.unwrap().text(), "gone");
    assert_eq!(code(&broker, Connect::new(Version::V5, "ann")).await, 0x87);
    assert_eq!(code(&broker, ann("x").login("ann", "wrong")).await, 0x86);

    let open = start(Setup::new(""), "use_username_as_clientid true").await;
    let _pump = open.connect(persistent(Version::V311, "any").login("pump", "")).await;
    assert!(open.session("pump").await.unwrap().connected);
    assert_eq!(code(&open, Connect::new(Version::V5, "any").login("$bridge/hub", "")).await, 0x85);
}

#[tokio::test]
async fn mosquittos_client_reaches_an_imported_unix_socket() {
    let broker = start(Setup::new(""), "listener 0 mqtt.sock").await;
    let mut watcher = broker.subscriber(Connect::new(Version::V5, "watcher"), "t", 1).await;
    let mut publish = command("mosquitto_pub");
    publish
        .arg("--unix")
        .arg(broker.setup.path("mqtt.sock"))
        .args(["-t", "t", "-m", "m", "-q", "1"]);
    assert!(publish.status().unwrap().success());
    assert_eq!(watcher.receive().await.unwrap().text(), "m");
}

#[test]
fn a_listener_keeps_its_interface_its_cap_and_its_origins() {
    let imported = import(
        "allow_anonymous true\nlistener 1\nbind_interface eth1\nmax_connections 5\n\
         listener 2 fe80::1%eth2\nwebsockets_origin https://a.test\nprotocol websockets\n\
         websockets_origin https://b.test",
    );
    assert_eq!(imported.notes, "");
    let [first, second] = &imported.config.listeners[..] else { panic!("{}", imported.toml) };
    assert_eq!((first.interface.as_deref(), first.max_connections), (Some("eth1"), Some(5)));
    assert_eq!(
        (second.interface.as_deref(), &*second.bind.to_string()),
        (Some("eth2"), "[fe80::1]:2")
    );
    assert_eq!(second.origins, ["https://a.test", "https://b.test"]);
    assert!(second.strict_origins && !first.strict_origins);
}

#[test]
fn a_tls_listener_keeps_its_authorities_its_version_and_its_names() {
    let setup = Setup::new("");
    fs::create_dir(setup.path("ca")).unwrap();
    let conf = "listener 1\ncertfile /c\nkeyfile /k\ncapath ca\nrequire_certificate true\n\
                use_subject_as_username true\ntls_version tlsv1.3";
    setup.write("ca/unhashed.pem", "");
    assert!(try_import(&setup, conf).unwrap().config.listeners.is_empty());

    setup.write("ca/5ed36f99.0", "");
    let imported = try_import(&setup, conf).unwrap();
    assert_eq!(imported.notes, "");
    let Tls { chain, client_ca, .. } = imported.config.listeners[0].tls.clone().unwrap();
    assert_eq!([chain, client_ca], [Some(setup.path("ca")), Some(setup.path("ca"))]);
    for line in ["tls.user_from = \"subject\"", "tls.min_version = \"1.3\""] {
        assert!(imported.toml.contains(line), "{}", imported.toml);
    }
}

#[test]
fn the_sqlite_plugin_holds_no_listener_back() {
    let imported =
        import("listener 1\nallow_anonymous true\nglobal_plugin /lib/mosquitto_persist_sqlite.so");
    assert_eq!((imported.named(), imported.config.listeners.len()), (vec!["global_plugin"], 1));
    assert!(imported.notes.contains("keelmq import --data"), "{}", imported.notes);
}

#[test]
fn a_config_from_mosquitto_1_or_from_windows_is_told_what_to_change() {
    for (conf, advice) in [
        ("", "only this machine can connect"),
        ("listener 1", "it admits nobody"),
        (
            "listener 1\npassword_file C:\\mosquitto\\passwd",
            "m.conf:2: password_file: differs: this is a path on Windows",
        ),
    ] {
        let notes = import(conf).notes;
        assert!(notes.lines().count() == 1 && notes.contains(advice), "{notes}");
    }
}
