//! This node's part in one shard: its Raft group, its copy if it has one, and its lead.

use std::collections::VecDeque;
use std::sync::Arc;

use keelmq_storage::StoreError;
use keelmq_storage::cluster::NodeHost;
use keelmq_storage::disk::{Disk, Durability, Write};
use keelmq_storage::ids::ShardId;
use keelmq_storage::log::LogEntry;
use keelmq_storage::replica::{Replica, wipe};
use keelmq_storage::time::Timestamp;

use super::copy::{Incoming, Outgoing};
use super::office::{Nobody, Office};
use super::post::Post;
use super::routes::{RouteTable, Source, update_of};
use crate::consensus::{Goal, Group, Point, Progress, Seats, State};
use crate::control::{Leading, View};
use crate::{NodeId, record};

/// The log is kept for a copy that is behind, but only this much. Past that it is copied anew.
const KEPT_LOG_BYTES: u64 = 32 << 20;

/// How finely such a log is cut.
const MARK_BYTES: u64 = 1 << 20;

pub(super) struct Shard {
    pub(super) group: Group,
    pub(super) replica: Replica,
    pub(super) office: Option<Office>,
    last_token: u64,
    retention: Retention,
    pub(super) outgoing: Option<Outgoing>,
    pub(super) incoming: Option<Incoming>,
    pub(super) disk: Arc<dyn Disk>,
    durability: Durability,
}

/// How far back the log is needed.
#[derive(Default)]
struct Retention {
    /// Every copy has the entries up to this one.
    replicated: u64,
    /// The size of the entries applied since the start.
    bytes: u64,
    /// Entries at which the log may be cut, and `bytes` after each.
    marks: VecDeque<(u64, u64)>,
}

impl Shard {
    /// The log of a node that was alone is all committed. Its group is blank until [`Self::adopt`].
    pub(super) fn open(
        id: ShardId,
        node: NodeId,
        disk: Arc<dyn Disk>,
        durability: Durability,
        seed: u64,
    ) -> Result<Self, StoreError> {
        let state: Option<State> = record::load(&*disk, &record::group_key(id))?;
        // A copy that was arriving is of no use.
        if let Some(blank) = state.as_ref().filter(|state| state.is_blank()) {
            let mut writes = Vec::new();
            wipe(id, &mut writes);
            writes.push(record::put(&record::group_key(id), blank));
            disk.write(&writes, Durability::Os)?;
        }
        let mut replica = Replica::load(id, disk.clone(), durability)?;
        replica.replay(state.as_ref().map_or(u64::MAX, |state| state.applied))?;
        Ok(Self {
            group: Group::open(node, state.unwrap_or_default(), id, disk.clone(), seed)?,
            retention: Retention::default(),
            replica,
            office: None,
            last_token: 0,
            outgoing: None,
            incoming: None,
            disk,
            durability,
        })
    }

    /// Begins the shard's life in a cluster: as its first copy on the founder, and blank elsewhere.
    pub(super) fn adopt(
        &mut self,
        node: NodeId,
        is_founder: bool,
        writes: &mut Vec<Write>,
    ) -> Result<(), StoreError> {
        if !is_founder {
            return self.discard(Point::default());
        }
        // So that even an empty shard stands at an entry.
        self.replica.apply(LogEntry::default(), &mut Nobody)?;
        self.replica.checkpoint(writes);
        let point = Point { term: 1, index: self.replica.applied() };
        self.retention = Retention::default();
        self.group.install(point, Seats { voters: vec![node], ..Seats::default() }, writes)
    }

    /// Deletes the copy. A majority without this node holds the log up to `floor`.
    pub(super) fn discard(&mut self, floor: Point) -> Result<(), StoreError> {
        let mut writes = Vec::new();
        wipe(self.id(), &mut writes);
        self.group.forget(floor, &mut writes)?;
        self.reload(&writes)
    }

    /// Writes `writes`, and takes up whatever the disk then holds.
    pub(super) fn reload(&mut self, writes: &[Write]) -> Result<(), StoreError> {
        self.resign();
        self.stop_transfer();
        self.disk.write(writes, Durability::Fsync)?;
        self.replica = Replica::load(self.id(), self.disk.clone(), self.durability)?;
        (self.retention, self.incoming) = (Retention::default(), None);
        Ok(())
    }

