//! A shard's view of its keys: the changes since its last checkpoint, over the checkpoints that are
//! still being written, over the disk.

mod layers;
mod merge;
mod view;

pub(crate) use self::layers::Layers;
pub(crate) use self::view::Tables;
