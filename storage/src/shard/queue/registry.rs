//! What a shard tracks about all its queues, whoever owns them.

use super::largest::Largest;
use super::sequence::Queue;
use crate::disk::Family;
use crate::error::StoreError;
use crate::ids::QueueId;
use crate::shard::tables::Tables;

/// How many entries of ended sessions one sweep deletes.
const ENTRIES_PER_SWEEP: usize = 512;

/// What it counts for to turn to another queue.
const ENTRIES_PER_SEEK: usize = 4;

#[derive(Default)]
pub(crate) struct QueueRegistry {
    pub(crate) last_id: QueueId,
    /// The id of the last message body that was stored under a key of its own.
    pub(crate) last_body: u64,
    /// The queues of ended sessions and backlogs, until their entries are deleted from disk.
    pub(crate) abandoned: Vec<Queue>,
    /// The queues that the next checkpoint writes.
    pub(crate) dirty: Vec<QueueId>,
    pub(crate) largest: Largest,
}

impl QueueRegistry {
    pub(crate) fn next_id(&mut self) -> QueueId {
        self.last_id.0 += 1;
        self.last_id
    }

    /// Has the next checkpoint write the queue `id`. `is_dirty` is its owner's flag.
    #[inline]
    pub(crate) fn mark_dirty(&mut self, id: QueueId, is_dirty: &mut bool) {
        if !std::mem::replace(is_dirty, true) {
            self.dirty.push(id);
        }
    }

    /// Deletes the records of a queue whose owner has ended. Its entries are left to
    /// [`Self::sweep`].
    pub(crate) fn abandon(&mut self, mut queue: Queue, tables: &mut Tables) {
        let id = queue.owner;
        self.largest.resize(id, queue.all.bytes, 0);
        tables.delete(Family::Sessions, tables.key(&[id.0], &[]));
        tables.delete(Family::Inflight, tables.key(&[id.0], &[]));
        if queue.abandon(tables) {
            self.abandoned.push(queue);
        }
    }

    /// Deletes some of the entries that ended sessions left on disk. Returns whether more remain.
    ///
    /// No command can reach those entries, so this need not go through the log.
    pub(crate) fn sweep(&mut self, tables: &mut Tables) -> Result<bool, StoreError> {
        let mut room = ENTRIES_PER_SWEEP;
        while room > 0
            && let Some(queue) = self.abandoned.last_mut()
        {
            let mut entries = Vec::new();
            queue.read_up_to(room, (queue.head, queue.tail), tables, &mut entries)?;
            room = room.saturating_sub(entries.len() + ENTRIES_PER_SEEK);
            entries.iter().try_for_each(|entry| queue.remove(entry, tables))?;
            match entries.last() {
                Some(last) if queue.all.len > 0 => queue.head = last.position.next(),
                _ => drop(self.abandoned.pop()),
            }
        }
        Ok(!self.abandoned.is_empty())
    }
}
