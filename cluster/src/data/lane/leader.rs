//! A shard's leader in one term: it proposes the batches of all proposers, and answers their
//! queries.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use keelmq_storage::cluster::RouteUpdate;
use keelmq_storage::directory::{CatalogChange, CatalogUpdate};
use keelmq_storage::encoding::{Encoded, Encoder};
use keelmq_storage::ids::{Incarnation, ProposerId, ShardId};
use keelmq_storage::lane::{LaneContext, Outgoing};
use keelmq_storage::log::{Batch, LogEntry};
use keelmq_storage::notice::{Notice, NoticeSink};
use keelmq_storage::query::{Query, QueryId};
use keelmq_storage::replica::Replica;
use keelmq_storage::route::RouteChange;

use super::context::ShardContext;
use super::shard_client::ShardClient;
use crate::consensus::RaftGroup;
use crate::data::exchange::LeasedInput;
use crate::data::message::{PeerMessage, RouteMessage, RouteSource, ShardTraffic};

/// An entry takes no further batch at this weight.
const ENTRY_BYTES: usize = 256 << 10;

pub(super) struct LeaderState {
    shard: ShardId,
    pub(super) term: u64,
    incarnation: Incarnation,
    /// The proposers that have sent `Resume`. Only they get notices, because the others would have
    /// missed earlier ones.
    resumed: BTreeSet<ProposerId>,
    pub(super) batches: VecDeque<Encoded>,
    /// The queries that came behind those batches.
    pub(super) new_queries: Vec<Asked>,
    /// Each query waits until a majority has confirmed the leadership with its token, so that no
    /// read is stale, and until the log is applied up to its index.
    queries: VecDeque<(u64, u64, Asked)>,
    /// The last token that was sent to the voters, and the last that a majority has answered.
    token: u64,
    pub(super) confirmed: u64,
    /// The changes of route that have not been pushed, and the version before them.
    updates: Vec<RouteUpdate>,
    route_version: u64,
    /// The same for the catalog.
    catalog_changes: Vec<CatalogChange>,
    catalog_version: u64,
    /// The notices for other nodes that have not been sent.
    notices: BTreeMap<Incarnation, Encoder>,
}

pub(super) type Asked = (ProposerId, QueryId, Query);

/// Sends a replica's notices to the proposers, if it leads.
pub(super) struct Sink<'a> {
    pub(super) leader: Option<&'a mut LeaderState>,
    pub(super) client: &'a mut ShardClient,
    pub(super) outgoing: &'a mut Outgoing,
}

impl LeaderState {
    /// `first_token` must be above all that this node has used for the group.
    pub(super) fn new(
        replica: &mut Replica,
        incarnation: Incarnation,
        term: u64,
        first_token: u64,
    ) -> Self {
        replica.start_leading();
        Self {
            shard: replica.id(),
            term,
            incarnation,
            resumed: BTreeSet::new(),
            batches: VecDeque::new(),
            new_queries: Vec::new(),
            queries: VecDeque::new(),
            token: first_token,
            confirmed: 0,
            updates: Vec::new(),
            route_version: replica.route_version(),
            catalog_changes: Vec::new(),
            catalog_version: replica.catalog_version(),
            notices: BTreeMap::new(),
        }
    }

    /// Returns the last token that it has used.
    pub(super) fn resign(self, replica: &mut Replica) -> u64 {
        replica.resign();
        self.token
    }

    /// From here on `proposer` gets notices. Its node is told which version the routes have.
    pub(super) fn admit(&mut self, proposer: ProposerId, cx: &mut ShardContext<'_>) {
        self.resumed.insert(proposer);
        let digest = [
            (RouteSource::Shard(self.shard), self.route_version),
            (RouteSource::Catalog, self.catalog_version),
        ];
        let digest = RouteMessage::Digest(digest.into_iter().filter(|it| it.1 > 0).collect());
        cx.tell_hub(LeasedInput::Send(proposer.incarnation(), PeerMessage::Routes(digest)));
    }

