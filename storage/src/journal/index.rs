//! What the completed writes add up to: where each entry is, and the values.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use super::head::Values;
use super::reader::Layout;
use super::record::{Change, Slot};
use crate::ids::ShardId;

/// The oldest position that is needed, when none is.
pub(super) const NOTHING: u64 = u64::MAX;

/// Shared by the writer and all readers. Its lock is never held across I/O.
pub(super) struct Index {
    state: Mutex<State>,
    // Copies of what is asked for too often to take the lock.
    end: AtomicU64,
    synced: AtomicU64,
    oldest_by_shard: [AtomicU64; 256],
    oldest: AtomicU64,
    file_bytes: AtomicU64,
}

struct State {
    logs: BTreeMap<ShardId, Log>,
    values: Values,
    layout: Arc<Layout>,
}

/// One shard's entries.
#[derive(Default)]
struct Log {
    /// Both their indexes and their positions ascend.
    slots: VecDeque<Slot>,
    /// Each entry with a body that is older than those of all later entries. The first therefore
    /// has the oldest body.
    pins: VecDeque<Slot>,
}

impl Index {
    pub(super) fn new(layout: Arc<Layout>, values: Values) -> Self {
        Self {
            state: Mutex::new(State { logs: BTreeMap::new(), values, layout }),
            end: AtomicU64::new(0),
            synced: AtomicU64::new(0),
            oldest_by_shard: [const { AtomicU64::new(NOTHING) }; 256],
            oldest: AtomicU64::new(NOTHING),
            file_bytes: AtomicU64::new(0),
        }
    }

    /// Shows readers a whole write, which ends at `end`.
    pub(super) fn apply(&self, changes: impl IntoIterator<Item = Change>, end: u64) {
        let mut state = self.state();
        for change in changes {
            match change {
                Change::Entry(shard, slot) => state.log(shard).push(slot),
                Change::Clear(shard) => *state.log(shard) = Log::default(),
                Change::Moved(shard, slots) => state.log(shard).relocate(slots),
                Change::Value(key, Some(value)) => _ = state.values.insert(key, value),
                Change::Value(key, None) => _ = state.values.remove(&key),
            }
        }
        self.publish_ages(&state);
        self.end.store(end, Relaxed);
    }

    pub(super) fn trim(&self, shard: ShardId, index: u64) {
        let mut state = self.state();
        state.log(shard).trim(index);
        self.publish_ages(&state);
    }

    /// Trims again what a restart has brought back without its bodies. Those were released, so the
    /// entry had been trimmed, and with it all before it.
    pub(super) fn trim_released(&self) {
        let mut state = self.state();
        let start = state.layout.start;
        for log in state.logs.values_mut() {
            if let Some(last) = log.pins.iter().take_while(|it| it.oldest < start).last() {
                log.trim(last.index);
            }
        }
        self.publish_ages(&state);
    }

    fn publish_ages(&self, state: &State) {
        let mut oldest_of_all = NOTHING;
        for (shard, log) in &state.logs {
            let oldest = log.oldest();
            self.oldest_by_shard[shard.index()].store(oldest, Relaxed);
            oldest_of_all = oldest_of_all.min(oldest);
        }
        self.oldest.store(oldest_of_all, Relaxed);
    }

    /// The consecutive entries from `indexes.start` on, until their bytes pass `max_bytes`.
    pub(super) fn slots(
        &self,
        shard: ShardId,
        indexes: Range<u64>,
        max_bytes: usize,
    ) -> (Vec<Slot>, Arc<Layout>) {
        let mut state = self.state();
        let all = &state.log(shard).slots;
        let first = all.partition_point(|slot| slot.index < indexes.start);
        let (mut slots, mut bytes) = (Vec::new(), 0);
        for (index, slot) in indexes.zip(all.range(first..)) {
            if slot.index != index || bytes > max_bytes {
                break;
            }
            bytes += slot.len;
            slots.push(*slot);
        }
        (slots, Arc::clone(&state.layout))
    }

