//! What is special about the session of a bridge.

use keelmq_protocol::{Lift, Position, QoS, Stage};
use keelmq_storage::admin::{BridgeDeadLetters, Finding, Inspection, Intervention, Peek};
use keelmq_storage::bridge::{Bridge, Rejection, RejectionReason, Resend, Upstream};
use keelmq_storage::disk::Family;
use keelmq_storage::drops::DropCause;
use keelmq_storage::ids::ShardId;
use keelmq_storage::message::Parts;
use keelmq_storage::policy::{Overflow, Quota};
use keelmq_storage::request::Request;
use keelmq_storage::session::{Change, Connect, Progress};

use crate::node::Node;
use crate::script::*;

fn bridge(connection: u64, quota: Quota, upstream: Option<Upstream>) -> Connect {
    Connect { bridge: Some(Box::new(Bridge { quota, upstream })), ..hello("bridge", connection) }
}

#[test]
fn a_bridge_has_its_own_quota_and_is_handed_nothing_without_a_window() {
    let usual = Quota { max_messages: 2, overflow: Overflow::Reject, ..Quota::default() };
    let mut node = Node::new(4, usual);
    let own = Quota { max_messages: 5, ..Quota::default() };
    let peer = node.subscriber(Connect { window: 0, ..bridge(1, own, None) }, "t");
    for number in numbers(0..8) {
        node.publish(parts("t", &number));
        node.pass(100);
    }
    assert!(node.deliveries(&peer).is_empty());
    node.lose_power();
    assert_eq!(count(&node.report("bridge").unwrap().drops, DropCause::Overflow), 3);
    assert_eq!(node.drain("bridge", 2), numbers(3..8));
}

#[test]
fn qos_0_is_queued_as_far_as_a_subscription_lifts_it() {
    let mut node = Node::new(1, Quota::default());
    let peer = node.connect(Connect { window: 0, ..bridge(1, Quota::default(), None) });
    node.absentee("plain", "t");
    for (lift, queued) in [(Lift::All, 2), (Lift::Retained, 3), (Lift::Never, 3)] {
        let Change::Subscribe(mut list) = subscription("t") else { unreachable!() };
        list[0].terms.lift = lift;
        node.change(&peer, Change::Subscribe(list));
        for parts in [parts("t", "plain"), retained("t", "state")] {
            node.publish(Parts { qos: QoS::AtMostOnce, ..parts });
        }
        assert_eq!((node.queued("bridge"), node.queued("plain")), (queued, 0), "{lift:?}");
    }
}

#[test]
fn starting_over_forgets_open_handshakes_for_good() {
    let upstream = Upstream { client_id: "edge".into(), filters: vec!["down/#".into()] };
    let mut node = Node::new(4, Quota::default());
    let peer = node.subscriber(bridge(1, Quota::default(), Some(upstream.clone())), "t");
    node.publish(Parts { qos: QoS::ExactlyOnce, ..parts("t", "up") });
    node.publish_claimed(&peer, parts("down/1", "down"));
    node.settle();
    let progress = Progress { released: vec![Position(0)], ..Progress::default() };
    node.submit(Request::Progress(peer.handle(), progress.into()));
    node.pass(5000);
    let resumed = node.connect(bridge(2, Quota::default(), None)).connected;
    assert_eq!((resumed.begun[0].stage, resumed.received.len()), (Stage::Released, 1));

    let peer = node.connect(Connect { starts_over: true, ..bridge(3, Quota::default(), None) });
    assert!(peer.connected.begun.is_empty() && peer.connected.received.is_empty());
    assert_eq!(texts(&node.deliveries(&peer)), ["up"]);
    node.lose_power();
    let resumed = node.connect(bridge(4, Quota::default(), None)).connected;
    assert_eq!((resumed.begun[0].stage, resumed.received.len()), (Stage::Published, 0));
    assert_eq!(resumed.upstream.as_deref(), Some(&upstream));
}

/// Also reports that these deliveries have ended, as a link does.
fn set_aside(node: &mut Node, peer: &Peer, count: u64) {
    let why =
        Rejection { reason: RejectionReason::Refused, detail: "no".into(), destination: None };
    let list = (0..count).map(|at| (Position(at), why.clone())).collect();
    node.submit(Request::DeadLetterOutgoing(peer.handle(), list));
    node.acknowledge(peer, count);
}

fn dead_letters(node: &mut Node) -> Option<BridgeDeadLetters> {
    let peek = Peek { client_id: "bridge".into(), from: Position(0), limit: 99, max_payload: 9 };
    let (shard, question) = (ShardId::of(b"bridge", 4), Inspection::BridgeDeadLetters(peek).into());
    let Finding::BridgeDeadLetters(page) = node.call(|it| Request::Inspect(shard, question, it))
    else {
        panic!("another question was answered");
    };
    page
}

#[test]
fn a_message_is_in_the_queue_or_on_the_list_after_any_loss_of_power() {
    for pause in [0, A_WHILE] {
        let mut node = Node::new(4, Quota { overflow: Overflow::Reject, ..Quota::default() });
        let peer = node.subscriber(bridge(1, Quota::default(), None), "t");
        numbers(0..5).iter().for_each(|it| node.publish(parts("t", &format!("{it:3000}"))));
        node.settle();
        node.pass(pause);
        // Other requests wait behind this one, while the shards are asked whether it fits.
        node.publish(parts("t", "5"));
        set_aside(&mut node, &peer, 3);
        node.settle();
        node.pass(pause);
        node.lose_power();
        let BridgeDeadLetters { list, letters, .. } = dead_letters(&mut node).unwrap();
        let listed = Vec::from_iter(letters.iter().map(|it| text(&it.queued.excerpt.message)));
        assert_eq!((listed, node.queued("bridge")), (vec!["0", "1", "2"], 3));

        let resend =
            Intervention::Resend((0..3).map(|at| Resend::Outgoing(Position(at))).collect());
        node.call(|reply| Request::Intervene(list, resend, reply));
        node.pass(pause);
        node.lose_power();
        assert!(dead_letters(&mut node).is_none());
        assert_eq!(node.drain("bridge", 2), ["3", "4", "5", "0", "1", "2"]);
    }
}

#[test]
fn dead_letters_stay_until_the_bridge_is_deleted_and_leave_nothing_on_disk() {
    let mut node = Node::new(4, Quota::default());
    let peer = node.subscriber(bridge(1, Quota::default(), None), "t");
    node.publish(parts("t", &format!("{:3000}", "large")));
    node.settle();
    set_aside(&mut node, &peer, 1);
    node.disconnect(&peer);
    node.tick(400 * 86_400_000);
    node.pass(A_WHILE);
    assert_eq!(dead_letters(&mut node).unwrap().len, 1);

    node.call(|reply| Request::Intervene(peer.handle().session, Intervention::End, reply));
    node.pass(4 * A_WHILE);
    assert!(dead_letters(&mut node).is_none());
    let used = node.families_in_use();
    assert!(!used.contains(&Family::Queues) && !used.contains(&Family::Messages), "{used:?}");
}
