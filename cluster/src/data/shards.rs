//! This node's parts in all shards.

use std::sync::Arc;

use keelmq_storage::StoreError;
use keelmq_storage::disk::{Disk, Durability, Family};
use keelmq_storage::ids::ShardId;

use super::peers::PeerChannels;
use super::shard::Shard;
use crate::ids::NodeId;
use crate::record;

/// How many shards a node sends at once.
const MAX_TRANSFERS: usize = 2;

/// Dereferences to the shards, in the order of their ids.
pub(super) struct Shards {
    shards: Vec<Shard>,
    disk: Arc<dyn Disk>,
    /// Whether the disk holds a Raft state for every shard.
    is_adopted: bool,
    /// The number of the last snapshot transfer that this node has offered.
    last_transfer: u64,
}

impl Shards {
    pub(super) fn open(
        node: NodeId,
        count: u8,
        disk: Arc<dyn Disk>,
        durability: Durability,
        random: &mut fastrand::Rng,
    ) -> Result<Self, StoreError> {
        let open = |shard| Shard::open(shard, node, disk.clone(), durability, random.u64(..));
        let shards = ShardId::all(count).map(open).collect::<Result<_, _>>()?;
        let is_adopted = disk.get(Family::Meta, &record::group_key(ShardId(count - 1)))?.is_some();
        Ok(Self { shards, disk, is_adopted, last_transfer: 0 })
    }

    /// Puts every shard under Raft, the first time that the node is in a cluster.
    pub(super) fn adopt(&mut self, node: NodeId, is_founder: bool) -> Result<(), StoreError> {
        if self.is_adopted {
            return Ok(());
        }
        let mut writes = Vec::new();
        self.shards.iter_mut().try_for_each(|shard| shard.adopt(node, is_founder, &mut writes))?;
        self.is_adopted = true;
        Ok(self.disk.write(&writes, Durability::Fsync)?)
    }

    /// Offers snapshots to the peers that need them, and sends one chunk of each transfer.
    pub(super) fn send_snapshots(&mut self, channels: &mut PeerChannels) -> Result<(), StoreError> {
        let mut active = self.shards.iter().filter(|shard| shard.sender.is_active()).count();
        for Shard { sender, raft, replica, .. } in &mut self.shards {
            if active < MAX_TRANSFERS && !sender.is_active() {
                self.last_transfer += 1;
                sender.offer(replica.id(), self.last_transfer, raft, channels);
                active += usize::from(sender.is_active());
            }
            sender.send_chunk(raft, replica, channels)?;
        }
        Ok(())
    }
}

impl std::ops::Deref for Shards {
    type Target = [Shard];

    fn deref(&self) -> &[Shard] {
        &self.shards
    }
}

impl std::ops::DerefMut for Shards {
    fn deref_mut(&mut self) -> &mut [Shard] {
        &mut self.shards
    }
}
