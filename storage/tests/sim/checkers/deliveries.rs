//! Guarantees 2 and 3, and the rules for PUBLISH and PUBREL, as receivers see them.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::QoS;
use keelmq_storage::message::Parts;

use super::Verdict;
use crate::arrival::{DELAYED, Way};
use crate::history::History;
use crate::label::Label;

pub fn only_what_was_published_arrives(history: &History) -> Verdict {
    let retained = history.audits.iter().flat_map(|audit| &audit.retained);
    let received = history.received().map(|(.., it)| it);
    let received = received.filter(|it| it.way() != Way::DeadLetter).map(|it| &it.message);
    for message in received.chain(retained) {
        let (label, parts) = (Label::of(message), Label::as_published(message));
        if label.is_will() {
            let will = history.connections[label.connection].will.as_ref().unwrap();
            let is_intact = parts == Parts { expires_at: parts.expires_at, ..will.message.parts() };
            ensure!(is_intact, "{label:?} was changed");
        } else {
            ensure!(
                parts == history.publishes[label.copy].message.parts(),
                "{label:?} was changed"
            );
            ensure!(!history.publishes[label.copy].void, "{label:?} was refused, yet stored");
        }
    }
    let false_ack = history.publishes.iter().position(|it| it.void && it.acked.is_some());
    ensure!(false_ack.is_none(), "copy {false_ack:?} was acknowledged after a takeover");
    Ok(())
}

/// A will, a QoS 2 message and any one PUBLISH each reach a session once. So they do a group,
/// unless it sends them below QoS 2.
pub fn nothing_is_queued_twice(history: &History) -> Verdict {
    let (mut places, mut handed_over) = (BTreeMap::new(), BTreeSet::new());
    for (session, packet_id, received) in history.received().filter(|it| !it.2.is_leased()) {
        let label = Label::of(&received.message);
        let is_exact = received.message.parts().qos == QoS::ExactlyOnce;
        let receiver = (!received.is_shared()).then_some(session);
        let name = (receiver, received.way(), label.message, (!is_exact).then_some(label.copy));
        if received.is_shared() && received.grant.qos < QoS::ExactlyOnce {
            continue;
        }
        let first = *places.entry(name).or_insert((session, packet_id));
        ensure!(first == (session, packet_id), "{label:?} is {first:?}, and {packet_id:?} too");
        if received.grant.qos == QoS::ExactlyOnce && received.handed_over {
            ensure!(handed_over.insert(name), "{session:?} got {label:?} twice at QoS 2");
        }
    }
    Ok(())
}

pub fn messages_arrive_in_publish_order(history: &History) -> Verdict {
    let (mut seen, mut latest) = (BTreeSet::new(), BTreeMap::new());
    for (session, packet_id, received) in history.received() {
        let (label, parts) = (Label::of(&received.message), received.message.parts());
        // A crash can bring back a message that was dropped as expired while later ones were sent.
        let is_exempt = parts.expires_at.is_some()
            || received.is_leased()
            || received.message.topic() == DELAYED
            || matches!(received.way(), Way::Shared | Way::DeadLetter);
        if seen.insert((session, packet_id)) && !is_exempt {
            // Nothing waits for a message at QoS 0, not even its publisher's next connection.
            let publisher =
                (parts.publisher, (parts.qos == QoS::AtMostOnce).then_some(label.connection));
            let stream = (session, received.way(), publisher, parts.qos, received.grant.qos);
            let before = latest.insert(stream, label);
            ensure!(before < Some(label), "{session:?} got {label:?} after {before:?}");
        }
    }
    Ok(())
}

/// A packet id keeps its message, a resend has DUP, and no PUBLISH follows its PUBREL.
pub fn resends_keep_to_the_handshake(history: &History) -> Verdict {
    let (mut published, mut released) = (BTreeMap::new(), BTreeSet::new());
    for arrival in &history.arrivals {
        let name = (arrival.session, arrival.packet_id);
        let Some(received) = &arrival.publish else {
            ensure!(published.contains_key(&name), "{name:?} was released before it was sent");
            released.insert(name);
            continue;
        };
        ensure!(!released.contains(&name), "{name:?} was published after its PUBREL");
        let content = (Label::of(&received.message), &received.grant);
        if let Some(before) = published.insert(name, content) {
            ensure!(before == content, "{name:?} was {before:?}, and then {content:?}");
            ensure!(received.dup, "{name:?} was sent again without DUP");
        }
    }
    Ok(())
}
