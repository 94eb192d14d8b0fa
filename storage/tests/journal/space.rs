//! What the journal writes, keeps and gives back.

use std::sync::Arc;

use keelmq_storage::disk::Durability;
use keelmq_storage::ids::ShardId;
use keelmq_storage::journal::{FileName, Files, Journal, Record, SimulatedFiles, capacity_for};

use crate::records::{CAPACITY, body, bytes, entry, open, options, read_all};

const SEGMENT: u64 = CAPACITY / 16;
const BLOCK: u64 = 4096;

fn simulated() -> (Arc<SimulatedFiles>, Journal) {
    let files = Arc::default();
    let journal = open(&files).unwrap();
    (files, journal)
}

fn segments(files: &SimulatedFiles) -> usize {
    files.list().unwrap().iter().filter(|(name, _)| matches!(name, FileName::Segment(_))).count()
}

#[test]
fn a_small_write_is_one_write_and_one_sync_and_an_idle_journal_writes_nothing() {
    let (files, journal) = simulated();
    journal.write(&[entry(2, 1, 100, &[])]).unwrap();
    let before = files.writes();
    journal.write(&[entry(0, 1, 100, &[]), entry(1, 1, 100, &[])]).unwrap();
    assert_eq!(files.writes(), before + 2);
    journal.mark().unwrap();
    assert_eq!(files.writes(), before + 4);
    journal.mark().unwrap();
    journal.shrink();
    journal.write(&[]).unwrap();
    assert_eq!(files.writes(), before + 4);
}

#[test]
fn no_write_waits_for_a_whole_new_segment_to_be_filled() {
    const SEGMENT: u64 = 1 << 20;
    for (len, most_written) in [(100, 2 * SEGMENT), (100 << 10, SEGMENT + SEGMENT / 8)] {
        let files = Arc::new(SimulatedFiles::default());
        let options = options(Durability::Fsync, 16 * SEGMENT);
        let journal = Journal::open(files.clone(), options.clone()).unwrap();
        let (start, mut index) = (files.written_bytes(), 0);
        while segments(&files) < 4 {
            let before = files.written_bytes();
            index += 1;
            journal.write(&[entry(0, index, len, &[])]).unwrap();
            assert!(files.written_bytes() - before < SEGMENT / 2);
        }
        assert!(files.written_bytes() - start < 3 * most_written + SEGMENT / 2);
        files.power_cut(0);
        assert_eq!(read_all(&Journal::open(files, options).unwrap(), 0).len() as u64, index);
    }
}

#[test]
fn a_file_system_that_cannot_allocate_gets_whole_segments_too() {
    let files = Arc::new(SimulatedFiles::default());
    files.refuse_to_allocate();
    open(&files).unwrap().write(&[entry(0, 1, 2 * SEGMENT as usize, &[])]).unwrap();
    files.power_cut(0);
    assert_eq!(files.bytes(FileName::Segment(2)).len() as u64, SEGMENT);
    assert_eq!(read_all(&open(&files).unwrap(), 0).len(), 1);
}

#[test]
fn segments_are_reused_and_values_pin_none() {
    let (files, journal) = simulated();
    journal.write(&[Record::Value(b"key".into(), Some(bytes(1, 100 << 10)))]).unwrap();
    let mut counts = Vec::new();
    for index in 10..500 {
        journal.write(&[entry(0, index, 6000, &[])]).unwrap();
        journal.trim(ShardId(0), index - 8);
        counts.push(segments(&files));
    }
    assert!(counts.iter().all(|&count| count == 7), "{counts:?}");
    assert_eq!(journal.file_bytes(), files.list().unwrap().iter().map(|it| it.1).sum());
    assert_eq!(open(&files).unwrap().value(b"key"), Some(bytes(1, 100 << 10)));
}

