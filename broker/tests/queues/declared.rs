//! A `[[queues]]` section declares a queue, whose backlog does not depend on its workers.

use keelmq_conformance::wire::{Connect, Property, Version};
use serde_json::{Value, json};

use crate::harness::{
    Broker, Setup, Stop, each, eventually, expect_numbers, message, messages, padded,
};
use crate::site::{SIZES, Site};
use crate::{GROUP, expect_silence, hold, worker};

const DECLARED: &str = "[[queues]]\ngroup = 'workers'\n";
const NAMED: &str = "[[queues]]\ngroup = 'workers'\nfilter = 'jobs/#'\n";

fn clean(id: &str) -> Connect {
    Connect::new(Version::V5, id).with(Property::ReceiveMaximum(5))
}

async fn queue_where(broker: &Broker, wanted: impl Fn(&Value) -> bool) -> Value {
    eventually("another state of the queue", async || {
        let queue = broker.api::<Value>("queues/workers").await.unwrap_or_default();
        if wanted(&queue) { Ok(queue) } else { Err(queue) }
    })
    .await
}

async fn reload(broker: &mut Broker, toml: &str) {
    broker.setup.configure(toml);
    broker.call("POST", "reload").await;
}

async fn start_with_acl(toml: &str) -> Broker {
    let setup = Setup::new(&format!("auth.acl_file = 'acl'\nauth.allow_anonymous = true\n{toml}"));
    setup.write("acl", "topic write #\npattern read jobs/%c\ntopic read dead/#");
    setup.start().await
}

#[test]
fn the_backlog_outlives_a_clean_worker_and_goes_on_collecting() {
    each(SIZES, async |size| {
        let mut site = Site::start(size, DECLARED).await;
        let mut first = site.node(0).subscriber(clean("first"), GROUP, 1).await;
        site.node(1).publish(messages("jobs/a", 1, 0..50)).await;
        hold(&mut first, 5).await;
        first.disconnect().await.unwrap();
        queue_where(site.node(1), |it| it["members"] == 0 && it["inflight"] == 0).await;
        site.crash().await;
        site.node(0).publish(messages("jobs/a", 1, 50..60)).await;

        let mut next = site.node(1).subscriber(clean("next"), GROUP, 1).await;
        expect_numbers(&mut next, 0..60).await;
        assert_eq!(site.node(0).status().await.dropped, 0);
    });
}

#[test]
fn with_a_filter_it_collects_before_the_first_worker() {
    each(SIZES, async |size| {
        let mut site = Site::start(size, NAMED).await;
        site.node(2).publish(messages("jobs/a", 1, 0..10).chain(messages("else", 1, 0..5))).await;
        site.crash().await;
        site.node(0).publish(messages("jobs/b", 2, 10..20)).await;
        let queue = queue_where(site.node(1), |it| it["depth"] == 20).await;
        assert_eq!((&queue["declared"], &queue["unused_filters"]), (&json!(true), &json!([])));
        expect_numbers(&mut site.node(1).subscriber(clean("w"), GROUP, 1).await, 0..20).await;
    });
}

#[tokio::test]
async fn a_slip_in_the_section_costs_nothing_that_was_queued() {
    let mut broker = Broker::start(NAMED).await;
    broker.publish(messages("jobs/a", 1, 0..20)).await;
    for slip in [NAMED.replace("workers", "wrokers"), NAMED.replace("jobs", "jbos"), String::new()]
    {
        reload(&mut broker, &slip).await;
        // Nor does a worker that comes and goes meanwhile end the backlog.
        let mut passer = broker.subscriber(clean("passer"), GROUP, 1).await;
        hold(&mut passer, 5).await;
        drop(passer);
        queue_where(&broker, |it| it["members"] == 0 && it["inflight"] == 0).await;
        broker.restart(Stop::Kill).await;
    }
    reload(&mut broker, NAMED).await;
    expect_numbers(&mut broker.subscriber(clean("w"), GROUP, 1).await, 0..20).await;
}

#[tokio::test]
async fn an_empty_queue_collects_again_after_a_slip_in_its_group() {
    let mut broker = Broker::start(DECLARED).await;
    drop(broker.subscriber(clean("w"), GROUP, 1).await);
    queue_where(&broker, |it| it["members"] == 0).await;
    reload(&mut broker, &DECLARED.replace("workers", "wrokers")).await;
    broker.publish(messages("jobs/a", 1, 9..10)).await;
    reload(&mut broker, DECLARED).await;
    broker.publish(messages("jobs/a", 1, 0..5)).await;
    expect_numbers(&mut broker.subscriber(clean("w"), GROUP, 1).await, 0..5).await;
}

#[tokio::test]
async fn a_filter_that_the_section_does_not_name_keeps_its_jobs_and_collects_no_more() {
    let broker = Broker::start(NAMED).await;
    for (filter, count) in [("$share/workers/empty", 0), ("$share/workers/other", 2)] {
        let mut member = broker.subscriber(clean("w"), filter, 1).await;
        broker.publish(messages("other", 1, 0..count)).await;
        hold(&mut member, count).await;
    }
    let unused = |it: &Value| it["unused_filters"] == json!(["other"]) && it["inflight"] == 0;
    queue_where(&broker, unused).await;
    broker.publish(messages("other", 1, 2..4)).await;
    assert_eq!(broker.call("GET", "queues/workers").await["depth"], 2);
}

