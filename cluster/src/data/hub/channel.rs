//! An ordered stream without loss from one incarnation to another, over a network that may drop
//! frames.
//!
//! Segments are numbered, and kept until they are acknowledged. Nothing is sent again on a timer,
//! which would flood a slow link. Instead the sender probes, and goes back when told of a gap.

use std::collections::VecDeque;

use keelmq_storage::encoding::{Encoded, Encoder};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::data::message::Packet;

const SEGMENT_BYTES: usize = 256 << 10;

/// A further segment is sent only while less than this is unacknowledged.
const WINDOW_BYTES: usize = 8 << 20;

/// The sender asks for an acknowledgement once it keeps this much.
const ACK_BYTES: usize = WINDOW_BYTES / 8;

/// Both directions between two incarnations. A `T` is dropped once the message that it was sent with
/// has arrived, or with the channel.
pub(super) struct Channel<T> {
    filling: Segment<Encoder, T>,
    /// The segments after `acked`.
    unacked: VecDeque<Segment<Encoded, T>>,
    acked: u64,
    sent: u64,
    sent_bytes: usize,
    /// How often the sender has gone back to resend. A gap reported for an earlier pass is ignored.
    pass: u64,
    is_probe_due: bool,

    received: u64,
    /// The acknowledgement to send next, with its gap.
    pending_ack: Option<Option<u64>>,
    /// Whether that is worth a frame of its own. Otherwise it goes with the next segment.
    is_ack_awaited: bool,
}

struct Segment<B, T> {
    messages: B,
    waiting: Vec<T>,
}

impl<T> Channel<T> {
    pub(super) fn new() -> Self {
        Self {
            filling: Segment { messages: Encoder::default(), waiting: Vec::new() },
            unacked: VecDeque::new(),
            acked: 0,
            sent: 0,
            sent_bytes: 0,
            pass: 0,
            is_probe_due: false,
            received: 0,
            pending_ack: None,
            is_ack_awaited: false,
        }
    }

    #[inline]
    pub(super) fn send(&mut self, message: &impl Serialize, waiting: Option<T>) {
        self.filling.messages.push(message);
        self.filling.waiting.extend(waiting);
        if self.filling.messages.weight() >= SEGMENT_BYTES {
            self.seal();
        }
    }

    /// Returns the next messages, if `packet` brings them. A segment that cannot be decoded is not
    /// acknowledged, so its sender never takes it for delivered.
    pub(super) fn receive<M: DeserializeOwned>(&mut self, packet: Packet) -> Option<Vec<M>> {
        let (pass, last) = match packet {
            Packet::Segment { number, is_awaited, messages, .. } if number == self.received + 1 => {
                self.is_ack_awaited |= is_awaited;
                let decoded =
                    messages.decode().inspect_err(|error| tracing::error!(%error, "bad segment"));
                return decoded
                    .ok()
                    .inspect(|_| (self.received, self.pending_ack) = (number, Some(None)));
            }
            Packet::Segment { pass, number: last, .. } | Packet::Probe { pass, sent: last } => {
                (pass, last)
            }
            Packet::Ack { received, gap } => {
                self.on_ack(received, gap);
                return None;
            }
        };
        self.pending_ack = Some(Some(pass).filter(|_| last > self.received));
        self.is_ack_awaited = true;
        None
    }

    fn on_ack(&mut self, received: u64, gap: Option<u64>) {
        while self.acked < received
            && let Some(segment) = self.unacked.pop_front()
        {
            self.acked += 1;
            self.sent_bytes -= if self.acked <= self.sent { segment.messages.weight() } else { 0 };
        }
        self.sent = self.sent.max(self.acked);
        if gap == Some(self.pass) {
            (self.sent, self.sent_bytes, self.pass) = (self.acked, 0, self.pass + 1);
        }
    }

    pub(super) fn tick(&mut self) {
        self.is_probe_due = self.sent > self.acked;
    }

    pub(super) fn is_idle(&self) -> bool {
        self.filling.waiting.is_empty() && self.unacked.iter().all(|it| it.waiting.is_empty())
    }

