//! Finds out whether an MQTT 3.1.1 upstream has QoS 2, when earlier links have ended over it.
//!
//! A broker with QoS 2 answers any PUBREL (MQTT-4.3.3-2 in 3.1.1). So the bridge sends one for no
//! message, which puts nothing at stake, and `link::habits` takes note of the outcome.

use keelmq_protocol::{Ack, Packet, PacketId};

use super::watchdog::{Ping, Pings};
use crate::link::Link;
use crate::outbound::Outbound;

#[derive(Clone, Copy)]
pub(super) enum Trial {
    /// Before anything else is sent. A PINGRESP shows that the link works.
    AwaitPing(Ping),
    /// Beside the queue, which goes at QoS 1. An acknowledgement shows that the upstream works.
    AwaitAck,
    AwaitPubComp(PacketId),
    Passed,
}

impl Trial {
    /// Returns whether the upstream has passed.
    pub(super) fn poll(&mut self, link: &Link, pings: &Pings, outbound: &mut Outbound) -> bool {
        let is_due = match *self {
            Self::AwaitPing(ping) => pings.is_answered(ping),
            Self::AwaitAck => link.taken.get().any,
            Self::AwaitPubComp(_) => false,
            Self::Passed => return true,
        };
        if is_due {
            let id = outbound.window.end().packet_id();
            outbound.reply(&Packet::PubRel(Ack::new(id)));
            *self = Self::AwaitPubComp(id);
        }
        false
    }

    /// Returns whether the PUBCOMP was for the trial.
    pub(super) fn on_pubcomp(&mut self, id: PacketId, link: &Link) -> bool {
        let is_awaited = matches!(self, Self::AwaitPubComp(awaited) if *awaited == id);
        if is_awaited {
            link.note_taken(|taken| taken.trial_pubrel = true);
            *self = Self::Passed;
        }
        is_awaited
    }
}
