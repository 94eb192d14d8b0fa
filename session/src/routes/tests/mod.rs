mod model;
mod threads;

use keelmq_protocol::{Filter, QoS, Terms};
use keelmq_storage::identity::Principal;
use keelmq_storage::ids::ConnectionId;

use super::shared::Transaction;
use super::{Headers, Recipients, Routes, SharedRoutes, Subscriber};

fn someone() -> Principal {
    Principal { client_id: "someone".into(), identity: Default::default() }
}

/// Subscribes a clean session at QoS 0, or unsubscribes it.
fn set(routes: &mut Transaction<'_>, filter: &str, id: u64, is_wanted: bool) {
    let subscriber = Subscriber { node: None, connection: ConnectionId(id), session: None };
    let terms = is_wanted.then(Terms::default);
    routes.set(Filter::parse(filter).unwrap(), subscriber, &someone(), terms);
}

fn recipients(routes: &Routes, topic: &str) -> Vec<u64> {
    let mut recipients = Recipients::default();
    routes.find(
        Headers { topic, qos: QoS::AtMostOnce, retain: false, sender: None },
        &mut recipients,
    );
    recipients.list.iter().map(|(connection, _)| connection.0).collect()
}

#[test]
fn members_keep_their_turns_while_other_routes_change() {
    let routes = SharedRoutes::default();
    (0..3).for_each(|id| set(&mut routes.write(), "$share/workers/jobs", id, true));
    for turn in 0..12 {
        assert_eq!(recipients(&routes.read(), "jobs"), [turn % 3]);
        set(&mut routes.write(), "other", 9, turn % 2 == 0);
    }
}

#[test]
fn a_transaction_takes_effect_as_a_whole() {
    let routes = SharedRoutes::default();
    let mut transaction = routes.write();
    set(&mut transaction, "a/#", 1, true);
    set(&mut transaction, "a/b", 2, true);
    assert!(recipients(&routes.read(), "a/b").is_empty());
    drop(transaction);
    assert_eq!(recipients(&routes.read(), "a/b"), [1, 2]);
}
