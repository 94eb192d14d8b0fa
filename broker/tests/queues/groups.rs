//! A shared subscription as a work queue.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_conformance::wire::{Connect, Property, Version};

use crate::harness::{
    Broker, MIB, Stop, VERSIONS, each, expect_numbers, message, messages, number, padded, pairs,
    persistent,
};
use crate::site::{SIZES, Site};
use crate::{GROUP, expect_silence, hold, numbers, worker};

fn policy(settings: &str) -> String {
    format!("[[queues]]\ngroup = 'workers'\n{settings}")
}

#[test]
fn the_one_member_that_returns_gets_the_whole_backlog() {
    each(pairs(VERSIONS, 1..=2), async |(version, qos)| {
        let mut broker = Broker::start("").await;
        for id in ["a", "b", "c"] {
            broker.subscribe_and_leave(persistent(version, id), GROUP, qos).await;
        }
        broker.publish(messages("jobs", qos, 0..300)).await;
        broker.restart(Stop::Kill).await;
        let mut member = broker.connect(persistent(version, "b")).await;
        expect_numbers(&mut member, 0..300).await;
        broker.expect_no_more(&mut member, "jobs", qos).await;
    });
}

#[test]
fn no_job_is_lost_or_done_twice_at_qos_2_when_nodes_die_under_their_members() {
    each(SIZES, async |size| {
        let mut site = Site::start(size, "").await;
        site.node(0).subscribe_and_leave(worker("a", 5), GROUP, 2).await;
        site.node(1).subscribe_and_leave(worker("b", 5), GROUP, 2).await;
        let mut done = BTreeSet::new();
        for round in 0..3 {
            site.node(2).publish(messages("jobs", 2, round * 40..round * 40 + 40)).await;
            let mut a = site.node(0).connect(worker("a", 5)).await;
            let begun = hold(&mut a, 5).await;
            site.crash().await;
            drop(a);

            let mut b = site.node(0).connect(worker("b", 5)).await;
            let others = b.receive_many(35).await.unwrap();
            expect_silence(&mut b).await;
            b.disconnect().await.unwrap();
            let mut a = site.node(1).connect(worker("a", 5)).await;
            let resumed = a.receive_many(5).await.unwrap();
            a.disconnect().await.unwrap();
            for (first, again) in begun.iter().zip(&resumed) {
                assert_eq!((first.id, number(first), true), (again.id, number(again), again.dup));
            }
            assert!(others.iter().chain(&resumed).all(|job| done.insert(number(job))));
        }
        assert_eq!(done, (0..120).collect());
    });
}

#[test]
fn what_a_dead_member_held_at_qos_1_goes_to_another() {
    each(SIZES, async |size| {
        let mut site = Site::start(size, "").await;
        site.node(0).subscribe_and_leave(worker("keeper", 1), GROUP, 1).await;
        let clean = |id| Connect::new(Version::V5, id).with(Property::ReceiveMaximum(4));
        for (first, second) in [(worker("a", 4), clean("b")), (clean("c"), worker("d", 4))] {
            let mut dying = site.node(1).subscriber(first, GROUP, 1).await;
            site.node(0).publish(messages("jobs", 1, 0..10)).await;
            let held = hold(&mut dying, 4).await;
            // Out of order, which frees room for the fifth.
            dying.acknowledge(&held[2]).await.unwrap();
            assert_eq!(numbers(&hold(&mut dying, 1).await), [4]);
            let mut other = site.node(2).subscriber(second, GROUP, 1).await;
            expect_numbers(&mut other, 5..10).await;
            drop(dying);
            assert_eq!(numbers(&other.receive_many(4).await.unwrap()), [0, 1, 3, 4]);
            site.node(0).expect_no_more(&mut other, "jobs", 1).await;
            other.disconnect().await.unwrap();
        }

        let mut stranded = site.node(0).subscriber(clean("e"), GROUP, 1).await;
        site.node(1).publish(messages("jobs", 1, 0..4)).await;
        hold(&mut stranded, 4).await;
        site.crash().await;
        expect_numbers(&mut site.node(1).connect(worker("keeper", 1)).await, 0..4).await;
    });
}

