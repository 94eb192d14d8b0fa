//! The data folder and both disks, against real files, a real RocksDB and real full volumes.

mod agreement;
mod damage;
mod data_dir;
mod full_volume;
mod reclaim;
mod store;
