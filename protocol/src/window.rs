//! The sender's half of the QoS 1 and 2 handshakes.
//!
//! Every delivery to a session has a [`Position`] in one sequence, and its packet id follows from
//! that position. So sending stores nothing, and a resend after a crash uses the same id.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::{PacketId, QoS};

/// The deliveries of one connection that are waiting to be sent or to be acknowledged.
#[derive(Debug)]
pub struct SendWindow<T> {
    /// In order of position.
    slots: VecDeque<Slot<T>>,
    /// The slots before this index have been sent on this connection.
    sent: usize,
    /// The peer's Receive Maximum.
    limit: u16,
    /// The peer's Maximum QoS.
    max_qos: QoS,
    /// One past the last position pushed.
    end: Position,
}

#[derive(Debug)]
struct Slot<T> {
    position: Position,
    qos: QoS,
    stage: Stage,
    /// `None` once its PUBLISH is sent: nothing is sent twice on one connection (MQTT-4.4.0-1).
    item: Option<T>,
}

/// How far the handshake of a delivery has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Unsent,
    /// A PUBLISH may have reached the peer.
    Published,
    /// The peer has sent PUBREC, and PUBREL waits until that is stored.
    Received,
    /// A PUBREL may have reached the peer.
    Released,
}

/// What the window wants sent next.
#[derive(Debug, PartialEq, Eq)]
pub enum Transmit<T> {
    Publish { position: Position, dup: bool, item: T },
    Release(PacketId),
}

impl<T> SendWindow<T> {
    pub fn new(limit: u16) -> Self {
        Self {
            slots: VecDeque::new(),
            sent: 0,
            limit,
            max_qos: QoS::ExactlyOnce,
            end: Position::default(),
        }
    }

    pub fn set_limit(&mut self, limit: u16) {
        self.limit = limit;
    }

    /// Deliveries of a higher QoS are sent, and so acknowledged, at this one.
    pub fn cap_qos(&mut self, max_qos: QoS) {
        self.max_qos = max_qos;
    }

    /// The position for a delivery that has none of its own.
    pub fn end(&self) -> Position {
        self.end
    }

    /// Adds a delivery, usually at the end. Those that an earlier connection began may be added
    /// after newer ones, as long as nothing has been sent.
    #[inline]
    pub fn insert(&mut self, position: Position, qos: QoS, stage: Stage, item: T) {
        let slot = Slot { position, qos, stage, item: Some(item) };
        if position >= self.end {
            self.end = position.next();
            self.slots.push_back(slot);
        } else {
            let index = self.slots.partition_point(|slot| slot.position < position);
            self.slots.insert(index, slot);
        }
    }

    /// Adds a new delivery as sent, if [`Self::poll_transmit`] would have it sent next.
    #[inline]
    pub fn try_begin(&mut self, position: Position, qos: QoS) -> bool {
        let is_next = self.sent == self.slots.len()
            && self.has_room()
            && position >= self.end
            && self.slots.front().is_none_or(|first| first.position.has_ids_up_to(position));
        if is_next {
            self.slots.push_back(Slot { position, qos, stage: Stage::Published, item: None });
            (self.sent, self.end) = (self.sent + 1, position.next());
        }
        is_next
    }

    /// Takes the next packet that Receive Maximum (MQTT-3.3.4-9) and the free packet ids allow.
    #[inline]
    pub fn poll_transmit(&mut self) -> Option<Transmit<T>> {
        while self.sent < usize::from(self.limit) {
            let first = self.slots.front()?.position;
            let slot = self.slots.get_mut(self.sent)?;
            if !first.has_ids_up_to(slot.position) {
                return None;
            }
            self.sent += 1;
            let position = slot.position;
            match slot.stage {
                Stage::Unsent | Stage::Published => {
                    let dup = slot.stage == Stage::Published;
                    slot.stage = Stage::Published;
                    return Some(Transmit::Publish { position, dup, item: slot.item.take()? });
                }
                Stage::Released => return Some(Transmit::Release(position.packet_id())),
                Stage::Received => {}
            }
        }
        None
    }

