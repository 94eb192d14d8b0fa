//! What a group gives up on.

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Ack, Packet, Property, Publish, Version};

use crate::harness::{Broker, each, expect_numbers, message, messages, number, persistent};
use crate::site::{SIZES, Site};
use crate::{GROUP, expect_silence, hold, numbers, worker};

pub const POLICY: &str =
    "[[queues]]\ngroup = 'workers'\nmax_deliveries = 3\ndead_letter = 'dead'\n";

pub async fn refuse(member: &mut Client, job: &Publish) {
    let refusal = if job.qos == 1 { Packet::Puback } else { Packet::Pubrec };
    member.send(refusal(Ack::new(job.id).reason(0x80))).await.unwrap();
}

async fn expect_letter(undertaker: &mut Client, of: usize, reason: &str, count: &str) -> Publish {
    let letter = undertaker.receive().await.unwrap();
    assert_eq!((&*letter.topic, number(&letter)), ("dead/jobs/a", of));
    let expected = [
        ("dead-letter-reason", reason),
        ("dead-letter-count", count),
        ("dead-letter-group", "workers"),
    ];
    assert!(letter.properties.user().ends_with(&expected), "{letter:?}");
    letter
}

#[test]
fn a_poison_message_is_dead_lettered_and_its_count_outlives_crashes() {
    each(SIZES, async |size| {
        let mut site = Site::start(size, POLICY).await;
        site.node(0).subscribe_and_leave(persistent(Version::V5, "undertaker"), "dead/#", 2).await;
        site.node(1).subscribe_and_leave(worker("w", 1), GROUP, 1).await;
        let poison = message("jobs/a", 1, 0).with(Property::user("order", "7"));
        site.node(2).publish([poison].into_iter().chain(messages("jobs/a", 1, 1..5))).await;
        for attempt in 0..3 {
            let mut member = site.node(attempt).connect(worker("w", 1)).await;
            assert_eq!(numbers(&hold(&mut member, 1).await), [0]);
            site.crash().await;
        }
        expect_numbers(&mut site.node(0).connect(worker("w", 1)).await, 1..5).await;
        let mut undertaker = site.node(1).connect(persistent(Version::V5, "undertaker")).await;
        let letter = expect_letter(&mut undertaker, 0, "max_deliveries", "3").await;
        assert_eq!(letter.properties.user()[0], ("order", "7"));
        site.node(0).expect_no_more(&mut undertaker, "dead/end", 1).await;
    });
}

#[test]
fn the_messages_that_share_a_window_with_poison_are_not_given_up_with_it() {
    each(["spread", "sticky", "single"], async |dispatch| {
        let broker = Broker::start(&format!("{POLICY}dispatch = '{dispatch}'")).await;
        broker.subscribe_and_leave(persistent(Version::V5, "u"), "dead/#", 1).await;
        broker.subscribe_and_leave(worker("w", 100), GROUP, 1).await;
        broker.publish(messages("jobs/a", 1, 0..30)).await;
        for held in [30, 30, 1] {
            let mut member = broker.connect(worker("w", 100)).await;
            assert_eq!(numbers(&hold(&mut member, held).await), Vec::from_iter(0..held));
            expect_silence(&mut member).await;
        }
        expect_numbers(&mut broker.connect(worker("w", 100)).await, 1..30).await;
        let mut undertaker = broker.connect(persistent(Version::V5, "u")).await;
        expect_letter(&mut undertaker, 0, "max_deliveries", "3").await;
        broker.expect_no_more(&mut undertaker, "dead/end", 1).await;
    });
}

#[tokio::test]
async fn new_jobs_pass_one_that_is_held_on_its_last_try() {
    let broker = Broker::start(POLICY).await;
    broker.subscribe_and_leave(worker("w", 100), GROUP, 1).await;
    broker.publish(messages("jobs/a", 1, 0..2)).await;
    for _ in 0..2 {
        hold(&mut broker.connect(worker("w", 100)).await, 2).await;
    }
    let mut member = broker.connect(worker("w", 100)).await;
    assert_eq!(numbers(&hold(&mut member, 1).await), [0]);
    broker.publish(messages("jobs/a", 1, 2..20)).await;
    expect_numbers(&mut member, 2..20).await;
}

#[test]
fn a_negative_acknowledgement_makes_a_dead_letter_at_once() {
    each(1..=2, async |qos| {
        let broker = Broker::start(POLICY).await;
        let mut undertaker = broker.subscriber(persistent(Version::V5, "u"), "dead/#", 2).await;
        let mut member = broker.subscriber(worker("w", 1), GROUP, qos).await;
        broker.publish([message("jobs/a", qos, 0).retain()]).await;
        let job = member.expect_publish().await.unwrap();
        let mut other = broker.subscriber(worker("other", 1), GROUP, qos).await;
        refuse(&mut member, &job).await;
        assert_eq!(expect_letter(&mut undertaker, 0, "refused", "1").await.qos, qos);
        expect_silence(&mut other).await;
        assert_eq!(broker.status().await.retained, 1);
    });
}

#[tokio::test]
async fn expiry_overflow_and_size_make_dead_letters() {
    let broker = Broker::start(&format!("limits.max_queue_messages = 2\n{POLICY}")).await;
    let mut undertaker = broker.client("undertaker").await;
    undertaker.subscribe("dead/#", 1).await.unwrap();
    broker.subscribe_and_leave(worker("w", 1), GROUP, 1).await;
    let fleeting = message("jobs/a", 1, 1).with(Property::MessageExpiry(2));
    let large = crate::harness::padded(message("jobs/a", 1, 2), 500);
    broker.publish([message("jobs/a", 1, 0), fleeting, large]).await;
    expect_letter(&mut undertaker, 0, "overflow", "0").await;
    let expired = expect_letter(&mut undertaker, 1, "expired", "0").await;
    assert_eq!(expired.properties.message_expiry(), None);
    let _small = broker.connect(worker("w", 1).with(Property::MaximumPacketSize(200))).await;
    expect_letter(&mut undertaker, 2, "too_large", "0").await;
}

#[tokio::test]
async fn dead_letters_do_not_go_round() {
    let broker = Broker::start(&format!("{POLICY}{}", POLICY.replace("workers", "others"))).await;
    let mut watcher = broker.client("watcher").await;
    watcher.subscribe("dead/#", 1).await.unwrap();
    let mut own = broker.subscriber(worker("w", 1), "$share/workers/#", 1).await;
    let mut other = broker.subscriber(worker("o", 1), "$share/others/dead/#", 1).await;
    broker.publish(messages("jobs/a", 1, 0..1)).await;
    for member in [&mut own, &mut other] {
        let job = member.expect_publish().await.unwrap();
        refuse(member, &job).await;
    }
    expect_letter(&mut watcher, 0, "refused", "1").await;
    broker.status_where(|status| status.dropped_by_cause.get("refused") == Some(&2)).await;
    for client in [&mut watcher, &mut own, &mut other] {
        expect_silence(client).await;
    }
}
