//! The broker, as the store's threads see it.

use std::sync::Arc;

use crate::directory::CatalogUpdate;
use crate::identity::{Identity, Principal};
use crate::ids::Incarnation;
use crate::message::Message;
use crate::route::{Relay, RouteChange, Targets};
use crate::store::ProposerMail;

pub trait Host: Send + Sync {
    /// Takes mail to the proposers of these workers, in order with all else that is sent there. All
    /// of it is posted before any worker is woken.
    fn post(&self, mail: Vec<(usize, ProposerMail)>);

    fn route(&self, change: RouteChange<'_>);

    /// Comes in order with the changes of route.
    fn update_catalog(&self, _update: CatalogUpdate) {}

    /// Returns where a will must go. Delayed messages and dead letters are published as wills are.
    ///
    /// This node's own connections get it by a relay to `here`, once the targets are in the log.
    fn route_will(&self, will: &Message, here: Incarnation) -> Targets;

    /// About how many connections and queues [`Self::route_will`] would find.
    fn count_recipients(&self, _will: &Message) -> usize {
        0
    }

    /// Asked before [`Self::route_will`].
    fn allows_will(&self, _author: &Principal, _topic: &str) -> bool {
        true
    }

    /// Sends relayed messages to this node's connections.
    fn deliver(&self, relays: Vec<(Message, Relay)>);

    /// `None` if everyone may read everything.
    fn read_access(&self) -> Option<Arc<dyn ReadAccess>> {
        None
    }
}

pub trait ReadAccess {
    /// Whether a message for this topic may be queued for this session.
    fn may_read(&self, client_id: &str, identity: &Identity, topic: &str) -> bool;
}
