//! What an operator does to a session.

use keelmq_protocol::Position;
use keelmq_storage::admin::Intervention;
use keelmq_storage::disk::Family;
use keelmq_storage::drops::DropCause;
use keelmq_storage::message::Parts;
use keelmq_storage::policy::Quota;
use keelmq_storage::request::Request;

use crate::node::Node;
use crate::script::*;

fn intervene(node: &mut Node, peer: &Peer, how: Intervention) {
    node.call(|reply| Request::Intervene(peer.handle().session, how, reply));
}

#[test]
fn a_purge_stops_where_it_is_told_and_leaves_nothing_on_disk() {
    for checkpoint_after in [0, 20, 45, 50] {
        let mut node = Node::new(1, Quota::default());
        let peer = node.subscriber(hello("a", 1), "t");
        node.disconnect(&peer);
        node.absentee("shares the bodies", "t");
        let expires_at = Some(node.now().after_secs(9999));
        for (index, number) in (1..).zip(numbers(0..50)) {
            node.publish(Parts { expires_at, ..parts("t", &number) });
            node.pass(if index == checkpoint_after { A_WHILE } else { 0 });
        }
        intervene(&mut node, &peer, Intervention::Purge(Position(40)));
        node.lose_power();
        assert_eq!(node.report("a").unwrap().drops.of(DropCause::Purged), 40);
        assert_eq!(node.drain("a", 2), numbers(40..50));
        assert_eq!(node.drain("shares the bodies", 3), numbers(0..50));
        node.pass(2 * A_WHILE);
        assert_eq!(node.families_in_use(), [Family::Sessions, Family::Inflight]);
    }
}

#[test]
fn a_session_that_is_to_end_outlasts_its_connection_but_not_a_crash() {
    let mut node = Node::new(4, Quota::default());
    let peer = node.subscriber(hello("a", 1), "t");
    intervene(&mut node, &peer, Intervention::End);
    assert!(node.report("a").unwrap().connected);
    node.lose_power();
    assert_eq!(node.report("a"), None);

    node.absentee("a", "t");
    intervene(&mut node, &peer, Intervention::End);
    assert!(node.report("a").is_some(), "a later session of that client id has ended");
}
