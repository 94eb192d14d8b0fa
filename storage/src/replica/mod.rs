//! One copy of a shard: it applies the committed log, and while it leads it also does the rest.

mod copy;
mod lead;
mod notice;
mod pressure;
mod query;
mod snapshot;

use std::sync::Arc;

use self::copy::Copying;
pub use self::copy::{CopyError, Piece, wipe};
pub use self::lead::Chore;
use self::lead::{Lead, Voice};
pub use self::notice::{Audience, Notice};
pub use self::pressure::LargeQueue;
pub use self::query::{Answer, Query};
use self::snapshot::Snapshots;
pub(crate) use self::snapshot::{Bookmark, Page};
use crate::disk::{Disk, Durability, Family, Write};
use crate::log::{self, Batch, LogEntry};
use crate::shard::{Effects, Shard, Unheard};
use crate::{Host, RouteChange, ShardId, StoreError};

/// One log entry can weigh any amount if its messages fan out widely. At either of these a shard
/// does not wait for the entry's end.
const URGENT_CHECKPOINT_KEYS: usize = 40_000;
const URGENT_CHECKPOINT_WEIGHT: usize = 16 << 20;

pub struct Replica {
    shard: Shard,
    disk: Arc<dyn Disk>,
    durability: Durability,
    /// `None` while another copy leads.
    lead: Option<Lead>,
    copying: Option<Copying>,
    /// For backups. `None` while another copy leads.
    snapshots: Option<Snapshots>,
}

impl Replica {
    /// Reads the last checkpoint.
    pub fn load(
        id: ShardId,
        disk: Arc<dyn Disk>,
        durability: Durability,
    ) -> Result<Self, StoreError> {
        let shard = Shard::load(id, disk.clone())?;
        Ok(Self { shard, disk, durability, lead: None, copying: None, snapshots: None })
    }

    /// Applies the stored log up to the entry `last`, or to its end. The connections that it
    /// speaks of are gone, so nobody hears of it.
    pub fn replay(&mut self, last: u64) -> Result<(), StoreError> {
        while self.applied() < last {
            let values = log::read(
                &*self.disk,
                self.id(),
                self.applied() + 1..last.saturating_add(1),
                1 << 20,
            )?;
            if values.is_empty() {
                break;
            }
            for value in values {
                self.apply_with(LogEntry::decode(&value)?, &mut Unheard)?;
            }
        }
        self.shard.reset_statistics();
        Ok(())
    }

    /// Applies the next entry of the log.
    pub fn apply(
        &mut self,
        entry: LogEntry,
        audience: &mut impl Audience,
    ) -> Result<(), StoreError> {
        let Some(mut lead) = self.lead.take() else { return self.apply_with(entry, &mut Unheard) };
        let applied = self.apply_with(entry, &mut Voice { lead: &mut lead, audience });
        lead.acknowledge(self.shard.outbox(), audience);
        self.lead = Some(lead);
        applied
    }

    fn apply_with(
        &mut self,
        entry: LogEntry,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let done = self.shard.begin_entry(entry.now, effects)?;
        if done > entry.commands.len() {
            return Err(StoreError::inconsistent(Family::Log, "an entry is too short"));
        }
        for command in entry.commands.into_iter().skip(done) {
            let last_cut = self.shard.last_cut();
            self.shard.apply(command, effects)?;
            if self.shard.last_cut() != last_cut {
                self.take_snapshot(self.shard.last_cut())?;
            } else if self.shard.unwritten_keys() >= URGENT_CHECKPOINT_KEYS
                || self.shard.weight() >= URGENT_CHECKPOINT_WEIGHT
            {
                self.write_checkpoint(self.durability)?;
            }
        }
        self.shard.finish_entry(effects)?;
        self.shard.end_entry(entry.stored_len);
        Ok(())
    }

    fn write_checkpoint(&mut self, durability: Durability) -> Result<(), StoreError> {
        let mut writes = Vec::new();
        self.checkpoint(&mut writes);
        Ok(self.disk.write(&writes, durability)?)
    }

    /// Moves all that has changed to `writes`, which must be written before this is used again.
    /// The log is then needed only from the entry after [`Self::applied`].
    pub fn checkpoint(&mut self, writes: &mut Vec<Write>) {
        let start = writes.len();
        self.shard.checkpoint(writes);
        if let Some(copying) = &mut self.copying {
            copying.follow(&writes[start..]);
        }
    }

    /// Forgets the cluster's nodes and their connections, and checkpoints.
    pub fn leave_cluster(&mut self, writes: &mut Vec<Write>) -> Result<(), StoreError> {
        self.shard.forget_origins()?;
        self.shard.forget_received();
        self.shard.reseat(&mut Unheard)?;
        self.checkpoint(writes);
        Ok(())
    }

    /// Notes in a batch which sessions may not read its messages, before it enters the log.
    pub fn screen(&mut self, batch: &mut Batch, host: &mut impl Host) {
        if host.restricts_reading() {
            for share in batch.commands.iter_mut().filter_map(|command| command.share()) {
                self.shard.screen(share, host);
            }
        }
    }

    /// Shows `visit` all the routes that lead to this shard.
    pub fn routes(&self, visit: impl FnMut(RouteChange<'_>)) {
        self.shard.routes(visit);
    }

    /// How many changes of route the shard has made.
    pub fn route_version(&self) -> u64 {
        self.shard.route_version()
    }

    pub fn id(&self) -> ShardId {
        self.shard.id()
    }

    /// The index of the last entry that is wholly applied.
    pub fn applied(&self) -> u64 {
        self.shard.applied()
    }

    /// Whether it holds no session and no message.
    pub fn is_empty(&self) -> bool {
        self.shard.is_empty()
    }

    pub(crate) fn shard(&self) -> &Shard {
        &self.shard
    }

    pub(crate) fn sweep(&mut self) -> Result<bool, StoreError> {
        self.shard.sweep()
    }
}
