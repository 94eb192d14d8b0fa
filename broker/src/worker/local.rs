//! A worker as the tasks on its own thread see it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use keelmq_session::drive::{Endpoint, Turn, drive};
use keelmq_session::shared::Shared;
use keelmq_session::time::Now;
use keelmq_session::wire::{Framed, SendBuffer};
use keelmq_session::worker::Worker;
use keelmq_storage::store::{Store, StoreClient};
use keelmq_storage::time::Clock;

use super::settings;
use super::shell::StoreShell;
use super::socket::Socket;
use super::timer::Timer;
use crate::auth::{AuthPolicy, CurrentPolicy};
use crate::transport::Stream;

pub struct LocalWorker {
    pub auth: CurrentPolicy,
    /// Never borrowed across an await.
    pub(super) state: RefCell<Worker>,
    clock: Clock,
    /// Each socket that is being closed holds a clone, so that a shutdown can wait for them.
    closing: Rc<()>,
}

/// Drives one client's connection, or one bridge, from its task.
pub struct Driver {
    worker: Rc<LocalWorker>,
    /// `None` while a bridge has no connection.
    socket: Option<Framed<Socket>>,
    timer: Timer,
}

impl LocalWorker {
    pub(super) fn new(
        index: usize,
        shared: Arc<Shared>,
        store: Store,
        auth: Arc<AuthPolicy>,
        seed: u64,
    ) -> Self {
        let clock = store.clock().clone();
        let (client, shell) =
            (StoreClient::new(&store, index, seed), Box::new(StoreShell::new(store)));
        let state = Worker::new(index, shared, client, settings::policy(&auth), shell);
        Self { auth: CurrentPolicy::new(auth), state: state.into(), clock, closing: Rc::default() }
    }

    /// Tells the worker the time, lets it handle its mail, and then runs `act`.
    pub fn with<T>(&self, act: impl FnOnce(&mut Worker) -> T) -> T {
        let worker = &mut *self.state.borrow_mut();
        worker.handle_mail(self.now());
        act(worker)
    }

    /// Takes up a new config, and closes the clients that it no longer admits.
    pub fn set_policy(&self, auth: Arc<AuthPolicy>) {
        let policy = settings::policy(&auth);
        self.auth.set(auth);
        self.with(|worker| worker.set_policy(policy));
    }

    #[inline]
    pub fn now(&self) -> Now {
        let uptime = self.clock.uptime();
        Now { uptime, timestamp: self.clock.at(uptime) }
    }

    /// Whether all sessions have been released, and all their sockets closed.
    pub(super) fn is_idle(&self) -> bool {
        Rc::strong_count(&self.closing) == 1 && !self.with(Worker::has_connections)
    }
}

impl Driver {
    pub fn new(worker: Rc<LocalWorker>) -> Self {
        Self { worker, socket: None, timer: Timer::default() }
    }

    /// Drops the stream that it had, if any.
    pub fn set_stream(&mut self, stream: Option<Stream>) {
        self.socket = stream.map(|stream| Framed::new(Socket(stream)));
    }

    /// Gives `endpoint` a turn. `None` means that the task has to yield, and then call this again.
    #[inline]
    pub fn poll<E: Endpoint>(
        &mut self,
        endpoint: &mut E,
        cx: &mut Context<'_>,
    ) -> Poll<Option<E::Output>> {
        let worker = &*self.worker;
        let state = &mut *worker.state.borrow_mut();
        match drive(endpoint, state, self.socket.as_mut(), || worker.now(), cx) {
            Turn::Idle(Some(deadline)) => {
                self.timer.poll(deadline, &worker.clock, cx).map(|()| None)
            }
            Turn::Idle(None) => Poll::Pending,
            Turn::Yield => Poll::Ready(None),
            Turn::Output(output) => Poll::Ready(Some(output)),
        }
    }

    /// Takes the stream. The future writes `last` to it and closes it.
    pub fn close(&mut self, last: SendBuffer) -> impl Future<Output = ()> + use<> {
        let socket = self.socket.take().map(Framed::into_parts);
        let closing = self.worker.closing.clone();
        async move {
            if let Some((socket, mut account)) = socket {
                tokio::select! {
                    () = socket.close(last) => {}
                    () = poll_fn(|cx| account.poll_eviction(cx)) => {}
                }
            }
            drop(closing);
        }
    }
}
