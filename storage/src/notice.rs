//! What a shard's leader tells the proposers.
//!
//! Nodes exchange these. Variants and fields are encoded by position, so a change needs a new version
//! of the cluster's protocol.

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use crate::directory::{CatalogChange, Name};
use crate::ids::{ConnectionId, Cut, ProposerId, SessionHandle, ShardSet};
use crate::query::{Answer, QueryId};
use crate::route::{QueueSource, RouteChange};
use crate::session::{Connected, Delivery, OtherUser};
use crate::tally::{Tally, TenantTally};

#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    Deliver(ConnectionId, Delivery),
    Connected(ConnectionId, Box<ConnectAnswer>),
    /// A connection on another node wants this one's session, and waits until it is handed back.
    TakeoverRequested(ConnectionId),
    /// The session that this connection wanted has been handed back, or has finished its chores.
    Retry(ConnectionId),
    /// Another connection has this one's session.
    TakenOver(ConnectionId),
    /// A new leader's first notice. The batches up to this one were applied earlier, and the
    /// notices about them may have been lost.
    Resumed(u64),
    /// The batches up to this one are applied.
    Applied(u64),
    /// They are applied, and what they posted to the outbox is in all its targets.
    Settled(u64),
    /// The outbox entries of the batches up to `batch` are routed and relayed, and are in all their
    /// targets but those in `except`. It follows the [`Self::Applied`] of those batches.
    Arrived {
        batch: u64,
        except: ShardSet,
    },
    Answer(QueryId, Box<Answer>),
    /// All that follows comes from after this cut.
    Cut(Cut),
    /// This connection has held a group's message for too long.
    Overdue(ConnectionId),
    /// The node must refuse publishes that match these sources. This replaces the shard's last
    /// list.
    Refuse(Vec<QueueSource>),
    /// About how much the shard holds.
    Tally(Tally),
    /// The same for some tenants.
    TenantTallies(TenantTallies),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TenantTallies {
    /// Whether all other tenants have nothing in the shard.
    pub is_complete: bool,
    pub tallies: Vec<(Name, TenantTally)>,
}

/// Sends a leader's notices to the proposers, and its changes of routes and catalog to the host.
pub trait NoticeSink {
    fn send(&mut self, to: ProposerId, notice: Notice);

    fn broadcast(&mut self, notice: impl Fn() -> Notice);

    fn route(&mut self, change: RouteChange<'_>);

    fn catalog(&mut self, change: &CatalogChange);
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectAnswer {
    pub(crate) result: Result<Connected, OtherUser>,
    /// Whether the outbox still holds a will or a message from this client's previous connection.
    pub(crate) awaits_will: bool,
}

/// How much of its queue a connection has been given.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DeliveryCursor {
    pub(crate) handle: SessionHandle,
    pub(crate) next: Position,
}
