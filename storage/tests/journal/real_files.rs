//! The journal in real folders, and under real threads.

use std::path::Path;
use std::sync::Arc;

use keelmq_storage::disk::{DiskError, Durability};
use keelmq_storage::ids::ShardId;
use keelmq_storage::journal::{DirFiles, Ending, Journal, Record, SimulatedFiles};
use tempfile::tempdir_in;

use crate::records::{CAPACITY, body, bytes, entry, options, read_all};

fn open(path: &Path, durability: Durability, capacity_bytes: u64) -> Result<Journal, DiskError> {
    Journal::open(Arc::new(DirFiles::open(path, durability)?), options(durability, capacity_bytes))
}

#[test]
fn entries_of_any_size_come_back_from_a_disk_and_from_a_tmpfs() {
    const LENS: [usize; 6] = [0, 1, 4010, 70_000, 1 << 20, 3 << 20];
    for parent in [env!("CARGO_TARGET_TMPDIR"), "/dev/shm"] {
        // The first has frames that end before their segment, the second more files than stay open.
        for (durability, capacity) in [(Durability::Fsync, 32 << 20), (Durability::Os, 2 << 20)] {
            let folder = tempdir_in(parent).unwrap();
            let path = folder.path().join("journal");
            let journal = open(&path, durability, capacity).unwrap();
            for (index, len) in (1..).zip(LENS) {
                journal.write(&[entry(0, index, len, &[body(index, len)])]).unwrap();
            }
            journal.seal().unwrap();

            let journal = open(&path, durability, CAPACITY).unwrap();
            assert_eq!(journal.ending(), Ending::Sealed);
            let entries = read_all(&journal, 0);
            assert_eq!(entries.len(), LENS.len());
            for ((index, entry), len) in entries.into_iter().zip(LENS) {
                assert!(entry.bytes == bytes(index, len) && entry.bodies == [body(index, len)]);
            }
        }
    }
}

#[test]
fn a_file_that_is_cut_in_the_middle_of_a_block_is_salvaged() {
    let folder = tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let journal = open(folder.path(), Durability::Fsync, CAPACITY).unwrap();
    (1..=6).for_each(|index| journal.write(&[entry(0, index, 100, &[])]).unwrap());
    let segment = std::fs::File::options().write(true).open(folder.path().join("segment-0000"));
    segment.unwrap().set_len(8200).unwrap();
    let error = open(folder.path(), Durability::Fsync, CAPACITY).map(drop).unwrap_err();
    assert!(error.to_string().contains("segment-0000 is cut short"), "{error}");

    let files = Arc::new(DirFiles::open(folder.path(), Durability::Fsync).unwrap());
    let (journal, _) = Journal::salvage(files, options(Durability::Fsync, CAPACITY)).unwrap();
    assert_eq!(journal.indexes(ShardId(0)), [1..3, 5..7]);
}

#[test]
fn readers_and_trims_race_writers_that_move_entries_and_reuse_segments() {
    const LAST: u64 = 1500;
    let journal = &crate::records::open(&Arc::new(SimulatedFiles::default())).unwrap();
    std::thread::scope(|scope| {
        for shard in [0, 1].map(ShardId) {
            let writer = scope.spawn(move || {
                for index in 1..=LAST {
                    let records = [entry(shard.0, index, 3000, &[]), Record::Rewrite(shard)];
                    journal.write(&records).unwrap();
                    journal.trim(shard, index.saturating_sub(4));
                }
            });
            scope.spawn(move || {
                let mut trimmed = 0;
                while !writer.is_finished() {
                    let Some(run) = journal.indexes(shard).pop() else { continue };
                    assert!(run.start > trimmed, "a rewrite brought back a trimmed entry");
                    let entries = journal.read(shard, run.clone(), usize::MAX).unwrap();
                    assert!(run.clone().zip(entries).all(|(at, it)| it.bytes == bytes(at, 3000)));
                    trimmed = run.end.saturating_sub(3);
                    journal.trim(shard, trimmed);
                }
            });
        }
    });
    assert_eq!(read_all(journal, 1).last().unwrap().0, LAST);
}
