use std::fs;
use std::path::{Path, PathBuf};

use keelmq_storage::checkpoint::RocksDisk;
use keelmq_storage::disk::{Disk, DiskError, Durability, Family, Write};
use tempfile::{TempDir, tempdir};

use crate::store::{
    MIB, data_dir, delete, files, get, key, messages, open, put, put_value, shared, snapshot,
    stored_bodies, sync, try_open, value, wait_until, write,
};

/// A closed store whose log holds one message of each size, and the offset at which each ends.
fn logged(sizes: &[usize]) -> (TempDir, PathBuf, Vec<usize>) {
    let folder = tempdir().unwrap();
    let disk = open(folder.path());
    let log = files(folder.path(), ".log").pop().unwrap();
    let mut ends = Vec::new();
    for (number, &bytes) in (0..).zip(sizes) {
        write(&disk, [put(number, bytes)]);
        ends.push(log.metadata().unwrap().len() as usize);
    }
    drop(disk);
    (folder, log, ends)
}

/// A closed store with the even messages under 2,000 in one table, the odd ones in a second, and
/// message 2,000 in the log.
fn tabled() -> TempDir {
    let folder = tempdir().unwrap();
    write(&open(folder.path()), (0..1000).map(|it| put(2 * it, 500)));
    write(&open(folder.path()), (0..1000).map(|it| put(2 * it + 1, 500)));
    write(&open(folder.path()), [put(2000, 500)]);
    folder
}

/// A closed store with the bodies of messages 0 to 299 in one table, those of 300 to 599 in a
/// second, and their pointers in the log.
fn ingested() -> TempDir {
    let folder = tempdir().unwrap();
    let disk = open(folder.path());
    sync(&disk, (0..300).map(|it| put(it, 4096)));
    sync(&disk, (300..600).map(|it| put(it, 4096)));
    drop(disk);
    folder
}

fn edit(file: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    change(&mut bytes);
    fs::write(file, bytes).unwrap();
}

fn name(file: &Path) -> &str {
    file.file_name().unwrap().to_str().unwrap()
}

#[track_caller]
fn assert_damaged<T>(result: Result<T, DiskError>, culprit: &str) {
    match result {
        Err(error @ DiskError::Damaged { .. }) => {
            assert!(error.to_string().contains(culprit), "{error} does not name {culprit}");
        }
        other => panic!("damage to {culprit} gave {:?}", other.map(drop)),
    }
}

/// Checks that the damage is reported, salvages the store and returns the messages that are left.
#[track_caller]
fn salvaged(folder: &Path, culprit: &str) -> Vec<u64> {
    let mut before = snapshot(&folder.join("db"));
    before.retain(|file, _| file.extension().is_some());
    assert_damaged(try_open(folder), culprit);
    let (disk, account) = RocksDisk::salvage(data_dir(folder), None).unwrap();
    assert!(account.contains(culprit) && account.contains("damaged-1"), "{account}");
    let aside = snapshot(&folder.join("damaged-1"));
    assert!(before.iter().all(|(file, bytes)| aside.get(file) == Some(bytes)));
    drop(disk);
    messages(&open(folder))
}

#[test]
fn a_torn_end_of_the_log_costs_only_the_last_write() {
    let tears: [fn(&mut Vec<u8>, usize); 6] = [
        |log, start| log.truncate(start + 3),
        |log, _| log.truncate(log.len() - 1),
        |log, start| log[start..].fill(0),
        |log, start| log[start + 40..].fill(0),
        |log, start| log[start + 40] ^= 1,
        |log, start| drop(log.splice(start.., value(7, 70_000))),
    ];
    for last_bytes in [100, 100_000] {
        for tear in tears {
            let (folder, log, ends) = logged(&[100, 40_000, last_bytes]);
            edit(&log, |log| tear(log, ends[1]));
            write(&open(folder.path()), [put(9, 10)]);
            assert_eq!(messages(&open(folder.path())), [0, 1, 9]);
        }
    }
}

#[test]
fn rubbish_after_the_last_write_costs_nothing() {
    for rubbish in [vec![0; 3], vec![0; 70_000], value(1, 70_000)] {
        let (folder, log, _) = logged(&[100, 100]);
        edit(&log, |log| log.extend(rubbish));
        assert_eq!(messages(&open(folder.path())), [0, 1]);
    }
}