    /// Proposes the waiting batches as entries, and asks a majority to confirm the leadership for
    /// the waiting queries.
    pub(super) fn propose(
        &mut self,
        raft: &mut RaftGroup,
        replica: &mut Replica,
        lane: &LaneContext,
    ) {
        while !self.batches.is_empty()
            && raft.takes_proposals()
            && !lane.store.storage().is_congested()
        {
            let (mut entry, access) = (
                LogEntry::begin(lane.time.now, raft.replicated()),
                lane.store.host().read_access(),
            );
            while entry.weight() < ENTRY_BYTES
                && let Some(encoded) = self.batches.pop_front()
            {
                match access
                    .as_deref()
                    .and_then(|it| Some((it, Batch::decode(self.shard, &encoded)?)))
                {
                    Some((access, mut batch)) => {
                        replica.check_read_access(&mut batch, access);
                        batch.encode_into(&mut entry);
                    }
                    None => entry.extend(&encoded),
                }
            }
            raft.propose(entry.finish());
        }
        if self.batches.is_empty() && !self.new_queries.is_empty() {
            self.token += 1;
            raft.confirm_leadership(self.token);
            self.queries
                .extend(self.new_queries.drain(..).map(|it| (self.token, raft.last_index(), it)));
        }
    }

    /// The next query that can be answered, with the log applied up to `applied`.
    pub(super) fn next_query(&mut self, applied: u64) -> Option<Asked> {
        let is_ready = |(token, index, _): &mut (u64, u64, Asked)| {
            *token <= self.confirmed && *index <= applied
        };
        self.queries.pop_front_if(is_ready).map(|(.., asked)| asked)
    }

    /// Routes go first, so that a node has a subscription's route by the time that one of its
    /// proposers learns that the subscription is applied.
    pub(super) fn send_off(&mut self, cx: &mut ShardContext<'_>) {
        if !self.updates.is_empty() {
            let updates = std::mem::take(&mut self.updates);
            let after = self.route_version;
            self.route_version += updates.len() as u64;
            let message = RouteMessage::Updates(RouteSource::Shard(self.shard), after, updates);
            cx.tell_hub(LeasedInput::Broadcast(PeerMessage::Routes(message)));
        }
        if !self.catalog_changes.is_empty() {
            let (changes, after) =
                (std::mem::take(&mut self.catalog_changes), self.catalog_version);
            self.catalog_version += changes.len() as u64;
            let message = RouteMessage::Catalog(after, CatalogUpdate::Changes(changes));
            cx.tell_hub(LeasedInput::Broadcast(PeerMessage::Routes(message)));
        }
        while let Some((to, mut notices)) = self.notices.pop_first() {
            cx.send(to, self.shard, ShardTraffic::FromLeader(self.term, notices.finish()));
        }
    }

    pub(super) fn forget(&mut self, gone: Incarnation) {
        self.resumed.retain(|proposer| proposer.incarnation() != gone);
    }
}

impl NoticeSink for Sink<'_> {
    #[inline]
    fn send(&mut self, to: ProposerId, notice: Notice) {
        let Some(leader) = self.leader.as_mut().filter(|it| it.resumed.contains(&to)) else {
            return;
        };
        let (node, index) = (to.incarnation(), to.index() as u16);
        if node != leader.incarnation {
            leader.notices.entry(node).or_default().push(&(index, notice));
        } else if self.client.follows(node, leader.term) {
            self.client.on_notice(index, notice, self.outgoing);
        }
    }

    fn broadcast(&mut self, notice: impl Fn() -> Notice) {
        for proposer in self.leader.as_ref().map(|it| it.resumed.clone()).unwrap_or_default() {
            self.send(proposer, notice());
        }
    }

    fn route(&mut self, change: RouteChange<'_>) {
        if let Some(leader) = &mut self.leader {
            leader.updates.push(change.into());
        }
    }

    fn catalog(&mut self, change: &CatalogChange) {
        self.leader.iter_mut().for_each(|leader| leader.catalog_changes.push(change.clone()));
    }
}
