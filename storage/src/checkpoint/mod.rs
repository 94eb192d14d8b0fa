//! The data folder, and the RocksDB database in it that holds the checkpoints and the logs.
//!
//! Start at `rocks_disk`, which implements [`Disk`](crate::disk::Disk). What a checkpoint holds is
//! in `shard/state.rs`, and when one is taken is in `store/committer.rs`.
//!
//! | Subject | Modules |
//! |---|---|
//! | The folder, and filling it from a backup | `data_dir`, `staging` |
//! | An open database | `database`, `options`, `snapshot`, `errors` |
//! | Opening it after a crash, or when it is damaged | `recovery`, `wal_format`, `salvage` |
//! | Free space | `space`, `reclaim` |

mod data_dir;
mod database;
mod errors;
mod options;
mod reclaim;
mod recovery;
mod rocks_disk;
mod salvage;
mod snapshot;
mod space;
mod staging;
mod wal_format;

pub use self::data_dir::{DataDir, DataDirError};
pub use self::rocks_disk::RocksDisk;
pub use self::space::{Volume, volume};
pub(crate) use self::staging::Staging;
