//! The database and the journal, opened together.

use std::fs;
use std::path::Path;

use keelmq_storage::disk::{DiskError, Durability};
use keelmq_storage::encoding::Encoded;
use keelmq_storage::folder::{self, DataDir, Error, Opened};
use keelmq_storage::ids::ShardId;
use keelmq_storage::journal::{Ending, Record};
use tempfile::tempdir;

use crate::full_volume::{fill, on_volume};
use crate::store::{data_dir, messages, put, snapshot, value, write};

fn try_open(path: &Path) -> Result<Opened, Error> {
    folder::open(data_dir(path), None, Durability::Fsync)
}

fn entry(index: u64) -> Record {
    let entry = Encoded { bytes: value(index, 1000).into(), bodies: Vec::new() };
    Record::Entry { shard: ShardId(0), index, term: 1, entry }
}

fn indexes(opened: &Opened) -> Vec<u64> {
    opened.journal.indexes(ShardId(0)).into_iter().flatten().collect()
}

/// Message 1 in the database, and entries 1 to 3 in the journal.
fn create(path: &Path) {
    let Opened { journal, disk } = try_open(path).unwrap();
    assert_eq!(journal.ending(), Ending::New);
    write(&disk, [put(1, 10)]);
    (1..=3).for_each(|index| journal.write(&[entry(index)]).unwrap());
    journal.seal().unwrap();
}

#[track_caller]
fn assert_damaged(path: &Path, complaint: &str) {
    let Err(Error::Disk(error @ DiskError::Damaged { .. })) = try_open(path) else {
        panic!("no damage was found");
    };
    assert!(error.to_string().contains(complaint), "{error}");
}

#[test]
fn a_first_start_that_was_cut_short_makes_its_journal_again() {
    let folder = tempdir().unwrap();
    drop(data_dir(folder.path()));
    fs::create_dir(folder.path().join("journal")).unwrap();
    fs::write(folder.path().join("journal/segment-0000"), "half").unwrap();
    create(folder.path());
    assert_eq!(indexes(&try_open(folder.path()).unwrap()), [1, 2, 3]);
}

#[test]
fn a_vanished_or_emptied_journal_is_damage_that_a_salvage_gets_past() {
    let losses: [fn(&Path); 3] = [
        |journal| fs::remove_dir_all(journal).unwrap(),
        |journal| fs::remove_dir_all(journal).and_then(|()| fs::create_dir(journal)).unwrap(),
        |journal| fs::remove_file(journal.join("segment-0000")).unwrap(),
    ];
    for lose in losses {
        let folder = tempdir().unwrap();
        create(folder.path());
        lose(&folder.path().join("journal"));
        let before = snapshot(folder.path());
        assert_damaged(folder.path(), "have vanished");
        assert!(snapshot(folder.path()) == before);

        let (_, account) = folder::salvage(data_dir(folder.path()), None).unwrap();
        assert!(account.starts_with("The journal was damaged"), "{account}");
        let opened = try_open(folder.path()).unwrap();
        assert_eq!((indexes(&opened), messages(&opened.disk)), (vec![], vec![1]));
    }
}

#[test]
fn a_salvage_keeps_the_damaged_journal_aside() {
    let folder = tempdir().unwrap();
    create(folder.path());
    let (_, account) = folder::salvage(data_dir(folder.path()), None).unwrap();
    assert!(account.starts_with("No damage") && !folder.path().join("damaged-1").exists());

    let journal = folder.path().join("journal");
    let mut segment = fs::read(journal.join("segment-0000")).unwrap();
    segment[4096 + 500] ^= 1;
    fs::write(journal.join("segment-0000"), segment).unwrap();
    // The note holds no data, and is not kept.
    fs::remove_file(journal.join("synced")).unwrap();
    let before = snapshot(&journal);
    assert_damaged(folder.path(), "byte 4096 of segment-0000");

    let (_, account) = folder::salvage(data_dir(folder.path()), None).unwrap();
    assert!(account.contains("damaged-1") && !account.contains("No damage"), "{account}");
    assert!(snapshot(&folder.path().join("damaged-1")) == before);
    assert_eq!(indexes(&try_open(folder.path()).unwrap()), [1, 3]);
}

#[test]
fn a_journal_that_is_left_alone_is_not_taken_for_a_new_folder() {
    let folder = tempdir().unwrap();
    create(folder.path());
    fs::remove_file(folder.path().join("manifest.toml")).unwrap();
    fs::remove_dir_all(folder.path().join("db")).unwrap();
    let error = DataDir::open(folder.path(), None, 16).unwrap_err();
    assert!(error.to_string().contains("no manifest.toml"), "{error}");
}

#[test]
fn with_no_byte_free_the_journal_opens_and_is_written_in_place() {
    on_volume(32, |folder| {
        create(folder);
        fill(folder);
        let opened = try_open(folder).unwrap();
        fill(folder);
        opened.journal.write(&[entry(4)]).unwrap();
        opened.journal.mark().unwrap();

        let batch = Vec::from_iter((5..200).map(entry));
        let refused = opened.journal.write(&batch).unwrap_err();
        assert!(refused.to_string().contains("No space left"), "{refused}");
        fs::remove_file(fill(folder)).unwrap();
        opened.journal.write(&batch).unwrap();
        drop(opened);
        assert_eq!(indexes(&try_open(folder).unwrap()), Vec::from_iter(1..200));
    });
}
