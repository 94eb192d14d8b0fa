//! How a leader moves its group: add a learner, copy, catch up, promote, hand over, remove.
//!
//! Each step follows from the seats and the goal alone. So joining, draining and repair are one
//! mechanism, and the next leader takes it up wherever this one stopped.

use raft::eraftpb::ConfChange;

use super::message::Change;
use super::{ELECTION_TICKS, Group};
use crate::NodeId;

/// A peer that has been silent for longer is not counted on.
const RESPONSIVE_TICKS: u64 = 3;

/// A handover holds up proposals, so one that failed is not tried again at once.
const HANDOVER_PAUSE_TICKS: u64 = 4 * ELECTION_TICKS as u64;

pub(crate) struct Goal<'a> {
    pub(crate) voters: &'a [NodeId],
    pub(crate) learners: &'a [NodeId],
    /// Who may lead, the best first.
    pub(crate) heirs: &'a [NodeId],
}

impl Group {
    /// Takes one step towards `goal`, if this node leads.
    pub(crate) fn steer(&mut self, goal: &Goal<'_>) {
        if self.lead().is_none() || !self.takes_proposals() || self.raft.raft.has_pending_conf() {
            return;
        }
        if let Some(change) = self.next_change(goal) {
            _ = self.raft.propose_conf_change(change.value(), ConfChange::default());
        } else if self.raft.raft.raft_log.last_index() < self.seats_known_at {
            self.propose(Vec::new());
        } else if let Some(heir) =
            self.heir(goal.heirs).filter(|_| self.ticks >= self.next_handover)
        {
            self.next_handover = self.ticks + HANDOVER_PAUSE_TICKS;
            self.raft.transfer_leader(heir.0);
        }
    }

    fn next_change(&self, goal: &Goal<'_>) -> Option<Change> {
        let seats = self.seats();
        let is_wanted = |node: &NodeId| goal.voters.contains(node) || goal.learners.contains(node);
        let unwanted = || seats.learners.iter().find(|node| !is_wanted(node));
        let missing =
            || goal.voters.iter().chain(goal.learners).find(|node| !seats.contains(**node));
        let is_ready = |node: &&NodeId| goal.voters.contains(node) && self.keeps_up(**node);
        let ready = || seats.learners.iter().find(is_ready);
        let demotion =
            |node| if is_wanted(&node) { Change::Learner(node) } else { Change::Remove(node) };
        (unwanted().copied().map(Change::Remove))
            .or_else(|| missing().copied().map(Change::Learner))
            .or_else(|| ready().copied().map(Change::Voter))
            .or_else(|| self.spare_voter(goal).map(demotion))
    }

    /// A voter that the group can do without, those that are down first.
    fn spare_voter(&self, goal: &Goal<'_>) -> Option<NodeId> {
        let voters = &self.seats().voters;
        if !goal.voters.iter().all(|node| voters.contains(node)) {
            return None;
        }
        let spare = voters.iter().filter(|node| !goal.voters.contains(node) && **node != self.id());
        let spare = *spare.min_by_key(|node| self.keeps_up(**node))?;
        let others = voters.iter().filter(|node| **node != spare && self.keeps_up(**node));
        (2 * others.count() > voters.len() - 1).then_some(spare)
    }

    /// The best of `heirs` that could take over now, unless that is this node.
    pub(crate) fn heir(&self, heirs: &[NodeId]) -> Option<NodeId> {
        let can_lead = |node: &NodeId| self.seats().voters.contains(node) && self.keeps_up(*node);
        heirs.iter().copied().find(can_lead).filter(|heir| *heir != self.id())
    }

    fn keeps_up(&self, node: NodeId) -> bool {
        let matched = self.raft.raft.prs().get(node.0).map_or(0, |progress| progress.matched);
        node == self.id() || (self.is_responsive(node) && matched >= self.past_commits[0].max(1))
    }

    fn is_responsive(&self, node: NodeId) -> bool {
        self.heard.get(&node).is_some_and(|tick| self.ticks - tick <= RESPONSIVE_TICKS)
    }

    /// The peers that need entries from before the start of the log. A new leader cannot wait with
    /// these until it has committed, for its majority may be among them.
    pub(crate) fn in_need_of_copy(&self) -> impl Iterator<Item = NodeId> {
        let base = self.state().base.index;
        let behind =
            self.raft.raft.prs().iter().filter(move |(_, progress)| progress.next_idx <= base);
        behind
            .map(|(id, _)| NodeId(*id))
            .filter(|node| self.is_elected() && self.is_responsive(*node))
    }

    /// Sends a peer entries from after `index`, where it says that it stands.
    pub(crate) fn go_on_from(&mut self, node: NodeId, index: u64) {
        let is_leader = self.is_elected();
        if let Some(progress) = self.raft.raft.mut_prs().get_mut(node.0).filter(|_| is_leader) {
            progress.become_probe();
            (progress.matched, progress.next_idx) = (progress.matched.min(index), index + 1);
            self.raft.raft.send_append(node.0);
        }
    }

    /// The index up to which every peer has the log, as far as a leader knows.
    pub(crate) fn replicated(&self) -> u64 {
        self.raft.raft.prs().iter().map(|(_, progress)| progress.matched).min().unwrap_or(0)
    }

    /// How many committed entries `node` lacks, as far as a leader knows. `None` if it has no copy.
    pub(crate) fn lag(&self, node: NodeId) -> Option<u64> {
        let progress = self.raft.raft.prs().get(node.0)?;
        let has_copy = progress.next_idx > self.state().base.index;
        has_copy.then(|| self.raft.raft.raft_log.committed.saturating_sub(progress.matched))
    }
}
