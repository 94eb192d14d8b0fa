//! Snapshots that can be revoked, since the database must be able to close after a failed write.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use rocksdb::Snapshot as RocksSnapshot;

use super::database::Database;
use super::lock;
use super::reader::Reader;
use super::slot::scanning;
use crate::bodies::SharedBodies;
use crate::disk::{DiskError, Family, Scan, Snapshot};

self_cell::self_cell!(
    struct Pinned {
        owner: Arc<Database>,
        #[covariant]
        dependent: RocksSnapshot,
    }
);

/// `None` once it has been revoked.
type Slot = Mutex<Option<Pinned>>;

/// The snapshots of one open database.
#[derive(Default)]
pub(super) struct Snapshots(Vec<Weak<Slot>>);

struct Revocable {
    slot: Arc<Slot>,
    in_use: SharedBodies,
    path: PathBuf,
}

impl Snapshots {
    pub(super) fn take(
        &mut self,
        database: Arc<Database>,
        in_use: SharedBodies,
    ) -> Box<dyn Snapshot> {
        let path = database.path().to_owned();
        let slot = Arc::new(Mutex::new(Some(Pinned::new(database, |it| it.rocks.snapshot()))));
        self.0.retain(|slot| slot.strong_count() > 0);
        self.0.push(Arc::downgrade(&slot));
        Box::new(Revocable { slot, in_use, path })
    }

    pub(super) fn are_in_use(&self) -> bool {
        self.0.iter().any(|slot| slot.strong_count() > 0)
    }

    pub(super) fn revoke_all(&mut self) {
        self.0.drain(..).filter_map(|slot| slot.upgrade()).for_each(|slot| *lock(&slot) = None);
    }
}

impl Snapshot for Revocable {
    fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        let Some(pinned) = &*lock(&self.slot) else {
            let cause = "a write has failed since the snapshot was taken".into();
            return Err(DiskError::Unavailable { path: self.path.clone(), cause });
        };
        let reader = Reader::new(pinned.borrow_owner(), &self.in_use).at(pinned.borrow_dependent());
        scanning(|| reader.scan(false, family, (from, until), visit))
    }
}
