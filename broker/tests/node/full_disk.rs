//! A volume that fills up: no false ack, consumers drain, and recovery needs nobody.

use keelmq_conformance::wire::{Connect, Publish, Version};
use rustix::process::Signal;

use crate::harness::{
    Broker, MIB, Stop, Volume, each, eventually, expect_numbers, message, messages, padded, pairs,
    persistent,
};

fn job(qos: u8, number: usize) -> Publish {
    padded(message("jobs", qos, number), 50_000)
}

async fn start_on(volume: &Volume) -> Broker {
    let broker = Broker::start(&format!("node.data_dir = {:?}", volume.path("data"))).await;
    broker.subscribe_and_leave(persistent(Version::V5, "worker"), "jobs", 2).await;
    broker
}

/// Publishes jobs from `first` on, and returns the number of the one that is refused.
async fn publish_until_refused(broker: &Broker, qos: u8, first: usize) -> usize {
    let mut writer = broker.connect(persistent(Version::V5, "writer")).await;
    for number in first..first + 5000 {
        match writer.try_publish(job(qos, number)).await.unwrap() {
            0 => {}
            0x97 => return number,
            code => panic!("job {number} got {code:#x}"),
        }
    }
    panic!("the volume never filled up");
}

async fn expect_recovery(broker: &Broker, qos: u8, next: usize) {
    let mut writer = broker.client("patient").await;
    eventually("a publish to be taken", async || writer.publish(job(qos, next)).await).await;
}

#[test]
fn a_backlog_that_fills_the_volume_is_refused_until_it_drains() {
    each([1, 2], async |qos| {
        let volume = Volume::new(64 * MIB);
        let broker = start_on(&volume).await;
        let stored = publish_until_refused(&broker, qos, 0).await;
        assert!(stored > 400, "only {stored} jobs fitted");
        broker.logged(&["WARN", "storage.min_free_space"]).await;
        assert_eq!(broker.status().await.dropped_by_cause["disk_full"], 1);

        let mut worker = broker.connect(persistent(Version::V5, "worker")).await;
        expect_numbers(&mut worker, 0..stored).await;
        expect_recovery(&broker, qos, stored).await;
        expect_numbers(&mut worker, stored..stored + 1).await;
    });
}

#[test]
fn consumers_drain_a_volume_that_another_file_has_filled_even_after_a_restart() {
    each(pairs([None, Some(Stop::Term), Some(Stop::Kill)], [1, 2]), async |(stop, qos)| {
        let volume = Volume::new(64 * MIB);
        let mut broker = start_on(&volume).await;
        // More than the reserve, which could not take them all in one checkpoint.
        broker.publish((0..200).map(|number| job(qos, number))).await;
        // Otherwise the file could take the reserve too, as soon as the broker gives that up.
        broker.signal(Signal::STOP);
        volume.fill();
        broker.signal(Signal::CONT);
        let stored = publish_until_refused(&broker, qos, 200).await;
        if let Some(stop) = stop {
            broker.restart(stop).await;
        }
        // The refusal may be that of a large queue, whose shard can notice first.
        broker.status_where(|status| status.low_on_space).await;

        let mut worker = broker.connect(persistent(Version::V5, "worker")).await;
        expect_numbers(&mut worker, 0..stored).await;
        volume.free();
        expect_recovery(&broker, qos, stored).await;
        expect_numbers(&mut worker, stored..stored + 1).await;
    });
}

#[tokio::test]
async fn low_space_refuses_only_what_needs_storing() {
    let mut broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V5, "worker"), "jobs", 2).await;
    broker.publish([message("kept", 1, 0).retain()]).await;
    broker.setup.configure("storage.min_free_space = '1 PiB'");
    broker.restart(Stop::Term).await;

    let mut old = broker.connect(Connect::new(Version::V311, "old")).await;
    old.send(message("jobs", 1, 0).id(1)).await.unwrap();
    assert_eq!(old.expect_closed().await.unwrap(), None);
    let mut writer = broker.client("writer").await;
    assert_eq!(writer.try_publish(message("new", 1, 0).retain()).await.unwrap(), 0x97);

    let mut reader = broker.subscriber(Connect::new(Version::V5, "reader"), "live", 2).await;
    writer.publish_all(messages("live", 2, 0..10)).await.unwrap();
    expect_numbers(&mut reader, 0..10).await;
    // Clearing a retained message makes room.
    writer.publish(Publish::new("kept", "").qos(1).retain()).await.unwrap();
    let status = broker.status().await;
    assert_eq!((status.queued, status.retained, status.low_on_space), (0, 0, true));
}
