//! A node whose disk is slow, hangs or has lost data, with the default settings.

use keelmq_cluster::Order;
use keelmq_protocol::QoS;
use keelmq_simulation::history::Draft;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::node::{Damage, Thread};
use keelmq_simulation::random::seeds;
use keelmq_simulation::run::conclude;
use keelmq_simulation::script::NEVER;
use keelmq_simulation::time::{MILLISECOND, SECOND, Time};
use keelmq_simulation::world::World;
use keelmq_storage::disk::WriteFault;
use keelmq_storage::ids::ShardSet;
use keelmq_storage::journal::Ending;

fn problem(world: &World, node: usize) -> String {
    world.status(node).problem.unwrap_or_default()
}

/// Publishes one message, and waits for its acknowledgement.
fn store(world: &mut World, publisher: usize) -> usize {
    let message = world.post(publisher, QoS::AtLeastOnce, false);
    world.await_answers(publisher);
    message
}

/// Node 2 lacks the second of two messages, and all three nodes are down.
fn with_node_2_behind(seed: u64) -> (World, usize, [usize; 2]) {
    let mut world = World::formed(seed, Layout::of(3, 3));
    let (subscriber, publisher) = (world.absent_subscriber("t"), world.client_on(0, true));
    let first = store(&mut world, publisher);
    world.nodes[2].kill();
    let second = store(&mut world, publisher);
    [0, 1].into_iter().for_each(|node| world.nodes[node].kill());
    (world, subscriber, [first, second])
}

#[test]
fn whatever_the_damage_the_node_and_one_that_is_behind_wait_for_the_third() {
    // The other kinds may hit what nothing needs.
    let kinds = [Damage::FlippedLastBit, Damage::ZeroedEnd, Damage::CutFile, Damage::Checkpoints];
    let cases = kinds.map(|it| (it, false)).into_iter().chain([(Damage::FlippedLastBit, true)]);
    for (seed, (damage, is_power_cut)) in (0..).zip(cases) {
        let (mut world, subscriber, messages) = with_node_2_behind(seed);
        if is_power_cut {
            world.cut_power(1);
        }
        world.nodes[1].disks.damage(damage, &mut world.rng);
        world.boot(1);
        if !world.nodes[1].is_up() {
            world.boot(1);
        }
        world.boot(2);
        world.run_for(20 * SECOND);
        assert!(
            [1, 2].iter().all(|it| problem(&world, *it).ends_with("It waits for 0")),
            "{damage:?}"
        );

        world.boot(0);
        world.wait("the node does not heal", |world| world.is_healthy());
        world.nodes[0].kill();
        world.run_for(3 * SECOND);
        assert_eq!(world.collect(subscriber, 1), messages, "{damage:?}");
    }
}

#[test]
fn an_old_image_is_found_out_although_its_first_starts_reached_nobody() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (subscriber, publisher) = (world.absent_subscriber("t"), world.client_on(0, true));
    let image = world.nodes[1].disks.image();
    let mut messages = Vec::from_iter((0..30).map(|_| store(&mut world, publisher)));
    world.run_for(SECOND);
    messages.push(store(&mut world, publisher));
    world.nodes[2].kill();
    messages.push(store(&mut world, publisher));
    [0, 1].into_iter().for_each(|node| world.nodes[node].kill());

    world.nodes[1].disks = image;

    world.boot(1);
    world.run_for(SECOND);
    world.nodes[1].kill();
    [1, 2].into_iter().for_each(|node| world.boot(node));
    world.wait("it is not found out", |world| !world.nodes[1].is_up());
    [0, 1].into_iter().for_each(|node| world.boot(node));
    world.wait("the node does not heal", |world| world.is_healthy());
    assert_eq!(world.collect(subscriber, 1), messages);
}

#[test]
fn a_disconnect_behind_a_packet_that_waits_for_a_hung_disk_still_discards_the_will() {
    for says_goodbye in [true, false] {
        let mut world = World::formed(0, Layout::lone());
        let (watcher, device) = (world.client_on(0, false), world.add_client(NEVER));
        world.listen(watcher, "t");
        let will = world.draft("t", QoS::AtMostOnce);
        let will = world.connect_with_will(device, 0, will);
        world.await_answers(device);
        let until = world.now() + 15 * SECOND;
        world.nodes[0].hold(&[Thread::Journal], until);
        world.subscribe(device, "news", Some(QoS::AtLeastOnce));
        world.disconnect(device, says_goodbye);
        world.clients[device].close_abandoned();
        world.run_for(20 * SECOND);
        assert_eq!(world.inbox(watcher), Vec::from_iter((!says_goodbye).then_some(will)));
    }
}

