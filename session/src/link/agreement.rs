//! What an upstream has agreed to in its CONNACK.

use std::time::Duration;

use keelmq_protocol::{ConnAck, MAX_PACKET_SIZE, QoS, Reason};

use super::habits::Habits;
use super::offer::{Dialect, Offer};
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
    /// Whether `remote_state_topic` is in use, and is retained.
    pub(crate) has_will: bool,
    pub(crate) retains_state: bool,
    /// Whether the session on the upstream ends with the link.
    pub(crate) is_clean: bool,
    pub(crate) keep_alive_secs: u16,
    /// Whether the CONNECT had to do without the user property that asks for the upstream's id.
    pub(crate) refuses_broker_id: bool,
    /// Only a KeelMQ has one.
    pub(crate) broker_id: Option<String>,
    /// From the CONNECT to the CONNACK.
    pub(crate) round_trip: Duration,
}

impl Agreement {
    pub(crate) fn new(
        plan: &Plan,
        url: usize,
        Offer { dialect, has_broker_id, will, is_clean }: Offer,
        habits: &Habits,
        connack: &ConnAck<'_>,
        round_trip: Duration,
    ) -> Self {
        let unannounced = if dialect == Dialect::V5 { u16::MAX } else { V3_WINDOW };
        let window = connack.receive_maximum.into_iter().chain(plan.max_inflight).min();
        let sizes = connack.maximum_packet_size.into_iter().chain(plan.max_packet_size);
        // MQTT-3.1.2-21
        let imposed_secs = connack.server_keep_alive_secs.filter(|&secs| secs > 0);
        let known_qos = if habits.lacks_qos2() { QoS::AtLeastOnce } else { QoS::ExactlyOnce };
        let refuses_retain = habits.refuses_retain || connack.retain_available == Some(false);
        let takes_retained = plan.forward_retain && !refuses_retain;
        Self {
            url,
            dialect,
            window: window.unwrap_or(unannounced),
            releases_each: dialect != Dialect::V5 && window.is_none(),
            max_packet_size: sizes.fold(MAX_PACKET_SIZE as u32, u32::min),
            max_aliases: connack.topic_alias_maximum.unwrap_or(0),
            max_qos: connack.maximum_qos.unwrap_or(known_qos),
            takes_retained,
            has_will: will.is_some() && habits.takes_state(),
            retains_state: takes_retained
                && habits.retains_state()
                && will.is_some_and(|will| will.retain),
            is_clean: is_clean || connack.session_expiry_secs == Some(0),
            keep_alive_secs: imposed_secs.unwrap_or(plan.keep_alive_secs),
            refuses_broker_id: dialect == Dialect::V5 && !has_broker_id,
            broker_id: connack.broker_id.map(String::from),
            round_trip,
        }
    }

    pub(crate) fn is_keelmq(&self) -> bool {
        self.broker_id.is_some()
    }

    pub(crate) fn has_qos2(&self) -> bool {
        self.max_qos == QoS::ExactlyOnce
    }
}

/// The upstream's own words are quoted and cut short, since they end up in logs and terminals.
pub(crate) fn quote(reason: Reason, detail: Option<&str>) -> String {
    let detail = detail.map(|text| format!(" ({:?})", &text[..text.floor_char_boundary(200)]));
    format!("{reason}{}", detail.unwrap_or_default())
}
