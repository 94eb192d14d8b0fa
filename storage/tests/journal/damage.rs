//! A tear is dropped, damage is reported, and a salvage keeps the rest.

use std::sync::Arc;

use keelmq_storage::disk::{DiskError, Durability, WriteFault};
use keelmq_storage::ids::ShardId;
use keelmq_storage::journal::FileName::{Head, Segment};
use keelmq_storage::journal::{Ending, FileName, Files, Journal, Record, SimulatedFiles};

use crate::records::{CAPACITY, body, bytes, entry, open, options, read_all};

type Simulated = Arc<SimulatedFiles>;

/// Entries 1 to 10 of shard 0, each in a block of its own. A segment has four blocks.
fn ten_writes() -> (Simulated, Journal) {
    let files = Arc::default();
    let journal = open(&files).unwrap();
    for index in 1..=10 {
        let value = Record::Value(vec![index as u8], Some(bytes(index, 8)));
        journal.write(&[entry(0, index, 2000, &[]), value]).unwrap();
    }
    (files, journal)
}

/// Flips a bit at `offset` in the block of entry `index`.
fn flip(files: &Simulated, index: u32, offset: usize) {
    let (segment, block) = ((index - 1) / 4, (index as usize - 1) % 4);
    files.edit(Segment(segment), |bytes| bytes[block * 4096 + offset] ^= 1);
}

fn contents(files: &Simulated) -> Vec<(FileName, Vec<u8>)> {
    files.list().unwrap().into_iter().map(|(name, _)| (name, files.bytes(name))).collect()
}

/// The cause, after checking that nothing was changed.
#[track_caller]
fn damage(files: &Simulated) -> String {
    let before = contents(files);
    let Err(DiskError::Damaged { cause, .. }) = open(files) else { panic!("no damage was found") };
    assert!(contents(files) == before);
    cause
}

fn try_salvage(files: &Simulated) -> Result<(Journal, Vec<String>), DiskError> {
    Journal::salvage(files.clone(), options(Durability::Fsync, CAPACITY))
}

/// The indexes that a salvage keeps for good.
#[track_caller]
fn salvaged(files: &Simulated) -> Vec<u64> {
    let (journal, findings) = try_salvage(files).unwrap();
    assert!(journal.ending() == Ending::Salvaged && findings.len() > 1, "{findings:?}");
    files.power_cut(0);
    indexes(&open(files).unwrap())
}

fn indexes(journal: &Journal) -> Vec<u64> {
    let entries = read_all(journal, 0);
    assert!(entries.iter().all(|(index, entry)| entry.bytes == bytes(*index, 2000)));
    entries.into_iter().map(|(index, _)| index).collect()
}

fn all_but(lost: &[u64]) -> Vec<u64> {
    (1..=10).filter(|index| !lost.contains(index)).collect()
}

#[test]
fn opening_says_how_the_journal_ended() {
    let (files, journal) = ten_writes();
    assert_eq!(journal.ending(), Ending::New);
    let journal = open(&files).unwrap();
    assert_eq!(journal.ending(), Ending::Unsealed);
    journal.seal().unwrap();
    let journal = open(&files).unwrap();
    assert_eq!(journal.ending(), Ending::Sealed);
    journal.seal().unwrap();
    journal.write(&[entry(0, 11, 2000, &[])]).unwrap();
    let journal = open(&files).unwrap();
    assert_eq!((journal.ending(), indexes(&journal).len()), (Ending::Unsealed, 11));
}

#[test]
fn a_torn_last_write_is_dropped_once() {
    let (files, _) = ten_writes();
    files.power_cut(0);
    flip(&files, 10, 1000);
    let journal = open(&files).unwrap();
    assert_eq!((journal.ending(), journal.value(&[10])), (Ending::Torn, None));
    assert_eq!(indexes(&journal), all_but(&[10]));
    assert_eq!(open(&files).unwrap().ending(), Ending::Unsealed);
}

#[test]
fn a_bad_last_write_is_damage_unless_the_power_was_cut() {
    let (files, _) = ten_writes();
    flip(&files, 10, 1000);
    assert!(damage(&files).contains("byte 4096 of segment-0002"));
    assert_eq!(salvaged(&files), all_but(&[10]));
}

