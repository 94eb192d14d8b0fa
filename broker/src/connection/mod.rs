//! The task that serves one client, from CONNECT to the last byte.

mod authenticate;
mod borrow;
mod downlink;
mod end;
mod events;
mod expiry;
mod handshake;
mod input;
mod keep_alive;
mod leave;
mod retained;
mod seat;
mod socket;
mod subscribe;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use foldhash::HashMap;
use keelmq_protocol::{Position, Terms, Version};
use keelmq_storage::ids::{ConnectionId, SessionHandle};
use keelmq_storage::request::Request;
use tokio::time::{Instant, sleep_until};

pub use self::end::End;
use self::expiry::Expiry;
use self::input::Aliases;
pub use self::input::next_frame;
use self::keep_alive::KeepAlive;
use self::retained::Owed;
pub use self::seat::{Handle, Seat};
pub use self::socket::Socket;
use self::subscribe::{Subscribe, Unsubscribe};
use crate::auth::Challenge;
use crate::bridge::Link;
use crate::config::Listener;
use crate::rate::Throttle;
use crate::routes::Subscriber;
use crate::worker::{Client, Inquirers, SharedWorker, Worker};

struct Connection {
    worker: SharedWorker,
    socket: Socket,
    session: Session,
    keep_alive: KeepAlive,
    _presence: Rc<()>,
}

/// What only this connection's task knows of its client. The rest is a [`crate::worker::Client`].
struct Session {
    id: ConnectionId,
    client_id: Arc<str>,
    version: Version,
    /// A Mosquitto bridge, which cannot state its subscription options in MQTT 3.
    is_bridge: bool,
    /// Only for one of this broker's own bridges, whose peer is its upstream.
    link: Option<Rc<Link>>,
    /// `None` if the store knows nothing of this connection.
    handle: Option<SessionHandle>,
    /// Whether the store holds the subscriptions, the queue and the packet ids.
    is_persistent: bool,
    /// Its packet ids come from a backup, so only DUP tells a resend from a new message.
    has_stale_ids: bool,
    /// Whether the CONNECT asked for a session that outlives the connection.
    may_outlive: bool,
    /// Its will is at QoS 0, and takes another way to other nodes than its messages at QoS 0.
    will_may_overtake: bool,
    max_packet_size: usize,
    aliases: Aliases,
    subscriptions: HashMap<Box<str>, Terms>,
    /// The length of all their filters.
    filter_bytes: usize,
    retained: Owed,
    /// Where the last page of retained messages ends in the stored queue.
    leased_until: Position,
    /// `None` until it publishes under a rate limit.
    throttle: Option<Box<Throttle>>,
    /// A re-authentication that is under way.
    challenge: Option<Box<Challenge>>,
    /// Only the first publish that is not authorized gets a warning.
    was_denied: bool,
    /// Likewise for subscriptions that are refused.
    was_refused: bool,
    /// Likewise for publishes whose topic, properties or payload are refused.
    was_invalid: bool,
    _expiry: Option<Expiry>,
}

/// What a connection has to wait for before it reads on.
enum Errand {
    /// The other tasks' turn.
    Yield,
    /// Enough of its publishes to be committed.
    Disk,
    /// This node to have its lease again.
    Lease,
    /// This worker to work off its mail.
    CatchUp(usize),
    /// The time at which it is within its rate limits again.
    Pause(Box<Instant>),
    Subscribe(Box<Subscribe>),
    Unsubscribe(Box<Unsubscribe>),
    Retained,
}

/// The future is all that the task of an idle connection holds, so what is rare is boxed.
pub fn serve(
    worker: SharedWorker,
    socket: Socket,
    listener: Arc<Listener>,
) -> impl Future<Output = ()> {
    let handshake = Box::pin(handshake::accept(worker, socket, listener));
    async {
        let Some(mut connection) = handshake.await else { return };
        connection.report_arrival();
        let end = loop {
            let done = match poll_fn(|cx| connection.poll(cx)).await {
                Ok(errand) => Box::pin(connection.run(errand)).await,
                Err(end) => Err(end),
            };
            if let Err(end) = done {
                break end;
            }
        };
        Box::pin(connection.leave(end)).await;
    }
}

