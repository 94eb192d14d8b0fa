//! Guarantees 1 and 4: what is acknowledged reaches the subscriptions that had their SUBACK before.

use std::collections::BTreeSet;

use keelmq_protocol::{QoS, matches};
use keelmq_storage::message::Message;

use super::Verdict;
use crate::arrival::Way;
use crate::history::{History, Moment, Subscribed};
use crate::label::Label;

pub fn nothing_acknowledged_is_lost(history: &History) -> Verdict {
    let handed_over = history.received().filter(|(.., it)| it.handed_over && !it.is_leased());
    let delivered: BTreeSet<_> = handed_over
        .filter(|(.., it)| it.way() == Way::Ordinary)
        .map(|(session, _, it)| (Label::of(&it.message).message, session))
        .collect();
    let standing = standing(history);
    for (message, from, to) in promised(history) {
        let label = Label::of(message);
        let owed = standing.iter().filter(|it| it.covers(message.topic(), from, to));
        for session in owed.filter_map(|it| history.connections[it.change.connection].session) {
            ensure!(delivered.contains(&(label.message, session)), "{session:?} lost {label:?}");
        }
    }
    Ok(())
}

/// The messages that must not be lost, each with two moments between which it was routed.
pub(super) fn promised(history: &History) -> Vec<(&Message, Moment, Moment)> {
    let wills = history.connections.iter().filter_map(|connection| {
        let will = connection
            .will
            .as_ref()
            .filter(|it| it.delay_secs == 0 && !connection.discards_will)?;
        let is_due = will.message.parts().qos > QoS::AtMostOnce && history.has_ended(connection);
        connection.accepted.filter(|_| is_due)?;
        Some((&will.message, connection.will_not_before, Moment::MAX - 1))
    });
    let publishes = history.acknowledged().into_iter().map(|(first, acked)| {
        (&first.message, first.submitted, first.delay.map_or(acked, |_| Moment::MAX - 1))
    });
    publishes.chain(wills).collect()
}

/// Its node has the message by the time of the acknowledgement, or has no lease.
pub fn a_clean_subscription_gets_what_follows_its_suback(history: &History) -> Verdict {
    let acknowledged = history.acknowledged();
    for standing in standing(history) {
        let id = standing.change.connection;
        let connection = &history.connections[id];
        if connection.session.is_some() {
            continue;
        }
        let live = connection.direct.iter().filter(|direct| !direct.is_retained);
        let received: BTreeSet<_> = live.map(|direct| Label::of(&direct.message).message).collect();
        for (first, acked) in acknowledged.iter().filter(|it| it.1 < connection.served_until) {
            let (label, topic) = (Label::of(&first.message), first.message.topic());
            let is_owed = standing.covers(topic, first.submitted, *acked);
            ensure!(
                !is_owed || received.contains(&label.message),
                "connection {id} missed {label:?}"
            );
        }
    }
    Ok(())
}

/// A subscription, from its SUBACK until the next change to it was submitted.
pub(super) struct Standing<'a> {
    pub(super) change: &'a Subscribed,
    pub(super) from: Moment,
    pub(super) until: Moment,
}

impl Standing<'_> {
    fn covers(&self, topic: &str, from: Moment, to: Moment) -> bool {
        self.from < from && to < self.until && matches(&self.change.filter, topic)
    }
}

pub(super) fn standing(history: &History) -> Vec<Standing<'_>> {
    standing_with(history, None)
}

/// Ordinary subscriptions have no id.
pub(super) fn standing_with(history: &History, id: Option<u32>) -> Vec<Standing<'_>> {
    let client = |change: &Subscribed| history.connections[change.connection].client;
    let all = history.subscriptions.iter().enumerate().filter_map(|(index, change)| {
        change.terms.filter(|terms| terms.id.map(u32::from) == id)?;
        let mut later = history.subscriptions[index + 1..].iter();
        let next = later.find(|it| client(it) == client(change) && it.filter == change.filter);
        Some(Standing {
            change,
            from: change.acked?,
            until: next.map_or(Moment::MAX, |it| it.submitted),
        })
    });
    all.collect()
}
