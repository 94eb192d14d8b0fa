//! A thread that serves a share of the connections.
//!
//! Each connection is a task. A task that reads a PUBLISH writes it into the buffers of the
//! subscribers on its own worker and mails it to the others; their tasks then write to their
//! sockets, once for all that has gathered. Requests for the store gather in the same way.

mod clients;
mod closed;
mod guest;
mod host;
mod mail;
mod publish;
mod thread;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use keelmq_storage::ids::ConnectionId;
use keelmq_storage::request::{Event, Reply, Request};
use tokio::sync::oneshot::error::RecvError;
use tokio::sync::{Notify, oneshot};

pub use self::clients::{Address, Client, Clients, DRAINING, Inquirers, TAKEN_OVER};
use self::closed::ClosedInlets;
pub use self::guest::{Failure, Guest, Heard, packets};
pub use self::host::StoreHost;
pub use self::mail::{Courier, Mail, Mailbox};
pub use self::publish::Incoming;
pub use self::thread::spawn;
use crate::Config;
use crate::auth::Gate;
use crate::node::Node;
use crate::outbound::Publication;
use crate::routes::Recipients;
use crate::stats::Stopwatch;

/// Never borrowed across an await.
pub type SharedWorker = Rc<RefCell<Worker>>;

pub struct Worker {
    index: usize,
    pub node: Arc<Node>,
    pub config: Arc<Config>,
    pub gate: Arc<Gate>,
    pub clients: Clients,
    pub stopwatch: Stopwatch,
    /// Each connection that has to be told of a shutdown holds a clone. `None` once that began.
    pub presence: Option<Rc<()>>,
    /// `None` unless some queue takes most of its volume.
    closed: Option<Arc<ClosedInlets>>,
    courier: Courier,
    requests: Vec<Request>,
    has_requests: Rc<Notify>,
    /// The weight of the publishes that the store has yet to commit.
    storing_bytes: usize,
    /// The weight of the copies that the running task has made in this turn.
    burst_bytes: usize,

    // Kept only for their capacity.
    recipients: Recipients,
    mails: Vec<Mail>,
}

impl Worker {
    fn new(index: usize, node: Arc<Node>, gate: Arc<Gate>) -> Self {
        Self {
            index,
            courier: Courier::new(node.mailboxes.clone()),
            node,
            config: gate.config.clone(),
            gate,
            clients: Clients::new(index),
            stopwatch: Stopwatch::default(),
            presence: Some(Rc::default()),
            closed: None,
            requests: Vec::new(),
            has_requests: Rc::default(),
            storing_bytes: 0,
            burst_bytes: 0,
            recipients: Recipients::default(),
            mails: Vec::new(),
        }
    }

    /// Takes up a new config, and holds every client to it.
    pub fn reload(&mut self, gate: Arc<Gate>) {
        for client in self.clients.iter_mut().filter(|it| !it.login.is_operator()) {
            match gate.review(&client.login) {
                Ok(()) => client.outbound.rights = gate.rights(&client.login.principal),
                Err(why) => client.dismiss(why),
            }
        }
        (self.config, self.gate) = (gate.config.clone(), gate);
    }

    /// Submits `request` once the tasks that are ready have had their turn.
    #[inline]
    pub fn request(&mut self, request: Request) {
        if self.requests.is_empty() {
            self.has_requests.notify_one();
        }
        self.requests.push(request);
    }

    /// Like [`Self::request`]. The answer is an error if the store has stopped.
    pub fn ask<T>(&mut self, request: impl FnOnce(Reply<T>) -> Request) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        self.request(request(reply));
        answer
    }

    /// In a cluster, waits until every node that holds a lease has this one's routes.
    pub fn announce_routes(&mut self) -> impl Future<Output = Result<(), RecvError>> + use<> {
        let is_clustered = self.node.cluster.is_some();
        let answer = is_clustered.then(|| self.ask(Request::Announce));
        async { if let Some(answer) = answer { answer.await } else { Ok(()) } }
    }

    pub fn submit_requests(&mut self) {
        if !self.requests.is_empty() {
            self.node.store.submit(&mut self.requests);
        }
    }

    /// Posts the mail of the running task. Returns a worker that is far behind, if there is one.
    #[inline]
    pub fn end_turn(&mut self) -> Option<usize> {
        self.burst_bytes = 0;
        self.courier.post()
    }

    /// Handles the waiting mail. Doing so before each read means that whatever a client was told
    /// on another worker has already happened on this one.
    #[inline]
    pub fn collect_mail(shared: &SharedWorker) {
        let mut worker = shared.borrow_mut();
        let Self { node, index, mails, .. } = &mut *worker;
        if !node.mailboxes[*index].has_mail() {
            return;
        }
        let mut mails = std::mem::take(mails);
        node.mailboxes[*index].take(&mut mails);
        for mail in &mut mails {
            match mail {
                Mail::Publish(to, message, grant) => {
                    worker.clients.offer(*to, &Publication::of(message), grant);
                }
                Mail::Event(to, event) => worker.on_event(*to, event),
                Mail::Call(call) => {
                    let call = std::mem::replace(call, Box::new(|_| ()));
                    drop(worker);
                    call(shared);
                    worker = shared.borrow_mut();
                }
            }
        }
        mails.clear();
        worker.mails = mails;
        worker.end_turn();
    }

    #[inline]
    fn on_event(&mut self, to: ConnectionId, event: &Event) {
        match (event, self.clients.get(to)) {
            (Event::Committed(receipt), _) => self.on_outcome(*receipt, true),
            (Event::Rejected(receipt), _) => self.on_outcome(*receipt, false),
            (Event::Abandoned(receipt), client) => {
                client.into_iter().for_each(Client::cut_off);
                self.on_outcome(*receipt, false);
            }
            (Event::TakeoverRequested, Some(client)) => client.dismiss(TAKEN_OVER),
            (Event::Overdue, Some(client)) => client.dismiss(clients::OVERDUE),
            (Event::Deliver(delivery), Some(client)) => {
                client.outbound.on_stored(delivery);
                client.wake();
            }
            (Event::Released(count), Some(client)) => {
                client.outbound.on_released(*count);
                client.wake();
            }
            (Event::TakenOver, Some(client)) => {
                client.is_muted = true;
                client.dismiss(TAKEN_OVER);
            }
            (_, None) => {}
        }
    }
}
