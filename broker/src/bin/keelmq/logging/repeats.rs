//! Decides which events get a line, and counts the others. It is told the time.
//!
//! The *kind* of an event is the place that logs it, with its `code` field if it has one. Its
//! `client` and `peer` fields say who has caused it.

use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use foldhash::quality::RandomState;

use super::record::{Record, Value};

/// How often a count is written, how long an event is remembered, and how long an allowance lasts.
const PERIOD: Duration = Duration::from_secs(60);

/// The first count comes sooner, to show that there is more than one line tells.
const FIRST_COUNT_DELAY: Duration = Duration::from_secs(10);

/// After this long without the event, it has stopped, and its count waits no longer.
const QUIET: Duration = Duration::from_secs(30);

/// The allowances: how many lines of one kind are written in a period. One client or address
/// cannot use up what the next level allows.
const LINES_FOR_CLIENT: u32 = 10;
const LINES_FOR_ADDRESS: u32 = 100;
const LINES_FOR_KIND: u32 = 300;

/// An event that names no client tells of a change of state, such as a link that goes down and up
/// again. The order of those matters, so a few repeats still get their lines.
const LINES_FOR_CHANGE: u32 = 5;

/// The repeats of further events use up their allowances, and are then counted with their kind.
const MAX_EVENTS: usize = 1024;

/// A hash of what identifies an event, a kind or an allowance.
type Key = u64;

#[derive(Default)]
pub struct Repeats {
    hasher: RandomState,
    /// The events that have had a line lately.
    events: HashMap<Key, Tally>,
    /// For each kind, the events that no allowance had room for.
    kinds: HashMap<Key, Tally>,
    /// How much of each allowance is used. Only a line that is written adds entries.
    used: HashMap<Key, u32>,
    period_start: Option<Instant>,
}

struct Tally {
    lines: u32,
    /// The events since the last line or count, and the latest of them.
    left_out: Option<(u64, Record)>,
    last_seen: Instant,
    count_due: Instant,
}

impl Repeats {
    /// Whether to write the event. If not, it has been counted.
    pub fn admit(&mut self, record: &Record, now: Instant) -> bool {
        let kind = self.hasher.hash_one((record.site, record.field("code")));
        let (client, address) = (record.field("client"), address_of(record));
        let event = self.identify(record, address);
        let max_lines = if client.is_some() || address.is_some() { 1 } else { LINES_FOR_CHANGE };
        if let Some(tally) = self.events.get_mut(&event).filter(|it| it.lines >= max_lines) {
            tally.count(record, now);
            return false;
        }
        let allowances = [
            client.map(|it| (self.hasher.hash_one((kind, "client", it)), LINES_FOR_CLIENT)),
            address.map(|it| (self.hasher.hash_one((kind, "address", it)), LINES_FOR_ADDRESS)),
            Some((kind, LINES_FOR_KIND)),
        ];
        if !self.spend(allowances.into_iter().flatten(), now) {
            self.kinds.entry(kind).or_insert_with(|| Tally::new(now)).count(record, now);
            return false;
        }
        if self.events.len() < MAX_EVENTS || self.events.contains_key(&event) {
            let tally = self.events.entry(event).or_insert_with(|| Tally::new(now));
            (tally.lines, tally.last_seen) = (tally.lines + 1, now);
        }
        true
    }

    /// The counts to write now. It also forgets the events that have stopped.
    pub fn take_due(&mut self, now: Instant) -> Vec<Record> {
        let counts = self.take(|tally| {
            let is_due = now >= tally.count_due.min(tally.last_seen + QUIET);
            if is_due {
                tally.count_due = now + PERIOD;
            }
            is_due
        });
        for table in [&mut self.events, &mut self.kinds] {
            table.retain(|_, tally| tally.left_out.is_some() || now < tally.last_seen + PERIOD);
        }
        counts
    }

    pub fn take_all(&mut self) -> Vec<Record> {
        self.take(|_| true)
    }

    /// A count is the latest event, with one more field. They are in the order of those events, so
    /// that the last line about something that flaps tells its last state.
    fn take(&mut self, mut is_due: impl FnMut(&mut Tally) -> bool) -> Vec<Record> {
        let mut counts = Vec::new();
        for (table, name) in [(&mut self.events, "repeats"), (&mut self.kinds, "similar")] {
            for tally in table.values_mut() {
                if tally.left_out.is_some()
                    && is_due(tally)
                    && let Some((count, mut record)) = tally.left_out.take()
                {
                    record.fields.push((name, Value::Literal(count.to_string())));
                    counts.push((tally.last_seen, record));
                }
            }
        }
        counts.sort_by_key(|(last_seen, _)| *last_seen);
        counts.into_iter().map(|(_, record)| record).collect()
    }

    /// Each connection has another port, and two devices with one client id have two addresses.
    fn identify(&self, record: &Record, address: Option<IpAddr>) -> Key {
        let is_varying = |name| name == "peer" && address.is_some();
        let fields = Vec::from_iter(record.fields.iter().filter(|(name, _)| !is_varying(*name)));
        let address = address.filter(|_| record.field("client").is_none());
        self.hasher.hash_one((record.site, &record.message, fields, address))
    }

