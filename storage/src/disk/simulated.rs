//! A disk in memory that can lose power, fail a write or run low, on command.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use super::interface::{
    Disk, DiskError, Durability, Family, Scan, Snapshot, Usage, Write, key_after,
};
use crate::bodies::SharedBodies;

/// A deterministic [`Disk`] for simulations. Share it through an `Arc` to outlive a "crash".
#[derive(Default)]
pub struct SimulatedDisk {
    state: Mutex<State>,
    bodies: SharedBodies,
}

#[derive(Clone, Default)]
struct State {
    member: Option<String>,
    visible: Families,
    synced: Families,
    /// The batches that lead from `synced` to `visible`.
    unsynced: Vec<Vec<Write>>,
    /// Set if the next write fails, to whether its batch lands all the same.
    next_failure_lands: Option<bool>,
    low_on_space: bool,
    writes: u64,
}

type Families = [BTreeMap<Vec<u8>, Bytes>; Family::ALL.len()];

impl SimulatedDisk {
    pub fn new() -> Self {
        Self::default()
    }

    /// As a new process opens it, which makes durable what the last one left unsynced.
    pub fn reopen(&self) {
        self.state().sync();
    }

    /// Forgets all but the first `keep` of the batches written since the last sync.
    pub fn power_cut(&self, keep: usize) {
        let mut state = self.state();
        state.unsynced.truncate(keep);
        state.sync();
        state.visible = state.synced.clone();
    }

    /// Makes the next write fail, with its batch present but unsynced if it `lands`, else dropped.
    pub fn fail_next_write(&self, lands: bool) {
        self.state().next_failure_lands = Some(lands);
    }

    pub fn set_low_on_space(&self, low: bool) {
        self.state().low_on_space = low;
    }

    /// How many writes were asked for, failed ones included.
    pub fn writes(&self) -> u64 {
        self.state().writes
    }

    /// How many keys `family` holds.
    pub fn keys(&self, family: Family) -> usize {
        self.state().visible[family as usize].len()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn first_entry(&self, family: Family, from: &[u8], until: &[u8]) -> Option<(Vec<u8>, Bytes)> {
        if from >= until {
            return None;
        }
        let keys = &self.state().visible[family as usize];
        let (key, value) = keys.range::<[u8], _>((Included(from), Excluded(until))).next()?;
        Some((key.clone(), value.clone()))
    }
}

/// A clone is a copy of the whole, with all that is not yet synced.
impl Clone for SimulatedDisk {
    fn clone(&self) -> Self {
        Self { state: self.state().clone().into(), bodies: SharedBodies::default() }
    }
}

impl Disk for SimulatedDisk {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, DiskError> {
        Ok(self.state().visible[family as usize].get(key).cloned())
    }

    fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        // The lock is not held during a visit, which may read the disk itself.
        let mut from = from.to_vec();
        while let Some((key, value)) = self.first_entry(family, &from, until) {
            from = match visit(&key, &value) {
                Scan::Next => key_after(&key),
                Scan::Seek(ahead) => ahead,
                Scan::Stop => break,
            };
        }
        Ok(())
    }

    fn write(&self, batch: &[Write], durability: Durability) -> Result<(), DiskError> {
        let mut state = self.state();
        state.writes += 1;
        let failure_lands = state.next_failure_lands.take();
        if failure_lands != Some(false) {
            apply(&mut state.visible, batch.to_vec());
            state.unsynced.push(batch.to_vec());
        }
        if failure_lands.is_some() {
            let cause = "the write was set to fail".into();
            return Err(DiskError::Unavailable { path: "a simulated disk".into(), cause });
        }
        if durability == Durability::Fsync {
            state.sync();
        }
        Ok(())
    }

    fn is_low_on_space(&self) -> bool {
        self.state().low_on_space
    }

    fn usage(&self) -> Usage {
        Usage { is_critical: self.is_low_on_space(), ..Usage::UNLIMITED }
    }

    fn release_reserve(&self) {}

    fn count_written(&self, _bytes: u64) {}

    fn reclaim(&self) {}

    fn member(&self) -> Option<String> {
        self.state().member.clone()
    }

    fn set_member(&self, member: Option<&str>) -> Result<(), DiskError> {
        self.state().member = member.map(String::from);
        Ok(())
    }

    fn bodies(&self) -> &SharedBodies {
        &self.bodies
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>, DiskError> {
        let copy = State { visible: self.state().visible.clone(), ..State::default() };
        Ok(Box::new(Self { state: Mutex::new(copy), bodies: self.bodies.clone() }))
    }
}

impl Snapshot for SimulatedDisk {
    fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        Disk::scan(self, family, from, until, visit)
    }
}

impl State {
    fn sync(&mut self) {
        for batch in self.unsynced.drain(..) {
            apply(&mut self.synced, batch);
        }
    }
}

fn apply(families: &mut Families, batch: Vec<Write>) {
    for write in batch {
        match write {
            Write::Put { family, key, value } => drop(families[family as usize].insert(key, value)),
            Write::Delete { family, key } => drop(families[family as usize].remove(&key)),
            Write::DeleteRange { family, from, until } if from < until => {
                families[family as usize].extract_if(from..until, |_, _| true).for_each(drop);
            }
            Write::DeleteRange { .. } => {}
        }
    }
}
