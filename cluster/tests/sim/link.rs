//! One connection as the broker runs it: packets on one side, requests and events on the other.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use keelmq_protocol::{
    AnswerKind, Grant, PacketId, Position, QoS, ReceiveWindow, SendWindow, Stage, Terms, Transmit,
};
use keelmq_storage::drops::DropCause;
use keelmq_storage::identity::Principal;
use keelmq_storage::ids::{ConnectionId, QueueKey, SessionHandle};
use keelmq_storage::message::Message;
use keelmq_storage::request::{
    Event, Publish, Receipt, Reply, Request, RetainedPage, RetainedQuery,
};
use keelmq_storage::route::{Delay, Targets};
use keelmq_storage::session::{
    Change, Connect, Connected, Delivery, Disconnect, OtherUser, Progress, Replay, RetainedBatch,
    RetainedCursor, Subscription,
};
use keelmq_storage::time::Timestamp;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::oneshot::{self, Receiver};

use crate::SECOND;
use crate::arrival::{Arrival, Received};
use crate::backlogs::{REPLAY, STREAM};
use crate::broker::Mail;
use crate::client::client_id;
use crate::history::{Direct, History, Published, Subscribed};
use crate::label::{Draft, Label};
use crate::routes::Routes;

/// A packet from the client.
pub enum Up {
    Publish(PacketId, Draft),
    PubRel(PacketId),
    /// A PUBACK or a PUBCOMP.
    Done(PacketId),
    PubRec(PacketId),
    /// A PUBACK or a PUBREC with an error.
    Refuse(PacketId),
    /// An UNSUBSCRIBE if there are no terms.
    Subscribe(Box<str>, Option<Terms>),
    /// The end of the stream, after a DISCONNECT or without one.
    Close {
        discard_will: bool,
    },
}

/// A packet to the client.
pub enum Down {
    ConnAck(Option<QueueKey>),
    Publish {
        packet_id: PacketId,
        dup: bool,
        grant: Grant,
        message: Message,
    },
    PubRel(PacketId),
    /// A PUBACK or a PUBCOMP.
    Done(PacketId),
    PubRec(PacketId),
    SubAck,
    Close,
}

#[derive(Default)]
pub struct Socket {
    pub up: RefCell<VecDeque<Up>>,
    pub down: RefCell<VecDeque<Down>>,
}

pub struct Context<'a> {
    pub routes: &'a mut Routes,
    pub requests: &'a mut Vec<Request>,
    pub mail: &'a mut Vec<Mail>,
    pub history: &'a mut History,
    /// The latest that the time can be, by this node's clock.
    pub now: Timestamp,
    pub is_leased: bool,
    /// The node is draining or shutting down.
    pub is_closing: bool,
}

impl Context<'_> {
    fn ask<T>(&mut self, request: impl FnOnce(Reply<T>) -> Request) -> Receiver<T> {
        let (reply, answer) = oneshot::channel();
        self.requests.push(request(reply));
        answer
    }
}

pub struct Link {
    pub client: usize,
    id: ConnectionId,
    socket: Rc<Socket>,
    /// It does not wait for its predecessor on this node, whose requests so come late.
    is_hasty: bool,
    errand: Option<Errand>,
    handle: Option<SessionHandle>,
    is_persistent: bool,
    is_dismissed: bool,
    /// Nothing more may be acknowledged.
    is_muted: bool,
    discards_will: bool,
    /// Its will is at QoS 0, and must not overtake those of its publishes that nothing else awaits.
    will_may_overtake: bool,
    unticketed: usize,
    /// With the index in the history of each publish.
    inbound: ReceiveWindow<usize>,
    window: SendWindow<(Message, Grant)>,
    progress: Option<Progress>,
    /// The PUBRECs that are not known to be committed.
    releasing: VecDeque<Position>,
    subscriptions: BTreeMap<Box<str>, Terms>,
    /// The filters that are still owed retained messages.
    retained: VecDeque<(Box<str>, RetainedCursor)>,
    /// Since the last of those was added.
    is_flushed: bool,
    /// The topics whose retained message has been updated since the reading of a page began,
    /// with the last position of that in the queue.
    updated: BTreeMap<String, Position>,
}

