//! One client's retained updates, its will included, apply in order.

use std::collections::BTreeMap;

use keelmq_storage::message::Message;

use super::{Verdict, wills};
use crate::history::{Audit, History};
use crate::label::Label;

pub fn updates_apply_in_order(history: &History) -> Verdict {
    for audit in &history.audits {
        for (topic, oldest) in last_certain_updates(history, audit) {
            match audit.retained.iter().find(|it| it.topic() == topic).map(Label::of) {
                Some(found) => ensure!(found >= oldest, "{topic} holds {found:?}, not {oldest:?}"),
                None => ensure!(may_be_gone(history, topic, oldest), "{topic} lost {oldest:?}"),
            }
        }
    }
    Ok(())
}

pub fn no_lease_follows_a_newer_update(history: &History) -> Verdict {
    let by_position: BTreeMap<_, _> =
        history.received().map(|(session, id, received)| ((session, id), received)).collect();
    let mut newest = BTreeMap::new();
    for ((session, _), received) in by_position.iter().filter(|it| it.1.message.parts().retain) {
        let label = Label::of(&received.message);
        let newest = newest.entry((session, received.message.topic())).or_insert(label);
        ensure!(!received.is_leased() || label >= *newest, "{label:?} followed {newest:?}");
        *newest = label.max(*newest);
    }
    Ok(())
}

fn last_certain_updates<'a>(history: &'a History, audit: &Audit) -> BTreeMap<&'a str, Label> {
    let (mut last, mut first_copies) = (BTreeMap::new(), BTreeMap::new());
    let mut note = |message: &'a Message, label: Label| {
        if message.parts().retain {
            let known = last.entry(message.topic()).or_insert(label);
            *known = label.max(*known);
        }
    };
    for publish in &history.publishes {
        let label = Label::of(&publish.message);
        let first = *first_copies.entry(label.message).or_insert(label);
        if publish.acked.is_some_and(|at| at < audit.at) {
            note(&publish.message, if publish.claimed { first } else { label });
        }
    }
    if audit.at == history.last_audit().at {
        for (_, will) in wills::certainly_published(history) {
            note(&will.message, Label::of(&will.message));
        }
    }
    last
}

/// Whether an update from `oldest` on clears the topic or expires.
fn may_be_gone(history: &History, topic: &str, oldest: Label) -> bool {
    let wills = history.connections.iter().flat_map(|connection| &connection.will);
    let wills = wills.map(|will| (&will.message, will.expiry_secs.is_some()));
    let publishes = history.publishes.iter().map(|publish| &publish.message);
    let publishes = publishes.map(|message| (message, message.parts().expires_at.is_some()));
    publishes.chain(wills).any(|(message, expires)| {
        let is_update = message.parts().retain && message.topic() == topic;
        is_update && Label::of(message) >= oldest && (expires || message.parts().payload.is_empty())
    })
}
