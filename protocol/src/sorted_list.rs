//! The subscribers of a pattern, the members of a group, or the filters of a session. Most such
//! lists have one entry, and a few have very many.

use std::borrow::Borrow;
use std::{mem, slice};

use thin_vec::{ThinVec, thin_vec};

/// Bounds how many entries a change moves.
const MAX_CHUNK_LEN: usize = 256;

/// A map that is read as fast as a sorted slice. It is cut into chunks, so that a change shifts the
/// entries of one chunk only.
#[derive(Debug)]
pub enum SortedList<K, V> {
    One((K, V)),
    /// No chunk is empty, and `len` is not 1.
    Many {
        len: usize,
        chunks: ThinVec<Vec<(K, V)>>,
    },
}

impl<K, V> Default for SortedList<K, V> {
    fn default() -> Self {
        Self::Many { len: 0, chunks: ThinVec::new() }
    }
}

impl<K: Ord, V> SortedList<K, V> {
    #[inline]
    pub fn len(&self) -> usize {
        if let Self::Many { len, .. } = self { *len } else { 1 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Many { len: 0, .. })
    }

    /// In the order of the keys. [`Self::for_each`] is faster.
    pub fn iter(&self) -> impl Iterator<Item = &(K, V)> {
        let (only, chunks) = match self {
            Self::One(only) => (Some(only), &[][..]),
            Self::Many { chunks, .. } => (None, &chunks[..]),
        };
        only.into_iter().chain(chunks.iter().flatten())
    }

    pub fn into_keys(self) -> Vec<K> {
        match self {
            Self::One((key, _)) => vec![key],
            Self::Many { chunks, .. } => chunks.into_iter().flatten().map(|(key, _)| key).collect(),
        }
    }

    pub fn get_mut<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        let chunk = match self {
            Self::One(only) => slice::from_mut(only),
            Self::Many { chunks, .. } => {
                let index = chunk_of(chunks, key);
                chunks.get_mut(index)?
            }
        };
        let index = chunk.binary_search_by(|(known, _)| known.borrow().cmp(key)).ok()?;
        Some(&mut chunk[index].1)
    }

    /// Visits the entries in the order of their keys.
    #[inline(always)]
    pub fn for_each(&self, mut visit: impl FnMut(&(K, V))) {
        let (mut chunk, mut rest) = match self {
            Self::One(only) => (slice::from_ref(only), [].iter()),
            Self::Many { chunks, .. } => (&[][..], chunks.iter()),
        };
        loop {
            for entry in chunk {
                visit(entry);
            }
            let Some(next) = rest.next() else { return };
            chunk = next;
        }
    }

    /// The first entry that is wanted, going once round the list from the index `start % len`.
    #[inline]
    pub fn find_from(
        &self,
        start: usize,
        mut is_wanted: impl FnMut(&&(K, V)) -> bool,
    ) -> Option<&(K, V)> {
        let (mut offset, chunks) = match self {
            Self::One(only) => return Some(only).filter(is_wanted),
            Self::Many { len, chunks } => (start.checked_rem(*len)?, &chunks[..]),
        };
        let mut index = 0;
        while offset >= chunks[index].len() {
            offset -= chunks[index].len();
            index += 1;
        }
        let (before, after) = chunks[index].split_at(offset);
        after.iter().find(&mut is_wanted).or_else(|| {
            let others = chunks[index + 1..].iter().chain(&chunks[..index]);
            others.flatten().chain(before).find(is_wanted)
        })
    }

    /// Sets the value of `key`, or removes it if `value` is `None`. Returns the old value.
    pub fn set(&mut self, key: K, value: Option<V>) -> Option<V> {
        let old = self.remove(&key);
        if let Some(value) = value {
            self.insert((key, value));
        }
        old
    }

    /// The key is not in the list.
    fn insert(&mut self, entry: (K, V)) {
        *self = match mem::take(self) {
            Self::Many { len: 0, .. } => Self::One(entry),
            Self::One(only) => {
                let pair = if only.0 < entry.0 { vec![only, entry] } else { vec![entry, only] };
                Self::Many { len: 2, chunks: thin_vec![pair] }
            }
            Self::Many { len, mut chunks } => {
                let index = chunk_of(&chunks, &entry.0);
                let chunk = &mut chunks[index];
                chunk.insert(chunk.partition_point(|(key, _)| *key < entry.0), entry);
                if chunk.len() == MAX_CHUNK_LEN {
                    let upper = chunk.split_off(MAX_CHUNK_LEN / 2);
                    chunk.shrink_to_fit();
                    chunks.insert(index + 1, upper);
                }
                Self::Many { len: len + 1, chunks }
            }
        };
    }

    pub fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let Self::Many { len, chunks } = self else {
            return match mem::take(self) {
                Self::One((known, value)) if known.borrow() == key => Some(value),
                other => {
                    *self = other;
                    None
                }
            };
        };
        let index = chunk_of(chunks, key);
        let chunk = chunks.get_mut(index)?;
        let (_, value) =
            chunk.remove(chunk.binary_search_by(|(known, _)| known.borrow().cmp(key)).ok()?);
        if chunk.is_empty() {
            chunks.remove(index);
        } else if chunk.len() <= chunk.capacity() / 4 {
            chunk.shrink_to(2 * chunk.len());
        }
        *len -= 1;
        if *len == 1 {
            *self = Self::One(chunks[0].remove(0));
        }
        Some(value)
    }
}