#[test]
fn a_bad_last_write_is_damage_after_a_mark_a_seal_or_a_restart() {
    let vouchers: [fn(&Simulated, &Journal); 3] = [
        |_, journal| journal.mark().unwrap(),
        |_, journal| journal.seal().unwrap(),
        |files, _| drop(open(files).unwrap()),
    ];
    for vouch in vouchers {
        let (files, journal) = ten_writes();
        vouch(&files, &journal);
        files.power_cut(0);
        flip(&files, 10, 1000);
        assert!(damage(&files).contains("byte 4096 of segment-0002"));
        assert_eq!(salvaged(&files), all_but(&[10]));
    }
}

#[test]
fn a_flipped_bit_anywhere_in_an_earlier_write_is_damage() {
    // Only the write after it vouches for the ninth.
    for (index, offset) in [1, 4, 5, 9]
        .into_iter()
        .flat_map(|index| (0..96).chain([1000, 2090, 2100]).map(move |offset| (index, offset)))
    {
        let (files, _) = ten_writes();
        files.power_cut(0);
        flip(&files, index, offset);
        assert!(damage(&files).contains(&Segment((index - 1) / 4).to_string()));
        assert_eq!(salvaged(&files), all_but(&[index.into()]));
    }
}

#[test]
fn a_missing_short_zeroed_or_misplaced_segment_is_damage() {
    type Case = (fn(&Simulated), &'static str, &'static [u64]);
    let cases: [Case; 4] = [
        (|files| files.remove(Segment(1)).unwrap(), "segment-0001 is missing", &[5, 6, 7, 8]),
        (|files| files.edit(Segment(1), |it| it.truncate(9000)), "0001 is cut short", &[7, 8]),
        (|files| files.edit(Segment(0), |it| it.fill(0)), "0 of segment-0000", &[1, 2, 3, 4]),
        (
            |files| {
                let other = files.bytes(Segment(0));
                files.edit(Segment(1), |it| *it = other);
            },
            "0 of segment-0001",
            &[5, 6, 7, 8],
        ),
    ];
    for (harm, complaint, lost) in cases {
        let (files, _) = ten_writes();
        harm(&files);
        assert!(damage(&files).contains(complaint), "{}", damage(&files));
        assert_eq!(salvaged(&files), all_but(lost));
    }
}

#[test]
fn an_old_copy_of_any_segment_or_of_both_heads_is_damage() {
    let (files, journal) = ten_writes();
    let old = contents(&files);
    for index in 11..=30 {
        journal.trim(ShardId(0), index - 9);
        journal.write(&[entry(0, index, 2000, &[])]).unwrap();
    }
    journal.mark().unwrap();
    for stale in [&old[..2], &old[2..3], &old[3..4], &old[4..]] {
        let files = Arc::new(SimulatedFiles::clone(&files));
        stale.iter().for_each(|(name, bytes)| files.edit(*name, |it| it.clone_from(bytes)));
        damage(&files);
        assert!(salvaged(&files).len() >= 4);
    }
}

#[test]
fn heads_from_before_a_restart_are_damage() {
    let (files, journal) = ten_writes();
    journal.seal().unwrap();
    let old = contents(&files);
    open(&files).unwrap().write(&[entry(0, 11, 2000, &[])]).unwrap();
    old[..2].iter().for_each(|(name, bytes)| files.edit(*name, |it| it.clone_from(bytes)));
    assert!(damage(&files).contains("older than the segments"));
    assert_eq!(indexes(&try_salvage(&files).unwrap().0).len(), 11);
}

#[test]
fn either_head_alone_is_enough_and_the_other_is_made_again() {
    let harms: [fn(&Simulated, FileName); 3] = [
        |files, name| files.remove(name).unwrap(),
        |files, name| files.edit(name, |it| it[20] ^= 1),
        |files, name| files.edit(name, |it| it.truncate(5)),
    ];
    for (harm, first) in harms.into_iter().flat_map(|harm| [(harm, 0), (harm, 1)]) {
        let (files, journal) = ten_writes();
        journal.mark().unwrap();
        for copy in [first, 1 - first] {
            harm(&files, Head(copy));
            let journal = open(&files).unwrap();
            assert_eq!(indexes(&journal), all_but(&[]));
            assert!((1..=10).all(|key| journal.value(&[key]).is_some()));
        }
    }
}

