//! All that lasts for one lease: the desk, its lanes to the shards, and the channels to the peers.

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

use super::lane::Lane;
use super::letter::{self, Letter};
use super::post::Post;
use super::rounds::Rounds;
use super::routes::{RouteNews, RouteTable};
use super::shard::Shard;
use crate::NodeId;
use crate::roster::{Roster, Standing};

pub(super) struct Tenancy {
    pub(super) proposer: Proposer,
    pub(super) post: Post,
    lanes: Vec<Lane>,
    rounds: Rounds,
    /// The peers that have not sent their first digest.
    strangers: BTreeSet<Incarnation>,
    /// The latest list of origins, from the roster or from a peer that had it first.
    members: LiveIncarnations,
    /// The last parcel that each shard's outbox has relayed to this node.
    relayed: Vec<u64>,
    /// The batch that told each shard of the latest members.
    fences: Vec<u64>,
    is_replicated: bool,
    /// Set once the routes are complete. They then stay so, since every SUBACK waits for this node.
    pub(super) is_serving: bool,
}

/// The parts of a node that outlast a lease.
pub(super) struct Lasting<'a, H> {
    pub(super) shards: &'a mut [Shard],
    pub(super) routes: &'a mut RouteTable,
    pub(super) host: &'a mut H,
}

impl Tenancy {
    pub(super) fn new(origin: Incarnation, shards: u8) -> Self {
        Self {
            proposer: Proposer::new(origin, shards),
            post: Post::new(origin),
            lanes: ShardId::all(shards).map(Lane::new).collect(),
            rounds: Rounds::default(),
            strangers: BTreeSet::new(),
            members: LiveIncarnations::default(),
            relayed: vec![0; shards.into()],
            fences: Vec::new(),
            is_replicated: false,
            is_serving: false,
        }
    }

    /// Declares this node's config at the start of the lease, and whenever a member has come or
    /// gone. The first goes ahead of the fence, so the node's streams record before it serves.
    pub(super) fn declare(&mut self, id: NodeId, roster: &Roster, declaration: &Declaration) {
        let members = roster.members.iter().filter(|(_, it)| it.standing != Standing::Removed);
        let members = Vec::from_iter(members.map(|(member, _)| member.0));
        if members != self.proposer.declarer().members {
            let declarer = Declarer { node: id.0, members, version: roster.version };
            self.proposer.declare(declarer, declaration, |_, _| false);
        }
    }

    /// Opens and closes channels to match the leases in `roster`.
    pub(super) fn follow(&mut self, roster: &Roster, node: &mut Lasting<'_, impl NodeHost>) {
        self.is_replicated = roster.replicas > 1;
        self.learn(&roster.origins(), node);
        let origin = self.post.origin;
        let is_new = |peer: Incarnation| {
            peer != origin && self.post.node_of(peer).is_none() && !self.members.has_ended(peer)
        };
        let new: Vec<_> = roster.leases().filter(|(_, lease)| is_new(lease.origin)).collect();
        for (id, lease) in new {
            self.post.open(lease.origin, id);
            self.post.send(lease.origin, Letter::Members(self.members.clone()));
            self.strangers.insert(lease.origin);
            self.post
                .send(lease.origin, Letter::Routes(RouteNews::Digest(node.routes.digest(origin))));
            for shard in node.shards.iter() {
                let leads =
                    shard.office.iter().map(|office| Letter::Leads(shard.id(), office.term));
                leads.for_each(|letter| self.post.send(lease.origin, letter));
            }
        }
    }

    /// A new leader may find in its log what nobody has told it yet.
    pub(super) fn learn_from_shards(&mut self, node: &mut Lasting<'_, impl NodeHost>) {
        let logged = node.shards.iter().map(|shard| shard.replica.live_incarnations());
        let newer = logged.filter(|members| members.version > self.members.version);
        if let Some(newest) = newer.max_by_key(|members| members.version).cloned() {
            self.learn(&newest, node);
        }
    }

