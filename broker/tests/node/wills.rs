//! Wills, at a takeover and at a crash.

use keelmq_conformance::wire::{Connect, Property, Publish, Version, Will};

use crate::harness::{Broker, Stop, VERSIONS, each, pairs, persistent};

fn device(version: Version, stays: bool) -> Connect {
    if stays { persistent(version, "device") } else { Connect::new(version, "device") }
}

#[test]
fn a_takeover_closes_the_old_connection_and_sends_its_will_once() {
    each(VERSIONS, async |version| {
        let broker = Broker::start("").await;
        let live = broker.subscriber(Connect::new(Version::V5, "live"), "will", 2).await;
        let stored = broker.subscriber(persistent(Version::V5, "stored"), "will", 2).await;
        let mut watchers = [live, stored];
        for (old_stays, new_stays) in pairs([false, true], [false, true]) {
            let will = Will::new("will", "gone").qos(2);
            let mut old = broker.connect(device(version, old_stays).will(will)).await;
            let mut new = broker.connect(device(version, new_stays)).await;
            let code = old.expect_closed().await.unwrap().map(|reason| reason.code);
            assert_eq!(code, (version == Version::V5).then_some(0x8E));
            new.publish(Publish::new("will", "back").qos(2)).await.unwrap();
            new.disconnect().await.unwrap();
            for watcher in &mut watchers {
                assert_eq!(watcher.receive().await.unwrap().text(), "gone");
                assert_eq!(watcher.receive().await.unwrap().text(), "back");
            }
        }
    });
}

#[test]
fn a_retained_will_replaces_online_when_broker_and_device_die_together() {
    each(pairs(VERSIONS, [false, true]), async |(version, stays)| {
        let mut broker = Broker::start("").await;
        broker.subscribe_and_leave(persistent(Version::V5, "history"), "state", 1).await;
        let will = Will::new("state", "offline").qos(1).retain();
        let mut client = broker.connect(device(version, stays).will(will)).await;
        client.publish(Publish::new("state", "online").qos(1).retain()).await.unwrap();
        broker.restart(Stop::Kill).await;
        broker.session_where("history", |session| session.queued == 2).await;
        broker.restart(Stop::Kill).await;

        let mut late = broker.subscriber(Connect::new(Version::V5, "late"), "state", 1).await;
        let state = late.receive().await.unwrap();
        assert_eq!((&*state.text(), state.retain), ("offline", true));
        let mut history = broker.connect(persistent(Version::V5, "history")).await;
        assert_eq!(history.receive().await.unwrap().text(), "online");
        assert_eq!(history.receive().await.unwrap().text(), "offline");
        broker.expect_no_more(&mut history, "state", 1).await;
    });
}

#[test]
fn a_device_that_returns_at_once_after_a_restart_ends_up_online() {
    each(pairs(Stop::BOTH, [false, true]), async |(stop, stays)| {
        let mut broker = Broker::start("").await;
        let will = Will::new("state", "offline").qos(1).retain();
        let connect = device(Version::V311, stays).will(will);
        let _before = broker.connect(connect.clone()).await;
        broker.restart(stop).await;
        let mut after = broker.connect(connect).await;
        after.publish(Publish::new("state", "online").qos(1).retain()).await.unwrap();
        let mut late = broker.subscriber(Connect::new(Version::V5, "late"), "state", 1).await;
        assert_eq!(late.receive().await.unwrap().text(), "online");
        broker.expect_no_more(&mut late, "state", 1).await;
    });
}

#[test]
fn a_delayed_will_outlives_the_broker_and_a_discarded_one_does_not() {
    each(Stop::BOTH, async |stop| {
        let mut broker = Broker::start("").await;
        broker.subscribe_and_leave(persistent(Version::V5, "watcher"), "will", 1).await;
        let will = |text| Will::new("will", text).qos(1);
        let polite = Connect::new(Version::V5, "polite").will(will("polite"));
        broker.connect(polite).await.disconnect().await.unwrap();
        let delayed = will("delayed").with(Property::WillDelay(2));
        let delayed = broker.connect(persistent(Version::V5, "delayed").will(delayed)).await;
        delayed.hang_up().await.unwrap();
        broker.restart(stop).await;
        let mut watcher = broker.connect(persistent(Version::V5, "watcher")).await;
        assert_eq!(watcher.receive().await.unwrap().text(), "delayed");
        broker.expect_no_more(&mut watcher, "will", 1).await;
    });
}
