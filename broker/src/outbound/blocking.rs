//! Holds back stored messages with text on which client libraries hang up.
//!
//! A publish with such text is refused, but the data folder may be older than that rule. Only
//! resends and retained messages are looked at, so that other deliveries pay nothing.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use keelmq_protocol::{Ack, Packet, Properties, QoS, Stage, Version, Violation, check_topic_text};
use keelmq_storage::drops::DropCause;
use keelmq_storage::message::Message;

use super::Outbound;

/// Every new subscription meets the same retained messages, so they get one warning in this time.
const WARNING_PERIOD: Duration = Duration::from_secs(60);

static WARNED_AT: Mutex<Option<Instant>> = Mutex::new(None);

impl Outbound {
    /// Ends the resumed deliveries that may be why the last connection of `client` has ended.
    pub fn drop_blocking_resends(&mut self, client: &str) {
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
            // It may have had the first copy, and would then hold on to the packet id.
            if qos == QoS::ExactlyOnce {
                self.reply(&Packet::PubRel(Ack::new(at.packet_id())));
            }
            self.end(at, Some(DropCause::Refused));
        }
    }

    /// Whether a retained message can be sent to a new subscription. If not, it counts as dropped.
    pub fn passes_text_check(&mut self, retained: &Message) -> bool {
        let Err(why) = self.check_text(retained) else { return true };
        self.drops.add(DropCause::Refused, 1);
        let mut warned_at = WARNED_AT.lock().unwrap_or_else(PoisonError::into_inner);
        if warned_at.is_none_or(|at| at.elapsed() >= WARNING_PERIOD) {
            *warned_at = Some(Instant::now());
            tracing::warn!(
                topic = retained.topic(),
                detail = why.detail,
                "left out a retained message that would block subscribers; remove it with \
                 `keelmq retained delete`"
            );
        }
        false
    }

    fn check_text(&self, message: &Message) -> Result<(), Violation> {
        check_topic_text(message.topic())?;
        // Only MQTT 5 carries properties.
        if self.encoder.version != Version::V5 {
            return Ok(());
        }
        let parts = message.parts();
        Properties::from_bytes(parts.properties).unwrap_or_default().check(parts.payload)
    }
}