    /// The deliveries of which this connection has sent nothing, in order.
    pub fn waiting(&self) -> impl Iterator<Item = (Position, Stage, &T)> {
        let unsent = self.slots.range(self.sent..);
        unsent.filter_map(|slot| Some((slot.position, slot.stage, slot.item.as_ref()?)))
    }

    /// Takes the PUBLISH of a waiting delivery before its turn. It has to end before
    /// [`Self::poll_transmit`] is called again. Those that it overtakes count as begun, since only
    /// the end of a window can be taken back.
    pub fn take_out_of_turn(&mut self, position: Position) -> Option<Transmit<T>> {
        let index = self.index_of(position)?;
        let slot = &mut self.slots[index];
        let item = slot.item.take_if(|_| matches!(slot.stage, Stage::Unsent | Stage::Published))?;
        let dup = slot.stage == Stage::Published;
        for slot in self.slots.range_mut(..=index).filter(|slot| slot.stage == Stage::Unsent) {
            slot.stage = Stage::Published;
        }
        Some(Transmit::Publish { position, dup, item })
    }

    /// The position, QoS and stage of the begun delivery that uses `id`.
    #[inline]
    pub fn find(&self, id: PacketId) -> Option<(Position, QoS, Stage)> {
        let position = self.slots.front()?.position.first_using(id);
        let slot = &self.slots[self.index_of(position)?];
        (slot.stage != Stage::Unsent).then_some((position, slot.qos.min(self.max_qos), slot.stage))
    }

    pub fn advance(&mut self, position: Position, stage: Stage) {
        if let Some(index) = self.index_of(position) {
            self.slots[index].stage = stage;
        }
    }

    /// Ends a delivery, and returns its item if that was never sent.
    #[inline]
    pub fn remove(&mut self, position: Position) -> Option<T> {
        let index = self.index_of(position)?;
        if index < self.sent {
            self.sent -= 1;
        }
        match index {
            0 => self.slots.pop_front()?.item,
            _ => self.slots.remove(index)?.item,
        }
    }

    /// Every delivery before this position has ended.
    #[inline]
    pub fn start(&self) -> Position {
        self.slots.front().map_or(self.end, |slot| slot.position)
    }

    /// No delivery from this position on can have reached the peer.
    pub fn unsent_from(&self) -> Position {
        let first = self.slots.iter().find(|slot| slot.stage == Stage::Unsent);
        first.map_or(self.end, |slot| slot.position)
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn limit(&self) -> u16 {
        self.limit
    }

    pub fn in_flight(&self) -> usize {
        self.sent
    }

    /// Whether one more delivery would be sent at once.
    pub fn has_room(&self) -> bool {
        self.slots.len() < usize::from(self.limit)
    }

    /// The memory of its deliveries, apart from what their items refer to.
    #[inline]
    pub fn slot_bytes(&self) -> usize {
        self.slots.len() * size_of::<Slot<T>>()
    }

    /// Gives back the memory of a past burst, if that was large and is over.
    #[inline]
    pub fn shrink_if_drained(&mut self) {
        if self.slots.is_empty() && self.slots.capacity() > 256 {
            self.shrink();
        }
    }

    /// Gives back the memory of a past burst.
    pub fn shrink(&mut self) {
        self.slots.shrink_to_fit();
    }

    #[inline]
    fn index_of(&self, position: Position) -> Option<usize> {
        // Positions are consecutive unless something was dropped or acknowledged out of order.
        let guess = position.0.checked_sub(self.slots.front()?.position.0)? as usize;
        match self.slots.get(guess) {
            Some(slot) if slot.position == position => Some(guess),
            _ => self.slots.binary_search_by_key(&position, |slot| slot.position).ok(),
        }
    }
}

/// A place in the delivery sequence of a session.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Position(pub u64);

impl Position {
    const PACKET_IDS: u64 = u16::MAX as u64;

