//! Everything that KeelMQ stores: the shard state machines, their logs and the commit thread.
//!
//! A node's [`Desk`] turns each [`Request`] into commands for the shards it concerns. Once these are
//! committed to a shard's log, its [`Replica`] applies them, and only then is the request answered.
//! Now and then a checkpoint moves a shard's state to the other column families.
//!
//! The [`Engine`] joins the two for a node that is alone. A cluster puts a network between them.

pub mod backup;
mod committer;
mod desk;
pub mod disk;
mod drops;
mod engine;
mod error;
mod format;
mod ids;
pub mod log;
mod message;
mod patient;
mod repair;
mod replica;
mod request;
mod shard;
mod store;
mod time;

pub use committer::Committer;
pub use desk::{Cut, Desk, Errand, Part, QueryId, Reader};
pub use drops::{DropCause, Drops};
pub use engine::{Engine, Settings};
pub use error::StoreError;
pub use format::CLUSTER_KEY;
pub use ids::{ConnectionId, Members, Origin, SessionKey, ShardId, ShardSet, Tenure};
pub use message::{Message, Parts};
pub use repair::{RepairReport, repair};
pub use replica::{
    Answer, Audience, Chore, CopyError, LargeQueue, Notice, Piece, Query, Replica, wipe,
};
pub use request::{
    Event, Host, Publish, Receipt, Reply, Request, RetainedPage, RetainedQuery, Ticket,
};
pub use shard::{
    Backlogs, Bridge, Change, Connect, Connected, DeadLetter, Delay, DelayedId, DelayedReport,
    Delivery, Disconnect, Dispatch, Extent, GroupReport, Identity, Lease, MemberReport, OtherUser,
    Overflow, Policies, Principal, Progress, QueuePolicy, Quota, Relay, Replay, RetainedCursor,
    Retention, RouteChange, Scope, SessionReport, StreamPolicy, StreamReport, Subscription,
    Targets, Totals, Upstream, Will,
};
pub use shard::{
    Branch, Branches, Browse, Excerpt, Finding, Inspection, Intervention, Listing, Order, Peek,
    Queued, Rank, StoredSession, Subset,
};
pub use shard::{
    BridgeReport, RejectedIncoming, Rejection, RejectionReason, Resend, SetAside, SetAsidePage,
};
pub use shard::{Declaration, Declarer, Inlet, QueueKind, QueueName};
pub use store::{CommitThread, Machine, Store};
pub use time::{Clock, Reading, Timestamp};
