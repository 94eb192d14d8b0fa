//! A group's jobs, by their position in its queue.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Index;

use keelmq_protocol::Position;

use super::job::Job;
use crate::format::encode;
use crate::ids::Epoch;

/// The jobs of this many positions share a key, so a checkpoint writes only those near a change.
const PAGE_LEN: u64 = 128;

/// The value of such a key.
pub(super) type Page = Vec<(Position, Job, Epoch)>;

/// Jobs begin in the order of the queue, and most end in nearly that order. So one that ends leaves
/// a hole, and a job is usually found from its distance to the last.
#[derive(Debug, Default)]
pub(super) struct Jobs {
    /// Sorted. The first is never a hole.
    slots: VecDeque<(Position, Option<Job>)>,
    len: usize,
    /// The pages that the next checkpoint writes, and the one that was last added to them.
    changed: BTreeSet<u64>,
    last_changed: Option<u64>,
}

impl Jobs {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn first(&self) -> Option<Position> {
        self.slots.front().map(|(at, _)| *at)
    }

    /// `at` lies after every position that was pushed before.
    pub(super) fn push(&mut self, at: Position, job: Job) {
        debug_assert!(self.slots.back().is_none_or(|(last, _)| *last < at));
        self.slots.push_back((at, Some(job)));
        self.len += 1;
        self.mark_changed(at);
    }

    pub(super) fn get(&self, at: Position) -> Option<&Job> {
        self.slots[self.index_of(at)?].1.as_ref()
    }

    pub(super) fn get_mut(&mut self, at: Position) -> Option<&mut Job> {
        let index = self.index_of(at).filter(|index| self.slots[*index].1.is_some())?;
        self.mark_changed(at);
        self.slots[index].1.as_mut()
    }

    pub(super) fn clear(&mut self) {
        for (at, _) in std::mem::take(&mut self.slots) {
            self.mark_changed(at);
        }
        self.len = 0;
    }

    /// Shows `write` the pages that have changed. One that has no job left has no value.
    pub(super) fn save(&mut self, mut write: impl FnMut(u64, Option<Vec<u8>>)) {
        for page in self.take_changed() {
            let first = self.slots.partition_point(|(at, _)| at.0 / PAGE_LEN < page);
            let slots = self.slots.range(first..).take_while(|(at, _)| at.0 / PAGE_LEN == page);
            let jobs = slots.filter_map(|(at, job)| job.as_ref().map(|job| (at, job, job.epoch)));
            let jobs = Vec::from_iter(jobs);
            write(page, (!jobs.is_empty()).then(|| encode(&jobs)));
        }
    }

    pub(super) fn take_changed(&mut self) -> BTreeSet<u64> {
        self.last_changed = None;
        std::mem::take(&mut self.changed)
    }

    #[inline]
    fn mark_changed(&mut self, at: Position) {
        let page = at.0 / PAGE_LEN;
        if self.last_changed.replace(page) != Some(page) {
            self.changed.insert(page);
        }
    }

    pub(super) fn remove(&mut self, at: Position) -> Option<Job> {
        let job = self.index_of(at).and_then(|index| self.slots[index].1.take())?;
        self.len -= 1;
        self.mark_changed(at);
        while let Some((_, None)) = self.slots.front() {
            self.slots.pop_front();
        }
        // A job that stays for long must not keep the holes of all later ones.
        if self.slots.len() > 4 * self.len {
            self.slots.retain(|(_, job)| job.is_some());
        }
        Some(job)
    }

    #[inline]
    fn index_of(&self, at: Position) -> Option<usize> {
        let distance = self.slots.back()?.0.0.checked_sub(at.0)?;
        let guess = (self.slots.len() - 1).saturating_sub(distance as usize);
        if self.slots[guess].0 == at {
            return Some(guess);
        }
        self.slots.binary_search_by_key(&at, |(at, _)| *at).ok()
    }
}

impl Index<Position> for Jobs {
    type Output = Job;

    fn index(&self, at: Position) -> &Job {
        self.get(at).expect("the caller knows of a job there")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_map_and_so_do_its_pages() {
        for seed in 0..20 {
            println!("seed {seed}");
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut jobs, mut model, mut last) = (Jobs::default(), BTreeMap::new(), 0);
            let mut pages = BTreeMap::new();
            for deliveries in 0..2000 {
                let job = || Job { deliveries, ..Job::default() };
                if random.u8(..5) == 0 {
                    last += 1 + u64::from(random.u8(..20) == 0);
                    jobs.push(Position(last), job());
                    model.insert(Position(last), job());
                }
                let at = Position((last + 1).saturating_sub(random.u64(..3 + seed)));
                assert_eq!(
                    jobs.remove(at).map(|it| encode(&it)),
                    model.remove(&at).map(|it| encode(&it))
                );
                assert_eq!(jobs.first(), model.keys().next().copied());
                assert!(jobs.slots.len() <= 4 * model.len());
                if deliveries % 50 == 49 {
                    jobs.save(|page, value| _ = pages.insert(page, value));
                }
            }
            let pages =
                pages.values().flatten().flat_map(|it| postcard::from_bytes::<Page>(it).unwrap());
            assert_eq!(
                encode(&Vec::from_iter(pages.map(|(at, job, _)| (at, job)))),
                encode(&model)
            );
        }
    }
}
