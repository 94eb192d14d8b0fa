//! What the store asks of a disk, and the disks that do not depend on RocksDB.
//!
//! The trait is in `interface`. The real disk is in [`crate::checkpoint`].

mod faulty;
mod interface;
mod retrying;
mod simulated;

pub use self::faulty::{FaultyDisk, WriteFault};
pub(crate) use self::interface::key_after;
pub use self::interface::{
    Disk, DiskError, Durability, Family, Pace, Scan, Snapshot, Usage, Write,
};
pub use self::retrying::Retry;
pub(crate) use self::retrying::RetryingDisk;
pub use self::simulated::SimulatedDisk;
