//! Makes a lone node's store out of what is left of a cluster that has lost a majority for good.

use std::sync::Arc;

use keelmq_storage::disk::{Disk, Durability, Family, Write};
use keelmq_storage::ids::ShardId;
use keelmq_storage::repair::repair;
use keelmq_storage::replica::{Replica, TransferError, wipe};
use keelmq_storage::{CLUSTER_KEY, StoreError, log};

use crate::consensus::{GroupConfig, GroupState, LogPosition};
use crate::error::ClusterError;
use crate::record::{self, METADATA_GROUP, METADATA_KEY, Membership, NODE_KEY};

/// The stores of stopped nodes of one cluster. The first receives what the others have.
pub struct Recovery {
    disks: Vec<Arc<dyn Disk>>,
    membership: Membership,
    shards: Vec<SurvivingReplicas>,
}

struct SurvivingReplicas {
    /// The store whose log is the most up to date, and where that log ends.
    best: Option<(usize, LogPosition)>,
    is_whole: bool,
}

/// What a recovery does to a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryOutcome {
    /// These stores include a replica of every majority, so they hold all that was acknowledged.
    Whole,
    /// Its last changes may have reached only the lost nodes.
    MayBeBehind,
    /// None of these has a replica, and it starts empty.
    Lost,
}

impl Recovery {
    /// Reads, and changes nothing.
    pub fn plan(disks: Vec<Arc<dyn Disk>>, shards: u8) -> Result<Self, ClusterError> {
        let memberships = disks.iter().map(|disk| record::load::<Membership>(&**disk, CLUSTER_KEY));
        let memberships = memberships.collect::<Result<Option<Vec<_>>, _>>()?.unwrap_or_default();
        let is_shared =
            |first: &&Membership| memberships.iter().all(|it| it.cluster == first.cluster);
        let membership =
            *memberships.first().filter(is_shared).ok_or(ClusterError::NotOneCluster)?;
        let shards = ShardId::all(shards).map(|shard| SurvivingReplicas::find(&disks, shard));
        Ok(Self { shards: shards.collect::<Result<_, _>>()?, disks, membership })
    }

    pub fn outcomes(&self) -> impl Iterator<Item = RecoveryOutcome> {
        self.shards.iter().map(|shard| match shard.best {
            Some(_) if shard.is_whole => RecoveryOutcome::Whole,
            Some(_) => RecoveryOutcome::MayBeBehind,
            None => RecoveryOutcome::Lost,
        })
    }

    /// If this is cut short, it can be planned and run again.
    pub fn run(self) -> Result<(), ClusterError> {
        // From here on none of these replicas agrees with the old cluster's log.
        let left = [record::put(CLUSTER_KEY, &Membership { has_left: true, ..self.membership })];
        self.disks
            .iter()
            .try_for_each(|disk| disk.write(&left, Durability::Fsync))
            .map_err(StoreError::from)?;

        let (disk, mut writes) = (&self.disks[0], Vec::new());
        for (shard, survivors) in (0..).map(ShardId).zip(&self.shards) {
            let Some((holder, end)) = survivors.best else {
                wipe(shard, &mut writes);
                continue;
            };
            if holder != 0 {
                transfer_snapshot(shard, &self.disks[holder], disk, end)?;
            }
            let mut replica = replayed(shard, disk)?;
            replica.leave_cluster(&mut writes)?;
            let state = GroupState::at(end, GroupConfig::default());
            writes.extend([
                log::trim(shard, end.index),
                record::put(&record::group_key(shard), &state),
            ]);
        }
        disk.write(&writes, Durability::Fsync).map_err(StoreError::from)?;
        // A shard that has gone back in time must not reuse numbers that the others remember.
        let shards = self.shards.len() as u8;
        repair(disk.clone(), shards)?;

        let delete = |key: &[u8]| Write::Delete { family: Family::Meta, key: key.into() };
        let mut writes = Vec::from([CLUSTER_KEY, NODE_KEY, METADATA_KEY].map(delete));
        writes.extend(ShardId::all(shards).map(|shard| delete(&record::group_key(shard))));
        wipe(METADATA_GROUP, &mut writes);
        disk.write(&writes, Durability::Fsync).map_err(StoreError::from)?;
        Ok(())
    }
}

impl SurvivingReplicas {
    fn find(disks: &[Arc<dyn Disk>], shard: ShardId) -> Result<Self, StoreError> {
        let mut replicas = Vec::new();
        for (index, disk) in disks.iter().enumerate() {
            let state: GroupState =
                record::load(&**disk, &record::group_key(shard))?.unwrap_or_default();
            let node = record::load::<record::Identity>(&**disk, NODE_KEY)?.map(|it| it.id);
            replicas.extend(node.filter(|_| !state.is_blank()).map(|node| (index, node, state)));
        }
        let best = replicas.iter().max_by_key(|(index, _, state)| (state.end(), *index == 0));
        let is_whole = best.is_some_and(|(_, _, state)| {
            let voters = &state.config.voters;
            2 * replicas.iter().filter(|(_, node, _)| voters.contains(node)).count() >= voters.len()
        });
        Ok(Self { best: best.map(|(index, _, state)| (*index, state.end())), is_whole })
    }
}

/// Entries that are not known to be committed may have been acknowledged, so all are applied.
fn replayed(shard: ShardId, disk: &Arc<dyn Disk>) -> Result<Replica, StoreError> {
    let mut replica = Replica::load(shard, disk.clone(), Durability::Fsync)?;
    replica.replay(u64::MAX)?;
    Ok(replica)
}

fn transfer_snapshot(
    shard: ShardId,
    from: &Arc<dyn Disk>,
    to: &Arc<dyn Disk>,
    end: LogPosition,
) -> Result<(), StoreError> {
    let (mut source, mut writes) = (replayed(shard, from)?, Vec::new());
    wipe(shard, &mut writes);
    loop {
        let chunk = match source.next_chunk() {
            Ok(chunk) => chunk,
            Err(TransferError::Store(error)) => return Err(error),
            Err(TransferError::Outrun) => {
                unreachable!("nothing else changes a stopped node's shard")
            }
        };
        writes.extend(chunk.writes);
        if chunk.is_last {
            writes.push(record::put(
                &record::group_key(shard),
                &GroupState::at(end, GroupConfig::default()),
            ));
            return Ok(to.write(&writes, Durability::Fsync)?);
        }
        to.write(&std::mem::take(&mut writes), Durability::Os)?;
    }
}
