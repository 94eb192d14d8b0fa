//! The part of each connection that other tasks on its worker can reach.

use std::net::SocketAddr;
use std::ops::Range;
use std::task::Waker;
use std::time::Instant;

use keelmq_protocol::{Grant, Reason, ReceiveWindow, Terms, Version, Violation};
use keelmq_storage::drops::{DropCause, Drops};
use keelmq_storage::ids::ConnectionId;
use keelmq_storage::message::Message;
use slab::Slab;
use tokio::sync::oneshot;

use crate::auth::Login;
use crate::outbound::{Outbound, Publication};
use crate::routes::Recipients;

const TOO_SLOW: Violation = Violation::new(
    Reason::QuotaExceeded,
    "the client is too slow for the QoS 1 or 2 messages of a clean session \
     (limits.max_send_buffer)",
);

pub const TAKEN_OVER: Violation =
    Violation::new(Reason::SessionTakenOver, "another connection has this client id now");

const CUT_OFF: Violation =
    Violation::new(Reason::UseAnotherServer, "this node has lost touch with its cluster");

pub(super) const OVERDUE: Violation = Violation::new(
    Reason::AdministrativeAction,
    "the client has not acknowledged a group's message in time (queues.ack_timeout)",
);

pub const DRAINING: Violation =
    Violation::new(Reason::UseAnotherServer, "this node is being drained");

pub struct Clients {
    worker: usize,
    /// Boxed, so that growing leaves no large block behind.
    slots: Slab<Box<Client>>,
    generation: u32,
    /// The drops of connections that have ended.
    drops: Drops,
}

pub struct Client {
    id: ConnectionId,
    pub login: Login,
    pub peer: Option<SocketAddr>,
    pub since: Instant,
    pub outbound: Outbound,
    pub inbound: ReceiveWindow<Box<Held>>,
    /// The weight of its publishes that the store has yet to commit.
    pub storing_bytes: usize,
    pub subscriptions: usize,
    /// Those who wait for its task to list them.
    pub inquirers: Option<Box<Inquirers>>,
    /// An MQTT 3 client has been refused a publish, so it may be acknowledged no later one.
    pub is_muted: bool,
    pub wants_reason_strings: bool,
    /// Why the connection has to end.
    pub dismissal: Option<Violation>,
    /// Dropped to let the next connection with this client id go on.
    successor: Option<oneshot::Sender<()>>,
    /// `None` while the task runs or is due to.
    waker: Option<Waker>,
}

#[derive(Default)]
pub struct Inquirers(pub Vec<oneshot::Sender<Subscriptions>>);

type Subscriptions = Vec<(Box<str>, Terms)>;

/// A message that waits to reach its direct recipients until the store has accepted it.
pub struct Held {
    pub message: Message,
    pub recipients: Vec<(ConnectionId, Grant)>,
}

/// A connection id is its worker (8 bits), its slot there (28) a generation (27), and whether
/// it is the operator's (1).
pub trait Address {
    fn worker(self) -> usize;
    fn slot(self) -> usize;
    fn is_operator(&self) -> bool;
}

const FIELD_BITS: u32 = 28;
const FIELD_MASK: u64 = (1 << FIELD_BITS) - 1;

impl Address for ConnectionId {
    #[inline]
    fn worker(self) -> usize {
        (self.0 >> (2 * FIELD_BITS)) as usize
    }

    #[inline]
    fn slot(self) -> usize {
        (self.0 >> FIELD_BITS & FIELD_MASK) as usize
    }

    fn is_operator(&self) -> bool {
        self.0 & 1 == 1
    }
}

impl Clients {
    pub fn new(worker: usize) -> Self {
        Self { worker, slots: Slab::new(), generation: 0, drops: Drops::default() }
    }

    pub fn insert(
        &mut self,
        login: Login,
        outbound: Outbound,
        inbound: ReceiveWindow<Box<Held>>,
        wants_reason_strings: bool,
    ) -> ConnectionId {
        self.generation = self.generation.wrapping_add(1);
        let place = (self.worker as u64) << FIELD_BITS | self.slots.vacant_key() as u64;
        let serial = u64::from(self.generation) << 1 | u64::from(login.is_operator());
        let id = ConnectionId(place << FIELD_BITS | serial & FIELD_MASK);
        self.slots.insert(Box::new(Client {
            id,
            login,
            peer: None,
            since: Instant::now(),
            outbound,
            inbound,
            storing_bytes: 0,
            subscriptions: 0,
            inquirers: None,
            is_muted: false,
            wants_reason_strings,
            dismissal: None,
            successor: None,
            waker: None,
        }));
        id
    }

