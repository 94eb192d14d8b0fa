//! Collects commands into numbered batches, and decides when those must go out.

use std::time::Duration;

use crate::ids::{Incarnation, ShardId};
use crate::log::{Batch, Command};
use crate::time::Timestamp;

/// How long a commit that nobody waits for may be put off, so that later commands can share it.
const LINGER: Duration = Duration::from_millis(500);

/// In a cluster the proposer cannot see whether a queue waits for an acknowledgement.
const CLUSTER_LINGER: Duration = Duration::from_millis(2);

/// Commands of this weight go out at once, whoever waits.
const MAX_LINGERING_BYTES: usize = 128 << 10;

/// A batch takes no further command at this weight.
const MAX_BATCH_BYTES: usize = 1 << 20;

pub(crate) struct Batcher {
    pub(crate) incarnation: Incarnation,
    pub(crate) now: Timestamp,
    /// By shard.
    open: Vec<OpenBatch>,
    /// The batches that are complete and have not been taken.
    sealed: Vec<Batch>,
    /// When the commands must go out. `None` while there are none.
    due: Option<Timestamp>,
    lingering_bytes: usize,
}

/// The batch that is being filled for one shard.
#[derive(Default)]
struct OpenBatch {
    commands: Vec<Command>,
    bytes: usize,
    /// The number of the batch before it. The first batch is 1.
    sealed: u64,
}

/// Whether a command must go out at once, or may wait to share a commit with later ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    Now,
    Linger,
}

impl Batcher {
    pub(crate) fn new(incarnation: Incarnation, shards: u8) -> Self {
        let open = (0..shards).map(|_| OpenBatch::default()).collect();
        Self {
            incarnation,
            now: Timestamp::default(),
            open,
            sealed: Vec::new(),
            due: None,
            lingering_bytes: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn propose(&mut self, shard: ShardId, command: Command, urgency: Urgency) {
        if self.open[shard.index()].bytes >= MAX_BATCH_BYTES {
            self.seal(shard);
        }
        let open = &mut self.open[shard.index()];
        let weight = open.commands.push_mut(command).weight();
        open.bytes += weight;
        self.lingering_bytes += weight;
        if urgency == Urgency::Now || self.lingering_bytes >= MAX_LINGERING_BYTES {
            self.hurry();
        } else if self.due.is_none() {
            self.due = Some(self.now.after(if self.is_alone() { LINGER } else { CLUSTER_LINGER }));
        }
    }

    #[inline]
    pub(crate) fn hurry(&mut self) {
        self.due = Some(Timestamp::default());
    }

    /// When [`Self::take_batches`] has to be called.
    #[inline]
    pub(crate) fn due(&self) -> Option<Timestamp> {
        self.due
    }

    pub(crate) fn take_batches(&mut self) -> Vec<Batch> {
        (self.due, self.lingering_bytes) = (None, 0);
        self.shard_ids().for_each(|shard| self.seal(shard));
        std::mem::take(&mut self.sealed)
    }

    /// The last batch that has a command for `shard`, sealed or not.
    pub(super) fn latest_batch(&self, shard: ShardId) -> u64 {
        self.open[shard.index()].latest()
    }

    #[inline]
    pub(crate) fn is_alone(&self) -> bool {
        self.incarnation == Incarnation::ALONE
    }

    pub(crate) fn shards(&self) -> usize {
        self.open.len()
    }

    pub(crate) fn shard_of(&self, name: &[u8]) -> ShardId {
        ShardId::of(name, self.open.len())
    }

    pub(super) fn shard_ids(&self) -> impl Iterator<Item = ShardId> + use<> {
        ShardId::all(self.open.len() as u8)
    }

    /// Makes the batches go out now, unless `batch` has gone already.
    pub(super) fn hurry_batch(&mut self, shard: ShardId, batch: u64) {
        if self.open[shard.index()].sealed < batch {
            self.hurry();
        }
    }

    fn seal(&mut self, shard: ShardId) {
        let open = &mut self.open[shard.index()];
        if !open.commands.is_empty() {
            open.sealed += 1;
            // The next batch is likely to be about as long.
            let next = Vec::with_capacity(open.commands.len().min(1024) + 1);
            let (commands, bytes) = (std::mem::replace(&mut open.commands, next), open.bytes);
            self.sealed.push(Batch { shard, number: open.sealed, commands, bytes });
            open.bytes = 0;
        }
    }
}

impl OpenBatch {
    #[inline]
    fn latest(&self) -> u64 {
        self.sealed + u64::from(!self.commands.is_empty())
    }
}
