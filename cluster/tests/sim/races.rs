//! The races that need more than one node. Those of one node are in the storage crate.

use keelmq_cluster::Order;
use keelmq_protocol::QoS;
use keelmq_storage::disk::Family;

use crate::faulty_disk::Fault;
use crate::label::Draft;
use crate::network::Trouble;
use crate::node::Thread;
use crate::workload::Workload;
use crate::world::{Hello, Layout, World};
use crate::{MILLISECOND, SECOND, Time};

#[test]
fn of_two_connects_on_two_nodes_one_is_left_with_the_session() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (client, publisher) = (world.client_on(0, true), world.client_on(0, true));
    world.listen(client, "t");
    world.connect(client, 1, Hello::default());
    let rival = world.clients[client].line.take();
    world.connect(client, 2, Hello::default());
    world.run_for(SECOND);

    let accepted = world.history.connections.iter().filter(|it| it.client == client);
    assert_eq!(accepted.filter(|it| it.resumed).count(), 2);
    let links = world.nodes[1..].iter_mut().flat_map(|node| node.broker());
    assert_eq!(links.filter(|broker| broker.has_links()).count(), 1);
    if world.clients[client].line.is_none() {
        world.clients[client].line = rival;
    }
    let message = world.post(publisher, QoS::ExactlyOnce, false);
    world.wait("the winner gets nothing", |world| world.inbox(client) == [message]);
    world.conclude();
}

#[test]
fn a_takeover_goes_on_when_a_new_leader_hears_of_it_before_it_hears_from_the_holder() {
    for seed in 0..3 {
        let mut world = World::formed(seed, Layout::of(3, 3));
        let client = world.client_under(0, 1);
        world.nodes[0].terminate();
        world.network.trouble(1, 2, Trouble::Choked, world.now() + 2 * SECOND);
        world.wait("it does not stop", |world| !world.nodes[0].is_up());
        world.connect(client, 2, Hello::default());
        world.await_answers(client);
        world.conclude();
    }
}

#[test]
fn a_suback_waits_until_a_stale_node_has_the_route() {
    for is_persistent in [false, true] {
        let mut world = World::formed(0, Layout::of(3, 3));
        let subscriber =
            if is_persistent { world.client_under(0, 0) } else { world.client_on(0, false) };
        let publisher = world.client_on(1, false);
        let until = world.now() + SECOND;
        world.nodes[1].hold(&[Thread::Commit], until);
        world.subscribe(subscriber, "t", Some(QoS::AtLeastOnce));
        world.run_for(SECOND - MILLISECOND);
        assert!(world.is_leased(1) && !world.clients[subscriber].is_idle());

        world.await_answers(subscriber);
        let message = world.post(publisher, QoS::AtLeastOnce, false);
        world.wait("the message is lost", |world| world.inbox(subscriber) == [message]);
        world.conclude();
    }
}

#[test]
fn a_suback_waits_until_a_stale_node_has_no_lease_even_if_its_clock_is_slow() {
    for stale in 0..3 {
        let mut world = World::new(0, Layout::of(3, 3));
        (0..3)
            .for_each(|node| world.nodes[node].clock_rate = if node == stale { 955 } else { 1045 });
        world.wait("the cluster does not form", |world| world.is_healthy());
        let subscriber = world.client_on((stale + 1) % 3, false);
        world.isolate(stale, Trouble::Cut);
        world.subscribe(subscriber, "t", Some(QoS::AtLeastOnce));
        while world.is_leased(stale) {
            assert!(!world.clients[subscriber].is_idle());
            world.run_for(MILLISECOND);
        }
        world.await_answers(subscriber);
        world.conclude();
    }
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
    world.conclude();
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
    world.subscribe(subscriber, "t", Some(QoS::ExactlyOnce));
    world.run_for(wait);
    world.network.heal();
    world.network.release(world.now());
    world.run_for(2 * SECOND);
    assert!(world.inbox(subscriber).contains(&last), "{qos:?} after {wait} µs");
}

#[test]
fn an_overtaken_update_does_not_hide_the_retained_value_from_a_new_subscriber() {
    let (one, two) = (QoS::AtLeastOnce, QoS::ExactlyOnce);
    for is_persistent in [false, true] {
        subscribe_between_updates([two, one], 0, 50 * MILLISECOND, is_persistent);
    }
    subscribe_between_updates([one, two], 1, 23 * MILLISECOND, true);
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

    world.cut_power(0, 0);
    world.await_answers(publisher);
    world.run_for(SECOND);
    assert_eq!([world.inbox(subscriber), world.inbox(clean)], [[message]; 2]);
    world.conclude();
}

