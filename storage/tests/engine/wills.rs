//! More wills at once than an outbox takes.

use keelmq_storage::policy::Quota;
use keelmq_storage::request::Request;
use keelmq_storage::session::{Change, Connect, Disconnect};

use crate::node::Node;
use crate::script::*;

fn with_large_will(client: u64) -> Connect {
    let payload = client.to_string() + &" ".repeat(256 << 10);
    Connect { will: will(parts("wills", &payload), 0), ..clean(&client.to_string(), client) }
}

#[test]
fn all_wills_are_queued_by_the_end_of_a_start() {
    let mut node = Node::new(2, Quota::default());
    node.absentee("watcher", "wills");
    (1..=40).for_each(|client| _ = node.connect(with_large_will(client)));
    for client in 41..=400 {
        let will = will(parts("wills", "small"), 0);
        node.connect(Connect { will, ..clean(&client.to_string(), client) });
    }
    node.lose_power();
    assert_eq!(node.queued("watcher"), 400);
}

#[test]
fn clients_that_return_at_once_all_get_in_after_their_wills() {
    let mut node = Node::new(1, Quota::default());
    node.absentee("watcher", "wills");
    let peers = Vec::from_iter((1..=40).map(|client| node.connect(with_large_will(client))));
    for peer in &peers {
        let disconnect = Change::Disconnect(Disconnect::default());
        drop(node.ask(|reply| Request::Change(peer.handle(), disconnect, reply)));
    }
    let connect = |client: u64| {
        let connect = clean(&client.to_string(), 100 + client);
        node.ask(|reply| Request::Connect(connect.into(), reply))
    };
    for answer in Vec::from_iter((1..=40).map(connect)) {
        node.wait(answer).unwrap();
    }
    node.settle();
    assert_eq!(node.queued("watcher"), 40);
}
