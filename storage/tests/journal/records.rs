//! Records and journals for the tests.

use std::sync::Arc;

use bytes::Bytes;
use keelmq_protocol::QoS;
use keelmq_storage::disk::{DiskError, Durability};
use keelmq_storage::encoding::Encoded;
use keelmq_storage::ids::ShardId;
use keelmq_storage::journal::{Files, Journal, Options, Record};
use keelmq_storage::message::{BodyId, Message, Parts};

/// Makes segments of 16 KiB.
pub const CAPACITY: u64 = 256 << 10;

pub fn options(durability: Durability, capacity_bytes: u64) -> Options {
    Options { durability, capacity_bytes, bodies: Default::default(), seed: 0x5eed }
}

pub fn open(files: &Arc<impl Files + 'static>) -> Result<Journal, DiskError> {
    Journal::open(files.clone(), options(Durability::Fsync, CAPACITY))
}

/// Bytes that differ with `seed`, and from sector to sector.
pub fn bytes(seed: u64, len: usize) -> Bytes {
    let mut pattern = [0; 61];
    fastrand::Rng::with_seed(seed).fill(&mut pattern);
    Bytes::from(pattern.repeat(len / pattern.len() + 1)).slice(..len)
}

/// A message with an id, unless `number` is 0 or it is small.
pub fn body(number: u64, len: usize) -> Message {
    let mut message = Message::new(Parts {
        qos: QoS::AtLeastOnce,
        retain: false,
        expires_at: None,
        topic: b"topic",
        publisher: b"",
        properties: b"",
        payload: &bytes(number, len),
    });
    if number > 0 {
        message.share(2, || BodyId { origin: 7, number });
    }
    message
}

pub fn entry(shard: u8, index: u64, len: usize, bodies: &[Message]) -> Record {
    let entry = Encoded { bytes: bytes(index, len), bodies: bodies.to_vec() };
    Record::Entry { shard: ShardId(shard), index, term: 1, entry }
}

/// All entries of a shard, with their indexes.
pub fn read_all(journal: &Journal, shard: u8) -> Vec<(u64, Encoded)> {
    let mut all = Vec::new();
    for run in journal.indexes(ShardId(shard)) {
        let entries = journal.read(ShardId(shard), run.start..u64::MAX, usize::MAX).unwrap();
        assert_eq!(entries.len() as u64, run.end - run.start);
        all.extend(run.zip(entries));
    }
    all
}
