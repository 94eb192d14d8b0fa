//! The end of a queue that no checkpoint has written yet.

use std::collections::VecDeque;

use keelmq_protocol::Position;

use super::entry::Entry;

/// Entries at consecutive positions. One that is removed leaves a hole, so each is found and
/// removed in constant time, in whatever order a group's members acknowledge them.
#[derive(Debug, Default)]
pub(crate) struct Unspilled {
    /// The first is never a hole.
    slots: VecDeque<Option<Entry>>,
    len: usize,
}

impl Unspilled {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// `entry` has the position after that of the last one pushed.
    #[inline]
    pub(crate) fn push(&mut self, entry: Entry) {
        debug_assert!(self.len == 0 || self.index(entry.position) == Some(self.slots.len()));
        self.slots.push_back(Some(entry));
        self.len += 1;
    }

    /// Leaves holes, so that the next entry may be `at` that position. Returns their number.
    pub(super) fn skip_to(&mut self, at: Position) -> usize {
        let before = self.slots.len();
        self.slots.resize(self.index(at).unwrap_or(0), None);
        self.slots.len().saturating_sub(before)
    }

    #[inline]
    pub(crate) fn get(&self, at: Position) -> Option<&Entry> {
        self.slots.get(self.index(at)?)?.as_ref()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, at: Position) -> Option<&mut Entry> {
        self.slot(at)?.as_mut()
    }

    /// The entries at `from` and after.
    pub(crate) fn from(&self, from: Position) -> impl Iterator<Item = &Entry> {
        self.slots.range(self.index(from).unwrap_or(0).min(self.slots.len())..).flatten()
    }

    #[inline]
    pub(crate) fn remove(&mut self, at: Position) -> Option<Entry> {
        let entry = self.slot(at)?.take()?;
        self.len -= 1;
        while let Some(None) = self.slots.front() {
            self.slots.pop_front();
        }
        Some(entry)
    }

    /// Removes the entries before `until`, and shows each to `visit`.
    #[inline]
    pub(super) fn remove_before(&mut self, until: Position, mut visit: impl FnMut(&Entry)) {
        let is_staying =
            |slot: &Option<Entry>| slot.as_ref().is_some_and(|it| it.position >= until);
        let mut count = 0;
        for slot in self.slots.iter().take_while(|slot| !is_staying(slot)) {
            slot.iter().for_each(&mut visit);
            (count, self.len) = (count + 1, self.len - usize::from(slot.is_some()));
        }
        self.slots.drain(..count);
    }

    pub(super) fn into_entries(self) -> impl Iterator<Item = Entry> {
        self.slots.into_iter().flatten()
    }

    #[inline]
    fn first(&self) -> Option<Position> {
        Some(self.slots.front()?.as_ref()?.position)
    }

    #[inline]
    fn index(&self, at: Position) -> Option<usize> {
        at.0.checked_sub(self.first()?.0)?.try_into().ok()
    }

    #[inline]
    fn slot(&mut self, at: Position) -> Option<&mut Option<Entry>> {
        let index = self.index(at)?;
        self.slots.get_mut(index)
    }
}
