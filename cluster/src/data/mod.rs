//! The data plane: this node's proposer and its replicas, connected to those of the other nodes.
//!
//! It runs on the commit thread in place of a lone node's engine. It has no thread and no socket,
//! and is told the time.
//!
//! A stored publish takes this path. The proposer puts it in a batch, and a `shard_client` sends
//! the batch through `peers` to the shard's `leader`, which proposes it to the Raft group. Once it
//! is committed, each `shard` applies it, and the leader sends the proposers their notices.
//!
//! | Lives as long as | Modules |
//! |---|---|
//! | The process | `plane`, `shards`, `shard`, `log_retention`, `routes`, `frames` |
//! | One lease of this node | `lease`, `fence`, `shard_client`, `barrier`, `peers` |
//! | The leases of two nodes | `channel`, `snapshot` |
//! | One term as a shard's leader | `leader` |

mod barrier;
mod channel;
mod fence;
mod frames;
mod leader;
mod lease;
mod log_retention;
mod message;
mod peers;
mod plane;
mod routes;
mod shard;
mod shard_client;
mod shards;
mod snapshot;

pub use self::plane::Data;