#[test]
fn both_heads_know_of_a_segment_before_it_is_used() {
    for copy in [0, 1] {
        let (files, _) = ten_writes();
        files.remove(Head(copy)).unwrap();
        assert_eq!(indexes(&open(&files).unwrap()), all_but(&[]));
    }
}

#[test]
fn a_crash_while_one_head_is_written_and_a_power_cut_during_the_other_leave_one() {
    for (after_writes, seed) in (0..8).flat_map(|at| (0..16).map(move |seed| (at, seed))) {
        let (files, journal) = ten_writes();
        for _ in 0..=seed / 2 % 2 {
            journal.write(&[Record::Value(vec![0], Some(bytes(0, 3000)))]).unwrap();
        }
        // This leaves a head whole in the page cache, and may leave it torn on the disk.
        files.plan(Some(WriteFault { after_writes: seed as u32 % 2, lands: true }));
        journal.mark().unwrap_err();
        files.plan(Some(WriteFault { after_writes, lands: true }));
        drop(open(&files));
        files.plan(None);
        files.power_cut(seed);
        assert_eq!(indexes(&open(&files).unwrap()), all_but(&[]));
    }
}

#[test]
fn without_a_head_a_salvage_reads_the_segments_alone() {
    let (files, _) = ten_writes();
    files.remove(Head(0)).unwrap();
    files.edit(Head(1), |it| it.fill(0));
    assert!(damage(&files).contains("head-0 and head-1"));
    assert_eq!(salvaged(&files), all_but(&[]));
    assert_eq!(open(&files).unwrap().value(&[3]), Some(bytes(3, 8)));
}

#[test]
fn rot_in_an_open_journal_fails_the_read_that_meets_it() {
    let (files, journal) = ten_writes();
    flip(&files, 6, 1000);
    assert_eq!(journal.read(ShardId(0), 1..6, usize::MAX).unwrap().len(), 5);
    let error = journal.read(ShardId(0), 1..7, usize::MAX).unwrap_err();
    assert!(matches!(error, DiskError::Damaged { cause, .. } if cause.contains("segment-0001")));
}

#[test]
fn a_salvage_drops_the_entries_whose_body_is_lost() {
    let files = Arc::default();
    let journal = open(&files).unwrap();
    (0..2).for_each(|shard| journal.write(&[entry(shard, 1, 9, &[body(1, 2000)])]).unwrap());
    journal.write(&[entry(1, 2, 9, &[])]).unwrap();
    flip(&files, 1, 1000);
    let (journal, findings) = try_salvage(&files).unwrap();
    assert!(findings[2].starts_with("Shard 1 lost 1 "), "{findings:?}");
    assert_eq!(Vec::from_iter(read_all(&journal, 1).iter().map(|it| it.0)), [2]);
}

#[test]
fn a_salvage_of_a_sound_journal_finds_nothing() {
    let (files, _) = ten_writes();
    let segments = contents(&files).split_off(2);
    let (journal, findings) = try_salvage(&files).unwrap();
    assert_eq!((indexes(&journal), findings), (all_but(&[]), vec![]));
    assert!(contents(&files)[2..] == segments);
}

#[test]
fn a_salvage_that_is_cut_short_loses_nothing_more() {
    for (after_writes, seed) in (0..24).flat_map(|at| (0..4).map(move |seed| (at, seed))) {
        let (files, _) = ten_writes();
        flip(&files, 3, 1000);
        files.plan(Some(WriteFault { after_writes, lands: true }));
        drop(try_salvage(&files));
        files.plan(None);
        files.power_cut(seed);
        assert_eq!(indexes(&try_salvage(&files).unwrap().0), all_but(&[3]));
    }
}

#[test]
fn a_payload_that_holds_the_frames_of_another_journal_is_not_taken_for_them() {
    let (other, _) = ten_writes();
    let forged = other.bytes(Segment(0));
    let files = Arc::new(SimulatedFiles::default());
    let mut options = options(Durability::Fsync, CAPACITY);
    options.seed += 1;
    drop(Journal::open(files.clone(), options).unwrap());
    // What a torn write would leave, had a client sent those bytes.
    files.edit(Segment(0), |it| it[4096..].copy_from_slice(&forged[4096..]));
    assert_eq!(open(&files).unwrap().indexes(ShardId(0)), []);
}