/// What a connection waits for before it reads on.
enum Errand {
    Admission(Box<Connect>),
    Predecessor(Box<Connect>),
    /// With what its rivals have published after its CONNECT, by index in the history.
    Session(Receiver<Result<Connected, OtherUser>>, Range<usize>),
    Subscribe(Receiver<()>, Subscription),
    /// With the SUBSCRIBE that it answers, by its index in the history.
    Announce(Receiver<()>, Option<usize>),
    Page(Receiver<RetainedPage>, Box<str>),
    Commit(Receiver<()>),
}

impl Link {
    pub fn new(client: usize, connect: Connect, socket: Rc<Socket>, is_hasty: bool) -> Self {
        Self {
            client,
            id: connect.connection,
            socket,
            is_hasty,
            window: SendWindow::new(connect.window),
            will_may_overtake: (connect.will.iter())
                .any(|will| will.message.parts().qos == QoS::AtMostOnce),
            unticketed: 0,
            errand: Some(Errand::Admission(connect.into())),
            handle: None,
            is_persistent: false,
            is_dismissed: false,
            is_muted: false,
            discards_will: false,
            inbound: ReceiveWindow::new(None),
            progress: None,
            releasing: VecDeque::new(),
            subscriptions: BTreeMap::new(),
            retained: VecDeque::new(),
            is_flushed: false,
            updated: BTreeMap::new(),
        }
    }

    pub fn is_admitted(&self) -> bool {
        !matches!(self.errand, Some(Errand::Admission(_)))
    }

    pub fn is_live(&self) -> bool {
        self.handle.is_some() && !self.is_muted
    }

    pub fn awaits_reply(&self) -> bool {
        self.errand.is_some()
    }

    pub fn cut_off(&mut self) {
        if self.is_admitted() {
            (self.is_dismissed, self.is_muted) = (true, true);
        }
    }

    /// Takes a message that no queue holds.
    pub fn offer(&mut self, message: Message, history: &mut History) {
        self.note_update(&message, Position(u64::MAX));
        let direct = Direct { message, is_retained: false };
        history.connections[self.index()].direct.push(direct);
    }

    pub fn on_event(&mut self, event: Event) {
        match event {
            Event::Committed(Receipt { ticket: Some(ticket), .. }) => self.inbound.settle(ticket),
            Event::Committed(_) => self.unticketed -= 1,
            Event::Abandoned(receipt) => {
                self.cut_off();
                self.on_event(Event::Committed(receipt));
            }
            Event::Rejected(_) => panic!("there is no quota"),
            Event::Deliver(delivery) => self.insert(delivery),
            Event::Released(count) => (0..count).for_each(|_| self.release()),
            Event::TakeoverRequested | Event::Overdue => self.is_dismissed = true,
            Event::TakenOver => self.cut_off(),
        }
    }

    /// Does all that it can, and returns whether it goes on. `rivals` have the same client id.
    pub fn run(&mut self, mut rivals: Vec<&mut Link>, cx: &mut Context) -> bool {
        self.is_dismissed |= cx.is_closing;
        loop {
            if let Some(errand) = self.errand.take() {
                self.errand = self.pursue(errand, &mut rivals, cx);
            }
            if self.errand.is_some() || self.is_dismissed || !self.take_input(cx) {
                break;
            }
        }
        self.write(cx);
        if self.is_live() && cx.is_leased && !self.is_dismissed {
            cx.history.connections[self.index()].served_until = cx.history.moment();
        }
        self.errand.is_some() || !self.is_dismissed || !self.leave(cx)
    }