#[test]
fn a_log_inside_a_torn_message_is_not_taken_for_later_writes() {
    let (_source, published, _) = logged(&[100; 5]);
    let folder = tempdir().unwrap();
    let disk = open(folder.path());
    write(&disk, (0..50).map(|it| put(it, 10)));
    write(&disk, [put(50, 10)]);
    let value = fs::read(published).unwrap();
    write(&disk, [Write::Put { family: Family::Log, key: key(0), value: value.into() }]);
    drop(disk);
    edit(&files(folder.path(), ".log")[0], |log| log.truncate(log.len() - 1));
    assert_eq!(messages(&open(folder.path())).len(), 51);
}

#[test]
fn damage_inside_the_log_is_reported_and_costs_only_its_write() {
    let faults: [fn(&mut [u8]); 5] = [
        |batch| batch[0] ^= 1,
        |batch| batch[5] ^= 0x40,
        |batch| batch[..7].fill(0),
        |batch| batch[50] ^= 1,
        |batch| batch.fill(0),
    ];
    for damaged_bytes in [100, 100_000] {
        for fault in faults {
            let (folder, log, ends) = logged(&[100, damaged_bytes, 100, 100]);
            edit(&log, |log| fault(&mut log[ends[0]..ends[1]]));
            assert_eq!(salvaged(folder.path(), name(&log)), [0, 2, 3]);
        }
    }
}

#[test]
fn a_torn_log_is_damage_if_a_newer_one_has_writes() {
    let (folder, log, ends) = logged(&[100, 100, 100]);
    let bytes = fs::read(&log).unwrap();
    fs::write(log.with_file_name("000900.log"), &bytes[ends[1]..]).unwrap();
    fs::write(&log, &bytes[..ends[1] - 1]).unwrap();
    assert_eq!(salvaged(folder.path(), name(&log)), [0, 2]);
}

#[test]
fn a_missing_log_is_reported() {
    let folder = tabled();
    fs::remove_file(&files(folder.path(), ".log")[0]).unwrap();
    assert_eq!(salvaged(folder.path(), ".log"), Vec::from_iter(0..2000));
}

#[test]
fn bad_blocks_in_a_table_cost_only_their_own_keys() {
    for offsets in [&[10][..], &[250_000], &[100_000, 400_000]] {
        let folder = tabled();
        let table = &files(folder.path(), ".sst")[0];
        edit(table, |table| offsets.iter().for_each(|&at| table[at] ^= 1));
        let kept = salvaged(folder.path(), name(table));
        let lost: Vec<_> = (0..=2000).filter(|it| !kept.contains(it)).collect();
        assert!((1..=34 * offsets.len()).contains(&lost.len()), "lost {lost:?}");
        assert!(lost.iter().all(|it| it % 2 == 0), "the other table lost {lost:?}");
    }
}

#[test]
fn a_missing_or_cut_table_costs_only_its_own_keys() {
    let faults: [fn(&Path); 2] = [
        |table| fs::remove_file(table).unwrap(),
        |table| edit(table, |table| table.truncate(1000)),
    ];
    for fault in faults {
        let folder = tabled();
        let table = &files(folder.path(), ".sst")[1];
        fault(table);
        assert_eq!(salvaged(folder.path(), name(table)), Vec::from_iter((0..=2000).step_by(2)));
    }
}

#[test]
fn a_damaged_manifest_is_reported_and_costs_nothing() {
    let faults: [fn(&Path); 4] = [
        |manifest| fs::remove_file(manifest).unwrap(),
        |manifest| edit(manifest, |manifest| manifest.clear()),
        |manifest| edit(manifest, |manifest| manifest[100] ^= 1),
        |manifest| edit(manifest, |manifest| manifest[5] ^= 0x40),
    ];
    for fault in faults {
        let folder = tabled();
        let manifest = &files(folder.path(), "MANIFEST")[0];
        fault(manifest);
        assert_eq!(salvaged(folder.path(), name(manifest)), Vec::from_iter(0..=2000));
    }
    let folder = tabled();
    fs::write(folder.path().join("db/CURRENT"), [0; 16]).unwrap();
    assert_eq!(salvaged(folder.path(), "CURRENT"), Vec::from_iter(0..=2000));
}

#[test]
fn a_manifest_cut_anywhere_loses_nothing_silently() {
    let folder = tabled();
    // After this the log holds no change, so only its empty first batch can expose the cut.
    drop(open(folder.path()));
    let manifest = &files(folder.path(), "MANIFEST")[0];
    let whole = snapshot(folder.path());
    for length in (0..manifest.metadata().unwrap().len() as usize).step_by(61) {
        files(folder.path(), "").iter().for_each(|file| fs::remove_file(file).unwrap());
        whole.iter().for_each(|(file, bytes)| fs::write(folder.path().join(file), bytes).unwrap());
        edit(manifest, |manifest| manifest.truncate(length));
        match try_open(folder.path()) {
            Ok(disk) => assert_eq!(messages(&disk).len(), 2001, "cut at {length}"),
            refused => assert_damaged(refused, name(manifest)),
        }
    }
}

