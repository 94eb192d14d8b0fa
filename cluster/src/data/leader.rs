//! A shard's leader in one term: it proposes the batches of all proposers, and answers their
//! queries.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use keelmq_storage::StoreError;
use keelmq_storage::cluster::{NodeHost, RouteUpdate};
use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::log::{Batch, LogEntry};
use keelmq_storage::notice::{Notice, NoticeSink};
use keelmq_storage::query::{Query, QueryId};
use keelmq_storage::replica::Replica;
use keelmq_storage::route::RouteChange;
use keelmq_storage::time::Timestamp;

use super::message::{LeaderRequest, PeerMessage, RouteMessage, RouteSource};
use super::peers::PeerChannels;
use super::routes::update_of;
use crate::consensus::RaftGroup;

/// An entry takes no further batch at this size.
const ENTRY_BYTES: usize = 1 << 20;

pub(super) struct LeaderState {
    shard: ShardId,
    pub(super) term: u64,
    /// The proposers that have sent `Resume`. Only they get notices, because the others would have
    /// missed earlier ones.
    resumed: BTreeSet<Incarnation>,
    batches: VecDeque<(Incarnation, Bytes)>,
    /// Each query waits until a majority has confirmed the leadership with its token, so that no
    /// read is stale.
    queries: VecDeque<(u64, Incarnation, QueryId, Query)>,
    /// The last token that was sent to the voters.
    token: u64,
    /// The changes of route that have not been pushed, and the version before them.
    updates: Vec<RouteUpdate>,
    route_version: u64,
}

/// Sends the notices of the leader's replica to the proposers.
pub(super) struct LeaderSink<'a> {
    leader: &'a mut LeaderState,
    channels: &'a mut PeerChannels,
}

impl LeaderState {
    /// `first_token` must be above all that this node has used for the group.
    pub(super) fn new(
        replica: &mut Replica,
        term: u64,
        first_token: u64,
        channels: &mut PeerChannels,
    ) -> Self {
        replica.start_leading();
        channels.send_to_all(PeerMessage::NewLeader(replica.id(), term));
        Self {
            shard: replica.id(),
            term,
            resumed: BTreeSet::new(),
            batches: VecDeque::new(),
            queries: VecDeque::new(),
            token: first_token,
            updates: Vec::new(),
            route_version: replica.route_version(),
        }
    }

    /// Returns the last token that it has used.
    pub(super) fn resign(self, replica: &mut Replica) -> u64 {
        replica.resign();
        self.token
    }

    pub(super) fn on_request(
        &mut self,
        from: Incarnation,
        request: LeaderRequest,
        replica: &mut Replica,
        channels: &mut PeerChannels,
    ) -> Result<(), StoreError> {
        match request {
            LeaderRequest::Resume(cursors) => {
                self.resumed.insert(from);
                let digest = vec![(RouteSource::Shard(self.shard), self.route_version)];
                channels.send(from, PeerMessage::Routes(RouteMessage::Digest(digest)));
                replica.resume(from, cursors, &mut self.sink(channels))?;
            }
            LeaderRequest::Batch(bytes) => self.batches.push_back((from, bytes)),
            LeaderRequest::Ask(id, query) => {
                self.queries.push_back((self.token + 1, from, id, query))
            }
        }
        Ok(())
    }

    /// Proposes the waiting batches as entries, and asks a majority to confirm the leadership for
    /// the waiting queries.
    pub(super) fn propose(
        &mut self,
        raft: &mut RaftGroup,
        replica: &mut Replica,
        now: Timestamp,
        host: &mut impl NodeHost,
    ) {
        while !self.batches.is_empty() && raft.takes_proposals() {
            let mut entry = LogEntry::header(now, raft.replicated());
            while entry.len() < ENTRY_BYTES
                && let Some((incarnation, bytes)) = self.batches.pop_front()
            {
                let to_check = host.restricts_reading().then(|| Batch::decode(self.shard, &bytes));
                match to_check.flatten() {
                    Some(mut batch) => {
                        replica.check_read_access(&mut batch, host);
                        batch.encode_into(incarnation, &mut entry);
                    }
                    None => entry.extend_from_slice(&bytes),
                }
            }
            raft.propose(entry);
        }
        if self.queries.back().is_some_and(|(token, ..)| *token > self.token) {
            self.token += 1;
            raft.confirm_leadership(self.token);
        }
    }

    pub(super) fn answer(
        &mut self,
        confirmed: u64,
        replica: &mut Replica,
        now: Timestamp,
        channels: &mut PeerChannels,
        host: &mut impl NodeHost,
    ) -> Result<(), StoreError> {
        while let Some((_, from, id, query)) = self.queries.pop_front_if(|it| it.0 <= confirmed) {
            let answer = Box::new(replica.answer(query, now, host)?);
            self.sink(channels).send(from, Notice::Answer(id, answer));
        }
        Ok(())
    }

    pub(super) fn sink<'a>(&'a mut self, channels: &'a mut PeerChannels) -> LeaderSink<'a> {
        LeaderSink { leader: self, channels }
    }

    pub(super) fn forget(&mut self, gone: Incarnation) {
        self.resumed.remove(&gone);
    }
}

impl LeaderSink<'_> {
    pub(super) fn push_routes(&mut self) {
        let LeaderState { shard, updates, route_version, .. } = self.leader;
        if !updates.is_empty() {
            let after = std::mem::replace(route_version, *route_version + updates.len() as u64);
            let message =
                RouteMessage::Updates(RouteSource::Shard(*shard), after, std::mem::take(updates));
            self.channels.send_to_all(PeerMessage::Routes(message));
        }
    }
}

impl NoticeSink for LeaderSink<'_> {
    #[inline]
    fn send(&mut self, incarnation: Incarnation, notice: Notice) {
        // Routes go first, so that a proposer has a subscription's route by the time it learns that
        // the subscription is applied.
        if let Notice::Applied(_) | Notice::Settled(_) = notice {
            self.push_routes();
        }
        if self.leader.resumed.contains(&incarnation) {
            let message = PeerMessage::FromLeader(self.leader.shard, self.leader.term, notice);
            self.channels.send(incarnation, message);
        }
    }

    fn broadcast(&mut self, notice: impl Fn() -> Notice) {
        for proposer in self.leader.resumed.clone() {
            self.send(proposer, notice());
        }
    }

    fn route(&mut self, change: RouteChange<'_>) {
        self.leader.updates.push(update_of(change));
    }
}

/// The sink of a follower's replica, which sends no notices.
pub(super) struct NullSink;

impl NoticeSink for NullSink {
    fn send(&mut self, _: Incarnation, _: Notice) {}

    fn broadcast(&mut self, _: impl Fn() -> Notice) {}

    fn route(&mut self, _: RouteChange<'_>) {}
}