    /// Returns what there is to wait for next.
    fn pursue(
        &mut self,
        mut errand: Errand,
        rivals: &mut [&mut Link],
        cx: &mut Context,
    ) -> Option<Errand> {
        let outcome = match errand {
            Errand::Admission(_) if self.is_dismissed || !cx.is_leased => Err(TryRecvError::Closed),
            Errand::Admission(ref connect) | Errand::Predecessor(ref connect) => {
                Ok(Some(self.take_session(connect.clone(), rivals, cx)))
            }
            Errand::Session(ref mut answer, _) => {
                answer.try_recv().map(|it| self.begin(it.unwrap(), cx))
            }
            Errand::Subscribe(ref mut done, ref subscription) => done.try_recv().map(|()| {
                self.adopt(subscription.clone(), cx);
                let index =
                    cx.history.subscriptions.iter().rposition(|it| it.connection == self.index());
                Some(Errand::Announce(cx.ask(Request::Announce), index))
            }),
            Errand::Announce(ref mut done, index) => done.try_recv().map(|()| {
                if let Some(flushed) = self.flush_retained(cx) {
                    return Some(Errand::Announce(flushed, index));
                }
                if let Some(index) = index.filter(|_| !self.is_muted) {
                    cx.history.subscriptions[index].acked = Some(cx.history.moment());
                    self.send(Down::SubAck);
                }
                None
            }),
            Errand::Page(ref mut page, ref filter) => {
                page.try_recv().map(|it| self.on_page(it, filter, cx))
            }
            Errand::Commit(ref mut done) => done.try_recv().map(|()| None),
        };
        match outcome {
            Ok(next) => next,
            Err(TryRecvError::Empty) => Some(errand),
            Err(TryRecvError::Closed) => {
                // Without a takeover, what a rival has said after it may well take effect.
                if let Errand::Session(_, late) = errand {
                    cx.history.publishes[late].iter_mut().for_each(|it| it.void = false);
                }
                self.is_dismissed = true;
                None
            }
        }
    }

    fn take_session(
        &mut self,
        connect: Box<Connect>,
        rivals: &mut [&mut Link],
        cx: &mut Context,
    ) -> Errand {
        let mut earlier: Vec<_> = rivals.iter_mut().filter(|rival| rival.id < self.id).collect();
        earlier.iter_mut().for_each(|rival| rival.is_dismissed = true);
        if !earlier.iter().all(|it| self.is_hasty && it.handle.is_some() && it.is_settled()) {
            return Errand::Predecessor(connect);
        }
        let answer = cx.ask(|reply| Request::Connect(connect, reply));
        let first_late = cx.history.publishes.len();
        earlier.into_iter().for_each(|rival| rival.speak_late(cx));
        Errand::Session(answer, first_late..cx.history.publishes.len())
    }

    /// Acts on what its client has sent, although another connection has the session by now.
    fn speak_late(&mut self, cx: &mut Context) {
        self.is_muted = true;
        for packet in self.socket.clone().up.take() {
            match packet {
                Up::Publish(_, ref draft) if draft.qos < QoS::ExactlyOnce => {}
                Up::Subscribe(..) | Up::Close { .. } => {}
                packet if self.is_persistent => self.on_packet(packet, cx),
                _ => {}
            }
        }
        self.report_progress(cx);
    }

    fn begin(&mut self, connected: Connected, cx: &mut Context) -> Option<Errand> {
        let Connected { handle, persistent, resumed, subscriptions, received, begun, .. } =
            connected;
        (self.handle, self.is_persistent) = (handle, persistent);
        let session = self.stored().map(|handle| handle.session);
        cx.history.accept(self.index(), session, resumed);
        if cx.is_leased {
            cx.history.connections[self.index()].will_not_before = cx.history.moment();
        }
        self.send(Down::ConnAck(session));
        self.inbound.resume(received);
        begun.into_iter().for_each(|delivery| self.insert(delivery));
        subscriptions.into_iter().for_each(|subscription| self.adopt(subscription, cx));
        (!self.subscriptions.is_empty()).then(|| Errand::Announce(cx.ask(Request::Announce), None))
    }

