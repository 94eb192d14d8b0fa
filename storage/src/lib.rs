//! Everything that KeelMQ stores: the shard state machines, their logs and the commit thread.
//!
//! A [`Request`] becomes commands in the logs of the shards it concerns. The [`Engine`] writes
//! those in one synced batch, applies them in memory and only then answers. Now and then a
//! checkpoint moves a shard's state to the other column families and trims its log.

pub mod disk;
mod drops;
mod engine;
mod error;
mod format;
mod ids;
mod log;
mod message;
mod patient;
mod repair;
mod shard;
mod store;
mod time;

pub use drops::{DropCause, Drops};
pub use engine::{
    Engine, Event, Host, Publish, Receipt, Reply, Request, RetainedPage, RetainedQuery, Settings,
    Ticket,
};
pub use error::StoreError;
pub use ids::{ConnectionId, SessionKey, ShardId, ShardSet, Tenure};
pub use message::{Message, Parts};
pub use repair::{RepairReport, repair};
pub use shard::{
    Change, Connect, Connected, Delivery, Disconnect, Identity, Lease, OtherUser, Overflow,
    Principal, Progress, Quota, RetainedCursor, RouteChange, Scope, SessionReport, Subscription,
    Targets, Totals, Will,
};
pub use store::{CommitThread, Store};
pub use time::{Clock, Reading, Timestamp};
