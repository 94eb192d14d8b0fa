//! One connection of a client: packets out, packets in, and the proofs that it is served.

use std::collections::VecDeque;

use keelmq_protocol::{Connect, Packet, Publish, Version, frame_len};

use crate::history::{History, Moment, Received};
use crate::socket::Socket;

/// The client's end of a connection.
pub struct Link {
    pub node: usize,
    /// Its index in the history.
    pub connection: usize,
    pub is_accepted: bool,
    pub(super) socket: Socket,
    pub(super) input: Vec<u8>,
    /// When each unanswered PINGREQ was sent.
    pub(super) pings: VecDeque<Moment>,
    /// The unanswered SUBSCRIBEs and UNSUBSCRIBEs, by index in the history.
    pub(super) subscribes: VecDeque<usize>,
}

impl Link {
    pub(super) fn send(&self, packet: Packet<'_>) {
        tracing::debug!(connection = self.connection, "sends {}", describe(&packet));
        let mut bytes = Vec::new();
        packet.encode(Version::V5, &mut bytes);
        self.socket.send(&bytes);
    }

    pub(super) fn next_packet<'a>(&self, input: &mut &'a [u8]) -> Option<Packet<'a>> {
        let frame = input.split_off(..frame_len(input).expect("a broker sends valid frames")?)?;
        let packet = Packet::decode(frame, Version::V5).expect("a broker sends valid packets");
        tracing::debug!(connection = self.connection, "reads {}", describe(&packet));
        Some(packet)
    }

    pub(super) fn ping(&mut self, history: &mut History) {
        if self.is_accepted {
            self.pings.push_back(history.moment());
            self.send(Packet::PingReq);
        }
    }

    pub(super) fn on_pingresp(&mut self, history: &mut History) {
        history.connections[self.connection].alive = self.pings.pop_front().expect("it has pinged");
    }

    /// Notes only what shows that the broker serves it. Returns whether it is still open.
    pub(super) fn read_abandoned(&mut self, history: &mut History) -> bool {
        let is_open = self.socket.receive(&mut self.input);
        let input = std::mem::take(&mut self.input);
        let mut rest = &input[..];
        while let Some(packet) = self.next_packet(&mut rest) {
            let connection = &mut history.connections[self.connection];
            match packet {
                Packet::PingResp => self.on_pingresp(history),
                Packet::Disconnect(_) => connection.is_closed_by_broker = true,
                Packet::Publish(publish) if connection.session().is_none() => {
                    connection.direct.push(Received::of(&publish));
                }
                Packet::ConnAck(connack)
                    if connection.is_intruder && !connack.reason.is_error() =>
                {
                    connection.accepted = Some(connection.opened);
                }
                _ => {}
            }
        }
        self.input = rest.into();
        is_open
    }
}

/// A line for the trace.
fn describe(packet: &Packet<'_>) -> String {
    match packet {
        Packet::Publish(publish) => {
            let Publish { topic, qos, id, dup, retain, subscription_ids, .. } = publish;
            let label = Received::of(publish).label;
            format!(
                "{label:?} {topic} {qos:?} {id:?} dup={dup} retain={retain} {subscription_ids:?}"
            )
        }
        Packet::Connect(connect) => {
            let will = connect.will.as_ref().map(|it| (it.topic, it.qos, it.retain, it.delay_secs));
            let Connect { clean_start, session_expiry_secs, .. } = **connect;
            format!("Connect clean={clean_start} expiry={session_expiry_secs:?} will={will:?}")
        }
        _ => format!("{:.200}", format!("{packet:?}")),
    }
}
