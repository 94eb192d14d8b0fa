//! The real control and data planes of several nodes, over a simulated network, clock and disk.
//!
//! `KEELMQ_SEED` picks the first seed and `KEELMQ_SEEDS` how many are run. `KEELMQ_TRACE` prints
//! the faults and the nodes' logs.

#[path = "../../../storage/tests/sim/arrival.rs"]
mod arrival;
mod backlogs;
mod backups;
mod broker;
mod checkers;
mod client;
mod copies;
mod failover;
mod faults;
#[path = "../../../storage/tests/sim/faulty_disk.rs"]
mod faulty_disk;
mod guarantees;
mod history;
#[path = "../../../storage/tests/sim/label.rs"]
mod label;
mod link;
mod network;
mod node;
mod progress;
mod races;
mod routes;
mod script;
#[path = "../../../storage/tests/sim/seeds.rs"]
mod seeds;
mod workload;
mod world;

/// The true time, in microseconds. No node knows it.
type Time = u64;

const MILLISECOND: Time = 1000;
const SECOND: Time = 1000 * MILLISECOND;

fn pick<T: Copy, const N: usize>(rng: &mut fastrand::Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
