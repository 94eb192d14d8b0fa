//! Guarantees 1 and 4: what is acknowledged reaches the subscriptions that had their SUBACK before.

use std::collections::BTreeSet;

use keelmq_protocol::{QoS, matches};

use super::Verdict;
use crate::history::{History, Moment, Subscribed};
use crate::label::Label;

pub fn nothing_acknowledged_is_lost(history: &History) -> Verdict {
    let handed_over = history.received().filter(|(.., it)| it.handed_over && !it.is_leased());
    let delivered: BTreeSet<_> = handed_over
        .map(|(session, _, it)| {
            (Label::of(&it.message).message, (!it.is_shared()).then_some(session))
        })
        .collect();
    let standing = standing(history);
    let wills = history.connections.iter().filter_map(|connection| {
        let will = connection
            .will
            .as_ref()
            .filter(|it| it.delay_secs == 0 && !connection.discards_will)?;
        let is_due = will.message.parts().qos > QoS::AtMostOnce && history.has_ended(connection);
        Some((&will.message, connection.accepted.filter(|_| is_due)?, Moment::MAX - 1))
    });
    let acknowledged = history.acknowledged();
    let publishes =
        acknowledged.iter().map(|(first, acked)| (&first.message, first.submitted, *acked));
    for (message, from, to) in publishes.chain(wills) {
        let label = Label::of(message);
        let owed = standing.iter().filter(|it| it.covers(message.topic(), from, to));
        for session in owed.filter_map(|it| history.connections[it.change.connection].session) {
            ensure!(
                delivered.contains(&(label.message, Some(session))),
                "{session:?} lost {label:?}"
            );
        }
    }
    for publish in history.publishes.iter().filter(|publish| publish.acked.is_some()) {
        let label = Label::of(&publish.message);
        let is_done = delivered.contains(&(label.message, None));
        ensure!(publish.backlogs.is_empty() || is_done, "the group lost {label:?}");
    }
    Ok(())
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

/// An ordinary subscription, from its SUBACK until the next change to it was submitted.
pub(super) struct Standing<'a> {
    pub(super) change: &'a Subscribed,
    from: Moment,
    pub(super) until: Moment,
}

impl Standing<'_> {
    fn covers(&self, topic: &str, from: Moment, to: Moment) -> bool {
        self.from < from && to < self.until && matches(&self.change.filter, topic)
    }
}

pub(super) fn standing(history: &History) -> Vec<Standing<'_>> {
    let client = |change: &Subscribed| history.connections[change.connection].client;
    let all = history.subscriptions.iter().enumerate().filter_map(|(index, change)| {
        change.terms.filter(|terms| terms.id.is_none())?;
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
