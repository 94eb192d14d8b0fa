//! The broker under libfaketime: a wall clock that is wrong or steps, and time that races.

use std::time::{Duration, SystemTime};

use keelmq_conformance::wire::{Connect, Packet, Property, Publish, Version, Will};

use crate::harness::{Broker, PRELOAD_FAKETIME, Setup, Stop, VERSIONS, each, pairs, persistent};

const HOUR: i64 = 3600;
const OFFSET_FILE: &str = "faketime";

fn under_faketime(toml: &str, variables: &[&str]) -> Setup {
    let mut setup = Setup::new(toml);
    let file = format!("FAKETIME_TIMESTAMP_FILE={}", setup.path(OFFSET_FILE).display());
    setup.launcher = [PRELOAD_FAKETIME, &*file].iter().chain(variables).map(Into::into).collect();
    setup
}

/// A broker whose wall clock follows [`set_clock`].
async fn adjustable() -> Broker {
    let setup = under_faketime("", &["FAKETIME_NO_CACHE=1", "FAKETIME_DONT_FAKE_MONOTONIC=1"]);
    setup.write(OFFSET_FILE, "+0");
    setup.start().await
}

fn set_clock(broker: &Broker, offset_seconds: i64) {
    broker.setup.write(OFFSET_FILE, format!("{offset_seconds:+}"));
}

/// Provokes a log line, whose timestamp shows what the broker takes for the date.
async fn assert_clock_is_off_by(broker: &Broker, offset_seconds: i64) {
    let id = format!("witness{offset_seconds:+}s");
    broker.client(&id).await.send(vec![0, 0]).await.unwrap();
    let line = broker.logged(&[&id]).await;
    let logged = humantime::parse_rfc3339(line.fields["timestamp"].as_str().unwrap()).unwrap();
    let seconds = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
    let offset = seconds(logged) as i64 - seconds(SystemTime::now()) as i64;
    assert!(offset.abs_diff(offset_seconds) < 100, "the clock is off by {offset} s");
}

/// Leaves a session, a queued message, a retained one and a delayed will, each with ten minutes to go.
async fn start_timers(broker: &Broker) {
    broker.subscribe_and_leave(persistent(Version::V5, "watcher"), "will", 1).await;
    let will = Will::new("will", "gone").qos(1).with(Property::WillDelay(600));
    let sleeper = Connect::new(Version::V5, "sleeper").persistent(600).will(will);
    broker.subscriber(sleeper, "timed", 1).await.hang_up().await.unwrap();
    broker.session_where("sleeper", |session| !session.connected).await;
    let timed = Publish::new("timed", "x").qos(1).retain().with(Property::MessageExpiry(600));
    broker.publish([timed]).await;
}

async fn assert_timers_run(broker: &Broker) {
    let mut late = broker.subscriber(Connect::new(Version::V5, "late"), "timed", 1).await;
    let left = late.receive().await.unwrap().properties.message_expiry().unwrap();
    assert!((400..=600).contains(&left), "{left} s are left");
    assert_eq!(broker.session("sleeper").await.unwrap().queued, 1);
    assert_eq!(broker.session("watcher").await.unwrap().queued, 0);
}

#[test]
fn a_step_of_the_wall_clock_times_nobody_out() {
    each(pairs([HOUR, -HOUR], Stop::BOTH), async |(step, stop)| {
        let mut broker = adjustable().await;
        start_timers(&broker).await;
        let mut quiet = broker.connect(Connect::new(Version::V5, "quiet").keep_alive(100)).await;
        set_clock(&broker, step);
        assert_clock_is_off_by(&broker, step).await;

        // Timeouts still work, and have had their turn by the time this one is over.
        let mut dead = broker.connect(Connect::new(Version::V5, "dead").keep_alive(2)).await;
        assert_eq!(dead.expect_closed().await.unwrap().unwrap().code, 0x8D);
        quiet.ping().await.unwrap();
        assert_timers_run(&broker).await;

        broker.restart(stop).await;
        assert_timers_run(&broker).await;
    });
}

#[test]
fn a_start_with_a_date_years_back_expires_nothing() {
    const YEARS_BACK: i64 = -20 * 365 * 24 * HOUR;
    each(Stop::BOTH, async |stop| {
        let mut broker = adjustable().await;
        start_timers(&broker).await;
        for offset in [YEARS_BACK, 0] {
            broker.stop(stop).await;
            set_clock(&broker, offset);
            broker.resume().await;
            assert_clock_is_off_by(&broker, offset).await;
            assert_timers_run(&broker).await;
            broker.publish([Publish::new("written/meanwhile", "x").qos(1).retain()]).await;
        }
    });
}

#[test]
fn time_that_the_broker_was_down_counts() {
    each(Stop::BOTH, async |stop| {
        let mut broker = adjustable().await;
        start_timers(&broker).await;
        broker.stop(stop).await;
        set_clock(&broker, HOUR);
        broker.resume().await;
        let mut late = broker.subscriber(Connect::new(Version::V5, "late"), "timed", 1).await;
        broker.expect_no_more(&mut late, "timed", 1).await;
        let sleeper = broker.connect(persistent(Version::V5, "sleeper")).await;
        assert!(!sleeper.connack.session_present);
        let mut watcher = broker.connect(persistent(Version::V5, "watcher")).await;
        assert_eq!(watcher.receive().await.unwrap().text(), "gone");
    });
}

#[tokio::test]
async fn a_qos_2_id_is_remembered_through_a_long_absence() {
    let mut broker = adjustable().await;
    broker.subscribe_and_leave(persistent(Version::V311, "reader"), "once", 2).await;
    let once = Publish::new("once", "only").qos(2).id(7);
    for (days, copy) in [(400, once.clone()), (800, once.dup())] {
        let mut writer = broker.connect(persistent(Version::V311, "writer")).await;
        writer.send(copy).await.unwrap();
        writer.expect_pubrec(7).await.unwrap();
        broker.stop(Stop::Kill).await;
        set_clock(&broker, days * 24 * HOUR);
        broker.resume().await;
    }
    let mut reader = broker.connect(persistent(Version::V311, "reader")).await;
    assert_eq!(reader.receive().await.unwrap().text(), "only");
    broker.expect_no_more(&mut reader, "once", 2).await;
}

#[tokio::test]
async fn a_message_is_not_resent_while_its_ack_is_withheld_for_a_minute() {
    let setup = under_faketime("limits.connect_timeout = '1h'", &[]);
    setup.write(OFFSET_FILE, "+0 x20");
    let broker = setup.start().await;
    let mut holders = Vec::new();
    for ((version, qos), stays) in pairs(pairs(VERSIONS, [1, 2]), [false, true]) {
        let id = format!("{version:?}-{qos}-{stays}");
        let connect = if stays { persistent(version, &id) } else { Connect::new(version, id) };
        holders.push(broker.subscriber(connect.keep_alive(0), "held", qos).await);
    }
    broker.publish([Publish::new("held", "x").qos(2)]).await;
    for holder in &mut holders {
        holder.expect_publish().await.unwrap();
    }

    // This keep alive runs out after a minute of the broker's time.
    let mut hourglass = broker.connect(Connect::new(Version::V5, "glass").keep_alive(40)).await;
    let mut is_over = false;
    for _ in 0..300 {
        is_over = hourglass.recv_within(Duration::from_millis(200)).await.unwrap().is_some();
        for holder in &mut holders {
            holder.send(Packet::Pingreq).await.unwrap();
            assert_eq!(holder.recv().await.unwrap(), Packet::Pingresp);
        }
        if is_over {
            break;
        }
    }
    assert!(is_over, "the broker's minute never ended");
}
