//! The packet ids of a session's QoS 2 publishes that await their PUBREL.

use keelmq_protocol::PacketId;
use serde::ser::SerializeSeq;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use thin_vec::ThinVec;

/// A bitmap, of which only the words that are not zero are kept, each after its index. So it takes
/// one word until a client publishes at QoS 2, and 16 KiB if the client leaves every id open.
#[derive(Debug, Default)]
pub(crate) struct ReceivedIds(ThinVec<(u16, u64)>);

impl ReceivedIds {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn contains(&self, id: PacketId) -> bool {
        self.find(id).is_ok_and(|place| self.0[place].1 & bit_of(id) != 0)
    }

    /// Returns whether it is new.
    pub(crate) fn insert(&mut self, id: PacketId) -> bool {
        let place = self.find(id).unwrap_or_else(|place| {
            self.0.insert(place, (id.get() / 64, 0));
            place
        });
        let word = &mut self.0[place].1;
        let is_new = *word & bit_of(id) == 0;
        *word |= bit_of(id);
        is_new
    }

    pub(crate) fn remove(&mut self, id: PacketId) {
        let Ok(place) = self.find(id) else { return };
        self.0[place].1 &= !bit_of(id);
        if self.0[place].1 == 0 {
            self.0.remove(place);
        }
    }

    /// In ascending order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = PacketId> {
        self.0.iter().flat_map(|&(index, word)| {
            let bits = (0..64).filter(move |bit| word >> bit & 1 == 1);
            bits.filter_map(move |bit| PacketId::new(index * 64 + bit))
        })
    }

    fn find(&self, id: PacketId) -> Result<usize, usize> {
        self.0.binary_search_by_key(&(id.get() / 64), |(index, _)| *index)
    }
}

fn bit_of(id: PacketId) -> u64 {
    1 << (id.get() % 64)
}

/// It is stored as a list of the ids.
impl Serialize for ReceivedIds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let len = self.0.iter().map(|(_, word)| word.count_ones() as usize).sum();
        let mut list = serializer.serialize_seq(Some(len))?;
        self.iter().try_for_each(|id| list.serialize_element(&id))?;
        list.end()
    }
}

impl<'de> Deserialize<'de> for ReceivedIds {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (list, mut ids) = (Vec::deserialize(deserializer)?, Self::default());
        list.into_iter().for_each(|id| _ = ids.insert(id));
        Ok(ids)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::format::encode;

    #[test]
    fn it_agrees_with_a_set_and_holds_every_id_in_16_kib() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ids, mut model) = (ReceivedIds::default(), BTreeSet::new());
        for _ in 0..5000 {
            let id = PacketId::new(random.u16(1..300).wrapping_mul(219)).unwrap();
            assert_eq!(ids.contains(id), model.contains(&id));
            if random.bool() {
                assert_eq!(ids.insert(id), model.insert(id));
            } else {
                ids.remove(id);
                model.remove(&id);
            }
        }
        assert_eq!(encode(&ids), encode(&model));
        (1..=u16::MAX).filter_map(PacketId::new).for_each(|id| _ = ids.insert(id));
        assert_eq!((ids.iter().count(), size_of_val(&ids.0[..])), (65_535, 16 << 10));
    }
}
