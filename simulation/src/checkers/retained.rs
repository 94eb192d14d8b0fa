//! One client's retained updates apply in order, and no subscriber is left with an old value.

use std::collections::BTreeMap;

use keelmq_protocol::{QoS, matches};
use keelmq_storage::policy::Quota;

use super::Verdict;
use super::promises::{Standing, promises, standing};
use crate::history::{Draft, History, Label, Moment, Received, Way};

pub(super) fn updates_apply_in_order(history: &History) -> Verdict {
    let promises = promises(history);
    for audit in &history.audits {
        let is_last = audit.at == history.last_audit().at;
        let mut oldest = BTreeMap::new();
        for promise in promises.iter().filter(|it| it.draft.retain && (is_last || it.to < audit.at))
        {
            if !history.is_unordered(promise.label) {
                let known = oldest.entry(&*promise.draft.topic).or_insert(promise.label);
                *known = promise.label.max(*known);
            }
        }
        for (topic, oldest) in oldest {
            let is_allowed = |label: Label| label >= oldest || history.is_unordered(label);
            match audit.retained.iter().find(|it| it.topic == topic).map(|it| it.label) {
                Some(found) => {
                    ensure!(is_allowed(found), "{topic} holds {found:?}, not {oldest:?}")
                }
                None => ensure!(clears(history, topic).any(is_allowed), "{topic} lost {oldest:?}"),
            }
        }
    }
    Ok(())
}

/// In a stored queue, a value that a SUBSCRIBE has read never follows a newer update.
pub(super) fn no_stored_value_follows_a_newer_update(history: &History) -> Verdict {
    let by_position =
        BTreeMap::from_iter(history.received().map(|(session, id, it)| ((session, id), it)));
    let mut newest = BTreeMap::new();
    for ((session, _), received) in by_position.into_iter().filter(|it| it.1.way() == Way::Ordinary)
    {
        let label = received.label;
        // An update that was never acknowledged may reach a queue, and not the lane or the node that
        // would retain it.
        let is_stored = received.is_retained
            || (history.layout.is_lone() && history.layout.lanes == 1)
            || (!label.is_will() && history.publishes[label.attempt].acked.is_some());
        if history.original(label).retain && is_stored && !history.is_unordered(label) {
            let newest = newest.entry((session, &received.topic)).or_insert(label);
            ensure!(!received.is_retained || label >= *newest, "{label:?} followed {newest:?}");
            *newest = label.max(*newest);
        }
    }
    Ok(())
}

/// It gets an acknowledged update live or reads it, and reads no older value afterwards.
pub(super) fn a_subscription_ends_up_with_the_last_value(history: &History) -> Verdict {
    // A full queue may drop the value.
    if history.layout.quota != Quota::default() {
        return Ok(());
    }
    let (acknowledged, standing) = (history.acknowledged(), standing(history, None));
    for value in history.last_audit().retained.iter().filter(|it| it.qos > QoS::AtMostOnce) {
        let label = value.label;
        let is_acked = acknowledged.iter().any(|(first, _)| first.label.message == label.message);
        // With one replica, a read does not wait for the outbox of a shard that is down.
        let is_forwarded = value.qos == QoS::ExactlyOnce || label.is_will();
        let may_be_missed =
            is_forwarded && history.layout.replicas == 1 && !history.layout.is_lone();
        // A later update at QoS 0 makes a page skip the topic, even if a full disk keeps it from the
        // store.
        let may_be_skipped = updates(history, &value.topic)
            .any(|(later, draft)| later > label && draft.qos == QoS::AtMostOnce);
        if !(is_acked || label.is_will()) || may_be_missed || may_be_skipped {
            continue;
        }
        for standing in standing.iter().filter(|it| must_have(history, it, value)) {
            let seen = values_seen(history, standing, &value.topic);
            // A later update that was never acknowledged may reach a queue and not the store.
            let is_last = |it: &Received| {
                it.label.message == label.message
                    || (history.original(it.label).retain && !it.is_retained && it.label > label)
            };
            let is_current =
                seen.iter().rfind(|it| is_last(it) || it.is_retained).is_some_and(|it| is_last(it));
            let (id, seen) =
                (standing.id, Vec::from_iter(seen.iter().map(|it| (it.label, it.is_retained))));
            ensure!(
                is_current,
                "connection {id} saw {seen:?} of {}, which holds {label:?}",
                value.topic
            );
        }
    }
    Ok(())
}

fn must_have(history: &History, standing: &Standing<'_>, value: &Received) -> bool {
    let is_open =
        standing.connection.session().is_some() || history.successors(standing.id).next().is_none();
    // At QoS 0 or with No Local, another filter of the session may bring the values another way.
    let has_only_queued = history.subscriptions.iter().all(|change| {
        let options = change.value.map(|terms| terms.options);
        history.connections[change.connection].client != standing.connection.client
            || options.is_none_or(|it| it.qos > QoS::AtMostOnce && !it.no_local)
    });
    is_open
        && has_only_queued
        && !standing.connection.is_upstream
        && standing.until == Moment::MAX
        && matches(standing.filter, &value.topic)
}

fn values_seen<'a>(
    history: &'a History,
    standing: &Standing<'a>,
    topic: &str,
) -> Vec<&'a Received> {
    let session = standing.connection.session();
    let queued = history.received().filter(|it| Some(it.0) == session).map(|(.., it)| it);
    let direct = standing.connection.direct.iter().filter(|_| session.is_none());
    queued.chain(direct).filter(|it| it.way() == Way::Ordinary && it.topic == topic).collect()
}

/// The updates that clear `topic`, or expire.
fn clears<'a>(history: &'a History, topic: &'a str) -> impl Iterator<Item = Label> + 'a {
    updates(history, topic).filter(|(_, draft)| draft.may_clear()).map(|(label, _)| label)
}

/// The publishes and wills that retain a message on `topic`.
fn updates<'a>(history: &'a History, topic: &'a str) -> impl Iterator<Item = (Label, &'a Draft)> {
    let wills = history.connections.iter().enumerate();
    let wills = wills.filter_map(|(id, it)| Some((Label::will(id), it.will.as_ref()?)));
    let all = history.publishes.iter().map(|it| (it.label, &it.draft)).chain(wills);
    all.filter(move |(_, draft)| draft.topic == topic && draft.retain)
}
