//! One connection as the broker runs it: packets on one side, requests and events on the other.

use std::collections::VecDeque;

use keelmq_protocol::{Grant, PacketId, Position, QoS, SendWindow, Stage, Terms, Transmit};
use keelmq_storage::drops::DropCause;
use keelmq_storage::ids::{ConnectionId, QueueKey, SessionHandle};
use keelmq_storage::message::Message;
use keelmq_storage::request::{
    Event, Publish, Receipt, Request, RetainedPage, RetainedQuery, Ticket,
};
use keelmq_storage::session::{
    Change, Connect, Connected, Delivery, Disconnect, OtherUser, Progress, RetainedBatch,
    RetainedCursor, Subscription,
};
use tokio::sync::oneshot::Receiver;

use crate::history::{Accepted, Connection, History, Moment, Published, Update};
use crate::label::{Draft, Label};
use crate::node::Node;

/// A packet from the client.
pub enum Up {
    Publish(PacketId, Draft),
    PubRel(PacketId),
    /// A PUBACK or a PUBCOMP.
    Done(PacketId),
    PubRec(PacketId),
    /// An UNSUBSCRIBE if there are no terms.
    Subscribe(Box<str>, Option<Terms>),
}

/// A packet to the client.
#[derive(Debug)]
pub enum Down {
    ConnAck(Option<QueueKey>),
    Publish {
        packet_id: PacketId,
        dup: bool,
        grant: Grant,
        message: Message,
    },
    PubRel(PacketId),
    /// A PUBACK, a PUBCOMP or a refusal.
    Done(PacketId),
    PubRec(PacketId),
}

pub struct Context<'a> {
    pub node: &'a mut Node,
    pub history: &'a mut History,
}

impl Context<'_> {
    pub fn moment(&mut self) -> Moment {
        self.history.moment(self.node.now())
    }
}

pub struct Link {
    pub up: VecDeque<Up>,
    pub down: VecDeque<Down>,
    id: usize,
    client_id: String,
    connecting: Option<Receiver<Result<Connected, OtherUser>>>,
    disconnecting: Option<Receiver<()>>,
    handle: Option<SessionHandle>,
    persistent: bool,
    /// The client has connected again, which this connection learns only when it is deposed.
    superseded: bool,
    deposed: bool,
    window: SendWindow<(Message, Grant)>,
    progress: Option<Progress>,
    /// The PUBRECs that are not known to be committed.
    releasing: VecDeque<Position>,
    /// In order of arrival, which is the order they leave in.
    acks: VecDeque<Ack>,
    tickets: u32,
    /// With their indexes in the history.
    subscribing: VecDeque<(usize, Receiver<()>)>,
    /// The subscriptions that are still owed retained messages.
    leases: VecDeque<Subscription>,
    reading: Option<Receiver<RetainedPage>>,
}

/// With the indexes in the history of what it acknowledges.
struct Ack {
    ticket: Ticket,
    packet_id: PacketId,
    packet: Down,
    is_ready: bool,
    publish: Option<usize>,
    claim: Option<usize>,
}

impl Link {
    pub fn open(client: usize, connect: Connect, cx: &mut Context) -> Self {
        let Connect { clean_start, expiry_secs, .. } = connect;
        let opened = cx.moment();
        cx.history.connections.push(Connection {
            client,
            clean_start,
            expiry_secs,
            will: connect.will.clone(),
            opened,
            accepted: None,
            closed: None,
            discards_will: false,
            disconnected: None,
        });
        Self {
            up: VecDeque::new(),
            down: VecDeque::new(),
            id: connect.connection.0 as usize,
            client_id: connect.client_id.clone(),
            window: SendWindow::new(connect.window),
            connecting: Some(cx.node.ask(|reply| Request::Connect(connect.into(), reply))),
            disconnecting: None,
            handle: None,
            persistent: false,
            superseded: false,
            deposed: false,
            progress: None,
            releasing: VecDeque::new(),
            acks: VecDeque::new(),
            tickets: 0,
            subscribing: VecDeque::new(),
            leases: VecDeque::new(),
            reading: None,
        }
    }

