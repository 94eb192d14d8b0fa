//! Publishers that have to wait for a part of their node that is behind.

use keelmq_protocol::QoS;
use keelmq_simulation::history::Draft;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::node::Thread;
use keelmq_simulation::time::{SECOND, Time};
use keelmq_simulation::world::World;
use keelmq_storage::policy::{Overflow, Quota};

#[test]
fn a_publisher_waits_for_a_worker_that_has_4_mib_of_its_copies_to_send() {
    // The larger message also makes its publisher wait for the store.
    for (kib, most) in [(256, 19), (600, 9)] {
        for overflow in [Overflow::DropOldest, Overflow::Reject] {
            // One of the two workers is the publisher's own.
            let mut counts = [0, 1].map(|it| acknowledged_while_stalled(it, kib, overflow));
            counts.sort_unstable();
            let is_bounded = counts[0] == 0 && (1..=most).contains(&counts[1]);
            assert!(is_bounded, "{counts:?} of {kib} KiB under {overflow:?}");
        }
    }
}

/// Publishes up to 30 messages, each after the last is acknowledged.
fn acknowledged_while_stalled(worker: usize, kib: usize, overflow: Overflow) -> usize {
    let quota = Quota { overflow, ..Quota::default() };
    let mut world = World::formed(0, Layout { quota, ..Layout::lone() });
    world.absent_subscriber("t");
    for _ in 0..6 {
        let subscriber = world.client_on(0, false);
        world.listen(subscriber, "t");
    }
    let publisher = world.client_on(0, false);
    world.nodes[0].hold(&[Thread::Worker(worker)], Time::MAX);
    let is_acknowledged = |_: &usize| {
        let draft = world.draft("t", QoS::AtLeastOnce);
        world.publish(publisher, Draft { payload_len: kib << 10, ..draft });
        world.run_until(SECOND, |world| world.clients[publisher].is_idle()).is_some()
    };
    (0..30).take_while(is_acknowledged).count()
}
