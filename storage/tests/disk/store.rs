//! Opens disks, fills them with recognisable values and looks at their files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;
use keelmq_protocol::QoS;
use keelmq_storage::checkpoint::RocksDisk;
use keelmq_storage::disk::{Disk, DiskError, Durability, Family, Scan, Write};
use keelmq_storage::folder::DataDir;
use keelmq_storage::message::{BodyId, Message, Parts};

pub const MIB: u64 = 1 << 20;

pub fn data_dir(folder: &Path) -> DataDir {
    DataDir::open(folder, None, 16).unwrap()
}

pub fn try_open(folder: &Path) -> Result<RocksDisk, DiskError> {
    RocksDisk::open(data_dir(folder), None)
}

pub fn open(folder: &Path) -> RocksDisk {
    try_open(folder).unwrap()
}

pub fn key(number: u64) -> Vec<u8> {
    number.to_be_bytes().into()
}

/// Bytes that follow from `number`, do not compress and are no shared message.
pub fn value(number: u64, bytes: usize) -> Vec<u8> {
    let mut state = number.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut value = Vec::with_capacity(bytes + 8);
    while value.len() < bytes {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        value.extend_from_slice(&state.to_le_bytes());
    }
    value.truncate(bytes);
    value.iter_mut().take(1).for_each(|flags| *flags &= 0x1f);
    value
}

/// The stored form of a message whose id and payload follow from `number`.
pub fn shared(number: u64, bytes: usize) -> Bytes {
    let mut message = Message::new(Parts {
        qos: QoS::AtLeastOnce,
        retain: false,
        expires_at: None,
        topic: b"firmware",
        publisher: &[],
        properties: &[],
        payload: &value(number, bytes),
    });
    message.share(2, || BodyId { origin: 7, number: number + 1 });
    let encoded = postcard::to_stdvec(&message).unwrap();
    Bytes::copy_from_slice(postcard::from_bytes(&encoded).unwrap())
}

pub fn put_value(number: u64, value: &Bytes) -> Write {
    Write::Put { family: Family::Messages, key: key(number), value: value.clone() }
}

pub fn put(number: u64, bytes: usize) -> Write {
    Write::Put { family: Family::Messages, key: key(number), value: value(number, bytes).into() }
}

pub fn delete(number: u64) -> Write {
    Write::Delete { family: Family::Messages, key: key(number) }
}

pub fn write(disk: &RocksDisk, batch: impl IntoIterator<Item = Write>) {
    disk.write(&Vec::from_iter(batch), Durability::Os).unwrap();
}

/// Writes as a checkpoint does, so that a mebibyte or more of large messages is ingested.
pub fn sync(disk: &RocksDisk, batch: impl IntoIterator<Item = Write>) {
    disk.write(&Vec::from_iter(batch), Durability::Fsync).unwrap();
}

pub fn get(disk: &RocksDisk, number: u64) -> Option<Bytes> {
    disk.get(Family::Messages, &key(number)).unwrap()
}

/// How many bodies a closed store has, and how many of them it counts as shared.
pub fn stored_bodies(folder: &Path) -> (usize, usize) {
    let (options, columns) = (rocksdb::Options::default(), ["bodies", "holders"]);
    let rocks = rocksdb::DB::open_cf_for_read_only(&options, folder.join("db"), columns, false);
    let rocks = rocks.unwrap();
    let [bodies, shared] = columns.map(|name| {
        let entries =
            rocks.iterator_cf(rocks.cf_handle(name).unwrap(), rocksdb::IteratorMode::Start);
        entries.map(Result::unwrap).filter(|(key, _)| !key.is_empty()).count()
    });
    (bodies, shared)
}

/// The numbers of the stored messages, whose values are checked.
pub fn messages(disk: &RocksDisk) -> Vec<u64> {
    let mut numbers = Vec::new();
    let mut visit = |key: &[u8], stored: &[u8]| {
        let number = u64::from_be_bytes(key.try_into().unwrap());
        assert!(stored == value(number, stored.len()), "message {number} has changed");
        numbers.push(number);
        Scan::Next
    };
    disk.scan(Family::Messages, &[], &[0xff], &mut visit).unwrap();
    numbers
}

/// The database's files whose name contains `pattern`, oldest first.
pub fn files(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder.join("db")).unwrap().map(Result::unwrap);
    let matching = entries.filter(|it| it.file_name().to_string_lossy().contains(pattern));
    let mut files: Vec<_> = matching.map(|it| it.path()).filter(|it| it.is_file()).collect();
    files.sort();
    files
}

pub fn file_bytes(folder: &Path, pattern: &str) -> u64 {
    files(folder, pattern).iter().filter_map(|it| it.metadata().ok()).map(|it| it.len()).sum()
}

/// Every file under `folder` with its contents, but for the reserve.
pub fn snapshot(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            files.extend(snapshot(&entry.path()).into_iter().map(|(k, v)| (name.join(k), v)));
        } else if name != Path::new("reserve") {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

#[track_caller]
pub fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(40);
    while !is_done() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
