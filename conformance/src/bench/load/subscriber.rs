//! One subscriber's check of what it is sent.

use std::collections::VecDeque;

use hdrhistogram::Histogram;

use super::frame::{self, Frame};
use crate::bench::scenario::Shape;
use crate::bench::stamp::Stamp;
use crate::bench::{Error, Loss};

/// A group's message may overtake this many of its publisher's.
const MAX_LEAD: u64 = 1 << 24;

pub struct Subscriber {
    format: Format,
    first_source: usize,
    /// The next sequence number due from each publisher that it hears. For a group, how many of
    /// that publisher's messages it has had.
    expected: Vec<u64>,
    /// Only for a group, by publisher.
    sequence_sets: Vec<SequenceSet>,
    is_replay: bool,
}

/// Sequence numbers that come in any order.
#[derive(Clone, Default)]
struct SequenceSet {
    first_missing: u64,
    /// Which have come, from that one on.
    ahead: VecDeque<bool>,
}

impl SequenceSet {
    /// Whether it is new.
    #[inline]
    fn insert(&mut self, sequence: u64) -> Result<bool, Error> {
        let lead = match sequence.checked_sub(self.first_missing) {
            None => return Ok(false),
            Some(MAX_LEAD..) => return Err(Error::Protocol("a message far ahead of the others")),
            Some(lead) => lead as usize,
        };
        self.ahead.resize(self.ahead.len().max(lead + 1), false);
        let is_new = !std::mem::replace(&mut self.ahead[lead], true);
        while self.ahead.pop_front_if(|has_come| *has_come).is_some() {
            self.first_missing += 1;
        }
        Ok(is_new)
    }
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
    pub fn new(format: Format, shape: Shape, index: usize) -> Self {
        let sources = shape.sources(index);
        let unordered = if let Shape::Group { .. } = shape { sources.len() } else { 0 };
        Self {
            format,
            first_source: sources.start,
            expected: vec![0; sources.len()],
            sequence_sets: vec![SequenceSet::default(); unordered],
            is_replay: matches!(shape, Shape::Replay(_)),
        }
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
                frame::SUBACK if self.is_replay => {
                    if frame.body.last() != Some(&self.format.qos) {
                        return Err(Error::Protocol(
                            "a refusal to replay: has it a stream of site/#?",
                        ));
                    }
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
        if let Some(set) = self.sequence_sets.get_mut(source) {
            let is_new = set.insert(stamp.sequence)?;
            *if is_new { expected } else { &mut loss.repeats } += 1;
            return Ok(is_new);
        }
        let Some(skipped) = stamp.sequence.checked_sub(*expected) else {
            loss.repeats += 1;
            return Ok(false);
        };
        loss.gaps = loss.gaps.saturating_add(skipped);
        *expected = stamp.sequence.saturating_add(1);
        Ok(true)
    }
}
