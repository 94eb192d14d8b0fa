//! The latest report from each member.

use std::collections::BTreeMap;
use std::time::Duration;

use super::message::Report;
use crate::ids::{NodeId, Uptime};
use crate::metadata::ClusterMetadata;

/// A node is unsteady once it has fallen silent this often. It is steady again after
/// `RECOVERY_TIMEOUTS` failure timeouts without a lapse.
const UNSTEADY_LAPSES: u32 = 3;
const RECOVERY_TIMEOUTS: u32 = 10;

pub(super) struct Reports {
    /// With when each arrived.
    by_node: BTreeMap<NodeId, (Uptime, Report)>,
    /// How often each has been silent for as long as an election waits, and when it last was.
    lapses: BTreeMap<NodeId, (u32, Uptime)>,
    /// When this node last woke from a pause of its own.
    woke_at: Uptime,
    timeout: Duration,
}

impl Reports {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { by_node: BTreeMap::new(), lapses: BTreeMap::new(), woke_at: Uptime::ZERO, timeout }
    }

    /// After a pause of its own, a node cannot tell who else was silent.
    pub(super) fn on_own_pause(&mut self, now: Uptime) {
        self.woke_at = now;
    }

    /// Returns whether it is newer than the last.
    pub(super) fn insert(&mut self, node: NodeId, report: Report, now: Uptime) -> bool {
        let is_new = self
            .latest(node)
            .is_none_or(|it| (it.epoch, it.sent_at) <= (report.epoch, report.sent_at));
        let starts = report.epoch.starts;
        if is_new
            && let Some((at, last)) = self.by_node.insert(node, (now, report))
            && last.epoch.starts == starts
            && now > at.max(self.woke_at) + self.timeout / 3
        {
            let (count, latest) = self.lapses.entry(node).or_default();
            (*count, *latest) = (count.saturating_add(1), now);
        }
        is_new
    }

    pub(super) fn prune(&mut self, metadata: &ClusterMetadata, now: Uptime) {
        self.by_node.retain(|node, _| metadata.members.contains_key(node));
        self.lapses.retain(|_, (_, at)| now < *at + self.timeout * RECOVERY_TIMEOUTS);
    }

    pub(super) fn unsteady(&self) -> impl Iterator<Item = NodeId> {
        self.lapses.iter().filter(|(_, (count, _))| *count >= UNSTEADY_LAPSES).map(|(id, _)| *id)
    }

    pub(super) fn latest(&self, node: NodeId) -> Option<&Report> {
        self.by_node.get(&node).map(|(_, report)| report)
    }

    /// A time after which `node` has followed no controller of a term before `term`.
    pub(super) fn term_since(&self, node: NodeId, term: u64) -> Option<Uptime> {
        let (at, report) = self.by_node.get(&node).filter(|(_, it)| it.term.0 == term)?;
        Some(at.saturating_sub(report.term.1))
    }

    /// The reports that have not timed out.
    pub(super) fn current(&self, now: Uptime) -> impl Iterator<Item = (NodeId, &Report)> {
        let current = self.by_node.iter().filter(move |(_, (at, _))| now <= *at + self.timeout);
        current.map(|(node, (_, report))| (*node, report))
    }

    pub(super) fn current_of(&self, node: NodeId, now: Uptime) -> Option<&Report> {
        self.by_node
            .get(&node)
            .filter(|(at, _)| now <= *at + self.timeout)
            .map(|(_, report)| report)
    }

    /// Whether `node` has reported within half a timeout. A dead node fails this well before the
    /// others report that they no longer hear it.
    pub(super) fn is_fresh(&self, node: NodeId, now: Uptime) -> bool {
        self.by_node.get(&node).is_some_and(|(at, _)| now <= *at + self.timeout / 2)
    }

    pub(super) fn are_linked(&self, a: NodeId, b: NodeId) -> bool {
        let hears = |node, other| self.latest(node).is_some_and(|it| it.hears.contains(&other));
        hears(a, b) && hears(b, a)
    }
}
