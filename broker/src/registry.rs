//! Which connection has each client id.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dashmap::{DashMap, Entry};
use keelmq_storage::ConnectionId;

#[derive(Default)]
pub struct Registry {
    holders: DashMap<Arc<str>, ConnectionId>,
    len: AtomicUsize,
}

/// The broker has as many clients as it may.
pub struct Full;

impl Registry {
    /// Gives `client_id` to `connection`, and returns the connection that has to make way.
    /// A takeover needs no room, so a device can always replace its own dead connection.
    pub fn claim(
        &self,
        client_id: Arc<str>,
        connection: ConnectionId,
        limit: usize,
    ) -> Result<Option<ConnectionId>, Full> {
        match self.holders.entry(client_id) {
            Entry::Occupied(mut held) => Ok(Some(held.insert(connection))),
            Entry::Vacant(free) => {
                let grow = |len: usize| (len < limit).then_some(len + 1);
                self.len.try_update(Ordering::Relaxed, Ordering::Relaxed, grow).or(Err(Full))?;
                free.insert(connection);
                Ok(None)
            }
        }
    }

    /// Does nothing if another connection has claimed the id since.
    pub fn release(&self, client_id: &str, connection: ConnectionId) {
        if self.holders.remove_if(client_id, |_, holder| *holder == connection).is_some() {
            self.len.fetch_sub(1, Ordering::Relaxed);
        }
    }

    pub fn holder(&self, client_id: &str) -> Option<ConnectionId> {
        self.holders.get(client_id).map(|holder| *holder)
    }

    pub fn len(&self) -> usize {
        self.len.load(Ordering::Relaxed)
    }
}
