//! An ordered stream without loss from one incarnation to another, over a network that may drop
//! frames.
//!
//! Segments are numbered, and kept until they are acknowledged. Nothing is sent again on a timer,
//! which would flood a slow link. Instead the sender probes, and goes back when told of a gap.

use std::collections::VecDeque;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::frame;

const SEGMENT_BYTES: usize = 256 << 10;

/// A further segment is sent only while less than this is unacknowledged.
const WINDOW_BYTES: usize = 8 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Packet {
    Segment {
        pass: u64,
        number: u64,
        bytes: Bytes,
    },
    /// The segments up to `sent` have been sent.
    Probe {
        pass: u64,
        sent: u64,
    },
    /// The segments up to `received` have arrived. The next was lost in the pass `gap`.
    Ack {
        received: u64,
        gap: Option<u64>,
    },
}

/// Both directions between two incarnations. A `T` is returned once the message that it was sent
/// with has arrived.
pub(super) struct Channel<T> {
    filling: Segment<Vec<u8>, T>,
    /// The segments after `acked`.
    unacked: VecDeque<Segment<Bytes, T>>,
    acked: u64,
    sent: u64,
    sent_bytes: usize,
    /// How often the sender has gone back to resend. A gap reported for an earlier pass is ignored.
    pass: u64,
    is_probe_due: bool,

    received: u64,
    /// The acknowledgement to send next, with its gap.
    pending_ack: Option<Option<u64>>,
}

struct Segment<B, T> {
    bytes: B,
    waiting: Vec<T>,
}

impl<T> Channel<T> {
    pub(super) fn new() -> Self {
        Self {
            filling: Segment { bytes: Vec::new(), waiting: Vec::new() },
            unacked: VecDeque::new(),
            acked: 0,
            sent: 0,
            sent_bytes: 0,
            pass: 0,
            is_probe_due: false,
            received: 0,
            pending_ack: None,
        }
    }

    #[inline]
    pub(super) fn send(&mut self, message: &impl Serialize, waiting: Option<T>) {
        frame::append(message, &mut self.filling.bytes);
        self.filling.waiting.extend(waiting);
        if self.filling.bytes.len() >= SEGMENT_BYTES {
            self.seal();
        }
    }

    /// Returns the next messages, if `packet` brings them. If it is an acknowledgement, the waits
    /// of the acknowledged messages go to `arrived`.
    pub(super) fn receive(&mut self, packet: Packet, arrived: &mut Vec<T>) -> Option<Bytes> {
        let (pass, last) = match packet {
            Packet::Segment { number, bytes, .. } if number == self.received + 1 => {
                (self.received, self.pending_ack) = (number, Some(None));
                return Some(bytes);
            }
            Packet::Segment { pass, number: last, .. } | Packet::Probe { pass, sent: last } => {
                (pass, last)
            }
            Packet::Ack { received, gap } => {
                self.on_ack(received, gap, arrived);
                return None;
            }
        };
        self.pending_ack = Some(Some(pass).filter(|_| last > self.received));
        None
    }

    fn on_ack(&mut self, received: u64, gap: Option<u64>, arrived: &mut Vec<T>) {
        while self.acked < received
            && let Some(segment) = self.unacked.pop_front()
        {
            self.acked += 1;
            self.sent_bytes -= if self.acked <= self.sent { segment.bytes.len() } else { 0 };
            arrived.extend(segment.waiting);
        }
        self.sent = self.sent.max(self.acked);
        if gap == Some(self.pass) {
            (self.sent, self.sent_bytes, self.pass) = (self.acked, 0, self.pass + 1);
        }
    }

    pub(super) fn tick(&mut self) {
        self.is_probe_due = self.sent > self.acked;
    }

    pub(super) fn transmit(&mut self, mut send: impl FnMut(Packet)) {
        if let Some(gap) = self.pending_ack.take() {
            send(Packet::Ack { received: self.received, gap });
        }
        self.seal();
        while self.sent_bytes < WINDOW_BYTES
            && let Some(segment) = self.unacked.get((self.sent - self.acked) as usize)
        {
            (self.sent, self.sent_bytes) = (self.sent + 1, self.sent_bytes + segment.bytes.len());
            send(Packet::Segment {
                pass: self.pass,
                number: self.sent,
                bytes: segment.bytes.clone(),
            });
        }
        if std::mem::take(&mut self.is_probe_due) {
            send(Packet::Probe { pass: self.pass, sent: self.sent });
        }
    }

    /// The waits of all messages that may not have arrived.
    pub(super) fn close(mut self) -> impl Iterator<Item = T> {
        self.seal();
        self.unacked.into_iter().flat_map(|segment| segment.waiting)
    }

    fn seal(&mut self) {
        if !self.filling.bytes.is_empty() {
            let Segment { bytes, waiting } = &mut self.filling;
            let (bytes, waiting) = (std::mem::take(bytes).into(), std::mem::take(waiting));
            self.unacked.push_back(Segment { bytes, waiting });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_arrive_once_and_in_order_through_loss_repeats_and_reordering() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut ends = [Channel::<u32>::new(), Channel::new()];
            let mut in_flight: Vec<(usize, Vec<u8>)> = Vec::new();
            let (mut read, mut arrived) = (Vec::<u32>::new(), Vec::new());
            for turn in 0..3000 {
                if turn < 500 {
                    ends[0].send(&turn, Some(turn));
                }
                let from = random.usize(..2);
                if random.u8(..10) == 0 {
                    ends[from].tick();
                }
                ends[from].transmit(|packet| in_flight.push((1 - from, frame::encode(&packet))));
                while in_flight.len() > random.usize(..4) {
                    let (to, packet) = in_flight.remove(random.usize(..in_flight.len().min(2)));
                    let copies = if turn < 1000 { [0, 1, 1, 1, 2][random.usize(..5)] } else { 1 };
                    for _ in 0..copies {
                        let packet = frame::items(&packet).next().unwrap();
                        let messages = ends[to].receive(packet, &mut arrived).unwrap_or_default();
                        read.extend(frame::items::<u32>(&messages));
                    }
                    assert!(read.starts_with(&arrived), "seed {seed}: acknowledged too soon");
                }
            }
            assert_eq!((&read, &arrived), (&Vec::from_iter(0..500), &read), "seed {seed}");
        }
    }
}
