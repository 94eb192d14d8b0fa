//! Messages that wait on disk for their time. Each is then published as a will is, from the outbox.

use serde::{Deserialize, Serialize};

use super::inspection::{Excerpt, MAX_READ_BYTES};
use super::timers::TIMERS_PER_COMMAND;
use super::{Shard, Will};
use crate::disk::{Family, Scan};
use crate::format::{self, decode, encode};
use crate::{Message, Principal, ShardId, StoreError, Timestamp};

/// When a message is to be published, and in whose name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delay {
    pub due: Timestamp,
    /// Counts from then.
    pub expiry_secs: Option<u32>,
    pub author: Principal,
}

/// They sort in the order of publishing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DelayedId {
    pub due: Timestamp,
    pub shard: ShardId,
    pub number: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DelayedReport {
    pub id: DelayedId,
    pub excerpt: Excerpt,
}

/// All that is kept of them in memory.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Delayed {
    pub(super) len: u64,
    pub(super) last: u64,
    /// None is due before this, or has a lower number if it is due then.
    pub(super) first: Option<(Timestamp, u64)>,
}

impl Shard {
    pub(super) fn delay(&mut self, message: &Message, delay: &Delay) {
        let Delayed { len, last, first } = &mut self.header.delayed;
        (*len, *last) = (*len + 1, *last + 1);
        *first = first.iter().copied().chain([(delay.due, *last)]).min();
        let key = self.tables.key(&[delay.due.0, *last], &[]);
        self.tables.put(Family::Delayed, key, encode(&(delay, message)));
    }

    /// When the next may be due. They stay on disk while the outbox is not getting through.
    pub(super) fn next_delayed(&self) -> Option<Timestamp> {
        self.header.delayed.first.filter(|_| !self.outbox().is_congested()).map(|(due, _)| due)
    }

    /// Publishes the next few whose time has come.
    pub(super) fn release_delayed(&mut self) -> Result<(), StoreError> {
        let now = self.header.now;
        if self.next_delayed().is_none_or(|due| due > now) {
            return Ok(());
        }
        let (mut bytes, mut ready) = (0, Vec::new());
        let next = self.scan_delayed(DelayedId::default(), |id, value| {
            let is_ready =
                id.due <= now && ready.len() < TIMERS_PER_COMMAND && bytes < MAX_READ_BYTES;
            if is_ready {
                bytes += value.len();
                ready.push((id, decode::<(Delay, Message)>(Family::Delayed, value)?));
            }
            Ok(is_ready)
        })?;
        self.header.delayed.first = next.map(|id| (id.due, id.number));
        for (id, (Delay { expiry_secs, author, .. }, message)) in ready {
            self.remove_delayed(id);
            self.publish_will(Will { message, delay_secs: 0, expiry_secs }, author);
        }
        Ok(())
    }

    pub(super) fn cancel_delayed(&mut self, id: DelayedId) -> Result<(), StoreError> {
        let key = self.tables.key(&[id.due.0, id.number], &[]);
        if self.tables.get(Family::Delayed, &key)?.is_some() {
            self.remove_delayed(id);
        }
        Ok(())
    }

    pub(super) fn report_delayed(
        &self,
        from: DelayedId,
        limit: usize,
        max_payload: usize,
    ) -> Result<(Vec<DelayedReport>, Option<DelayedId>), StoreError> {
        let (mut bytes, mut found) = (0, Vec::new());
        let next = self.scan_delayed(from, |id, value| {
            let has_room = found.len() < limit && bytes < MAX_READ_BYTES;
            if has_room {
                let (_, message): (Delay, Message) = decode(Family::Delayed, value)?;
                found.push(DelayedReport { id, excerpt: Excerpt::of(&message, max_payload) });
                bytes += value.len();
            }
            Ok(has_room)
        })?;
        Ok((found, next))
    }

    /// Shows `take` the messages from `from` on, and returns the first that it does not take.
    fn scan_delayed(
        &self,
        from: DelayedId,
        mut take: impl FnMut(DelayedId, &[u8]) -> Result<bool, StoreError>,
    ) -> Result<Option<DelayedId>, StoreError> {
        let (Some(first), shard, mut next) = (self.header.delayed.first, self.id(), None) else {
            return Ok(None);
        };
        let (due, number) = first.max(match shard.cmp(&from.shard) {
            std::cmp::Ordering::Less => (from.due, u64::MAX),
            std::cmp::Ordering::Equal => (from.due, from.number),
            std::cmp::Ordering::Greater => (from.due, 0),
        });
        let (start, end) = (self.tables.key(&[due.0, number], &[]), format::end_of(shard));
        self.tables.scan(Family::Delayed, &start, &end, |key, value| {
            let damage = || StoreError::inconsistent(Family::Delayed, "a key has the wrong length");
            let (due, number) = split_key(key).ok_or_else(damage)?;
            let id = DelayedId { due, shard, number };
            next = (!take(id, value)?).then_some(id);
            Ok(if next.is_some() { Scan::Stop } else { Scan::Next })
        })?;
        Ok(next)
    }

    fn remove_delayed(&mut self, id: DelayedId) {
        self.header.delayed.len = self.header.delayed.len.saturating_sub(1);
        self.tables.delete(Family::Delayed, self.tables.key(&[id.due.0, id.number], &[]));
    }
}

pub(super) fn split_key(key: &[u8]) -> Option<(Timestamp, u64)> {
    let (due, number) = format::split_key(Family::Delayed, key).ok()?;
    Some((Timestamp(due), u64::from_be_bytes(number.try_into().ok()?)))
}
