//! Makes the store of a lone node out of a backup.

use std::io::Read;
use std::path::Path;

use super::archive::Reader;
use super::error::Error;
use crate::disk::{Durability, Retry};
use crate::folder::{self, DataDir, Staging};
use crate::ids::ShardId;
use crate::replica::Replica;
use crate::store::{Storage, clock_record};
use crate::time;
use crate::time::Timestamp;

/// Fills the empty data folder `path`, or leaves it as it was. `name` is as in [`DataDir::open`].
pub fn restore<R: Read>(
    archive: &mut Reader<R>,
    path: &Path,
    name: Option<&str>,
    on_progress: impl FnMut(&Reader<R>),
) -> Result<(), Error> {
    let staging = Staging::begin(path)?;
    let dir = DataDir::open(&staging.folder(), name, archive.contents().shards)?;
    let storage = Storage::of(folder::open(dir, None, Durability::Fsync)?, Retry::never());
    restore_onto(archive, storage, time::wall(), on_progress)?;
    Ok(staging.finish()?)
}

/// Fills an empty storage. `wall` is the date, and the time since the backup counts as downtime.
pub fn restore_onto<R: Read>(
    archive: &mut Reader<R>,
    storage: Storage,
    wall: Timestamp,
    mut on_progress: impl FnMut(&Reader<R>),
) -> Result<(), Error> {
    while let Some(writes) = archive.next_keys()? {
        storage.disk.write(&writes, Durability::Os)?;
        on_progress(archive);
    }
    let contents = archive.contents();
    let time = contents.taken.resume(wall);
    for shard in ShardId::all(contents.shards) {
        Replica::load(shard, &storage)?.start_from_backup(time.now)?;
        storage.checkpoints.flush()?;
    }
    storage.journal.append([clock_record(time)]);
    Ok(storage.close()?)
}
