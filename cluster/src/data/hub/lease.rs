//! All of the hub that lasts for one lease of this node: its channels, its barriers, and what it
//! knows of the other incarnations.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use keelmq_storage::cluster::{Loads, NodeHost, PeerRequest};
use keelmq_storage::encoding::Encoded;
use keelmq_storage::ids::{Incarnation, LiveIncarnations};
use keelmq_storage::message::Message;
use keelmq_storage::route::Relay;
use keelmq_storage::store::{Completion, FlushScope, Store};

use super::barrier::Barriers;
use super::peers::PeerChannels;
use super::routes::RouteTable;
use crate::data::exchange::{Exchange, HubInput, LaneProgress, LeasedInput, PeerInput};
use crate::data::message::{PeerMessage, RouteMessage, RouteSource};
use crate::metadata::ClusterMetadata;

pub(super) struct LeaseState {
    pub(super) channels: PeerChannels,
    barriers: Barriers,
    /// The peers that have not sent their first digest.
    awaiting_digest: BTreeSet<Incarnation>,
    live: LiveIncarnations,
    /// By lane.
    progress: Vec<LaneProgress>,
    /// For each shard, the number of the last outbox entry that it has relayed to this node.
    relayed: [u64; 64],
    /// The latest version of `live` at which a serving peer has vouched for its routes, and the last
    /// at which this node has done so.
    vouched_for: u64,
    vouched_at: u64,
    /// Set once the routes are complete. They then stay so, since every SUBACK waits for this node.
    pub(super) is_serving: bool,
}

/// The parts of the hub that outlast a lease.
pub(super) struct NodeState {
    pub(super) store: Store,
    pub(super) exchange: Arc<Exchange>,
    pub(super) host: Arc<dyn NodeHost>,
    pub(super) routes: RouteTable,
    /// When the hub's step began.
    pub(super) now: Duration,
    /// By lane: what has yet to be posted to it.
    pub(super) for_lanes: Vec<Vec<PeerInput>>,
}

impl LeaseState {
    pub(super) fn new(incarnation: Incarnation, lanes: usize) -> Self {
        Self {
            channels: PeerChannels::new(incarnation),
            barriers: Barriers::default(),
            awaiting_digest: BTreeSet::new(),
            live: LiveIncarnations::default(),
            progress: vec![LaneProgress::default(); lanes],
            relayed: [0; 64],
            vouched_for: 0,
            vouched_at: 0,
            is_serving: false,
        }
    }

    pub(super) fn live(&self) -> &LiveIncarnations {
        &self.live
    }

    /// Opens and closes channels to match the leases in `metadata`. A new peer is told the live
    /// incarnations, the tenants' loads and the versions of the routes.
    pub(super) fn on_metadata(&mut self, metadata: &ClusterMetadata, node: &mut NodeState) {
        self.on_incarnations(&metadata.live_incarnations(), node);
        let channels = &mut self.channels;
        for (id, peer) in metadata.leases().map(|(id, lease)| (id, lease.incarnation)) {
            if peer != channels.incarnation && !channels.is_open(peer) && !self.live.has_ended(peer)
            {
                channels.open(peer, id);
                channels.send(peer, PeerMessage::Incarnations(self.live.clone()));
                channels.send(peer, PeerMessage::TenantLoads(node.host.tenant_loads(Loads::All)));
                self.awaiting_digest.insert(peer);
                self.vouched_at = 0;
                let digest = node.routes.digest(channels.incarnation);
                channels.send(peer, PeerMessage::Routes(RouteMessage::Digest(digest)));
            }
        }
    }

    /// Closes the channels of the incarnations that have ended, and tells the lanes and the peers
    /// before anything else. The lanes then fence their shards. So when a client reconnects here, no
    /// write that its lost node still had in flight can land after the client's next one.
    fn on_incarnations(&mut self, live: &LiveIncarnations, node: &mut NodeState) {
        if live.version <= self.live.version {
            return;
        }
        self.live = live.clone();
        node.exchange.edit_view(|view| {
            if view.incarnation == Some(self.channels.incarnation) {
                view.live = live.clone();
                view.peers.retain(|peer, _| !live.has_ended(*peer));
            }
        });
        let gone = Vec::from_iter(self.channels.peers().filter(|peer| live.has_ended(*peer)));
        gone.into_iter().for_each(|peer| self.forget(peer, node));
        self.channels.send_to_peers(&PeerMessage::Incarnations(live.clone()));
    }

    fn forget(&mut self, gone: Incarnation, node: &mut NodeState) {
        self.channels.close(gone);
        self.barriers.forget(gone);
        self.awaiting_digest.remove(&gone);
        node.routes.forget(gone);
        node.host.forget_tenant_loads(gone);
    }

    /// Tells the peers what has changed of the tenants' connections and publishes.
    pub(super) fn publish_loads(&mut self, host: &dyn NodeHost) {
        let loads = host.tenant_loads(Loads::Changed);
        if !loads.is_empty() {
            self.channels.send_to_peers(&PeerMessage::TenantLoads(loads));
        }
    }

    /// The proposers must have been told, or they would take what this drops for done.
    pub(super) fn end(mut self, node: &mut NodeState) {
        Vec::from_iter(self.channels.peers()).into_iter().for_each(|peer| self.forget(peer, node));
        node.routes.forget(self.channels.incarnation);
    }