/// The index of the chunk that has `key`, or would have it.
fn chunk_of<K: Borrow<Q>, Q: Ord + ?Sized, V>(chunks: &[Vec<(K, V)>], key: &Q) -> usize {
    chunks.partition_point(|chunk| chunk[0].0.borrow() <= key).saturating_sub(1)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn assert_same(list: &SortedList<u32, u32>, model: &BTreeMap<u32, u32>, start: usize) {
        let mut expected: Vec<_> = model.iter().map(|(key, value)| (*key, *value)).collect();
        let mut seen = Vec::new();
        list.for_each(|entry| seen.push(*entry));
        assert_eq!(seen, expected);
        assert!(list.iter().eq(&expected));
        assert_eq!((list.len(), list.is_empty()), (model.len(), model.is_empty()));

        seen.clear();
        expected.rotate_left(start.checked_rem(model.len()).unwrap_or(0));
        let found = list.find_from(start, |entry| {
            seen.push(**entry);
            false
        });
        assert_eq!((found, &seen), (None, &expected));
        assert_eq!(list.find_from(start, |_| true), expected.first());
    }

    #[test]
    fn it_agrees_with_a_map_as_it_fills_and_drains() {
        for (seed, keys) in [(1, 2), (2, 5), (3, 300), (4, 2000)] {
            println!("seed {seed}");
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut list, mut model) = (SortedList::default(), BTreeMap::new());
            for percent_added in [90, 50, 0, 70] {
                for step in 0..8 * keys + 100 {
                    let key = rng.u32(..keys);
                    let value = (rng.u32(..100) < percent_added).then_some(step);
                    let old = match value {
                        Some(value) => model.insert(key, value),
                        None => model.remove(&key),
                    };
                    assert_eq!(list.set(key, value), old);
                    assert_eq!(list.get_mut(&key).copied(), value);
                    if model.len() < 10 || step % 200 == 0 {
                        assert_same(&list, &model, rng.usize(..));
                    }
                }
            }
        }
    }

    #[test]
    fn chunks_stay_short_and_give_back_their_room() {
        let chunks_of = |list: &SortedList<u32, ()>| match list {
            SortedList::Many { chunks, .. } => chunks.iter().map(Vec::capacity).collect(),
            SortedList::One(_) => Vec::new(),
        };
        let mut list = SortedList::default();
        (0..20_000).for_each(|key| _ = list.set(key, Some(())));
        assert!(chunks_of(&list).iter().all(|capacity| *capacity <= MAX_CHUNK_LEN));
        (0..20_000).filter(|key| key % 100 != 0).for_each(|key| _ = list.set(key, None));
        assert!(chunks_of(&list).iter().sum::<usize>() <= 4 * 200);
    }
}
