//! Who holds how much of one budget, and who waits for room.

use std::collections::BTreeMap;
use std::task::Waker;

use foldhash::HashMap;
use slab::Slab;

use super::Usage;
use super::account::{FREE_BYTES, LargeMessages};
use super::eviction::{Progress, Sweeps};
use crate::time::Uptime;

/// A packet up to this size waits only when the limit itself is reached.
const SMALL_PACKET_BYTES: usize = 16 << 10;

/// A larger one must leave room for this many more like it, so that smaller ones still find some.
const SPARE_PACKETS: usize = 7;

/// The heads of the packets that have no room yet may take this part of the limit.
const HEADS_FRACTION: usize = 8;

/// A send buffer may always grow to this.
const MIN_SHARE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) limit_bytes: usize,
    pub(super) evictions: u64,
    pub(super) entries: Slab<Entry>,
    /// The entries whose packet waits for room: the smallest first, and then in order of arrival.
    pub(super) waiting: BTreeMap<Place, usize>,
    pub(super) sweeps: Sweeps,
    /// How many entries hold each large message, which counts once.
    holders: HashMap<(usize, usize), usize>,
    used_bytes: usize,
    head_bytes: usize,
    arrivals: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub(super) bytes: usize,
    arrival: u64,
    pub(super) since: Uptime,
}

pub(super) struct Entry {
    /// What it holds, apart from its large messages, its reservation and [`FREE_BYTES`].
    own_bytes: usize,
    head_bytes: usize,
    pub(super) kept_bytes: usize,
    large: LargeMessages,
    storing_bytes: usize,
    /// The size of the packet that it has room for.
    pub(super) reserved_bytes: usize,
    pub(super) place: Option<Place>,
    pub(super) progress: Progress,
    /// Whether its peer has something to read.
    pub(super) is_reader: bool,
    /// What it held counts as free from then on.
    pub(super) is_evicted: bool,
    pub(super) waker: Waker,
}

impl Ledger {
    pub(super) fn open(&mut self, waker: &Waker, now: Uptime) -> usize {
        self.entries.insert(Entry {
            own_bytes: 0,
            head_bytes: 0,
            kept_bytes: 0,
            large: LargeMessages::default(),
            storing_bytes: 0,
            reserved_bytes: 0,
            place: None,
            progress: Progress::new(now),
            is_reader: false,
            is_evicted: false,
            waker: waker.clone(),
        })
    }

    pub(super) fn close(&mut self, key: usize) {
        self.clear(key);
        self.used_bytes -= self.entries.remove(key).storing_bytes;
    }

    /// Replaces what an entry is charged with. `large` is a part of `usage`.
    pub(super) fn charge(&mut self, key: usize, usage: Usage, large: LargeMessages) {
        let entry = &mut self.entries[key];
        let (own_bytes, large) = match entry.is_evicted {
            true => Default::default(),
            false => (usage.held_bytes.saturating_sub(large.bytes() + FREE_BYTES), large),
        };
        entry.kept_bytes = usage.kept_bytes;
        let head_bytes = usage.head_bytes.min(own_bytes);
        self.head_bytes += head_bytes;
        self.head_bytes -= std::mem::replace(&mut entry.head_bytes, head_bytes);
        for message @ (_, bytes) in large.iter() {
            let holders = self.holders.entry(message).or_default();
            self.used_bytes += if *holders == 0 { bytes } else { 0 };
            *holders += 1;
        }
        for message @ (_, bytes) in std::mem::replace(&mut entry.large, large).iter() {
            match self.holders.get_mut(&message) {
                Some(holders @ 2..) => *holders -= 1,
                _ => self.used_bytes -= self.holders.remove(&message).map_or(0, |_| bytes),
            }
        }
        self.used_bytes += own_bytes + usage.storing_bytes;
        self.used_bytes -= entry.own_bytes + entry.storing_bytes;
        (entry.own_bytes, entry.storing_bytes) = (own_bytes, usage.storing_bytes);
    }

