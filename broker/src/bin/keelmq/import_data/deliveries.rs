//! Puts the deliveries that Mosquitto has in flight to one client into the order of a KeelMQ queue.
//!
//! The client knows each by its packet id. Here that id follows from the position in the queue, so
//! each gets a position that has its id.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use keelmq_protocol::{Position, Stage};

use super::error::Place;
use super::record::{Delivery, Handshake};

/// No client has more in flight, short of some at QoS 0.
const MAX_LEN: usize = 2 << 16;

#[derive(Default)]
pub struct InFlight {
    begun: BTreeMap<Position, (Place, Stage, Delivery)>,
    /// Those that have no packet id of their own, and so follow the others.
    others: Vec<(Place, Delivery)>,
}

/// Where a delivery goes in the queue: at the end if this is `None`.
pub type Begun = Option<(Position, Stage)>;

impl InFlight {
    pub fn add(&mut self, place: Place, delivery: Delivery) {
        let (id, stage) = match delivery.handshake {
            Handshake::Published(id) => (id, Stage::Published),
            Handshake::Released(id) => (id, Stage::Released),
            Handshake::Queued | Handshake::None => return self.others.push((place, delivery)),
        };
        // Mosquitto counts its ids up, so the order changes only if they have come full circle.
        let first = self.begun.first_key_value().map(|(first, _)| *first).unwrap_or_default();
        match self.begun.entry(first.first_using(id)) {
            Entry::Vacant(free) => _ = free.insert((place, stage, delivery)),
            Entry::Occupied(_) => self.others.push((place, delivery)),
        }
    }

    pub fn is_full(&self) -> bool {
        self.begun.len() + self.others.len() >= MAX_LEN
    }

    pub fn into_queue(self) -> impl Iterator<Item = (Place, Begun, Delivery)> {
        let begun =
            self.begun.into_iter().map(|(at, (place, stage, it))| (place, Some((at, stage)), it));
        begun.chain(self.others.into_iter().map(|(place, delivery)| (place, None, delivery)))
    }
}
