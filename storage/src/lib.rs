//! The shard state machine, its log and the disk under them.

pub mod disk;
