//! One subscriber's check of what it is sent.

use std::ops::Range;

use hdrhistogram::Histogram;

use super::frame::{self, Frame, Stamp};
use crate::bench::{Error, Loss};

pub struct Subscriber {
    format: Format,
    first_source: usize,
    /// The next sequence number due from each publisher that it hears.
    expected: Vec<u64>,
}

/// What every delivery of a run must look like.
#[derive(Clone, Copy)]
pub struct Format {
    pub qos: u8,
    pub has_properties: bool,
    pub payload_bytes: usize,
}

/// What all subscribers have seen together.
pub struct Tally {
    pub deliveries: u64,
    pub loss: Loss,
    pub latency_ns: Histogram<u64>,
}

impl Tally {
    pub fn new() -> Self {
        const HOUR_NS: u64 = 3_600_000_000_000;
        let latency_ns = Histogram::new_with_max(HOUR_NS, 3).expect("the bounds are valid");
        Self { deliveries: 0, loss: Loss::default(), latency_ns }
    }

    fn record(&mut self, batch: Batch, now_ns: u64) {
        if batch.deliveries > 0 {
            self.deliveries += batch.deliveries;
            let latency_ns = now_ns.saturating_sub(batch.sent_ns);
            self.latency_ns.saturating_record_n(latency_ns, batch.deliveries);
        }
    }
}

/// Deliveries that were written together and read together, and so have one latency.
#[derive(Clone, Copy, Default)]
struct Batch {
    publisher: u32,
    sent_ns: u64,
    deliveries: u64,
}

impl Subscriber {
    pub fn new(format: Format, sources: Range<usize>) -> Self {
        Self { format, first_source: sources.start, expected: vec![0; sources.len()] }
    }

    /// How far it has got in the messages of a publisher that it hears.
    pub fn seen(&self, publisher: usize) -> u64 {
        self.expected[publisher - self.first_source]
    }

    /// Counts and acknowledges deliveries, telling `heard` whose window may have opened.
    pub fn receive(
        &mut self,
        input: &mut &[u8],
        out: &mut Vec<u8>,
        now_ns: u64,
        tally: &mut Tally,
        mut heard: impl FnMut(usize),
    ) -> Result<(), Error> {
        let mut batch = Batch::default();
        while let Some(frame) = Frame::take(input)? {
            match frame.kind() {
                frame::PUBLISH => {
                    let stamp = self.accept(frame, out)?;
                    if !self.advance(stamp, &mut tally.loss)? {
                        continue;
                    }
                    let Stamp { publisher, sent_ns, .. } = stamp;
                    if (publisher, sent_ns) != (batch.publisher, batch.sent_ns) {
                        tally.record(batch, now_ns);
                        batch = Batch { publisher, sent_ns, deliveries: 0 };
                        heard(publisher as usize);
                    }
                    batch.deliveries += 1;
                }
                frame::PUBREL => {
                    out.extend(frame::acknowledgement(frame::PUBCOMP, frame.acknowledged_id()?));
                }
                _ => frame.unsolicited()?,
            }
        }
        tally.record(batch, now_ns);
        Ok(())
    }

    #[inline]
    fn accept(&self, frame: Frame<'_>, out: &mut Vec<u8>) -> Result<Stamp, Error> {
        let Some((id, payload)) = frame.publish(self.format.has_properties) else {
            return Err(Error::Protocol("a malformed PUBLISH"));
        };
        match frame.qos() {
            qos if qos != self.format.qos => {
                return Err(Error::Protocol("a message at another QoS than it had granted"));
            }
            1 => out.extend(frame::acknowledgement(frame::PUBACK, id)),
            2 => out.extend(frame::acknowledgement(frame::PUBREC, id)),
            _ => {}
        }
        match Stamp::read(payload) {
            Some(stamp) if payload.len() == self.format.payload_bytes => Ok(stamp),
            _ => Err(Error::Protocol("a payload of another size than was published")),
        }
    }

    /// Whether the message is new. One that comes late has been a gap and is now a repeat.
    #[inline]
    fn advance(&mut self, stamp: Stamp, loss: &mut Loss) -> Result<bool, Error> {
        let source = (stamp.publisher as usize).wrapping_sub(self.first_source);
        let Some(expected) = self.expected.get_mut(source) else {
            return Err(Error::Protocol("a message that the subscription does not match"));
        };
        let Some(skipped) = stamp.sequence.checked_sub(*expected) else {
            loss.repeats += 1;
            return Ok(false);
        };
        loss.gaps = loss.gaps.saturating_add(skipped);
        *expected = stamp.sequence.saturating_add(1);
        Ok(true)
    }
}
