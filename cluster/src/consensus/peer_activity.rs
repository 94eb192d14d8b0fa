//! Which peers of a group answer, and keep up with its log.

use std::collections::BTreeMap;

use crate::ids::NodeId;

/// A peer that has been silent for longer is not relied on.
const RESPONSIVE_TICKS: u64 = 3;

#[derive(Default)]
pub(super) struct PeerActivity {
    /// The tick of each peer's last message.
    last_heard: BTreeMap<NodeId, u64>,
    /// The commit index at the last two ticks, the older first.
    past_commits: [u64; 2],
}

impl PeerActivity {
    pub(super) fn on_message(&mut self, from: NodeId, tick: u64) {
        self.last_heard.insert(from, tick);
    }

    pub(super) fn on_tick(&mut self, commit: u64) {
        self.past_commits = [self.past_commits[1], commit];
    }

    pub(super) fn is_responsive(&self, node: NodeId, tick: u64) -> bool {
        self.last_heard.get(&node).is_some_and(|heard| tick - heard <= RESPONSIVE_TICKS)
    }

    /// Whether `node` answers, and its log, which ends at `matched`, is at most two ticks behind.
    pub(super) fn keeps_up(&self, node: NodeId, matched: u64, tick: u64) -> bool {
        self.is_responsive(node, tick) && matched >= self.past_commits[0].max(1)
    }
}
