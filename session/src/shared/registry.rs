//! Which connection has each client id.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dashmap::{DashMap, Entry};
use keelmq_storage::ids::ConnectionId;

#[derive(Default)]
pub struct Registry {
    holders: DashMap<Arc<str>, Holder>,
    /// The connections whose id another has claimed, until they release it, in the order of their
    /// claims. An entry changes only while the id's entry in `holders` is locked.
    displaced: DashMap<Arc<str>, Vec<Holder>>,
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
            Entry::Occupied(mut held) => {
                let previous = held.insert(holder);
                let mut displaced = self.displaced.entry(held.key().clone()).or_default();
                Ok(Some(displaced.push_mut(previous).connection))
            }
            Entry::Vacant(free) => {
                let grow = |len: usize| (len < limit).then_some(len + 1);
                let before = self.len.try_update(Ordering::Relaxed, Ordering::Relaxed, grow);
                self.peak.fetch_max(before.or(Err(Refusal::Full))? + 1, Ordering::Relaxed);
                free.insert(holder);
                Ok(None)
            }
        }
    }

    /// If a claim is given up before the connection that it displaced has ended, that has the id
    /// again.
    pub(crate) fn release(&self, client_id: &Arc<str>, connection: ConnectionId) {
        let Entry::Occupied(mut held) = self.holders.entry(client_id.clone()) else { return };
        let is_holder = held.get().connection == connection;
        match self.displaced.entry(client_id.clone()) {
            Entry::Occupied(mut displaced) => {
                match displaced.get_mut().pop_if(|_| is_holder) {
                    Some(previous) => _ = held.insert(previous),
                    None => displaced.get_mut().retain(|it| it.connection != connection),
                }
                if displaced.get().is_empty() {
                    displaced.remove();
                }
            }
            Entry::Vacant(_) if is_holder => {
                held.remove();
                self.len.fetch_sub(1, Ordering::Relaxed);
            }
            Entry::Vacant(_) => {}
        }
    }

    /// The last of the connections that claimed the id before `connection`, and still hold on to it.
    pub(crate) fn predecessor(
        &self,
        client_id: &str,
        connection: ConnectionId,
    ) -> Option<ConnectionId> {
        let displaced = self.displaced.get(client_id)?;
        displaced.iter().map(|it| it.connection).take_while(|it| *it != connection).last()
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
