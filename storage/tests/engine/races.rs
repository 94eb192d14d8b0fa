//! Requests that race with each other or with a crash, each played out in a fixed order.

use keelmq_protocol::{PacketId, Position, QoS, Stage, Terms};
use keelmq_storage::disk::{Durability, Family};
use keelmq_storage::identity::Identity;
use keelmq_storage::ids::{ConnectionId, ShardId};
use keelmq_storage::message::Parts;
use keelmq_storage::policy::{Overflow, Quota};
use keelmq_storage::replica::Replica;
use keelmq_storage::request::{Event, Request, RetainedQuery};
use keelmq_storage::session::{
    Change, Connect, Disconnect, OtherUser, Progress, RetainedBatch, RetainedCursor,
};

use crate::node::Node;
use crate::script::*;

fn node() -> Node {
    Node::new(4, Quota::default())
}

#[test]
fn the_late_requests_of_a_deposed_connection_change_nothing() {
    let mut node = node();
    let loser = node.subscriber(hello("a", 1), "t");
    node.publish(parts("t", "owed"));
    assert_eq!(texts(&node.deliveries(&loser)), ["owed"]);

    let answer = node.ask(|reply| Request::Connect(hello("a", 2).into(), reply));
    node.acknowledge(&loser, 1);
    node.publish_claimed(&loser, parts("t", "late"));
    node.change(&loser, Change::Unsubscribe(vec!["t".into()]));
    node.disconnect(&loser);

    assert_eq!(texts(&node.wait(answer).unwrap().begun), ["owed"]);
    assert!(matches!(node.events(loser.id)[..], [Event::TakenOver]));
    let report = node.report("a").unwrap();
    assert_eq!((report.connected, report.queued, report.subscriptions), (true, 1, 1));
}

#[test]
fn of_two_connects_in_one_commit_the_later_wins() {
    let mut node = node();
    node.absentee("watcher", "will");
    let first = Connect { will: will(parts("will", "gone"), 0), ..clean("a", 1) };
    _ = node.ask(|reply| Request::Connect(first.into(), reply));
    node.connect(clean("a", 2));
    assert!(matches!(node.events(ConnectionId(1))[..], [Event::TakenOver]));
    assert!(node.events(ConnectionId(2)).is_empty());
    assert_eq!(node.drain("watcher", 3), ["gone"]);
}

#[test]
fn a_connect_of_another_user_takes_nothing_over() {
    let mut node = node();
    let user = |name: &str| Identity { user: Some(name.into()), scope: None };
    let owner = node.connect(Connect { identity: user("ann"), ..hello("a", 1) });
    let intruder = Connect { identity: user("bob"), ..clean("a", 2) };
    let answer = node.call(|reply| Request::Connect(intruder.into(), reply));
    assert_eq!(answer.unwrap_err(), OtherUser);
    assert!(node.events(owner.id).is_empty() && node.report("a").unwrap().connected);
}

#[test]
fn a_qos_2_resend_before_the_first_copy_commits_is_stored_once() {
    let mut node = node();
    node.absentee("a", "t");
    let publisher = node.connect(hello("publisher", 1));
    for answered in [0, 2] {
        node.publish_claimed(&publisher, parts("t", "once"));
        node.publish_claimed(&publisher, parts("t", "once"));
        assert_eq!(node.events(PUBLISHER).len(), answered);
        node.step();
    }
    node.settle();
    assert_eq!(node.events(PUBLISHER).len(), 2);
    node.lose_power();

    let publisher = node.connect(hello("publisher", 2));
    assert_eq!(publisher.connected.received, [PacketId::MIN]);
    node.publish_claimed(&publisher, parts("t", "once"));
    node.submit(Request::Complete(publisher.handle(), PacketId::MIN, RECEIPT));
    node.publish_claimed(&publisher, parts("t", "next"));
    assert_eq!(node.drain("a", 3), ["once", "next"]);
}

