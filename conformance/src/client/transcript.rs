//! The latest packets of one or more clients, kept to explain a failure.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::wire::Packet;

const KEPT_EVENTS: usize = 64;
/// A larger packet is kept as its line of text, which is cut short.
const KEPT_PACKET_BYTES: usize = 512;

/// A bounded record of an exchange. Clones share it.
#[derive(Clone, Default)]
pub struct Transcript(Arc<Mutex<Record>>);

#[derive(Default)]
struct Record {
    start: Option<Instant>,
    forgotten: u64,
    entries: VecDeque<Entry>,
}

struct Entry {
    at: Instant,
    client: Arc<str>,
    arrow: &'static str,
    event: Event,
}

pub(super) enum Event {
    Packet(Packet),
    Text(String),
}

impl Event {
    pub(super) fn packet(packet: &Packet, wire_bytes: usize) -> Self {
        if wire_bytes <= KEPT_PACKET_BYTES {
            Self::Packet(packet.clone())
        } else {
            Self::Text(packet.to_string())
        }
    }
}

impl Transcript {
    /// One line for each event: seconds since the first, the client, the direction and the packet.
    pub fn lines(&self) -> Vec<String> {
        let record = self.lock();
        let forgotten =
            (record.forgotten > 0).then(|| format!("({} earlier events)", record.forgotten));
        let width =
            record.entries.iter().map(|entry| entry.client.len()).max().unwrap_or(0).min(32);
        let lines = record.entries.iter().map(|Entry { at, client, arrow, event }| {
            let seconds = at.duration_since(record.start.unwrap_or(*at)).as_secs_f64();
            let event: &dyn fmt::Display = match event {
                Event::Packet(packet) => packet,
                Event::Text(text) => text,
            };
            format!("{seconds:6.3} {client:width$.32} {arrow} {event}")
        });
        forgotten.into_iter().chain(lines).collect()
    }

    pub(super) fn record(&self, client: &Arc<str>, arrow: &'static str, event: Event) {
        let (mut record, at) = (self.lock(), Instant::now());
        record.start.get_or_insert(at);
        if record.entries.len() == KEPT_EVENTS {
            record.entries.pop_front();
            record.forgotten += 1;
        }
        record.entries.push_back(Entry { at, client: client.clone(), arrow, event });
    }

    fn lock(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Display for Transcript {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines().iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}
