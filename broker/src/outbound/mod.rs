//! Everything on its way to one client: its send buffer and its QoS 1 and 2 deliveries.
//!
//! A persistent session's deliveries are a window onto its stored queue, and what becomes of them
//! is reported to the store. A clean session's exist only here, but for those that it borrows.

mod blocking;
mod borrowed;
mod buffer;
mod encoder;
mod publication;
mod uplink;

use std::collections::VecDeque;

use foldhash::HashMap;
use keelmq_protocol::{
    Ack, Grant, Packet, PacketId, Position, QoS, Reason, SendWindow, Stage, Transmit, Violation,
};
use keelmq_storage::drops::{DropCause, Drops};
use keelmq_storage::message::Message;
use keelmq_storage::session::{Delivery, Progress};
use keelmq_storage::time::Clock;

use self::borrowed::Borrowed;
pub use self::buffer::SendBuffer;
use self::encoder::Attempt;
pub use self::encoder::Encoder;
pub use self::publication::Publication;
use self::uplink::Uplink;
use crate::auth::{Access, Rights};

/// A client that leaves this many bytes of answers unread is not read from either.
const MAX_UNREAD_REPLY_BYTES: usize = 64 << 10;

pub struct Outbound {
    pub encoder: Encoder,
    pub window: SendWindow<(Message, Grant)>,
    /// Drops that the store does not hear of.
    pub drops: Drops,
    /// `None` if the client may use every topic.
    pub rights: Option<Box<Rights>>,
    clock: Clock,
    max_bytes: usize,
    /// The weight of the deliveries that have not been sent.
    unsent_bytes: usize,
    unread_reply_bytes: usize,
    /// Deliveries may arrive before the CONNACK that has to precede them.
    is_open: bool,
    ledger: Option<Box<Ledger>>,
    borrowed: Option<Box<Borrowed>>,
    /// While a page of retained messages is being read: the topics that have had an update since.
    updated: Option<Box<Updated>>,
    /// Only for a bridge.
    uplink: Option<Box<Uplink>>,
}

/// What the store has yet to hear, or to confirm, about a persistent session's deliveries.
#[derive(Default)]
struct Ledger {
    progress: Progress,
    has_news: bool,
    /// Those whose PUBREL waits until their PUBREC is committed.
    releasing: VecDeque<Position>,
}

/// For each topic, the position of its last update in the stored queue, or [`UNQUEUED`].
#[derive(Default)]
pub struct Updated(HashMap<Box<[u8]>, Position>);

const UNQUEUED: Position = Position(u64::MAX);

/// A clean session is owed a QoS 1 or 2 message for which it has no room.
pub struct TooSlow;

impl Outbound {
    pub fn new(encoder: Encoder, window: u16, max_bytes: usize, clock: Clock) -> Self {
        Self {
            encoder,
            window: SendWindow::new(window),
            drops: Drops::default(),
            rights: None,
            clock,
            max_bytes,
            unsent_bytes: 0,
            unread_reply_bytes: 0,
            is_open: false,
            ledger: None,
            borrowed: None,
            updated: None,
            uplink: None,
        }
    }

    /// Takes over the deliveries that an earlier connection began.
    pub fn resume(&mut self, persistent: bool, begun: Vec<Delivery>) {
        self.ledger = persistent.then(Box::default);
        for Delivery { position, stage, grant, message } in begun {
            self.deliver(position, stage, &Publication::of(&message), &grant);
        }
    }

    /// From here on the store may have deliveries even for a clean session.
    pub fn expect_loans(&mut self) {
        if self.ledger.is_none() {
            self.borrowed.get_or_insert_default();
        }
    }

    /// Starts sending deliveries.
    pub fn open(&mut self) {
        self.is_open = true;
        self.transmit();
    }

