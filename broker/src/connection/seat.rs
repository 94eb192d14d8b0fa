//! A bridge's hold on its session: a connection that this broker has dialled, or that has no link.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use keelmq_protocol::{
    self as protocol, MAX_PACKET_SIZE, Packet, Reason, ReceiveWindow, Terms, Version,
};
use keelmq_storage::bridge::Upstream;
use keelmq_storage::identity::Principal;
use keelmq_storage::ids::{ConnectionId, SessionHandle};
use keelmq_storage::message::Message;
use keelmq_storage::request::Request;
use keelmq_storage::session::{Change, Connect, RetainedCursor, Subscription};

use super::handshake::Stranger;
use super::leave::HANDOVER_TIMEOUT;
use super::{Connection, End, KeepAlive, Socket};
use crate::auth::Login;
use crate::bridge::Link;
use crate::outbound::Publication;
use crate::worker::{Client, Incoming, SharedWorker};

/// How long the messages that the store has handed out may take to reach the connection.
const LOOK_AHEAD_TIMEOUT: Duration = Duration::from_secs(2);

/// It must be given up with [`Self::vacate`] or [`Self::leave`].
pub struct Seat {
    connection: Connection,
    /// As the store had them.
    subscriptions: Vec<Subscription>,
    pub upstream: Option<Box<Upstream>>,
    /// Whether the session has just been made.
    pub is_new: bool,
}

/// Reaches a seat's client from another future of the same task, while the seat lasts.
pub struct Handle {
    worker: SharedWorker,
    pub id: ConnectionId,
    handle: Option<SessionHandle>,
}

impl Seat {
    /// `None` if another node has the session, or the store cannot be reached.
    pub async fn hold(worker: &SharedWorker, claim: Connect) -> Option<Self> {
        Self::take(worker, claim, Socket::unconnected(), &protocol::Connect::default()).await
    }

    /// Like [`Self::hold`]. Nothing of the queue is sent until its outbound is opened.
    pub async fn link(
        worker: &SharedWorker,
        claim: Connect,
        socket: Socket,
        link: Rc<Link>,
    ) -> Option<Self> {
        // The upstream's CONNACK has said what a client says in its CONNECT.
        let peer = protocol::Connect {
            version: link.agreement.dialect.version(),
            keep_alive_secs: link.agreement.keep_alive_secs,
            maximum_packet_size: Some(link.agreement.max_packet_size),
            topic_alias_maximum: Some(link.agreement.max_aliases),
            ..protocol::Connect::default()
        };
        let mut seat = Self::take(worker, claim, socket, &peer).await?;
        let (session, worker) = (&mut seat.connection.session, &mut *worker.borrow_mut());
        worker.clients.own(session.id).outbound.set_uplink(link.clone());
        // A message that is too large is set aside. Hanging up would only bring it again.
        (session.link, session.max_packet_size) = (Some(link), MAX_PACKET_SIZE);
        for statistics in seat.subscriptions.iter_mut().filter(|it| it.filter.starts_with("$SYS")) {
            statistics.retained = Some(RetainedCursor::default());
        }
        session.adopt(worker, std::mem::take(&mut seat.subscriptions));
        drop(worker.announce_routes());
        Some(seat)
    }

    async fn take(
        worker: &SharedWorker,
        claim: Connect,
        socket: Socket,
        peer: &protocol::Connect<'_>,
    ) -> Option<Self> {
        let _presence = worker.borrow().presence.clone()?;
        let (client_id, identity) = (claim.client_id.as_str().into(), claim.identity.clone());
        let login = Login::of_bridge(Principal { client_id, identity });
        let mut session = Stranger::of(peer).enter(&mut worker.borrow_mut(), peer, login);
        let claim = Box::new(Connect { connection: session.id, ..claim });
        let answer = worker.borrow_mut().ask(|reply| Request::Connect(claim, reply));
        let Ok(Ok(connected)) = answer.await else {
            worker.borrow_mut().clients.remove(session.id);
            return None;
        };
        (session.handle, session.is_persistent) = (connected.handle, connected.persistent);
        let (worker, keep_alive) = (worker.clone(), KeepAlive::new(peer.keep_alive_secs));
        let seat = Self {
            connection: Connection { worker, socket, session, keep_alive, _presence },
            subscriptions: connected.subscriptions,
            upstream: connected.upstream,
            is_new: !connected.resumed,
        };
        seat.handle().with(|client| {
            // Not every broker keeps to a Receive Maximum when it resends.
            client.inbound = ReceiveWindow::new(None);
            client.inbound.resume(connected.received);
            client.outbound.resume(connected.persistent, connected.begun);
        });
        Some(seat)
    }

    pub fn handle(&self) -> Handle {
        let Connection { worker, session, .. } = &self.connection;
        Handle { worker: worker.clone(), id: session.id, handle: session.handle }
    }

    /// Whether its queue already takes the messages for all of these.
    pub fn has_subscriptions(&self, wanted: &[(&str, Terms)]) -> bool {
        let is_known = |filter: &str| self.subscriptions.iter().any(|it| *it.filter == *filter);
        wanted.iter().all(|(filter, _)| is_known(filter))
    }