#[test]
fn two_nodes_that_were_only_killed_go_on_without_the_third() {
    let (mut world, subscriber, messages) = with_node_2_behind(0);
    [1, 2].into_iter().for_each(|node| world.power_cycle(node));
    world.wait("they wait", |world| world.is_leased(1));
    assert_eq!(world.collect(subscriber, 1), messages);
}

/// Leaves node 1 with a write that a power cut has really torn.
fn tear_a_write(world: &mut World, node: usize) {
    let publisher = world.client_on(node, true);
    for _ in 0..200 {
        world.wait("the cluster does not recover", |world| world.is_healthy());
        world.gather(&[publisher]);
        let draft = Draft { payload_len: 5000, ..world.draft("t", QoS::AtLeastOnce) };
        world.nodes[node].disks.journal.plan(Some(WriteFault { after_writes: 0, lands: true }));
        world.publish(publisher, draft);
        world.wait("the write does not fail", |world| !world.nodes[node].is_up());
        world.nodes[node].disks.cut_power(Some(&mut world.rng));
        if world.nodes[node].disks.look().journal.ending() == Ending::Torn {
            return;
        }
        world.boot(node);
    }
    panic!("no write was torn");
}

#[test]
fn a_torn_write_stops_no_cluster_whose_third_node_is_replaced_or_removed() {
    for is_replaced in [true, false] {
        let mut world = World::formed(1, Layout::of(3, 3));
        world.absent_subscriber("t");
        tear_a_write(&mut world, 1);
        world.wipe(0);
        world.boot(1);
        world.run_for(10 * SECOND);
        assert!(problem(&world, 1).ends_with("It waits for 0"), "{}", problem(&world, 1));

        match is_replaced {
            true => world.boot(0),
            false => world.order(2, Order::Remove("0".into())),
        }
        world
            .wait("it still waits", |world| [1, 2].iter().all(|it| problem(world, *it).is_empty()));
    }
}

#[test]
fn a_cluster_in_which_every_node_doubts_its_last_write_recovers() {
    for seed in seeds(4) {
        let mut world = World::formed(seed, Layout::of(3, 3));
        let (subscriber, publisher) = (world.absent_subscriber("t"), world.client_on(0, true));
        let message = store(&mut world, publisher);
        // The last write of each is then one that nobody has been promised.
        world.client_on(1, true);
        world.run_for(50 * MILLISECOND);
        for node in 0..3 {
            world.cut_power(node);
            world.nodes[node].disks.damage(Damage::FlippedLastBit, &mut world.rng);
        }
        (0..3).for_each(|node| world.boot(node));
        world.wait("the cluster does not recover", |world| world.is_healthy());
        assert_eq!(world.collect(subscriber, 0), [message]);
    }
}

#[test]
fn while_a_disk_hangs_the_others_serve_within_3_s_and_its_clients_are_closed() {
    let mut times = Vec::from_iter(seeds(6).map(|seed| {
        let mut world = World::formed(seed, Layout::of(3, 3));
        let [victim, near, far] = [0, 1, 2].map(|offset| (seed as usize + offset) % 3);
        let (publisher, subscriber) =
            (world.client_under(victim, near), world.client_under(victim, far));
        let (device, newcomer) = (world.client_on(victim, false), world.client_on(near, false));
        world.listen(device, "t");
        world.listen(subscriber, "t");
        let pause = world.rng.u64(..SECOND);
        world.run_for(pause);

        world.nodes[victim].hold(&[Thread::Journal, Thread::Checkpoints], Time::MAX);
        let start = world.now();
        world.post(publisher, QoS::ExactlyOnce, true);
        world.subscribe(newcomer, "#", Some(QoS::AtLeastOnce));
        world.wait("nobody is served", |world| {
            world.clients[publisher].is_idle() && world.clients[newcomer].is_idle()
        });
        let served = world.now() - start;
        world.wait("its client stays", |world| world.clients[device].link.is_none());
        let closed = world.now() - start;
        world.run_for(SECOND);
        assert_eq!([victim, near].map(|it| problem(&world, it)), ["its disk hangs or fails", ""]);

        world.nodes[victim].hold(&Thread::ALL, 0);
        world.wait("the node does not come back", |world| world.is_healthy());
        conclude(world);
        (served / MILLISECOND, closed / MILLISECOND)
    }));
    let slowest = |times: &[(u64, u64)]| times.iter().map(|it| it.0.max(it.1)).max().unwrap();
    times.sort_unstable();
    println!(
        "served and closed, in ms: {:?} at the median, {} at worst",
        times[times.len() / 2],
        slowest(&times)
    );
    assert!(slowest(&times) < 3000, "{times:?}");
}