    /// Whether this node holds every route that any SUBACK has promised.
    ///
    /// A peer that had not seen this lease did not include this node in its barriers, and its first
    /// digest covers those routes. If it died before sending that, the routes are in the shards,
    /// which announce them before they apply the fence. Those of a shard that is down can come only
    /// from a peer that is serving.
    pub(super) fn has_all_routes(&self, routes: &RouteTable) -> bool {
        let is_fenced = self.progress.iter().all(|lane| lane.applied == Some(self.live.version));
        let has_down_shard = self.progress.iter().any(|lane| lane.has_down_shard);
        self.awaiting_digest.is_empty()
            && is_fenced
            && (!has_down_shard || self.vouched_for >= self.live.version)
            && routes.is_current()
    }

    /// Tells the peers, whenever they have changed, that this node's routes are complete.
    fn vouch(&mut self, routes: &RouteTable) {
        if self.is_serving && self.vouched_at < self.live.version && routes.is_current() {
            self.vouched_at = self.live.version;
            let digest = RouteMessage::Digest(routes.digest(self.channels.incarnation));
            self.channels.send_to_peers(&PeerMessage::Routes(digest));
            self.channels.send_to_peers(&PeerMessage::HasAllRoutes(self.live.version));
        }
    }

    pub(super) fn on_input(&mut self, input: LeasedInput, node: &mut NodeState) {
        match input {
            LeasedInput::Request(PeerRequest::Relay(to, relays, _done))
                if to == self.channels.incarnation =>
            {
                self.deliver(&relays, node);
            }
            LeasedInput::Request(PeerRequest::Relay(to, relays, done)) => {
                self.channels.send_awaited(to, &PeerMessage::Relay(relays), done);
            }
            LeasedInput::Request(PeerRequest::Announce(done)) => {
                node.routes.publish_own(node.host.take_route_updates(), Some(&mut self.channels));
                self.publish_loads(&*node.host);
                self.barriers.await_routes(done);
            }
            LeasedInput::Request(PeerRequest::FlushRetained(scope, done)) => {
                self.barriers.await_flush(scope, done);
            }
            LeasedInput::Send(to, message) => self.channels.send(to, message),
            LeasedInput::Broadcast(message) => self.channels.send_to_all(message),
            LeasedInput::ShardRoutes(shard, version, routes) => {
                node.routes.replace(RouteSource::Shard(shard), version, routes, &*node.host);
            }
            LeasedInput::Catalog(version, whole) => {
                node.routes.update_catalog(version, whole, &*node.host);
            }
            LeasedInput::Learn(live) => self.on_incarnations(&live, node),
            LeasedInput::Progress(lane, progress) => self.progress[lane] = progress,
        }
        self.handle_messages(node);
    }

    pub(super) fn handle_messages(&mut self, node: &mut NodeState) {
        while let Some((from, message)) = self.channels.next_message() {
            self.on_message(from, message, node);
        }
    }

    /// Asks for the routes that are missing, and moves the barriers on.
    pub(super) fn advance(&mut self, node: &mut NodeState) {
        loop {
            self.handle_messages(node);
            node.routes.pull(&mut self.channels);
            self.vouch(&node.routes);
            // The outboxes may hold retained updates from an ended incarnation, so a flush waits
            // for the fence to settle.
            let version = Some(self.live.version);
            self.barriers.advance(&node.routes, &mut self.channels, |scope| {
                self.progress.iter().all(|lane| {
                    lane.settled == version
                        || (!scope.skipped.is_empty() && lane.settled_where_up == version)
                })
            });
            if !self.channels.has_messages() {
                return;
            }
        }
    }

    #[inline]
    fn on_message(&mut self, from: Incarnation, message: PeerMessage, node: &mut NodeState) {
        match message {
            PeerMessage::Shard(shard, traffic) => {
                let input =
                    PeerInput::Channel { from, to: self.channels.incarnation, shard, traffic };
                node.for_lanes[node.store.lane_of(shard)].push(input);
            }
            PeerMessage::Relay(relays) => self.deliver(&relays, node),
            PeerMessage::Incarnations(live) => self.on_incarnations(&live, node),
            PeerMessage::Routes(message) => {
                // A peer's first route message is its digest.
                self.awaiting_digest.remove(&from);
                node.routes.on_message(from, message, &mut self.channels, &*node.host);
            }
            PeerMessage::RouteBarrier(number, digest) => {
                node.routes.on_digest(from, &digest);
                self.barriers.on_route_barrier(from, number, digest);
            }
            PeerMessage::FlushBarrier(number, scope) => self.flush_for(from, number, scope, node),
            PeerMessage::HasAllRoutes(version) => self.vouched_for = self.vouched_for.max(version),
            PeerMessage::TenantLoads(loads) => node.host.set_tenant_loads(from, loads, node.now),
            PeerMessage::BarrierDone(number) => self.barriers.on_done(from, number),
        }
    }

    /// The answer goes through the hub's inbox, behind the relays that the proposers have posted.
    fn flush_for(&self, asker: Incarnation, number: u64, scope: FlushScope, node: &NodeState) {
        let (incarnation, exchange) = (self.channels.incarnation, node.exchange.clone());
        let done = Completion::new(move || {
            let answer = LeasedInput::Send(asker, PeerMessage::BarrierDone(number));
            exchange.hub.send(HubInput::Leased(incarnation, answer));
        });
        node.store.flush_retained(incarnation, None, scope, &done);
    }

    /// The next leader of a shard may repeat a relay from its outbox.
    fn deliver(&mut self, relays: &Encoded, node: &NodeState) {
        let decoded = relays.decode::<(Message, Relay)>();
        let mut relays =
            decoded.inspect_err(|error| tracing::error!(%error, "bad relay")).unwrap_or_default();
        relays.retain(|(_, relay)| {
            let Some((shard, number)) = relay.outbox_entry else { return true };
            let last = &mut self.relayed[shard.index()];
            number > std::mem::replace(last, number.max(*last))
        });
        node.host.deliver(relays);
    }
}
