//! Decides which values of a batch are stored as bodies, and which bodies the batch frees.
//!
//! A value becomes a body for one of two reasons. A shared message is stored once, however many
//! keys hold it. And the large messages of a large batch are [ingested](super::ingestion), which
//! writes them only once.
//!
//! Counts follow from what the database holds, not from what earlier batches said. So a batch that
//! has landed may be written again.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::column::{Change, Column};
use super::database::Database;
use super::pointer::{self, BodyNumber, Holders, NUMBERED_KEY, Pointer, holders_key};
use crate::disk::{DiskError, Durability, Family, Scan, Write};
use crate::message::{BodyId, LARGE_BYTES};

/// What RocksDB is to be given for a batch.
#[derive(Default)]
pub(super) struct Plan<'a> {
    /// To be stored before the changes, which point to them.
    pub(super) ingested: BTreeMap<BodyNumber, &'a [u8]>,
    pub(super) changes: Vec<Change<'a>>,
    /// The size of the stored bodies that the changes delete.
    pub(super) freed_bytes: u64,
}

/// Nothing else may be written until the plan has been.
pub(super) fn plan<'a>(
    database: &Database,
    batch: &'a [Write],
    durability: Durability,
) -> Result<Plan<'a>, DiskError> {
    let numbered = numbered(database)?;
    let mut planner = Planner {
        database,
        ingests: false,
        numbered_before: numbered,
        numbered,
        pointers: BTreeMap::new(),
        shared: BTreeMap::new(),
        new_bodies: BTreeMap::new(),
        plan: Plan { changes: Vec::with_capacity(batch.len()), ..Plan::default() },
    };
    // Ingestion syncs, which a write that did not ask for that should not wait for.
    planner.ingests = durability == Durability::Fsync
        && planner.ingestible_bytes(batch)? >= database.sizes.negligible_bytes();
    batch.iter().try_for_each(|write| planner.add(write))?;
    Ok(planner.finish())
}

/// How many bodies the database has ever had.
pub(super) fn numbered(database: &Database) -> Result<u64, DiskError> {
    let stored = database.get(Column::Holders, NUMBERED_KEY)?;
    Ok(stored.and_then(|it| it.first_chunk().copied()).map_or(0, u64::from_be_bytes))
}

struct Planner<'a, 'd> {
    database: &'d Database,
    ingests: bool,
    numbered_before: u64,
    numbered: u64,
    /// Where the batch so far has put a pointer, or removed one.
    pointers: BTreeMap<(Family, Cow<'a, [u8]>), Option<Pointer>>,
    /// The shared bodies that the batch touches. `None` is one that is not stored.
    shared: BTreeMap<BodyId, Option<(Holders, u32)>>,
    new_bodies: BTreeMap<BodyNumber, &'a [u8]>,
    plan: Plan<'a>,
}

impl<'a> Planner<'a, '_> {
    fn ingestible_bytes(&mut self, batch: &[Write]) -> Result<u64, DiskError> {
        let mut bytes = 0;
        for write in batch {
            let Write::Put { family, value, .. } = write else { continue };
            let len = value.len() as u32;
            let is_new = match shared_id(*family, value) {
                Some(id) => !self.shared.contains_key(&id) && self.holders(id, len)?.is_none(),
                None => is_ingestible(*family, value),
            };
            bytes += if is_new { u64::from(len) } else { 0 };
        }
        Ok(bytes)
    }

    fn add(&mut self, write: &'a Write) -> Result<(), DiskError> {
        let change = match write {
            Write::Put { family, key, value } => {
                let pointer = self.place(*family, value)?;
                self.replace(*family, key, pointer)?;
                let value = pointer.map_or(Cow::from(&value[..]), |it| it.encode().into());
                Change::put(*family, key, value)
            }
            Write::Delete { family, key } => {
                self.replace(*family, key, None)?;
                Change::delete(*family, key)
            }
            Write::DeleteRange { family, from, until } if from < until => {
                self.clear(*family, from, until)?;
                Change::DeleteRange { column: Column::Of(*family), from, until }
            }
            // RocksDB would log a backward range first and refuse it afterwards.
            Write::DeleteRange { .. } => return Ok(()),
        };
        self.plan.changes.push(change);
        Ok(())
    }

    /// Returns the pointer to store in place of `value`, if it is to be a body.
    fn place(&mut self, family: Family, value: &'a [u8]) -> Result<Option<Pointer>, DiskError> {
        let len = value.len() as u32;
        let Some(id) = shared_id(family, value) else {
            let passes_for_a_pointer =
                pointer::FAMILIES.contains(&family) && Pointer::decode(value).is_some();
            let is_body = passes_for_a_pointer || (self.ingests && is_ingestible(family, value));
            return Ok(is_body.then(|| Pointer { number: self.add_body(value), len, id: None }));
        };
        let (number, count) = match *self.holders(id, len)? {
            Some((Holders { number, count }, _)) => (number, count + 1),
            None => (self.add_body(value), 1),
        };
        self.shared.insert(id, Some((Holders { number, count }, len)));
        Ok(Some(Pointer { number, len, id: Some(id) }))
    }