#[test]
fn damage_that_arrives_later_is_reported_by_reads_and_after_a_compaction_by_writes() {
    let folder = tempdir().unwrap();
    write(&open(folder.path()), (0..4).map(|it| put(it, MIB as usize)));
    let disk = open(folder.path());
    let table = &files(folder.path(), ".sst")[0];
    edit(table, |table| table[10_000] ^= 1);
    assert_damaged(disk.get(Family::Messages, &key(0)), name(table));

    write(&disk, (1..4).map(delete));
    wait_until("a compaction meets the damage", || {
        disk.reclaim();
        disk.write(&[], Durability::Os).is_err()
    });
    assert_damaged(disk.write(&[put(9, 1)], Durability::Fsync), name(table));
}

#[test]
fn salvage_leaves_a_sound_store_alone() {
    let folder = tabled();
    let (disk, account) = RocksDisk::salvage(data_dir(folder.path()), None).unwrap();
    assert!(account.starts_with("No damage"), "{account}");
    assert_eq!(messages(&disk).len(), 2001);
    assert!(!folder.path().join("damaged-1").exists());
}

#[test]
fn a_bad_block_of_bodies_is_reported_and_costs_only_its_own_messages() {
    for loses_manifest in [false, true] {
        let folder = ingested();
        let table = &files(folder.path(), ".sst")[0];
        edit(table, |table| table[500_000] ^= 1);
        let manifest = &files(folder.path(), "MANIFEST")[0];
        if loses_manifest {
            fs::remove_file(manifest).unwrap();
        }
        let kept = salvaged(folder.path(), name(if loses_manifest { manifest } else { table }));
        assert!((596..600).contains(&kept.len()), "kept {}", kept.len());
        assert_eq!(stored_bodies(folder.path()), (kept.len(), 0));
    }
}

#[test]
fn a_missing_or_cut_table_of_bodies_costs_only_its_own_messages() {
    let faults: [fn(&Path); 2] = [
        |table| fs::remove_file(table).unwrap(),
        |table| edit(table, |table| table.truncate(1000)),
    ];
    for fault in faults {
        let folder = ingested();
        let table = &files(folder.path(), ".sst")[0];
        fault(table);
        assert_eq!(salvaged(folder.path(), name(table)), Vec::from_iter(300..600));
    }
}

#[test]
fn a_manifest_that_has_lost_a_table_of_bodies_is_reported_and_costs_nothing() {
    let folder = tempdir().unwrap();
    let disk = open(folder.path());
    sync(&disk, (0..300).map(|it| put(it, 4096)));
    let manifest = &files(folder.path(), "MANIFEST")[0];
    let length = manifest.metadata().unwrap().len() as usize;
    sync(&disk, (300..600).map(|it| put(it, 4096)));
    drop(disk);
    edit(manifest, |manifest| manifest.truncate(length));
    assert_eq!(salvaged(folder.path(), name(manifest)), Vec::from_iter(0..600));
}

#[test]
fn salvage_counts_the_pointers_again_and_keeps_no_body_or_pointer_that_is_alone() {
    let folder = tempdir().unwrap();
    let disk = open(folder.path());
    let log = files(folder.path(), ".log").pop().unwrap();
    let length = || log.metadata().unwrap().len() as usize;
    let [kept, lost, unused] = [0, 1, 2].map(|it| shared(it, 1000));
    write(&disk, [put_value(0, &kept), put_value(10, &unused)]);
    let start = length();
    write(&disk, [put_value(1, &kept), put_value(20, &lost), put_value(11, &unused)]);
    write(&disk, [put_value(2, &kept), put_value(21, &lost), delete(10)]);
    drop(disk);
    edit(&log, |log| log[start + 50] ^= 1);

    let (disk, account) = RocksDisk::salvage(data_dir(folder.path()), None).unwrap();
    assert!(account.contains("Messages whose content was lost: 1."), "{account}");
    assert!([1, 10, 11, 20, 21].iter().all(|&it| get(&disk, it).is_none()));
    write(&disk, [delete(0), put_value(30, &lost)]);
    assert!(get(&disk, 2) == Some(kept) && get(&disk, 30) == Some(lost));
    write(&disk, [delete(2), delete(30)]);
    drop(disk);
    assert_eq!(stored_bodies(folder.path()), (0, 0));
}