    /// Whether nothing is under way in either direction.
    pub fn is_idle(&self) -> bool {
        let is_asking = self.connecting.is_some() || !self.subscribing.is_empty();
        let is_sending = !self.window.is_empty() || !self.leases.is_empty();
        !is_asking && !is_sending && self.acks.is_empty() && self.up.len() + self.down.len() == 0
    }

    pub fn supersede(&mut self, cx: &mut Context) {
        self.superseded = true;
        let at = cx.moment();
        cx.history.connections[self.id].closed.get_or_insert(at);
    }

    /// Ends the connection from the broker's side, once it has been accepted.
    pub fn disconnect(&mut self, discard_will: bool, cx: &mut Context) {
        let Some(handle) = self.handle.filter(|_| self.disconnecting.is_none()) else { return };
        self.report_progress(cx);
        let at = cx.moment();
        let connection = &mut cx.history.connections[self.id];
        connection.discards_will = discard_will && connection.closed.is_none();
        connection.closed.get_or_insert(at);
        let unsent_from = Some(self.window.unsent_from());
        let change =
            Change::Disconnect(Disconnect { expiry_secs: None, discard_will, unsent_from });
        self.disconnecting = Some(cx.node.ask(|reply| Request::Change(handle, change, reply)));
    }

    /// Takes up to `budget` events and as many packets, and sends what follows from them.
    pub fn run(&mut self, budget: usize, cx: &mut Context) {
        if let Some(done) = &mut self.disconnecting {
            if done.try_recv().is_ok() && !self.superseded {
                cx.history.connections[self.id].disconnected = Some(cx.moment());
            }
            return;
        }
        if self.deposed || !self.is_accepted(cx) {
            return;
        }
        self.finish_subscribing(cx);
        self.lease_retained(cx);
        for _ in 0..budget {
            match cx.node.routes.next_event(ConnectionId(self.id as u64)) {
                Some(Event::TakenOver) => return self.deposed = true,
                Some(event) => self.on_event(event, cx),
                None => break,
            }
        }
        for packet in self.up.drain(..budget.min(self.up.len())).collect::<Vec<_>>() {
            self.on_packet(packet, cx);
        }
        while let Some(ack) = self.acks.pop_front_if(|ack| ack.is_ready) {
            self.down.push_back(ack.packet);
        }
        self.transmit(cx);
        self.report_progress(cx);
    }

    fn is_accepted(&mut self, cx: &mut Context) -> bool {
        let Some(answer) = &mut self.connecting else { return true };
        let Ok(answer) = answer.try_recv() else { return false };
        let Connected { handle, persistent, resumed, subscriptions, received, begun, .. } =
            answer.unwrap();
        (self.connecting, self.handle, self.persistent) = (None, handle, persistent);
        let session = self.session();
        let terms = subscriptions.iter().map(|it| (it.filter.clone(), it.terms)).collect();
        cx.history.connections[self.id].accepted =
            Some(Accepted { at: cx.moment(), session, resumed, subscriptions: terms, received });
        self.leases.extend(subscriptions.into_iter().filter(|it| it.retained.is_some()));
        begun.into_iter().for_each(|delivery| self.insert(delivery));
        self.down.push_back(Down::ConnAck(session));
        true
    }

    fn on_event(&mut self, event: Event, cx: &mut Context) {
        let (Event::Committed(receipt) | Event::Rejected(receipt)) = event else {
            return match event {
                Event::Deliver(delivery) => self.insert(delivery),
                Event::Released(count) => (0..count).for_each(|_| self.release()),
                _ => {}
            };
        };
        let Some(ticket) = receipt.ticket else { return };
        let ack = self.acks.iter_mut().find(|ack| ack.ticket == ticket && !ack.is_ready);
        let ack = ack.expect("a receipt comes back once");
        ack.is_ready = true;
        if let Event::Rejected(_) = event {
            ack.packet = Down::Done(ack.packet_id);
            cx.history.publishes[ack.publish.unwrap()].void = true;
            return;
        }
        let at = Some(cx.moment());
        ack.publish.into_iter().for_each(|index| cx.history.publishes[index].acked = at);
        ack.claim.into_iter().for_each(|index| cx.history.claims[index].acked = at);
    }

