//! Each test runs itself again in a mount namespace of its own, on a small tmpfs.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::thread;

use keelmq_storage::checkpoint::RocksDisk;
use keelmq_storage::disk::{Disk, DiskError, Durability, Family, Scan, Write};
use keelmq_storage::folder::DataDir;

use crate::store::{
    MIB, data_dir, delete, file_bytes, get, key, messages, open, put, try_open, wait_until,
};

const VOLUME_VARIABLE: &str = "KEELMQ_TEST_VOLUME";
const MESSAGE_BYTES: usize = 4000;

/// Calls `test` with a data folder on a volume of `mebibytes`.
pub fn on_volume(mebibytes: u64, test: impl FnOnce(&Path)) {
    if let Some(volume) = std::env::var_os(VOLUME_VARIABLE) {
        return test(&PathBuf::from(volume).join("data"));
    }
    let mount_point = tempfile::tempdir().unwrap();
    let script =
        format!("mount -t tmpfs -o size={mebibytes}m none \"${VOLUME_VARIABLE}\" && \"$@\"");
    let output = Command::new("unshare")
        .args(["-Urm", "sh", "-c", &script, "sh"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(VOLUME_VARIABLE, mount_point.path())
        .output()
        .expect("these tests need unshare, from util-linux");
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

/// Takes every free byte for a file that is not the broker's, and returns its path.
pub fn fill(folder: &Path) -> PathBuf {
    let path = folder.with_file_name("filler");
    let mut file = File::options().create(true).append(true).open(&path).unwrap();
    let error = io::copy(&mut io::repeat(1), &mut file).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StorageFull);
    path
}

/// Retries as the store does, and returns the number of failures.
#[track_caller]
fn commit(disk: &RocksDisk, batch: &[Write], durability: Durability) -> usize {
    let mut failures = 0;
    wait_until("the write succeeds", || match disk.write(batch, durability) {
        Ok(()) => true,
        Err(DiskError::Unavailable { .. }) => {
            failures += 1;
            false
        }
        Err(damaged) => panic!("{damaged}"),
    });
    failures
}

/// Stores messages across 16 ranges of keys, as shards do, and returns them oldest first.
fn store_while(disk: &RocksDisk, mut goes_on: impl FnMut(usize) -> bool) -> Vec<u64> {
    let mut stored = Vec::new();
    while goes_on(stored.len()) {
        let numbers = (0..16).map(|shard| (shard << 56) + stored.len() as u64);
        let numbers = Vec::from_iter(numbers);
        let batch = Vec::from_iter(numbers.iter().map(|&it| put(it, MESSAGE_BYTES)));
        commit(disk, &batch, Durability::Os);
        stored.extend(numbers);
    }
    stored
}

fn drain(disk: &RocksDisk, stored: &[u64]) {
    assert_eq!(messages(disk).len(), stored.len());
    for numbers in stored.chunks(20) {
        commit(disk, &Vec::from_iter(numbers.iter().copied().map(delete)), Durability::Fsync);
    }
    assert_eq!(messages(disk), [0u64; 0]);
}

fn wait_for_recovery(disk: &RocksDisk) {
    wait_until("there is room and a reserve", || {
        disk.reclaim();
        !disk.is_low_on_space() && disk.dir().path().join("reserve").exists()
    });
}

#[test]
fn a_backlog_stops_at_the_watermark_and_draining_makes_room() {
    on_volume(32, |folder| {
        let disk = open(folder);
        for _ in 0..3 {
            let stored = store_while(&disk, |count| {
                // Until then it can only be a compaction that takes the room, for a while.
                if count * MESSAGE_BYTES <= 12 << 20 {
                    wait_until("more than 12 MiB fit", || !disk.is_low_on_space());
                    return true;
                }
                wait_until("compaction has settled", || {
                    !disk.is_low_on_space() || file_bytes(folder, "") > 20 * MIB
                });
                !disk.is_low_on_space()
            });
            drain(&disk, &stored);
            wait_until("the space is back", || {
                disk.reclaim();
                file_bytes(folder, "") < MIB
            });
            wait_for_recovery(&disk);
        }
    });
}

#[test]
fn consumers_drain_after_another_file_takes_all_the_room() {
    on_volume(64, |folder| {
        let disk = open(folder);
        let mut stored = store_while(&disk, |count| count < 8000);
        // A running compaction can hold 17 of the 25 MiB that are left, and then gives them back.
        wait_until("the filler has the room", || fill(folder).metadata().unwrap().len() > 20 * MIB);
        wait_until("space is low", || disk.is_low_on_space());
        commit(&disk, &[put(u64::from(u32::MAX), 100_000)], Durability::Fsync);
        stored.push(u32::MAX.into());
        assert!(disk.is_low_on_space(), "the reserve is not for new messages");
        drain(&disk, &stored);
        wait_for_recovery(&disk);
    });
}

#[test]
fn a_restart_with_no_byte_free_drains_and_recovers() {
    on_volume(32, |folder| {
        let stored = store_while(&open(folder), |count| count < 4000);
        fill(folder);
        let disk = RocksDisk::open(DataDir::open(folder, Some("renamed"), 16).unwrap(), None);
        drop(disk.unwrap());
        fs::remove_file(folder.with_file_name("filler")).unwrap();
        drop(open(folder));

        fill(folder);
        let disk = open(folder);
        assert!(disk.is_low_on_space());
        drain(&disk, &stored);
        wait_for_recovery(&disk);
    });
}

#[test]
fn a_restart_deletes_the_unfinished_table_that_has_taken_the_reserve() {
    on_volume(32, |folder| {
        let stored = store_while(&open(folder), |count| count < 4000);
        fs::remove_file(folder.join("reserve")).unwrap();
        fs::rename(fill(folder), folder.join("db/999999.sst")).unwrap();
        let disk = open(folder);
        assert_eq!(messages(&disk).len(), stored.len());
        drain(&disk, &stored);
    });
}

#[test]
fn writes_fail_while_even_the_reserve_is_taken_and_lose_nothing() {
    on_volume(32, |folder| {
        let disk = open(folder);
        let stored = store_while(&disk, |count| count < 50);
        let batch = [put(1000, 100_000)];
        let filler = fill(folder);
        for _ in 0..5 {
            let refused = disk.write(&batch, Durability::Fsync).unwrap_err();
            assert!(refused.to_string().contains("No space left"), "{refused}");
            fill(folder);
        }
        fs::remove_file(filler).unwrap();
        assert_eq!(messages(&disk).len(), stored.len());
        assert_eq!(commit(&disk, &batch, Durability::Fsync), 0);
        wait_for_recovery(&disk);
        drop(disk);
        assert_eq!(messages(&open(folder)).len(), stored.len() + 1);
    });
}

#[test]
fn a_log_too_large_to_flush_does_not_prevent_a_restart() {
    on_volume(32, |folder| {
        commit(&open(folder), &[put(1, 10 * MIB as usize)], Durability::Os);
        fill(folder);
        let disk = open(folder);
        drain(&disk, &[1]);
        wait_until("the space is back", || {
            disk.reclaim();
            file_bytes(folder, "") < MIB
        });
    });
}

/// This leaves what a kill in the middle of a flush does: a full log, and a newer one.
#[test]
fn a_flush_that_never_finished_does_not_prevent_a_restart() {
    on_volume(32, |folder| {
        let disk = open(folder);
        commit(&disk, &[put(1, 10 * MIB as usize)], Durability::Os);
        let filler = File::options().write(true).open(fill(folder)).unwrap();
        filler.set_len(filler.metadata().unwrap().len() - MIB).unwrap();
        (2..10).for_each(|number| _ = commit(&disk, &[put(number, 10)], Durability::Fsync));
        drop(disk);
        assert_eq!(messages(&open(folder)), Vec::from_iter(1..10));
    });
}

#[test]
fn a_first_start_on_a_full_volume_works_once_there_is_room() {
    on_volume(32, |folder| {
        for free_bytes in [0, 4096, 8192, 16_384, 40_960, 200_000] {
            let filler = fill(folder);
            let file = File::options().write(true).open(&filler).unwrap();
            file.set_len(file.metadata().unwrap().len() - free_bytes).unwrap();
            drop(file);
            let error = match DataDir::open(folder, None, 16) {
                Ok(dir) => RocksDisk::open(dir, None).map(drop).unwrap_err().to_string(),
                Err(error) => error.to_string(),
            };
            assert!(error.contains("No space left"), "{error}");
            fs::remove_file(filler).unwrap();
            try_open(folder).unwrap();
            fs::remove_dir_all(folder).unwrap();
        }
    });
}

#[test]
fn the_watermark_can_be_set() {
    on_volume(32, |folder| {
        for (bytes, is_low) in [(0, false), (1, false), (29 * MIB, true), (u64::MAX, true)] {
            let disk = RocksDisk::open(data_dir(folder), Some(bytes)).unwrap();
            assert_eq!(disk.is_low_on_space(), is_low, "with a watermark of {bytes}");
        }
    });
}

/// Each batch is larger than the log may grow, so writes stall behind the flush that will fail.
#[test]
fn a_write_that_waits_for_a_flush_without_room_fails() {
    on_volume(16, |folder| {
        for _ in 0..10 {
            let disk = open(folder);
            let batch =
                |first| Vec::from_iter((first..first + 150).map(|it| put(it, MESSAGE_BYTES)));
            let write = |round: u64| disk.write(&batch(round * 150), Durability::Os);
            assert!(matches!((0..100).try_for_each(write), Err(DiskError::Unavailable { .. })));
            drop(disk);
            fs::remove_dir_all(folder).unwrap();
        }
    });
}

#[test]
fn a_failed_write_ends_the_snapshots_so_that_the_database_can_open_again() {
    on_volume(64, |folder| {
        let disk = open(folder);
        commit(&disk, &[put(0, MESSAGE_BYTES)], Durability::Fsync);
        let snapshot = disk.snapshot().unwrap();
        let count = || {
            let mut keys = 0;
            let mut count = |_: &[u8], _: &[u8]| {
                keys += 1;
                Scan::Next
            };
            let scan = |family| snapshot.scan(family, &[], &[0xff], &mut count);
            Family::ALL.into_iter().try_for_each(scan).map(|()| keys)
        };
        commit(&disk, &[put(1, MESSAGE_BYTES)], Durability::Fsync);
        assert_eq!(count().unwrap(), 1);

        fill(folder);
        assert!(commit(&disk, &[put(2, 100 * MESSAGE_BYTES)], Durability::Fsync) > 0);
        assert!(matches!(count(), Err(DiskError::Unavailable { .. })));
        assert_eq!(messages(&disk).len(), 3);
    });
}

/// Fifty messages of a backlog, which on a small volume are enough to be ingested.
fn checkpoint(round: u64) -> Vec<Write> {
    Vec::from_iter((round * 50..(round + 1) * 50).map(|it| put(it, MESSAGE_BYTES)))
}

#[test]
fn bodies_that_meet_a_full_volume_lose_nothing_and_can_be_drained() {
    on_volume(32, |folder| {
        let disk = open(folder);
        let is_stored = |round: &u64| {
            (0..3).any(|_| disk.write(&checkpoint(*round), Durability::Fsync).is_ok())
        };
        let rounds = (0..1000).take_while(is_stored).count() as u64;
        assert!(rounds * 50 * MESSAGE_BYTES as u64 > 28 * MIB, "{rounds} rounds fitted");
        drop(disk);
        let disk = open(folder);
        assert_eq!(messages(&disk), Vec::from_iter(0..rounds * 50));
        assert!(disk.usage().stored_bytes > 28 * MIB);
        drain(&disk, &Vec::from_iter(0..rounds * 50));
        wait_for_recovery(&disk);
    });
}

#[test]
fn a_store_that_is_never_idle_gives_back_the_space_of_its_bodies() {
    on_volume(32, |folder| {
        let disk = open(folder);
        // Three times the volume, with 4 MB of it waiting at any time.
        for round in 0..500 {
            let mut batch = checkpoint(round);
            batch.extend(
                (round * 50..(round + 1) * 50).filter_map(|it| it.checked_sub(1000)).map(delete),
            );
            commit(&disk, &batch, Durability::Fsync);
            // As publishers would be held back, while acknowledgements go on being written.
            wait_until("there is room", || {
                commit(&disk, &[], Durability::Os);
                !disk.is_low_on_space()
            });
        }
        assert_eq!(messages(&disk), Vec::from_iter(24_000..25_000));
    });
}

#[test]
fn a_scan_on_another_thread_outlasts_a_failed_write_and_then_the_database_opens_again() {
    on_volume(64, |folder| {
        let disk = &open(folder);
        commit(disk, &[put(0, MESSAGE_BYTES), put(1, MESSAGE_BYTES)], Durability::Fsync);
        let batch = [put(2, 100 * MESSAGE_BYTES)];
        let ((began, has_begun), (failed, has_failed)) = (mpsc::channel(), mpsc::channel());
        thread::scope(|scope| {
            scope.spawn(move || {
                let mut visit = |_: &[u8], _: &[u8]| {
                    began.send(()).unwrap();
                    has_failed.recv().unwrap();
                    assert!(get(disk, 1).is_some());
                    Scan::Stop
                };
                disk.scan(Family::Messages, &key(0), &key(9), &mut visit).unwrap();
            });
            has_begun.recv().unwrap();
            fill(folder);
            let written = disk.write(&batch, Durability::Fsync);
            failed.send(()).unwrap();
            assert!(matches!(written, Err(DiskError::Unavailable { .. })));
            commit(disk, &batch, Durability::Fsync);
        });
        assert_eq!(messages(disk), [0, 1, 2]);
    });
}
