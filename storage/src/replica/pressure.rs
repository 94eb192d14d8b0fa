//! Keeps one queue from filling the volume, which would stop every publisher.
//!
//! A queue is measured against the room that is left, and not against the volume's size. So other
//! files count, and a second abandoned queue is stopped sooner than the first, with room to spare.
//! Only a leader does this, by the replica that has the least room. Nothing is logged, and the next
//! leader starts afresh.

use std::collections::BTreeMap;

use bytesize::ByteSize;

use crate::admin::LargeQueue;
use crate::ids::QueueId;
use crate::notice::{Notice, NoticeSink};
use crate::route::QueueSource;
use crate::shard::{Shard, bytes_to_cap, largest_queues, queue_name, queue_sources};
use crate::store::ReplicaSpace;

/// How many of a shard's largest queues are watched.
const WATCHED_QUEUES: usize = 16;

#[derive(Default)]
pub(crate) struct Pressure {
    levels: BTreeMap<QueueId, Level>,
    /// The sources of the queues that refuse, as the proposers have been told.
    pub(crate) refusing: Vec<QueueSource>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Large,
    Refusing,
}

impl Level {
    /// A queue that is alone on its volume is large at a quarter of it, and refuses at three
    /// quarters. It has to shrink further to leave a level, so that it does not flap.
    fn of(bytes: u64, room_bytes: u64, before: Option<Self>) -> Option<Self> {
        let refuses_over = if before == Some(Self::Refusing) { 2 } else { 3 };
        let large_over = if before.is_some() { 4 } else { 3 };
        if bytes > room_bytes.saturating_mul(refuses_over) {
            Some(Self::Refusing)
        } else {
            (bytes > room_bytes / large_over).then_some(Self::Large)
        }
    }
}

impl Pressure {
    /// Tells the proposers when a queue begins or ceases to refuse publishes. `is_housekeeping` is
    /// true about once a second.
    #[inline]
    pub(super) fn watch(
        &mut self,
        shard: &Shard,
        replicas: &ReplicaSpace,
        is_housekeeping: bool,
        sink: &mut impl NoticeSink,
    ) {
        if self.levels.is_empty() && largest_queues(shard).next().is_none() {
            return;
        }
        let mut usage = shard.context.tables.disk.usage();
        usage.room_bytes = usage.room_bytes.min(replicas.room_bytes(shard.id()));
        let levels = largest_queues(shard).take(WATCHED_QUEUES).filter_map(|(id, bytes)| {
            // Messages that compress well take less than their size.
            let taken_bytes = bytes.min(usage.stored_bytes);
            let before = self.levels.get(&id).copied();
            let level = Level::of(taken_bytes, usage.room_bytes, before)?;
            // If the volume has room for all that the queue's cap allows, the cap is enough.
            (bytes_to_cap(shard, id) > usage.room_bytes).then_some((id, level))
        });
        let levels = BTreeMap::from_iter(levels);
        // Its subscriptions may have changed, even if its level has not.
        if levels != self.levels || is_housekeeping {
            self.log_changes(&levels, shard, usage.room_bytes);
            self.levels = levels;
            self.refuse_sources(shard, sink);
        }
    }

    pub(crate) fn large_queues(&self, shard: &Shard) -> Vec<LargeQueue> {
        let watched = largest_queues(shard).take(WATCHED_QUEUES);
        let large = watched.filter_map(|(id, bytes)| {
            let is_refusing = *self.levels.get(&id)? == Level::Refusing;
            Some(LargeQueue { queue: queue_name(shard, id)?, bytes, is_refusing })
        });
        large.collect()
    }

    fn refuse_sources(&mut self, shard: &Shard, sink: &mut impl NoticeSink) {
        let refusing = self.levels.iter().filter(|(_, level)| **level == Level::Refusing);
        let refusing = Vec::from_iter(refusing.flat_map(|(id, _)| queue_sources(shard, *id)));
        if refusing != self.refusing {
            sink.broadcast(|| Notice::Refuse(refusing.clone()));
            self.refusing = refusing;
        }
    }

    fn log_changes(&self, levels: &BTreeMap<QueueId, Level>, shard: &Shard, room_bytes: u64) {
        let room = ByteSize(room_bytes);
        for (id, bytes) in largest_queues(shard).take(WATCHED_QUEUES) {
            let (size, level) = (ByteSize(bytes), levels.get(&id));
            match queue_name(shard, id).filter(|_| level > self.levels.get(&id)).zip(level) {
                Some((queue, Level::Large)) => tracing::warn!(
                    "{queue} holds {size}, and the volume has room for {room} more. If it goes on \
                     growing, publishes for it will be refused: drain, purge or delete it"
                ),
                Some((queue, Level::Refusing)) => tracing::warn!(
                    "{queue} holds {size}, and only {room} is left above storage.min_free_space: \
                     publishes for it are refused until it drains or is emptied"
                ),
                None => {}
            }
        }
        for (id, _) in self.levels.iter().filter(|(_, level)| **level == Level::Refusing) {
            if let Some(queue) = queue_name(shard, *id)
                && levels.get(id) != Some(&Level::Refusing)
            {
                tracing::info!("{queue} takes publishes again");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_queue_warns_at_a_quarter_refuses_at_three_and_does_not_flap() {
        let (mut level, mut changes) = (None, Vec::new());
        for percent in (0..=80).chain((0..80).rev()) {
            let next = Level::of(percent * 100, (100 - percent) * 100, level);
            changes.extend((next != level).then_some((percent, next)));
            level = next;
        }
        let (large, refusing) = (Some(Level::Large), Some(Level::Refusing));
        assert_eq!(changes, [(26, large), (76, refusing), (66, large), (20, None)]);
    }
}
