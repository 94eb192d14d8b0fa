//! One thread's way to the shards: its proposer, and what that has yet to post to the lanes and to
//! the other nodes.

use std::collections::BTreeMap;
use std::mem::take;

use super::completion::Completion;
use super::handle::Store;
use super::inbox::Inbox;
use super::mail::{Flushes, LaneInput, ProposerInput, ProposerMail, ShardRequest};
use crate::cluster::PeerRequest;
use crate::encoding::Encoder;
use crate::ids::{ConnectionId, Incarnation, ProposerId, ShardId, ShardSet};
use crate::message::Message;
use crate::proposer::{LeaderTask, Output, Proposer, WaitId};
use crate::request::{Events, Request};
use crate::route::Relay;
use crate::time::Timestamp;

pub struct StoreClient {
    store: Store,
    /// Its place among the node's proposers.
    index: usize,
    /// `None` while the node has no lease.
    proposer: Option<Proposer>,
    is_serving: bool,
    rejects_when_full: bool,
    random: fastrand::Rng,
    /// Those of the proposers that have ended, and of the requests that none has taken.
    abandoned: Events,
    unposted: Unposted,
}

#[derive(Default)]
pub(crate) struct Unposted {
    /// By lane.
    pub(crate) for_lanes: Vec<Vec<LaneInput>>,
    relays: BTreeMap<Incarnation, (Encoder, Vec<WaitId>)>,
    announcements: Vec<WaitId>,
    flushes: Flushes<WaitId>,
    /// For the shards of a lane, which takes these itself.
    pub(crate) done: Vec<(ShardId, LeaderTask)>,
    /// The wills that a lone node's connections get, once they are durable.
    pub(crate) local_relays: Vec<(Message, Relay)>,
    pub(crate) completed: Vec<Completion>,
}

