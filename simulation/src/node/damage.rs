//! What can happen to the files of a node that is down, other than a power cut.

use fastrand::Rng;
use keelmq_storage::journal::Files;

use super::disks::Disks;
use crate::random::pick;

const BLOCK_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// Anywhere in a file of the journal.
    FlippedBit,
    /// In the last write, which a torn one looks like.
    FlippedLastBit,
    /// The last writes read as zeros. After a power cut nothing could tell that they were made.
    ZeroedEnd,
    ZeroedFile,
    CutFile,
    MissingFile,
    /// The checkpoints fail their checksums, which are RocksDB's.
    Checkpoints,
}

impl Damage {
    pub const ALL: [Self; 7] = [
        Self::FlippedBit,
        Self::FlippedLastBit,
        Self::ZeroedEnd,
        Self::ZeroedFile,
        Self::CutFile,
        Self::MissingFile,
        Self::Checkpoints,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::FlippedBit | Self::FlippedLastBit => "flipped bit",
            Self::ZeroedEnd | Self::ZeroedFile => "zeroed file",
            Self::CutFile => "cut file",
            Self::MissingFile => "missing file",
            Self::Checkpoints => "damaged checkpoints",
        }
    }
}

impl Disks {
    /// The node must be down, and its journal sound.
    pub fn damage(&mut self, damage: Damage, rng: &mut Rng) {
        self.may_be_harmed = true;
        let files = self.journal.list().unwrap();
        let Some(&(name, len)) = rng.choice(&files) else { return };
        let (last, offset) = self.look().journal.last_block();
        // A node may go down before the journal has made the file that it writes next.
        if !files.iter().any(|(name, len)| *name == last && *len > 0) {
            return;
        }
        let flip = |at: u64, bit: u8| move |bytes: &mut Vec<u8>| bytes[at as usize] ^= 1 << bit;
        match damage {
            Damage::FlippedBit if len > 0 => {
                self.journal.edit(name, flip(rng.u64(..len), rng.u8(..8)))
            }
            Damage::FlippedBit => {}
            // Both the header of a write and its first record lie within this reach.
            Damage::FlippedLastBit => {
                self.journal.edit(last, flip(offset + rng.u64(..64), rng.u8(..8)))
            }
            Damage::ZeroedEnd => {
                let from = offset.saturating_sub(pick(rng, [0, 1, 5]) * BLOCK_BYTES);
                self.journal.edit(last, |bytes| bytes[from as usize..].fill(0));
            }
            Damage::ZeroedFile => self.journal.edit(pick(rng, [name, last]), |bytes| bytes.fill(0)),
            Damage::CutFile => {
                self.journal.edit(last, |bytes| bytes.truncate(rng.usize(..bytes.len())))
            }
            Damage::MissingFile => self.journal.remove(pick(rng, [name, last])).unwrap(),
            Damage::Checkpoints => self.set_aside(),
        }
    }

    /// Puts back the journal, the checkpoints, or both, as they are in an earlier `image`.
    pub fn restore(&mut self, image: Self, rng: &mut Rng) {
        let Self { journal, checkpoints, .. } = image;
        self.may_be_harmed = true;
        match rng.u32(..4) {
            0 => self.journal = journal,
            1 => self.checkpoints = checkpoints,
            _ => (self.journal, self.checkpoints) = (journal, checkpoints),
        }
    }
}
