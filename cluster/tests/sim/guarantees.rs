//! Random runs, judged by the checkers, and proof that those can fail.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keelmq_storage::policy::Dispatch;

use crate::arrival::{Received, Way};
use crate::checkers::{CHECKERS, violations};
use crate::faults::Faults;
use crate::history::{History, Moment};
use crate::seeds::seeds;
use crate::workload::Workload;
use crate::world::{Layout, World};
use crate::{MILLISECOND, SECOND, pick};

fn layout(seed: u64) -> Layout {
    let rng = &mut Rng::with_seed(!seed);
    let (nodes, replicas) = pick(rng, [(3, 3), (3, 3), (3, 3), (4, 3), (5, 3), (2, 1), (3, 1)]);
    Layout {
        shards: pick(rng, [1, 2, 3, 4]),
        replace_after: Duration::from_secs(pick(rng, [3, 600])),
        drift: pick(rng, [0, 45]),
        ..Layout::of(nodes, replicas)
    }
}

fn simulate(seed: u64, layout: Layout) -> (World, Faults) {
    let (mut world, mut faults) = (World::new(seed, layout), Faults::default());
    let steps_per_fault = pick(&mut world.rng, [15, 30, 60]);
    let mut run = |world: &mut World, steps, workload: Option<&Workload>| {
        for _ in 0..steps {
            workload.iter().for_each(|workload| workload.act(world));
            if world.rng.u32(..steps_per_fault) == 0 {
                faults.strike(world);
            }
            faults.operate(world);
            let pause = pick(&mut world.rng, [0, 1, 5, 30, 120]);
            world.run_for(pause * MILLISECOND);
        }
        faults.end(world);
    };
    let steps_while_forming = pick(&mut world.rng, [0, 0, 0, 0, 100]);
    run(&mut world, steps_while_forming, None);
    let workload = Workload::begin(&mut world);
    run(&mut world, 450, Some(&workload));
    world.finish();
    (world, faults)
}

#[test]
fn the_guarantees_hold_through_crashes_partitions_and_changes_of_members() {
    let (mut failed, mut totals) = (Vec::new(), BTreeMap::<_, u64>::new());
    for seed in seeds(16) {
        let judged = catch_unwind(AssertUnwindSafe(|| {
            let (world, faults) = simulate(seed, layout(seed));
            assert_eq!(violations(&world.history), [], "{:?}", world.layout);
            let acknowledged = world.history.acknowledged().len() as u64;
            let sums =
                [("seeds", 1), ("seconds", world.now() / SECOND), ("acknowledged", acknowledged)];
            let ways = world.history.received().map(|(.., it)| match it.way() {
                Way::Ordinary => ("ordinary", 1),
                Way::Shared => ("jobs", 1),
                Way::Replayed(_) => ("replayed", 1),
                Way::DeadLetter => ("dead letters", 1),
            });
            let delayed = [("delayed", world.history.delayed_seen.len() as u64)];
            for (name, count) in faults.counts.into_iter().chain(sums).chain(ways).chain(delayed) {
                *totals.entry(name).or_default() += count;
            }
        }));
        failed.extend(judged.err().map(|_| seed));
    }
    println!("{totals:?}");
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let replay = |seed| {
        let (world, faults) = simulate(seed, layout(seed));
        (
            world.fingerprint,
            world.now(),
            world.network.frames,
            world.history.arrivals.len(),
            faults.counts,
        )
    };
    let runs = BTreeSet::from([1, 2, 1, 2].map(replay));
    assert_eq!(runs.len(), 2, "{runs:?}");
}

type Forgery = fn(&mut History);

/// For each checker, a change to a sound history that it has to notice.
const FORGERIES: [Forgery; CHECKERS.len()] = [
    |history| history.arrivals.truncate(history.arrivals.len() / 2),
    |history| history.publishes.iter_mut().for_each(|it| it.void = true),
    |history| history.connections.iter_mut().for_each(|it| it.resumed = false),
    |history| history.wills_seen.values_mut().for_each(|seen| *seen = 0),
    |history| received(history).for_each(|it| it.handed_over = true),
    |history| received(history).for_each(|it| it.dup = false),
    |history| history.arrivals.reverse(),
    |history| history.connections.iter_mut().for_each(|it| it.direct.reverse()),
    |history| history.audits.clear(),
    |history| history.connections.iter_mut().for_each(|it| it.direct.clear()),
    |history| history.arrivals.clear(),
    |history| history.connections[0].live = Some((0, Moment::MAX)),
    |history| forget(history, |way| way == Way::DeadLetter),
    |history| history.refused.clear(),
    |history| {
        let queues = &mut Arc::make_mut(&mut history.policies).queues;
        queues.iter_mut().for_each(|it| it.dispatch = Dispatch::Single);
    },
    |history| history.delayed_seen.values_mut().for_each(|seen| *seen = 0),
    |history| forget(history, |way| matches!(way, Way::Replayed(_))),
];

#[test]
fn each_checker_notices_a_forged_history() {
    let mut unproven = Vec::from_iter(CHECKERS.into_iter().zip(FORGERIES));
    for seed in 0..20 {
        let sound = simulate(seed, layout(seed)).0.history;
        unproven.retain(|((_, check), forge)| {
            let mut forged = sound.clone();
            forge(&mut forged);
            check(&sound).is_err() || check(&forged).is_ok()
        });
        if unproven.is_empty() {
            return;
        }
    }
    panic!("{:?} noticed nothing", Vec::from_iter(unproven.iter().map(|((name, _), _)| name)));
}

fn received(history: &mut History) -> impl Iterator<Item = &mut Received> {
    history.arrivals.iter_mut().flat_map(|arrival| &mut arrival.publish)
}

fn forget(history: &mut History, is_lost: fn(Way) -> bool) {
    history.arrivals.retain(|it| !it.publish.iter().any(|it| is_lost(it.way())));
}
