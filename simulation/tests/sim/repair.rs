//! Repair of a lone node's disk whose keys were lost, cut short or set back to an older value.

use std::collections::BTreeMap;

use fastrand::Rng;
use keelmq_simulation::checkers::CHECKERS;
use keelmq_simulation::client::Client;
use keelmq_simulation::random::{pick, seeds};
use keelmq_simulation::run::{Run, random_layout};
use keelmq_simulation::workload::{Mix, Workload};
use keelmq_simulation::world::World;
use keelmq_storage::disk::{Disk, Durability, Family, Scan, SimulatedDisk, Write};
use keelmq_storage::repair::{RepairReport, repair};

type Contents = BTreeMap<(Family, Vec<u8>), Vec<u8>>;

/// The others would judge what was delivered before the damage.
const CHECKED_AFTER_REPAIR: [&str; 3] = ["loss", "totals", "leftovers"];

/// A repair that finds no stored clock writes the real date. For a node that is set to this earlier
/// one, no downtime follows from that, whenever the test is run.
const YEAR_2001: u64 = 1_000_000_000_000;

#[test]
fn a_healthy_store_is_left_alone_and_a_damaged_one_works_again() {
    let mut repairs = 0;
    for seed in seeds(15) {
        let mut layouts = (seed << 16..).map(random_layout);
        let (layout, mix) = layouts.find(|(it, mix)| it.is_lone() && *mix == Mix::Limits).unwrap();
        let mut run = Run::new(seed, layout, mix);
        let (workload, mut past) = (run.begin(), vec![Contents::new()]);
        for _ in 0..5 {
            run.go_on(60, Some(&workload));
            assert_is_left_alone(&run.world);
            past.push(read_all(&run.world.nodes[0].disks.checkpoints.inner));
        }
        let world = &mut run.world;
        world.nodes[0].kill();
        for _ in 0..world.rng.usize(1..6) {
            damage(&world.nodes[0].disks.checkpoints.inner, &past, &mut world.rng);
        }
        repairs += u32::from(!repaired(world).is_clean());
        assert_is_left_alone(world);

        begin_again(&mut run, &workload);
        run.go_on(150, Some(&workload));
        run.end();
        for name in CHECKED_AFTER_REPAIR {
            let (_, check) = CHECKERS.into_iter().find(|it| it.0 == name).unwrap();
            assert_eq!(check(&run.world.history), Ok(()), "{name}");
        }
    }
    assert!(repairs > 0 || std::env::var("KEELMQ_SEED").is_ok(), "no damage was ever found");
}

/// Starts the node and its clients afresh. The damage voids all that was promised before it.
fn begin_again(run: &mut Run, workload: &Workload) {
    let world = &mut run.world;
    world.clients.iter_mut().for_each(|client| *client = Client::new(client.expiry_secs));
    world.history.publishes.iter_mut().for_each(|publish| publish.acked = None);
    world.history.connections.iter_mut().for_each(|old| old.discards_will = true);
    world.history.subscriptions.clear();
    world.nodes[0].epoch = YEAR_2001;
    world.boot(0);
    run.faults.end(world);

    world.gather(&Vec::from_iter(0..world.clients.len()));
    world.clients.iter_mut().for_each(|client| client.release_all_packet_ids(&mut world.history));
    workload.subscribe_first(world);
}

fn repaired(world: &World) -> RepairReport {
    let disks = &world.nodes[0].disks;
    disks.heal();
    repair(&disks.open(Durability::Fsync, 1, 0).unwrap(), world.layout.shards).unwrap()
}

#[track_caller]
fn assert_is_left_alone(world: &World) {
    let disks = &world.nodes[0].disks;
    disks.heal();
    let (storage, writes) = (disks.look(), disks.writes());
    assert_eq!(repair(&storage, world.layout.shards).unwrap(), RepairReport::default());
    assert_eq!((disks.writes(), storage.journal.written_bytes()), (writes, 0));
}

fn read_all(disk: &SimulatedDisk) -> Contents {
    let mut all = Contents::new();
    for family in Family::ALL {
        let mut copy = |key: &[u8], value: &[u8]| {
            all.insert((family, key.into()), value.into());
            Scan::Next
        };
        Disk::scan(disk, family, &[], &[0xff; 2], &mut copy).unwrap();
    }
    all
}

/// Sets a run of one family's keys to what they once were, or cuts their values short.
fn damage(disk: &SimulatedDisk, past: &[Contents], rng: &mut Rng) {
    let (now, then) = (read_all(disk), &past[rng.usize(..past.len() - 1)]);
    let (family, is_cut) = (pick(rng, Family::ALL), rng.u32(..5) == 0);
    let mut keys: Vec<_> = now.keys().chain(then.keys()).filter(|it| it.0 == family).collect();
    keys.sort();
    let run = keys.iter().skip(rng.usize(..keys.len().max(1))).take(pick(rng, [1, 5, 1000]));
    let change = |&name: &&(Family, Vec<u8>)| {
        let cut = now.get(name).map(|value| value[..value.len().min(3)].to_vec());
        match if is_cut { cut } else { then.get(name).cloned() } {
            Some(value) => Write::Put { family, key: name.1.clone(), value: value.into() },
            None => Write::Delete { family, key: name.1.clone() },
        }
    };
    disk.write(&run.map(change).collect::<Vec<_>>(), Durability::Fsync).unwrap();
}
