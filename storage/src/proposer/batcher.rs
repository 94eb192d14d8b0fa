//! Collects commands into numbered batches.

use crate::ids::{Incarnation, ProposerId, ShardId, ShardSet};
use crate::log::{Batch, Command};
use crate::time::Timestamp;

/// A batch takes no further command at this weight.
const MAX_BATCH_BYTES: usize = 256 << 10;

pub(crate) struct Batcher {
    pub(crate) id: ProposerId,
    pub(crate) now: Timestamp,
    /// By shard.
    open: Vec<OpenBatch>,
    /// The shards whose open batch has a command.
    filled: ShardSet,
    /// The batches that are complete and have not been taken.
    sealed: Vec<Batch>,
}

/// The batch that is being filled for one shard.
#[derive(Default)]
struct OpenBatch {
    commands: Vec<Command>,
    bytes: usize,
    /// The number of the batch before it, and its length. The first batch is 1.
    sealed: u64,
    sealed_len: usize,
    /// The number of the last batch that somebody waits for.
    urgent: u64,
}

/// Whether a command must be committed at once, or may wait to share a commit with later ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    Now,
    Linger,
}

impl Batcher {
    pub(crate) fn new(id: ProposerId, shards: u8) -> Self {
        let open = (0..shards).map(|_| OpenBatch::default()).collect();
        Self {
            id,
            now: Timestamp::default(),
            open,
            filled: ShardSet::default(),
            sealed: Vec::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn propose(&mut self, shard: ShardId, command: Command, urgency: Urgency) {
        if !self.filled.contains(shard) || self.open[shard.index()].bytes >= MAX_BATCH_BYTES {
            self.begin(shard);
        }
        let open = &mut self.open[shard.index()];
        open.bytes += open.commands.push_mut(command).weight();
        if urgency == Urgency::Now {
            open.urgent = open.sealed + 1;
        }
    }

    pub(crate) fn take_batches(&mut self) -> impl Iterator<Item = Batch> {
        self.filled.iter().for_each(|shard| self.seal(shard));
        self.sealed.drain(..)
    }

    /// The last batch that has a command for `shard`, sealed or not.
    #[inline]
    pub(super) fn latest_batch(&self, shard: ShardId) -> u64 {
        self.open[shard.index()].sealed + u64::from(self.filled.contains(shard))
    }

    #[inline]
    pub(crate) fn is_alone(&self) -> bool {
        self.id.incarnation() == Incarnation::ALONE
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

    /// Notes that somebody waits for `batch`. Returns whether the shard has to be told, because the
    /// batch has gone out to linger.
    pub(super) fn hurry(&mut self, shard: ShardId, batch: u64) -> bool {
        let (latest, open) = (self.latest_batch(shard), &mut self.open[shard.index()]);
        let was_lingering = open.urgent < batch;
        open.urgent = if was_lingering { latest } else { open.urgent };
        was_lingering && !self.filled.contains(shard)
    }

    fn begin(&mut self, shard: ShardId) {
        if self.filled.contains(shard) {
            self.seal(shard);
        }
        self.filled.insert(shard);
        let open = &mut self.open[shard.index()];
        // It is likely to be about as long as the last.
        open.commands.reserve(open.sealed_len.min(1024) + 1);
        open.commands.push(Command::From(self.id, open.sealed + 1));
    }

    fn seal(&mut self, shard: ShardId) {
        self.filled.remove(shard);
        let open = &mut self.open[shard.index()];
        (open.sealed, open.sealed_len) = (open.sealed + 1, open.commands.len());
        let (commands, bytes) =
            (std::mem::take(&mut open.commands), std::mem::take(&mut open.bytes));
        let (number, is_urgent) = (open.sealed, open.urgent == open.sealed);
        self.sealed.push(Batch { shard, number, is_urgent, bytes, commands });
    }
}
