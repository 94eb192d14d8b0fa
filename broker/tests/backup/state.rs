//! What comes back.

use std::os::unix::fs::PermissionsExt;

use keelmq_conformance::wire::{Ack, Connect, Packet, Property, Version, Will};

use crate::harness::{Broker, Setup, Stop, expect_numbers, message, messages, number, persistent};
use crate::{ARCHIVE, back_up, restored, run};

#[tokio::test]
async fn sessions_queues_and_retained_messages_come_back_whole() {
    let broker = Broker::start("").await;
    let session = |index: u8| {
        persistent([Version::V311, Version::V5][usize::from(index % 2)], &format!("s{index}"))
    };
    for index in 0..20 {
        broker.subscribe_and_leave(session(index), "jobs", 1 + index % 2).await;
    }
    broker.publish(messages("jobs", 2, 0..100)).await;
    let label = || Property::ContentType("text/plain".into());
    broker.publish((0..300).map(|n| message(&format!("r/{n}"), 1, n).retain().with(label()))).await;

    let folder = broker.setup.path("new/folder");
    let told = run(&broker.setup, "backup", &folder).await.unwrap();
    let told = Vec::from_iter(told.split_whitespace()).join(" ");
    assert!(told.ends_with("sessions 20 queued 2000 retained 300"), "{told}");
    assert_eq!(folder.join(ARCHIVE).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    broker.publish(messages("jobs", 2, 100..110)).await;

    let mut copy = restored(&folder).await;
    copy.restart(Stop::Kill).await;
    for index in 0..20 {
        let mut client = copy.connect(session(index)).await;
        expect_numbers(&mut client, 0..100).await;
        if index == 19 {
            copy.expect_no_more(&mut client, "jobs", 2).await;
        }
    }
    let mut reader = copy.subscriber(Connect::new(Version::V5, "reader"), "r/#", 1).await;
    let mut retained = reader.receive_many(300).await.unwrap();
    retained.sort_by_key(number);
    for (index, found) in retained.iter().enumerate() {
        assert_eq!((number(found), found.retain), (index, true));
        assert_eq!(found.properties, message("r", 1, 0).with(label()).properties);
    }
}

#[tokio::test]
async fn a_bridge_s_queue_comes_back_and_crosses() {
    let bridge = |to| {
        format!("[[bridges]]\nname = 'hub'\nurl = 'mqtt://{to}'\ntopics = [{{ filter = 'up' }}]")
    };
    let (_port, nowhere) = crate::harness::reserve_port();
    let broker = Broker::start(&bridge(nowhere)).await;
    broker.publish(messages("up", 1, 0..100)).await;
    let folder = back_up(&broker).await;

    let hub = Broker::start("").await;
    let mut central = hub.subscriber(Connect::new(Version::V5, "central"), "up", 1).await;
    let setup = Setup::new(&bridge(hub.setup.address(0)));
    run(&setup, "restore", &folder).await.unwrap();
    let copy = setup.start().await;
    copy.publish(messages("up", 1, 100..110)).await;
    expect_numbers(&mut central, 0..110).await;
}

#[tokio::test]
async fn deliveries_go_on_where_they_stood() {
    let broker = Broker::start("").await;
    let mut reader = broker.subscriber(persistent(Version::V5, "reader"), "a", 2).await;
    broker.publish(messages("a", 2, 0..2)).await;
    let (released, sent) =
        (reader.expect_publish().await.unwrap(), reader.expect_publish().await.unwrap());
    reader.send(Packet::Pubrec(Ack::new(released.id))).await.unwrap();
    reader.expect_pubrel(released.id).await.unwrap();

    let copy = restored(&back_up(&broker).await).await;
    let mut reader = copy.connect(persistent(Version::V5, "reader")).await;
    reader.expect_pubrel(released.id).await.unwrap();
    let again = reader.expect_publish().await.unwrap();
    assert_eq!((number(&again), again.id, again.dup), (1, sent.id, true));
}

#[tokio::test]
async fn an_open_packet_id_stops_a_resend_and_does_not_swallow_a_new_message() {
    let broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V5, "reader"), "a", 2).await;
    let mut writer = broker.connect(persistent(Version::V5, "writer")).await;
    for id in [1, 2] {
        writer.send(message("a", 2, usize::from(id) - 1).id(id)).await.unwrap();
        writer.expect_pubrec(id).await.unwrap();
    }

    let copy = restored(&back_up(&broker).await).await;
    let mut writer = copy.connect(persistent(Version::V5, "writer")).await;
    // The writer has finished with the id 2 since the backup.
    let new = message("a", 2, 2).id(2);
    for publish in [message("a", 2, 0).id(1).dup(), new.clone(), new.dup()] {
        let id = publish.id;
        writer.send(publish).await.unwrap();
        writer.expect_pubrec(id).await.unwrap();
    }
    let mut reader = copy.connect(persistent(Version::V5, "reader")).await;
    expect_numbers(&mut reader, 0..3).await;
    copy.expect_no_more(&mut reader, "a", 2).await;
}

#[tokio::test]
async fn the_connections_of_the_backup_end_and_their_wills_are_published_once() {
    let broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V5, "watcher"), "gone", 2).await;
    let will = Will::new("gone", "000000").qos(2);
    let _device = broker.connect(persistent(Version::V5, "device").will(will)).await;

    let mut copy = restored(&back_up(&broker).await).await;
    copy.restart(Stop::Kill).await;
    assert!(!copy.session("device").await.unwrap().connected);
    let mut watcher = copy.connect(persistent(Version::V5, "watcher")).await;
    expect_numbers(&mut watcher, 0..1).await;
    copy.expect_no_more(&mut watcher, "gone", 2).await;
}

#[tokio::test]
async fn the_time_since_the_backup_counts_as_downtime() {
    let broker = Broker::start("").await;
    let session = |id, seconds| Connect::new(Version::V5, id).persistent(seconds);
    broker.subscribe_and_leave(session("brief", 3600), "a", 1).await;
    broker.subscribe_and_leave(session("lasting", 1_000_000), "a", 1).await;
    let _connected = broker.connect(session("connected", 3600)).await;
    let expiring = |number, seconds| message("a", 1, number).with(Property::MessageExpiry(seconds));
    broker.publish([expiring(0, 3600), expiring(1, 1_000_000)]).await;
    let (folder, setup) = (back_up(&broker).await, Setup::new(""));

    let restore = setup.command(&["restore", folder.to_str().unwrap()]);
    let mut later = crate::harness::command("env");
    later.args([
        crate::harness::PRELOAD_FAKETIME,
        "FAKETIME=+2h",
        "FAKETIME_DONT_FAKE_MONOTONIC=1",
    ]);
    assert!(
        later
            .arg(restore.get_program())
            .args(restore.get_args())
            .output()
            .unwrap()
            .status
            .success()
    );
    let copy = setup.start().await;
    assert!(copy.session("brief").await.is_none() && copy.session("connected").await.is_some());
    expect_numbers(&mut copy.connect(session("lasting", 1_000_000)).await, 1..2).await;
}
