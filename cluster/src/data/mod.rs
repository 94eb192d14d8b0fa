//! The data plane: this node's lanes, joined to those of the other nodes.
//!
//! It has no thread and no socket, and is told the time. It comes in two parts:
//!
//! - A `lane` runs the Raft groups of its shards. It takes a proposer's batch to the shard's leader,
//!   which may be the lane itself. Once the batch is committed, each replica applies it, and the
//!   leader sends the proposers their notices.
//! - The `hub` owns the channels to the other nodes, and all that needs no disk: routes, relays and
//!   barriers. So a slow disk delays none of those.
//!
//! The two meet in the `exchange`. `message` lists what passes between nodes.

mod exchange;
mod hub;
mod lane;
mod message;
mod open;

pub use self::exchange::{Comparison, Exchange};
pub use self::hub::Hub;
pub use self::lane::Replicated;
pub use self::open::Data;
