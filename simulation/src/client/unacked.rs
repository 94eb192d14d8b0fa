//! A client's publish, from its first PUBLISH until its packet id is free again.

use keelmq_protocol::{Ack, Packet, PacketId, Publish, QoS};

use super::link::Link;
use crate::history::{Draft, History, Label, Published, Update};

pub(super) struct Unacked {
    pub(super) packet_id: PacketId,
    /// `None` after the PUBREC.
    draft: Option<Draft>,
    /// The indexes in the history of the last PUBLISH, and of the last change to the packet id.
    attempt: usize,
    id_update: Option<usize>,
}

impl Unacked {
    /// Without a draft, it starts at the PUBREL.
    pub(super) fn new(packet_id: PacketId, draft: Option<Draft>) -> Self {
        Self { packet_id, draft, attempt: 0, id_update: None }
    }

    /// Sends its PUBLISH, or its PUBREL if it has had its PUBREC.
    pub(super) fn send(&mut self, link: &Link, dup: bool, history: &mut History) {
        let (connection, sent) = (link.connection, history.moment());
        if self.draft.as_ref().is_none_or(|draft| draft.qos == QoS::ExactlyOnce) {
            let (key, value) = (self.packet_id, self.draft.is_some());
            self.id_update = Some(history.packet_ids.len());
            history.packet_ids.push(Update { connection, key, value, sent, acked: None });
        }
        let Some(draft) = self.draft.clone() else {
            return link.send(Packet::PubRel(Ack::new(self.packet_id)));
        };
        self.attempt = history.publishes.len();
        let label = Label { connection, attempt: self.attempt, message: draft.id };
        let delayed = draft.delay_secs.map(|secs| format!("$delayed/{secs}/{}", draft.topic));
        link.send(Packet::Publish(Publish {
            dup,
            qos: draft.qos,
            retain: draft.retain,
            id: (draft.qos > QoS::AtMostOnce).then_some(self.packet_id),
            topic: delayed.as_ref().unwrap_or(&draft.topic),
            expiry_secs: draft.expiry_secs,
            properties: label.to_properties(),
            payload: &draft.payload(),
            ..Publish::default()
        }));
        let (sent_at, acked, is_refused) = (history.now, None, false);
        history.publishes.push(Published { label, draft, sent, sent_at, acked, is_refused });
    }

    /// Returns whether its packet id is free again.
    pub(super) fn on_answer(&mut self, ack: Ack<'_>, link: &Link, history: &mut History) -> bool {
        let (at, is_refused) = (history.moment(), ack.reason.is_error());
        if let Some(update) = self.id_update.map(|index| &mut history.packet_ids[index]) {
            (update.acked, update.value) = (Some(at), update.value && !is_refused);
        }
        let Some(draft) = self.draft.take() else { return true };
        let publish = &mut history.publishes[self.attempt];
        (publish.acked, publish.is_refused) = ((!is_refused).then_some(at), is_refused);
        let needs_release = draft.qos == QoS::ExactlyOnce && !is_refused;
        if needs_release {
            self.send(link, false, history);
        }
        !needs_release
    }
}
