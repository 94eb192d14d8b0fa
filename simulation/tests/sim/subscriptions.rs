//! A SUBSCRIBE that races with publishes, with retained updates and with a crash.

use keelmq_protocol::QoS;
use keelmq_simulation::history::Draft;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::network::Trouble;
use keelmq_simulation::node::Thread;
use keelmq_simulation::run::conclude;
use keelmq_simulation::time::{MILLISECOND, SECOND, Time};
use keelmq_simulation::world::World;

#[test]
fn a_suback_waits_until_a_stale_node_has_the_route() {
    for is_persistent in [false, true] {
        let mut world = World::formed(0, Layout::of(3, 3));
        let subscriber =
            if is_persistent { world.client_under(0, 0) } else { world.client_on(0, false) };
        let publisher = world.client_on(1, false);
        let until = world.now() + SECOND;
        world.nodes[1].hold(&Thread::STORE, until);
        world.subscribe(subscriber, "t", Some(QoS::AtLeastOnce));
        world.run_for(SECOND - MILLISECOND);
        assert!(world.is_leased(1) && !world.clients[subscriber].is_idle());

        world.await_answers(subscriber);
        let message = world.post(publisher, QoS::AtLeastOnce, false);
        world.wait("the message is lost", |world| world.inbox(subscriber) == [message]);
        conclude(world);
    }
}

#[test]
fn a_suback_waits_until_a_stale_node_has_no_lease_even_if_its_clock_is_slow() {
    for stale in 0..3 {
        let mut world = World::formed_with_clocks(|node| if node == stale { 955 } else { 1045 });
        let subscriber = world.client_on((stale + 1) % 3, false);
        world.isolate(stale, Trouble::Cut);
        world.subscribe(subscriber, "t", Some(QoS::AtLeastOnce));
        while world.is_leased(stale) {
            assert!(!world.clients[subscriber].is_idle());
            world.run_for(MILLISECOND);
        }
        world.await_answers(subscriber);
        conclude(world);
    }
}

#[test]
fn a_subscription_outlives_a_crash_right_after_its_suback() {
    let mut world = World::formed(0, Layout::lone());
    let (subscriber, publisher) = (world.client_on(0, true), world.client_on(0, false));
    world.subscribe(subscriber, "t", Some(QoS::ExactlyOnce));
    world.turn_until("there is no SUBACK", |world| world.clients[subscriber].is_idle());
    world.clients[subscriber].deaf_until = Time::MAX;
    let before = world.post(publisher, QoS::AtLeastOnce, false);
    world.turn_until("there is no PUBACK", |world| world.clients[publisher].is_idle());
    world.power_cycle(0);

    world.reconnect(publisher, 0);
    let after = world.post(publisher, QoS::AtLeastOnce, false);
    world.await_answers(publisher);
    world.disconnect(subscriber, false);
    world.clients[subscriber].deaf_until = 0;
    assert_eq!(world.collect(subscriber, 0), [before, after]);
    conclude(world);
}

#[test]
fn a_subscribe_reads_the_retained_update_that_another_node_routed_without_it() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (publisher, subscriber) = (world.client_under(0, 1), world.client_on(2, false));
    world.post(publisher, QoS::AtLeastOnce, true);
    world.await_answers(publisher);

    world.network.trouble(1, 0, Trouble::Choked, world.now() + SECOND);
    let update = world.post(publisher, QoS::AtLeastOnce, true);
    world.run_for(10 * MILLISECOND);
    world.subscribe(subscriber, "t", Some(QoS::ExactlyOnce));
    world.run_for(100 * MILLISECOND);
    assert!(!world.clients[publisher].is_idle());
    world.run_for(2 * SECOND);
    assert_eq!(world.inbox(subscriber), [update]);
    conclude(world);
}

#[test]
fn a_retained_update_is_not_followed_by_the_value_that_a_subscribe_had_read() {
    for is_persistent in [false, true] {
        let skipped = (0..40).filter(|seed| update_during_a_read(*seed, is_persistent));
        assert!(skipped.count() > 0, "no update came while the stored value was on its way");
    }
}

