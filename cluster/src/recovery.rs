//! Makes a lone node's store out of what is left of a cluster that has lost a majority for good.

use std::sync::Arc;

use keelmq_storage::disk::{Disk, Durability, Family, Write};
use keelmq_storage::ids::ShardId;
use keelmq_storage::repair::repair;
use keelmq_storage::replica::{Replica, TransferError, wipe};
use keelmq_storage::{StoreError, log};

use crate::ClusterError;
use crate::consensus::{Point, Seats, State};
use crate::record::{self, CLUSTER_KEY, COUNCIL, Membership, NODE_KEY, ROSTER_KEY};

/// The stores of stopped nodes of one cluster. The first receives what the others have.
pub struct Recovery {
    disks: Vec<Arc<dyn Disk>>,
    membership: Membership,
    shards: Vec<Survivors>,
}

struct Survivors {
    /// The store whose log is the most up to date, and where that log ends.
    best: Option<(usize, Point)>,
    is_whole: bool,
}

/// What a recovery does to a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Every majority had a copy among these, so all that was acknowledged is there.
    Whole,
    /// Its last changes may have reached only the lost nodes.
    MayBeBehind,
    /// None of these has a copy, and it starts empty.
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
        let shards = ShardId::all(shards).map(|shard| Survivors::find(&disks, shard));
        Ok(Self { shards: shards.collect::<Result<_, _>>()?, disks, membership })
    }

    pub fn fates(&self) -> impl Iterator<Item = Fate> {
        self.shards.iter().map(|shard| match shard.best {
            Some(_) if shard.is_whole => Fate::Whole,
            Some(_) => Fate::MayBeBehind,
            None => Fate::Lost,
        })
    }

    /// If this is cut short, it can be planned and run again.
    pub fn run(self) -> Result<(), ClusterError> {
        // From here on none of these copies agrees with the old cluster's log.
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
                copy(shard, &self.disks[holder], disk, end)?;
            }
            let mut replica = replayed(shard, disk)?;
            replica.leave_cluster(&mut writes)?;
            let state = State::at(end, Seats::default());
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
        let mut writes = Vec::from([CLUSTER_KEY, NODE_KEY, ROSTER_KEY].map(delete));
        writes.extend(ShardId::all(shards).map(|shard| delete(&record::group_key(shard))));
        wipe(COUNCIL, &mut writes);
        disk.write(&writes, Durability::Fsync).map_err(StoreError::from)?;
        Ok(())
    }
}

impl Survivors {
    fn find(disks: &[Arc<dyn Disk>], shard: ShardId) -> Result<Self, StoreError> {
        let mut copies = Vec::new();
        for (index, disk) in disks.iter().enumerate() {
            let state: State =
                record::load(&**disk, &record::group_key(shard))?.unwrap_or_default();
            let node = record::load::<record::Identity>(&**disk, NODE_KEY)?.map(|it| it.id);
            copies.extend(node.filter(|_| !state.is_blank()).map(|node| (index, node, state)));
        }
        let best = copies.iter().max_by_key(|(index, _, state)| (state.end(), *index == 0));
        let is_whole = best.is_some_and(|(_, _, state)| {
            let voters = &state.seats.voters;
            2 * copies.iter().filter(|(_, node, _)| voters.contains(node)).count() >= voters.len()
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

fn copy(
    shard: ShardId,
    from: &Arc<dyn Disk>,
    to: &Arc<dyn Disk>,
    end: Point,
) -> Result<(), StoreError> {
    let (mut source, mut writes) = (replayed(shard, from)?, Vec::new());
    wipe(shard, &mut writes);
    loop {
        let piece = match source.next_chunk() {
            Ok(piece) => piece,
            Err(TransferError::Store(error)) => return Err(error),
            Err(TransferError::Outrun) => {
                unreachable!("nothing else changes a stopped node's shard")
            }
        };
        writes.extend(piece.writes);
        if piece.is_last {
            writes.push(record::put(&record::group_key(shard), &State::at(end, Seats::default())));
            return Ok(to.write(&writes, Durability::Fsync)?);
        }
        to.write(&std::mem::take(&mut writes), Durability::Os)?;
    }
}
