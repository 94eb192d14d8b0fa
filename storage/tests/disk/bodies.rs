//! A large message is stored once, and written once.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use bytes::Bytes;
use keelmq_storage::disk::{Disk, Durability, Family, Scan, SimulatedDisk, Write};
use tempfile::tempdir;

use crate::store::{
    MIB, delete, file_bytes, files, get, key, messages, open, put, put_value, shared,
    stored_bodies, sync, value, wait_until, write,
};

const FAMILIES: [Family; 2] = [Family::Messages, Family::Retained];

fn contents(disk: &dyn Disk) -> Vec<(Family, Vec<u8>, Vec<u8>)> {
    let mut contents = Vec::new();
    for family in FAMILIES {
        let mut visit = |key: &[u8], value: &[u8]| {
            assert!(disk.get(family, key).unwrap().unwrap() == value);
            contents.push((family, key.to_vec(), value.to_vec()));
            Scan::Next
        };
        disk.scan(family, &[], &[0xff], &mut visit).unwrap();
    }
    contents
}

#[test]
fn a_shared_message_is_stored_once_and_goes_with_its_last_key() {
    for (bytes, durability) in [(100_000, Durability::Os), (2 * MIB, Durability::Fsync)] {
        let folder = tempdir().unwrap();
        let image = shared(0, bytes as usize);
        for first in [0, 32] {
            let batch = Vec::from_iter((first..first + 32).map(|it| put_value(it, &image)));
            open(folder.path()).write(&batch, durability).unwrap();
        }
        assert!(
            file_bytes(folder.path(), ".sst") + file_bytes(folder.path(), ".log") < 3 * bytes / 2
        );

        let disk = open(folder.path());
        let range = Write::DeleteRange { family: Family::Messages, from: key(2), until: key(63) };
        write(&disk, [delete(0), put(1, 10), range]);
        assert!(get(&disk, 63) == Some(image));
        drop(disk);
        assert_eq!(stored_bodies(folder.path()), (1, 1));
        write(&open(folder.path()), [delete(63)]);
        assert_eq!(stored_bodies(folder.path()), (0, 0));
    }
}

#[test]
fn any_batches_written_once_or_twice_leave_just_the_bodies_that_are_pointed_to() {
    let images = [shared(0, 600), shared(1, 600), shared(2, MIB as usize)];
    let like_a_pointer = [13, 29].map(|len| Bytes::from(vec![0xff; len]));
    let others = [value(0, 600).into(), value(0, 5).into()];
    let values = [&images[..], &like_a_pointer, &others].concat();
    for seed in 0..4 {
        let mut random = fastrand::Rng::with_seed(seed);
        let folder = tempdir().unwrap();
        let simulated = SimulatedDisk::new();
        for _ in 0..3 {
            let disk = open(folder.path());
            for _ in 0..15 {
                let batch = Vec::from_iter((0..6).map(|_| any_write(&mut random, &values)));
                let durability = if random.bool() { Durability::Fsync } else { Durability::Os };
                simulated.write(&batch, durability).unwrap();
                (0..random.u8(1..=2)).for_each(|_| disk.write(&batch, durability).unwrap());
                assert!(contents(&disk) == contents(&simulated), "seed {seed}");
            }
            drop(disk);
            let held = contents(&simulated).into_iter().map(|(.., value)| value);
            let held =
                BTreeSet::from_iter(held.filter(|value| images.iter().any(|it| it == value)));
            assert_eq!(stored_bodies(folder.path()).1, held.len(), "seed {seed}");
        }
        let clear = |family| Write::DeleteRange { family, from: key(0), until: key(9) };
        write(&open(folder.path()), FAMILIES.map(clear));
        assert_eq!(stored_bodies(folder.path()), (0, 0), "seed {seed}");
    }
}

fn any_write(random: &mut fastrand::Rng, values: &[Bytes]) -> Write {
    let family = random.choice(FAMILIES).unwrap();
    let [key, until] = [(); 2].map(|()| key(random.u64(..5)));
    match random.u8(..8) {
        0 => Write::DeleteRange { family, from: key, until },
        1 | 2 => Write::Delete { family, key },
        _ => Write::Put { family, key, value: random.choice(values).unwrap().clone() },
    }
}

