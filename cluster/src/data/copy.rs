//! Streams a shard from its leader to a node whose log is too short, a few pieces at a time.

use keelmq_storage::StoreError;
use keelmq_storage::disk::Durability;
use keelmq_storage::ids::Incarnation;
use keelmq_storage::replica::{Chunk, TransferError};

use super::letter::{CopyStep, Letter};
use super::post::Post;
use super::shard::Shard;
use crate::consensus::{Point, Seats};

const PIECES_IN_FLIGHT: u8 = 4;

/// How long a shard waits after a copy has failed.
const RETRY_TICKS: u64 = 20;

pub(super) struct Outgoing {
    to: Incarnation,
    number: u64,
    /// How many more pieces may be sent.
    credit: u8,
    is_sent: bool,
    /// It has failed, and the next may begin in this many ticks.
    pause: Option<u64>,
    pub(super) sent_bytes: u64,
}

/// The copy whose pieces the disk holds. `None` once no more will come.
#[derive(Clone, Copy)]
pub(super) struct Incoming(Option<(Incarnation, u64)>);

impl Incoming {
    pub(super) fn is_abandoned(self) -> bool {
        self.0.is_none()
    }
}

impl Shard {
    /// Offers a copy to a peer that needs one. `number` must be new.
    pub(super) fn offer_copy(&mut self, number: u64, post: &mut Post) {
        if self.outgoing.is_some() {
            return;
        }
        let Some(to) = self.group.in_need_of_copy().find_map(|node| post.origin_of(node)) else {
            return;
        };
        let offer = CopyStep::Offer(self.group.term(), self.group.applied());
        post.send(to, Letter::Copy(self.id(), number, offer));
        self.outgoing =
            Some(Outgoing { to, number, credit: 0, is_sent: false, pause: None, sent_bytes: 0 });
    }

    pub(super) fn is_copying(&self) -> bool {
        self.outgoing.as_ref().is_some_and(|copy| copy.pause.is_none())
    }

    pub(super) fn has_piece_to_send(&self) -> bool {
        self.outgoing.as_ref().is_some_and(|it| it.credit > 0 && !it.is_sent && it.pause.is_none())
    }

    /// Sends one piece, so that messages get their turn between two.
    pub(super) fn send_piece(&mut self, post: &mut Post) -> Result<(), StoreError> {
        let (id, has_piece) = (self.id(), self.has_piece_to_send());
        let Some(copy) = self.outgoing.as_mut().filter(|_| has_piece) else { return Ok(()) };
        match self.replica.next_chunk() {
            Ok(piece) => {
                (copy.credit, copy.is_sent) = (copy.credit - 1, piece.is_last);
                copy.sent_bytes +=
                    piece.writes.iter().map(|write| write.size() as u64).sum::<u64>();
                let step = CopyStep::Piece(piece, self.group.applied(), self.group.seats().clone());
                post.send(copy.to, Letter::Copy(id, copy.number, step));
            }
            Err(TransferError::Store(error)) => return Err(error),
            Err(error @ TransferError::Outrun) => {
                tracing::warn!(shard = id.0, "a copy begins again: {error}");
                copy.pause = Some(RETRY_TICKS);
            }
        }
        Ok(())
    }

    pub(super) fn hear_of_copy(
        &mut self,
        from: Incarnation,
        number: u64,
        step: CopyStep,
        post: &mut Post,
    ) -> Result<(), StoreError> {
        let outgoing = self.outgoing.as_mut().filter(|it| (it.to, it.number) == (from, number));
        let answer = match (step, outgoing) {
            (CopyStep::Offer(term, point), _) => Some(self.on_offer(from, number, term, point)?),
            (CopyStep::Piece(piece, point, seats), _) => {
                Some(self.on_piece(from, number, piece, point, seats)?)
            }
            (CopyStep::More(pieces), Some(copy)) => {
                copy.credit += pieces;
                None
            }
            (CopyStep::Refused, Some(copy)) => {
                copy.pause = Some(RETRY_TICKS);
                self.replica.stop_transfer();
                None
            }
            (CopyStep::Done(index), Some(_)) => {
                self.stop_transfer();
                post.node_of(from).into_iter().for_each(|node| self.group.go_on_from(node, index));
                None
            }
            (_, None) => None,
        };
        answer.into_iter().for_each(|step| post.send(from, Letter::Copy(self.id(), number, step)));
        Ok(())
    }

    /// `point` is committed and this log does not reach it, so a majority holds it without this node.
    fn on_offer(
        &mut self,
        from: Incarnation,
        number: u64,
        term: u64,
        point: Point,
    ) -> Result<CopyStep, StoreError> {
        if self.group.reaches(point) {
            return Ok(CopyStep::Done(point.index));
        }
        if term < self.group.term() || self.disk.is_low_on_space() {
            return Ok(CopyStep::Refused);
        }
        self.discard(point)?;
        self.incoming = Some(Incoming(Some((from, number))));
        Ok(CopyStep::More(PIECES_IN_FLIGHT))
    }

    fn on_piece(
        &mut self,
        from: Incarnation,
        number: u64,
        piece: Chunk,
        point: Point,
        seats: Seats,
    ) -> Result<CopyStep, StoreError> {
        let Chunk { mut writes, is_last } = piece;
        if self.incoming.is_none_or(|incoming| incoming.0 != Some((from, number))) {
            return Ok(CopyStep::Refused);
        }
        if self.disk.is_low_on_space() {
            tracing::error!(shard = self.id().0, "the disk is too full for a copy of a shard");
            return self.discard(Point::default()).map(|()| CopyStep::Refused);
        }
        if !is_last {
            self.disk.write(&writes, Durability::Os)?;
            return Ok(CopyStep::More(1));
        }
        self.group.install(point, seats, &mut writes)?;
        self.reload(&writes)?;
        tracing::info!(shard = self.id().0, "received a copy of a shard");
        Ok(CopyStep::Done(point.index))
    }

    pub(super) fn tick_copy(&mut self) {
        match self.outgoing.as_mut().and_then(|copy| copy.pause.as_mut()) {
            Some(0) => self.stop_transfer(),
            Some(ticks) => *ticks -= 1,
            None => {}
        }
    }

    pub(super) fn stop_transfer(&mut self) {
        self.outgoing = None;
        self.replica.stop_transfer();
    }

    pub(super) fn forget_copies_with(&mut self, gone: Incarnation) {
        if self.outgoing.as_ref().is_some_and(|copy| copy.to == gone) {
            self.stop_transfer();
        }
        if let Some(Incoming(sender)) = &mut self.incoming {
            sender.take_if(|(from, _)| *from == gone);
        }
    }
}
