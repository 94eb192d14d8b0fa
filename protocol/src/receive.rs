//! The receiver's half of the QoS 1 and 2 handshakes.
//!
//! An acknowledgement may have to wait for a commit, and commits may end in any order. The
//! acknowledgements still leave in the order of the packets that they answer (MQTT-4.6.0-2).

use std::collections::VecDeque;

use foldhash::HashSet;

use crate::{Ack, Packet, PacketId, QoS, Reason, Violation};

/// The publishes that a peer has open, and the acknowledgements that have yet to be sent to it.
#[derive(Debug)]
pub struct ReceiveWindow<T> {
    pending: VecDeque<PendingAnswer<T>>,
    /// The ticket of the first in `pending`.
    first: Ticket,
    /// The ids of the QoS 2 publishes that await their PUBREL.
    unreleased: HashSet<PacketId>,
    /// How many more publishes the peer may open.
    credit: usize,
}

#[derive(Debug)]
struct PendingAnswer<T> {
    answer: Answer,
    is_settled: bool,
    item: Option<T>,
}

/// An acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub kind: AnswerKind,
    pub ack: Ack<'static>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnswerKind {
    PubAck,
    PubRec,
    PubComp,
}

/// Names an acknowledgement that waits for an outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(pub u32);

impl<T> ReceiveWindow<T> {
    /// `limit` is the Receive Maximum that the peer was told. MQTT 3 has none.
    pub fn new(limit: Option<u16>) -> Self {
        Self {
            pending: VecDeque::new(),
            first: Ticket::default(),
            unreleased: HashSet::default(),
            credit: limit.map_or(usize::MAX / 2, usize::from),
        }
    }

    /// Takes over the ids that an earlier connection left unreleased. They use no credit, since
    /// the peer starts each connection with all of its own.
    pub fn resume(&mut self, unreleased: impl IntoIterator<Item = PacketId>) {
        self.unreleased.extend(unreleased);
    }

    /// Opens a publish and returns its acknowledgement, or `None` if it repeats a QoS 2 publish
    /// and must not be delivered again (MQTT-4.3.3-10). A repeat is answered from here.
    #[inline]
    pub fn admit(&mut self, qos: QoS, id: PacketId) -> Result<Option<Answer>, Violation> {
        let kind = if qos == QoS::ExactlyOnce { AnswerKind::PubRec } else { AnswerKind::PubAck };
        let answer = Answer { kind, ack: Ack::new(id) };
        if kind == AnswerKind::PubRec && !self.unreleased.insert(id) {
            self.push_answer(answer);
            return Ok(None);
        }
        // MQTT-3.3.4-7
        self.credit = self.credit.checked_sub(1).ok_or(Violation {
            reason: Reason::ReceiveMaximumExceeded,
            detail: "more publishes are unacknowledged than limits.receive_maximum allows",
        })?;
        Ok(Some(answer))
    }

    /// Frees the id of a PUBREL, and returns its PUBCOMP.
    #[inline]
    pub fn release(&mut self, id: PacketId) -> Answer {
        let was_open = self.unreleased.remove(&id);
        self.credit += usize::from(was_open);
        let reason = if was_open { Reason::Success } else { Reason::PacketIdentifierNotFound };
        Answer { kind: AnswerKind::PubComp, ack: Ack { reason, ..Ack::new(id) } }
    }

    /// Frees an id that will get no PUBREL. Returns whether it was in use.
    pub fn forget(&mut self, id: PacketId) -> bool {
        self.release(id).ack.reason == Reason::Success
    }

    /// Queues an acknowledgement that waits only for its turn.
    #[inline]
    pub fn push_answer(&mut self, answer: Answer) {
        self.pending.push_back(PendingAnswer { answer, is_settled: true, item: None });
    }

    /// Queues an acknowledgement that waits for [`settle`](Self::settle) or [`refuse`](Self::refuse).
    /// `item` comes back with it.
    #[inline]
    pub fn defer(&mut self, answer: Answer, item: Option<T>) -> Ticket {
        self.pending.push_back(PendingAnswer { answer, is_settled: false, item });
        Ticket(self.first.0.wrapping_add(self.pending.len() as u32 - 1))
    }

    /// Lets a deferred acknowledgement be sent, once those before it have been.
    #[inline]
    pub fn settle(&mut self, ticket: Ticket) {
        if let Some(pending) = self.pending.get_mut(ticket.0.wrapping_sub(self.first.0) as usize) {
            pending.is_settled = true;
        }
    }

