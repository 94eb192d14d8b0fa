//! The ACL holds for the real topic, whichever way a message takes.

use keelmq_conformance::wire::{Connect, Version};
use rustix::process::Signal;

use crate::harness::{Broker, Setup, expect_numbers, message, messages};
use crate::replay::STREAM;
use crate::{GROUP, hold, worker};

async fn start(toml: &str, acl: &str) -> Broker {
    let setup = Setup::new(&format!("auth.acl_file = 'acl'\nauth.allow_anonymous = true\n{toml}"));
    setup.write("acl", acl);
    setup.start().await
}

#[tokio::test]
async fn a_replay_leaves_out_what_its_reader_may_not_read() {
    let broker = start(STREAM, "topic write #\npattern read sensors/%c").await;
    broker
        .publish((0..100).flat_map(|n| [message("sensors/a", 1, n), message("sensors/b", 1, 999)]))
        .await;
    for connect in [Connect::new(Version::V5, "a"), worker("a", 2)] {
        let mut reader = broker.subscriber(connect, "$replay/earliest/#", 1).await;
        expect_numbers(&mut reader, 0..100).await;
        crate::expect_silence(&mut reader).await;
    }
}

#[tokio::test]
async fn a_member_with_a_full_window_cannot_hold_what_it_may_not_read() {
    let broker = start("", "topic write #\npattern read jobs/%c").await;
    let mut idler = broker.subscriber(worker("idler", 2), "jobs/idler", 1).await;
    broker.publish(messages("jobs/idler", 1, 0..2)).await;
    hold(&mut idler, 2).await;
    idler.subscribe(GROUP, 1).await.unwrap();
    let mut member = broker.subscriber(worker("member", 1), GROUP, 1).await;
    broker.publish(messages("jobs/member", 1, 0..20)).await;
    let mut found = crate::numbers(&member.receive_many(20).await.unwrap());
    found.sort_unstable();
    assert!(found.into_iter().eq(0..20));
}

#[tokio::test]
async fn a_delayed_message_needs_the_right_to_its_topic_when_sent_and_when_due() {
    let mut broker = start("", "topic a\ntopic b\ntopic $delayed/#").await;
    let mut subscriber = broker.subscriber(Connect::new(Version::V5, "s"), "#", 1).await;
    let mut publisher = broker.client("p").await;
    for (topic, number, reason) in [("c", 9, 0x87), ("a", 9, 0), ("b", 0, 0)] {
        let delayed = message(&format!("$delayed/8/{topic}"), 1, number);
        assert_eq!(publisher.try_publish(delayed).await.unwrap(), reason);
    }
    broker.setup.write("acl", "topic read a\ntopic b");
    broker.signal(Signal::HUP);
    expect_numbers(&mut subscriber, 0..1).await;
    broker.status_where(|it| it.dropped_by_cause.get("not_authorized") == Some(&2)).await;
}

#[tokio::test]
async fn a_group_does_not_turn_what_no_member_may_read_into_dead_letters() {
    let toml = format!("limits.max_queue_messages = 1\n{}", crate::dead_letters::POLICY);
    let broker = start(&toml, "topic write #\ntopic read jobs/#\ntopic read dead/#").await;
    broker.subscribe_and_leave(worker("w", 1), "$share/workers/#", 1).await;
    let mut watcher = broker.subscriber(Connect::new(Version::V5, "u"), "dead/#", 1).await;
    broker.publish(messages("secret", 1, 100..103).chain(messages("jobs", 1, 0..2))).await;
    expect_numbers(&mut watcher, 0..1).await;
    broker.status_where(|it| it.dropped_by_cause.get("not_authorized") == Some(&3)).await;
}

#[tokio::test]
async fn a_begun_job_at_qos_2_goes_to_no_other_member_when_its_own_loses_the_right() {
    let broker = start("", "topic #").await;
    let mut first = broker.subscriber(worker("a", 1), GROUP, 2).await;
    broker.publish(messages("jobs/b", 2, 0..1)).await;
    hold(&mut first, 1).await;
    drop(first);
    let mut other = broker.subscriber(worker("b", 1), GROUP, 2).await;
    broker.setup.write("acl", "topic write #\npattern read jobs/%c");
    assert!(broker.setup.keelmq(&["reload"]).await.status.success());
    let _first = broker.connect(worker("a", 1)).await;
    broker.status_where(|it| it.dropped_by_cause.get("not_authorized") == Some(&1)).await;
    crate::expect_silence(&mut other).await;
}