    /// Applies what a turn of the group has brought.
    pub(super) fn apply(
        &mut self,
        progress: Progress,
        now: Timestamp,
        post: Option<&mut Post>,
        host: &mut impl NodeHost,
    ) -> Result<(), StoreError> {
        if self.office.as_ref().is_some_and(|office| self.group.lead() != Some(office.term)) {
            self.resign();
        }
        let mut leading = self.office.as_mut().zip(post);
        // A checkpoint may be ahead of the group's record.
        let applied = self.replica.applied();
        for (index, value) in progress.committed.into_iter().filter(|(index, _)| *index > applied) {
            let entry = LogEntry::decode(&value)?;
            self.retention.note(index, value.len(), entry.replicated);
            if let Some((office, post)) = &mut leading {
                let mut crier = office.crier(post);
                self.replica.apply(entry, &mut crier)?;
                crier.push_routes();
            } else {
                self.replica.apply(entry, &mut Nobody)?;
            }
        }
        match leading.zip(progress.confirmed) {
            Some(((office, post), token)) => {
                office.answer(token, &mut self.replica, now, post, host)
            }
            None => Ok(()),
        }
    }

    /// Begins to lead, if the group has elected this node.
    pub(super) fn take_office(
        &mut self,
        post: &mut Post,
        routes: &mut RouteTable,
        host: &mut impl NodeHost,
    ) {
        let Some(term) = self.group.lead().filter(|_| self.office.is_none()) else { return };
        // The previous leader's last changes of route may have reached nobody.
        let (source, version) = (Source::Shard(self.id()), self.replica.route_version());
        if routes.version(source) < version {
            let mut all = Vec::new();
            self.replica.routes(|change| {
                let (route, demand) = update_of(change);
                all.extend(demand.map(|demand| (route, demand)));
            });
            routes.replace(source, version, all, host);
        }
        self.office = Some(Office::take(&mut self.replica, term, self.last_token, post));
    }

    /// A copy that is under way goes on, since all that it holds is committed.
    pub(super) fn resign(&mut self) {
        if let Some(office) = self.office.take() {
            self.last_token = office.leave(&mut self.replica);
        }
    }

    pub(super) fn checkpoint(&mut self, writes: &mut Vec<Write>) {
        self.replica.checkpoint(writes);
        let needless = self.retention.needless(self.replica.applied(), self.disk.is_low_on_space());
        self.group.trim(needless, writes);
    }

    /// Takes a step towards the roster's placement. `heirs` are the nodes that may lead.
    pub(super) fn steer(
        &mut self,
        node: NodeId,
        view: &View,
        heirs: &[NodeId],
    ) -> Result<(), StoreError> {
        let Some(placement) = view.roster.shards.get(self.id().index()) else { return Ok(()) };
        let (wanted, heirs) = (&placement.wanted, self.heirs(node, view, heirs));
        self.group.steer(&Goal { voters: wanted, learners: &[], heirs: &heirs });

        let has_data = !self.group.is_blank() || self.incoming.is_some_and(Incoming::is_abandoned);
        let is_unseated = !wanted.contains(&node) && !placement.seats.contains(node);
        if has_data && is_unseated && self.group.seats().since <= placement.seats.since {
            tracing::info!(shard = self.id().0, "deleting this node's copy of a shard");
            self.discard(placement.as_of)?;
        }
        Ok(())
    }

    /// Who should lead, the best first: where the shard belongs, then this node, then any voter.
    pub(super) fn heirs(&self, node: NodeId, view: &View, able: &[NodeId]) -> Vec<NodeId> {
        let wanted =
            view.roster.shards.get(self.id().index()).into_iter().flat_map(|it| &it.wanted);
        let all = wanted
            .filter(|heir| !view.unsteady.contains(heir))
            .chain([&node])
            .chain(&self.group.seats().voters);
        all.copied().filter(|heir| able.contains(heir)).collect()
    }

    pub(super) fn leading(&self) -> Option<Leading> {
        self.group.lead()?;
        let Seats { voters, learners, .. } = self.group.seats();
        Some(Leading {
            shard: self.id(),
            applied: self.group.applied(),
            seats: self.group.known_seats().cloned(),
            lags: voters
                .iter()
                .chain(learners)
                .map(|node| (*node, self.group.lag(*node)))
                .collect(),
            copied_bytes: self.outgoing.as_ref().map_or(0, |copy| copy.sent_bytes),
        })
    }

    pub(super) fn id(&self) -> ShardId {
        self.replica.id()
    }
}

impl Retention {
    fn note(&mut self, index: u64, len: usize, replicated: u64) {
        self.replicated = self.replicated.max(replicated);
        self.bytes += len as u64;
        if self.marks.back().is_none_or(|&(_, bytes)| bytes + MARK_BYTES <= self.bytes) {
            self.marks.push_back((index, self.bytes));
        }
    }

    /// The last entry that can be deleted, after a checkpoint at `applied`.
    fn needless(&mut self, applied: u64, is_low_on_space: bool) -> u64 {
        let mut needless = if is_low_on_space { applied } else { self.replicated.min(applied) };
        while let Some(&(index, bytes)) = self.marks.front()
            && (index <= needless || bytes + KEPT_LOG_BYTES <= self.bytes)
        {
            needless = needless.max(index);
            self.marks.pop_front();
        }
        needless
    }
}
