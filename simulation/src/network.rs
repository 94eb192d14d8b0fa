//! The links between the nodes. Each keeps its frames in order, as TCP does, unless it loses them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use keelmq_cluster::{Address, Priority};
use keelmq_storage::encoding::Encoded;

use crate::time::Time;

/// With the index of its receiver.
type Sent = (usize, Priority, Encoded);

/// What a node has sent since the network last looked.
#[derive(Clone, Default)]
pub struct Transmitter(Rc<RefCell<Vec<Sent>>>);

impl keelmq_cluster::Network for Transmitter {
    fn send(&mut self, to: &Address, priority: Priority, frame: Encoded) {
        self.0.borrow_mut().push((to.parse().expect("an address is an index"), priority, frame));
    }
}

/// What is wrong with one direction of a link.
#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    Cut,
    /// Cut in every other period of this length.
    Flapping(Time),
    /// Loses this many frames in a hundred.
    Lossy(u8),
    /// Holds each frame for up to this long.
    Slow(Time),
    /// Only the connection for messages is cut, and heartbeats pass.
    Choked,
    /// Keeps the frames until [`Network::release`], while those of a later connection pass.
    Stalled,
}

#[derive(Default)]
pub struct Network {
    pub transmitter: Transmitter,
    /// The longest that a sound link takes.
    pub latency: Time,
    /// By sender and receiver, with when each ends.
    troubles: BTreeMap<(usize, usize), (Trouble, Time)>,
    last_arrivals: BTreeMap<(usize, usize, Priority), Time>,
    /// By when they arrive, and then by the order of sending.
    in_flight: BTreeMap<(Time, u64), (usize, Encoded)>,
    stalled: Vec<(usize, Encoded)>,
    pub frames: u64,
}

impl Network {
    pub fn trouble(&mut self, from: usize, to: usize, trouble: Trouble, until: Time) {
        self.troubles.insert((from, to), (trouble, until));
    }

    pub fn heal(&mut self) {
        self.troubles.clear();
    }

    pub fn release(&mut self, now: Time) {
        for arrival in self.stalled.drain(..) {
            self.frames += 1;
            self.in_flight.insert((now, self.frames), arrival);
        }
    }

    /// Takes what the node `from` has sent.
    pub fn carry(&mut self, from: usize, now: Time, rng: &mut Rng) {
        for (to, priority, frame) in self.transmitter.0.borrow_mut().drain(..) {
            let trouble = self.troubles.get(&(from, to)).filter(|(_, until)| now < *until);
            let delay = match trouble.map(|(trouble, _)| *trouble) {
                Some(Trouble::Cut) => continue,
                Some(Trouble::Choked) if priority == Priority::Bulk => continue,
                Some(Trouble::Flapping(period)) if (now / period).is_multiple_of(2) => continue,
                Some(Trouble::Lossy(percent)) if rng.u8(..100) < percent => continue,
                Some(Trouble::Stalled) => {
                    self.stalled.push((to, frame));
                    continue;
                }
                Some(Trouble::Slow(most)) => rng.u64(1..most),
                _ => rng.u64(self.latency / 2..=self.latency),
            };
            let arrival = self.last_arrivals.entry((from, to, priority)).or_default();
            *arrival = (*arrival).max(now + delay);
            self.frames += 1;
            self.in_flight.insert((*arrival, self.frames), (to, frame));
        }
    }

    pub fn next_arrival(&self) -> Time {
        self.in_flight.first_key_value().map_or(Time::MAX, |((at, _), _)| *at)
    }

    pub fn last_arrival(&self) -> Time {
        self.in_flight.last_key_value().map_or(0, |((at, _), _)| *at)
    }

    /// The next frame, with its receiver.
    pub fn pop(&mut self) -> Option<(usize, Encoded)> {
        self.in_flight.pop_first().map(|(_, arrival)| arrival)
    }
}