impl StoreClient {
    /// `seed` must differ for each client and at each start. In a cluster, a client takes no request
    /// until it is told of a lease.
    pub fn new(store: &Store, index: usize, seed: u64) -> Self {
        let for_lanes = (0..store.lanes()).map(|_| Vec::new()).collect();
        let mut client = Self {
            store: store.clone(),
            index,
            proposer: None,
            is_serving: false,
            rejects_when_full: false,
            random: fastrand::Rng::with_seed(seed),
            abandoned: Events::default(),
            unposted: Unposted { for_lanes, ..Unposted::default() },
        };
        if store.peers().is_none() {
            client.begin(Incarnation::ALONE, store.settings().shards);
            client.is_serving = true;
        }
        client
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Whether a publish is refused if a queue that it goes to is full.
    pub fn set_rejects_when_full(&mut self, rejects: bool) {
        self.rejects_when_full = rejects;
        self.proposer.iter_mut().for_each(|proposer| proposer.set_rejects(rejects));
    }

    /// A request that needs a shard that is down is dropped, so that the retries of clients do not
    /// pile up here. [`Self::post`] has to follow a run of these.
    #[inline]
    pub fn submit(&mut self, request: Request, now: Timestamp) {
        let needs_down =
            |it: &Proposer| !it.down().is_empty() && it.needed_by(&request).overlaps(it.down());
        match self.proposer.as_mut().filter(|it| self.is_serving && !needs_down(it)) {
            Some(proposer) => {
                proposer.set_time(now);
                proposer.submit(request);
            }
            None => request.abandon(&mut self.abandoned),
        }
    }

    /// [`Self::post`] has to follow a run of these.
    pub fn receive(&mut self, mail: ProposerMail, now: Timestamp) {
        match mail {
            ProposerMail::Begin(incarnation, shards) => self.begin(incarnation, shards),
            ProposerMail::Serve => self.is_serving = true,
            ProposerMail::End => self.end(),
            ProposerMail::Request(request) => {
                // It may have been made before the node knew how many shards its cluster has.
                let needed = self.proposer.iter().flat_map(|it| it.needed_by(&request).iter());
                match needed.map(|shard| shard.0).all(|it| it < self.store.shards()) {
                    true => self.submit(*request, now),
                    false => request.abandon(&mut self.abandoned),
                }
            }
            ProposerMail::Inputs(incarnation, inputs) => {
                if self.incarnation() == Some(incarnation) {
                    inputs.into_iter().for_each(|input| self.on_input(input));
                }
            }
        }
    }

    /// Sends off all that the proposer has produced.
    pub fn post(&mut self) {
        self.collect();
        let (inboxes, inputs) = (self.store.inboxes(), &mut self.unposted.for_lanes);
        // A publisher's will, or its next update, may be in a batch for its own shard. That shard must
        // not be able to forward it before the topic's lane has the earlier retained update.
        if self.proposer.as_mut().is_some_and(Proposer::take_has_retained) {
            Inbox::post_together(inboxes, inputs);
        } else {
            inboxes.iter().zip(inputs).for_each(|(inbox, inputs)| inbox.post(inputs));
        }
        self.post_to_others();
        self.unposted.completed.clear();
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        !self.abandoned.is_empty() || self.proposer.as_ref().is_some_and(|it| !it.events.is_empty())
    }

    /// Exchanges what the worker has yet to be told for `empty`.
    #[inline]
    pub fn take_events(&mut self, empty: &mut Events) {
        if let Some(proposer) = &mut self.proposer {
            std::mem::swap(&mut proposer.events, empty);
        }
        if !self.abandoned.is_empty() {
            empty.of_connections.splice(..0, self.abandoned.of_connections.drain(..));
        }
    }

    /// Whether a request of this connection has yet to be proposed. Until it is, the requests of
    /// another worker could overtake it.
    pub fn holds(&self, connection: ConnectionId) -> bool {
        self.proposer.as_ref().is_some_and(|proposer| proposer.holds(connection))
    }

    /// Whether [`Self::holds`] can be true of a request that has yet to be submitted.
    pub fn may_hold(&self) -> bool {
        self.proposer.as_ref().is_some_and(Proposer::may_hold)
    }

    /// The connection is ending, so its publishes wait no longer for a shard that is down.
    pub fn give_up_for(&mut self, connection: ConnectionId) {
        self.proposer.iter_mut().for_each(|proposer| proposer.give_up_for(connection));
    }

    /// The shards that have been without a leader for longer than any election takes.
    #[inline]
    pub fn down(&self) -> ShardSet {
        self.proposer.as_ref().map(Proposer::down).unwrap_or_default()
    }

    pub(crate) fn incarnation(&self) -> Option<Incarnation> {
        Some(self.proposer.as_ref()?.id().incarnation())
    }

    pub(crate) fn proposer(&mut self) -> Option<&mut Proposer> {
        self.proposer.as_mut()
    }

    pub(crate) fn proposer_ref(&self) -> Option<&Proposer> {
        self.proposer.as_ref()
    }

    pub(crate) fn begin(&mut self, incarnation: Incarnation, shards: u8) {
        self.end();
        let id = ProposerId::new(incarnation, self.index);
        let proposer = self.proposer.insert(Proposer::new(id, shards, self.random.u64(..)));
        proposer.set_rejects(self.rejects_when_full);
    }

    pub(crate) fn end(&mut self) {
        let Some(proposer) = self.proposer.take() else { return };
        self.abandoned.of_connections.append(&mut proposer.abandon().of_connections);
        self.is_serving = false;
        let mut for_lanes = take(&mut self.unposted).for_lanes;
        for_lanes.iter_mut().for_each(Vec::clear);
        self.unposted.for_lanes = for_lanes;
    }

    #[inline]
    pub(crate) fn on_input(&mut self, input: ProposerInput) {
        let Some(proposer) = &mut self.proposer else { return };
        match input {
            ProposerInput::Notice(shard, notice) => proposer.on_notice(shard, notice),
            ProposerInput::NewLeader(shard, number) => {
                let resume = ShardRequest::Resume(number, proposer.cursors(shard));
                let asks =
                    proposer.unanswered(shard).map(|(id, it)| ShardRequest::Ask(id, it.clone()));
                let requests = [resume].into_iter().chain(asks);
                self.unposted.for_lanes[self.store.lane_of(shard)]
                    .extend(requests.map(|it| LaneInput::Shard(proposer.id(), shard, it)));
                proposer.on_new_leader(shard);
            }
            ProposerInput::Leaderless(shard) => proposer.on_leaderless(shard),
            ProposerInput::Down(shard) => {
                proposer.on_down(shard);
                // The lane has to get these batches before it hears that the proposer has resumed.
                self.collect();
            }
            ProposerInput::Finished(waits) => waits.into_iter().for_each(|it| proposer.finish(it)),
            ProposerInput::FlushRetained(scope, done) => proposer.flush_retained(scope, done),
        }
    }

    /// Sorts the proposer's batches and outputs by where they go.
    pub(crate) fn collect(&mut self) -> &mut Unposted {
        let Self { store, proposer: Some(proposer), unposted, .. } = self else {
            return &mut self.unposted;
        };
        let (id, is_alone) = (proposer.id(), store.peers().is_none());
        let mut asks = Vec::new();
        while let Some(output) = proposer.take_output() {
            match output {
                Output::Ask(shard, id) => {
                    asks.extend(
                        proposer.query(id).map(|it| (shard, ShardRequest::Ask(id, it.clone()))),
                    );
                }
                Output::Hurry(shard) => asks.push((shard, ShardRequest::Hurry)),
                Output::Done(shard, task) => unposted.done.push((shard, task)),
                Output::Relay(message, relay, wait) if is_alone => {
                    unposted.local_relays.push((message, relay));
                    proposer.finish(wait);
                }
                Output::Relay(message, relay, wait) => {
                    let (encoder, waits) = unposted.relays.entry(relay.to).or_default();
                    encoder.push(&(message, relay));
                    waits.push(wait);
                }
                Output::Announce(wait) if is_alone => proposer.finish(wait),
                Output::Announce(wait) => unposted.announcements.push(wait),
                Output::FlushOthers(scope, wait) => unposted.flushes.add(scope, wait),
                Output::Complete(done) => unposted.completed.push(done),
            }
        }
        let batches = proposer.take_batches().map(|it| (it.shard, ShardRequest::Batch(it)));
        for (shard, request) in batches.chain(asks) {
            unposted.for_lanes[store.lane_of(shard)].push(LaneInput::Shard(id, shard, request));
        }
        &mut self.unposted
    }

    /// All the relays for one node share a completion, and so do all announcements and all flushes.
    fn post_to_others(&mut self) {
        let Some(incarnation) = self.incarnation() else { return };
        let Self { store, index, unposted, .. } = self;
        let finishing = |waits: Vec<WaitId>| {
            let (store, index) = (store.clone(), *index);
            Completion::new(move || {
                let finished = vec![ProposerInput::Finished(waits)];
                store.post(index, ProposerMail::Inputs(incarnation, finished));
            })
        };
        let mut requests = Vec::new();
        while let Some((to, (mut encoder, waits))) = unposted.relays.pop_first() {
            requests.push(PeerRequest::Relay(to, encoder.finish(), finishing(waits)));
        }
        if !unposted.announcements.is_empty() {
            requests.push(PeerRequest::Announce(finishing(take(&mut unposted.announcements))));
        }
        for (scope, waits) in unposted.flushes.take() {
            let done = finishing(waits);
            store.flush_retained(incarnation, Some(*index), scope, &done);
            requests.push(PeerRequest::FlushRetained(scope, done));
        }
        if let Some(peers) = store.peers().filter(|_| !requests.is_empty()) {
            peers.submit(incarnation, requests);
        }
    }
}