    /// Puts an entry in line for `bytes` of room, in place of any that it has.
    pub(super) fn ask(&mut self, key: usize, bytes: usize, now: Uptime) {
        self.end_reservation(key);
        // A reload has lowered the limit since the connection was told its largest packet.
        if bytes > self.most_granted_bytes() {
            return self.evict(key);
        }
        self.arrivals += 1;
        let place = Place { bytes, arrival: self.arrivals, since: now };
        self.entries[key].place = Some(place);
        self.waiting.insert(place, key);
    }

    pub(super) fn end_reservation(&mut self, key: usize) {
        let entry = &mut self.entries[key];
        self.used_bytes -= std::mem::take(&mut entry.reserved_bytes);
        if let Some(place) = entry.place.take() {
            self.waiting.remove(&place);
        }
    }

    pub(super) fn grant_waiting(&mut self) {
        while let Some((place, &key)) = self.waiting.first_key_value()
            && self.missing_bytes(place.bytes) == 0
        {
            self.grant(key);
        }
    }

    pub(super) fn grant(&mut self, key: usize) {
        let entry = &mut self.entries[key];
        let Some(place) = entry.place.take() else { return };
        self.waiting.remove(&place);
        self.used_bytes += place.bytes;
        entry.reserved_bytes = place.bytes;
        // Its peer is not to blame for the wait.
        entry.progress.pause();
        entry.waker.wake_by_ref();
    }

    /// Tells a connection to close.
    pub(super) fn evict(&mut self, key: usize) {
        self.clear(key);
        self.evictions += 1;
        self.entries[key].is_evicted = true;
        self.entries[key].waker.wake_by_ref();
    }

    /// How much more has to be freed before a packet of this size gets its room.
    pub(super) fn missing_bytes(&self, bytes: usize) -> usize {
        if bytes <= SMALL_PACKET_BYTES {
            return (self.used_bytes + bytes).saturating_sub(self.limit_bytes);
        }
        let spare_bytes = (SPARE_PACKETS * bytes).min(self.limit_bytes / 8);
        (self.used_bytes + bytes + spare_bytes).saturating_sub(self.soft_limit_bytes())
    }

    /// What closing an entry's connection would free. Of a large message, it has an equal part.
    pub(super) fn weight(&self, entry: &Entry) -> usize {
        let part = |message @ (_, bytes)| bytes / self.holders.get(&message).unwrap_or(&1);
        entry.own_bytes + entry.reserved_bytes + entry.large.iter().map(part).sum::<usize>()
    }

    /// How far one send buffer may grow: by the room that is left, or else to an equal share.
    pub(super) fn share_bytes(&self) -> usize {
        self.room_bytes().max(self.equal_share_bytes()).max(MIN_SHARE_BYTES)
    }

    /// If no entry held more, there would be room for any usual packet.
    pub(super) fn equal_share_bytes(&self) -> usize {
        self.limit_bytes / 2 / self.entries.len().max(1)
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    /// Any read may end in a head.
    pub(super) fn room_for_heads_bytes(&self) -> usize {
        self.room_bytes().min((self.limit_bytes / HEADS_FRACTION).saturating_sub(self.head_bytes))
    }

    pub(super) fn room_bytes(&self) -> usize {
        self.soft_limit_bytes().saturating_sub(self.used_bytes)
    }

    /// Even after a long wait, no packet gets room beyond this.
    pub(super) fn most_granted_bytes(&self) -> usize {
        self.limit_bytes / 8 * 7
    }

    /// The last quarter is kept for small packets, and for what cannot be held back.
    fn soft_limit_bytes(&self) -> usize {
        self.limit_bytes / 4 * 3
    }

    fn clear(&mut self, key: usize) {
        let storing_bytes = self.entries[key].storing_bytes;
        self.end_reservation(key);
        self.charge(key, Usage { storing_bytes, ..Usage::default() }, LargeMessages::default());
    }
}
