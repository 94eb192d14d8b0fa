//! Quotas, expiry and the clock, with exact counts.

use keelmq_protocol::Position;
use keelmq_storage::disk::{Family, WriteFault};
use keelmq_storage::drops::DropCause;
use keelmq_storage::message::Parts;
use keelmq_storage::policy::{Overflow, Quota};
use keelmq_storage::request::Event;
use keelmq_storage::session::{Change, Connect, Disconnect};

use crate::node::Node;
use crate::script::*;

#[test]
fn each_overflow_policy_drops_and_counts_exactly_the_excess() {
    let cases = [
        (Overflow::DropOldest, DropCause::Overflow, 50..150, 0),
        (Overflow::DropNewest, DropCause::Overflow, 0..100, 0),
        (Overflow::Reject, DropCause::Rejected, 0..100, 50),
    ];
    for (overflow, cause, kept, refusals) in cases {
        let mut node = Node::new(4, Quota { max_messages: 100, overflow, ..Quota::default() });
        node.absentee("a", "t");
        for number in numbers(0..150) {
            node.publish(parts("t", &number));
            node.pass(100);
        }
        let events = node.events(PUBLISHER);
        assert_eq!(events.iter().filter(|it| matches!(it, Event::Rejected(_))).count(), refusals);
        assert_eq!(count(&node.report("a").unwrap().drops, cause), 50, "{overflow:?}");
        assert_eq!(node.drain("a", 1), numbers(kept));
    }
}

#[test]
fn the_last_of_two_quota_changes_in_one_commit_holds() {
    let mut node = Node::new(4, Quota::default());
    node.absentee("a", "t");
    for quota in [Quota { max_messages: 0, ..Quota::default() }, Quota::default()] {
        node.declare(quota);
    }
    node.publish(parts("t", "fits"));
    assert_eq!(node.queued("a"), 1);
}

#[test]
fn messages_expire_and_leave_the_disk_while_nobody_looks() {
    let mut node = Node::new(2, Quota::default());
    node.absentee("a", "#");
    let expires_at = Some(node.now().after_secs(10));
    for topic in numbers(0..1500) {
        node.publish(Parts { expires_at, ..retained(&topic, "x") });
    }
    node.pass(9_000);
    node.lose_power();
    assert_eq!((node.queued("a"), node.totals().retained), (1500, 1500));
    node.pass(2 * A_WHILE);
    assert_eq!(node.families_in_use(), [Family::Sessions, Family::Inflight]);
    let totals = node.totals();
    assert_eq!((totals.queued, totals.retained), (0, 0));
    assert_eq!(count(&totals.drops, DropCause::Expired), 1500);
}

#[test]
fn a_message_that_was_handed_out_but_never_sent_still_expires() {
    let mut node = Node::new(4, Quota::default());
    let peer = node.subscriber(hello("a", 1), "t");
    let expires_at = Some(node.now().after_secs(1));
    for payload in ["sent", "unsent"] {
        node.publish(Parts { expires_at, ..parts("t", payload) });
    }
    node.pass(2 * A_WHILE);
    let disconnect = Disconnect { unsent_from: Some(Position(1)), ..Disconnect::default() };
    node.change(&peer, Change::Disconnect(disconnect));
    node.pass(A_WHILE);
    assert_eq!(node.drain("a", 2), ["sent"]);
}

#[test]
fn downtime_counts_towards_expiry_and_a_step_of_the_clock_does_not() {
    const HOUR: i64 = 3_600_000;
    let cases = [(0, 4_000, false), (HOUR, 0, true), (-HOUR, 0, true), (0, -50_000 * HOUR, true)];
    for (step_while_up, step_while_down, survives) in cases {
        let mut node = Node::new(4, Quota::default());
        let peer = node.connect(Connect { expiry_secs: 6, ..hello("a", 1) });
        node.disconnect(&peer);
        node.date = node.date.strict_add_signed(step_while_up);
        node.pass(2_000);
        node.date = node.date.strict_add_signed(step_while_down);
        node.lose_power();
        assert_eq!(node.report("a").is_some(), survives, "{step_while_up} {step_while_down}");
    }
}

#[test]
fn a_session_that_expired_before_a_restart_is_not_counted_again() {
    let mut node = Node::new(4, Quota::default());
    let peer = node.connect(Connect { expiry_secs: 1, ..hello("a", 1) });
    node.disconnect(&peer);
    node.pass(1_000);
    assert_eq!(node.totals().expired, 1);
    node.lose_power();
    assert_eq!(node.totals().expired, 0);
}

#[test]
fn a_crash_around_a_checkpoint_inside_a_log_entry_neither_skips_nor_repeats() {
    let sessions = numbers(0..500);
    for fault in [None, Some(false), Some(true)] {
        let mut node = Node::new(1, Quota::default());
        sessions.iter().for_each(|id| node.absentee(id, "t"));
        node.disk.plan(fault.map(|lands| WriteFault { after_writes: 0, lands }));
        numbers(0..85).iter().for_each(|number| node.publish(parts("t", number)));
        node.step();
        assert_eq!(node.is_up(), fault.is_none());
        let keys = node.disk.inner.keys(Family::Queues);
        assert!(fault == Some(false) || (1..500 * 85).contains(&keys), "{keys} are checkpointed");
        node.disk.inner.power_cut(1);
        node.boot().unwrap();
        assert_eq!(node.totals().queued, 500 * 85);
        assert_eq!(node.drain("499", 1), numbers(0..85));
    }
}
