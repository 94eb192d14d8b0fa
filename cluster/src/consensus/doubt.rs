//! A node that may have lost what it vouched for helps elect nobody who lacks it.
//!
//! Raft is safe only while a node remembers its votes and the entries that it has acknowledged. A
//! node in *doubt* cannot be sure of either, so it borrows both from the other voters:
//!
//! 1. It is silent, and asks them where their logs end. What was committed with its help is in one
//!    of those logs, unless a majority has been damaged.
//! 2. Once all have answered, it takes the latest term as one in which it has voted, and follows the
//!    leader. It votes for no log that ends before the longest, and that includes its own.
//! 3. The doubt ends when its own log has come that far.
//!
//! A node in doubt answers too. So a cluster in which all are in doubt, as after a power cut, elects
//! the node with the longest log. But if a majority has set its data aside, that may hold what no
//! log does. They then stay silent, and keep it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::log::{GroupConfig, LogPosition};
use crate::ids::NodeId;

/// How sure a node is that it has lost something. It is stored, so the order of variants is fixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Loss {
    /// Its last write was torn, or its files are a copy. Most likely nothing is missing, so it does
    /// not wait for a voter that is gone for good.
    Possible,
    /// Its data has turned out to be old.
    Certain,
    /// Its data was damaged, and it has started again without any.
    Total,
}

/// What a node tells one that is in doubt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Testimony {
    pub(super) term: u64,
    pub(super) end: LogPosition,
    pub(super) config: GroupConfig,
    /// What it doubts itself.
    pub(super) loss: Option<Loss>,
}

/// What a node in doubt knows of its cluster, apart from the group itself.
pub(crate) struct Surroundings<'a> {
    /// The other nodes to ask.
    pub(crate) peers: &'a [NodeId],
    /// Those whose data is gone for good.
    pub(crate) gone: &'a [NodeId],
    /// The group's configuration, as the metadata has it.
    pub(crate) config: Option<&'a GroupConfig>,
}

pub(super) struct Doubt {
    pub(super) loss: Loss,
    /// An answer to an earlier process says nothing of what has been lost since.
    pub(super) token: u64,
    answers: BTreeMap<NodeId, Testimony>,
    /// The voters that have yet to answer.
    pub(super) awaited: Vec<NodeId>,
    /// Whether a majority of the voters has set its data aside, this one included.
    pub(super) is_hopeless: bool,
    /// How far its log has to come. `None` while it is silent.
    pub(super) floor: Option<LogPosition>,
}

/// What the voters' answers come to.
pub(super) struct Finding {
    pub(super) term: u64,
    pub(super) floor: LogPosition,
    pub(super) is_voter: bool,
}

impl Doubt {
    pub(super) fn new(loss: Loss, token: u64) -> Self {
        Self {
            loss,
            token,
            answers: BTreeMap::new(),
            awaited: Vec::new(),
            is_hopeless: false,
            floor: None,
        }
    }

    pub(super) fn on_answer(&mut self, from: NodeId, mut testimony: Testimony) {
        // Any answer since the loss will do. Taking the least keeps the floor from running ahead,
        // and from staying at entries that their only holder has since lost in a crash.
        if let Some(earlier) = self.answers.get(&from) {
            testimony.end = testimony.end.min(earlier.end);
        }
        self.answers.insert(from, testimony);
    }

    /// `None` until enough have answered. `own` is this node's configuration, which may be old.
    pub(super) fn weigh(
        &mut self,
        me: NodeId,
        own: &GroupConfig,
        around: &Surroundings<'_>,
    ) -> Option<Finding> {
        let configs = self.answers.values().map(|it| &it.config).chain([own]).chain(around.config);
        let config = configs.filter(|it| !it.voters.is_empty()).max_by_key(|it| it.since)?;
        let is_excused = |id: &NodeId| self.loss == Loss::Possible && around.gone.contains(id);
        let others = config.voters.iter().filter(|id| **id != me && !is_excused(id));
        let answers = Vec::from_iter(others.clone().filter_map(|id| self.answers.get(id)));
        self.awaited = others.filter(|id| !self.answers.contains_key(id)).copied().collect();

        // A node that is no voter has helped to commit nothing. A majority can confirm that it is
        // none, and it may be needed to replace a voter that will never answer.
        let is_voter = config.voters.contains(&me);
        let has_enough =
            self.awaited.is_empty() || (!is_voter && answers.len() > self.awaited.len());
        // An old copy may date from when this node was the only voter.
        let is_confirmed = self.loss == Loss::Possible || !self.answers.is_empty();
        let emptied = 1 + answers.iter().filter(|it| it.loss == Some(Loss::Total)).count();
        self.is_hopeless = self.loss == Loss::Total
            && self.floor.is_none()
            && is_voter
            && 2 * emptied > config.voters.len();
        (has_enough && is_confirmed && !self.is_hopeless).then(|| Finding {
            term: answers.iter().map(|it| it.term).max().unwrap_or_default(),
            floor: answers.iter().map(|it| it.end).max().unwrap_or_default(),
            is_voter,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: [NodeId; 4] = [NodeId(1), NodeId(2), NodeId(3), NodeId(4)];

    fn config(voters: &[usize], since: u64) -> GroupConfig {
        GroupConfig {
            voters: voters.iter().map(|it| NODES[*it]).collect(),
            learners: vec![],
            since,
        }
    }

    /// The floor of node 0, which has lost its configuration.
    fn floor(loss: Loss, gone: &[NodeId], answers: &[(usize, u64, &GroupConfig)]) -> Option<u64> {
        let mut doubt = Doubt::new(loss, 0);
        for &(from, index, config) in answers {
            let end = LogPosition { term: 1, index };
            doubt.on_answer(
                NODES[from],
                Testimony { term: 1, end, config: config.clone(), loss: None },
            );
        }
        let around = Surroundings { peers: &NODES[1..], gone, config: None };
        Some(doubt.weigh(NODES[0], &GroupConfig::default(), &around)?.floor.index)
    }

    #[test]
    fn a_voter_needs_every_other_voter_of_the_newest_configuration() {
        let (old, new) = (&config(&[0, 1, 2], 1), &config(&[0, 1, 3], 5));
        assert_eq!(floor(Loss::Certain, &[], &[]), None);
        assert_eq!(floor(Loss::Certain, &[], &[(1, 7, old)]), None);
        assert_eq!(floor(Loss::Certain, &[], &[(1, 7, old), (2, 9, old)]), Some(9));
        assert_eq!(floor(Loss::Certain, &[], &[(1, 7, new), (2, 9, old)]), None);
        assert_eq!(floor(Loss::Certain, &[], &[(1, 7, new), (2, 9, old), (3, 8, new)]), Some(8));
    }

    #[test]
    fn only_a_possible_loss_does_without_a_voter_that_is_gone() {
        let answers = [(1, 7, &config(&[0, 1, 2], 1))];
        assert_eq!(floor(Loss::Possible, &[NODES[2]], &answers), Some(7));
        assert_eq!(floor(Loss::Certain, &[NODES[2]], &answers), None);
    }

    #[test]
    fn a_node_that_is_no_voter_needs_a_majority() {
        let config = &config(&[1, 2, 3], 1);
        assert_eq!(floor(Loss::Certain, &[], &[(1, 7, config)]), None);
        assert_eq!(floor(Loss::Certain, &[], &[(1, 7, config), (3, 6, config)]), Some(7));
    }
}
