//! What a connection id says about where the connection is.

use keelmq_storage::ids::ConnectionId;

/// The parts of a connection id: its worker (8 bits), its slot in that worker's table (28), a
/// generation (27), and whether it is an internal client (1).
pub trait Location {
    fn slot(self) -> usize;
    fn is_internal(&self) -> bool;
}

const FIELD_BITS: u32 = 28;
const FIELD_MASK: u64 = (1 << FIELD_BITS) - 1;

/// The id of a new connection. See [`Location`].
pub(crate) fn connection_id(
    worker: usize,
    slot: usize,
    generation: u32,
    is_internal: bool,
) -> ConnectionId {
    let place = (worker as u64) << FIELD_BITS | slot as u64;
    let serial = u64::from(generation) << 1 | u64::from(is_internal);
    ConnectionId(place << FIELD_BITS | serial & FIELD_MASK)
}

impl Location for ConnectionId {
    #[inline]
    fn slot(self) -> usize {
        (self.0 >> FIELD_BITS & FIELD_MASK) as usize
    }

    fn is_internal(&self) -> bool {
        self.0 & 1 == 1
    }
}
