//! Guarantee 3, whichever nodes the publisher has used.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::QoS;

use super::{Verdict, deliveries};
use crate::arrival::DELAYED;
use crate::history::History;
use crate::label::Label;

pub fn queued_messages_arrive_in_publish_order(history: &History) -> Verdict {
    let mut placed = history.clone();
    placed
        .arrivals
        .retain(|it| it.publish.iter().all(|it| !history.is_stray(Label::of(&it.message))));
    deliveries::messages_arrive_in_publish_order(&placed)
}

pub fn direct_messages_arrive_once_and_in_publish_order(history: &History) -> Verdict {
    for (id, connection) in history.connections.iter().enumerate() {
        let (mut seen, mut latest) = (BTreeSet::new(), BTreeMap::new());
        for direct in connection.direct.iter().filter(|direct| !direct.is_retained) {
            let (label, parts) = (Label::of(&direct.message), direct.message.parts());
            // Nothing waits for a message at QoS 0, not even its publisher's next connection.
            let stream = (
                parts.publisher,
                parts.qos,
                (parts.qos == QoS::AtMostOnce).then_some(label.connection),
            );
            ensure!(seen.insert(label), "connection {id} got {label:?} twice");
            if !history.is_stray(label) && direct.message.topic() != DELAYED {
                let before = latest.insert(stream, label);
                ensure!(before < Some(label), "connection {id} got {label:?} after {before:?}");
            }
        }
    }
    Ok(())
}