    /// Takes nothing more from the origins that have ended, and tells the peers and the shards
    /// before anything else. So once a client has been let in anew, what its lost node had under
    /// way cannot land behind what it sends next.
    fn learn(&mut self, members: &LiveIncarnations, node: &mut Lasting<'_, impl NodeHost>) {
        if members.version <= self.members.version {
            return;
        }
        self.members = members.clone();
        let gone = Vec::from_iter(self.post.peers().filter(|peer| members.has_ended(*peer)));
        gone.into_iter().for_each(|peer| self.forget(peer, node));
        self.post.send_to_peers(&Letter::Members(members.clone()));
        self.proposer.fence(members);
        self.fences =
            node.shards.iter().map(|shard| self.proposer.latest_batch(shard.id())).collect();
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

    fn forget(&mut self, gone: Incarnation, node: &mut Lasting<'_, impl NodeHost>) {
        self.post.close(gone);
        self.rounds.forget(gone);
        self.strangers.remove(&gone);
        self.lanes.iter_mut().for_each(|lane| lane.forget(gone));
        node.routes.forget(gone, node.host);
        for shard in node.shards.iter_mut() {
            shard.office.iter_mut().for_each(|office| office.forget(gone));
            shard.forget_copies_with(gone);
        }
    }

    /// Nothing that is under way will be answered, so all connections have to go.
    pub(super) fn end(mut self, node: &mut Lasting<'_, impl NodeHost>) {
        node.host.close_connections();
        Vec::from_iter(self.post.peers()).into_iter().for_each(|peer| self.forget(peer, node));
        node.routes.forget(self.post.origin, node.host);
        node.shards.iter_mut().for_each(Shard::resign);
        self.proposer.abandon(node.host);
    }

    /// Whether this node holds every route that any SUBACK has promised.
    ///
    /// A peer that had not seen this lease did not wait for it. Its first digest covers those
    /// routes. If it died before, they are in the shards, which tell of them before the fence.
    pub(super) fn has_all_routes(&self, routes: &RouteTable) -> bool {
        let is_applied =
            |(shard, fence): (u8, &u64)| self.proposer.applied_batch(ShardId(shard)) >= *fence;
        self.strangers.is_empty() && (0..).zip(&self.fences).all(is_applied) && routes.is_current()
    }

    /// Handles letters and errands until there are none.
    pub(super) fn work(&mut self, node: &mut Lasting<'_, impl NodeHost>) -> Result<(), StoreError> {
        loop {
            while let Some((from, letter)) = self.post.next_letter() {
                self.read(from, letter, node)?;
            }
            for part in self.post.finished.drain(..) {
                self.proposer.finish(part, node.host);
            }
            let mut had_errands = false;
            while let Some(errand) = self.proposer.take_output() {
                self.run(errand, node);
                had_errands = true;
            }
            node.routes.pull(&mut self.post);
            let Self { proposer, post, lanes, rounds, fences, is_replicated, .. } = self;
            // The outboxes may hold retained updates that an ended origin has routed. A shard with
            // one copy may stay down for long, and must not stop all reading of the others.
            let is_settled =
                |(shard, fence): (u8, &u64)| proposer.settled_batch(ShardId(shard)) >= *fence;
            rounds.advance(node.routes, post, || {
                (0..).zip(&*fences).all(is_settled)
                    || (!*is_replicated && lanes.iter().any(Lane::is_down))
            });
            if !had_errands && !self.post.has_work() {
                return Ok(());
            }
        }
    }

    /// Clients that keep trying to reach a shard that is down must not pile up here.
    #[inline]
    pub(super) fn can_take(&self, request: &Request) -> bool {
        let is_down = |shard: ShardId| self.lanes[shard.index()].is_down();
        self.is_serving && !self.proposer.needed_by(request).iter().any(is_down)
    }

    pub(super) fn tick(&mut self) {
        self.post.tick();
        self.lanes.iter_mut().for_each(Lane::tick);
    }

    pub(super) fn send_batches(&mut self) {
        for batch in self.proposer.take_batches() {
            self.lanes[batch.shard.index()].send_batch(&batch, &mut self.post);
        }
    }

    #[inline]
    fn read(
        &mut self,
        from: Incarnation,
        letter: Letter,
        node: &mut Lasting<'_, impl NodeHost>,
    ) -> Result<(), StoreError> {
        let Self { proposer, post, lanes, rounds, .. } = self;
        match letter {
            Letter::Leads(shard, term) => lanes[shard.index()].follow(from, term, proposer, post),
            Letter::ToLeader(shard, term, errand) => {
                let Shard { office, replica, .. } = &mut node.shards[shard.index()];
                if let Some(office) = office.as_mut().filter(|office| office.term == term) {
                    office.hear(from, errand, replica, post)?;
                }
            }
            Letter::FromLeader(shard, term, notice) => {
                if lanes[shard.index()].accept(from, term, &notice) {
                    proposer.on_notice(shard, notice, node.host);
                }
            }
            Letter::Relay(message, relay) => self.deliver(&message, relay, node.host),
            Letter::Members(members) => self.learn(&members, node),
            Letter::Routes(news) => {
                // A peer's first news is its digest.
                self.strangers.remove(&from);
                node.routes.hear(from, news, post, node.host);
            }
            Letter::Confirm(number, digest) => {
                node.routes.hear_digest(from, &digest);
                rounds.owe_confirm(from, number, digest);
            }
            Letter::Flush(number, queues) => {
                proposer.flush_retained(queues, rounds.owe_flush(from, number), node.host);
            }
            Letter::Done(number) => rounds.on_done(from, number),
            Letter::Copy(shard, number, step) => {
                node.shards[shard.index()].hear_of_copy(from, number, step, post)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn run(&mut self, errand: Output, node: &mut Lasting<'_, impl NodeHost>) {
        let Self { proposer, post, lanes, rounds, .. } = self;
        match errand {
            Output::Ask(shard, id) => {
                let ask = proposer.query(id).map(|query| letter::Errand::Ask(id, query.clone()));
                ask.into_iter().for_each(|ask| lanes[shard.index()].send(ask, post));
            }
            Output::Done(shard, chore) => {
                let Shard { office, replica, .. } = &mut node.shards[shard.index()];
                for (origin, notice) in replica.on_done(chore, proposer) {
                    if let Some(office) = office {
                        office.crier(post).send(origin, notice);
                    }
                }
            }
            Output::Relay(message, relay, part) if relay.to == post.origin => {
                post.finished.push(part);
                self.deliver(&message, relay, node.host);
            }
            Output::Relay(message, relay, part) => {
                post.send_awaited(relay.to, Letter::Relay(message, relay), Some(part));
            }
            Output::Announce(part) => {
                node.routes.publish_own(node.host.take_route_updates(), Some(post));
                rounds.to_confirm.push(part);
            }
            Output::FlushPeers(queues, part) => {
                rounds.queues_to_flush.extend(queues);
                rounds.to_flush.push(part);
            }
            Output::Flushed(token) => rounds.on_flushed(token, post),
        }
    }
}
