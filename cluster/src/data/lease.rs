//! All that lasts for one lease of this node: its proposer, its clients of the shards, and its
//! channels to the peers.

use std::collections::BTreeSet;

use keelmq_storage::StoreError;
use keelmq_storage::cluster::NodeHost;
use keelmq_storage::ids::{Incarnation, LiveIncarnations, ShardId};
use keelmq_storage::message::Message;
use keelmq_storage::notice::NoticeSink;
use keelmq_storage::policy::{Declaration, Declarer};
use keelmq_storage::proposer::{Output, Proposer};
use keelmq_storage::request::Request;
use keelmq_storage::route::Relay;

use super::barrier::Barriers;
use super::fence::Fence;
use super::message::{LeaderRequest, PeerMessage, RouteMessage};
use super::peers::PeerChannels;
use super::routes::RouteTable;
use super::shard::Shard;
use super::shard_client::ShardClient;
use crate::ids::NodeId;
use crate::metadata::{ClusterMetadata, Standing};

pub(super) struct LeaseState {
    pub(super) proposer: Proposer,
    pub(super) channels: PeerChannels,
    shard_clients: Vec<ShardClient>,
    barriers: Barriers,
    /// The peers that have not sent their first digest.
    awaiting_digest: BTreeSet<Incarnation>,
    fence: Fence,
    /// For each shard, the number of the last outbox entry that it has relayed to this node.
    relayed: Vec<u64>,
    is_replicated: bool,
    /// Set once the routes are complete. They then stay so, since every SUBACK waits for this node.
    pub(super) is_serving: bool,
}

/// The parts of a node that outlast a lease.
pub(super) struct NodeState<'a, H> {
    pub(super) shards: &'a mut [Shard],
    pub(super) routes: &'a mut RouteTable,
    pub(super) host: &'a mut H,
}

impl LeaseState {
    pub(super) fn new(incarnation: Incarnation, shards: u8) -> Self {
        Self {
            proposer: Proposer::new(incarnation, shards),
            channels: PeerChannels::new(incarnation),
            shard_clients: ShardId::all(shards).map(ShardClient::new).collect(),
            barriers: Barriers::default(),
            awaiting_digest: BTreeSet::new(),
            fence: Fence::default(),
            relayed: vec![0; shards.into()],
            is_replicated: false,
            is_serving: false,
        }
    }

    /// Declares this node's config at the start of the lease, and whenever a member has come or
    /// gone. The first declaration precedes the fence, so the node's streams exist before it
    /// serves.
    pub(super) fn declare(
        &mut self,
        id: NodeId,
        metadata: &ClusterMetadata,
        declaration: &Declaration,
    ) {
        let members = metadata.members.iter().filter(|(_, it)| it.standing != Standing::Removed);
        let members = Vec::from_iter(members.map(|(member, _)| member.0));
        if members != self.proposer.declarer().members {
            let declarer = Declarer { node: id.0, members, version: metadata.version };
            self.proposer.declare(declarer, declaration, |_, _| false);
        }
    }

    /// Opens and closes channels to match the leases in `metadata`.
    pub(super) fn on_metadata(
        &mut self,
        metadata: &ClusterMetadata,
        node: &mut NodeState<'_, impl NodeHost>,
    ) {
        self.is_replicated = metadata.replicas > 1;
        self.on_incarnations(&metadata.live_incarnations(), node);
        let incarnation = self.channels.incarnation;
        let is_new = |peer: Incarnation| {
            peer != incarnation
                && self.channels.node_of(peer).is_none()
                && !self.fence.live().has_ended(peer)
        };
        let new: Vec<_> =
            metadata.leases().filter(|(_, lease)| is_new(lease.incarnation)).collect();
        for (id, lease) in new {
            self.connect(lease.incarnation, id, node);
        }
    }

    /// Opens a channel to a new peer, and tells it the live incarnations, the versions of the
    /// routes, and which shards this node leads.
    fn connect(&mut self, peer: Incarnation, id: NodeId, node: &NodeState<'_, impl NodeHost>) {
        let channels = &mut self.channels;
        channels.open(peer, id);
        channels.send(peer, PeerMessage::Incarnations(self.fence.live().clone()));
        self.awaiting_digest.insert(peer);
        let digest = node.routes.digest(channels.incarnation);
        channels.send(peer, PeerMessage::Routes(RouteMessage::Digest(digest)));
        for shard in node.shards.iter() {
            if let Some(leader) = &shard.leader {
                channels.send(peer, PeerMessage::NewLeader(shard.id(), leader.term));
            }
        }
    }