#[test]
fn a_qos_2_resend_is_accepted_though_its_first_copy_filled_the_queue() {
    let quota = Quota { max_messages: 1, overflow: Overflow::Reject, ..Quota::default() };
    let mut node = Node::new(4, quota);
    node.absentee("a", "t");
    let publisher = node.connect(hello("publisher", 1));
    for _ in 0..2 {
        node.publish_claimed(&publisher, parts("t", "once"));
        node.settle();
        assert!(matches!(node.events(PUBLISHER)[..], [Event::Committed(_)]));
    }
}

#[test]
fn a_packet_id_is_not_reused_until_the_end_of_its_last_use_survives_a_crash() {
    let mut node = Node::new(1, Quota { max_messages: 2, ..Quota::default() });
    let peer = node.subscriber(hello("a", 1), "t");
    node.publish(parts("t", "first use"));
    node.disconnect(&peer);
    // Each evicts the one before, until the only entry that waits has the first one's packet id.
    (0..u16::MAX).for_each(|_| node.publish(parts("t", "second use")));

    for connection in 2..4 {
        node.settle();
        node.lose_power();
        let peer = node.connect(hello("a", connection));
        assert_eq!(texts(&peer.connected.begun), ["first use"]);
        assert!(node.deliveries(&peer).is_empty());
    }
    let peer = node.connect(hello("a", 4));
    node.acknowledge(&peer, 1);
    let second = node.deliveries(&peer).remove(0);
    assert_eq!((text(&second.message), second.position.packet_id()), ("second use", PacketId::MIN));
    node.lose_power();
    assert_eq!(node.drain("a", 5), ["second use"]);
}

#[test]
fn a_released_delivery_resumes_with_its_pubrel() {
    for wait in [0, A_WHILE] {
        let mut node = node();
        let peer = node.subscriber(hello("a", 1), "t");
        node.publish_claimed(&peer, parts("t", "exact"));
        node.pass(wait);
        let progress = Progress { released: vec![Position(0)], ..Progress::default() };
        node.submit(Request::Progress(peer.handle(), progress.into()));
        node.step();
        assert!(matches!(node.events(peer.id)[..], [Event::Deliver(_), Event::Released(1)]));
        node.lose_power();
        assert_eq!(node.connect(hello("a", 2)).connected.begun[0].stage, Stage::Released);
    }
}

#[test]
fn a_publish_right_after_a_suback_and_a_crash_reaches_the_subscription() {
    let mut node = node();
    node.subscriber(hello("a", 1), "t");
    node.publish(parts("t", "before"));
    node.step();
    node.lose_power();
    node.publish(parts("t", "after"));
    assert_eq!(node.drain("a", 2), ["before", "after"]);
}

#[test]
fn a_retained_update_is_not_followed_by_the_value_that_a_subscribe_had_read() {
    for wait in [0, A_WHILE] {
        let mut node = node();
        node.publish(retained("r/changed", "old"));
        node.publish(retained("r/same", "same"));
        let peer = node.subscriber(hello("a", 1), "r/#");
        let (pattern, cursor) = ("r/#".into(), RetainedCursor::default());
        let query = RetainedQuery {
            pattern,
            cursor,
            reader: Some(peer.handle()),
            skip: Default::default(),
        };
        let page = node.call(|reply| Request::ReadRetained(query.into(), reply));
        assert_eq!(page.messages.len(), 2);

        node.publish(retained("r/changed", "new"));
        node.pass(wait);
        let mut terms = Terms::default();
        terms.options.qos = QoS::AtLeastOnce;
        let grant = terms.grant_retained(QoS::AtLeastOnce);
        let messages = page.messages.into_iter().map(|it| (it, grant.clone())).collect();
        let lease =
            RetainedBatch { filter: "r/#".into(), messages, next: None, read_at: page.read_at };
        node.change(&peer, Change::EnqueueRetained(lease.into()));
        assert_eq!(texts(&node.deliveries(&peer)), ["new", "same"]);
    }
}

