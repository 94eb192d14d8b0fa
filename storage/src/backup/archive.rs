//! The bytes of a backup.
//!
//! An archive is [`MAGIC`] and the data folder's format, and then records, each after its length.
//! Numbers take four bytes, little-endian. The format, each length and each record are followed by
//! the CRC-32C of all these up to there, so no part can be changed, moved or left out.

use std::io::Read;

use serde::{Deserialize, Serialize};

use super::error::Error;
use crate::admin::Totals;
use crate::disk::Write;
use crate::format::{FORMAT, encode};
use crate::time::ClockReading;

const MAGIC: &[u8] = b"KeelMQ backup\n";

/// What a key counts for in the progress, against the bytes of the messages.
const KEY_WEIGHT: u64 = 256;

#[derive(Serialize, Deserialize)]
pub(super) enum Record {
    Begin(Contents),
    Keys(Vec<Write>),
    End,
}

/// What a backup holds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Contents {
    pub shards: u8,
    pub taken: ClockReading,
    pub sessions: u64,
    pub subscriptions: u64,
    pub queued: u64,
    pub queued_bytes: u64,
    pub retained: u64,
}

impl Contents {
    pub(super) fn new(shards: u8, taken: ClockReading, totals: &Totals) -> Self {
        let Totals { sessions, subscriptions, queued, queued_bytes, retained, .. } = *totals;
        Self { shards, taken, sessions, subscriptions, queued, queued_bytes, retained }
    }
}

pub(super) struct Writer {
    bytes: Vec<u8>,
    checksum: u32,
}

impl Writer {
    pub(super) fn new() -> Self {
        let mut writer = Self { bytes: MAGIC.into(), checksum: 0 };
        writer.add_checked(&FORMAT.to_le_bytes());
        writer
    }

    pub(super) fn add(&mut self, record: &Record) {
        let record = encode(record);
        self.add_checked(&(record.len() as u32).to_le_bytes());
        self.add_checked(&record);
    }

    /// What has been added since the last call.
    pub(super) fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }

    fn add_checked(&mut self, bytes: &[u8]) {
        self.checksum = crc32c::crc32c_append(self.checksum, bytes);
        self.bytes.reserve(bytes.len() + 4);
        self.bytes.extend_from_slice(bytes);
        self.bytes.extend_from_slice(&self.checksum.to_le_bytes());
    }
}

/// Reads an archive, and hands out nothing that it has not verified.
pub struct Reader<R> {
    input: R,
    checksum: u32,
    contents: Contents,
    bytes: u64,
    keys: u64,
}

impl<R: Read> Reader<R> {
    pub fn open(input: R) -> Result<Self, Error> {
        let contents = Contents::default();
        let mut reader = Self { input, checksum: 0, contents, bytes: 0, keys: 0 };
        if !MAGIC.starts_with(&reader.read_up_to(MAGIC.len() as u64)?) {
            return Err(Error::Foreign);
        }
        match reader.read_number()? {
            1..=FORMAT => {}
            format if format > FORMAT => return Err(Error::NewerFormat(format)),
            _ => return Err(Error::Foreign),
        }
        match reader.read_record()? {
            Record::Begin(contents) => Ok(Self { contents, ..reader }),
            _ => Err(Error::Damaged(reader.bytes)),
        }
    }

    /// The next few keys. `None` means that the archive has ended, and was whole.
    pub fn next_keys(&mut self) -> Result<Option<Vec<Write>>, Error> {
        match self.read_record()? {
            Record::Keys(writes) => {
                self.keys += writes.len() as u64;
                Ok(Some(writes))
            }
            Record::End if self.read_up_to(1)?.is_empty() => Ok(None),
            _ => Err(Error::Damaged(self.bytes)),
        }
    }

    pub fn contents(&self) -> Contents {
        self.contents
    }

    /// How many bytes have been read.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Roughly how much has been read, in percent. The length is not known before the end.
    pub fn percent(&self) -> u64 {
        let Contents { sessions, subscriptions, queued, queued_bytes, retained, .. } =
            self.contents;
        let keys = 2 * sessions + subscriptions + queued + retained;
        let done = KEY_WEIGHT * self.keys.min(keys) + self.bytes.min(queued_bytes);
        100 * done / (KEY_WEIGHT * keys + queued_bytes + 1)
    }

    fn read_record(&mut self) -> Result<Record, Error> {
        let len = self.read_number()?;
        let record = self.read_checked(len)?;
        postcard::from_bytes(&record).map_err(|_| Error::Damaged(self.bytes))
    }

    fn read_number(&mut self) -> Result<u32, Error> {
        let bytes = self.read_checked(4)?;
        Ok(u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]))
    }

    fn read_checked(&mut self, len: u32) -> Result<Vec<u8>, Error> {
        let mut bytes = self.read_up_to(u64::from(len) + 4)?;
        if bytes.len() != len as usize + 4 {
            return Err(Error::Incomplete(self.bytes));
        }
        let stated = bytes.split_off(len as usize);
        self.checksum = crc32c::crc32c_append(self.checksum, &bytes);
        if stated != self.checksum.to_le_bytes() {
            return Err(Error::Damaged(self.bytes));
        }
        Ok(bytes)
    }

    fn read_up_to(&mut self, len: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.input.by_ref().take(len).read_to_end(&mut bytes).map_err(Error::Input)?;
        self.bytes += bytes.len() as u64;
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::Family;

    /// Its beginning, two pages and its end.
    fn parts() -> [Vec<u8>; 4] {
        let keys = |key| {
            Record::Keys(vec![Write::Put {
                family: Family::Queues,
                key,
                value: vec![7; 40].into(),
            }])
        };
        let mut writer = Writer::new();
        [Record::Begin(Contents::default()), keys(vec![1]), keys(vec![2]), Record::End].map(|it| {
            writer.add(&it);
            writer.take()
        })
    }

    fn count_keys(archive: &[u8]) -> Result<u64, Error> {
        let mut reader = Reader::open(archive)?;
        while reader.next_keys()?.is_some() {}
        Ok(reader.keys)
    }

    #[test]
    fn every_flipped_bit_and_every_early_end_is_noticed() {
        let whole = parts().concat();
        assert_eq!(count_keys(&whole).unwrap(), 2);
        for bit in 0..8 * whole.len() {
            let mut damaged = whole.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            let read = count_keys(&damaged);
            assert!(matches!(read, Err(Error::Damaged(_) | Error::Foreign)), "bit {bit}: {read:?}");
        }
        for len in 0..whole.len() {
            let read = count_keys(&whole[..len]);
            assert!(matches!(read, Err(Error::Incomplete(_))), "{len} bytes: {read:?}");
        }
    }

    #[test]
    fn pages_cannot_be_left_out_moved_or_added() {
        let parts = parts();
        for order in [&[0, 1, 3][..], &[0, 2, 1, 3], &[0, 1, 1, 2, 3], &[0, 1, 2, 3, 3]] {
            let archive = Vec::from_iter(order.iter().flat_map(|part| parts[*part].clone()));
            assert!(matches!(count_keys(&archive), Err(Error::Damaged(_))), "{order:?}");
        }
    }
}