    fn on_packet(&mut self, packet: Up, cx: &mut Context) {
        match packet {
            Up::Publish(packet_id, draft) => self.publish(packet_id, &draft, cx),
            Up::PubRel(packet_id) => {
                let claim = self.note_claim(packet_id, false, cx);
                let receipt = self.await_ack(packet_id, Down::Done(packet_id), None, claim);
                match self.handle.filter(|_| self.persistent) {
                    Some(handle) => cx.node.submit(Request::Complete(handle, packet_id, receipt)),
                    None => self.on_event(Event::Committed(receipt), cx),
                }
            }
            Up::Done(packet_id) => {
                let (position, ..) = self.window.find(packet_id).unwrap();
                self.end(position, None);
            }
            Up::PubRec(packet_id) => {
                let (position, ..) = self.window.find(packet_id).unwrap();
                self.window.advance(position, Stage::Received);
                self.releasing.push_back(position);
                self.progress.get_or_insert_default().released.push(position);
            }
            Up::Subscribe(filter, terms) => self.subscribe(filter, terms, cx),
        }
    }

    fn publish(&mut self, packet_id: PacketId, draft: &Draft, cx: &mut Context) {
        let holder = self.handle.filter(|_| self.persistent && draft.qos == QoS::ExactlyOnce);
        // Only a claim names its tenure, so the broker itself has to stop any other late publish.
        if self.superseded && holder.is_none() {
            return;
        }
        let copy = cx.history.publishes.len();
        let label = Label { connection: self.id, copy, message: draft.id };
        let message = draft.message(label, &self.client_id, cx.node.now());
        let (targets, submitted) = (cx.node.routes.targets(&message), cx.moment());
        cx.history.publishes.push(Published {
            message: message.clone(),
            backlogs: targets.backlogs.to_vec(),
            claimed: holder.is_some(),
            void: self.superseded,
            submitted,
            acked: None,
        });
        let noted = holder.and_then(|_| self.note_claim(packet_id, true, cx));
        let receipt = match draft.qos {
            QoS::AtMostOnce => self.receipt(None),
            QoS::AtLeastOnce => self.await_ack(packet_id, Down::Done(packet_id), Some(copy), None),
            QoS::ExactlyOnce => {
                self.await_ack(packet_id, Down::PubRec(packet_id), Some(copy), noted)
            }
        };
        let claim = holder.map(|handle| (handle, packet_id));
        cx.node.submit(Request::Publish(Publish { message, targets, claim, receipt }));
    }

    fn subscribe(&mut self, filter: Box<str>, terms: Option<Terms>, cx: &mut Context) {
        let Some(handle) = self.handle.filter(|_| self.persistent) else { return };
        let retained = (!filter.starts_with("$share/")).then(RetainedCursor::default);
        let subscription =
            terms.map(|terms| Subscription { filter: filter.clone(), terms, retained });
        self.leases.extend(subscription.clone().filter(|it| it.retained.is_some()));
        let change = match subscription {
            Some(subscription) => Change::Subscribe(vec![subscription]),
            None => Change::Unsubscribe(vec![filter.clone()]),
        };
        let done = cx.node.ask(|reply| Request::Change(handle, change, reply));
        if !self.superseded {
            self.subscribing.push_back((cx.history.subscriptions.len(), done));
            let (session, submitted) = (handle.session, cx.moment());
            let update = Update { session, key: filter, value: terms, submitted, acked: None };
            cx.history.subscriptions.push(update);
        }
    }