    #[inline]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    #[inline]
    pub fn packet_id(self) -> PacketId {
        PacketId::new((self.0 % Self::PACKET_IDS) as u16 + 1).expect("a remainder plus one")
    }

    /// Whether all positions from this one to `later` have distinct packet ids.
    #[inline]
    pub fn has_ids_up_to(self, later: Self) -> bool {
        later.0 - self.0 < Self::PACKET_IDS
    }

    /// The first position from this one on that has the packet id `id`.
    #[inline]
    pub fn first_using(self, id: PacketId) -> Self {
        let ahead = u64::from(id.get()) + Self::PACKET_IDS - u64::from(self.packet_id().get());
        Self(self.0 + ahead % Self::PACKET_IDS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(limit: u16, deliveries: &[(u64, Stage)]) -> SendWindow<u64> {
        let mut window = SendWindow::new(limit);
        for &(position, stage) in deliveries {
            window.insert(Position(position), QoS::ExactlyOnce, stage, position);
        }
        window
    }

    fn publish(position: u64, dup: bool) -> Option<Transmit<u64>> {
        Some(Transmit::Publish { position: Position(position), dup, item: position })
    }

    #[test]
    fn receive_maximum_holds_back_until_any_delivery_ends() {
        let mut window = window(2, &[(0, Stage::Unsent), (1, Stage::Unsent), (2, Stage::Unsent)]);
        assert_eq!(window.poll_transmit(), publish(0, false));
        assert_eq!(window.poll_transmit(), publish(1, false));
        assert_eq!(window.poll_transmit(), None);
        assert_eq!(window.unsent_from(), Position(2));
        assert_eq!(window.find(Position(2).packet_id()), None);

        window.remove(Position(1));
        assert_eq!(window.start(), Position(0));
        assert_eq!(window.poll_transmit(), publish(2, false));
    }

    #[test]
    fn a_packet_id_is_not_reused_while_its_last_use_is_open() {
        let mut window = window(9, &[(3, Stage::Unsent), (65_538, Stage::Unsent)]);
        assert_eq!(Position(3).packet_id(), Position(65_538).packet_id());
        assert_eq!(window.poll_transmit(), publish(3, false));
        assert_eq!(window.poll_transmit(), None);
        window.remove(Position(3));
        assert_eq!(window.poll_transmit(), publish(65_538, false));
    }

    #[test]
    fn a_delivery_skips_the_wait_only_if_it_is_next_and_fits() {
        let begin =
            |window: &mut SendWindow<u64>, at| window.try_begin(Position(at), QoS::AtLeastOnce);
        let mut window = window(2, &[(3, Stage::Unsent)]);
        assert!(!begin(&mut window, 4), "another waits");
        assert_eq!(window.poll_transmit(), publish(3, false));
        assert!(!begin(&mut window, 65_538), "its packet id is in use");
        assert!(begin(&mut window, 4));
        assert!(!begin(&mut window, 5), "the window is full");
        assert_eq!((window.poll_transmit(), window.unsent_from()), (None, Position(5)));
    }

    #[test]
    fn ids_are_found_across_the_wrap() {
        let positions = [65_533, 65_534, 65_535, 65_540];
        let window = window(9, &positions.map(|position| (position, Stage::Published)));
        for (position, id) in positions.into_iter().zip([65_534, 65_535, 1, 6]) {
            let found = window.find(PacketId::new(id).unwrap());
            assert_eq!(found.unwrap().0, Position(position));
        }
        assert_eq!(window.find(PacketId::new(2).unwrap()), None);
    }

    #[test]
    fn begun_deliveries_resume_first_and_where_they_stopped() {
        let mut window =
            window(9, &[(7, Stage::Unsent), (4, Stage::Released), (5, Stage::Published)]);
        assert_eq!(window.poll_transmit(), Some(Transmit::Release(Position(4).packet_id())));
        assert_eq!(window.poll_transmit(), publish(5, true));
        assert_eq!(window.poll_transmit(), publish(7, false));
    }
}
