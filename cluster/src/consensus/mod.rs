//! Raft, for the shards and for the metadata group, on top of the `raft` crate.
//!
//! Start at `group`, which says how a caller drives one. `log` is its storage, `reconfigure`
//! moves its replicas from node to node, and `doubt` keeps it safe when a node has lost data.

mod bodies;
mod doubt;
mod election;
mod group;
mod log;
mod message;
mod peer_activity;
mod reconfigure;

pub(crate) use self::doubt::{Loss, Surroundings};
pub(crate) use self::group::{RaftGroup, TurnOutput};
pub(crate) use self::log::{GroupConfig, GroupState, LogPosition};
pub(crate) use self::message::RaftMessage;
pub(crate) use self::reconfigure::Goal;
