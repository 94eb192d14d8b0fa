//! This node's parts in all the shards of one lane, and what concerns them together.

use std::ops::{Index, IndexMut};

use keelmq_storage::StoreError;
use keelmq_storage::ids::{ShardId, ShardSet};
use keelmq_storage::lane::LaneContext;
use keelmq_storage::policy::Declarer;

use super::comparison::Comparer;
use super::context::ShardContext;
use super::copy::LocalCopy;
use super::shard::Shard;
use super::shard_client::ShardClient;
use crate::consensus::{LogPosition, Surroundings};
use crate::data::exchange::{LaneHealth, LaneView};
use crate::data::message::ShardTraffic;
use crate::ids::NodeId;
use crate::metadata::{ClusterMetadata, Standing};
use crate::view::ReplicaHealth;

/// How many shards a node sends at once. Each lane may send one in any case.
const MAX_TRANSFERS: usize = 2;

/// The most that a lane reads for comparisons in a tick, so that its clients hardly wait for that.
const MAX_COMPARISON_BYTES: f64 = (1 << 20) as f64;

pub(super) struct Shards {
    /// Shard `s` is at `s / lanes`.
    shards: Vec<Shard>,
    lanes: usize,
    /// Those that are being sent to another node.
    sending: ShardSet,
    /// Whether it is worth looking for a peer that needs a snapshot.
    pub(super) may_offer: bool,
    /// The number of the last snapshot transfer that this lane has offered.
    last_transfer: u64,
    /// The shards that take part in a comparison, and what those may still read in this tick.
    pub(super) comparing: ShardSet,
    comparison_budget_bytes: usize,
    /// Whether a scrub may be waiting for a comparison to begin.
    may_compare: bool,
}

