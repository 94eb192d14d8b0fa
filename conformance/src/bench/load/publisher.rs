//! One publisher's window.

use super::frame::{self, Frame};
use crate::bench::Error;
use crate::bench::clients::Template;
use crate::bench::stamp::Stamp;

/// Large windows of large payloads go out in several writes, which bounds memory.
const MAX_BATCH_BYTES: usize = 256 * 1024;

pub struct Publisher {
    index: u32,
    template: Template,
    keys: fastrand::Rng,
    window: u64,
    /// The broker's Receive Maximum [MQTT-3.3.4-7].
    receive_maximum: u64,
    sent: u64,
    /// Messages whose handshake is over. At QoS 0, all that were sent.
    completed: u64,
}

impl Publisher {
    pub fn new(index: u32, template: Template, window: u16, receive_maximum: u16) -> Self {
        let (window, receive_maximum) = (window.into(), receive_maximum.into());
        Self {
            index,
            template,
            keys: fastrand::Rng::new(),
            window,
            receive_maximum,
            sent: 0,
            completed: 0,
        }
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn acknowledged(&self) -> u64 {
        self.completed
    }

    pub fn unacknowledged(&self) -> u64 {
        self.sent - self.completed
    }

    /// How many messages may go out, given how many the slowest subscriber has seen.
    pub fn credit(&self, seen: u64) -> u64 {
        let by_window = (seen.min(self.completed) + self.window).saturating_sub(self.sent);
        match self.template.id_at {
            Some(_) => by_window.min(self.receive_maximum - self.unacknowledged()),
            None => by_window,
        }
    }

    /// Appends up to `count` messages to `out`, and says whether all of them fitted.
    pub fn publish(&mut self, count: u64, now_ns: u64, out: &mut Vec<u8>) -> bool {
        let end = self.sent + count;
        while self.sent < end && out.len() < MAX_BATCH_BYTES {
            let start = out.len();
            out.extend_from_slice(&self.template.packet);
            let packet = &mut out[start..];
            let stamp = Stamp { publisher: self.index, sequence: self.sent, sent_ns: now_ns };
            let payload = &mut packet[self.template.payload_at..];
            scramble(payload, self.keys.u64(..));
            stamp.write(payload);
            match self.template.id_at {
                Some(at) => packet[at..at + 2].copy_from_slice(&packet_id(self.sent)),
                None => self.completed += 1,
            }
            self.sent += 1;
        }
        self.sent == end
    }

    pub fn receive(&mut self, input: &mut &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
        while let Some(frame) = Frame::take(input)? {
            match frame.kind() {
                frame::PUBREC => {
                    out.extend(frame::acknowledgement(frame::PUBREL, frame.acknowledged_id()?));
                }
                frame::PUBACK | frame::PUBCOMP if self.completed < self.sent => {
                    frame.acknowledged_id()?;
                    self.completed += 1;
                }
                _ => frame.unsolicited()?,
            }
        }
        Ok(())
    }
}

/// Copies of one random payload would compress against each other, and so flatter a broker that
/// compresses what it stores. This makes each differ, at about the cost of another copy.
#[inline]
fn scramble(payload: &mut [u8], key: u64) {
    for word in payload.as_chunks_mut().0 {
        *word = (u64::from_ne_bytes(*word) ^ key).to_ne_bytes();
    }
}

fn packet_id(sequence: u64) -> [u8; 2] {
    ((sequence % u64::from(u16::MAX)) as u16 + 1).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_part_of_a_payload_repeats_in_a_later_one() {
        const BYTES: usize = 1024;
        fastrand::seed(1);
        let mut packet = vec![0; BYTES];
        fastrand::fill(&mut packet);
        let mut publisher =
            Publisher::new(0, Template { packet, id_at: None, payload_at: 0 }, 8, 8);
        let mut out = Vec::new();
        assert!(publisher.publish(8, 0, &mut out));

        let noise = out.chunks(BYTES).map(|payload| &payload[Stamp::BYTES..]);
        let parts: Vec<_> = noise.flat_map(|noise| noise.windows(8)).collect();
        assert_eq!(HashSet::<_>::from_iter(&parts).len(), parts.len());
    }
}
