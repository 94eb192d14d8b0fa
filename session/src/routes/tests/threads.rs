//! Readers and writers on real threads.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use super::{SharedRoutes, recipients, set};

const WRITERS: u64 = 2;
const ROUNDS: u64 = 300;

/// The connection that is subscribed throughout.
const STANDING: u64 = u64::MAX;

/// In each round a writer subscribes a new connection, and then unsubscribes its previous one.
fn write(routes: &SharedRoutes, writer: u64, rounds_done: &AtomicU64) {
    for round in 1..=ROUNDS {
        for (round, is_wanted) in [(round, true), (round - 1, false)] {
            let (mut routes, id) = (routes.write(), round * WRITERS + writer);
            set(&mut routes, ["site/all", "site/#", "site/+"][round as usize % 3], id, is_wanted);
            set(&mut routes, &format!("site/{id}/#"), id, is_wanted);
        }
        rounds_done.store(round, Ordering::Release);
    }
}

fn read(routes: &SharedRoutes, rounds_done: &[AtomicU64]) {
    loop {
        let done: Vec<_> = rounds_done.iter().map(|done| done.load(Ordering::Acquire)).collect();
        let mut found = recipients(&routes.read(), "site/all");
        assert_eq!(found.pop(), Some(STANDING), "a standing route was missed");
        for (writer, done) in (0..).zip(&done).filter(|(_, done)| **done > 0) {
            let oldest = found.iter().find(|id| *id % WRITERS == writer).map(|id| id / WRITERS);
            assert!(oldest >= Some(*done), "found {found:?} after round {done} of writer {writer}");
        }
        if done.iter().all(|done| *done == ROUNDS) {
            return;
        }
        thread::yield_now();
    }
}

#[test]
fn readers_miss_no_standing_route_and_see_each_change_that_has_returned() {
    let routes = &SharedRoutes::default();
    set(&mut routes.write(), "site/all", STANDING, true);
    let rounds_done = &[const { AtomicU64::new(0) }; WRITERS as usize];
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| read(routes, rounds_done));
        }
        for (writer, done) in (0..).zip(rounds_done) {
            scope.spawn(move || write(routes, writer, done));
        }
    });
}

#[test]
fn a_reader_does_not_wait_for_a_writer() {
    let routes = SharedRoutes::default();
    set(&mut routes.write(), "a", 1, true);
    let mut transaction = routes.write();
    set(&mut transaction, "a", 2, true);
    let found = thread::scope(|scope| scope.spawn(|| recipients(&routes.read(), "a")).join());
    assert_eq!(found.unwrap(), [1]);
}

#[test]
fn a_change_passes_a_lookup_that_is_under_way() {
    let routes = SharedRoutes::default();
    let under_way = routes.read();
    let found = thread::scope(|scope| {
        let writer = scope.spawn(|| {
            set(&mut routes.write(), "a", 1, true);
            recipients(&routes.read(), "a")
        });
        writer.join()
    });
    assert_eq!(found.unwrap(), [1]);
    assert!(recipients(&under_way, "a").is_empty());
}