    /// The shard's first index that is `from` or greater.
    pub(super) fn next_index(&self, shard: ShardId, from: u64) -> Option<u64> {
        let mut state = self.state();
        let slots = &state.log(shard).slots;
        slots.get(slots.partition_point(|slot| slot.index < from)).map(|slot| slot.index)
    }

    pub(super) fn runs(&self, shard: ShardId) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for &Slot { index, .. } in &self.state().log(shard).slots {
            match runs.last_mut() {
                Some(run) if run.end == index => run.end = index.saturating_add(1),
                _ => runs.push(index..index.saturating_add(1)),
            }
        }
        runs
    }

    pub(super) fn shards(&self) -> Vec<ShardId> {
        self.state().logs.keys().copied().collect()
    }

    pub(super) fn value(&self, key: &[u8]) -> Option<Bytes> {
        self.state().values.get(key).cloned()
    }

    pub(super) fn values(&self) -> Values {
        self.state().values.clone()
    }

    pub(super) fn layout(&self) -> Arc<Layout> {
        Arc::clone(&self.state().layout)
    }

    pub(super) fn set_layout(&self, layout: Arc<Layout>) {
        self.state().layout = layout;
    }

    /// The end of the last completed write.
    pub(super) fn end(&self) -> u64 {
        self.end.load(Relaxed)
    }

    pub(super) fn synced(&self) -> u64 {
        self.synced.load(Relaxed)
    }

    pub(super) fn set_synced(&self, position: u64) {
        self.synced.store(position, Relaxed);
    }

    /// The oldest position that any entry needs.
    pub(super) fn oldest(&self) -> u64 {
        self.oldest.load(Relaxed)
    }

    pub(super) fn age_bytes(&self, shard: ShardId) -> u64 {
        self.end.load(Relaxed).saturating_sub(self.oldest_by_shard[shard.index()].load(Relaxed))
    }

    pub(super) fn len_bytes(&self) -> u64 {
        self.end.load(Relaxed).saturating_sub(self.oldest())
    }

    pub(super) fn file_bytes(&self) -> u64 {
        self.file_bytes.load(Relaxed)
    }

    pub(super) fn set_file_bytes(&self, bytes: u64) {
        self.file_bytes.store(bytes, Relaxed);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn log(&mut self, shard: ShardId) -> &mut Log {
        self.logs.entry(shard).or_default()
    }
}

impl Log {
    fn push(&mut self, slot: Slot) {
        if self.slots.back().is_some_and(|last| last.index >= slot.index) {
            self.truncate(slot.index);
        }
        self.slots.push_back(slot);
        if slot.oldest < slot.position {
            while self.pins.pop_back_if(|pin| pin.oldest >= slot.oldest).is_some() {}
            self.pins.push_back(slot);
        }
    }

    fn truncate(&mut self, from: u64) {
        self.slots.truncate(self.slots.partition_point(|slot| slot.index < from));
        if self.pins.back().is_some_and(|pin| pin.index >= from) {
            // The pins that go may have displaced those of entries that stay.
            std::mem::take(self).slots.into_iter().for_each(|slot| self.push(slot));
        }
    }

    fn trim(&mut self, index: u64) {
        for slots in [&mut self.slots, &mut self.pins] {
            slots.drain(..slots.partition_point(|slot| slot.index <= index));
        }
    }

    /// Leaves out the entries that were trimmed while they were being written again.
    fn relocate(&mut self, slots: Vec<Slot>) {
        let Some(first) = std::mem::take(self).slots.pop_front() else { return };
        slots.into_iter().filter(|slot| slot.index >= first.index).for_each(|slot| self.push(slot));
    }

    fn oldest(&self) -> u64 {
        let oldest = |slots: &VecDeque<Slot>| slots.front().map_or(NOTHING, |slot| slot.oldest);
        oldest(&self.slots).min(oldest(&self.pins))
    }
}
