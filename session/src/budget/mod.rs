//! The memory that clients can make a node hold (`limits.max_client_memory`).
//!
//! A connection that holds more than a little at the end of a turn has an [`Account`]. As a budget
//! fills up, it pushes back in three steps:
//!
//! | When | What happens |
//! |---|---|
//! | Little room is left | Reads get smaller, a send buffer may grow only to its share, and the rest of a large packet waits in the socket until there is room for all of it |
//! | A packet waits for room, or hardly any is left | Connections that are not working off what they hold are closed, the heaviest first. The light ones are spared. |
//! | The limit is passed | The heaviest connections are closed, stalled or not |
//!
//! A packet gets all its room at once, and the heads of those that wait take only a small part of the
//! budget. So half-read packets cannot block each other.

mod account;
mod eviction;
mod ledger;
#[cfg(test)]
mod tests;

use std::ops::Add;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

pub use self::account::{Account, LargeMessages};
pub(crate) use self::account::{FREE_BYTES, RETRY_PERIOD};
use self::ledger::Ledger;
use crate::time::Uptime;
use crate::wire::READ_BYTES;

/// The clients that have not logged in share this part of the limit, and can take no more.
const LOGIN_FRACTION: usize = 16;

/// One read takes at most this part of the room that is left.
const READ_FRACTION: usize = 64;

/// A node's budgets.
pub struct Budgets {
    clients: Arc<Budget>,
    logins: Arc<Budget>,
}

pub struct Budget {
    ledger: Mutex<Ledger>,
    /// Every read looks at this, so it is kept outside the lock.
    read_bytes: AtomicUsize,
    /// Whether a connection has an entry however little it holds, so that it can be found if it stalls.
    lists_everyone: bool,
}

/// Which of a node's budgets a connection answers to.
#[derive(Clone, Copy)]
pub enum Pool {
    Clients,
    Logins,
}

/// What one connection holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// What closing the connection would free.
    pub(crate) held_bytes: usize,
    /// The part of that which is the *head* of a packet that has no room yet.
    pub(crate) head_bytes: usize,
    /// The part of that which it keeps for as long as it is connected: its topic aliases.
    pub(crate) kept_bytes: usize,
    /// What it has passed to the store, which keeps that until it is committed.
    pub(crate) storing_bytes: usize,
    /// What the peer has yet to send or to read. If that stays as it is, the peer has stalled.
    pub(crate) due_bytes: usize,
    /// Whether some of that is for the peer to read.
    pub(crate) is_reader: bool,
}

/// The state of a node's budgets, for its operator.
#[derive(Clone, Copy, Debug, Default)]
pub struct BudgetReport {
    pub limit_bytes: u64,
    pub used_bytes: u64,
    /// The connections that were closed to make room.
    pub evictions: u64,
}

impl Budgets {
    #[inline]
    pub fn of(&self, pool: Pool) -> &Arc<Budget> {
        match pool {
            Pool::Clients => &self.clients,
            Pool::Logins => &self.logins,
        }
    }

    pub(crate) fn set_limit(&self, bytes: usize) {
        self.logins.edit(|ledger| ledger.limit_bytes = bytes / LOGIN_FRACTION);
        self.clients.edit(|ledger| ledger.limit_bytes = bytes - bytes / LOGIN_FRACTION);
    }

    /// Closes the connections that have stalled before their login, when sockets have run out. Returns
    /// whether there were any.
    pub fn evict_stalled_logins(&self, now: Uptime) -> bool {
        self.logins.edit(|ledger| ledger.evict_stalled(now))
    }

    pub fn report(&self) -> BudgetReport {
        let mut report = BudgetReport::default();
        for budget in [&self.clients, &self.logins] {
            budget.edit(|ledger| {
                report.limit_bytes += ledger.limit_bytes as u64;
                report.used_bytes += ledger.used_bytes() as u64;
                report.evictions += ledger.evictions;
            });
        }
        report
    }
}

impl Budget {
    /// How much a connection may read at once, unless it has room for a packet.
    #[inline]
    pub(crate) fn read_bytes(&self) -> usize {
        self.read_bytes.load(Ordering::Relaxed)
    }

    /// Changes the ledger, and then acts on the room that this has made or taken.
    fn edit<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let ledger = &mut *self.ledger.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = change(ledger);
        ledger.enforce_limit();
        ledger.grant_waiting();
        let read_bytes =
            (ledger.room_for_heads_bytes() / READ_FRACTION).clamp(FREE_BYTES, READ_BYTES);
        if read_bytes != self.read_bytes() {
            self.read_bytes.store(read_bytes, Ordering::Relaxed);
        }
        outcome
    }
}

impl Default for Budgets {
    fn default() -> Self {
        let budget = |lists_everyone| {
            Arc::new(Budget {
                ledger: Mutex::default(),
                read_bytes: READ_BYTES.into(),
                lists_everyone,
            })
        };
        Self { clients: budget(false), logins: budget(true) }
    }
}

impl Usage {
    /// Of a peer that has to go on for this memory to be freed.
    pub fn awaiting_peer(bytes: usize) -> Self {
        Self { held_bytes: bytes, due_bytes: bytes, ..Self::default() }
    }

    /// Of memory that waits for something other than the peer.
    pub(crate) fn holding(held_bytes: usize) -> Self {
        Self { held_bytes, ..Self::default() }
    }

    pub(crate) fn keeping(bytes: usize) -> Self {
        Self { held_bytes: bytes, kept_bytes: bytes, ..Self::default() }
    }

    pub(crate) fn storing(storing_bytes: usize) -> Self {
        Self { storing_bytes, ..Self::default() }
    }

    fn total_bytes(self) -> usize {
        self.held_bytes + self.storing_bytes
    }
}

impl Add for Usage {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self {
            held_bytes: self.held_bytes + other.held_bytes,
            head_bytes: self.head_bytes + other.head_bytes,
            kept_bytes: self.kept_bytes + other.kept_bytes,
            storing_bytes: self.storing_bytes + other.storing_bytes,
            due_bytes: self.due_bytes + other.due_bytes,
            is_reader: self.is_reader || other.is_reader,
        }
    }
}