#[tokio::test]
async fn a_slow_member_holds_only_its_window() {
    let broker = Broker::start("").await;
    let mut slow = broker.subscriber(worker("slow", 1), GROUP, 1).await;
    let mut quick = broker.subscriber(worker("quick", 8), GROUP, 1).await;
    broker.publish(messages("jobs", 1, 0..200)).await;
    let mut done = BTreeSet::from_iter(numbers(&quick.receive_many(199).await.unwrap()));
    done.extend(numbers(&hold(&mut slow, 1).await));
    assert_eq!(done, (0..200).collect());
}

#[tokio::test]
async fn a_member_at_qos_0_takes_from_the_backlog_among_its_other_subscriptions() {
    let broker = Broker::start("").await;
    broker.subscribe_and_leave(worker("keeper", 1), GROUP, 1).await;
    broker.publish(messages("jobs", 1, 0..3000)).await;
    let mut member = broker.subscriber(Connect::new(Version::V311, "clean"), "news", 1).await;
    broker.publish(messages("news", 1, 7000..7003)).await;
    let news = hold(&mut member, 3).await;
    member.subscribe(GROUP, 0).await.unwrap();
    expect_numbers(&mut member, 0..3000).await;
    for message in &news {
        member.acknowledge(message).await.unwrap();
    }
    member.disconnect().await.unwrap();
    broker.expect_no_more(&mut broker.connect(worker("keeper", 1)).await, "jobs", 1).await;
}

#[tokio::test]
async fn a_job_and_a_replay_keep_their_retain_flag_only_as_published() {
    const AS_PUBLISHED: u8 = 0x08;
    let broker = Broker::start("[[streams]]\nname = 's'\nfilter = 'jobs/#'").await;
    for (index, (filter, options)) in
        pairs([GROUP, "$replay/0s/jobs/#"], [1, 1 | AS_PUBLISHED]).into_iter().enumerate()
    {
        let filter = filter.replace("#", &index.to_string());
        let mut client = broker.subscriber(worker(&index.to_string(), 1), &filter, options).await;
        broker.publish([message(&format!("jobs/{index}"), 1, 0).retain()]).await;
        assert_eq!(client.receive().await.unwrap().retain, options != 1, "{filter}");
    }
}

#[tokio::test]
async fn the_backlog_ends_with_its_last_member() {
    let broker = Broker::start("").await;
    broker.subscribe_and_leave(worker("a", 1), GROUP, 1).await;
    broker.publish(messages("jobs", 1, 0..5)).await;
    broker.connect(Connect::new(Version::V5, "a")).await;
    broker.status_where(|it| it.dropped_by_cause.get("session_ended") == Some(&5)).await;
    assert_eq!(broker.client("p").await.try_publish(message("jobs", 1, 5)).await.unwrap(), 0x10);
    let mut member = broker.subscriber(worker("a", 1), GROUP, 1).await;
    broker.expect_no_more(&mut member, "jobs", 1).await;
}

#[tokio::test]
async fn sticky_keeps_each_topic_with_one_member_and_in_order() {
    let broker = Broker::start(&policy("dispatch = 'sticky'")).await;
    let mut a = broker.subscriber(worker("a", 200), GROUP, 1).await;
    let mut b = broker.subscriber(worker("b", 200), GROUP, 1).await;
    let jobs =
        |range: std::ops::Range<usize>| range.map(|n| message(&format!("jobs/{}", n % 20), 1, n));
    broker.publish(jobs(0..100)).await;
    let (mut of_a, mut of_b) = (Vec::new(), Vec::new());
    while of_a.len() + of_b.len() < 100 {
        tokio::select! {
            job = a.expect_publish() => of_a.push(job.unwrap()),
            job = b.expect_publish() => of_b.push(job.unwrap()),
        }
    }
    let topics = |jobs: &[_]| BTreeSet::from_iter(numbers(jobs).iter().map(|n| n % 20));
    assert!(!of_a.is_empty() && !of_b.is_empty() && topics(&of_a).is_disjoint(&topics(&of_b)));

    // What `a` has left unacknowledged comes before anything newer on its topics.
    drop(a);
    broker.publish(jobs(100..200)).await;
    of_b.extend(hold(&mut b, 100 + of_a.len()).await);
    let mut by_topic = BTreeMap::<_, Vec<_>>::new();
    numbers(&of_b).into_iter().for_each(|n| by_topic.entry(n % 20).or_default().push(n));
    assert!(by_topic.values().all(|jobs| jobs.len() == 10 && jobs.is_sorted()), "{by_topic:?}");
}

