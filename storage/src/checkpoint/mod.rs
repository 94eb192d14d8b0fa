//! The data folder, and the RocksDB database in it that holds the checkpoints and the logs.
//!
//! Start at `rocks_disk`, which implements [`Disk`](crate::disk::Disk). What a checkpoint holds is
//! in `shard/state.rs`, and when one is taken is in `store/committer.rs`.
//!
//! | Subject | Modules |
//! |---|---|
//! | The folder, and filling it from a backup | `data_dir`, `staging` |
//! | An open database | `database`, `column`, `options`, `slot`, `snapshot`, `errors` |
//! | Storing a large message once | `pointer`, `placement`, `ingestion`, `reader` |
//! | Opening it after a crash, or when it is damaged | `recovery`, `wal_format`, `salvage`, `relink` |
//! | Free space | `space`, `reclaim` |

mod column;
mod data_dir;
mod database;
mod errors;
mod ingestion;
mod options;
mod placement;
mod pointer;
mod reader;
mod reclaim;
mod recovery;
mod relink;
mod rocks_disk;
mod salvage;
mod slot;
mod snapshot;
mod space;
mod staging;
mod wal_format;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::data_dir::{DataDir, DataDirError};
pub use self::rocks_disk::RocksDisk;
pub use self::space::{Volume, volume};
pub(crate) use self::staging::Staging;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