    fn add_body(&mut self, value: &'a [u8]) -> BodyNumber {
        let number = BodyNumber::after(self.numbered, self.ingests);
        self.numbered += 1;
        self.new_bodies.insert(number, value);
        number
    }

    /// Notes that `key` now holds `new`, or no pointer, and releases the one that it held.
    fn replace(
        &mut self,
        family: Family,
        key: &'a [u8],
        new: Option<Pointer>,
    ) -> Result<(), DiskError> {
        if !pointer::FAMILIES.contains(&family) {
            return Ok(());
        }
        let old = match self.pointers.entry((family, key.into())) {
            Entry::Occupied(mut entry) => entry.insert(new),
            Entry::Vacant(entry) => {
                let old = match self.numbered_before {
                    0 => None,
                    _ => self.database.get(family, key)?.and_then(|it| Pointer::decode(&it)),
                };
                if old.is_some() || new.is_some() {
                    entry.insert(new);
                }
                old
            }
        };
        old.map_or(Ok(()), |old| self.release(old))
    }

    /// Releases the pointers in `from..until`.
    fn clear(&mut self, family: Family, from: &'a [u8], until: &'a [u8]) -> Result<(), DiskError> {
        if pointer::FAMILIES.contains(&family) && self.numbered_before > 0 {
            self.database.scan(family, from, until, &mut |key, value| {
                if let Some(stored) = Pointer::decode(value) {
                    self.pointers.entry((family, key.to_vec().into())).or_insert(Some(stored));
                }
                Scan::Next
            })?;
        }
        let range = self.pointers.range_mut((family, from.into())..(family, until.into()));
        let cleared: Vec<_> = range.filter_map(|(_, pointer)| pointer.take()).collect();
        cleared.into_iter().try_for_each(|pointer| self.release(pointer))
    }

    fn release(&mut self, pointer: Pointer) -> Result<(), DiskError> {
        match pointer.id {
            // It is freed only at the end, since a later write in the batch may point to it again.
            Some(id) => {
                if let Some((holders, _)) = self.holders(id, pointer.len)? {
                    holders.count = holders.count.saturating_sub(1);
                }
            }
            None => self.free(pointer.number, pointer.len),
        }
        Ok(())
    }

    fn free(&mut self, number: BodyNumber, len: u32) {
        if self.new_bodies.remove(&number).is_none() {
            self.plan.changes.push(Change::delete(Column::Bodies, number.key().to_vec()));
            self.plan.freed_bytes += u64::from(len);
        }
    }

    fn holders(&mut self, id: BodyId, len: u32) -> Result<&mut Option<(Holders, u32)>, DiskError> {
        Ok(match self.shared.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let stored = self.database.get(Column::Holders, &holders_key(id))?;
                entry.insert(stored.and_then(|it| Some((Holders::decode(&it)?, len))))
            }
        })
    }

    fn finish(mut self) -> Plan<'a> {
        for (id, shared) in std::mem::take(&mut self.shared) {
            let Some((holders, len)) = shared else { continue };
            let key = holders_key(id);
            if holders.count > 0 {
                self.plan.changes.push(Change::put(Column::Holders, key, holders.encode()));
            } else {
                self.plan.changes.push(Change::delete(Column::Holders, key));
                self.free(holders.number, len);
            }
        }
        let Self { mut plan, new_bodies, numbered, .. } = self;
        if numbered > self.numbered_before {
            let numbered = numbered.to_be_bytes().to_vec();
            plan.changes.push(Change::put(Column::Holders, NUMBERED_KEY, numbered));
        }
        if self.ingests {
            plan.ingested = new_bodies;
        } else {
            for (number, body) in new_bodies {
                plan.changes.push(Change::put(Column::Bodies, number.key().to_vec(), body));
            }
        }
        plan
    }
}

fn shared_id(family: Family, value: &[u8]) -> Option<BodyId> {
    let may_be_shared = pointer::FAMILIES.contains(&family) && value.len() >= LARGE_BYTES;
    BodyId::of_stored(value).filter(|_| may_be_shared)
}

/// Retained messages stay with their keys, since a subscription reads them in that order.
fn is_ingestible(family: Family, value: &[u8]) -> bool {
    family == Family::Messages && value.len() >= LARGE_BYTES
}
