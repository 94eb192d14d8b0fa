//! Delayed messages, a group's backlog and a stream, each far larger than the broker's memory.
//!
//! `KEELMQ_SOAK_MESSAGES` replaces the million.

use std::time::{Duration, Instant};

use keelmq_conformance::wire::{Connect, Version};

use crate::harness::{
    Broker, MIB, PRELOAD_FAKETIME, Stop, expect_numbers, messages, number, padded, persistent,
};

const STEPS: usize = 4;

fn count() -> usize {
    std::env::var("KEELMQ_SOAK_MESSAGES").map_or(1_000_000, |it| it.parse().unwrap())
}

fn session(id: &str) -> Connect {
    persistent(Version::V5, id).keep_alive(0)
}

/// Publishes 1,000 bytes in each message, and then kills the broker and starts it again.
async fn fill(broker: &mut Broker, topic: &str) {
    // Only one client's delayed messages keep their order.
    let (mut publisher, mut peaks) = (broker.client("publisher").await, Vec::new());
    for step in 0..STEPS {
        let numbers = step * count() / STEPS..(step + 1) * count() / STEPS;
        let all = messages(topic, 1, numbers).map(|it| padded(it, 1000));
        publisher.publish_all(all).await.unwrap();
        peaks.push(broker.peak_rss_bytes() / MIB);
    }
    println!("stored {} MiB, with peaks of {peaks:?} MiB", broker.disk_bytes() / MIB);
    assert!(peaks[STEPS - 1] < (peaks[0] + 48).min(250));
    let started = Instant::now();
    broker.restart(Stop::Kill).await;
    broker.client("first").await;
    println!("restarted in {:.2?}", started.elapsed());
    assert!(started.elapsed() < Duration::from_secs(3));
}

fn assert_light(broker: &Broker, started: Instant) {
    let peak = broker.peak_rss_bytes() / MIB;
    println!("drained in {:.1?}, with a peak of {peak} MiB", started.elapsed());
    assert!(peak < 250);
}

#[tokio::test]
async fn a_million_delayed_messages_wait_on_disk_and_fall_due_at_once() {
    let mut broker = Broker::start("").await;
    broker.subscribe_and_leave(session("reader"), "later", 1).await;
    fill(&mut broker, "$delayed/3600/later").await;
    assert_eq!(broker.call("GET", "delayed?limit=1").await["pending"], count());

    // The wall clock says that it has been down for two hours.
    broker.stop(Stop::Term).await;
    let later =
        [PRELOAD_FAKETIME, "FAKETIME=+2h", "FAKETIME_DONT_FAKE_MONOTONIC=1"].map(Into::into);
    broker.setup.launcher = later.into();
    broker.resume().await;
    let started = Instant::now();
    expect_numbers(&mut broker.connect(session("reader")).await, 0..count()).await;
    assert_eq!(broker.call("GET", "delayed").await["pending"], 0);
    assert_light(&broker, started);
}

#[tokio::test]
async fn four_members_work_off_a_million_jobs_in_flat_memory() {
    const MEMBERS: [&str; 4] = ["a", "b", "c", "d"];
    let mut broker = Broker::start("").await;
    for id in MEMBERS {
        broker.subscribe_and_leave(session(id), "$share/workers/jobs", 1).await;
    }
    fill(&mut broker, "jobs").await;

    let (done, mut results) = tokio::sync::mpsc::unbounded_channel();
    let (started, mut members) = (Instant::now(), tokio::task::JoinSet::new());
    for id in MEMBERS {
        let (mut member, done) = (broker.connect(session(id)).await, done.clone());
        let report = move |job| done.send(number(&job)).unwrap();
        members.spawn(async move { member.receive_each(usize::MAX, report).await.unwrap() });
    }
    drop(done);
    let mut is_done = vec![false; count()];
    for _ in 0..count() {
        let job = results.recv().await.expect("a member is left");
        assert!(!std::mem::replace(&mut is_done[job], true), "job {job} came twice");
    }
    assert_light(&broker, started);
}

#[tokio::test]
async fn two_readers_replay_a_million_messages_in_flat_memory() {
    let stream = "[[streams]]\nname = 's'\nfilter = 'history'";
    let mut broker = Broker::start(stream).await;
    fill(&mut broker, "history").await;
    let read = async |connect| {
        let mut reader = broker.subscriber(connect, "$replay/earliest/history", 1).await;
        expect_numbers(&mut reader, 0..count()).await;
    };
    let started = Instant::now();
    tokio::join!(read(session("kept")), read(Connect::new(Version::V5, "clean").keep_alive(0)));
    assert_light(&broker, started);
}
