//! A worker's thread: the real worker, and a task for each of its connections and bridges.
//!
//! It stands for the broker's runtime. In one turn it runs the tasks that are ready, in a random
//! order, and now and then leaves one for the next turn.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use fastrand::Rng;
use keelmq_session::bridge::{Bridge, Command};
use keelmq_session::client::{Accepted, ClientConnection};
use keelmq_session::drive::{Endpoint, Turn, drive};
use keelmq_session::login::Verifier;
use keelmq_session::time::{Now, Uptime};
use keelmq_session::wire::Framed;
use keelmq_session::worker::Worker;

use super::observer::Observer;
use super::threads::Flag;
use crate::socket::Socket;

pub(super) struct WorkerThread {
    pub(super) worker: Worker,
    pub(super) bridge: Option<Task<Bridge>>,
    /// With the index in the history of each, unless it is another broker's bridge.
    clients: Vec<(Task<ClientConnection>, Option<usize>)>,
    has_mail: Arc<ReadyFlag>,
    has_requests: Arc<ReadyFlag>,
    /// Set when any of its flags is.
    is_woken: Arc<Flag>,
    /// The far end of the stream that the bridge has just dialled.
    pub(super) dial: Option<Dial>,
}

/// A bridge's new connection, which the upstream has yet to accept.
pub struct Dial(pub Socket);

pub(super) struct Task<E> {
    pub(super) endpoint: E,
    stream: Option<Framed<Socket>>,
    ready: Arc<ReadyFlag>,
    deadline: Option<Uptime>,
}

/// What a waker sets.
struct ReadyFlag {
    is_set: AtomicBool,
    thread: Arc<Flag>,
}

impl WorkerThread {
    pub(super) fn new(mut worker: Worker, bridge: Option<Bridge>, is_woken: Arc<Flag>) -> Self {
        let (has_mail, has_requests) = (ReadyFlag::set(&is_woken), ReadyFlag::set(&is_woken));
        worker.wake_on_mail(&has_mail.clone().into());
        worker.wake_on_requests(&has_requests.clone().into());
        let bridge = bridge.map(|bridge| Task::new(bridge, None, &is_woken));
        Self { worker, bridge, clients: Vec::new(), has_mail, has_requests, is_woken, dial: None }
    }

    pub(super) fn accept(
        &mut self,
        socket: Socket,
        verifier: Box<dyn Verifier>,
        connection: Option<usize>,
        now: Uptime,
    ) {
        let peer = SocketAddr::from(([127, 0, 0, 1], 1));
        let accepted = Accepted { peer, verifier, is_within_rate: true };
        let endpoint = ClientConnection::new(accepted, &self.worker, now);
        self.clients.push((Task::new(endpoint, Some(socket), &self.is_woken), connection));
    }

    /// Returns its next deadline.
    pub(super) fn run(
        &mut self,
        now: Now,
        observer: &RefCell<Observer>,
        rng: &mut Rng,
    ) -> Option<Uptime> {
        if self.has_mail.take(rng) {
            self.worker.handle_mail(now);
        }
        rng.shuffle(&mut self.clients);
        self.clients.retain_mut(|(task, connection)| {
            let output = task.run(&mut self.worker, now, rng);
            observer.borrow_mut().connections.extend(task.endpoint.id().zip(*connection));
            observer.borrow_mut().forget_abandoned();
            let Some((mut last, stream)) = output.and_then(|it| Some((it, task.stream.take()?)))
            else {
                return true;
            };
            stream.into_parts().0.send(&last.take_bytes());
            false
        });
        self.run_bridge(now, rng);
        observer.borrow_mut().forget_abandoned();
        if self.has_requests.take(rng) {
            self.worker.run_proposer();
        }
        let clients = self.clients.iter().map(|(task, _)| task.deadline);
        clients.chain(self.bridge.iter().map(|task| task.deadline)).flatten().min()
    }

    fn run_bridge(&mut self, now: Now, rng: &mut Rng) {
        let Some(task) = &mut self.bridge else { return };
        let Some(command) = task.run(&mut self.worker, now, rng) else { return };
        let stream = task.stream.take().map(|it| it.into_parts().0);
        match command {
            Command::Dial(_) => {
                let (near, far) = Socket::pair(None);
                // A hang-up would make the bridge suspect a message, and send others ahead of it.
                near.expect_no_hang_up();
                (task.stream, self.dial) = (Some(Framed::new(near)), Some(Dial(far)));
                task.endpoint.handle_outcome(Ok(()));
            }
            Command::CloseAndReport(mut last) => {
                stream.iter().for_each(|stream| stream.send(&last.take_bytes()));
                task.endpoint.handle_outcome(Ok(()));
            }
            Command::Close(mut last) => stream.iter().for_each(|it| it.send(&last.take_bytes())),
            // No config changes during a run, so no dead letter has a new topic.
            Command::ResendRenamed => task.endpoint.handle_outcome(Ok(())),
            Command::Abort => {}
            Command::Finish => return self.bridge = None,
        }
        task.ready.wake_by_ref();
    }
}

impl<E: Endpoint> Task<E> {
    fn new(endpoint: E, socket: Option<Socket>, thread: &Arc<Flag>) -> Self {
        Self {
            endpoint,
            stream: socket.map(Framed::new),
            ready: ReadyFlag::set(thread),
            deadline: None,
        }
    }

    /// Gives it a turn if it is ready.
    fn run(&mut self, worker: &mut Worker, now: Now, rng: &mut Rng) -> Option<E::Output> {
        if self.deadline.take_if(|deadline| *deadline <= now.uptime).is_some() {
            self.ready.wake_by_ref();
        }
        if !self.ready.take(rng) {
            return None;
        }
        let waker = Waker::from(self.ready.clone());
        let cx = &mut Context::from_waker(&waker);
        match drive(&mut self.endpoint, worker, self.stream.as_mut(), || now, cx) {
            Turn::Idle(deadline) => self.deadline = deadline,
            Turn::Yield => waker.wake_by_ref(),
            Turn::Output(output) => return Some(output),
        }
        None
    }
}

impl ReadyFlag {
    fn set(thread: &Arc<Flag>) -> Arc<Self> {
        thread.0.store(true, Ordering::Relaxed);
        Arc::new(Self { is_set: true.into(), thread: thread.clone() })
    }

    /// Whether its task is to run in this turn.
    fn take(self: &Arc<Self>, rng: &mut Rng) -> bool {
        if !self.is_set.swap(false, Ordering::Relaxed) {
            return false;
        }
        let is_put_off = rng.u32(..8) == 0;
        if is_put_off {
            self.wake_by_ref();
        }
        !is_put_off
    }
}

impl Wake for ReadyFlag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_set.store(true, Ordering::Relaxed);
        self.thread.0.store(true, Ordering::Relaxed);
    }
}
