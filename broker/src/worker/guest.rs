//! A client without a socket or a session, through which the admin API publishes and listens.
//!
//! It takes the path of any clean client, so it gets the same guarantees and the same bounds.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use keelmq_protocol::{
    Filter, MAX_PACKET_SIZE, Packet, PacketId, QoS, Reason, ReceiveWindow, SubscriptionOptions,
    Terms, Version, Violation, frame_len,
};
use keelmq_storage::ids::ConnectionId;
use keelmq_storage::message::Message;
use tokio::sync::oneshot;

use super::{Client, Incoming, Mail, SharedWorker};
use crate::auth::Login;
use crate::node::Node;
use crate::outbound::{Encoder, Outbound, Publication};
use crate::routes::Subscriber;
use crate::stats::Counter;

/// What arrives while this much waits to be taken is dropped.
const MAX_BUFFER_BYTES: usize = 1 << 20;

const UNAVAILABLE: Violation =
    Violation::new(Reason::ServerUnavailable, "this node is not serving clients");

pub struct Guest {
    worker: SharedWorker,
    id: ConnectionId,
    pattern: Option<String>,
}

/// What has come for a guest's subscription.
pub struct Heard {
    /// MQTT 5 PUBLISH packets, for [`packets`].
    pub bytes: Vec<u8>,
    /// The messages that came after them and found no room.
    pub dropped: u64,
}

/// Why messages were not published.
pub enum Failure {
    /// This one was refused, and reached nobody.
    Refused(String),
    Unknown(Violation),
}

impl Guest {
    /// Runs `visit` on a worker, to its end even if the future is dropped.
    pub fn visit<T, V, F>(node: &Node, visit: V) -> impl Future<Output = Option<T>> + use<T, V, F>
    where
        T: Send + 'static,
        V: FnOnce(Self) -> F + Send + 'static,
        F: Future<Output = T> + 'static,
    {
        let (reply, answer) = oneshot::channel();
        node.mailboxes[0].send(Mail::call(move |worker| {
            let visit = visit(Self::enter(worker.clone()));
            tokio::task::spawn_local(async move { _ = reply.send(visit.await) });
        }));
        async { answer.await.ok() }
    }

    fn enter(worker: SharedWorker) -> Self {
        let clock = worker.borrow().node.store.clock().clone();
        // It is never opened, and so is neither counted nor listed as a session.
        let encoder = Encoder::new(Version::V5, MAX_PACKET_SIZE, 0);
        let outbound = Outbound::new(encoder, 1, MAX_BUFFER_BYTES, clock);
        let inbound = ReceiveWindow::new(None);
        let id = worker.borrow_mut().clients.insert(Login::operator(), outbound, inbound, true);
        Self { worker, id, pattern: None }
    }

    /// Returns once a PUBACK would be due for each message, whatever its QoS.
    pub async fn publish(self, messages: Vec<Message>) -> Result<(), Failure> {
        self.check_service().map_err(Failure::Unknown)?;
        let sent = messages.iter().try_for_each(|message| self.send(message));
        self.worker.borrow_mut().end_turn();
        self.until(|client| client.inbound.owed() == 0).await;
        let acks = self.take().bytes;
        self.with(|client| client.dismissal).map_or(Ok(()), |why| Err(Failure::Unknown(why)))?;
        let refusal = packets(&acks).find_map(|packet| match packet {
            Packet::PubAck(ack) if ack.reason.is_error() => ack.reason_string,
            _ => None,
        });
        let refusal = refusal.or(sent.err().map(|why| why.detail));
        refusal.map_or(Ok(()), |why| Err(Failure::Refused(why.into())))
    }

    fn send(&self, message: &Message) -> Result<(), Violation> {
        Counter::PublishesReceived.add(1);
        let answer = self.with(|client| client.inbound.admit(QoS::AtLeastOnce, PacketId::MIN))?;
        let (topic, publication) = (message.topic(), Publication::of(message));
        let incoming = Incoming { from: self.id, topic, publication, answer, claim: None };
        self.worker.borrow_mut().publish(&incoming)
    }

    /// Subscribes at QoS 0, and returns once that holds on every node.
    pub async fn subscribe(&mut self, pattern: String) -> Result<(), Violation> {
        self.check_service()?;
        self.pattern = Some(pattern);
        let options = SubscriptionOptions { retain_as_published: true, ..Default::default() };
        self.route(Some(Terms { options, ..Terms::default() }));
        let announced = self.worker.borrow_mut().announce_routes();
        announced.await.or(Err(UNAVAILABLE))
    }

    /// Waits for messages, or for the reason why no more will come.
    pub async fn listen(&self) -> Result<Heard, Violation> {
        self.until(|it| it.dismissal.is_some() || !it.outbound.encoder.buffer.is_empty()).await;
        self.with(|client| client.dismissal).map_or_else(|| Ok(self.take()), Err)
    }

    fn take(&self) -> Heard {
        self.with(|Client { outbound, .. }| {
            let (mut bytes, cx) = (Vec::new(), &mut Context::from_waker(Waker::noop()));
            _ = outbound.encoder.buffer.poll_write(cx, Pin::new(&mut bytes));
            Heard { bytes, dropped: std::mem::take(&mut outbound.drops).total() }
        })
    }

    fn check_service(&self) -> Result<(), Violation> {
        let worker = self.worker.borrow();
        (worker.presence.is_some() && worker.node.is_leased()).then_some(()).ok_or(UNAVAILABLE)
    }

    fn route(&self, terms: Option<Terms>) {
        let (Some(pattern), worker) = (&self.pattern, self.worker.borrow()) else { return };
        let subscriber = Subscriber { node: None, connection: self.id, session: None };
        let who = &worker.clients.login(self.id).principal;
        worker.node.routes.write().set(Filter { group: None, pattern }, subscriber, who, terms);
    }

    async fn until(&self, condition: impl Fn(&Client) -> bool) {
        let poll = |cx: &mut Context<'_>| {
            self.with(|client| {
                client.park(cx.waker());
                if condition(client) { Poll::Ready(()) } else { Poll::Pending }
            })
        };
        poll_fn(poll).await;
    }

    fn with<T>(&self, act: impl FnOnce(&mut Client) -> T) -> T {
        act(self.worker.borrow_mut().clients.own(self.id))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.route(None);
        // Nobody was owed these, so they are not among the broker's drops.
        self.with(|client| client.outbound.drops = Default::default());
        let mut worker = self.worker.borrow_mut();
        worker.clients.remove(self.id);
        if self.pattern.is_some() {
            drop(worker.announce_routes());
        }
    }
}

impl Heard {
    /// Takes up to `count` messages. The drops go with the last.
    pub fn split_off_first(&mut self, count: usize) -> Option<Self> {
        let next = |end| frame_len(&self.bytes[end..]).ok().flatten().map_or(end, |len| end + len);
        let end = (0..count).fold(0, |end, _| next(end));
        let bytes = Vec::from_iter(self.bytes.drain(..end));
        let dropped = if self.bytes.is_empty() { std::mem::take(&mut self.dropped) } else { 0 };
        (end > 0).then_some(Self { bytes, dropped })
    }
}

/// Decodes what a guest has been sent.
pub fn packets(mut bytes: &[u8]) -> impl Iterator<Item = Packet<'_>> {
    std::iter::from_fn(move || {
        let len = frame_len(bytes).ok()??;
        Packet::decode(bytes.split_off(..len)?, Version::V5).ok()
    })
}
