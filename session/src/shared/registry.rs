//! Which connection has each client id.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dashmap::{DashMap, Entry};
use keelmq_storage::ids::ConnectionId;

#[derive(Default)]
pub struct Registry {
    holders: DashMap<Arc<str>, Holder>,
    len: AtomicUsize,
    peak: AtomicUsize,
}

pub(crate) struct Holder {
    pub(crate) connection: ConnectionId,
    pub(crate) user: Option<Arc<str>>,
}

pub(crate) enum Refusal {
    /// The broker has as many clients as it may.
    Full,
    OtherUser,
}

impl Registry {
    /// Gives `client_id` to `holder`, and returns the connection that had it. A takeover does not
    /// count against `limit`, so a device can always replace its own dead connection.
    pub(crate) fn claim(
        &self,
        client_id: Arc<str>,
        holder: Holder,
        may_replace_user: bool,
        limit: usize,
    ) -> Result<Option<ConnectionId>, Refusal> {
        match self.holders.entry(client_id) {
            Entry::Occupied(held) if held.get().user != holder.user && !may_replace_user => {
                Err(Refusal::OtherUser)
            }
            Entry::Occupied(mut held) => Ok(Some(held.insert(holder).connection)),
            Entry::Vacant(free) => {
                let grow = |len: usize| (len < limit).then_some(len + 1);
                let before = self.len.try_update(Ordering::Relaxed, Ordering::Relaxed, grow);
                self.peak.fetch_max(before.or(Err(Refusal::Full))? + 1, Ordering::Relaxed);
                free.insert(holder);
                Ok(None)
            }
        }
    }

    /// Does nothing if another connection has claimed the id since.
    pub(crate) fn release(&self, client_id: &str, connection: ConnectionId) {
        if self.holders.remove_if(client_id, |_, holder| holder.connection == connection).is_some()
        {
            self.len.fetch_sub(1, Ordering::Relaxed);
        }
    }

    pub fn holder(&self, client_id: &str) -> Option<ConnectionId> {
        self.holders.get(client_id).map(|holder| holder.connection)
    }

    /// The most clients that there have been at once.
    pub fn peak(&self) -> usize {
        self.peak.load(Ordering::Relaxed)
    }

    pub fn connections(&self) -> usize {
        self.len.load(Ordering::Relaxed)
    }
}
