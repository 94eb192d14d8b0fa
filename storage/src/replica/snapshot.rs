//! What a leader keeps for a backup: its shard as it stood at a [`Cut`].

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Replica;
use super::copy::Walk;
use crate::disk::{Durability, Family, Snapshot, Write};
use crate::{Cut, StoreError, Timestamp, Totals, format};

/// A snapshot that nobody reads for this long is dropped, as it keeps disk space from being freed.
const IDLE_LIMIT: Duration = Duration::from_secs(300);

pub(super) type Snapshots = BTreeMap<Cut, Kept>;

pub(super) struct Kept {
    keys: Box<dyn Snapshot>,
    header: Vec<Write>,
    totals: Totals,
    last_used: Timestamp,
}

/// Where the reading of a snapshot goes on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Bookmark {
    Header,
    Keys(Walk),
    /// Nothing more is wanted.
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    pub(crate) writes: Vec<Write>,
    /// Of the whole snapshot.
    pub(crate) totals: Totals,
    /// With `None` the snapshot is gone.
    pub(crate) next: Option<Bookmark>,
}

impl Replica {
    /// Keeps the shard as it stands, if this copy leads.
    #[cold]
    pub(super) fn take_snapshot(&mut self, cut: Cut) -> Result<(), StoreError> {
        if self.snapshots.is_none() {
            return Ok(());
        }
        let key = format::key(self.id(), &[], &[]);
        // The log holds all of it too, so it needs no sync.
        self.write_checkpoint(Durability::Os)?;
        let header = self.disk.get(Family::Meta, &key)?;
        let header = header.map(|value| Write::Put { family: Family::Meta, key, value });
        let kept = Kept {
            keys: self.disk.snapshot()?,
            header: Vec::from_iter(header),
            totals: self.shard.totals(),
            last_used: cut.at,
        };
        self.snapshots.get_or_insert_default().insert(cut, kept);
        Ok(())
    }

    /// A failure ends the backup, and not the store.
    pub(super) fn read_snapshot(
        &mut self,
        cut: Cut,
        from: Bookmark,
        now: Timestamp,
    ) -> Result<Page, String> {
        let kept = self.snapshots.as_mut().and_then(|all| all.remove(&cut));
        let mut kept = kept.ok_or(
            "it has a new leader, or the backup was read too slowly or met another one. Try again",
        )?;
        let (writes, next) = match from {
            Bookmark::Header => (std::mem::take(&mut kept.header), Some(Walk::new(self.id()))),
            Bookmark::Keys(mut walk) => {
                let mut writes = Vec::new();
                let read = walk.read(&mut writes, |family, from, until, visit| {
                    kept.keys.scan(family, from, until, visit)
                });
                read.map_err(|error| error.to_string())?;
                (writes, Some(walk).filter(|walk| !walk.is_done()))
            }
            Bookmark::End => (Vec::new(), None),
        };
        let totals = kept.totals.clone();
        if next.is_some() {
            self.snapshots.get_or_insert_default().insert(cut, Kept { last_used: now, ..kept });
        }
        Ok(Page { writes, totals, next: next.map(Bookmark::Keys) })
    }

    pub(super) fn drop_idle_snapshots(&mut self, now: Timestamp) {
        if let Some(all) = &mut self.snapshots {
            all.retain(|_, kept| now.since(kept.last_used) < IDLE_LIMIT);
        }
    }

    /// Makes a shard that was loaded from a backup fit to start at `now`.
    pub(crate) fn revive(&mut self, now: Timestamp) -> Result<(), StoreError> {
        self.shard.revive(now)?;
        self.write_checkpoint(self.durability)
    }
}