#[test]
fn a_copy_follows_the_garbage_collection_behind_it() {
    let mut world = World::formed(0, Layout { shards: 1, ..Layout::of(3, 1) });
    let from = world.leader_for(0);
    let [ending, lasting, publisher] = [(); 3].map(|()| world.client_on(from, true));
    for subscriber in [ending, lasting] {
        world.listen(subscriber, "t");
        world.disconnect(subscriber, true);
    }
    let large = |_| Draft { payload_len: 100_000, ..world.draft("t", QoS::AtLeastOnce) };
    let drafts = Vec::from_iter((0..40).map(large));
    for draft in &drafts {
        world.publish(publisher, draft.clone());
        world.await_answers(publisher);
    }
    world.run_for(5 * SECOND);

    // The bodies that both queues share lose a reference after some of them have been copied.
    let bodies = |world: &World, node: usize| world.nodes[node].disk.inner.keys(Family::Messages);
    let entries = |world: &World| world.nodes[from].disk.inner.keys(Family::Queues);
    world.order(from, Order::Drain(from.to_string()));
    let deadline = world.now() + 10 * SECOND;
    let to = loop {
        assert!(world.turn(deadline), "no copy begins");
        if let Some(to) = (0..3).find(|node| *node != from && bodies(&world, *node) > 0) {
            break to;
        }
    };
    world.nodes[to].hold(&[Thread::Commit], Time::MAX);
    world.clients[ending].is_persistent = false;
    world.connect(ending, 3 - from - to, Hello::default());
    world.wait("nothing is collected", |world| entries(world) == drafts.len());
    assert!(bodies(&world, to) < bodies(&world, from));

    world.nodes[to].hold(&[Thread::Commit], 0);
    world.wait("the drain does not end", |world| world.status(from).has_left);
    world.connect(lasting, to, Hello::default());
    world.wait("a body is never deleted", |world| bodies(world, to) == 0);
    assert_eq!(world.inbox(lasting), Vec::from_iter(drafts.iter().map(|draft| draft.id)));
}

#[test]
fn a_drain_outlives_the_death_of_any_node_in_the_middle_of_it() {
    let deaths = [(2, 1, 0), (2, 1, 1), (4, 3, 0), (4, 3, 1)];
    for (seed, (nodes, replicas, victim)) in (0..).zip(deaths) {
        let mut world = World::formed(seed, Layout { shards: 6, ..Layout::of(nodes, replicas) });
        let workload = Workload::begin(&mut world);
        let work_until = |world: &mut World, is_met: &dyn Fn(&World) -> bool| {
            world.wait("the drain does not go on", |world| {
                workload.act(world);
                is_met(world)
            })
        };
        let is_copy_under_way = |world: &World| {
            world.status(1).shards.iter().any(|it| it.copies.len() > replicas.into())
        };
        world.order(1, Order::Drain("0".into()));
        work_until(&mut world, &is_copy_under_way);
        world.cut_power(victim, 0);
        let back_at = world.now() + 3 * SECOND;
        work_until(&mut world, &|world| world.now() > back_at);
        // With three copies, the drained node need not come back.
        if (replicas, victim) != (3, 0) {
            world.boot(victim);
        }
        work_until(&mut world, &|world| world.status(1).nodes.len() < nodes.into());
        world.nodes[0].kill();
        world.nodes[0].is_retired = true;
        world.conclude();
    }
}

/// Returns a world whose only shard has given a vote to a dead node, with the shard's first holder
/// and that node. The metadata knows nothing of the vote.
fn die_as_a_shard_arrives() -> (World, usize, usize) {
    let mut world = World::formed(0, Layout { shards: 1, ..Layout::of(4, 1) });
    let source = world.leader_for(0);
    let client = world.client_on(source, true);
    world.post(client, QoS::AtLeastOnce, true);
    world.await_answers(client);
    world.order(source, Order::Drain(source.to_string()));
    world.wait("no move is planned", |world| world.status(source).shards[0].is_moving);

    // The metadata does not record the new voter.
    world.nodes[source].hold(&[Thread::Control], Time::MAX);
    let has_copy = |world: &World, node: usize| {
        node != source && world.nodes[node].disk.inner.keys(Family::Retained) > 0
    };
    let arrival = |world: &World| (0..4).find(|node| has_copy(world, *node));
    world.wait("no copy arrives", |world| arrival(world).is_some());
    world.run_for(20 * MILLISECOND);
    let target = arrival(&world).unwrap();
    world.nodes[target].kill();
    world.run_for(1200 * MILLISECOND);
    world.nodes[source].hold(&[Thread::Control], 0);
    (world, source, target)
}