    /// Unless it `may_acknowledge`, the peer soon stops sending.
    pub(super) fn transmit(&mut self, may_acknowledge: bool, mut send: impl FnMut(Packet)) {
        self.seal();
        let has_segments = self.unacked.len() as u64 > self.sent - self.acked;
        let is_ack_due = may_acknowledge && (self.is_ack_awaited || has_segments);
        if let Some(gap) = self.pending_ack.take_if(|_| is_ack_due) {
            self.is_ack_awaited = false;
            send(Packet::Ack { received: self.received, gap });
        }
        while self.sent_bytes < WINDOW_BYTES
            && let Some(segment) = self.unacked.get((self.sent - self.acked) as usize)
        {
            (self.sent, self.sent_bytes) =
                (self.sent + 1, self.sent_bytes + segment.messages.weight());
            send(Packet::Segment {
                pass: self.pass,
                number: self.sent,
                is_awaited: !segment.waiting.is_empty() || self.sent_bytes >= ACK_BYTES,
                messages: segment.messages.clone(),
            });
        }
        if std::mem::take(&mut self.is_probe_due) {
            send(Packet::Probe { pass: self.pass, sent: self.sent });
        }
    }

    fn seal(&mut self) {
        if !self.filling.messages.is_empty() {
            let Segment { messages, waiting } = &mut self.filling;
            self.unacked.push_back(Segment {
                messages: messages.finish(),
                waiting: std::mem::take(waiting),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use keelmq_storage::store::Completion;

    use super::*;
    use crate::frame;

    #[test]
    fn messages_arrive_once_and_in_order_through_loss_repeats_and_reordering() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut ends = [Channel::new(), Channel::new()];
            let mut in_flight: Vec<(usize, Vec<u8>)> = Vec::new();
            let (mut read, mut arrived) = (Vec::<u32>::new(), Vec::new());
            let (arrival, arrivals) = mpsc::channel();
            for turn in 0..3000 {
                if turn < 500 {
                    let arrival = arrival.clone();
                    ends[0].send(&turn, Some(Completion::new(move || _ = arrival.send(turn))));
                }
                let from = random.usize(..2);
                if random.u8(..10) == 0 {
                    ends[from].tick();
                }
                let send = |packet| in_flight.push((1 - from, frame::encode(&packet)));
                ends[from].transmit(random.u8(..5) > 0, send);
                while in_flight.len() > random.usize(..4) {
                    let (to, packet) = in_flight.remove(random.usize(..in_flight.len().min(2)));
                    let copies = if turn < 1000 { [0, 1, 1, 1, 2][random.usize(..5)] } else { 1 };
                    for _ in 0..copies {
                        let packet = frame::items(&packet).next().unwrap();
                        read.extend(ends[to].receive::<u32>(packet).unwrap_or_default());
                    }
                    arrived.extend(arrivals.try_iter());
                    assert!(read.starts_with(&arrived), "seed {seed}: acknowledged too soon");
                }
            }
            assert_eq!((&read, &arrived), (&Vec::from_iter(0..500), &read), "seed {seed}");
        }
    }

    #[test]
    fn only_a_segment_that_somebody_waits_for_is_acknowledged_before_a_probe() {
        let (mut sender, mut receiver) = (Channel::<()>::new(), Channel::<()>::new());
        let mut unacked_after = |act: &dyn Fn(&mut Channel<()>)| {
            act(&mut sender);
            sender.transmit(true, |packet| _ = receiver.receive::<Vec<u8>>(packet));
            receiver.transmit(true, |packet| _ = sender.receive::<Vec<u8>>(packet));
            sender.unacked.len()
        };
        assert_eq!(unacked_after(&|it| it.send(&vec![1_u8], None)), 1);
        assert_eq!(unacked_after(&|it| it.send(&vec![2_u8], Some(()))), 0);
        assert_eq!(unacked_after(&|it| it.send(&vec![3_u8], None)), 1);
        assert_eq!(unacked_after(&Channel::tick), 0);
        assert_eq!(unacked_after(&|it| it.send(&vec![4_u8; ACK_BYTES], None)), 0);
    }

    #[test]
    fn a_segment_that_cannot_be_decoded_is_not_acknowledged() {
        let (mut sender, mut receiver) = (Channel::<()>::new(), Channel::<()>::new());
        sender.send(&(1_u8, 7_u8), Some(()));
        sender.transmit(true, |packet| assert_eq!(receiver.receive::<bool>(packet), None));
        receiver.transmit(true, |packet| panic!("{packet:?}"));
    }
}
