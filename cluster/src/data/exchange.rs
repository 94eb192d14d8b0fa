//! What the hub, the lanes and the proposers of a node leave for each other.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use keelmq_storage::cluster::{Demand, PeerRequest, Peers, Route};
use keelmq_storage::directory::CatalogUpdate;
use keelmq_storage::ids::{Incarnation, LiveIncarnations, ShardId, ShardSet};
use keelmq_storage::store::Inbox;

use super::message::{PeerMessage, ShardTraffic};
use crate::consensus::RaftMessage;
use crate::ids::{NodeId, Uptime};
use crate::view::{LeaderReport, ReplicaHealth, View};

pub struct Exchange {
    pub(super) hub: Inbox<HubInput>,
    /// By lane.
    pub(super) lanes: Box<[Inbox<PeerInput>]>,
    view: Mutex<Arc<LaneView>>,
    /// By lane.
    health: Mutex<Vec<LaneHealth>>,
    comparison: Mutex<Comparison>,
}

/// How far the comparison of replicas has come, which a scrub asks for.
#[derive(Clone, Debug, Default)]
pub struct Comparison {
    /// The shards that have yet to have their turn. Those that another node leads are passed over.
    pub pending: ShardSet,
    /// Those whose replicas have agreed, and those whose replicas differ, since the request.
    pub agreeing: ShardSet,
    pub differing: ShardSet,
    /// The shards whose replica on this node differs from a majority, whoever has compared them.
    pub outvoted: ShardSet,
    /// How much the node reads for comparisons in a second, its own and those of other leaders.
    pub(super) rate_bytes: u64,
}

pub(super) enum HubInput {
    View(Option<View>),
    Raft(NodeId, ShardId, RaftMessage),
    /// This is dropped if the node is no longer that incarnation.
    Leased(Incarnation, LeasedInput),
}

pub(super) enum LeasedInput {
    Request(PeerRequest),
    Send(Incarnation, PeerMessage),
    /// To all nodes, this one included.
    Broadcast(PeerMessage),
    /// All the routes of a shard that a lane has begun to lead, with their version. The previous
    /// leader's last changes may have reached nobody.
    ShardRoutes(ShardId, u64, Vec<(Route, Demand)>),
    /// The same for the catalog.
    Catalog(u64, CatalogUpdate),
    /// A shard's log holds a newer list than the hub has published.
    Learn(LiveIncarnations),
    /// With the lane's index. It follows the routes that the lane has sent.
    Progress(usize, LaneProgress),
}

/// What another node has sent to one of a lane's shards.
pub(super) enum PeerInput {
    Raft(NodeId, ShardId, RaftMessage),
    Channel { from: Incarnation, to: Incarnation, shard: ShardId, traffic: ShardTraffic },
}

/// What the hub tells the lanes. It publishes this before it passes on anything that follows from
/// it, and a lane reads it after it has emptied its inboxes. So no lane acts on a message with an
/// older view than the hub had.
#[derive(Clone, Default, PartialEq)]
pub(super) struct LaneView {
    /// `None` while the node is in no cluster.
    pub(super) control: Option<View>,
    pub(super) incarnation: Option<Incarnation>,
    /// The latest list, from the metadata, from a shard's log, or from a peer that had it first.
    pub(super) live: LiveIncarnations,
    /// The other incarnations, to which there is a channel.
    pub(super) peers: BTreeMap<Incarnation, NodeId>,
    pub(super) is_serving: bool,
    pub(super) is_stopping: bool,
}

/// How far a lane's shards have come with the fence.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct LaneProgress {
    /// The version of the last list of incarnations that they have applied, unless they are down.
    pub(super) applied: Option<u64>,
    /// The same for the last after which they have forwarded all that their outboxes held.
    pub(super) settled: Option<u64>,
    /// The same, apart from what needs a shard that is down. `None` unless one is.
    pub(super) settled_where_up: Option<u64>,
    pub(super) has_down_shard: bool,
}

#[derive(Clone, Default)]
pub(super) struct LaneHealth {
    /// When it last ran, and saw its disk keep up.
    pub(super) at: Uptime,
    pub(super) is_slow: bool,
    pub(super) replicas: ReplicaHealth,
    pub(super) leads: Vec<LeaderReport>,
    /// All the batches that it has been given are applied.
    pub(super) is_idle: bool,

    /// It knows that the node is stopping, and leads no shard that another node could take.
    pub(super) has_handed_over: bool,
}

impl Exchange {
    pub(super) fn new(lanes: usize) -> Self {
        Self {
            hub: Inbox::default(),
            lanes: (0..lanes).map(|_| Inbox::default()).collect(),
            view: Mutex::default(),
            health: vec![LaneHealth::default(); lanes].into(),
            comparison: Mutex::default(),
        }
    }

    /// Takes the control plane's latest view.
    pub fn set_view(&self, view: Option<View>) {
        self.hub.send(HubInput::View(view));
    }

    /// `waker` is woken when the hub needs a step sooner than it has said.
    pub fn set_hub_waker(&self, waker: &Waker) {
        self.hub.set_waker(waker);
    }

    /// Has the replicas of `shards` compared, of those that this node leads.
    pub fn compare(&self, shards: ShardSet) {
        let comparison = &mut *self.comparison();
        (comparison.pending, comparison.agreeing, comparison.differing) =
            (shards, ShardSet::default(), ShardSet::default());
    }

    pub fn set_comparison_rate(&self, rate_bytes: u64) {
        self.comparison().rate_bytes = rate_bytes;
    }

    pub fn comparison(&self) -> MutexGuard<'_, Comparison> {
        self.comparison.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Drops all present and future work.
    pub fn close(&self) {
        // Otherwise the lanes would take what is dropped here for done.
        self.edit_view(|view| view.incarnation = None);
        self.hub.close();
        self.lanes.iter().for_each(Inbox::close);
    }

    pub(super) fn view(&self) -> Arc<LaneView> {
        self.view.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Only the hub calls this.
    pub(super) fn edit_view(&self, edit: impl FnOnce(&mut LaneView)) {
        let old = self.view();
        let mut new = LaneView::clone(&old);
        edit(&mut new);
        let is_news = !new.is_renewal_of(&old);
        *self.view.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(new);
        if is_news {
            self.lanes.iter().for_each(Inbox::wake);
        }
    }

    pub(super) fn health(&self) -> MutexGuard<'_, Vec<LaneHealth>> {
        self.health.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Peers for Exchange {
    fn submit(&self, from: Incarnation, requests: Vec<PeerRequest>) {
        let input = |request| HubInput::Leased(from, LeasedInput::Request(request));
        self.hub.post(&mut requests.into_iter().map(input).collect());
    }
}

impl LaneView {
    /// Whether nothing differs but the end of the lease. The lanes' next tick is soon enough for that.
    fn is_renewal_of(&self, old: &Self) -> bool {
        let mut renewed = old.clone();
        renewed.control.iter_mut().zip(&self.control).for_each(|(old, new)| old.lease = new.lease);
        renewed == *self
    }

    pub(super) fn incarnation_of(&self, node: NodeId) -> Option<Incarnation> {
        self.peers.iter().find(|(_, known)| **known == node).map(|(incarnation, _)| *incarnation)
    }
}
