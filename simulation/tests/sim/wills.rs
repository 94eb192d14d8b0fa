//! Wills that race with the return of their client, with its last message and with a crash.

use keelmq_protocol::QoS;
use keelmq_simulation::client::ConnectOptions;
use keelmq_simulation::history::Draft;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::network::Trouble;
use keelmq_simulation::node::Thread;
use keelmq_simulation::run::conclude;
use keelmq_simulation::script::NEVER;
use keelmq_simulation::time::{MILLISECOND, SECOND};
use keelmq_simulation::topics::GROUP;
use keelmq_simulation::world::World;

#[test]
fn a_reconnect_cancels_a_will_until_its_delay_is_over() {
    assert_eq!(return_after(4_990, NEVER, 5), (true, 0));
    assert_eq!(return_after(5_000, NEVER, 5), (true, 1));
}

#[test]
fn a_reconnect_finds_its_session_until_it_expires() {
    assert_eq!(return_after(4_990, 5, 10), (true, 0));
    assert_eq!(return_after(5_000, 5, 10), (false, 1));
}

/// Returns whether the session is resumed, and how often the will is published. The store does not
/// run between the hang-up and the next CONNECT, so only the time decides.
fn return_after(millis: u64, expiry_secs: u32, delay_secs: u32) -> (bool, usize) {
    let mut world = World::formed(0, Layout::lone());
    let (watcher, device) = (world.absent_subscriber("will"), world.add_client(expiry_secs));
    let will = Draft { delay_secs: Some(delay_secs), ..world.draft("will", QoS::AtLeastOnce) };
    world.connect_with_will(device, 0, will);
    world.await_answers(device);
    world.disconnect(device, false);
    world.await_release(device);

    let back_at = world.now() + millis * MILLISECOND;
    world.nodes[0].hold(&Thread::STORE, back_at);
    world.run_for(SECOND);
    world.reconnect(device, 0);
    let is_resumed = world.has_resumed(device);
    world.power_cycle(0);
    world.run_for(20 * SECOND);
    (is_resumed, world.collect(watcher, 0).len())
}

#[test]
fn a_will_is_stored_before_the_connack_of_the_next_connection() {
    let mut were_released = Vec::new();
    for turns in 0..10 {
        let mut world = World::formed(0, Layout::lone());
        let device = world.add_client(0);
        let will = Draft { retain: true, ..world.draft("t", QoS::AtLeastOnce) };
        world.connect_with_will(device, 0, will);
        world.await_answers(device);
        world.disconnect(device, false);
        (0..turns).for_each(|_| _ = world.turn(world.now() + SECOND));
        were_released.push(world.last_connection(device).released.is_some());

        world.connect(device, 0, ConnectOptions::default());
        world.turn_until("there is no CONNACK", |world| world.clients[device].is_accepted());
        let online = world.post(device, QoS::AtLeastOnce, true);
        world.turn_until("there is no PUBACK", |world| world.clients[device].is_idle());
        world.power_cycle(0);
        assert_eq!(world.retained(), [online], "after {turns} turns");
    }
    were_released.dedup();
    assert_eq!(were_released, [false, true], "the turns do not span the end of the connection");
}

#[test]
fn a_crash_does_not_give_a_will_to_a_group_twice() {
    let mut world = World::formed(0, Layout { shards: 16, ..Layout::lone() });
    let members = [(); 3].map(|()| world.absent_subscriber(GROUP));
    let device = world.add_client(0);
    let wills = [(); 6].map(|()| {
        let will = world.draft("will", QoS::AtLeastOnce);
        let will = world.connect_with_will(device, 0, will);
        world.await_answers(device);
        world.disconnect(device, false);
        world.await_release(device);
        world.power_cycle(0);
        will
    });
    let mut jobs = members.map(|member| world.collect(member, 0)).concat();
    jobs.sort_unstable_by_key(|job| wills.iter().position(|will| will == job));
    assert_eq!(jobs, wills);
    conclude(world);
}

#[test]
fn a_will_at_qos_0_does_not_overtake_the_last_message_on_a_slow_link() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (watcher, device) = (world.client_on(2, false), world.client_under(0, 1));
    world.listen(watcher, "t");
    let will = world.draft("t", QoS::AtMostOnce);
    world.connect_with_will(device, 1, will);
    world.await_answers(device);

    world.network.trouble(1, 2, Trouble::Cut, world.now() + SECOND / 2);
    let last = world.post(device, QoS::AtMostOnce, false);
    world.disconnect(device, false);
    world.run_for(SECOND / 4);
    assert!(world.inbox(watcher).is_empty());
    world.wait("the will does not arrive", |world| world.inbox(watcher).len() == 2);
    assert_eq!(world.inbox(watcher)[0], last);
}
