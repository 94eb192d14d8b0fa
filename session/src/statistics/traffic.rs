//! What has been read and written. Each worker counts for itself, with no atomics and no lock.

use std::cell::Cell;
use std::ops::Index;

/// Bytes are those of MQTT packets, without TLS or WebSocket framing.
#[derive(Clone, Copy)]
pub enum Counter {
    Connections,
    Connects,
    BytesReceived,
    BytesSent,
    PacketsReceived,
    PacketsSent,
    PayloadBytesReceived,
    PayloadBytesSent,
    PublishesReceived,
    PublishesSent,
}

const COUNTERS: usize = Counter::PublishesSent as usize + 1;

thread_local! {
    static COUNTS: [Cell<u64>; COUNTERS] = const { [const { Cell::new(0) }; COUNTERS] };
}

/// The value of each counter since the start.
#[derive(Clone, Copy, Default)]
pub struct Traffic([u64; COUNTERS]);

impl Counter {
    /// Only what a worker's thread adds is ever read.
    #[inline]
    pub fn add(self, amount: usize) {
        COUNTS.with(|counts| counts[self as usize].update(|count| count + amount as u64));
    }
}

impl Traffic {
    pub(crate) fn of_this_thread() -> Self {
        Self(COUNTS.with(|counts| counts.each_ref().map(Cell::get)))
    }

    pub(super) fn add_all(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
    }
}

impl Index<Counter> for Traffic {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}