    /// A shard's log may hold a newer list of incarnations than this node has received.
    pub(super) fn learn_from_shards(&mut self, node: &mut NodeState<'_, impl NodeHost>) {
        let logged = node.shards.iter().map(|shard| shard.replica.live_incarnations());
        let newer = logged.filter(|live| live.version > self.fence.live().version);
        if let Some(newest) = newer.max_by_key(|live| live.version).cloned() {
            self.on_incarnations(&newest, node);
        }
    }

    /// Closes the channels of the incarnations that have ended, and tells the peers and the shards
    /// before anything else. So when a client reconnects here, no write that its lost node still
    /// had in flight can land after the client's next one.
    fn on_incarnations(
        &mut self,
        live: &LiveIncarnations,
        node: &mut NodeState<'_, impl NodeHost>,
    ) {
        if live.version <= self.fence.live().version {
            return;
        }

        let gone = Vec::from_iter(self.channels.peers().filter(|peer| live.has_ended(*peer)));
        gone.into_iter().for_each(|peer| self.forget(peer, node));
        self.channels.send_to_peers(&PeerMessage::Incarnations(live.clone()));
        self.fence.propose(live, node.shards.iter().map(Shard::id), &mut self.proposer);
    }

    #[inline]
    fn deliver(&mut self, message: &Message, relay: Relay, host: &mut impl NodeHost) {
        if let Some((shard, number)) = relay.outbox_entry {
            let last = &mut self.relayed[shard.index()];
            if number <= *last {
                return;
            }
            *last = number;
        }
        host.deliver(message, relay);
    }

    fn forget(&mut self, gone: Incarnation, node: &mut NodeState<'_, impl NodeHost>) {
        self.channels.close(gone);
        self.barriers.forget(gone);
        self.awaiting_digest.remove(&gone);
        self.shard_clients.iter_mut().for_each(|client| client.forget(gone));
        node.routes.forget(gone, node.host);
        node.shards.iter_mut().for_each(|shard| shard.forget(gone));
    }

    /// Nothing that is under way will be answered, so all connections have to go.
    pub(super) fn end(mut self, node: &mut NodeState<'_, impl NodeHost>) {
        node.host.close_connections();
        Vec::from_iter(self.channels.peers()).into_iter().for_each(|peer| self.forget(peer, node));
        node.routes.forget(self.channels.incarnation, node.host);
        node.shards.iter_mut().for_each(Shard::resign);
        self.proposer.abandon(node.host);
    }

    /// Whether this node holds every route that any SUBACK has promised.
    ///
    /// A peer that had not seen this lease did not include this node in its barriers, and its first
    /// digest covers those routes. If it died before sending that, the routes are in the shards,
    /// which announce them before they apply the fence.
    pub(super) fn has_all_routes(&self, routes: &RouteTable) -> bool {
        self.awaiting_digest.is_empty()
            && self.fence.is_applied(&self.proposer)
            && routes.is_current()
    }

    /// Handles peer messages and the proposer's outputs until there are none.
    pub(super) fn run_until_idle(
        &mut self,
        node: &mut NodeState<'_, impl NodeHost>,
    ) -> Result<(), StoreError> {
        loop {
            while let Some((from, message)) = self.channels.next_message() {
                self.on_message(from, message, node)?;
            }
            for wait in self.channels.finished_waits.drain(..) {
                self.proposer.finish(wait, node.host);
            }
            let mut had_outputs = false;
            while let Some(output) = self.proposer.take_output() {
                self.on_output(output, node);
                had_outputs = true;
            }
            node.routes.pull(&mut self.channels);
            let Self { proposer, channels, shard_clients, barriers, fence, is_replicated, .. } =
                self;
            // The outboxes may hold retained updates from an ended incarnation, so a flush waits
            // for the fence to settle. It does not if shards have one replica and one is down: that
            // may last long, and must not stop all reads of the others.
            barriers.advance(node.routes, channels, || {
                fence.is_settled(proposer)
                    || (!*is_replicated && shard_clients.iter().any(ShardClient::is_down))
            });
            if !had_outputs && !self.channels.has_work() {
                return Ok(());
            }
        }
    }

