//! One client's retained updates apply in order, and no subscriber is left with an old value.

use std::collections::BTreeMap;

use keelmq_protocol::{QoS, matches};

use super::Verdict;
use super::loss::standing;
use crate::arrival::Way;
use crate::history::{History, Moment};
use crate::label::Label;

pub fn updates_apply_in_order(history: &History) -> Verdict {
    let retained = history.audits.iter().flat_map(|audit| &audit.retained);
    let held: BTreeMap<_, _> = retained.map(|it| (it.topic(), Label::of(it))).collect();
    for (first, _) in history.acknowledged().iter().filter(|it| it.0.message.parts().retain) {
        let (topic, label) = (first.message.topic(), Label::of(&first.message));
        let found = held.get(topic);
        let is_later = found.is_some_and(|found| *found >= label || history.is_stray(*found));
        ensure!(is_later, "{topic} holds {found:?}, not {label:?}");
    }
    Ok(())
}

/// It gets an acknowledged update live or reads it, and reads no older value afterwards.
pub fn a_subscription_ends_up_with_the_last_value(history: &History) -> Verdict {
    let acknowledged = history.acknowledged();
    let retained = history.audits.iter().flat_map(|audit| &audit.retained);
    for value in retained.filter(|it| it.parts().qos > QoS::AtMostOnce) {
        let (topic, last) = (value.topic(), Label::of(value).message);
        let is_acked = acknowledged.iter().any(|it| Label::of(&it.0.message).message == last);
        // With one copy, reading does not wait for the outbox of a shard that is down.
        let is_posted = value.parts().qos == QoS::ExactlyOnce || Label::of(value).is_will();
        if !(is_acked || Label::of(value).is_will()) || (is_posted && !history.is_replicated) {
            continue;
        }
        let standing = standing(history).into_iter().filter(|it| it.until == Moment::MAX);
        for id in
            standing.filter(|it| matches(&it.change.filter, topic)).map(|it| it.change.connection)
        {
            let connection = &history.connections[id];
            let queued = history
                .received()
                .filter(|it| Some(it.0) == connection.session && it.2.way() == Way::Ordinary);
            let queued = queued.map(|(.., it)| (&it.message, it.is_leased()));
            let direct = connection.direct.iter().filter(|_| connection.session.is_none());
            let seen = queued.chain(direct.map(|it| (&it.message, it.is_retained)));
            let seen = seen.filter(|(message, _)| message.topic() == topic);
            let seen = Vec::from_iter(
                seen.map(|(it, is_read)| (Label::of(it), it.parts().retain, is_read)),
            );
            // A later update that was never acknowledged may reach a queue and not the store.
            let is_last = |&(label, retain, is_read): &(Label, bool, bool)| {
                label.message == last || (retain && !is_read && label > Label::of(value))
            };
            let is_current = seen.iter().rfind(|it| is_last(it) || it.2).is_some_and(is_last);
            let is_over = connection.session.is_none() && history.has_ended(connection);
            ensure!(
                is_current || is_over,
                "connection {id} saw {seen:?} of {topic}, which holds {last}"
            );
        }
    }
    Ok(())
}