#[test]
fn when_all_disks_hang_at_once_no_client_is_sent_away() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (subscriber, publisher) = (world.client_on(0, true), world.client_on(1, true));
    world.listen(subscriber, "t");
    let until = world.now() + 3 * SECOND;
    (0..3).for_each(|node| world.nodes[node].hold(&[Thread::Journal], until));
    let message = store(&mut world, publisher);
    world.run_for(5 * SECOND);
    assert!(world.clients[subscriber].is_idle() && world.inbox(subscriber) == [message]);
}

#[test]
fn a_slow_disk_gives_up_its_leads_and_then_delays_nobody() {
    for victim in 0..3 {
        let mut world = World::formed(victim as u64, Layout::of(3, 3));
        world.network.latency = 200;
        let other = (victim + 1) % 3;
        let (publisher, local) =
            (world.client_under(victim, other), world.client_on(victim, false));
        let subscriber = world.client_under(victim, other);
        [local, subscriber].into_iter().for_each(|client| world.listen(client, "t"));
        world.nodes[victim].slow_down(Time::MAX);
        store(&mut world, publisher);

        // It must not get them back merely because it has had nothing to write.
        for pause in [2, 30] {
            world.run_for(pause * SECOND);
            assert_eq!(world.status(other).nodes[victim].leads, 0);
            let start = world.now();
            let message = world.post(publisher, QoS::AtMostOnce, false);
            world.subscribe(subscriber, &format!("news/{pause}/#"), Some(QoS::AtLeastOnce));
            world.await_answers(subscriber);
            world.wait("it is not delivered", |world| world.inbox(local).contains(&message));
            store(&mut world, publisher);
            assert!(world.now() - start < 200 * MILLISECOND, "{} µs", world.now() - start);
        }
        world.nodes[victim].slow_down(0);
        world.wait("it does not get them back", |world| world.is_healthy());
    }
}

#[test]
fn a_rolling_restart_that_follows_readiness_never_loses_a_majority() {
    for seed in seeds(3) {
        let mut world = World::formed(seed, Layout::of(3, 3));
        let (subscriber, publisher) = (world.absent_subscriber("t"), world.client_on(2, true));
        // Node 0 needs snapshots, and then node 1 comes back with a new disk.
        world.nodes[0].kill();
        for _ in 0..40 {
            let draft = Draft { payload_len: 50_000, ..world.draft("t", QoS::AtLeastOnce) };
            world.publish(publisher, draft);
            world.await_answers(publisher);
        }
        for (node, next) in [(0, 1), (1, 0)] {
            world.boot(node);
            world.turn_until("it is not ready", |world| world.status(node).problem.is_none());
            world.wipe(next);
            // With a majority, a failover is all that this takes.
            world.gather(&[publisher]);
            let start = world.now();
            store(&mut world, publisher);
            assert!(world.now() - start < 3 * SECOND, "seed {seed}, after node {node}");
        }
        assert_eq!(world.collect(subscriber, 1).len(), 42);
    }
}

#[test]
fn the_loss_of_a_whole_zone_stops_no_shard() {
    let mut world = World::formed(0, Layout { zones: 3, shards: 8, ..Layout::of(7, 3) });
    let (subscriber, publisher) = (world.client_on(1, true), world.client_on(2, true));
    world.listen(subscriber, "t");
    [0, 3, 6].into_iter().for_each(|node| world.cut_power(node));
    world.run_for(4 * SECOND);
    let status = world.status(1);
    assert!(
        status.problem.is_none() && status.shards.iter().all(|it| it.leader.is_some()),
        "{status:?}"
    );
    store(&mut world, publisher);
}

/// Random runs compare the replicas all the time, and would not notice if that never ended.
#[test]
fn the_replicas_of_every_shard_are_compared_while_messages_flow() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (_, publisher) = (world.absent_subscriber("t"), world.client_on(0, true));
    let mut agreeing = ShardSet::default();
    for _ in 0..200 {
        store(&mut world, publisher);
        for process in world.nodes.iter().flat_map(|node| &node.process) {
            agreeing.extend(process.compare_replicas().agreeing);
        }
    }
    assert_eq!(agreeing.len(), world.layout.shards);
}