impl Shards {
    pub(super) fn open(
        node: NodeId,
        lane: &LaneContext,
        random: &mut fastrand::Rng,
    ) -> Result<Self, StoreError> {
        let open =
            |id| LocalCopy::open(id, node, lane.store.storage(), random.u64(..)).map(Shard::new);
        let shards = lane.shards.iter().map(open).collect::<Result<_, _>>()?;
        let lanes = lane.store.lanes();
        let (sending, may_offer, last_transfer) = Default::default();
        let (comparing, comparison_budget_bytes, may_compare) = Default::default();
        Ok(Self {
            shards,
            lanes,
            sending,
            may_offer,
            last_transfer,
            comparing,
            comparison_budget_bytes,
            may_compare,
        })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Shard> {
        self.shards.iter()
    }

    /// Follows the hub's view, which was `old` before.
    pub(super) fn on_view(
        &mut self,
        old: &LaneView,
        cx: &mut ShardContext<'_>,
    ) -> Result<(), StoreError> {
        let view = cx.view;
        let is_new_lease = old.incarnation != view.incarnation;
        for gone in old.peers.keys().filter(|it| is_new_lease || !view.peers.contains_key(it)) {
            self.shards.iter_mut().for_each(|shard| shard.forget(*gone, &mut cx.lane.outgoing));
        }
        if is_new_lease {
            for shard in &mut self.shards {
                shard.resign();
                (shard.client, shard.comparer) =
                    (ShardClient::new(shard.id()), Comparer::default());
                shard.copy.raft.forget_currency();
            }
            cx.lane
                .set_incarnation(view.incarnation.zip(view.control.as_ref().map(|it| it.shards())));
        }
        let Some(control) = &view.control else { return Ok(()) };
        self.adopt(control.metadata.founder == cx.node, cx)?;
        if view.incarnation.is_none() {
            return Ok(());
        }
        // The first declaration precedes the fence, so the node's streams exist before it serves.
        declare(&control.metadata, cx);
        if is_new_lease || old.live != view.live {
            cx.lane.fence(&view.live);
        }
        for peer in view.peers.keys().filter(|it| !old.peers.contains_key(it)) {
            for (id, leader) in
                self.shards.iter().filter_map(|it| Some((it.id(), it.leader.as_ref()?)))
            {
                cx.send(*peer, id, ShardTraffic::NewLeader(leader.term));
            }
        }
        Ok(())
    }

    /// Puts every shard under Raft, the first time that the node is in a cluster. The founder's data
    /// becomes its first replica, and on other nodes it starts blank.
    fn adopt(&mut self, is_founder: bool, cx: &mut ShardContext<'_>) -> Result<(), StoreError> {
        let mut new = Vec::from_iter(self.shards.iter_mut().filter(|it| !it.copy.is_adopted));
        if is_founder && !new.is_empty() {
            new.iter_mut().try_for_each(|shard| shard.copy.prepare_founding())?;
            cx.lane.store.storage().checkpoints.flush()?;
        }
        for shard in new {
            match is_founder {
                true => shard.copy.found(cx.node)?,
                false => shard.copy.discard(LogPosition::default())?,
            }
            shard.follow_copy(cx);
        }
        Ok(())
    }

    pub(super) fn tick(
        &mut self,
        has_stalled: bool,
        cx: &mut ShardContext<'_>,
    ) -> Result<(), StoreError> {
        let (Some(control), eligible) = (&cx.view.control, eligible_leaders(cx)) else {
            return Ok(());
        };
        (self.may_offer, self.may_compare) = (true, true);
        let peers =
            Vec::from_iter(control.metadata.members.keys().copied().filter(|it| *it != cx.node));
        for (shard, placement) in self.shards.iter_mut().map_while(|it| {
            let placement = control.metadata.shards.get(it.id().index())?;
            Some((it, placement))
        }) {
            // Without a lease, the metadata may be as old as the replica.
            if cx.view.incarnation.is_some() {
                let config = Some(&placement.config);
                shard.copy.raft.review_doubt(&Surroundings {
                    peers: &peers,
                    gone: &control.gone,
                    config,
                });
            }
            shard.tick(control, &eligible, has_stalled, cx)?;
        }
        Ok(())
    }

    /// Appends a record that changes nothing, if it has one.
    pub(super) fn write_something(&mut self) -> bool {
        let copy = self.shards.iter_mut().map(|it| &mut it.copy).find(|it| it.is_adopted);
        copy.is_some_and(|copy| copy.raft.append(vec![copy.raft.state_record()]))
    }

    pub(super) fn set_comparison_budget(&mut self, ticks_a_second: f64, cx: &ShardContext<'_>) {
        let share = cx.exchange.comparison().rate_bytes as f64 / ticks_a_second / self.lanes as f64;
        self.comparison_budget_bytes = share.clamp(1.0, MAX_COMPARISON_BYTES) as usize;
    }

    /// Goes on with the comparisons, and begins the next that a scrub has asked for. A lane leads one
    /// at a time.
    pub(super) fn compare(&mut self, cx: &mut ShardContext<'_>) -> Result<(), StoreError> {
        for id in self.comparing.iter() {
            let Shard { comparer, copy, .. } = &mut self.shards[id.index() / self.lanes];
            let was_leading = comparer.is_leading();
            comparer.advance(copy, &mut self.comparison_budget_bytes, cx)?;
            self.comparing.set(id, !comparer.is_idle());
            if was_leading && !comparer.is_leading() {
                cx.exchange.comparison().pending.remove(id);
                self.may_compare = true;
            }
        }
        if !std::mem::take(&mut self.may_compare) || self.iter().any(|it| it.comparer.is_leading())
        {
            return Ok(());
        }
        let pending = cx.exchange.comparison().pending;
        for shard in self.shards.iter_mut().filter(|it| pending.contains(it.id())) {
            if shard.leader.is_some() {
                shard.comparer.begin(&shard.copy, cx);
            }
            if shard.comparer.is_leading() {
                self.comparing.insert(shard.id());
                break;
            }
            cx.exchange.comparison().pending.remove(shard.id());
        }
        Ok(())
    }

    /// Offers snapshots to the peers that need them, and sends one chunk of each transfer.
    pub(super) fn send_snapshots(&mut self, cx: &mut ShardContext<'_>) -> Result<(), StoreError> {
        self.sending = self.sending.iter().filter(|id| self[*id].sender.is_active()).collect();
        if std::mem::take(&mut self.may_offer) {
            for shard in &mut self.shards {
                if usize::from(self.sending.len()) < MAX_TRANSFERS.div_ceil(self.lanes) {
                    self.last_transfer += 1;
                    shard.sender.offer(shard.id(), self.last_transfer, &shard.copy.raft, cx);
                    if shard.sender.is_active() {
                        self.sending.insert(shard.id());
                    }
                }
            }
        }
        for id in self.sending.iter() {
            let Shard { sender, copy, .. } = &mut self[id];
            sender.send_chunk(&copy.raft, &mut copy.replica, cx)?;
            // The last chunk takes a checkpoint.
            cx.lane.changed.insert(id);
        }
        Ok(())
    }

    pub(super) fn has_chunks_to_send(&self) -> bool {
        self.sending.iter().any(|id| self[id].sender.has_chunk_to_send())
    }

    pub(super) fn health(&self, cx: &ShardContext<'_>) -> LaneHealth {
        let has_successor = |shard: &Shard| {
            let control =
                cx.view.control.as_ref().filter(|_| shard.copy.raft.leader_term().is_some());
            control.is_some_and(|it| {
                !shard.preferred_leaders(cx.node, it, &eligible_leaders(cx)).is_empty()
            })
        };
        LaneHealth {
            replicas: self.replica_health(cx),
            leads: self.iter().filter_map(Shard::leader_report).collect(),
            is_idle: cx.lane.is_proposer_idle() && self.iter().all(|shard| shard.client.is_idle()),

            has_handed_over: cx.view.is_stopping && !self.iter().any(has_successor),
            ..LaneHealth::default()
        }
    }

    fn replica_health(&self, cx: &ShardContext<'_>) -> ReplicaHealth {
        let mut health = ReplicaHealth::default();
        for (id, raft) in self.iter().map(|shard| (shard.id(), &shard.copy.raft)) {
            health.held.set(id, !raft.is_blank());
            let placement =
                cx.view.control.as_ref().and_then(|it| it.metadata.shards.get(id.index()));
            if placement.is_some_and(|it| it.config.voters.contains(&cx.node)) {
                health.behind.set(id, !raft.is_current());
                health.silent.set(id, raft.is_silent());
                health.awaited.extend(raft.awaited());
            }
        }
        health
    }
}

impl Index<ShardId> for Shards {
    type Output = Shard;

    #[inline]
    fn index(&self, id: ShardId) -> &Shard {
        &self.shards[id.index() / self.lanes]
    }
}

impl IndexMut<ShardId> for Shards {
    #[inline]
    fn index_mut(&mut self, id: ShardId) -> &mut Shard {
        &mut self.shards[id.index() / self.lanes]
    }
}

/// Declares this node's config at the start of a lease, and whenever a member has come or gone.
fn declare(metadata: &ClusterMetadata, cx: &mut ShardContext<'_>) {
    let members = metadata.members.iter().filter(|(_, it)| it.standing != Standing::Removed);
    let members = Vec::from_iter(members.map(|(member, _)| member.0));
    if members != cx.lane.declarer().members {
        cx.lane.declare_as(Declarer { node: cx.node.0, members, version: metadata.version });
    }
}

/// The nodes that may lead.
fn eligible_leaders(cx: &ShardContext<'_>) -> Vec<NodeId> {
    let Some(control) = &cx.view.control else { return Vec::new() };
    let is_eligible = cx.view.incarnation.is_some() && !cx.view.is_stopping;
    let members = control.metadata.members.keys().copied();
    members.filter(|id| control.metadata.may_lead(*id) && (*id != cx.node || is_eligible)).collect()
}