    fn adopt(&mut self, Subscription { filter, terms, retained }: Subscription, cx: &mut Context) {
        if !filter.starts_with('$') {
            cx.routes.set_own(&filter, self.id, Some(!self.is_persistent));
        }
        self.retained.retain(|(owed, _)| *owed != filter);
        self.retained.extend(retained.map(|cursor| (filter.clone(), cursor)));
        self.is_flushed = false;
        self.subscriptions.insert(filter, terms);
    }

    fn flush_retained(&mut self, cx: &mut Context) -> Option<Receiver<()>> {
        let is_due = !self.retained.is_empty() && !std::mem::replace(&mut self.is_flushed, true);
        is_due.then(|| cx.ask(|reply| Request::FlushRetained(self.stored(), reply)))
    }

    /// Returns whether there was anything to take.
    fn take_input(&mut self, cx: &mut Context) -> bool {
        if let Some((pattern, cursor)) = self.retained.pop_front() {
            let query = RetainedQuery { pattern: pattern.clone(), cursor, reader: self.stored() };
            self.updated.clear();
            let page = cx.ask(|reply| Request::ReadRetained(query.into(), reply));
            self.errand = Some(Errand::Page(page, pattern));
            return true;
        }
        let packet = cx.is_leased.then(|| self.socket.up.borrow_mut().pop_front()).flatten();
        packet.map(|packet| self.on_packet(packet, cx)).is_some()
    }

    fn on_packet(&mut self, packet: Up, cx: &mut Context) {
        match packet {
            Up::Publish(packet_id, draft) => self.publish(packet_id, &draft, cx),
            Up::PubRel(packet_id) => {
                let answer = self.inbound.release(packet_id);
                let Some(handle) = self.stored() else { return self.inbound.owe(answer) };
                let ticket = Some(self.inbound.defer(answer, None));
                let receipt = Receipt { connection: self.id, ticket, bytes: 0 };
                cx.requests.push(Request::Complete(handle, packet_id, receipt));
            }
            Up::Done(packet_id) | Up::Refuse(packet_id) => {
                let (position, ..) = self.window.find(packet_id).expect("it was sent");
                self.end(position, matches!(packet, Up::Refuse(_)).then_some(DropCause::Refused));
            }
            Up::PubRec(packet_id) => {
                let (position, ..) = self.window.find(packet_id).expect("it was sent");
                self.window.advance(position, Stage::Received);
                self.releasing.push_back(position);
                self.progress.get_or_insert_default().released.push(position);
            }
            Up::Subscribe(filter, terms) => self.subscribe(filter, terms, cx),
            Up::Close { discard_will } => {
                (self.is_dismissed, self.discards_will) = (true, discard_will);
                cx.history.connections[self.index()].discards_will = discard_will;
            }
        }
    }

