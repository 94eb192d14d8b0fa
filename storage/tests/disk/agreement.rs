//! The simulated disk is only useful while it answers as the real one does.

use keelmq_storage::disk::{Disk, Durability, Family, Scan, SimulatedDisk, Write};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::store::{open, put};

#[derive(Clone, Debug)]
enum Step {
    Write(Vec<Write>, Durability),
    Get(Family, Vec<u8>),
    Scan(Family, Vec<u8>, Vec<u8>, Vec<u8>),
    Reclaim,
    Reopen,
}

fn step() -> impl Strategy<Value = Step> {
    let key = || vec(select(&[0, 1, 0xff][..]), 0..3);
    let family = || prop_oneof![3 => Just(Family::Retained), 1 => select(&Family::ALL[..])];
    let write = prop_oneof![
        6 => (family(), key(), vec(any::<u8>(), 0..4))
            .prop_map(|(family, key, value)| Write::Put { family, key, value: value.into() }),
        2 => (family(), key()).prop_map(|(family, key)| Write::Delete { family, key }),
        1 => (family(), key(), key())
            .prop_map(|(family, from, until)| Write::DeleteRange { family, from, until }),
    ];
    prop_oneof![
        10 => (vec(write, 0..6), select(&[Durability::Fsync, Durability::Os][..]))
            .prop_map(|(batch, durability)| Step::Write(batch, durability)),
        8 => (family(), key()).prop_map(|(family, key)| Step::Get(family, key)),
        10 => (family(), key(), key(), vec(0..8u8, 0..6))
            .prop_map(|(family, from, until, moves)| Step::Scan(family, from, until, moves)),
        1 => Just(Step::Reclaim),
        1 => Just(Step::Reopen),
    ]
}

/// Takes the step and returns the keys and values that it saw.
fn take(disk: &dyn Disk, step: &Step) -> Vec<Vec<u8>> {
    let mut seen = Vec::new();
    match step {
        Step::Write(batch, durability) => disk.write(batch, *durability).unwrap(),
        Step::Get(family, key) => seen.extend(disk.get(*family, key).unwrap().map(Vec::from)),
        Step::Scan(family, from, until, moves) => {
            let mut moves = moves.iter();
            let mut visit = |key: &[u8], value: &[u8]| {
                seen.extend([key.to_vec(), value.to_vec()]);
                seen.extend(disk.get(*family, key).unwrap().map(Vec::from));
                match moves.next() {
                    Some(0) => Scan::Stop,
                    Some(1 | 2) => Scan::Seek([key, &[0xff]].concat()),
                    _ => Scan::Next,
                }
            };
            disk.scan(*family, from, until, &mut visit).unwrap();
        }
        Step::Reclaim => disk.reclaim(),
        Step::Reopen => {}
    }
    seen
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 12,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..ProptestConfig::default()
    })]

    #[test]
    fn both_disks_give_the_same_answers(steps in vec(step(), 1..300)) {
        let folder = tempfile::tempdir().unwrap();
        let (mut real, simulated) = (open(folder.path()), SimulatedDisk::new());
        for step in &steps {
            if let Step::Reopen = step {
                drop(real);
                real = open(folder.path());
            }
            prop_assert_eq!(take(&real, step), take(&simulated, step), "{:?}", step);
        }
    }
}

#[test]
fn a_power_cut_keeps_what_was_synced_and_a_prefix_of_the_rest() {
    for (keep, survivors) in [(0, 2), (1, 3), (9, 4)] {
        let disk = SimulatedDisk::new();
        disk.write(&[put(0, 1)], Durability::Os).unwrap();
        disk.write(&[put(1, 1)], Durability::Fsync).unwrap();
        disk.write(&[put(2, 1)], Durability::Os).unwrap();
        disk.write(&[put(3, 1)], Durability::Os).unwrap();
        assert_eq!(disk.keys(Family::Messages), 4);
        disk.power_cut(keep);
        disk.power_cut(0);
        assert_eq!(disk.keys(Family::Messages), survivors);
    }
}

#[test]
fn a_failed_write_is_never_synced() {
    for lands in [false, true] {
        let disk = SimulatedDisk::new();
        disk.fail_next_write(lands);
        disk.write(&[put(0, 1)], Durability::Fsync).unwrap_err();
        assert_eq!(disk.keys(Family::Messages), usize::from(lands));
        disk.power_cut(0);
        disk.write(&[put(1, 1)], Durability::Fsync).unwrap();
        assert_eq!((disk.keys(Family::Messages), disk.writes()), (1, 2));
    }
}
