//! Drops stored messages with text on which client libraries hang up.
//!
//! The broker refuses a publish with such text, but a data folder may be older than that rule. Only
//! resends and retained messages are checked, so that other deliveries pay nothing.

use keelmq_protocol::{Ack, Packet, Properties, QoS, Stage, Version, Violation, check_topic_text};
use keelmq_storage::drops::DropCause;
use keelmq_storage::message::Message;

use super::Outbound;
use crate::time::Now;

impl Outbound {
    /// Ends the resumed deliveries that may be why the last connection of `client` has ended.
    pub(crate) fn drop_blocking_resends(&mut self, client: &str, now: &Now) {
        let begun = self.window.waiting().filter(|(_, stage, _)| *stage == Stage::Published);
        let blocking = Vec::from_iter(begun.filter_map(|(at, _, (message, grant))| {
            Some((self.check_text(message).err()?, at, message.clone(), grant.qos))
        }));
        if let Some((why, _, message, _)) = blocking.first() {
            let (topic, detail, count) = (message.topic(), why.detail, blocking.len());
            tracing::warn!(
                client,
                topic,
                detail,
                count,
                "dropped stored messages that would block the client"
            );
        }
        for (_, at, _, qos) in blocking {
            // If the client got the first copy, it keeps the packet id until a PUBREL.
            if qos == QoS::ExactlyOnce {
                self.reply(&Packet::PubRel(Ack::new(at.packet_id())));
            }
            self.end(at, Some(DropCause::Refused), now);
        }
    }

    pub(crate) fn check_text(&self, message: &Message) -> Result<(), Violation> {
        check_topic_text(message.topic())?;
        // Only MQTT 5 carries properties.
        if self.encoder.version != Version::V5 {
            return Ok(());
        }
        let parts = message.parts();
        Properties::from_bytes(parts.properties).unwrap_or_default().check(parts.payload)
    }
}