#[test]
fn an_old_job_that_comes_while_a_page_is_read_does_not_hide_the_retained_value() {
    let mut node = node();
    node.absentee("keeper", "$share/g/#");
    node.publish(retained("r", "old"));
    node.publish(Parts { qos: QoS::AtMostOnce, ..retained("r", "new") });
    let peer = node.subscriber(hello("a", 1), "r");
    let (pattern, cursor) = ("r".into(), RetainedCursor::default());
    let query =
        RetainedQuery { pattern, cursor, reader: Some(peer.handle()), skip: Default::default() };
    let page = node.call(|reply| Request::ReadRetained(query.into(), reply));

    node.change(&peer, subscription("$share/g/#"));
    assert_eq!(texts(&node.deliveries(&peer)), ["old"]);
    let grant = Terms::default().grant_retained(QoS::AtLeastOnce);
    let messages = page.messages.into_iter().map(|it| (it, grant.clone())).collect();
    let lease = RetainedBatch { filter: "r".into(), messages, next: None, read_at: page.read_at };
    node.change(&peer, Change::EnqueueRetained(lease.into()));
    assert_eq!(texts(&node.deliveries(&peer)), ["new"]);
}

#[test]
fn a_retained_update_does_not_overtake_one_at_qos_2() {
    let mut node = node();
    let publisher = node.connect(hello("publisher", 1));
    node.publish_claimed(&publisher, retained("r", "older"));
    node.publish(retained("r", "newer"));
    assert_eq!(text(&node.retained("r")[0]), "newer");
}

#[test]
fn a_will_does_not_overtake_a_retained_update_that_is_posted_with_its_disconnect() {
    let mut node = node();
    for (connection, name) in (1..).zip(numbers(0..16)) {
        let topic = format!("status/{name}");
        let status = |text| Parts { publisher: name.as_bytes(), ..retained(&topic, text) };
        let will = will(status("offline"), 0);
        let peer = node.connect(Connect { will, ..clean(&name, connection) });
        node.settle();

        node.publish(status("online"));
        let change = Change::Disconnect(Disconnect::default());
        let released = node.ask(|reply| Request::Change(peer.handle(), change, reply));
        node.post_with_preemption();
        node.wait(released);
        node.settle();
        assert_eq!(text(&node.retained(&topic)[0]), "offline", "{topic}");
    }
}

/// A shard's checkpoint must not know of a forward that its source's log has forgotten.
#[test]
fn a_journal_that_is_not_synced_for_acknowledgements_is_synced_for_a_checkpoint() {
    let mut node = node();
    node.stop();
    node.durability = Durability::Os;
    node.boot().unwrap();
    node.absentee("a", "t");
    let before = node.disk.inner.writes();
    while node.disk.inner.writes() == before {
        node.tick(100);
        node.step();
    }
    node.kill();
    node.journal.power_cut(0);
    let (storage, shard) = (node.storage().unwrap(), ShardId::of(b"a", 4));
    let checkpointed = Replica::load(shard, &storage).unwrap().applied();
    assert_eq!(storage.journal.indexes(shard).pop().map(|it| it.end - 1), Some(checkpointed));
}

#[test]
fn paging_keeps_its_order_against_live_messages_and_checkpoints() {
    let mut node = node();
    node.absentee("a", "t");
    let all = numbers(0..1000);
    let (backlog, live) = all.split_at(500);
    backlog.iter().for_each(|number| node.publish(parts("t", number)));
    node.pass(A_WHILE);
    assert_eq!(node.disk.inner.keys(Family::Queues), 500);

    let peer = node.connect(hello("a", 1));
    let mut received = Vec::new();
    for (round, live) in (1..).zip(live.chunks(5)) {
        live.iter().for_each(|number| node.publish(parts("t", number)));
        node.acknowledge(&peer, round * 10);
        node.pass(700);
        received.extend(node.deliveries(&peer));
    }
    assert_eq!(texts(&received), all);
}

#[test]
fn a_crash_in_the_middle_of_a_drain_resumes_at_the_last_committed_ack() {
    let mut node = node();
    node.absentee("a", "t");
    numbers(0..200).iter().for_each(|number| node.publish(parts("t", number)));
    node.pass(A_WHILE);
    let peer = node.connect(hello("a", 1));
    node.acknowledge(&peer, 30);
    node.settle();
    node.acknowledge(&peer, 60);
    node.lose_power();
    assert_eq!(node.drain("a", 2), numbers(30..200));
}