#[tokio::test]
async fn a_qos_2_job_that_ends_with_its_worker_is_listed_and_can_be_sent_back() {
    let broker = Broker::start(DECLARED).await;
    let mut first = broker.subscriber(clean("first"), GROUP, 2).await;
    broker.publish(messages("jobs/a", 2, 0..8)).await;
    hold(&mut first, 5).await;
    drop(first);
    queue_where(&broker, |it| it["dead_letters"] == 5).await;
    let mut next = broker.subscriber(clean("next"), GROUP, 2).await;
    expect_numbers(&mut next, 5..8).await;
    broker.call("POST", "queues/workers/dead-letters/retry").await;
    expect_numbers(&mut next, 0..5).await;
}

#[tokio::test]
async fn jobs_that_no_worker_may_read_are_listed_once_they_would_hold_up_the_rest() {
    let broker = start_with_acl(&format!("{NAMED}dead_letter = 'dead'")).await;
    let mut watcher = broker.subscriber(clean("watcher"), "dead/#", 1).await;
    broker.publish(messages("jobs/w", 1, 0..1).chain(messages("jobs/typo", 1, 0..1500))).await;
    broker.publish(messages("jobs/w", 1, 1..5)).await;
    let mut member = broker.subscriber(worker("w", 100), GROUP, 1).await;
    expect_numbers(&mut member, 0..5).await;
    let kept = |it: &Value| it["blocked"].as_u64().unwrap() + it["dead_letters"].as_u64().unwrap();
    queue_where(&broker, |it| kept(it) == 1500).await;
    expect_silence(&mut watcher).await;
}

#[tokio::test]
async fn strangers_alone_move_nothing_to_the_dead_letters() {
    let broker = start_with_acl(NAMED).await;
    broker.publish(messages("jobs/w", 1, 0..1500)).await;
    let stranger = broker.subscriber(worker("stranger", 100), GROUP, 1).await;
    let queue = queue_where(&broker, |it| it["blocked"].as_u64() >= Some(1024)).await;
    assert_eq!((&queue["depth"], &queue["dead_letters"]), (&json!(1500), &json!(0)));
    stranger.disconnect().await.unwrap();
    broker.call("DELETE", "sessions/stranger").await;
    queue_where(&broker, |it| it["members"] == 0 && it["inflight"] == 0).await;
    expect_numbers(&mut broker.subscriber(worker("w", 100), GROUP, 1).await, 0..1500).await;
}

#[tokio::test]
async fn a_backlog_that_nobody_uses_is_deleted_by_the_operator_alone() {
    let broker = Broker::start(NAMED).await;
    let member = broker.subscriber(clean("typo"), "$share/workers/#", 1).await;
    let delete = async |filter| broker.setup.keelmq(&["queues", "delete", "workers", filter]).await;
    for (filter, why) in [("#", "has members"), ("jobs/#", "[[queues]]"), ("x", "no such filter")] {
        let refusal = String::from_utf8(delete(filter).await.stderr).unwrap();
        assert!(refusal.contains(why), "{refusal}");
    }
    broker.publish(messages("jobs/a", 1, 0..3)).await;
    drop(member);
    queue_where(&broker, |it| it["unused_filters"] == json!(["#"])).await;
    assert_eq!(delete("#").await.stdout, b"Removed: 3.\n");
    broker.publish(messages("jobs/a", 1, 3..4)).await;
    let queue = broker.call("GET", "queues/workers").await;
    assert_eq!((&queue["filters"], &queue["depth"]), (&json!(["jobs/#"]), &json!(4)));
}

#[test]
fn a_member_that_may_not_read_the_jobs_cannot_make_the_queue_drop_them() {
    each([DECLARED, NAMED], async |toml| {
        let broker = start_with_acl(toml).await;
        drop(broker.subscriber(clean("w"), GROUP, 1).await);
        queue_where(&broker, |it| it["members"] == 0).await;
        broker.publish(messages("jobs/w", 1, 0..10)).await;
        let mut stranger = broker.subscriber(clean("stranger"), GROUP, 1).await;
        broker.publish(messages("jobs/w", 1, 10..20)).await;
        queue_where(&broker, |it| it["blocked"] == 20).await;
        expect_numbers(&mut broker.subscriber(clean("w"), GROUP, 1).await, 0..20).await;
        expect_silence(&mut stranger).await;
        assert_eq!(broker.status().await.dropped, 0);
    });
}

#[tokio::test]
async fn a_client_cannot_leave_a_backlog_behind_that_collects_what_it_may_not_read() {
    let broker = start_with_acl(DECLARED).await;
    drop(broker.subscriber(clean("spy"), "$share/workers/#", 1).await);
    queue_where(&broker, |it| it["members"] == 0).await;
    broker.publish([message("secret", 1, 0), message("jobs/spy", 1, 1)]).await;
    assert_eq!(broker.call("GET", "queues/workers").await["depth"], 1);
}

#[test]
fn a_job_that_is_too_large_for_one_member_goes_to_another() {
    let single = format!("{DECLARED}dispatch = 'single'");
    each(["", DECLARED, &single], async |toml| {
        let broker = Broker::start(toml).await;
        let small = worker("small", 5).with(Property::MaximumPacketSize(100));
        let mut small = broker.subscriber(small, GROUP, 1).await;
        if toml.is_empty() {
            broker.subscribe_and_leave(worker("large", 5), GROUP, 1).await;
        }
        broker.publish([padded(message("jobs/a", 1, 0), 500), message("jobs/a", 1, 1)]).await;
        expect_numbers(&mut small, 1..2).await;
        broker.publish([message("jobs/a", 1, 2)]).await;
        expect_numbers(&mut small, 2..3).await;
        expect_numbers(&mut broker.subscriber(worker("large", 5), GROUP, 1).await, 0..1).await;
        assert_eq!(broker.status().await.dropped, 0);
    });
}
