//! Raft, for the shards and for the metadata group, on top of the `raft` crate.

mod election;
mod group;
mod log;
mod message;
mod peer_activity;
mod reconfigure;

pub(crate) use self::group::{RaftGroup, TurnOutput};
pub(crate) use self::log::{GroupConfig, GroupState, LogPosition};
pub(crate) use self::message::RaftMessage;
pub(crate) use self::reconfigure::Goal;
