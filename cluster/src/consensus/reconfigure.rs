//! How a leader changes its group: add a learner, send it a snapshot, let it catch up, promote it,
//! transfer leadership, remove the old voter.
//!
//! Each step follows from the configuration and the goal alone. So joining, draining and repair are
//! one mechanism, and the next leader continues wherever this one stopped.

use super::log::GroupConfig;
use super::message::ConfigChange;
use crate::ids::NodeId;

pub(crate) struct Goal<'a> {
    pub(crate) voters: &'a [NodeId],
    pub(crate) learners: &'a [NodeId],
    /// Who may lead, the best first.
    pub(crate) preferred_leaders: &'a [NodeId],
}

impl Goal<'_> {
    /// The next change on the way from `config` to this goal, for `leader` to propose.
    pub(super) fn next_change(
        &self,
        config: &GroupConfig,
        leader: NodeId,
        keeps_up: impl Fn(NodeId) -> bool,
    ) -> Option<ConfigChange> {
        let is_wanted = |node: &NodeId| self.voters.contains(node) || self.learners.contains(node);
        let unwanted = || config.learners.iter().find(|node| !is_wanted(node));
        let missing =
            || self.voters.iter().chain(self.learners).find(|node| !config.contains(**node));
        let is_ready = |node: &&NodeId| self.voters.contains(node) && keeps_up(**node);
        let ready = || config.learners.iter().find(is_ready);
        let demotion = |node| {
            if is_wanted(&node) { ConfigChange::Learner(node) } else { ConfigChange::Remove(node) }
        };
        (unwanted().copied().map(ConfigChange::Remove))
            .or_else(|| missing().copied().map(ConfigChange::Learner))
            .or_else(|| ready().copied().map(ConfigChange::Voter))
            .or_else(|| self.spare_voter(&config.voters, leader, &keeps_up).map(demotion))
    }

    /// A voter that the group can do without, those that are down first.
    fn spare_voter(
        &self,
        voters: &[NodeId],
        leader: NodeId,
        keeps_up: impl Fn(NodeId) -> bool,
    ) -> Option<NodeId> {
        if !self.voters.iter().all(|node| voters.contains(node)) {
            return None;
        }
        let spare = voters.iter().filter(|node| !self.voters.contains(node) && **node != leader);
        let spare = *spare.min_by_key(|node| keeps_up(**node))?;
        let others = voters.iter().filter(|node| **node != spare && keeps_up(**node));
        (2 * others.count() > voters.len() - 1).then_some(spare)
    }
}
