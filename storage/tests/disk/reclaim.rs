use std::path::Path;

use keelmq_storage::checkpoint::RocksDisk;
use keelmq_storage::disk::{Disk, Family, Write};
use tempfile::tempdir;

use crate::store::{
    MIB, delete, file_bytes, files, key, messages, open, put, put_value, shared, snapshot, sync,
    value, wait_until, write,
};

/// A store with `batch` in its tables.
fn holding(folder: &Path, batch: impl IntoIterator<Item = Write>) -> RocksDisk {
    write(&open(folder), batch);
    open(folder)
}

#[track_caller]
fn assert_shrinks_to(disk: &RocksDisk, bytes: u64) {
    wait_until("the space is back", || {
        disk.reclaim();
        file_bytes(disk.dir().path(), "") < bytes
    });
}

#[test]
fn many_small_values_give_back_their_space() {
    let folder = tempdir().unwrap();
    let disk = holding(folder.path(), (0..50_000).map(|it| put(it, 100)));
    write(&disk, (0..49_000).map(delete));
    assert_shrinks_to(&disk, MIB / 2);
    assert_eq!(messages(&disk), Vec::from_iter(49_000..50_000));
}

#[test]
fn one_large_value_among_small_ones_gives_back_its_space() {
    let folder = tempdir().unwrap();
    let size = |number| if number == 5000 { 4 * MIB as usize } else { 10 };
    let disk = holding(folder.path(), (0..1000).map(|it| put(it * 1000, size(it * 1000))));
    write(&disk, [delete(5000)]);
    assert_shrinks_to(&disk, MIB / 2);
}

#[test]
fn a_deleted_range_gives_back_its_space() {
    let folder = tempdir().unwrap();
    let disk = holding(folder.path(), (0..5000).map(|it| put(it, 1000)));
    write(&disk, [Write::DeleteRange { family: Family::Messages, from: key(0), until: key(4990) }]);
    assert_shrinks_to(&disk, MIB / 2);
    assert_eq!(messages(&disk), Vec::from_iter(4990..5000));
}

#[test]
fn deletions_from_before_a_restart_give_back_their_space() {
    let folder = tempdir().unwrap();
    write(&holding(folder.path(), (0..4).map(|it| put(it, MIB as usize))), (0..4).map(delete));
    assert_shrinks_to(&open(folder.path()), MIB / 2);
}

#[test]
fn a_log_that_is_deleted_promptly_reaches_no_table_and_does_not_pile_up() {
    let folder = tempdir().unwrap();
    let disk = open(folder.path());
    write(&disk, [put(0, 10)]);
    let value = value(0, 100_000);
    for index in 0..1000 {
        let entry =
            Write::Put { family: Family::Log, key: key(index), value: value.clone().into() };
        let trim = Write::DeleteRange { family: Family::Log, from: key(0), until: key(index) };
        write(&disk, [entry, trim]);
    }
    wait_until("old logs are gone", || {
        // A log that has outgrown its limit behind a slow flush is closed by the next write.
        write(&disk, []);
        file_bytes(folder.path(), ".log") < 25 * MIB
    });
    assert!(file_bytes(folder.path(), ".sst") < MIB);
    assert_shrinks_to(&disk, 2 * MIB);
}

#[test]
fn a_small_gain_is_not_worth_a_write() {
    let folder = tempdir().unwrap();
    let disk = holding(folder.path(), (0..200).map(|it| put(it, 100_000)));
    write(&disk, (0..20).map(|it| delete(it * 10)));
    let before = snapshot(folder.path());
    // There is no condition to wait for when the right outcome is that nothing happens.
    for _ in 0..20 {
        disk.reclaim();
        disk.is_low_on_space();
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    assert!(snapshot(folder.path()) == before);
    assert_eq!(files(folder.path(), "LOG"), [] as [&Path; 0]);
}

#[test]
fn drained_bodies_give_back_their_space_though_a_slow_queue_lies_among_them() {
    for restarts in [false, true] {
        let folder = tempdir().unwrap();
        let mut disk = open(folder.path());
        (0..4).for_each(|it| sync(&disk, (it * 500..(it + 1) * 500).map(|it| put(it, 4096))));
        sync(&disk, (0..2000).filter(|it| it % 100 != 0).map(delete));
        if restarts {
            drop(disk);
            disk = open(folder.path());
        }
        assert_shrinks_to(&disk, MIB);
        assert_eq!(messages(&disk), Vec::from_iter((0..2000).step_by(100)));
    }
}

#[test]
fn a_shared_message_gives_back_its_space_with_its_last_key() {
    let folder = tempdir().unwrap();
    let disk = open(folder.path());
    let image = shared(0, 4 * MIB as usize);
    sync(&disk, (0..64).map(|it| put_value(it, &image)));
    sync(&disk, (0..64).map(delete));
    assert_shrinks_to(&disk, MIB / 2);
}
