//! Makes a manifest anew for a repair. All that it cannot do without is the number of shards.

use std::collections::BTreeSet;
use std::path::Path;

use super::Error;
use super::data_dir::{DATABASE, DataDirError, JOURNAL, Lock, failed_at, host_name};
use super::format_1::has_keys_to_move;
use super::manifest::Manifest;
use crate::checkpoint::ReadOnly;
use crate::disk::{Family, Scan, Snapshot};
use crate::ids::DEFAULT_SHARDS;

/// Returns the number of shards if the manifest was missing or damaged, and has been replaced. Every
/// shard has a header in the database from its first checkpoint on.
pub fn remake_manifest(folder: &Path) -> Result<Option<u8>, Error> {
    let _lock = Lock::take(folder)?;
    let is_lost =
        matches!(Manifest::read(folder), Ok(None) | Err(DataDirError::UnreadableManifest { .. }));
    if !is_lost || ![DATABASE, JOURNAL].iter().all(|name| folder.join(name).exists()) {
        return Ok(None);
    }
    let (database, mut found) =
        (ReadOnly::open(&folder.join(DATABASE), &[Family::Meta])?, BTreeSet::new());
    database.scan(Family::Meta, &[], &[DEFAULT_SHARDS], &mut |key, _| {
        found.extend(key.first().copied());
        Scan::Next
    })?;
    let shards = found.len() as u8;
    if found.last().is_none_or(|last| last + 1 != shards) || has_keys_to_move(&database)? {
        return Ok(None);
    }
    Manifest::new(host_name(), shards).write(folder).map_err(failed_at(folder))?;
    Ok(Some(shards))
}
