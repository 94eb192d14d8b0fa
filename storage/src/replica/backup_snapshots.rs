//! What a leader keeps for a backup: its shard as it stood at a [`Cut`].

use std::collections::BTreeMap;
use std::time::Duration;

use crate::admin::Totals;
use crate::disk::{Family, Snapshot, Write};
use crate::error::StoreError;
use crate::format;
use crate::ids::{Cut, ShardId};
use crate::shard::{Layers, Shard, report_totals};
use crate::snapshot::{KeyCursor, SnapshotCursor, SnapshotPage};
use crate::time::Timestamp;

/// A snapshot that nobody reads for this long is dropped, as it keeps disk space from being freed.
const IDLE_LIMIT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(crate) struct BackupSnapshots(BTreeMap<Cut, Kept>);

struct Kept {
    keys: Box<dyn Snapshot>,
    /// The checkpoints that the disk may not have had yet.
    layers: Layers,
    header: Vec<Write>,
    totals: Totals,
    last_used: Timestamp,
}

impl BackupSnapshots {
    /// Keeps `shard` as it stands at its last cut. It must just have been checkpointed.
    pub(crate) fn take(&mut self, shard: &Shard) -> Result<(), StoreError> {
        let (tables, key) = (&shard.context.tables, format::key(shard.id(), &[], &[]));
        let header = tables.get(Family::Meta, &key)?;
        let header = header.map(|value| Write::Put { family: Family::Meta, key, value });
        let kept = Kept {
            keys: tables.disk.snapshot()?,
            layers: tables.layers.clone(),
            header: Vec::from_iter(header),
            totals: report_totals(shard),
            last_used: shard.last_cut.at,
        };
        self.0.insert(shard.last_cut, kept);
        Ok(())
    }

    /// A failure ends the backup, and not the store.
    pub(crate) fn read(
        &mut self,
        shard: ShardId,
        cut: Cut,
        from: SnapshotCursor,
        now: Timestamp,
    ) -> Result<SnapshotPage, String> {
        let mut kept = self.0.remove(&cut).ok_or(
            "it has a new leader, or the backup was read too slowly or met another one. Try again",
        )?;
        let (writes, next) = match from {
            SnapshotCursor::Header => {
                (std::mem::take(&mut kept.header), Some(KeyCursor::new(shard)))
            }
            SnapshotCursor::Keys(mut cursor) => {
                let mut writes = Vec::new();
                let read = cursor.read(&mut writes, |family, from, until, visit| {
                    kept.layers.scan(
                        family,
                        (from, until),
                        &|visit| kept.keys.scan(family, from, until, visit),
                        visit,
                    )
                });
                read.map_err(|error| error.to_string())?;
                (writes, Some(cursor).filter(|cursor| !cursor.is_done()))
            }
            SnapshotCursor::End => (Vec::new(), None),
        };
        let totals = kept.totals.clone();
        if next.is_some() {
            self.0.insert(cut, Kept { last_used: now, ..kept });
        }
        Ok(SnapshotPage { writes, totals, next: next.map(SnapshotCursor::Keys) })
    }

    pub(super) fn drop_idle(&mut self, now: Timestamp) {
        self.0.retain(|_, kept| now.since(kept.last_used) < IDLE_LIMIT);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
