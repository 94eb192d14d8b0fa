//! The data folder, and the RocksDB database in it that holds the checkpoints and the logs.

mod data_dir;
mod database;
mod errors;
mod options;
mod reclaim;
mod records;
mod recovery;
mod rocks_disk;
mod salvage;
mod snapshot;
mod space;
mod staging;

pub use self::data_dir::{DataDir, DataDirError};
pub use self::rocks_disk::RocksDisk;
pub use self::space::{Volume, volume};
pub(crate) use self::staging::Staging;
