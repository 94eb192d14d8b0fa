//! A group's jobs, by their position in its queue.

use std::collections::VecDeque;
use std::ops::Index;

use keelmq_protocol::Position;
use serde::ser::SerializeSeq;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::job::Job;

/// Jobs begin in the order of the queue, and most end in nearly that order. So one that ends leaves
/// a hole, and a job is usually found from its distance to the last.
#[derive(Debug, Default)]
pub(super) struct Jobs {
    /// Sorted. The first is never a hole.
    slots: VecDeque<(Position, Option<Job>)>,
    len: usize,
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
    }

    pub(super) fn get(&self, at: Position) -> Option<&Job> {
        self.slots[self.index_of(at)?].1.as_ref()
    }

    pub(super) fn get_mut(&mut self, at: Position) -> Option<&mut Job> {
        self.index_of(at).and_then(|index| self.slots[index].1.as_mut())
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.slots.iter_mut().filter_map(|(_, job)| job.as_mut())
    }

    pub(super) fn remove(&mut self, at: Position) -> Option<Job> {
        let job = self.index_of(at).and_then(|index| self.slots[index].1.take())?;
        self.len -= 1;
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

/// The holes are not stored.
impl Serialize for Jobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(Some(self.len))?;
        let mut jobs = self.slots.iter().filter_map(|(at, job)| Some((at, job.as_ref()?)));
        jobs.try_for_each(|job| list.serialize_element(&job))?;
        list.end()
    }
}

impl<'de> Deserialize<'de> for Jobs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (list, mut jobs) = (Vec::deserialize(deserializer)?, Self::default());
        list.into_iter().for_each(|(at, job)| jobs.push(at, job));
        Ok(jobs)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::format::encode;

    #[test]
    fn it_agrees_with_a_map_and_is_stored_as_one() {
        for seed in 0..20 {
            println!("seed {seed}");
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut jobs, mut model, mut last) = (Jobs::default(), BTreeMap::new(), 0);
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
            }
            assert_eq!(encode(&jobs), encode(&model));
            let loaded: Jobs = postcard::from_bytes(&encode(&model)).unwrap();
            assert!(model.iter().all(|(at, job)| loaded[*at].deliveries == job.deliveries));
        }
    }
}
