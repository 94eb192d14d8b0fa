//! What stores nothing costs no write.

use keelmq_storage::message::Parts;
use keelmq_storage::policy::Quota;
use keelmq_storage::request::Event;
use keelmq_storage::session::Connect;

use crate::node::Node;
use crate::script::*;

#[test]
fn an_idle_engine_writes_nothing() {
    let mut node = Node::new(16, Quota::default());
    node.absentee("away", "t");
    node.subscriber(Connect { will: will(parts("t", "gone"), 0), ..hello("here", 1) }, "t");
    node.publish(Parts { expires_at: Some(node.now().after_secs(9_000)), ..retained("t", "x") });
    for is_low_on_space in [false, true] {
        node.disk.inner.set_low_on_space(is_low_on_space);
        node.pass(A_WHILE);
        let writes = node.writes();
        node.pass(600_000);
        assert_eq!((node.queued("away"), node.retained("#").len()), (1, 1));
        assert_eq!(node.writes(), writes);
    }
}

#[test]
fn a_clean_connect_without_a_will_writes_nothing_and_neither_does_its_traffic() {
    let mut node = Node::new(16, Quota::default());
    node.absentee("other", "elsewhere");
    node.pass(A_WHILE);
    let writes = node.writes();
    assert!(node.connect(clean("a", 1)).connected.handle.is_none());
    node.publish(parts("t", "for nobody"));
    node.pass(A_WHILE);
    assert!(matches!(node.events(PUBLISHER)[..], [Event::Committed(_)]));
    assert_eq!(node.writes(), writes);
}

#[test]
fn acks_that_nobody_waits_for_share_one_write_within_a_second() {
    let mut node = Node::new(16, Quota::default());
    let peer = node.subscriber(hello("a", 1), "t");
    (0..10).for_each(|_| node.publish(parts("t", "x")));
    node.pass(A_WHILE);
    let writes = node.writes();
    for position in 1..=10 {
        node.acknowledge(&peer, position);
        node.pass(10);
    }
    node.pass(900);
    assert_eq!(node.writes(), writes + 2, "one write and its sync");
    node.lose_power();
    assert_eq!(node.queued("a"), 0);
}