/// The engine does not run between the disconnect and the return, so only the time decides.
fn return_after(millis: u64, connect: Connect) -> (bool, Vec<String>) {
    let mut node = node();
    node.absentee("watcher", "will");
    let peer = node.connect(connect);
    node.disconnect(&peer);
    node.tick(millis);
    let resumed = node.connect(hello("a", 2)).connected.resumed;
    node.lose_power();
    node.pass(20_000);
    (resumed, node.drain("watcher", 3))
}

#[test]
fn a_reconnect_cancels_a_will_until_its_delay_is_over() {
    let connect = || Connect { will: will(parts("will", "gone"), 5), ..hello("a", 1) };
    assert_eq!(return_after(4_999, connect()), (true, vec![]));
    assert_eq!(return_after(5_000, connect()), (true, vec!["gone".into()]));
}

#[test]
fn a_reconnect_finds_its_session_until_it_expires() {
    let will = will(parts("will", "gone"), 10);
    let connect = || Connect { will: will.clone(), expiry_secs: 5, ..hello("a", 1) };
    assert_eq!(return_after(4_999, connect()), (true, vec![]));
    assert_eq!(return_after(5_000, connect()), (false, vec!["gone".into()]));
}

#[test]
fn a_will_is_stored_before_the_connack_of_the_next_connection() {
    for steps in 0..3 {
        let mut node = node();
        let old =
            node.connect(Connect { will: will(retained("s", "offline"), 0), ..clean("a", 1) });
        let change = Change::Disconnect(Disconnect::default());
        _ = node.ask(|reply| Request::Change(old.handle(), change, reply));
        (0..steps).for_each(|_| _ = node.step());
        node.connect(clean("a", 2));
        node.publish(retained("s", "online"));
        node.step();
        node.lose_power();
        assert_eq!(text(&node.retained("s")[0]), "online", "after {steps} steps");
    }
}

#[test]
fn a_forward_that_a_crash_leaves_unconfirmed_is_not_repeated() {
    for steps in 1..4 {
        let mut node = node();
        node.absentee("a", "t");
        let publisher = node.connect(hello("publisher", 1));
        node.publish_claimed(&publisher, parts("t", "once"));
        (0..steps).for_each(|_| _ = node.step());
        node.lose_power();
        assert_eq!(node.drain("a", 2), ["once"], "after {steps} steps");
    }
}

#[test]
fn a_crash_does_not_give_a_will_to_a_group_twice() {
    let mut node = Node::new(16, Quota::default());
    ["a", "b", "c"].into_iter().for_each(|member| node.absentee(member, "$share/g/will"));
    for wills in 1..=6 {
        let peer = node.connect(Connect { will: will(parts("will", "x"), 0), ..clean("w", wills) });
        node.disconnect(&peer);
        node.step();
        node.lose_power();
        assert_eq!(node.backlogs().groups[0].extent.depth, wills);
    }
}

#[test]
fn a_body_outlives_the_end_of_a_session_while_another_reads_it() {
    let mut node = Node::new(1, Quota::default());
    ["ends", "reads"].into_iter().for_each(|client_id| node.absentee(client_id, "t"));
    numbers(0..1500).iter().for_each(|number| node.publish(parts("t", number)));
    node.pass(A_WHILE);
    assert_eq!(node.disk.inner.keys(Family::Messages), 2 * 1500, "each body, and its count");

    node.connect(hello("reads", 1));
    node.connect(clean("ends", 2));
    // The crash comes after a checkpoint in the middle of the sweep.
    node.tick(A_WHILE);
    node.step();
    assert!((1501..3000).contains(&node.disk.inner.keys(Family::Queues)));
    node.lose_power();
    assert_eq!(node.drain("reads", 3), numbers(0..1500));
    node.pass(A_WHILE);
    assert_eq!(node.families_in_use(), [Family::Sessions, Family::Inflight]);
}