    fn publish(&mut self, packet_id: PacketId, draft: &Draft, cx: &mut Context) {
        let copy = cx.history.publishes.len();
        let mut ticket = None;
        if draft.qos > QoS::AtMostOnce {
            let Some(answer) = self.inbound.admit(draft.qos, packet_id).unwrap() else {
                // The first copy is stored, and this acknowledges it.
                return cx.history.acknowledge_repeat(draft.id, !self.is_muted);
            };
            ticket = Some(self.inbound.defer(answer, Some(copy)));
        }
        let label = Label { connection: self.index(), copy, message: draft.id };
        let delay = draft.topic.strip_prefix("$delayed/").and_then(|it| it.split_once('/'));
        let (topic, secs) = delay.map_or((&*draft.topic, None), |it| (it.1, it.0.parse().ok()));
        let draft = Draft { topic: topic.into(), ..draft.clone() };
        let message = draft.message(label, &client_id(self.client), Timestamp::default());
        let (mut targets, submitted) = (cx.routes.targets(&message), cx.history.moment());
        if let Some(secs) = secs {
            let client_id = client_id(self.client).into();
            let author = Principal { client_id, identity: Default::default() };
            let delay = Delay { due: cx.now.after_secs(secs), expiry_secs: None, author };
            targets = Targets { delay: Some(delay.into()), ..Targets::default() };
        }
        let claim = self.stored().filter(|_| draft.qos == QoS::ExactlyOnce).zip(Some(packet_id));
        cx.history.publishes.push(Published {
            message: message.clone(),
            delay: secs.map(|secs| (cx.history.now, u64::from(secs) * SECOND)),
            void: self.is_muted,
            submitted,
            acked: None,
        });
        let is_sent = !self.is_muted && secs.is_none();
        let recipients = cx.routes.recipients(&message).into_iter().filter(|_| is_sent);
        cx.mail.extend(recipients.map(|to| Mail::Publish(to, message.clone())));
        self.unticketed += usize::from(ticket.is_none());
        let receipt = Receipt { connection: self.id, ticket, bytes: 0 };
        cx.requests.push(Request::Publish(Publish { message, targets, claim, receipt }));
    }

    fn subscribe(&mut self, filter: Box<str>, terms: Option<Terms>, cx: &mut Context) {
        let (connection, submitted) = (self.index(), cx.history.moment());
        let noted =
            Subscribed { connection, filter: filter.clone(), terms, submitted, acked: None };
        cx.history.subscriptions.push(noted);
        let Some(terms) = terms else {
            self.subscriptions.remove(&filter);
            cx.routes.set_own(&filter, self.id, None);
            self.errand = Some(Errand::Commit(self.commit(Change::Unsubscribe(vec![filter]), cx)));
            return self.send(Down::SubAck);
        };
        let retained = (!filter.starts_with('$')).then(RetainedCursor::default);
        let subscription = Subscription { filter, terms, retained };
        let change = match subscription.filter.strip_prefix(REPLAY) {
            Some(pattern) => {
                let (streams, from) = (vec![STREAM.into()], Timestamp::default());
                let replay = Replay { streams, pattern: pattern.into(), from };
                Change::Replay(subscription.clone().into(), replay.into())
            }
            None => Change::Subscribe(vec![subscription.clone()]),
        };
        let done = self.commit(change, cx);
        self.errand = Some(Errand::Subscribe(done, subscription));
    }

    fn on_page(&mut self, page: RetainedPage, filter: &str, cx: &mut Context) -> Option<Errand> {
        let (RetainedPage { mut messages, next, read_at }, terms) =
            (page, self.subscriptions[filter]);
        messages.retain(|it| self.updated.get(it.topic()).is_none_or(|at| *at < read_at));
        next.iter().for_each(|cursor| self.retained.push_front((filter.into(), cursor.clone())));
        let mut leased = Vec::new();
        for message in messages {
            let grant = terms.grant_retained(message.parts().qos);
            if self.is_persistent && grant.qos > QoS::AtMostOnce {
                leased.push((message, grant));
            } else {
                let direct = Direct { message, is_retained: true };
                cx.history.connections[self.index()].direct.push(direct);
            }
        }
        let lease = RetainedBatch { filter: filter.into(), messages: leased, next, read_at };
        Some(Errand::Commit(self.commit(Change::EnqueueRetained(lease.into()), cx)))
    }

    /// Done at once for a session that is not persistent.
    fn commit(&self, change: Change, cx: &mut Context) -> Receiver<()> {
        let (reply, done) = oneshot::channel();
        match self.stored() {
            Some(handle) => cx.requests.push(Request::Change(handle, change, reply)),
            None => _ = reply.send(()),
        }
        done
    }

