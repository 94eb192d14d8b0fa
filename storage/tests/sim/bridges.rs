//! What is special about the session of a bridge.

use keelmq_protocol::{Lift, Position, QoS, Stage};
use keelmq_storage::{
    Bridge, Change, Connect, DropCause, Overflow, Parts, Progress, Quota, Request, Upstream,
};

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
    node.submit(Request::Progress(peer.tenure(), progress.into()));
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
