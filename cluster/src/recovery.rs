//! Makes a lone node's store out of what is left of a cluster that has lost a majority for good.

use std::collections::BTreeSet;

use keelmq_storage::directory;
use keelmq_storage::disk::Durability;
use keelmq_storage::ids::ShardId;
use keelmq_storage::journal::Record;
use keelmq_storage::repair::repair_recovered;
use keelmq_storage::replica::{Replica, TransferError, wipe};
use keelmq_storage::store::Storage;
use keelmq_storage::{CLUSTER_KEY, StoreError, covered_key};

use crate::consensus::{GroupConfig, GroupState, LogPosition, Loss};
use crate::error::ClusterError;
use crate::record::{
    self, METADATA_GROUP, METADATA_KEY, Membership, NODE_KEY, PEERS_KEY, RESET_KEY,
};
use crate::start;

/// The stores of stopped nodes of one cluster. The first receives what the others have.
pub struct Recovery {
    stores: Vec<Storage>,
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
    /// Records that `storage` was damaged, so that it counts for less than an intact one.
    pub fn distrust(storage: &Storage) -> Result<(), StoreError> {
        record::write(storage, start::doubt(storage, Loss::Certain)?)
    }

    /// Reads, and changes nothing.
    pub fn plan(stores: Vec<Storage>, shards: u8) -> Result<Self, ClusterError> {
        let memberships =
            stores.iter().map(|storage| record::load::<Membership>(storage, CLUSTER_KEY));
        let memberships = memberships.collect::<Result<Option<Vec<_>>, _>>()?.unwrap_or_default();
        let is_shared =
            |first: &&Membership| memberships.iter().all(|it| it.cluster == first.cluster);
        let membership =
            *memberships.first().filter(is_shared).ok_or(ClusterError::NotOneCluster)?;
        let shards = ShardId::all(shards).map(|shard| SurvivingReplicas::find(&stores, shard));
        Ok(Self { shards: shards.collect::<Result<_, _>>()?, stores, membership })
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
        let left = record::put(CLUSTER_KEY, &Membership { has_left: true, ..self.membership });
        // What a folder recorded before it joined the cluster is out of date.
        let shards = self.shards.len() as u8;
        let outdated =
            || ShardId::all(shards).map(|it| Record::Value(covered_key(it).into(), None));
        for storage in &self.stores {
            record::write(storage, outdated().chain([left.clone()]))?;
        }
        let storage = &self.stores[0];
        for (shard, survivors) in (0..).map(ShardId).zip(&self.shards) {
            match survivors.best {
                Some((0, end)) => leave_cluster(shard, storage, end)?,
                Some((holder, end)) => {
                    discard(shard, storage)?;
                    transfer_snapshot(shard, &self.stores[holder], storage)?;
                    leave_cluster(shard, storage, end)?;
                }
                None => discard(shard, storage)?,
            }
        }
        // A shard that has gone back in time must not reuse numbers that the others remember.
        repair_recovered(storage, shards, !self.shards[directory::SHARD.index()].is_whole)?;

        let delete = |key: &[u8]| Record::Value(key.into(), None);
        let groups = ShardId::all(shards).chain([METADATA_GROUP]);
        let keys = |it| [record::group_key(it), record::doubt_key(it)].map(|key| delete(&key));
        let groups = groups.flat_map(|it| keys(it).into_iter().chain([Record::Clear(it)]));
        storage.disk.set_member(None).map_err(StoreError::from)?;
        let own = [CLUSTER_KEY, NODE_KEY, METADATA_KEY, PEERS_KEY, RESET_KEY];
        record::write(storage, groups.chain(own.map(delete)))?;
        Ok(self.stores.iter().try_for_each(Storage::close)?)
    }
}

impl SurvivingReplicas {
    fn find(stores: &[Storage], shard: ShardId) -> Result<Self, StoreError> {
        let mut replicas = Vec::new();
        for (index, storage) in stores.iter().enumerate() {
            let state: GroupState =
                record::load(storage, &record::group_key(shard))?.unwrap_or_default();
            let node = record::load::<record::Identity>(storage, NODE_KEY)?.map(|it| it.id);
            let loss = record::load(storage, &record::doubt_key(shard))?;
            // A replica that has lost entries vouches for no majority.
            let voter = node.filter(|_| loss < Some(Loss::Certain));
            replicas.extend((node.is_some() && !state.is_blank()).then_some((index, voter, state)));
        }
        let best = replicas
            .iter()
            .max_by_key(|(index, voter, state)| (state.end(), voter.is_some(), *index == 0));
        let is_whole = best.is_some_and(|(_, voter, state)| {
            let voters = &state.config.voters;
            let intact = replicas.iter().filter_map(|(_, voter, _)| *voter);
            let intact = BTreeSet::from_iter(intact.filter(|node| voters.contains(node)));
            voter.is_some() && 2 * intact.len() >= voters.len()
        });
        Ok(Self { best: best.map(|(index, _, state)| (*index, state.end())), is_whole })
    }
}

/// Entries that are not known to be committed may have been acknowledged, so all are applied.
fn replayed(shard: ShardId, storage: &Storage) -> Result<Replica, StoreError> {
    let mut replica = Replica::load(shard, storage)?;
    replica.replay(None)?;
    Ok(replica)
}

/// Moves a shard's log, which ends at `end`, into its checkpoint.
fn leave_cluster(shard: ShardId, storage: &Storage, end: LogPosition) -> Result<(), StoreError> {
    let mut replica = replayed(shard, storage)?;
    replica.leave_cluster()?;
    replica.checkpoint();
    storage.checkpoints.flush()?;
    restart_group(shard, storage, &GroupState::at(end, GroupConfig::default()))
}

fn discard(shard: ShardId, storage: &Storage) -> Result<(), StoreError> {
    restart_group(shard, storage, &GroupState::default())?;
    Ok(storage.disk.write(&wipe(shard), Durability::Fsync)?)
}

fn restart_group(shard: ShardId, storage: &Storage, state: &GroupState) -> Result<(), StoreError> {
    record::write(storage, [Record::Clear(shard), record::put(&record::group_key(shard), state)])
}

fn transfer_snapshot(shard: ShardId, from: &Storage, to: &Storage) -> Result<(), StoreError> {
    let mut source = replayed(shard, from)?;
    loop {
        let chunk = match source.next_chunk() {
            Ok(chunk) => chunk,
            Err(TransferError::Store(error)) => return Err(error),
            Err(TransferError::Outrun) => {
                unreachable!("nothing else changes a stopped node's shard")
            }
        };
        to.disk.write(&chunk.writes, Durability::Os)?;
        if chunk.is_last {
            return from.checkpoints.flush();
        }
    }
}