    fn finish_subscribing(&mut self, cx: &mut Context) {
        while let Some((index, _)) = self.subscribing.pop_front_if(|it| it.1.try_recv().is_ok()) {
            cx.history.subscriptions[index].acked = Some(cx.moment());
        }
    }

    fn lease_retained(&mut self, cx: &mut Context) {
        let (Some(handle), Some(owed)) = (self.handle, self.leases.front_mut()) else { return };
        let (filter, terms) = (owed.filter.clone(), owed.terms);
        if let Some(cursor) = owed.retained.take() {
            let query = RetainedQuery { pattern: filter.clone(), cursor, reader: Some(handle) };
            self.reading = Some(cx.node.ask(|reply| Request::ReadRetained(query.into(), reply)));
        }
        let Ok(page) = self.reading.as_mut().unwrap().try_recv() else { return };
        owed.retained.clone_from(&page.next);
        self.leases.pop_front_if(|owed| owed.retained.is_none());
        let messages = page.messages.into_iter().filter_map(|message| {
            let grant = terms.grant_retained(message.parts().qos);
            (grant.qos > QoS::AtMostOnce).then_some((message, grant))
        });
        let lease = RetainedBatch {
            filter,
            messages: messages.collect(),
            next: page.next,
            read_at: page.read_at,
        };
        cx.node.ask(|reply| Request::Change(handle, Change::EnqueueRetained(lease.into()), reply));
    }

    fn transmit(&mut self, cx: &Context) {
        while let Some(transmit) = self.window.poll_transmit() {
            match transmit {
                Transmit::Release(packet_id) => self.down.push_back(Down::PubRel(packet_id)),
                Transmit::Publish { position, dup: false, item: (message, _) }
                    if message.parts().has_expired(cx.node.now()) =>
                {
                    self.end(position, Some(DropCause::Expired));
                }
                Transmit::Publish { position, dup, item: (message, grant) } => {
                    let packet_id = position.packet_id();
                    self.down.push_back(Down::Publish { packet_id, dup, grant, message });
                }
            }
        }
    }

    fn insert(&mut self, Delivery { position, stage, grant, message }: Delivery) {
        self.window.insert(position, grant.qos, stage, (message, grant));
    }

    fn release(&mut self) {
        let position = self.releasing.pop_front().expect("a PUBREC for each release");
        self.window.advance(position, Stage::Released);
        self.down.push_back(Down::PubRel(position.packet_id()));
    }

    fn end(&mut self, position: Position, cause: Option<DropCause>) {
        self.window.remove(position);
        let progress = self.progress.get_or_insert_default();
        if cause.is_some() || position > self.window.start() {
            progress.ended.push((position, cause));
        }
        progress.ended_before = self.window.start();
    }

    fn report_progress(&mut self, cx: &mut Context) {
        if let (Some(handle), Some(progress)) = (self.handle, self.progress.take()) {
            cx.node.submit(Request::Progress(handle, progress.into()));
        }
    }

    fn note_claim(&self, key: PacketId, value: bool, cx: &mut Context) -> Option<usize> {
        let (session, submitted) = (self.session().filter(|_| !self.superseded)?, cx.moment());
        cx.history.claims.push(Update { session, key, value, submitted, acked: None });
        Some(cx.history.claims.len() - 1)
    }

    fn await_ack(
        &mut self,
        packet_id: PacketId,
        packet: Down,
        publish: Option<usize>,
        claim: Option<usize>,
    ) -> Receipt {
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        self.acks.push_back(Ack { ticket, packet_id, packet, is_ready: false, publish, claim });
        self.receipt(Some(ticket))
    }

    fn receipt(&self, ticket: Option<Ticket>) -> Receipt {
        Receipt { connection: ConnectionId(self.id as u64), ticket, bytes: 0 }
    }

    fn session(&self) -> Option<QueueKey> {
        self.handle.filter(|_| self.persistent).map(|handle| handle.session)
    }
}
