//! Who is there, and at which address: SWIM, by `foca`. It never decides what a node may do.

use std::collections::BTreeMap;
use std::num::NonZero;

use bytes::Bytes;
use foca::{AccumulatingRuntime, Foca, NoCustomBroadcast, PeriodicParams, PostcardCodec, Timer};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use serde::{Deserialize, Serialize};

use crate::ids::{Address, NodeId, Uptime};
use crate::metadata::NodeEpoch;
use crate::settings::Settings;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Peer {
    pub(super) id: NodeId,
    pub(super) address: Address,
    /// SWIM never readmits a member that it has declared down, so that member returns with a later
    /// epoch.
    epoch: NodeEpoch,
}

impl foca::Identity for Peer {
    type Addr = NodeId;

    fn renew(&self) -> Option<Self> {
        Some(Self {
            epoch: NodeEpoch { rejoins: self.epoch.rejoins + 1, ..self.epoch },
            ..self.clone()
        })
    }

    fn addr(&self) -> NodeId {
        self.id
    }

    fn win_addr_conflict(&self, other: &Self) -> bool {
        self.epoch > other.epoch
    }
}

pub(super) struct Gossip {
    foca: Foca<Peer, PostcardCodec, Xoshiro256PlusPlus, NoCustomBroadcast>,
    runtime: AccumulatingRuntime<Peer>,
    /// By when they are due, and then by the order in which they were set.
    timers: BTreeMap<(Uptime, u64), Timer<Peer>>,
    timers_set: u64,
}

impl Gossip {
    pub(super) fn new(id: NodeId, starts: u32, settings: &Settings, seed: u64) -> Self {
        let period = settings.failure_timeout;
        let every = |periods| {
            Some(PeriodicParams { frequency: period * periods, num_members: NonZero::<usize>::MIN })
        };
        let config = foca::Config {
            probe_period: period,
            probe_rtt: period / 3,
            suspect_to_down_after: period * 2,
            remove_down_after: Some(period * 2400),
            notify_down_members: true,
            periodic_announce: every(10),
            periodic_announce_to_down_members: every(2),
            ..foca::Config::simple()
        };
        let me =
            Peer { id, address: settings.address.clone(), epoch: NodeEpoch { starts, rejoins: 0 } };
        let foca = Foca::new(me, config, Xoshiro256PlusPlus::seed_from_u64(seed), PostcardCodec);
        Self { foca, runtime: AccumulatingRuntime::new(), timers: BTreeMap::new(), timers_set: 0 }
    }

    /// Asks a node for the members that it knows, unless it is one of those already.
    pub(super) fn announce_to(&mut self, id: NodeId, address: &Address) {
        if self.peers().all(|peer| peer.id != id) {
            let peer = Peer { id, address: address.clone(), epoch: NodeEpoch::default() };
            log(self.foca.announce(peer, &mut self.runtime));
        }
    }

    pub(super) fn receive(&mut self, packet: &[u8]) {
        log(self.foca.handle_data(packet, &mut self.runtime));
    }

    /// Runs the timers that are due, and returns what is to be sent.
    pub(super) fn step(&mut self, now: Uptime) -> Vec<(Peer, Bytes)> {
        while let Some(timer) = self.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            log(self.foca.handle_timer(timer.remove(), &mut self.runtime));
        }
        while let Some((after, timer)) = self.runtime.to_schedule() {
            self.timers_set += 1;
            self.timers.insert((now + after, self.timers_set), timer);
        }
        while self.runtime.to_notify().is_some() {}
        std::iter::from_fn(|| self.runtime.to_send()).collect()
    }

    /// The other nodes that are up.
    pub(super) fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.foca.iter_members().map(foca::Member::id)
    }
}

/// These errors are about one stale packet or timer, and gossip goes on after them.
fn log(result: Result<(), foca::Error>) {
    if let Err(error) = result {
        tracing::debug!(%error, "gossip");
    }
}
