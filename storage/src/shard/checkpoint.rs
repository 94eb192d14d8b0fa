//! Writes a shard's state to the column families so that its log can be trimmed, and reads it back.

use std::collections::VecDeque;
use std::sync::Arc;

use super::command::Subscription;
use super::entry::Bodies;
use super::session::Inflight;
use super::{Shard, Tables, Unheard};
use crate::disk::{Disk, Family, Scan, Write};
use crate::format::{self, decode, encode, with_added_field};
use crate::ids::SessionId;
use crate::{ShardId, StoreError};

/// How many entries of ended sessions one sweep deletes.
const ENTRIES_PER_SWEEP: usize = 512;

/// How many sessions' queues a start reads with one seek.
const QUEUES_PER_READ: usize = 256;

impl Shard {
    /// Reads the last checkpoint.
    pub(crate) fn load(id: ShardId, disk: Arc<dyn Disk>) -> Result<Self, StoreError> {
        Self::read(&Tables::new(id, disk))
    }

    pub(super) fn read(stored: &Tables) -> Result<Self, StoreError> {
        let mut shard = Self::empty(stored.shard, stored.disk.clone());
        if let Some(header) = stored.get(Family::Meta, &stored.key(&[], &[]))? {
            shard.header = decode(Family::Meta, &with_added_field(&header))?;
        }
        shard.header.outbox.load(stored)?;
        let route_version = shard.header.route_version;
        let mut ahead = VecDeque::new();
        stored.scan_all(Family::Sessions, |key, value| {
            let (id, filter) = format::split_key(Family::Sessions, key)?;
            if filter.is_empty() {
                let inflight = read_inflight(stored, key, &mut ahead)?;
                shard.insert(SessionId(id), decode(Family::Sessions, value)?, inflight);
                return Ok(());
            }
            let filter = std::str::from_utf8(filter).ok();
            let filter =
                filter.filter(|_| shard.sessions.contains_key(&SessionId(id))).ok_or_else(
                    || StoreError::inconsistent(Family::Sessions, "a subscription has no session"),
                )?;
            let (terms, retained) = decode(Family::Sessions, value)?;
            let subscription = Subscription { filter: filter.into(), terms, retained };
            shard.add_subscription(SessionId(id), subscription, &mut Unheard);
            Ok(())
        })?;
        shard.header.route_version = route_version;
        Ok(shard)
    }

    /// Moves all that has changed to `batch`, which must be written before the shard is used again.
    pub(crate) fn checkpoint(&mut self, batch: &mut Vec<Write>) {
        let shard = self.id();
        self.header.outbox.save(&mut self.tables);
        self.tables.drain_into(batch);

        let mut dirty = std::mem::take(&mut self.dirty);
        dirty.sort_unstable();
        let sessions = dirty.iter().filter_map(|id| self.sessions.get(id));
        let fresh = sessions.flat_map(|session| session.inflight.queue.fresh());
        let mut bodies = Bodies::count(shard, &mut self.header.last_body, fresh);
        let mut expiries = Vec::new();
        for id in dirty {
            let Some(session) = self.sessions.get_mut(&id) else { continue };
            session.inflight.dirty = false;
            expiries.extend(session.inflight.queue.spill(shard, &mut bodies, batch));
            let (key, value) = (format::key(shard, &[id.0], &[]), encode(&session.inflight));
            batch.push(Write::Put { family: Family::Inflight, key, value });
        }
        expiries.into_iter().for_each(|at| self.note_timer(at));

        let (key, value) = (format::key(shard, &[], &[]), encode(&self.header));
        batch.push(Write::Put { family: Family::Meta, key, value });
    }

    /// Deletes some of the entries that ended sessions left on disk. Returns whether more remain.
    ///
    /// No command can reach those entries, so this needs none.
    pub(crate) fn sweep(&mut self) -> Result<bool, StoreError> {
        self.tables.in_use.release();
        let Some(queue) = self.header.abandoned.last_mut() else { return Ok(false) };
        let (mut entries, mut seen) = (Vec::new(), 0);
        queue.read((queue.head, queue.tail), &self.tables, &mut entries, |_| {
            seen += 1;
            seen <= ENTRIES_PER_SWEEP
        })?;
        entries.iter().try_for_each(|entry| queue.remove(entry, &mut self.tables))?;
        match entries.last() {
            Some(last) if queue.all.len > 0 => queue.head = last.position.next(),
            _ => drop(self.header.abandoned.pop()),
        }
        Ok(!self.header.abandoned.is_empty())
    }
}

/// For ascending keys. A lookup for each would take longer than the rest of a start.
fn read_inflight(
    stored: &Tables,
    key: &[u8],
    ahead: &mut VecDeque<(Vec<u8>, Vec<u8>)>,
) -> Result<Inflight, StoreError> {
    while ahead.pop_front_if(|(known, _)| **known < *key).is_some() {}
    if ahead.is_empty() {
        stored.scan(Family::Inflight, key, &format::end_of(stored.shard), |key, value| {
            ahead.push_back((key.to_vec(), with_added_field(value)));
            Ok(if ahead.len() < QUEUES_PER_READ { Scan::Next } else { Scan::Stop })
        })?;
    }
    match ahead.pop_front_if(|(known, _)| known == key) {
        Some((_, value)) => decode(Family::Inflight, &value),
        None => Err(StoreError::inconsistent(Family::Inflight, "a session's queue is missing")),
    }
}