#[test]
fn a_message_that_is_in_use_is_not_read_or_copied() {
    let folder = tempdir().unwrap();
    let disk = open(folder.path());
    let image = shared(0, 2 * MIB as usize);
    sync(&disk, (0..64).map(|it| put_value(it, &image)));
    let in_use = disk.bodies().decode(&get(&disk, 0).unwrap()).unwrap();
    for number in 0..64 {
        let read = get(&disk, number).unwrap();
        assert_eq!(read.as_ptr_range().end, in_use.parts().payload.as_ptr_range().end);
    }
}

#[test]
fn a_snapshot_or_a_scan_keeps_the_bodies_that_are_deleted_after_it_began() {
    let folder = tempdir().unwrap();
    let disk = open(folder.path());
    sync(&disk, (0..300).map(|it| put(it, 4096)));
    let snapshot = disk.snapshot().unwrap();
    let mut seen = 0;
    let mut visit = |_: &[u8], stored: &[u8]| {
        if seen == 0 {
            write(&disk, (0..300).map(delete));
        }
        assert!(stored == value(seen % 300, 4096));
        seen += 1;
        Scan::Next
    };
    disk.scan(Family::Messages, &[], &[0xff], &mut visit).unwrap();
    snapshot.scan(Family::Messages, &[], &[0xff], &mut visit).unwrap();
    assert_eq!((seen, messages(&disk)), (600, vec![]));
}

/// Twenty tables that each spanned all the shards would have been compacted several times.
#[test]
fn the_messages_of_a_backlog_skip_the_log_and_are_never_rewritten() {
    let folder = tempdir().unwrap();
    let disk = open(folder.path());
    let mut written = BTreeSet::new();
    for round in 0..20 {
        let numbers =
            (0..64).flat_map(|shard| (0..5).map(move |it| (shard << 56) + 5 * round + it));
        sync(&disk, numbers.map(|it| put(it, 4096)));
        // The end of a snapshot, which a scan takes, is one of RocksDB's occasions to compact.
        disk.scan(Family::Messages, &[], &[0xff], &mut |_, _| Scan::Stop).unwrap();
        written.extend(files(folder.path(), ".sst"));
    }
    assert_eq!(messages(&disk).len(), 6400);
    assert_eq!(files(folder.path(), ".sst"), Vec::from_iter(written));
    assert!(file_bytes(folder.path(), "") < 6400 * 4096 * 105 / 100);
}

#[test]
fn a_batch_that_is_cut_short_after_its_bodies_leaves_nothing_behind() {
    const UNFINISHED: u64 = (1 << 63) + 300;
    let cuts: [fn(&Path, &Path); 3] = [
        // After RocksDB has adopted the table,
        |_, _| {},
        // before it has removed the table's first name,
        |table, unfinished| fs::hard_link(table, unfinished).unwrap(),
        // or when it has listed the table, failed to sync that, and removed the second name.
        |table, unfinished| fs::rename(table, unfinished).unwrap(),
    ];
    for cut in cuts {
        let folder = tempdir().unwrap();
        let disk = open(folder.path());
        sync(&disk, (0..300).map(|it| put(it, 4096)));
        let log = files(folder.path(), ".log").pop().unwrap();
        let logged = fs::read(&log).unwrap();
        sync(&disk, (300..900).map(|it| put(it, 4096)));
        drop(disk);
        fs::write(log, logged).unwrap();
        let table = files(folder.path(), ".sst").pop().unwrap();
        cut(&table, &table.with_file_name(format!("{UNFINISHED}.bodies")));

        let disk = open(folder.path());
        wait_until("the table is gone", || file_bytes(folder.path(), "") < 2 * MIB);
        sync(&disk, (1000..1300).map(|it| put(it, 4096)));
        drop(disk);
        assert_eq!(messages(&open(folder.path())), Vec::from_iter((0..300).chain(1000..1300)));
        assert_eq!(stored_bodies(folder.path()), (600, 0));
    }
}
