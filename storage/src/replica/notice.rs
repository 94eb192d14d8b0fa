//! What a shard's leader tells the desks.

use serde::{Deserialize, Serialize};

use super::Answer;
use crate::shard::Welcome;
use crate::{ConnectionId, Cut, Delivery, Inlet, Origin, QueryId, RouteChange};

#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    Deliver(ConnectionId, Delivery),
    Connected(ConnectionId, Box<Welcome>),
    /// A connection on another node wants this one's session, and waits until it is handed back.
    Evict(ConnectionId),
    /// The session that this connection wanted has been handed back.
    Retry(ConnectionId),
    /// Another connection has this one's session.
    Deposed(ConnectionId),
    /// A new leader's first word: the batches up to this one were applied before it listened.
    Resumed(u64),
    /// The batches up to this one are applied.
    Applied(u64),
    /// They are applied, and what they posted to the outbox is in all its targets.
    Settled(u64),
    Answer(QueryId, Box<Answer>),
    /// All that follows comes from after this cut.
    Cut(Cut),
    /// This connection has held a group's message for too long.
    Overdue(ConnectionId),
    /// Publishes that would pass these inlets are to be refused. It replaces the shard's last list.
    Refuse(Vec<Inlet>),
}

/// Carries a leader's words away.
pub trait Audience {
    fn tell(&mut self, origin: Origin, notice: Notice);

    fn tell_all(&mut self, notice: impl Fn() -> Notice);

    fn route(&mut self, change: RouteChange<'_>);
}
