//! The RocksDB database that holds the checkpoints.
//!
//! Start at `rocks_disk`, which implements [`Disk`](crate::disk::Disk). What a checkpoint holds is
//! in `shard/state.rs`, and when one is taken is in `lane/checkpoints.rs`.
//!
//! | Subject | Modules |
//! |---|---|
//! | An open database | `database`, `column`, `options`, `slot`, `snapshot`, `read_only`, `errors` |
//! | Storing a large message once | `pointer`, `placement`, `ingestion`, `reader` |
//! | Opening it after a crash, or when it is damaged | `recovery`, `wal_format`, `salvage`, `relink` |
//! | Free space | `space`, `reclaim` |
//! | Looking for damage while it is in use | `scrub` |

mod column;
mod database;
mod errors;
mod ingestion;
mod options;
mod placement;
mod pointer;
mod read_only;
mod reader;
mod reclaim;
mod recovery;
mod relink;
mod rocks_disk;
mod salvage;
mod scrub;
mod slot;
mod snapshot;
mod space;
mod wal_format;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use self::read_only::ReadOnly;
pub use self::rocks_disk::{NO_DAMAGE, RocksDisk};
pub(crate) use self::space::reserve_bytes;
pub use self::space::{Volume, volume};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