    /// Refuses a request that needs a shard that is down, so that the retries of clients do not
    /// pile up here.
    #[inline]
    pub(super) fn can_take(&self, request: &Request) -> bool {
        let is_down = |shard: ShardId| self.shard_clients[shard.index()].is_down();
        self.is_serving && !self.proposer.needed_by(request).iter().any(is_down)
    }

    pub(super) fn tick(&mut self) {
        self.channels.tick();
        self.shard_clients.iter_mut().for_each(ShardClient::tick);
    }

    pub(super) fn send_batches(&mut self) {
        for batch in self.proposer.take_batches() {
            self.shard_clients[batch.shard.index()].send_batch(&batch, &mut self.channels);
        }
    }

    #[inline]
    fn on_message(
        &mut self,
        from: Incarnation,
        message: PeerMessage,
        node: &mut NodeState<'_, impl NodeHost>,
    ) -> Result<(), StoreError> {
        let Self { proposer, channels, shard_clients, barriers, .. } = self;
        match message {
            PeerMessage::NewLeader(shard, term) => {
                shard_clients[shard.index()].follow(from, term, proposer, channels)
            }
            PeerMessage::ToLeader(shard, term, request) => {
                let Shard { leader, replica, .. } = &mut node.shards[shard.index()];
                if let Some(leader) = leader.as_mut().filter(|leader| leader.term == term) {
                    leader.on_request(from, request, replica, channels)?;
                }
            }
            PeerMessage::FromLeader(shard, term, notice) => {
                if shard_clients[shard.index()].accept(from, term, &notice) {
                    proposer.on_notice(shard, notice, node.host);
                }
            }
            PeerMessage::Relay(message, relay) => self.deliver(&message, relay, node.host),
            PeerMessage::Incarnations(live) => self.on_incarnations(&live, node),
            PeerMessage::Routes(message) => {
                // A peer's first route message is its digest.
                self.awaiting_digest.remove(&from);
                node.routes.on_message(from, message, channels, node.host);
            }
            PeerMessage::RouteBarrier(number, digest) => {
                node.routes.on_digest(from, &digest);
                barriers.on_route_barrier(from, number, digest);
            }
            PeerMessage::FlushBarrier(number, queues) => {
                proposer.flush_retained(queues, barriers.on_flush_barrier(from, number), node.host);
            }
            PeerMessage::BarrierDone(number) => barriers.on_done(from, number),
            PeerMessage::Snapshot(shard, number, step) => {
                node.shards[shard.index()].on_transfer_step(from, number, step, channels)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn on_output(&mut self, output: Output, node: &mut NodeState<'_, impl NodeHost>) {
        let Self { proposer, channels, shard_clients, barriers, .. } = self;
        match output {
            Output::Ask(shard, id) => {
                let ask = proposer.query(id).map(|query| LeaderRequest::Ask(id, query.clone()));
                ask.into_iter().for_each(|ask| shard_clients[shard.index()].send(ask, channels));
            }
            Output::Done(shard, task) => {
                let Shard { leader, replica, .. } = &mut node.shards[shard.index()];
                for (incarnation, notice) in replica.on_done(task, proposer) {
                    if let Some(leader) = leader {
                        leader.sink(channels).send(incarnation, notice);
                    }
                }
            }
            Output::Relay(message, relay, wait) if relay.to == channels.incarnation => {
                channels.finished_waits.push(wait);
                self.deliver(&message, relay, node.host);
            }
            Output::Relay(message, relay, wait) => {
                channels.send_awaited(relay.to, PeerMessage::Relay(message, relay), Some(wait));
            }
            Output::Announce(wait) => {
                node.routes.publish_own(node.host.take_route_updates(), Some(channels));
                barriers.await_routes(wait);
            }
            Output::FlushPeers(queues, wait) => barriers.await_flush(queues, wait),
            Output::Flushed(token) => barriers.on_flushed(token, channels),
        }
    }
}
