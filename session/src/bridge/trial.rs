//! How a link finds out whether the upstream lacks QoS 2 or retained messages, when earlier links
//! have ended over either. If it does, the link ends here, and `link::habits` takes note.

use std::time::Duration;

use keelmq_protocol::{Ack, Packet, PacketId, Position, Stage};
use keelmq_storage::message::Message;

use super::watchdog::{Ping, Pings};
use crate::link::{Link, Unanswered};
use crate::outbound::Outbound;
use crate::time::{Now, Uptime};

/// How long the store may take to hand the suspect to a link.
const SUSPECT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) enum Trial {
    /// A PINGRESP shows that the link works.
    AwaitPing(Ping),
    /// A broker with QoS 2 answers any PUBREL (MQTT-4.3.3-2 in 3.1.1), and no message is at stake.
    AwaitPubComp(PacketId),
    /// For the retained message on which the upstream keeps hanging up.
    AwaitSuspect {
        at: Position,
        deadline: Uptime,
    },
    /// It has been sent without its retain flag.
    AwaitAck(Position, Message),
    /// A retained copy has followed at QoS 0. If the flag was not to blame, that puts the value right.
    AwaitCopy(Ping),
    Passed,
}

impl Trial {
    pub(super) fn of_qos2(pings: &mut Pings, outbound: &mut Outbound) -> Self {
        Self::AwaitPing(pings.send(outbound))
    }

    pub(super) fn of_retain(suspect: Position, now: Uptime) -> Self {
        Self::AwaitSuspect { at: suspect, deadline: now + SUSPECT_TIMEOUT }
    }

    /// Returns whether it is over.
    pub(super) fn poll(
        &mut self,
        link: &Link,
        pings: &mut Pings,
        outbound: &mut Outbound,
        now: &Now,
    ) -> bool {
        loop {
            *self = match self {
                Self::AwaitPing(ping) if pings.is_answered(*ping) => {
                    let id = outbound.window.end().packet_id();
                    outbound.reply(&Packet::PubRel(Ack::new(id)));
                    Self::AwaitPubComp(id)
                }
                Self::AwaitSuspect { deadline, .. }
                    if outbound.window.is_empty() && now.uptime < *deadline =>
                {
                    return false;
                }
                Self::AwaitSuspect { at, .. } => send_unretained(*at, link, outbound, now),
                Self::AwaitAck(at, _) if outbound.is_in_flight(*at) => return false,
                Self::AwaitAck(_, message) if link.taken.get().any => {
                    outbound.send_retained_copy(message, now);
                    Self::AwaitCopy(pings.send(outbound))
                }
                Self::AwaitAck(..) => Self::Passed,
                Self::AwaitCopy(ping) if pings.is_answered(*ping) => Self::Passed,
                Self::AwaitPing(_) | Self::AwaitPubComp(_) | Self::AwaitCopy(_) => return false,
                Self::Passed => return true,
            };
        }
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

    pub(super) fn unanswered(&self) -> Option<Unanswered> {
        match self {
            Self::AwaitPubComp(_) => Some(Unanswered::TrialPubRel),
            Self::AwaitCopy(_) => Some(Unanswered::TrialCopy),
            _ => None,
        }
    }

    pub(super) fn deadline(&self) -> Option<Uptime> {
        let Self::AwaitSuspect { deadline, .. } = self else { return None };
        Some(*deadline)
    }
}

/// The suspect may have expired or been purged since the last link.
fn send_unretained(suspect: Position, link: &Link, outbound: &mut Outbound, now: &Now) -> Trial {
    let head = outbound.window.waiting().next();
    let head = head.filter(|(at, stage, _)| *at == suspect && *stage != Stage::Released);
    let Some(message) = head.map(|(.., (message, _))| message.clone()) else {
        return Trial::Passed;
    };
    link.forwards_retain.set(false);
    outbound.send_out_of_turn(suspect, now);
    link.forwards_retain.set(link.agreement.takes_retained);
    Trial::AwaitAck(suspect, message)
}
