//! Runs the bridges of the config.
//!
//! What a bridge decides is in [`keelmq_session::bridge`]. This module reads its config, dials for
//! it, replaces it on a reload, and sends its dead letters again.

mod broker_id;
mod dead_letters;
mod plan;
mod retained;
mod statuses;
mod supervisor;
mod task;

pub use self::broker_id::lone_broker_id;
pub use self::dead_letters::{Resending, Selection, read_dead_letters};
pub use self::plan::LoadedBridge;
pub use self::statuses::{BridgeStatuses, FetchRetained};
pub use self::supervisor::{BridgeSupervisor, warn_of_removed};
