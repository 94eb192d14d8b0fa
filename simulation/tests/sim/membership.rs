//! Nodes that join, are drained or are removed, and die in the middle of it.

use std::sync::Arc;

use fastrand::Rng;
use keelmq_cluster::Order;
use keelmq_protocol::QoS;
use keelmq_simulation::audit;
use keelmq_simulation::client::ConnectOptions;
use keelmq_simulation::history::Draft;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::network::Trouble;
use keelmq_simulation::node::Thread;
use keelmq_simulation::run::conclude;
use keelmq_simulation::time::{MILLISECOND, SECOND, Time};
use keelmq_simulation::workload::{Mix, Workload, random_policies};
use keelmq_simulation::world::World;
use keelmq_storage::disk::{Family, WriteFault};
use keelmq_storage::ids::DEFAULT_SHARDS;
use keelmq_storage::request::Request;

#[test]
fn a_new_node_joins_although_a_seed_that_has_answered_it_is_dead() {
    for dead in 0..3 {
        let mut world = World::formed(0, Layout::of(3, 3));
        let new = world.add_node();
        world.boot(new);
        world.run_for(60 * MILLISECOND);
        assert!(!world.is_leased(new));
        world.nodes[dead].kill();
        world.wait("it does not join", |world| world.is_leased(new));
    }
}

#[test]
fn new_nodes_with_the_default_number_of_shards_follow_one_that_has_fewer() {
    for (seed, smallest) in (0..).zip(0..3) {
        let mut world = World::new(seed, Layout { shards: DEFAULT_SHARDS, ..Layout::of(3, 3) });
        world.wipe(smallest);
        world.nodes[smallest].setup.layout.shards = 2;
        world.boot(smallest);
        world.wait("the cluster does not form", |world| world.is_healthy());
        assert_eq!(world.status(0).shards.len(), 2);
    }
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
fn a_shard_that_moves_keeps_the_bodies_that_lose_a_reference_meanwhile() {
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
    let bodies = |world: &World, node: usize| {
        world.nodes[node].disks.checkpoints.inner.keys(Family::Messages)
    };
    let entries = |world: &World| world.nodes[from].disks.checkpoints.inner.keys(Family::Queues);
    world.order(from, Order::Drain(from.to_string()));
    let receiver = |world: &World| (0..3).find(|node| *node != from && bodies(world, *node) > 0);
    world.turn_until("no snapshot is sent", |world| receiver(world).is_some());
    let to = receiver(&world).unwrap();
    world.nodes[to].hold(&Thread::STORE, Time::MAX);
    world.clients[ending].expiry_secs = 0;
    world.connect(ending, 3 - from - to, ConnectOptions::default());
    world.wait("nothing is collected", |world| entries(world) == drafts.len());
    assert!(bodies(&world, to) < bodies(&world, from));

    world.nodes[to].hold(&Thread::STORE, 0);
    world.wait("the drain does not end", |world| world.status(from).has_left);
    world.connect(lasting, to, ConnectOptions::default());
    world.wait("a body is never deleted", |world| bodies(world, to) == 0);
    assert_eq!(world.inbox(lasting), Vec::from_iter(drafts.iter().map(|draft| draft.id)));
}

#[test]
fn a_drain_outlives_the_death_of_any_node_in_the_middle_of_it() {
    let deaths = [(2, 1, 0), (2, 1, 1), (4, 3, 0), (4, 3, 1)];
    for (seed, (nodes, replicas, victim)) in (0..).zip(deaths) {
        let policies = Arc::new(random_policies(&mut Rng::with_seed(seed)));
        let layout = Layout { shards: 6, policies, ..Layout::of(nodes, replicas) };
        let mut world = World::formed(seed, layout);
        let workload = Workload::begin(&mut world, Mix::Queues);
        let work_until = |world: &mut World, is_met: &dyn Fn(&World) -> bool| {
            world.wait("the drain does not go on", |world| {
                workload.act(world);
                is_met(world)
            })
        };
        let is_move_under_way = |world: &World| {
            world.status(1).shards.iter().any(|it| it.copies.len() > replicas.into())
        };
        world.order(1, Order::Drain("0".into()));
        work_until(&mut world, &is_move_under_way);
        world.cut_power(victim);
        let back_at = world.now() + 3 * SECOND;
        work_until(&mut world, &|world| world.now() > back_at);
        // With three replicas, the drained node need not come back.
        if (replicas, victim) != (3, 0) {
            world.boot(victim);
        }
        work_until(&mut world, &|world| world.status(1).nodes.len() < nodes.into());
        world.nodes[0].kill();
        world.nodes[0].is_retired = true;
        conclude(world);
    }
}

#[test]
fn a_drained_node_that_crashes_at_any_of_its_last_writes_still_leaves() {
    let crashes_after = |after_writes| {
        let mut world = World::formed(0, Layout::of(2, 1));
        world.order(1, Order::Drain("0".into()));
        world.turn_until("the controller does not let it go", |world| {
            world.status(1).nodes.len() == 1
        });
        world.nodes[0].disks.journal.plan(Some(WriteFault { after_writes, lands: false }));
        world.wait("it stays", |world| !world.nodes[0].is_up() || world.status(0).has_left);
        let has_crashed = !world.nodes[0].is_up();
        if has_crashed {
            world.nodes[0].disks.heal();
            world.boot(0);
            world.wait("it does not leave", |it| it.nodes[0].is_retired || it.status(0).has_left);
        }
        has_crashed
    };
    // A write and a sync for the last metadata, and the same for the record that it has left.
    assert!((0..20).take_while(|after_writes| crashes_after(*after_writes)).count() >= 4);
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
fn a_node_that_dies_as_a_shard_arrives_does_not_leave_with_its_vote() {
    let (mut world, source, target) = die_as_a_shard_arrives();
    world.run_for(100 * MILLISECOND);
    world.order(source, Order::Drain(target.to_string()));
    world.run_for(4 * SECOND);
    revive(world, source, target);
}

#[test]
fn a_node_that_dies_as_a_shard_arrives_is_not_removed_with_its_vote() {
    let (mut world, source, target) = die_as_a_shard_arrives();
    world.run_for(4 * SECOND);
    world.order(source, Order::Remove(target.to_string()));
    world.run_for(4 * SECOND);
    revive(world, source, target);
}

#[test]
fn a_node_that_dies_as_a_shard_arrives_keeps_its_vote_if_it_is_started_on_an_empty_folder() {
    let (mut world, source, target) = die_as_a_shard_arrives();
    let folder = world.nodes[target].disks.clone();
    world.wipe(target);
    world.boot(target);
    world.run_for(8 * SECOND);
    world.nodes[target].kill();
    world.nodes[target].disks = folder;
    revive(world, source, target);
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
    let has_replica = |world: &World, node: usize| {
        node != source && world.nodes[node].disks.checkpoints.inner.keys(Family::Retained) > 0
    };
    let arrival = |world: &World| (0..4).find(|node| has_replica(world, *node));
    world.wait("no replica arrives", |world| arrival(world).is_some());
    world.run_for(20 * MILLISECOND);
    let target = arrival(&world).unwrap();
    world.nodes[target].kill();
    world.run_for(1200 * MILLISECOND);
    world.nodes[source].hold(&[Thread::Control], 0);
    (world, source, target)
}

/// The shard must be down until `target` is back, or else that had no vote.
fn revive(mut world: World, source: usize, target: usize) {
    assert!(audit::call(&mut world, source, Request::ReadTotals).is_none());
    world.boot(target);
    conclude(world);
}