impl Connection {
    /// Reads and writes until there is an errand to run or the connection ends.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Errand, End>> {
        let id = self.session.id;
        self.worker.borrow_mut().clients.own(id).unpark();
        if let Some(due) = self.due() {
            return Poll::Ready(due);
        }
        let is_reading = !self.worker.borrow_mut().clients.own(id).outbound.ignores_replies();
        let input = if is_reading { self.poll_input(cx)? } else { Poll::Pending };
        self.session.retained.on_input();
        self.write(cx);
        if let Poll::Ready(errand) = input {
            return Poll::Ready(Ok(errand));
        }
        if let Some(due) = self.due() {
            return Poll::Ready(due);
        }
        let mut worker = self.worker.borrow_mut();
        let client = worker.clients.own(id);
        if !is_reading && !client.outbound.ignores_replies() {
            return Poll::Ready(Ok(Errand::Yield));
        }
        client.park(cx.waker());
        self.keep_alive.poll_expired(cx).map(Err)
    }

    /// What goes before further input.
    #[inline]
    fn due(&self) -> Option<Result<Errand, End>> {
        let mut worker = self.worker.borrow_mut();
        let client = worker.clients.own(self.session.id);
        if let Some(dismissal) = client.dismissal {
            return Some(Err(dismissal.into()));
        }
        self.session.is_ready_for_retained(&client.outbound).then_some(Ok(Errand::Retained))
    }

    fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<Result<Errand, End>> {
        let Self { worker, socket, session, keep_alive, .. } = self;
        socket
            .poll_input(cx, |input| {
                Worker::collect_mail(worker);
                let (worker, before) = (&mut *worker.borrow_mut(), input.len());
                if !worker.node.is_leased() {
                    return Some(Ok(Errand::Lease));
                }
                let stop = session.receive(worker, input).transpose();
                keep_alive.on_input(before, input.len());
                let congested = worker.end_turn().map(|behind| Ok(Errand::CatchUp(behind)));
                match stop {
                    None | Some(Ok(Errand::Yield)) => congested.or(stop),
                    _ => stop,
                }
            })?
            .map(|stop| stop.unwrap_or(Ok(Errand::Yield)))
    }

    /// Writes to the socket, and tells the store what has become of its deliveries. Returns whether
    /// the socket has taken anything.
    #[inline]
    fn write(&mut self, cx: &mut Context<'_>) -> bool {
        let worker = &mut *self.worker.borrow_mut();
        let Client { outbound, inquirers, .. } = worker.clients.own(self.session.id);
        if let Some(inquirers) = inquirers.take() {
            self.session.list_subscriptions(*inquirers);
        }
        outbound.transmit();
        let mut has_written = false;
        while let len @ 1.. = self.socket.write(cx, &mut outbound.encoder.buffer) {
            has_written = true;
            outbound.on_written(len);
            if outbound.encoder.buffer.is_empty() {
                break;
            }
        }
        self.session.report_progress(worker);
        has_written
    }

    async fn run(&mut self, errand: Errand) -> Result<(), End> {
        let id = self.session.id;
        match errand {
            Errand::Yield => {
                tokio::task::yield_now().await;
                return Ok(());
            }
            Errand::Disk => self.wait_until(|worker| !worker.is_waiting_for_disk(id)).await,
            Errand::CatchUp(behind) => {
                let caught_up = self.worker.borrow().node.call(behind, |_| ());
                self.wait(caught_up).await;
            }
            Errand::Lease => {
                let node = self.worker.borrow().node.clone();
                self.pause(node.leased()).await;
            }
            Errand::Pause(until) => self.pause(sleep_until(*until)).await,
            Errand::Subscribe(request) => self.subscribe(*request).await?,
            Errand::Unsubscribe(request) => self.unsubscribe(*request).await?,
            Errand::Retained => self.send_retained_page().await?,
        }
        // The client is not to blame for the time in which it was not read from.
        self.keep_alive.restart();
        Ok(())
    }

    /// A dismissal cuts it short.
    async fn pause(&mut self, until: impl Future<Output = ()>) {
        let id = self.session.id;
        tokio::select! {
            () = until => {}
            () = self.wait_until(|worker| worker.clients.own(id).dismissal.is_some()) => {}
        }
    }

    /// `condition` is checked whenever something happens to this client.
    async fn wait_until(&mut self, mut condition: impl FnMut(&mut Worker) -> bool) {
        let worker = self.worker.clone();
        let is_met = |_: &mut Context<'_>| match condition(&mut worker.borrow_mut()) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        };
        self.wait(poll_fn(is_met)).await;
    }

    /// Goes on writing, but not reading, until `future` is ready.
    async fn wait<F: Future>(&mut self, future: F) -> F::Output {
        let mut future: Pin<&mut F> = pin!(future);
        poll_fn(|cx| {
            self.write(cx);
            self.worker.borrow_mut().clients.own(self.session.id).park(cx.waker());
            future.as_mut().poll(cx)
        })
        .await
    }
}

impl Session {
    /// The tenure, if the store holds more of the session than its will.
    #[inline]
    fn stored(&self) -> Option<SessionHandle> {
        self.handle.filter(|_| self.is_persistent)
    }

    #[cold]
    fn list_subscriptions(&self, Inquirers(inquirers): Inquirers) {
        let all = || self.subscriptions.iter().map(|(filter, terms)| (filter.clone(), *terms));
        inquirers.into_iter().for_each(|inquirer| _ = inquirer.send(all().collect()));
    }

    fn subscriber(&self) -> Subscriber {
        Subscriber {
            node: None,
            connection: self.id,
            session: self.stored().map(|handle| handle.session),
        }
    }

    #[inline]
    fn report_progress(&self, worker: &mut Worker) {
        if let Some(handle) = self.handle
            && let Some(progress) = worker.clients.own(self.id).outbound.take_progress()
        {
            if self.link.is_some() {
                self.report_set_aside(worker, handle);
            }
            worker.request(Request::Progress(handle, progress));
        }
    }
}
