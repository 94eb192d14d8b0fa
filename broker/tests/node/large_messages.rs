//! A message of the largest size is kept once, however many sessions and shards it is for.

use keelmq_conformance::wire::{Publish, Version};

use crate::harness::{Broker, MIB, Stop, Volume, each, files, message, padded, persistent};

fn firmware() -> Publish {
    padded(message("firmware", 1, 0), 16 * MIB as usize - 100)
}

fn assert_one_copy(broker: &Broker) {
    let peak = broker.peak_rss_bytes() - (broker.rss_bytes() - broker.private_bytes());
    assert!(peak < 150 * MIB, "it took {} MiB of memory", peak / MIB);
    let mut files = files(&broker.setup.data_dir());
    files.retain(|path, _| !path.ends_with("reserve"));
    let stored: u64 = files.values().map(|(bytes, _)| bytes).sum();
    assert!(stored < 80 * MIB, "it took {} MiB of disk", stored / MIB);
}

#[test]
fn a_publish_to_every_shard_is_stored_once_on_a_small_volume_too() {
    each(Stop::BOTH, async |stop| {
        let volume = Volume::new(512 * MIB);
        let mut broker = Broker::start(&format!("node.data_dir = {:?}", volume.path("data"))).await;
        for device in 0..300 {
            let session = persistent(Version::V5, &format!("device-{device}"));
            broker.subscribe_and_leave(session, "firmware", 1).await;
        }
        broker.publish([firmware()]).await;
        assert_one_copy(&broker);
        broker.restart(stop).await;
        broker.publish([message("firmware", 1, 1)]).await;
        assert_eq!(broker.status().await.queued, 600);
        for id in ["device-0", "device-299"] {
            let mut device = broker.connect(persistent(Version::V5, id)).await;
            assert!(device.receive().await.unwrap().payload == firmware().payload);
        }
        assert_one_copy(&broker);
    });
}

#[tokio::test]
async fn persistent_sessions_that_read_a_retained_message_share_it() {
    let mut broker = Broker::start("").await;
    broker.publish([firmware().retain()]).await;
    broker.restart(Stop::Term).await;
    let mut devices = Vec::new();
    for device in 0..50 {
        let session = persistent(Version::V5, &format!("device-{device}"));
        devices.push(broker.subscriber(session, "firmware", 1).await);
    }
    broker.status_where(|status| status.queued == 50).await;
    let payload = firmware().payload;
    for device in &mut devices {
        assert!(device.receive().await.unwrap().payload == payload);
    }
    assert_one_copy(&broker);
}