    /// Begins no further delivery.
    pub fn close(&mut self) {
        self.is_open = false;
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    #[inline]
    pub fn reply(&mut self, packet: &Packet<'_>) {
        self.unread_reply_bytes += self.encoder.packet(packet);
    }

    /// Takes a message that no queue holds, if the client is keeping up.
    #[inline]
    pub fn offer(&mut self, publication: &Publication<'_>, grant: &Grant) -> Result<(), TooSlow> {
        if !self.passes_acl(publication) {
            return Ok(());
        }
        if self.backlog_bytes() < self.max_bytes {
            self.send(publication, grant);
            return Ok(());
        }
        self.drops.add(DropCause::SlowConsumer, 1);
        if grant.qos == QoS::AtMostOnce { Ok(()) } else { Err(TooSlow) }
    }

    /// Whether the client may read a message. If not, it counts as dropped.
    #[inline]
    pub fn passes_acl(&mut self, publication: &Publication<'_>) -> bool {
        let passes = self.may_read(publication);
        if !passes {
            self.drops.add(DropCause::NotAuthorized, 1);
        }
        passes
    }

    /// Takes a message that no queue holds, and that has passed the ACL.
    #[inline]
    pub fn send(&mut self, publication: &Publication<'_>, grant: &Grant) {
        self.note_update(publication, grant, UNQUEUED);
        if grant.qos > QoS::AtMostOnce {
            return self.deliver(self.window.end(), Stage::Unsent, publication, grant);
        }
        if self.is_uplink() {
            return self.send_up(publication, grant);
        }
        if let Err(cause) = self.encoder.publish(publication, grant, None, &self.clock) {
            self.drops.add(cause, 1);
        }
    }

    /// Takes an entry of the stored queue.
    #[inline]
    pub fn on_stored(&mut self, delivery: &Delivery) {
        let Delivery { mut position, stage, ref grant, ref message } = *delivery;
        let publication = Publication::of(message);
        self.note_update(&publication, grant, position);
        if let Some(borrowed) = &mut self.borrowed {
            let stored = std::mem::replace(&mut position, self.window.end());
            borrowed.insert(position, stored);
        }
        // A group's message must not wait behind the window of a member that may not read it.
        let is_barred = self.is_open
            && !self.window.has_room()
            && !self.may_read(&publication)
            && !self.is_uplink();
        self.deliver(position, stage, &publication, grant);
        if is_barred {
            self.end(position, Some(DropCause::NotAuthorized));
        }
    }

    /// A message is kept only if it has to wait.
    #[inline]
    fn deliver(&mut self, at: Position, stage: Stage, message: &Publication<'_>, grant: &Grant) {
        if stage == Stage::Unsent && self.can_transmit() && self.window.try_begin(at, grant.qos) {
            return self.publish(at, false, message, grant);
        }
        self.unsent_bytes += message.weight();
        self.window.insert(at, grant.qos, stage, (message.message().clone(), grant.clone()));
        self.transmit();
    }

    /// Encodes the deliveries that the client's window and the buffer have room for.
    #[inline]
    pub fn transmit(&mut self) {
        while self.can_transmit()
            && let Some(transmit) = self.window.poll_transmit()
        {
            match transmit {
                Transmit::Publish { position, dup, item: (message, grant) } => {
                    let publication = Publication::of(&message);
                    self.unsent_bytes -= publication.weight();
                    self.publish(position, dup, &publication, &grant);
                }
                Transmit::Release(id) => self.reply(&Packet::PubRel(Ack::new(id))),
            }
        }
    }

    #[inline]
    fn can_transmit(&self) -> bool {
        self.is_open && self.encoder.buffer.len() < self.max_bytes && !self.is_held_up()
    }

    /// Encodes a delivery that the window counts as sent.
    fn publish(&mut self, at: Position, dup: bool, publication: &Publication<'_>, grant: &Grant) {
        if self.is_uplink() {
            return self.transmit_up(at, dup, publication.message(), grant);
        }
        let id = at.packet_id();
        // Its rights may have shrunk since this was queued.
        if !self.may_read(publication) {
            // It may have had the first copy, and would then hold on to the packet id.
            if dup && grant.qos == QoS::ExactlyOnce {
                self.reply(&Packet::PubRel(Ack::new(id)));
            }
            return self.end(at, Some(DropCause::NotAuthorized));
        }
        // A stored delivery at QoS 0 ends with its PUBLISH.
        let attempt = (grant.qos > QoS::AtMostOnce).then_some(Attempt { id, dup });
        let sent = self.encoder.publish(publication, grant, attempt, &self.clock);
        if sent.is_err() || attempt.is_none() {
            self.end(at, sent.err());
        }
    }

    #[inline]
    pub fn on_puback(&mut self, ack: Ack<'_>) -> Result<(), Violation> {
        match self.window.find(ack.id) {
            Some((position, QoS::AtLeastOnce, _)) => self.on_answer(position, ack),
            Some(_) => return Err(Violation::protocol("a PUBACK answers a QoS 2 message")),
            None => {}
        }
        Ok(())
    }

    #[inline]
    pub fn on_pubrec(&mut self, ack: Ack<'_>) -> Result<(), Violation> {
        match self.window.find(ack.id) {
            Some((_, QoS::AtLeastOnce, _)) => {
                return Err(Violation::protocol("a PUBREC answers a QoS 1 message"));
            }
            Some((position, ..)) if ack.reason.is_error() => self.on_answer(position, ack),
            Some((_, _, Stage::Received)) => {}
            Some((position, _, stage)) => match &mut self.ledger {
                Some(ledger) if stage == Stage::Published => {
                    ledger.progress.released.push(position);
                    ledger.releasing.push_back(position);
                    ledger.has_news = true;
                    self.window.advance(position, Stage::Received);
                }
                _ => self.release(position),
            },
            None if ack.reason.is_error() => {}
            None => {
                let reason = Reason::PacketIdentifierNotFound;
                self.reply(&Packet::PubRel(Ack { reason, ..Ack::new(ack.id) }));
            }
        }
        Ok(())
    }

    #[inline]
    pub fn on_pubcomp(&mut self, id: PacketId) -> Result<(), Violation> {
        match self.window.find(id) {
            Some((position, _, Stage::Released)) => self.end(position, None),
            Some(_) => return Err(Violation::protocol("a PUBCOMP answers no PUBREL")),
            None => {}
        }
        Ok(())
    }

    /// The store has committed the next `count` PUBRECs.
    pub fn on_released(&mut self, count: usize) {
        for _ in 0..count {
            let next = self.ledger.as_mut().and_then(|ledger| ledger.releasing.pop_front());
            next.into_iter().for_each(|position| self.release(position));
        }
    }

    pub fn on_written(&mut self, len: usize) {
        self.unread_reply_bytes = self.unread_reply_bytes.saturating_sub(len);
        self.transmit();
    }

    /// What the store has not been told yet.
    #[inline]
    pub fn take_progress(&mut self) -> Option<Box<Progress>> {
        if let Some(borrowed) = &mut self.borrowed {
            return borrowed.take_progress();
        }
        let ledger = self.ledger.as_mut().filter(|ledger| ledger.has_news)?;
        ledger.has_news = false;
        let ended_before = self.window.start();
        Some(Box::new(Progress { ended_before, ..std::mem::take(&mut ledger.progress) }))
    }

    /// No entry of the stored queue from this position on can have been sent.
    pub fn unsent_from(&self) -> Option<Position> {
        let own = self.window.unsent_from();
        let borrowed = self.borrowed.as_ref().map(|borrowed| borrowed.stored_from(own));
        borrowed.or(self.is_persistent().then_some(own))
    }

    /// How many of a clean session's deliveries the store knows nothing of.
    pub fn unstored(&self) -> usize {
        self.window.len() - self.borrowed.as_ref().map_or(0, |borrowed| borrowed.len())
    }

    /// The memory that this client's slowness takes.
    #[inline]
    pub fn backlog_bytes(&self) -> usize {
        self.encoder.buffer.len() + self.unsent_bytes
    }

    pub fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    pub fn is_persistent(&self) -> bool {
        self.ledger.is_some()
    }

    #[inline]
    pub fn ignores_replies(&self) -> bool {
        self.unread_reply_bytes > MAX_UNREAD_REPLY_BYTES
    }

    pub fn watch_retained_updates(&mut self) {
        self.updated = Some(Box::default());
    }

    pub fn take_retained_updates(&mut self) -> Updated {
        *self.updated.take().unwrap_or_default()
    }

    #[inline]
    fn may_read(&mut self, publication: &Publication<'_>) -> bool {
        self.rights.as_mut().is_none_or(|it| it.allow(Access::Read, publication.parts.topic))
    }

    #[inline]
    fn note_update(&mut self, publication: &Publication<'_>, grant: &Grant, position: Position) {
        if publication.parts.retain
            && !grant.is_apart
            && let Some(updated) = &mut self.updated
        {
            let last = updated.0.entry(publication.parts.topic.into()).or_default();
            *last = position.max(*last);
        }
    }

    fn release(&mut self, position: Position) {
        if let Some(uplink) = &mut self.uplink {
            uplink.on_released(position);
        }
        self.window.advance(position, Stage::Released);
        self.reply(&Packet::PubRel(Ack::new(position.packet_id())));
    }

    #[inline]
    fn on_answer(&mut self, position: Position, ack: Ack<'_>) {
        if !ack.reason.is_error() {
            self.end(position, None);
        } else if self.is_uplink() {
            self.on_refused(position, ack);
        } else {
            self.end(position, Some(DropCause::Refused));
        }
    }

    #[inline]
    fn end(&mut self, position: Position, cause: Option<DropCause>) {
        if let Some(uplink) = &mut self.uplink {
            uplink.on_ended(position);
        }
        let is_first = position == self.window.start();
        if let Some((message, _)) = self.window.remove(position) {
            self.unsent_bytes -= Publication::of(&message).weight();
        }
        if self.borrowed.as_mut().is_some_and(|borrowed| borrowed.end(position, cause)) {
            return;
        }
        match (&mut self.ledger, cause) {
            (Some(ledger), _) => {
                ledger.has_news = true;
                if cause.is_some() || !is_first {
                    ledger.progress.ended.push((position, cause));
                }
            }
            (None, Some(cause)) => self.drops.add(cause, 1),
            (None, None) => {}
        }
    }
}

impl Updated {
    /// What was queued before `read_at` is backlog, which may be older than the page.
    pub fn since(&self, read_at: Position, topic: &[u8]) -> bool {
        self.0.get(topic).is_some_and(|position| *position >= read_at)
    }
}