    /// Makes these its only subscriptions, and queues the retained messages for the new ones.
    /// Left to the first link, a value that is published meanwhile would be sent twice.
    pub async fn subscribe(&mut self, wanted: Vec<(&str, Terms)>) -> Result<(), End> {
        let (it, mut old) = (&mut self.connection, std::mem::take(&mut self.subscriptions));
        let mut changed = Vec::new();
        for (filter, terms) in wanted {
            let known = old.iter().position(|known| *known.filter == *filter);
            let known = known.map(|index| old.swap_remove(index));
            if known.is_none() && !filter.starts_with("$SYS") {
                it.session.subscriptions.insert(filter.into(), terms);
                it.session.retained.set(filter, RetainedCursor::default());
            }
            let is_changed = known.as_ref().is_none_or(|known| known.terms != terms);
            let retained = known.map_or(it.session.retained.get(filter).cloned(), |it| it.retained);
            let new = self.subscriptions.push_mut(Subscription {
                filter: filter.into(),
                terms,
                retained,
            });
            changed.extend(is_changed.then(|| new.clone()));
        }
        if !changed.is_empty() {
            it.commit(|| Change::Subscribe(changed)).await?;
            it.announce().await?;
        }
        if !old.is_empty() {
            it.commit(|| Change::Unsubscribe(old.into_iter().map(|it| it.filter).collect()))
                .await?;
        }
        while !it.session.retained.is_empty() {
            it.send_retained_page().await?;
            it.session.retained.on_input();
        }
        Ok(())
    }

    /// Has the next link send all retained messages again.
    pub async fn owe_retained(&mut self) -> Result<(), End> {
        let retained = Some(RetainedCursor::default());
        let owed = |it: &Subscription| Subscription { retained: retained.clone(), ..it.clone() };
        self.connection
            .commit(|| Change::Subscribe(self.subscriptions.iter().map(owed).collect()))
            .await
    }

    pub async fn serve(&mut self) -> End {
        let (client, it, mut is_blocked) = (self.handle(), &mut self.connection, false);
        loop {
            let next = poll_fn(|cx| {
                // A ping may wait long behind a large message, but a link that drains is alive.
                if is_blocked && it.write(cx) {
                    it.keep_alive.restart();
                }
                let polled = it.poll(cx);
                is_blocked = client.look(|client| !client.outbound.encoder.buffer.is_empty());
                polled
            });
            let done = match next.await {
                Ok(errand) => it.run(errand).await,
                Err(end) => Err(end),
            };
            if let Err(end) = done {
                return end;
            }
        }
    }

    /// For a seat that has no link.
    pub fn vacate(self) {
        let Connection { worker, session, .. } = self.connection;
        let goodbye = End::Goodbye { discard_will: false, expiry_secs: None };
        session.vacate(&mut worker.borrow_mut(), &goodbye);
    }

    /// The upstream keeps its session, with what it holds for this broker.
    pub async fn leave(mut self, end: End) {
        if end.is_orderly() {
            self.handle().with(|client| client.dismissal = None);
            _ = tokio::time::timeout(HANDOVER_TIMEOUT, self.connection.finish_deliveries()).await;
        }
        let mut last = self.connection.let_go(&end).await;
        if let End::Lost(_) | End::Dismissed(Reason::KeepAliveTimeout, _) = end {
            return;
        }
        // The will reports the link's state, and in MQTT 3 a DISCONNECT would discard it.
        if last.version == Version::V5 {
            last.packet(&Packet::Disconnect(protocol::Disconnect {
                reason: Reason::DisconnectWithWillMessage,
                ..Default::default()
            }));
        }
        let Connection { socket, _presence, .. } = self.connection;
        tokio::task::spawn_local(async move {
            socket.close(last.buffer).await;
            drop(_presence);
        });
    }
}

impl Handle {
    /// The connection then takes a turn.
    pub fn with<T>(&self, change: impl FnOnce(&mut Client) -> T) -> T {
        self.look(|client| {
            client.wake();
            change(client)
        })
    }

    /// `condition` is checked whenever the task runs, or something happens to the client.
    pub async fn until(&self, condition: impl Fn(&Client) -> bool) {
        poll_fn(|cx| {
            self.look(|client| {
                client.park(cx.waker());
                if condition(client) { Poll::Ready(()) } else { Poll::Pending }
            })
        })
        .await;
    }

    /// Returns once the connection holds more of the queue than its window, if there is more.
    pub async fn look_ahead(&self) -> Option<()> {
        let handle = self.handle?;
        let client_id = self.look(|client| client.login.principal.client_id.to_string());
        let done =
            self.worker.borrow_mut().ask(|it| Request::Change(handle, Change::LookAhead, it));
        done.await.ok()?;
        let report = self.worker.borrow_mut().ask(|it| Request::ReadSession(client_id, it));
        let handed_out = report.await.ok()??.inflight;
        let has_all = self.until(|client| client.outbound.window.len() as u64 >= handed_out);
        // A delivery that has ended meanwhile is in that count, and no longer in the window.
        tokio::time::timeout(LOOK_AHEAD_TIMEOUT, has_all).await.ok()
    }

    /// Publishes here, with nobody to acknowledge it to.
    pub fn publish(&self, message: &Message) {
        let (topic, publication) = (message.topic(), Publication::of(message));
        let worker = &mut *self.worker.borrow_mut();
        _ = worker.publish(&Incoming {
            from: self.id,
            topic,
            publication,
            answer: None,
            claim: None,
        });
        worker.end_turn();
    }

    fn look<T>(&self, look: impl FnOnce(&mut Client) -> T) -> T {
        look(self.worker.borrow_mut().clients.own(self.id))
    }
}
