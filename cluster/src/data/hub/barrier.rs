//! Barriers: waits until every other node has done something, or has lost its lease.
//!
//! A *route barrier* holds a SUBACK until all nodes have the new route. A *flush barrier* holds a
//! read until the writes that all nodes have accepted are applied.
//!
//! All requests of one step share a barrier. A node that gets its lease later is not asked, because
//! it fetches everyone's routes before it serves.

use std::collections::BTreeMap;

use keelmq_storage::ids::Incarnation;
use keelmq_storage::store::{Completion, FlushScope, Flushes};

use super::peers::PeerChannels;
use super::routes::RouteTable;
use crate::data::message::{Digest, PeerMessage};

#[derive(Default)]
pub(super) struct Barriers {
    /// What waits for the next barrier of each kind.
    next_route_waits: Vec<Completion>,
    next_flushes: Flushes<Completion>,
    /// By number.
    in_progress: BTreeMap<u64, Barrier>,
    last: u64,
    /// The barriers of peers, which wait for this node's routes.
    peer_route_barriers: Vec<(Incarnation, u64, Digest)>,
}

struct Barrier {
    /// The peers that have yet to answer.
    awaited: Vec<Incarnation>,
    _waits: Vec<Completion>,
    /// `None` for a route barrier.
    flush: Option<FlushScope>,
}

impl Barriers {
    /// Drops `wait` once every peer holds the routes that this node holds.
    pub(super) fn await_routes(&mut self, wait: Completion) {
        self.next_route_waits.push(wait);
    }

    /// Drops `wait` once every peer has flushed its retained updates.
    pub(super) fn await_flush(&mut self, scope: FlushScope, wait: Completion) {
        self.next_flushes.add(scope, wait);
    }

    /// Begins, answers and completes the barriers that are ready. No peer answers for an ended
    /// incarnation, so a flush barrier also waits until `settled` says that its writes have all
    /// been applied.
    pub(super) fn advance(
        &mut self,
        routes: &RouteTable,
        channels: &mut PeerChannels,
        settled: impl Fn(FlushScope) -> bool,
    ) {
        // The digest must cover the new route, which this node may know of but not hold yet.
        if !self.next_route_waits.is_empty() && routes.is_current() {
            let (waits, digest) =
                (std::mem::take(&mut self.next_route_waits), routes.digest(channels.incarnation));
            self.begin(waits, |number| PeerMessage::RouteBarrier(number, digest), channels);
        }
        for (scope, waits) in self.next_flushes.take() {
            self.begin(waits, |number| PeerMessage::FlushBarrier(number, scope), channels);
        }
        for (asker, number, _) in self.peer_route_barriers.extract_if(.., |it| routes.holds(&it.2))
        {
            channels.send(asker, PeerMessage::BarrierDone(number));
        }
        let is_complete = |it: &Barrier| it.awaited.is_empty() && it.flush.is_none_or(&settled);
        self.in_progress.retain(|_, barrier| !is_complete(barrier));
    }

    fn begin(
        &mut self,
        waits: Vec<Completion>,
        message: impl FnOnce(u64) -> PeerMessage,
        channels: &mut PeerChannels,
    ) {
        self.last += 1;
        let message = message(self.last);
        channels.send_to_peers(&message);
        let flush =
            if let PeerMessage::FlushBarrier(_, scope) = message { Some(scope) } else { None };
        let awaited = channels.peers().collect();
        self.in_progress.insert(self.last, Barrier { awaited, _waits: waits, flush });
    }

    pub(super) fn on_done(&mut self, from: Incarnation, number: u64) {
        if let Some(Barrier { awaited, .. }) = self.in_progress.get_mut(&number) {
            awaited.retain(|incarnation| *incarnation != from);
        }
    }

    pub(super) fn on_route_barrier(&mut self, asker: Incarnation, number: u64, digest: Digest) {
        self.peer_route_barriers.push((asker, number, digest));
    }

    pub(super) fn forget(&mut self, gone: Incarnation) {
        self.in_progress.values_mut().for_each(|barrier| barrier.awaited.retain(|it| *it != gone));
        self.peer_route_barriers.retain(|(asker, ..)| *asker != gone);
    }
}