/// Updates one of two retained topics just after a SUBACK.
/// Returns whether the update then got ahead of the stored value.
fn update_during_a_read(seed: u64, is_persistent: bool) -> bool {
    let layout = if seed.is_multiple_of(2) { Layout::lone() } else { Layout::of(3, 3) };
    let mut world = World::formed(seed, layout);
    let (publisher, subscriber) = (world.client_on(0, false), world.client_on(0, is_persistent));
    let retain = |world: &mut World, topic| {
        let draft = Draft { retain: true, ..world.draft(topic, QoS::AtLeastOnce) };
        world.publish(publisher, draft.clone());
        draft.id
    };
    let [old, same] = ["r/changed", "r/same"].map(|topic| retain(&mut world, topic));
    world.await_answers(publisher);
    world.subscribe(subscriber, "r/#", Some(QoS::AtLeastOnce));
    world.turn_until("there is no SUBACK", |world| world.history.subscriptions[0].acked.is_some());
    let new = retain(&mut world, "r/changed");
    world.run_for(SECOND);

    let (unchanged, changed): (Vec<_>, Vec<_>) =
        world.inbox(subscriber).into_iter().partition(|message| *message == same);
    assert_eq!(unchanged, [same], "seed {seed}");
    // Only a lone node has read the page by the time of the SUBACK.
    let first = if world.layout.nodes > 1 && changed[0] == new { new } else { old };
    assert!(changed == [new] || changed == [first, new], "seed {seed}: {changed:?}");
    changed == [new]
}

#[test]
fn a_retained_update_does_not_overtake_one_at_qos_2() {
    let mut world = World::formed(0, Layout::lone());
    let publisher = world.client_on(0, true);
    let until = world.now() + 10 * MILLISECOND;
    world.nodes[0].hold(&Thread::STORE, until);
    let [_, newer] =
        [QoS::ExactlyOnce, QoS::AtLeastOnce].map(|qos| world.post(publisher, qos, true));
    world.await_answers(publisher);
    assert_eq!(world.retained(), [newer]);
    conclude(world);
}

#[test]
fn an_overtaken_update_does_not_hide_the_retained_value_from_a_new_subscriber() {
    let (one, two) = (QoS::AtLeastOnce, QoS::ExactlyOnce);
    for is_persistent in [false, true] {
        subscribe_between_updates([two, one], 0, 50 * MILLISECOND, is_persistent);
    }
    // The first update has to arrive between the reading of a page and its place in the queue.
    for wait in (0..120).step_by(3) {
        subscribe_between_updates([one, two], 1, wait * MILLISECOND, true);
    }
}

/// A client on node 2 updates a retained topic twice. The link from there to `stalled` holds up the
/// first update alone, until `wait` after the SUBSCRIBE of a new subscriber on another node.
fn subscribe_between_updates(qos: [QoS; 2], stalled: usize, wait: Time, is_persistent: bool) {
    let mut world = World::formed(0, Layout { shards: 3, ..Layout::of(3, 3) });
    let publisher = world.client_under(0, 2);
    // Its neighbour's route takes both updates to where the subscriber will be.
    let [neighbour, subscriber] = [(); 2].map(|()| match is_persistent {
        true => world.client_under(1, 1 - stalled),
        false => world.client_on(1 - stalled, false),
    });
    world.listen(neighbour, "t");
    world.network.trouble(2, stalled, Trouble::Stalled, Time::MAX);
    let [_, last] = qos.map(|qos| world.post(publisher, qos, true));
    world.run_for(100 * MILLISECOND);
    assert!(world.history.acknowledged().is_empty(), "the first update is not held up");
    world.subscribe(subscriber, "t", Some(QoS::ExactlyOnce));
    world.run_for(wait);
    world.network.heal();
    world.network.release(world.now());
    world.run_for(2 * SECOND);
    assert!(world.inbox(subscriber).contains(&last), "{qos:?} after {wait} µs");
}
