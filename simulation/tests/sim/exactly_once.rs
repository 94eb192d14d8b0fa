//! QoS 2 handshakes that a new connection, a crash or a failover interrupts.

use keelmq_protocol::QoS;
use keelmq_simulation::client::ConnectOptions;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::network::Trouble;
use keelmq_simulation::node::Thread;
use keelmq_simulation::run::conclude;
use keelmq_simulation::time::{MILLISECOND, SECOND, Time};
use keelmq_simulation::world::World;
use keelmq_storage::policy::{Overflow, Quota};

#[test]
fn a_resend_on_a_connection_that_came_before_the_first_commit_is_stored_once() {
    let mut world = World::formed(0, Layout::lone());
    let (subscriber, publisher) = (world.absent_subscriber("t"), world.client_on(0, true));
    world.nodes[0].hold(&Thread::STORE, Time::MAX);
    let once = world.post(publisher, QoS::ExactlyOnce, false);
    world.run_for(10 * MILLISECOND);
    world.connect(publisher, 0, ConnectOptions::default());
    world.run_for(10 * MILLISECOND);
    world.nodes[0].hold(&Thread::STORE, 0);

    // The power fails before the broker can answer the resend, so there is a third PUBLISH.
    world.turn_until("there is no resend", |world| world.history.publishes.len() == 2);
    world.power_cycle(0);
    world.reconnect(publisher, 0);
    assert_eq!(world.history.publishes.len(), 3);
    assert_eq!(world.last_connection(publisher).granted.as_ref().unwrap().received.len(), 1);

    // It has the same packet id.
    let next = world.post(publisher, QoS::ExactlyOnce, false);
    world.await_answers(publisher);
    assert_eq!(world.collect(subscriber, 0), [once, next]);
    conclude(world);
}

#[test]
fn a_resend_is_accepted_although_its_first_copy_has_filled_the_queue() {
    let quota = Quota { max_messages: 1, overflow: Overflow::Reject, ..Quota::default() };
    let mut world = World::formed(0, Layout { quota, ..Layout::lone() });
    let (subscriber, publisher) = (world.absent_subscriber("t"), world.client_on(0, true));
    world.clients[publisher].deaf_until = world.now() + SECOND;
    let message = world.post(publisher, QoS::ExactlyOnce, false);
    world.run_for(SECOND / 2);
    assert_eq!(world.report(subscriber, 0).queued, 1);

    world.reconnect(publisher, 0);
    let acked = Vec::from_iter(world.history.publishes.iter().map(|it| it.acked.is_some()));
    assert_eq!(acked, [false, true]);
    assert_eq!(world.collect(subscriber, 0), [message]);
}

#[test]
fn a_delivery_that_has_had_its_pubrel_resumes_with_that_after_a_crash() {
    // In the longer wait, a checkpoint takes the message from the log to the queue.
    for wait in [0, 5 * SECOND] {
        let mut world = World::formed(0, Layout::lone());
        let (subscriber, publisher) = (world.client_on(0, true), world.client_on(0, true));
        world.listen(subscriber, "t");
        world.clients[subscriber].deaf_until = world.now() + wait;
        world.post(publisher, QoS::ExactlyOnce, false);
        world.run_for(wait);
        world.clients[subscriber].read(&mut world.history);
        world.turn_until("there is no PUBREL", |world| world.history.arrivals.len() == 2);
        world.power_cycle(0);

        world.collect(subscriber, 0);
        let are_pubrels = world.history.arrivals.iter().map(|arrival| arrival.publish.is_none());
        assert_eq!(Vec::from_iter(are_pubrels), [false, true, true]);
        conclude(world);
    }
}

#[test]
fn a_forward_that_a_crash_leaves_unconfirmed_is_not_repeated() {
    for writes in 1..4 {
        let mut world = World::formed(0, Layout::lone());
        let subscriber = world.absent_subscriber("t");
        let publisher = world.client_apart_from(subscriber);
        let message = world.post(publisher, QoS::ExactlyOnce, false);
        (0..writes).for_each(|_| world.await_write(0));
        assert!(writes > 1 || world.history.acknowledged().is_empty());
        world.power_cycle(0);

        assert_eq!(world.collect(subscriber, 0), [message], "after {writes} writes");
        world.reconnect(publisher, 0);
        world.run_for(SECOND);
        assert_eq!(world.inbox(subscriber), [message], "after {writes} writes");
        conclude(world);
    }
}

#[test]
fn a_forward_whose_reply_is_lost_in_a_failover_is_not_repeated() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (publisher, subscriber) = (world.client_under(0, 2), world.client_under(1, 1));
    let clean = world.client_on(1, false);
    world.listen(subscriber, "t");
    world.listen(clean, "t");
    world.network.trouble(1, 0, Trouble::Choked, Time::MAX);
    let message = world.post(publisher, QoS::ExactlyOnce, false);
    world.wait("nothing is forwarded", |world| !world.inbox(subscriber).is_empty());
    world.run_for(SECOND / 4);
    assert!(world.history.acknowledged().is_empty());

    world.cut_power(0);
    world.await_answers(publisher);
    world.run_for(SECOND);
    assert_eq!([world.inbox(subscriber), world.inbox(clean)], [[message]; 2]);
    conclude(world);
}