    /// Turns the acknowledgement of a publish into an error, and drops its item. The repeats
    /// behind it get the same error, and its id is free for a new message (MQTT-4.3.3-9).
    pub fn refuse(&mut self, ticket: Ticket, refusal: Violation) {
        let index = ticket.0.wrapping_sub(self.first.0) as usize;
        let Some(first) = self.pending.get_mut(index) else { return };
        let (accepted, Violation { reason, detail }) = (first.answer, refusal);
        let ack = Ack { reason, reason_string: Some(detail), ..accepted.ack };
        *first = PendingAnswer { answer: Answer { ack, ..accepted }, is_settled: true, item: None };
        if accepted.kind == AnswerKind::PubRec {
            self.credit += usize::from(self.unreleased.remove(&ack.id));
            let repeats =
                self.pending.range_mut(index..).filter(|pending| pending.answer == accepted);
            repeats.for_each(|repeat| repeat.answer.ack = ack);
        }
    }

    /// Takes the next acknowledgement, if its turn has come.
    #[inline]
    pub fn poll_answer(&mut self) -> Option<(Answer, Option<T>)> {
        let PendingAnswer { answer, item, .. } =
            self.pending.pop_front_if(|pending| pending.is_settled)?;
        self.first.0 = self.first.0.wrapping_add(1);
        self.credit += usize::from(answer.kind == AnswerKind::PubAck);
        Some((answer, item))
    }

    /// The number of acknowledgements that have not been taken.
    #[inline]
    pub fn pending_answers(&self) -> usize {
        self.pending.len()
    }

    /// Gives back the memory of a past burst.
    pub fn shrink(&mut self) {
        self.pending.shrink_to_fit();
        self.unreleased.shrink_to_fit();
    }
}

impl Answer {
    #[inline]
    pub fn packet(self) -> Packet<'static> {
        match self.kind {
            AnswerKind::PubAck => Packet::PubAck(self.ack),
            AnswerKind::PubRec => Packet::PubRec(self.ack),
            AnswerKind::PubComp => Packet::PubComp(self.ack),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: Violation = Violation::new(Reason::QuotaExceeded, "full");

    fn id(id: u16) -> PacketId {
        PacketId::new(id).unwrap()
    }

    fn open(window: &mut ReceiveWindow<()>, qos: QoS, packet_id: u16) -> Ticket {
        let answer = window.admit(qos, id(packet_id)).unwrap().unwrap();
        window.defer(answer, None)
    }

    fn answers(window: &mut ReceiveWindow<()>) -> Vec<(u16, Reason)> {
        let all = std::iter::from_fn(|| window.poll_answer());
        all.map(|(answer, _)| (answer.ack.id.get(), answer.ack.reason)).collect()
    }

    #[test]
    fn acknowledgements_keep_their_order_when_commits_do_not() {
        let mut window = ReceiveWindow::new(None);
        window.first = Ticket(u32::MAX);
        let tickets = [7, 8].map(|id| open(&mut window, QoS::AtLeastOnce, id));
        window.settle(tickets[1]);
        assert_eq!(answers(&mut window), []);
        window.settle(tickets[0]);
        assert_eq!(answers(&mut window), [(7, Reason::Success), (8, Reason::Success)]);
    }

    #[test]
    fn a_resend_is_not_acknowledged_before_the_first_copy_commits() {
        let mut window = ReceiveWindow::new(Some(1));
        let ticket = open(&mut window, QoS::ExactlyOnce, 7);
        assert_eq!(window.admit(QoS::ExactlyOnce, id(7)), Ok(None));
        assert_eq!(answers(&mut window), []);
        window.settle(ticket);
        assert_eq!(answers(&mut window), [(7, Reason::Success); 2]);
    }

    #[test]
    fn a_resend_shares_the_refusal_of_the_first_copy() {
        let mut window = ReceiveWindow::new(Some(1));
        let ticket = open(&mut window, QoS::ExactlyOnce, 7);
        assert_eq!(window.admit(QoS::ExactlyOnce, id(7)), Ok(None));
        window.refuse(ticket, FULL);
        assert_eq!(answers(&mut window), [(7, Reason::QuotaExceeded); 2]);
        assert!(window.admit(QoS::ExactlyOnce, id(7)).unwrap().is_some());
    }

    #[test]
    fn receive_maximum_counts_until_puback_or_pubrel() {
        let mut window = ReceiveWindow::new(Some(2));
        window.resume([id(1)]);
        let tickets =
            [open(&mut window, QoS::AtLeastOnce, 2), open(&mut window, QoS::ExactlyOnce, 3)];
        assert!(window.admit(QoS::AtLeastOnce, id(4)).is_err());
        tickets.into_iter().for_each(|ticket| window.settle(ticket));
        assert_eq!(answers(&mut window).len(), 2);
        open(&mut window, QoS::AtLeastOnce, 4);
        assert!(window.admit(QoS::AtLeastOnce, id(5)).is_err());
        assert_eq!(window.release(id(3)).ack.reason, Reason::Success);
        assert_eq!(window.release(id(3)).ack.reason, Reason::PacketIdentifierNotFound);
        open(&mut window, QoS::AtLeastOnce, 5);
    }
}
