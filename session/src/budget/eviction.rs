//! Chooses the connections to close when a budget is full.

use std::cmp::Reverse;
use std::time::Duration;

use super::ledger::{Entry, Ledger};
use crate::time::Uptime;

/// A peer has stalled if it has not sent or read this much in this time.
const STALL_BYTES: usize = 2 << 10;
const STALL_TIME: Duration = Duration::from_secs(2);

/// The kernel shows what a peer has read only in steps of about 128 KiB, so a reader gets longer.
const READER_STALL_TIME: Duration = Duration::from_secs(10);

/// A peer is slow if, at its rate so far, it needs longer than this to finish.
const SLOW_TIME: Duration = Duration::from_secs(60);

/// After this wait, a packet may push out a slow peer, and go ahead of smaller packets.
const LONG_WAIT: Duration = Duration::from_secs(10);

/// By then the packet that got its room last has a rate, and is found if it is the slowest.
const RELIEF_PERIOD: Duration = STALL_TIME.saturating_mul(2);

const SWEEP_PERIOD: Duration = Duration::from_millis(100);

/// How fast a peer works off what it holds.
pub(super) struct Progress {
    due_bytes: usize,
    /// What it has sent or read since `since`, when something became due.
    moved_bytes: usize,
    since: Uptime,
    /// When it last had moved another [`STALL_BYTES`].
    moved_at: Uptime,
}

/// When the next sweep may be, and the next one that helps a packet with a long wait.
#[derive(Default)]
pub(super) struct Sweeps {
    next: Uptime,
    next_relief: Uptime,
}

impl Ledger {
    /// Past the limit, this frees an eighth of it, so that it need not look at all entries again soon.
    pub(super) fn enforce_limit(&mut self) {
        // A stored message may be larger than today's limits allow, and must still be delivered.
        if self.used_bytes() > self.limit_bytes && self.entries.len() > 1 {
            let target_bytes = self.limit_bytes / 8 * 7;
            self.evict_heaviest(|_, weight| weight > 0, target_bytes);
        }
    }

    /// Makes room for the packets that wait, or else for send buffers if little is left.
    pub(super) fn sweep(&mut self, now: Uptime) {
        let is_short = !self.waiting.is_empty() || self.room_bytes() < self.limit_bytes / 8;
        if !is_short || now < self.sweeps.next {
            return;
        }
        self.sweeps.next = now + SWEEP_PERIOD;
        let (mut target_bytes, mut fair_bytes) = (self.limit_bytes / 4, self.equal_share_bytes());
        if let Some((first, _)) = self.waiting.first_key_value() {
            let behind_bytes: usize = self.waiting.keys().skip(1).map(|place| place.bytes).sum();
            let wanted_bytes = self.missing_bytes(first.bytes) + behind_bytes;
            target_bytes = self.used_bytes().saturating_sub(wanted_bytes);
            fair_bytes = fair_bytes.min(first.bytes / 2);
        }
        let is_in_the_way = |entry: &Entry, weight: usize| {
            weight > fair_bytes && (entry.has_stalled(now) || entry.kept_bytes > weight / 2)
        };
        self.evict_heaviest(is_in_the_way, target_bytes);
        self.grant_waiting();
        self.relieve_oldest(now);
    }

    pub(super) fn evict_stalled(&mut self, now: Uptime) -> bool {
        if now < self.sweeps.next {
            return false;
        }
        self.sweeps.next = now + SWEEP_PERIOD;
        let stalled = self.entries.iter().filter(|(_, entry)| entry.has_stalled(now));
        let stalled = Vec::from_iter(stalled.map(|(key, _)| key));
        stalled.iter().for_each(|key| self.evict(*key));
        !stalled.is_empty()
    }

    /// At most one slow peer goes in each [`RELIEF_PERIOD`], and it is the one that is furthest from its
    /// end. So if all peers are slow, the others still finish.
    fn relieve_oldest(&mut self, now: Uptime) {
        let oldest = self.waiting.iter().min_by_key(|(place, _)| place.since);
        let is_due = |since: Uptime| since + LONG_WAIT <= now && self.sweeps.next_relief <= now;
        let Some((&place, &key)) = oldest.filter(|(place, _)| is_due(place.since)) else { return };
        self.sweeps.next_relief = now + RELIEF_PERIOD;
        let holders = self.entries.iter().filter(|(_, it)| it.place.is_none() && !it.is_evicted);
        let slowest = holders.map(|(key, it)| (it.progress.time_left(now), key)).max();
        if let Some((_, slowest)) = slowest.filter(|(time_left, _)| *time_left > SLOW_TIME) {
            self.evict(slowest);
        }
        if self.used_bytes() + place.bytes <= self.most_granted_bytes() {
            self.grant(key);
        }
    }

    fn evict_heaviest(
        &mut self,
        is_candidate: impl Fn(&Entry, usize) -> bool,
        target_bytes: usize,
    ) {
        let mut heaviest_first = Vec::from_iter(self.entries.iter().filter_map(|(key, entry)| {
            let weight = self.weight(entry);
            is_candidate(entry, weight).then_some((Reverse(weight), key))
        }));
        heaviest_first.sort_unstable();
        for (_, key) in heaviest_first {
            if self.used_bytes() <= target_bytes {
                return;
            }
            self.evict(key);
        }
    }
}

impl Entry {
    fn has_stalled(&self, now: Uptime) -> bool {
        let Progress { due_bytes, moved_at, .. } = self.progress;
        let time = if self.is_reader { READER_STALL_TIME } else { STALL_TIME };
        self.place.is_none() && !self.is_evicted && due_bytes > 0 && moved_at + time <= now
    }
}

impl Progress {
    pub(super) fn new(now: Uptime) -> Self {
        Self { due_bytes: 0, moved_bytes: 0, since: now, moved_at: now }
    }

    pub(super) fn record(&mut self, moved_bytes: usize, due_bytes: usize, now: Uptime) {
        if self.due_bytes == 0 {
            *self = Self::new(now);
        }
        if self.moved_bytes % STALL_BYTES + moved_bytes >= STALL_BYTES {
            self.moved_at = now;
        }
        (self.moved_bytes, self.due_bytes) = (self.moved_bytes + moved_bytes, due_bytes);
    }

    /// The time counts anew from the next record.
    pub(super) fn pause(&mut self) {
        self.due_bytes = 0;
    }

    /// Zero until there is a rate to go by.
    fn time_left(&self, now: Uptime) -> Duration {
        let elapsed = Some(now.saturating_sub(self.since)).filter(|it| *it >= STALL_TIME);
        let ratio = self.due_bytes as f64 / self.moved_bytes.max(1) as f64;
        Duration::try_from_secs_f64(elapsed.unwrap_or_default().as_secs_f64() * ratio)
            .unwrap_or(Duration::MAX)
    }
}