#[test]
fn a_node_that_dies_as_a_shard_arrives_does_not_leave_with_its_vote() {
    let (mut world, source, target) = die_as_a_shard_arrives();
    world.run_for(100 * MILLISECOND);
    world.order(source, Order::Drain(target.to_string()));
    world.run_for(4 * SECOND);
    world.boot(target);
    world.conclude();
}

#[test]
fn a_node_that_dies_as_a_shard_arrives_is_not_removed_with_its_vote() {
    let (mut world, source, target) = die_as_a_shard_arrives();
    world.run_for(4 * SECOND);
    world.order(source, Order::Remove(target.to_string()));
    world.run_for(4 * SECOND);
    world.boot(target);
    world.conclude();
}

#[test]
fn a_node_that_dies_as_a_shard_arrives_keeps_its_vote_if_it_is_started_on_an_empty_folder() {
    let (mut world, _, target) = die_as_a_shard_arrives();
    let folder = world.nodes[target].disk.clone();
    world.wipe(target);
    world.boot(target);
    world.run_for(8 * SECOND);
    world.nodes[target].kill();
    world.nodes[target].disk = folder;
    world.boot(target);
    world.conclude();
}

#[test]
fn a_late_request_to_join_does_not_displace_the_node_that_came_after() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let new = world.add_node();
    world.boot(new);
    world.run_for(60 * MILLISECOND);
    (0..3).for_each(|to| world.network.trouble(new, to, Trouble::Stalled, Time::MAX));
    world.run_for(SECOND);
    assert_eq!(world.status(0).nodes.len(), 3);

    world.wipe(new);
    world.network.heal();
    world.boot(new);
    world.wait("it does not join", |world| world.is_leased(new));
    world.nodes[new].kill();
    world.run_for(4 * SECOND);
    world.network.release(world.now());
    world.run_for(4 * SECOND);
    world.boot(new);
    world.wait("it has lost its place", |world| world.is_leased(new));
}

#[test]
fn a_drained_node_that_crashes_between_its_last_metadata_and_leaving_still_leaves() {
    let mut world = World::formed(0, Layout::of(2, 1));
    world.order(1, Order::Drain("0".into()));
    let deadline = world.now() + 20 * SECOND;
    while world.status(0).nodes.len() != 1 {
        // The second write of any turn fails, once the controller has let it go.
        let is_last = world.status(1).nodes.len() == 1;
        world.nodes[0].disk.plan(is_last.then_some(Fault { after_writes: 1, lands: false }));
        assert!(world.turn(deadline) && !world.status(0).has_left, "it does not crash there");
        if !world.nodes[0].is_up() {
            world.nodes[0].disk.plan(None);
            world.boot(0);
        }
    }
    world.wait("it does not leave", |world| world.status(0).has_left);
}

#[test]
fn a_node_learns_that_it_was_removed_although_all_whom_it_knew_have_left() {
    let mut world = World::formed(0, Layout { shards: 1, ..Layout::of(3, 1) });
    let [removed, second, third] = [1, 2, 3].map(|offset| (world.leader_for(0) + offset) % 3);
    world.nodes[removed].kill();
    world.run_for(4 * SECOND);
    world.order(second, Order::Remove(removed.to_string()));
    let new = world.add_node();
    world.boot(new);
    world.wait("it does not join", |world| world.is_leased(new));
    for old in [second, third] {
        world.run_for(2 * SECOND);
        world.order(new, Order::Drain(old.to_string()));
        world.wait("the drain does not end", |world| world.status(old).has_left);
        world.nodes[old].kill();
    }
    world.boot(removed);
    world.wait("it waits for ever", |world| world.status(removed).has_left);
}

#[test]
fn a_will_at_qos_0_does_not_overtake_the_last_message_on_a_slow_link() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (watcher, device) = (world.client_on(2, false), world.client_under(0, 1));
    world.listen(watcher, "t");
    let will = Some((world.draft("t", QoS::AtMostOnce), 0));
    world.connect(device, 1, Hello { will, is_hasty: false });
    world.await_answers(device);

    world.network.trouble(1, 2, Trouble::Cut, world.now() + SECOND / 2);
    let last = world.post(device, QoS::AtMostOnce, false);
    world.disconnect(device, false);
    world.wait("the will does not arrive", |world| world.inbox(watcher).len() == 2);
    assert_eq!(world.inbox(watcher)[0], last);
}
