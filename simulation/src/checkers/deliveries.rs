//! Messages arrive intact, once and in order, and by the rules for PUBLISH and PUBREL.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::{QoS, matches};

use super::Verdict;
use crate::history::{History, Label, Received, Way};
use crate::topics::BRIDGED_IN;
use crate::topics::{DEAD, GROUP};

pub(super) fn only_what_was_published_arrives(history: &History) -> Verdict {
    for received in history.seen() {
        let (label, original) = (received.label, history.original(received.label));
        let topic = match received.way() {
            Way::DeadLetter => &format!("{DEAD}/{}", original.topic),
            _ => &original.topic,
        };
        let is_intact = received.topic == *topic
            && received.qos <= original.qos
            && (original.retain || !received.is_retained)
            && received.payload == original.payload();
        ensure!(is_intact, "{label:?} was changed");
        let is_refused = !label.is_will() && history.publishes[label.attempt].is_refused;
        ensure!(!is_refused, "{label:?} was refused, and yet arrived");
    }
    let sessions = history.connections.iter().filter_map(|it| Some((it.session()?, it.client)));
    let clients = BTreeMap::from_iter(sessions);
    let queued = history.received().map(|(session, _, it)| (clients[&session], it));
    let direct =
        history.connections.iter().flat_map(|it| it.direct.iter().map(|sent| (it.client, sent)));
    for (client, received) in queued.chain(direct) {
        let (label, original) = (received.label, history.original(received.label));
        let is_downgraded =
            received.qos < original.qos && !has_asked_for(history, client, received);
        ensure!(!is_downgraded, "client {client} got {label:?} at {:?}", received.qos);
        let keeps_expiry = received.expiry_secs.is_some() == original.expiry_secs.is_some();
        ensure!(keeps_expiry, "{label:?} arrived with the expiry {:?}", received.expiry_secs);
    }
    Ok(())
}

/// Whether the client has ever subscribed to the message's topic at the QoS at which it came.
fn has_asked_for(history: &History, client: usize, received: &Received) -> bool {
    history.subscriptions.iter().any(|change| {
        history.connections[change.connection].client == client
            && change.value.is_some_and(|terms| terms.options.qos == received.qos)
            && match received.way() {
                Way::Job => &*change.key == GROUP,
                _ => matches(&change.key, &received.topic),
            }
    })
}

/// A will, a QoS 2 message and any one PUBLISH each reach a session once. They reach a group once
/// too, unless it sends them below QoS 2.
pub(super) fn nothing_is_queued_twice(history: &History) -> Verdict {
    let (mut places, mut handed_over) = (BTreeMap::new(), BTreeSet::new());
    for (session, packet_id, received) in history.received().filter(|it| !it.2.is_retained) {
        let (label, is_job) = (received.label, received.way() == Way::Job);
        if is_job && received.qos < QoS::ExactlyOnce {
            continue;
        }
        let is_exact = history.original(label).qos == QoS::ExactlyOnce;
        let receiver = (!is_job).then_some(session);
        let name = (receiver, received.way(), label.message, (!is_exact).then_some(label.attempt));
        let first = *places.entry(name).or_insert((session, packet_id));
        ensure!(first == (session, packet_id), "{label:?} is {first:?}, and {packet_id:?} too");
        if received.qos == QoS::ExactlyOnce && received.is_handed_over {
            ensure!(handed_over.insert(name), "{session:?} got {label:?} twice at QoS 2");
        }
    }
    Ok(())
}

/// A packet id keeps its message, a resend has DUP, and no PUBLISH follows its PUBREL.
pub(super) fn resends_keep_to_the_handshake(history: &History) -> Verdict {
    let (mut published, mut released) = (BTreeMap::new(), BTreeSet::new());
    for arrival in &history.arrivals {
        let name = (arrival.session, arrival.packet_id);
        let Some(received) = &arrival.publish else {
            ensure!(published.contains_key(&name), "{name:?} was released before it was sent");
            released.insert(name);
            continue;
        };
        ensure!(!released.contains(&name), "{name:?} was published after its PUBREL");
        let content =
            (received.label, received.qos, received.is_retained, &received.subscription_ids);
        if let Some(before) = published.insert(name, content) {
            ensure!(before == content, "{name:?} was {before:?}, and then {content:?}");
            ensure!(received.dup, "{name:?} was sent again without DUP");
        }
    }
    Ok(())
}

pub(super) fn queued_messages_arrive_in_publish_order(history: &History) -> Verdict {
    let (mut seen, mut latest) = (BTreeSet::new(), BTreeMap::new());
    for (session, packet_id, received) in history.received() {
        // A crash can bring back a message that was dropped as expired while later ones were sent.
        let may_expire = history.original(received.label).expiry_secs.is_some();
        if seen.insert((session, packet_id)) && is_ordered(history, received) && !may_expire {
            let (label, flow) = (received.label, flow(history, received));
            let before = latest.insert((session, flow), label);
            ensure!(before < Some(label), "{session:?} got {label:?} after {before:?}");
        }
    }
    Ok(())
}

pub(super) fn direct_messages_arrive_once_and_in_publish_order(history: &History) -> Verdict {
    for (id, connection) in history.connections.iter().enumerate() {
        let (mut seen, mut latest) = (BTreeSet::<(Way, Label)>::new(), BTreeMap::new());
        for received in connection.direct.iter().filter(|it| !it.is_retained) {
            let label = received.label;
            // A bridge's publish that was given up for a shard that is down comes again with the same
            // label, where a client's gets a new one.
            let may_be_resent = received.topic == BRIDGED_IN
                && !connection.is_upstream
                && !history.layout.is_lone();
            let is_first = seen.insert((received.way(), label));
            ensure!(is_first || may_be_resent, "connection {id} got {label:?} twice");
            if is_first && is_ordered(history, received) {
                let before = latest.insert(flow(history, received), label);
                ensure!(before < Some(label), "connection {id} got {label:?} after {before:?}");
            }
        }
    }
    Ok(())
}

/// Whether its place among its publisher's messages is promised.
fn is_ordered(history: &History, received: &Received) -> bool {
    matches!(received.way(), Way::Ordinary | Way::Replayed(_))
        && !(received.is_retained || received.is_delayed() || history.is_unordered(received.label))
}

/// Order is promised among the messages that have all this in common.
fn flow(history: &History, received: &Received) -> impl Ord + use<> {
    let (label, qos) = (received.label, history.original(received.label).qos);
    // Nothing waits for a message at QoS 0, not even its publisher's next connection.
    let connection = (qos == QoS::AtMostOnce).then_some(label.connection);
    (received.way(), history.publisher(label), connection, qos, received.qos)
}