    /// Also lets its successor go on.
    pub fn remove(&mut self, id: ConnectionId) -> Outbound {
        let outbound = self.slots.remove(id.slot()).outbound;
        self.drops.add_all(&outbound.drops);
        if !outbound.is_persistent() {
            self.drops.add(DropCause::SessionEnded, outbound.unstored() as u64);
        }
        outbound
    }

    /// For the connection's own task, which is what removes it.
    #[inline]
    pub fn own(&mut self, id: ConnectionId) -> &mut Client {
        &mut self.slots[id.slot()]
    }

    /// For everyone else, whose id may have outlived the connection.
    #[inline]
    pub fn get(&mut self, id: ConnectionId) -> Option<&mut Client> {
        self.slots.get_mut(id.slot()).map(Box::as_mut).filter(|client| client.id == id)
    }

    /// Like [`Self::own`].
    pub fn login(&self, id: ConnectionId) -> &Login {
        &self.slots[id.slot()].login
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Client> {
        self.slots.iter_mut().map(|(_, client)| &mut **client)
    }

    /// `None` past the last slot.
    pub fn in_slots(&self, slots: Range<usize>) -> Option<impl Iterator<Item = &Client>> {
        (slots.start < self.slots.capacity())
            .then(|| slots.filter_map(|it| self.slots.get(it).map(Box::as_ref)))
    }

    #[inline]
    pub fn offer(&mut self, to: ConnectionId, publication: &Publication<'_>, grant: &Grant) {
        let Some(client) = self.get(to) else {
            // A tail is owed nothing.
            return self.drops.add(DropCause::SessionEnded, u64::from(!to.is_operator()));
        };
        if client.outbound.offer(publication, grant).is_err() {
            client.dismiss(TOO_SLOW);
        }
        client.wake();
    }

    /// Closes a connection, and drops `successor` once it has let go of its session.
    pub fn evict(&mut self, id: ConnectionId, successor: oneshot::Sender<()>) {
        if let Some(client) = self.get(id) {
            client.successor = Some(successor);
            client.dismiss(TAKEN_OVER);
        }
    }

    /// Tells up to `limit` clients to use another node, and returns how many that were.
    pub fn send_away(&mut self, limit: usize) -> usize {
        let staying = self.iter_mut().filter(|it| it.dismissal.is_none() && it.outbound.is_open());
        staying.take(limit).map(|client| client.dismiss(DRAINING)).count()
    }

    pub fn count_drop(&mut self, cause: DropCause) {
        self.drops.add(cause, 1);
    }

    #[inline]
    pub fn count_barred(&mut self, recipients: &Recipients) {
        if recipients.barred > 0 {
            self.drops.add(DropCause::NotAuthorized, recipients.barred);
        }
    }

    /// All the drops that the store does not hear of.
    pub fn drops(&self) -> Drops {
        let mut drops = self.drops.clone();
        let clients = self.slots.iter().filter(|(_, client)| !client.login.is_operator());
        clients.for_each(|(_, client)| drops.add_all(&client.outbound.drops));
        drops
    }
}

impl Client {
    pub fn has_clean_session(&self) -> bool {
        self.outbound.is_open() && !self.outbound.is_persistent()
    }

    pub fn ask_for_subscriptions(&mut self) -> oneshot::Receiver<Subscriptions> {
        let (reply, answer) = oneshot::channel();
        self.inquirers.get_or_insert_default().0.push(reply);
        self.wake();
        answer
    }

    /// What it has under way may or may not be stored, so none of that is acknowledged.
    pub fn cut_off(&mut self) {
        self.is_muted = true;
        self.dismiss(CUT_OFF);
    }

    pub fn dismiss(&mut self, why: Violation) {
        self.dismissal.get_or_insert(why);
        self.wake();
    }

    #[inline]
    pub fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// The task calls this before it waits, and [`Self::unpark`] when it runs again.
    #[inline]
    pub fn park(&mut self, waker: &Waker) {
        self.waker = Some(waker.clone());
    }

    #[inline]
    pub fn unpark(&mut self) {
        self.waker = None;
    }

    #[inline]
    pub fn is_v5(&self) -> bool {
        self.outbound.encoder.version == Version::V5
    }
}
