//! How much of a shard each tenant takes.

use std::num::NonZero;

use foldhash::HashMap;
use keelmq_protocol::split_tenant;

use super::directory::keys::{self, HEAD_LEN};
use super::tables::Tables;
use crate::directory::Name;
use crate::disk::Family;
use crate::error::StoreError;
use crate::format::{decode, encode};
use crate::message::Message;
use crate::tally::TenantTally;

/// A tenant keeps its place until the shard is loaded again.
#[derive(Default)]
pub(crate) struct TenantTallies {
    places: HashMap<Name, Place>,
    entries: Vec<Entry>,
    /// Those whose tally the leader may have to tell.
    changed: Vec<Place>,
}

/// Finds a tenant's tally without hashing its name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place(NonZero<u32>);

struct Entry {
    tenant: Name,
    tally: TenantTally,
    /// The part of its bytes that are retained or delayed messages. Those are not read at a start,
    /// so their sum is stored.
    unqueued_bytes: u64,
    /// As the proposers have been told.
    told: TenantTally,
    is_changed: bool,
}

impl TenantTallies {
    pub(super) fn load(stored: &Tables) -> Result<Self, StoreError> {
        let mut tallies = Self::default();
        let range = keys::range(stored.shard, keys::TENANT_BYTES);
        stored.scan_range(Family::Directory, range, |key, value| {
            let place = tallies.place(&String::from_utf8_lossy(&key[HEAD_LEN..]));
            let (entry, bytes) = (tallies.edit(place), decode(Family::Directory, value)?);
            (entry.unqueued_bytes, entry.tally.stored_bytes) = (bytes, bytes);
            Ok(())
        })?;
        Ok(tallies)
    }

    pub(super) fn place(&mut self, tenant: &str) -> Place {
        if let Some(place) = self.places.get(tenant) {
            return *place;
        }
        let (place, tenant) = (Place::at(self.entries.len()), Name::from(tenant));
        self.places.insert(tenant.clone(), place);
        let (tally, told) = Default::default();
        self.entries.push(Entry { tenant, tally, unqueued_bytes: 0, told, is_changed: false });
        place
    }

    pub(super) fn count_session(&mut self, place: Place, sign: i64) {
        let sessions = &mut self.edit(place).tally.sessions;
        *sessions = sessions.saturating_add_signed(sign);
    }

    #[inline]
    pub(super) fn resize_queue(&mut self, place: Place, before: u64, after: u64) {
        let bytes = &mut self.edit(place).tally.stored_bytes;
        *bytes = (*bytes + after).saturating_sub(before);
    }

    /// Adds a retained or a delayed message if `sign` is 1, and takes it out if `sign` is -1.
    #[inline]
    pub(super) fn count_unqueued(&mut self, message: &Message, sign: i64, tables: &mut Tables) {
        let (Some(tenant), _) = split_tenant(message.topic()) else { return };
        let place = self.place(tenant);
        let before = self.edit(place).unqueued_bytes;
        let after = before.saturating_add_signed(sign * message.parts().size() as i64);
        self.edit(place).unqueued_bytes = after;
        self.resize_queue(place, before, after);
        match (keys::tenant_bytes(tables.shard, tenant), after) {
            (key, 0) => tables.delete(Family::Directory, key),
            (key, bytes) => tables.put(Family::Directory, key, encode(&bytes)),
        }
    }

    /// Those of the tenants that have anything here.
    pub(crate) fn current(&self) -> Vec<(Name, TenantTally)> {
        self.list(|entry| entry.tally)
    }

    /// The same, as the proposers have been told.
    pub(crate) fn told(&self) -> Vec<(Name, TenantTally)> {
        self.list(|entry| entry.told)
    }

    /// The tallies that the proposers have to be told. Some changes wait for the housekeeping.
    #[inline]
    pub(crate) fn take_news(&mut self, is_housekeeping: bool) -> Vec<(Name, TenantTally)> {
        let mut news = Vec::new();
        if is_housekeeping {
            self.changed = (0..self.entries.len()).map(Place::at).collect();
        }
        for place in self.changed.drain(..) {
            let Entry { tenant, tally, told, is_changed, .. } = &mut self.entries[place.index()];
            *is_changed = false;
            if tally != told && (is_housekeeping || tally.has_drifted_from(*told)) {
                *told = *tally;
                news.push((tenant.clone(), *tally));
            }
        }
        news
    }

    /// For a new leader, which gives each proposer [`Self::told`] first.
    pub(crate) fn mark_told(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.told = entry.tally);
    }

    fn list(&self, tally: impl Fn(&Entry) -> TenantTally) -> Vec<(Name, TenantTally)> {
        let all = self.entries.iter().map(|entry| (entry.tenant.clone(), tally(entry)));
        all.filter(|(_, tally)| *tally != TenantTally::default()).collect()
    }

    #[inline]
    fn edit(&mut self, place: Place) -> &mut Entry {
        let entry = &mut self.entries[place.index()];
        if !std::mem::replace(&mut entry.is_changed, true) {
            self.changed.push(place);
        }
        entry
    }
}

impl Place {
    fn at(index: usize) -> Self {
        Self(NonZero::<u32>::MIN.saturating_add(index as u32))
    }

    #[inline]
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}