#[test]
fn spares_are_deleted_down_to_the_capacity_and_on_request_down_to_two() {
    let (files, journal) = simulated();
    journal.write(&[entry(0, 1, 4 * CAPACITY as usize, &[])]).unwrap();
    assert_eq!(segments(&files), 65);
    journal.write(&[Record::Clear(ShardId(0))]).unwrap();
    journal.write(&[entry(0, 1, SEGMENT as usize, &[])]).unwrap();
    assert_eq!(segments(&files), 16);
    journal.trim(ShardId(0), 1);
    journal.shrink();
    assert_eq!(segments(&files), 3);
    files.power_cut(1);
    assert_eq!(open(&files).unwrap().indexes(ShardId(0)), []);
}

#[test]
fn a_rewrite_makes_a_shard_young_and_keeps_its_holes() {
    let (files, journal) = simulated();
    journal.write(&[entry(1, 5, 10, &[body(1, 600)]), entry(1, 9, 10, &[])]).unwrap();
    for index in 1..=50 {
        journal.write(&[entry(0, index, 10, &[])]).unwrap();
        journal.trim(ShardId(0), index);
    }
    assert_eq!(journal.age_bytes(ShardId(0)), 0);
    assert_eq!(journal.age_bytes(ShardId(1)).div_ceil(BLOCK), 51);
    assert_eq!(journal.len_bytes(), journal.age_bytes(ShardId(1)));

    journal.write(&[entry(1, 10, 10, &[]), Record::Rewrite(ShardId(1))]).unwrap();
    assert!(journal.len_bytes() < BLOCK);
    journal.shrink();
    assert_eq!(segments(&files), 3);
    let reopened = open(&files).unwrap();
    assert_eq!(reopened.indexes(ShardId(1)), [5..6, 9..11]);
    assert_eq!(read_all(&reopened, 1)[0].1.bodies, [body(1, 600)]);
}

#[test]
fn a_body_is_written_once_for_all_shards_and_read_once() {
    const LEN: u64 = 16 << 20;
    let (files, options) = (Arc::new(SimulatedFiles::default()), options(Durability::Os, 16 << 20));
    let journal = Journal::open(files.clone(), options.clone()).unwrap();
    let message = [body(1, LEN as usize)];
    journal.write(&Vec::from_iter((0..32).map(|shard| entry(shard, 1, 10, &message)))).unwrap();
    (32..64).for_each(|shard| journal.write(&[entry(shard, 1, 10, &message)]).unwrap());
    assert!((LEN..LEN + 40 * BLOCK).contains(&journal.len_bytes()));
    assert_eq!(journal.age_bytes(ShardId(63)), journal.len_bytes());

    let journal = Journal::open(files.clone(), options).unwrap();
    let first = read_all(&journal, 0).remove(0).1.bodies;
    assert!(first == message);
    files.edit(FileName::Segment(3), |bytes| bytes.fill(0));
    let last = read_all(&journal, 63).remove(0).1.bodies;
    assert_eq!(last[0].parts().payload.as_ptr(), first[0].parts().payload.as_ptr());
}

#[test]
fn a_read_ends_at_a_hole_at_the_end_of_its_range_or_once_it_has_enough() {
    let (_files, journal) = simulated();
    journal.write(&[3, 4, 5, 6, 8].map(|index| entry(0, index, 100, &[body(0, 900)]))).unwrap();
    let count = |indexes, max_bytes| journal.read(ShardId(0), indexes, max_bytes).unwrap().len();
    assert_eq!([2..9, 3..9, 4..6, 7..9, 8..99].map(|it| count(it, usize::MAX)), [0, 4, 2, 0, 1]);
    assert_eq!([0, 500, 1500].map(|max_bytes| count(3..9, max_bytes)), [1, 1, 2]);
}

#[test]
fn the_capacity_follows_the_volume_within_bounds() {
    assert_eq!([0, 1 << 30, u64::MAX].map(capacity_for), [1 << 20, 32 << 20, 128 << 20]);
}
