//! Makes the store of a lone node out of a backup.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use super::archive::Reader;
use super::error::Error;
use crate::checkpoint::{DataDir, RocksDisk, Staging};
use crate::disk::{Disk, Durability};
use crate::ids::ShardId;
use crate::replica::Replica;
use crate::store::Committer;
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
    restore_onto(archive, Arc::new(RocksDisk::open(dir, None)?), time::wall(), on_progress)?;
    Ok(staging.finish()?)
}

/// Fills an empty disk. `wall` is the date, and the time since the backup counts as downtime.
pub fn restore_onto<R: Read>(
    archive: &mut Reader<R>,
    disk: Arc<dyn Disk>,
    wall: Timestamp,
    mut on_progress: impl FnMut(&Reader<R>),
) -> Result<(), Error> {
    while let Some(writes) = archive.next_keys()? {
        disk.write(&writes, Durability::Os)?;
        on_progress(archive);
    }
    let contents = archive.contents();
    let time = contents.taken.resume(wall);
    for shard in ShardId::all(contents.shards) {
        Replica::load(shard, disk.clone(), Durability::Os)?.start_from_backup(time.now)?;
    }
    let (mut committer, _) = Committer::open(disk, Durability::Fsync, wall)?;
    Ok(committer.commit(Vec::new(), time)?)
}
