//! What a broker says it cannot do. A case that would overstep is skipped, not failed.

use super::verdict::{Verdict, skip_unless};
use crate::wire::{Connack, Packet, Version};

/// Read from an MQTT 5 CONNACK. MQTT 3.1.1 cannot announce limits, so the same ones are assumed there.
#[derive(Clone, Debug, Default)]
pub(super) struct Limits {
    pub connack: Option<Connack>,
}

impl Limits {
    fn announced<T>(&self, property: fn(&crate::wire::Properties) -> Option<T>) -> Option<T> {
        property(&self.connack.as_ref()?.properties)
    }

    pub fn max_qos(&self) -> u8 {
        self.announced(|list| list.maximum_qos()).unwrap_or(2)
    }

    pub fn has_retain(&self) -> bool {
        self.announced(|list| list.retain_available()) != Some(0)
    }

    pub fn max_alias(&self) -> u16 {
        self.announced(|list| list.topic_alias_maximum()).unwrap_or(0)
    }

    pub fn max_packet_bytes(&self) -> Option<usize> {
        self.announced(|list| list.maximum_packet_size()).map(|bytes| bytes as usize)
    }

    /// Skips the case if `packet` uses something that the broker has ruled out.
    pub fn admit(&self, packet: &Packet, version: Version) -> Verdict {
        match packet {
            Packet::Connect(connect) => {
                connect
                    .will
                    .iter()
                    .try_for_each(|will| self.admit_message(will.qos, will.retain))?;
            }
            Packet::Publish(publish) => {
                self.admit_message(publish.qos, publish.retain)?;
                let alias = publish.properties.topic_alias().unwrap_or(0);
                skip_unless(alias <= self.max_alias(), "the broker allows too few topic aliases")?;
            }
            Packet::Subscribe(subscribe) => {
                let has_ids = self.announced(|list| list.subscription_ids_available()) != Some(0);
                let needs_ids =
                    version == Version::V5 && subscribe.properties.subscription_id().is_some();
                skip_unless(has_ids || !needs_ids, "the broker has no subscription identifiers")?;
                subscribe.filters.iter().try_for_each(|(filter, _)| self.admit_filter(filter))?;
            }
            _ => {}
        }
        let fits =
            self.max_packet_bytes().is_none_or(|limit| packet.encode(version).len() <= limit);
        skip_unless(fits, "the broker's Maximum Packet Size is too small")
    }

    fn admit_message(&self, qos: u8, retain: bool) -> Verdict {
        skip_unless(
            qos <= self.max_qos(),
            &format!("the broker's Maximum QoS is {}", self.max_qos()),
        )?;
        skip_unless(!retain || self.has_retain(), "the broker has no retained messages")
    }

    fn admit_filter(&self, filter: &str) -> Verdict {
        let has_wildcards = self.announced(|list| list.wildcards_available()) != Some(0);
        let has_shared = self.announced(|list| list.shared_available()) != Some(0);
        skip_unless(
            has_wildcards || !filter.contains(['+', '#']),
            "the broker has no wildcard subscriptions",
        )?;
        skip_unless(
            has_shared || !filter.starts_with("$share/"),
            "the broker has no shared subscriptions",
        )
    }
}
