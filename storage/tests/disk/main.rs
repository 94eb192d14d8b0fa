//! The data folder and both disks, against real files, a real RocksDB and real full volumes.

mod agreement;
mod bodies;
mod damage;
mod data_dir;
mod folder;
mod format_1;
mod full_volume;
mod readers;
mod reclaim;
mod store;
mod upgrade;