    /// Takes a line from each of the allowances, or from none.
    fn spend(
        &mut self,
        allowances: impl Iterator<Item = (Key, u32)> + Clone,
        now: Instant,
    ) -> bool {
        if self.period_start.is_none_or(|start| now >= start + PERIOD) {
            (self.used, self.period_start) = (HashMap::default(), Some(now));
        }
        if allowances.clone().any(|(key, lines)| self.used.get(&key) >= Some(&lines)) {
            return false;
        }
        allowances.for_each(|(key, _)| *self.used.entry(key).or_default() += 1);
        true
    }
}

impl Tally {
    fn new(now: Instant) -> Self {
        Self { lines: 0, left_out: None, last_seen: now, count_due: now + FIRST_COUNT_DELAY }
    }

    fn count(&mut self, record: &Record, now: Instant) {
        let earlier = self.left_out.as_ref().map_or(0, |(count, _)| *count);
        (self.left_out, self.last_seen) = (Some((earlier + 1, record.clone())), now);
    }
}

fn address_of(record: &Record) -> Option<IpAddr> {
    let Value::Formatted(peer) = record.field("peer")? else { return None };
    peer.parse::<SocketAddr>().ok().map(|peer| peer.ip())
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn change(message: &str) -> Record {
        let (level, message) = (tracing::Level::WARN, message.into());
        Record { level, site: "here", message, fields: Vec::new() }
    }

    fn event(client: impl ToString, address: u32, message: impl ToString) -> Record {
        let peer = Value::Formatted(format!("{}:1", Ipv4Addr::from(address)));
        let fields = vec![("client", Value::Text(client.to_string())), ("peer", peer)];
        Record { fields, ..change(&message.to_string()) }
    }

    fn total(counts: &[Record]) -> u32 {
        let count = |record: &Record| match record.fields.last() {
            Some(("repeats" | "similar", Value::Literal(count))) => count.parse::<u32>().unwrap(),
            _ => panic!("{} has no count", record.message),
        };
        counts.iter().map(count).sum()
    }

    #[test]
    fn a_repeat_is_one_line_then_counts_and_is_forgotten_once_it_stops() {
        let (mut repeats, start) = (Repeats::default(), Instant::now());
        let (mut lines, mut counts) = (Vec::new(), Vec::new());
        for second in 0..300 {
            let now = start + Duration::from_secs(second.into());
            if (second < 100 || second == 299) && repeats.admit(&event("a", second, "m"), now) {
                lines.push(second);
            }
            counts.extend(repeats.take_due(now).into_iter().map(|it| (second, total(&[it]))));
        }
        assert_eq!((lines, counts), (vec![0, 299], vec![(10, 10), (70, 60), (129, 29)]));
    }

    #[test]
    fn a_noisy_client_or_address_does_not_hide_another() {
        let (mut repeats, now) = (Repeats::default(), Instant::now());
        let lines = (0..1000).filter(|number| repeats.admit(&event("noisy", 1, number), now));
        assert_eq!(lines.count(), LINES_FOR_CLIENT as usize);
        assert!(repeats.admit(&event("neighbour", 1, "m"), now));
        let lines = (0..1000).filter(|number| repeats.admit(&event(number, 2, "m"), now));
        assert_eq!(lines.count(), LINES_FOR_ADDRESS as usize);
        assert!(repeats.admit(&event("stranger", 3, "m"), now));
    }

    #[test]
    fn a_flood_from_everywhere_is_bounded_in_lines_and_memory_and_all_counted() {
        let (mut repeats, start) = (Repeats::default(), Instant::now());
        let (mut events, mut lines, mut counted) = (0, 0, 0);
        for minute in 1..=8 {
            let now = start + minute * PERIOD;
            // All the earlier ones go on too.
            for number in 0..1000 * minute {
                events += 1;
                lines += u32::from(repeats.admit(&event(number, number, "m"), now));
            }
            counted += total(&repeats.take_due(now));
            assert!(repeats.events.len() <= MAX_EVENTS && repeats.kinds.len() == 1);
            assert!(repeats.used.len() <= 2 * LINES_FOR_KIND as usize + 1);
        }
        assert_eq!(lines, 8 * LINES_FOR_KIND);
        assert_eq!(lines + counted + total(&repeats.take_all()), events);
    }

    #[test]
    fn what_flaps_gets_a_few_lines_and_its_counts_end_with_its_last_state() {
        let (mut repeats, start) = (Repeats::default(), Instant::now());
        let lines = (0..21).filter(|step| {
            let state = if step % 2 == 0 { "up" } else { "down" };
            repeats.admit(&change(state), start + Duration::from_millis(*step))
        });
        assert_eq!(lines.count(), 2 * LINES_FOR_CHANGE as usize);
        let counts = Vec::from_iter(repeats.take_all().into_iter().map(|it| it.message));
        assert_eq!(counts, ["down", "up"]);
    }
}
