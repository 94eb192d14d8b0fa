//! What an upstream has agreed to in its CONNACK.

use std::time::Duration;

use keelmq_protocol::{ConnAck, MAX_PACKET_SIZE, QoS, Reason, Version};

use super::plan::Plan;

/// An MQTT 3 broker cannot say how many open publishes it takes. This many suit QoS 1.
const V3_WINDOW: u16 = 20;

pub(crate) struct Agreement {
    /// The index of the URL in the plan.
    pub(crate) url: usize,
    pub(crate) dialect: Dialect,
    pub(crate) window: u16,
    /// Whether a QoS 2 message has its PUBREL before the next message is sent. Over MQTT 3,
    /// Mosquitto acknowledges and discards what exceeds its window, which may be as small as one.
    pub(crate) releases_each: bool,
    pub(crate) max_packet_size: u32,
    pub(crate) max_aliases: u16,
    pub(crate) max_qos: QoS,
    pub(crate) takes_retained: bool,
    pub(crate) keep_alive_secs: u16,
    /// Only a KeelMQ has one.
    pub(crate) broker_id: Option<String>,
    /// From the CONNECT to the CONNACK.
    pub(crate) round_trip: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    V5,
    /// With the bit by which Mosquitto's bridges ask for No Local and Retain As Published.
    V311Bridge,
    V311,
}

impl Agreement {
    pub(crate) fn new(
        plan: &Plan,
        url: usize,
        dialect: Dialect,
        connack: &ConnAck<'_>,
        round_trip: Duration,
    ) -> Self {
        let unannounced = if dialect == Dialect::V5 { u16::MAX } else { V3_WINDOW };
        let window = connack.receive_maximum.into_iter().chain(plan.max_inflight).min();
        let sizes = connack.maximum_packet_size.into_iter().chain(plan.max_packet_size);
        // MQTT-3.1.2-21
        let imposed_secs = connack.server_keep_alive_secs.filter(|&secs| secs > 0);
        Self {
            url,
            dialect,
            window: window.unwrap_or(unannounced),
            releases_each: dialect != Dialect::V5 && window.is_none(),
            max_packet_size: sizes.fold(MAX_PACKET_SIZE as u32, u32::min),
            max_aliases: connack.topic_alias_maximum.unwrap_or(0),
            max_qos: connack.maximum_qos.unwrap_or(QoS::ExactlyOnce),
            takes_retained: connack.retain_available.unwrap_or(true),
            keep_alive_secs: imposed_secs.unwrap_or(plan.keep_alive_secs),
            broker_id: connack.broker_id.map(String::from),
            round_trip,
        }
    }
}

impl Dialect {
    /// Those to try, the best first. `None` allows any version.
    pub(crate) fn allowed_by(version: Option<Version>) -> &'static [Self] {
        match version {
            None => &[Self::V5, Self::V311Bridge, Self::V311],
            Some(Version::V5) => &[Self::V5],
            Some(Version::V31 | Version::V311) => &[Self::V311Bridge, Self::V311],
        }
    }

    pub(crate) fn version(self) -> Version {
        if self == Self::V5 { Version::V5 } else { Version::V311 }
    }
}

/// The upstream's own words are quoted and cut short, since they end up in logs and terminals.
pub(crate) fn quote(reason: Reason, detail: Option<&str>) -> String {
    let detail = detail.map(|text| format!(" ({:?})", &text[..text.floor_char_boundary(200)]));
    format!("{reason}{}", detail.unwrap_or_default())
}
