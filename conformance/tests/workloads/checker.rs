//! The durability checker, on histories that are written out.

use keelmq_conformance::durability::{History, MessageId, Published, Received, check};

/// One publisher, whose first `acknowledged` of four messages were acknowledged, and one subscriber.
fn history(qos: u8, acknowledged: usize, delivered: &[usize]) -> History {
    let acknowledged = (0..4).map(|sequence| sequence < acknowledged).collect();
    History {
        publishers: vec![Published { qos, acknowledged, ..Published::default() }],
        subscribers: vec![subscriber("a", delivered.iter().map(|&sequence| (0, sequence)))],
        ..History::default()
    }
}

fn subscriber(client_id: &str, got: impl IntoIterator<Item = (usize, usize)>) -> Received {
    let id = |(publisher, sequence)| MessageId { publisher, sequence };
    Received {
        client_id: client_id.into(),
        deliveries: got.into_iter().map(id).collect(),
        corrupt: 0,
    }
}

/// The kinds of violation that were found, with their counts.
fn found(history: &History) -> Vec<(&'static str, usize)> {
    let verdict = check(history);
    let mut found = vec![
        ("lost", verdict.lost.count),
        ("duplicated", verdict.duplicated.count),
        ("reordered", verdict.reordered.count),
        ("corrupt", verdict.corrupt.count),
        ("sessions", verdict.lost_sessions.count),
        ("retained", verdict.lost_retained.count),
    ];
    found.retain(|&(_, count)| count > 0);
    assert_eq!(verdict.passed(), found.is_empty());
    found
}

#[test]
fn an_unacknowledged_message_may_arrive_or_not() {
    assert_eq!(found(&history(2, 2, &[0, 1])), []);
    assert_eq!(found(&history(2, 2, &[0, 1, 3])), []);
}

#[test]
fn an_acknowledged_message_must_reach_every_subscriber() {
    let mut history = history(1, 4, &[0, 1, 2, 3]);
    history.subscribers.push(subscriber("b", [(0, 0), (0, 2)]));
    assert_eq!(found(&history), [("lost", 2)]);
    assert_eq!(check(&history).lost.examples[0], "b never got message 1 of publisher 0 (QoS 1)");
}

#[test]
fn a_second_delivery_is_a_violation_only_at_qos_2() {
    let delivered = [0, 1, 2, 1, 2, 3];
    assert_eq!(found(&history(1, 4, &delivered)), []);
    assert_eq!(check(&history(1, 4, &delivered)).redelivered, 2);
    assert_eq!(found(&history(2, 4, &delivered)), [("duplicated", 2)]);
}

#[test]
fn a_first_delivery_after_a_later_message_is_reordered_and_not_lost() {
    assert_eq!(found(&history(1, 4, &[0, 3, 1, 2])), [("reordered", 2)]);
}

#[test]
fn publishers_are_not_ordered_against_each_other() {
    let mut history = history(1, 2, &[]);
    history.publishers.push(history.publishers[0].clone());
    history.subscribers = vec![subscriber("a", [(1, 0), (1, 1), (0, 0), (0, 1)])];
    assert_eq!(found(&history), []);
}

#[test]
fn what_was_never_published_is_corrupt() {
    let mut history = history(1, 0, &[4]);
    history.subscribers.push(Received { corrupt: 1, ..subscriber("b", [(1, 0)]) });
    assert_eq!(found(&history), [("corrupt", 3)]);
}

#[test]
fn a_lost_session_fails_even_if_no_message_was_lost() {
    let history = History { lost_sessions: vec!["a".into()], ..history(1, 1, &[0]) };
    assert_eq!(found(&history), [("sessions", 1)]);
}

#[test]
fn a_retained_message_must_be_the_last_acknowledged_or_a_later_one() {
    let cases =
        [(Some(1), true), (Some(3), true), (Some(0), false), (Some(4), false), (None, false)];
    for (held, passes) in cases {
        let mut history = history(1, 2, &[0, 1]);
        history.publishers[0].retained.insert("t".into(), 1);
        let held = held.map(|sequence| ("t".into(), MessageId { publisher: 0, sequence }));
        history.retained.extend(held.clone());
        assert_eq!(found(&history), &[("retained", 1)][usize::from(passes)..], "{held:?}");
    }
}