    fn write(&mut self, cx: &mut Context) {
        while let Some((answer, copy)) = self.inbound.poll_answer() {
            if !self.is_muted {
                copy.into_iter().for_each(|copy| cx.history.acknowledge(copy));
                let is_rec = answer.kind == AnswerKind::PubRec;
                self.send(if is_rec { Down::PubRec } else { Down::Done }(answer.ack.id));
            }
        }
        while let Some(SessionHandle { session, .. }) = self.handle
            && !self.is_dismissed
            && let Some(transmit) = self.window.poll_transmit()
        {
            self.send(match transmit {
                Transmit::Release(packet_id) => Down::PubRel(packet_id),
                // It ends with its PUBLISH, so it counts even if the client never reads that.
                Transmit::Publish { position, dup, item: (message, grant) }
                    if grant.qos == QoS::AtMostOnce =>
                {
                    let publish = Some(Received { message, grant, dup, handed_over: true });
                    let packet_id = position.packet_id();
                    // But not if its client has given this node up, and has had it elsewhere.
                    let is_same = |it: &Arrival| (it.session, it.packet_id) == (session, packet_id);
                    if cx.is_leased || !cx.history.arrivals.iter().any(is_same) {
                        cx.history.arrive(Arrival { session, packet_id, publish });
                    }
                    self.end(position, None);
                    continue;
                }
                Transmit::Publish { position, dup, item: (message, grant) } => {
                    Down::Publish { packet_id: position.packet_id(), dup, grant, message }
                }
            });
        }
        self.report_progress(cx);
    }

    /// Hands the session back once what it has published is stored. Returns whether it has.
    fn leave(&mut self, cx: &mut Context) -> bool {
        let filters = std::mem::take(&mut self.subscriptions);
        filters.keys().for_each(|filter| cx.routes.set_own(filter, self.id, None));
        if !filters.is_empty() {
            cx.ask(Request::Announce);
        }
        if let Some(handle) = self.handle.filter(|_| self.is_settled()) {
            let unsent_from = self.is_persistent.then(|| self.window.unsent_from());
            let how =
                Disconnect { expiry_secs: None, discard_will: self.discards_will, unsent_from };
            cx.ask(|reply| Request::Change(handle, Change::Disconnect(how), reply));
        }
        self.is_settled()
    }

    fn is_settled(&self) -> bool {
        self.inbound.owed() == 0 && !(self.will_may_overtake && self.unticketed > 0)
    }

    fn insert(&mut self, Delivery { position, stage, grant, message }: Delivery) {
        if !grant.is_apart {
            self.note_update(&message, position);
        }
        self.window.insert(position, grant.qos, stage, (message, grant));
    }

    fn note_update(&mut self, message: &Message, position: Position) {
        if message.parts().retain {
            let last = self.updated.entry(message.topic().into()).or_default();
            *last = position.max(*last);
        }
    }

    fn end(&mut self, position: Position, cause: Option<DropCause>) {
        self.window.remove(position);
        let progress = self.progress.get_or_insert_default();
        let is_named = position > self.window.start() || cause.is_some();
        progress.ended.extend(is_named.then_some((position, cause)));
        progress.ended_before = self.window.start();
    }

    fn release(&mut self) {
        let position = self.releasing.pop_front().expect("a PUBREC for each release");
        self.window.advance(position, Stage::Released);
        self.send(Down::PubRel(position.packet_id()));
    }

    fn report_progress(&mut self, cx: &mut Context) {
        if let Some((handle, progress)) = self.handle.zip(self.progress.take()) {
            cx.requests.push(Request::Progress(handle, progress.into()));
        }
    }

    fn send(&self, packet: Down) {
        self.socket.down.borrow_mut().push_back(packet);
    }

    fn stored(&self) -> Option<SessionHandle> {
        self.handle.filter(|_| self.is_persistent)
    }

    fn index(&self) -> usize {
        self.id.0 as usize
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.send(Down::Close);
    }
}