#[test]
fn a_single_member_is_active_and_the_next_takes_over_in_order() {
    each(SIZES, async |size| {
        let site = Site::start(size, &policy("dispatch = 'single'")).await;
        // A policy gives even a group of clean sessions a backlog.
        let member = |id| Connect::new(Version::V5, id).with(Property::ReceiveMaximum(5));
        let mut active = site.node(0).subscriber(member("z"), GROUP, 1).await;
        let mut standby = site.node(1).subscriber(member("a"), GROUP, 1).await;
        site.node(2).publish(messages("jobs", 1, 0..50)).await;
        expect_numbers(&mut active, 0..20).await;
        hold(&mut active, 5).await;
        expect_silence(&mut standby).await;
        drop(active);
        let mut late = site.node(0).subscriber(member("z"), GROUP, 1).await;
        expect_numbers(&mut standby, 20..50).await;
        expect_silence(&mut late).await;
    });
}

#[test]
fn a_member_that_does_not_acknowledge_in_time_is_disconnected() {
    each(SIZES, async |size| {
        let site = Site::start(size, &policy("ack_timeout = '4s'")).await;
        let mut stuck = site.node(0).subscriber(worker("stuck", 1), GROUP, 1).await;
        site.node(0).publish(messages("jobs", 1, 0..1)).await;
        hold(&mut stuck, 1).await;
        let mut other = site.node(1).subscriber(worker("other", 1), GROUP, 1).await;
        let reason = stuck.expect_closed().await.unwrap().unwrap();
        assert_eq!(reason.code, 0x98);
        assert!(reason.properties.reason_string().unwrap().contains("queues.ack_timeout"));
        expect_numbers(&mut other, 0..1).await;
        other.expect_silence(std::time::Duration::from_millis(5500)).await.unwrap();
    });
}

#[test]
fn a_group_is_held_to_the_quota_of_a_session() {
    let policies = [("drop-oldest", 5..15), ("drop-newest", 0..10), ("reject", 0..10)];
    each(policies, async |(overflow, kept)| {
        let toml = format!("limits.max_queue_messages = 10\nlimits.queue_overflow = '{overflow}'");
        let broker = Broker::start(&toml).await;
        broker.subscribe_and_leave(worker("a", 3), GROUP, 1).await;
        let mut publisher = broker.client("p").await;
        for index in 0..15 {
            let is_refused = overflow == "reject" && index >= 10;
            let reason = publisher.try_publish(message("jobs", 1, index)).await.unwrap();
            assert_eq!(reason, if is_refused { 0x97 } else { 0 });
        }
        broker.status_where(|status| status.dropped == 5).await;
        expect_numbers(&mut broker.connect(worker("a", 3)).await, kept).await;
    });
}

#[tokio::test]
async fn backlogs_history_and_delayed_messages_stay_on_disk() {
    const COUNT: usize = 2500;
    let broker = Broker::start("[[streams]]\nname = 's'\nfilter = 'jobs/#'").await;
    broker.subscribe_and_leave(worker("a", 50), GROUP, 1).await;
    let large = |topic| messages(topic, 1, 0..COUNT).map(|it| padded(it, 48 << 10));
    broker.publish(large("jobs").chain(large("$delayed/3600/later"))).await;
    expect_numbers(&mut broker.connect(worker("a", 50)).await, 0..COUNT).await;
    let reader = Connect::new(Version::V5, "reader");
    expect_numbers(&mut broker.subscriber(reader, "$replay/earliest/#", 1).await, 0..COUNT).await;
    // The three hold 117 MiB each.
    assert!(broker.peak_rss_bytes() < 200 * MIB, "{} MiB", broker.peak_rss_bytes() / MIB);
}
