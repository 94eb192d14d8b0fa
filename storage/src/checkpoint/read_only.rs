//! Reads a database without changing it. Opening it for writing adds columns, after which a
//! release of format 1 can no longer use it.

use std::path::Path;

use rocksdb::{DB, DBRecoveryMode};

use super::column::Column;
use super::database::Database;
use super::errors::{io_failure, rocks_failure};
use super::options::{self, Sizes};
use super::rocks_disk::VERIFY_AT_OPEN_BYTES;
use super::{recovery, space};
use crate::disk::{DiskError, Family, Scan, Snapshot};

/// It shows values as they are stored, so it suits only the families that hold no pointers.
pub(crate) struct ReadOnly(Database);

impl ReadOnly {
    /// Finds the same damage as an ordinary opening. Only `families` can be scanned.
    pub(crate) fn open(path: &Path, families: &[Family]) -> Result<Self, DiskError> {
        let sizes = Sizes::for_volume(space::volume(path).map_err(io_failure(path))?.total_bytes);
        recovery::check_and_sync(path, sizes, VERIFY_AT_OPEN_BYTES)?;
        let mut options = options::database(sizes);
        // The only fault that is left in the logs is a torn end.
        options.set_wal_recovery_mode(DBRecoveryMode::PointInTime);
        let columns = options::columns(sizes, families.iter().copied().map(Column::Of));
        let rocks = DB::open_cf_descriptors_read_only(&options, path, columns, false);
        Ok(Self(Database { rocks: rocks.map_err(rocks_failure(path))?, sizes }))
    }
}

impl Snapshot for ReadOnly {
    fn scan(
        &self,
        family: Family,
        from: &[u8],
        until: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        self.0.scan(family, from, until, visit)
    }
}
