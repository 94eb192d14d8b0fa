//! Whether a node is ready: clients can be sent to it, and another node can be restarted.
//!
//! A shard that is down makes no node unready, since no other node could serve it either.

use std::collections::BTreeSet;

use keelmq_storage::ids::ShardSet;

use super::status::StatusSources;
use crate::ids::{NodeId, Uptime};
use crate::metadata::{ClusterMetadata, Standing};
use crate::view::{Health, Intent};

impl StatusSources<'_> {
    /// Why the node is not ready, if it is not. `led` are the shards that have a leader.
    pub(super) fn problem(
        &self,
        metadata: &ClusterMetadata,
        led: ShardSet,
        now: Uptime,
    ) -> Option<String> {
        let Health { intent, is_serving, replicas, .. } = self.health;
        let (group, behind) = (&self.metadata_group.raft, replicas.behind.intersection(led));
        let waiting_for = |voters: &mut dyn Iterator<Item = &NodeId>| {
            let names = self.missing(metadata, voters, now);
            if names.is_empty() {
                String::new()
            } else {
                format!(". It waits for {}", names.join(", "))
            }
        };
        let shard_voters = || metadata.shards.iter().flat_map(|it| &it.config.voters);
        Some(if *intent == Intent::Sick {
            "its disk hangs or fails".into()
        } else if group.is_hopeless() {
            "a majority has set damaged data aside. See `keelmq cluster recover`".into()
        } else if self.lease_holder.lease().is_none_or(|(_, end)| end < now) {
            let why = match group.is_silent() {
                true => "it may have lost data, and only the other replicas can tell",
                false => "it has no lease: it cannot reach a majority, or a node that has one",
            };
            format!("{why}{}", waiting_for(&mut group.config().voters.iter()))
        } else if !metadata.is_formed {
            "the cluster is forming".into()
        } else if metadata.standing(self.node.id) == Some(Standing::Draining) {
            "it is being drained".into()
        } else if led.is_empty() {
            format!("no shard has a leader{}", waiting_for(&mut shard_voters()))
        } else if !is_serving && usize::from(led.len()) < metadata.shards.len() {
            let leaderless = metadata.shards.len() - usize::from(led.len());
            format!(
                "it needs the routes of {leaderless} shards that have no leader{}",
                waiting_for(&mut shard_voters())
            )
        } else if !is_serving {
            "it is fetching routes".into()
        } else if !behind.is_empty() {
            let awaited = waiting_for(&mut replicas.awaited.iter());
            format!("its replicas have yet to catch up in {} of the shards{awaited}", behind.len())
        } else if group.is_in_doubt() && group.config().voters.contains(&self.node.id) {
            format!(
                "its copy of the metadata has yet to catch up{}",
                waiting_for(&mut group.awaited().iter())
            )
        } else if self.is_replacing(metadata, led) {
            "it is taking over the replicas of its former data folder".into()
        } else {
            return None;
        })
    }

    /// The names of those of `nodes` that are down or sick.
    pub(super) fn missing<'a>(
        &self,
        metadata: &ClusterMetadata,
        nodes: impl Iterator<Item = &'a NodeId>,
        now: Uptime,
    ) -> Vec<String> {
        let is_well = |id| {
            self.reports.current_of(id, now).is_some_and(|it| it.health.intent != Intent::Sick)
        };
        let missing = nodes.filter(|id| **id != self.node.id && !is_well(**id));
        let names = missing.filter_map(|id| Some(metadata.members.get(id)?.name.clone()));
        BTreeSet::from_iter(names).into_iter().collect()
    }

    /// Whether a group that works still counts on the member that this node has replaced.
    fn is_replacing(&self, metadata: &ClusterMetadata, led: ShardSet) -> bool {
        let name = metadata.members.get(&self.node.id).map(|it| &it.name);
        let is_former = |id: &NodeId| {
            metadata
                .members
                .get(id)
                .is_some_and(|it| it.standing == Standing::Removed && Some(&it.name) == name)
        };
        let shards = led.iter().filter_map(|shard| metadata.shards.get(shard.index()));
        let configs = shards.map(|it| &it.config).chain([self.metadata_group.raft.config()]);
        configs.flat_map(|config| &config.voters).any(is_former)
    }
}
