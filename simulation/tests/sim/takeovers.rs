//! Two connections that want the same client id.

use keelmq_protocol::QoS;
use keelmq_simulation::client::{Client, ConnectOptions, Intrusion};
use keelmq_simulation::layout::Layout;
use keelmq_simulation::network::Trouble;
use keelmq_simulation::node::Thread;
use keelmq_simulation::run::conclude;
use keelmq_simulation::script::NEVER;
use keelmq_simulation::time::{MILLISECOND, SECOND, Time};
use keelmq_simulation::world::World;

#[test]
fn of_two_connects_on_two_nodes_one_is_left_with_the_session() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (client, publisher) = (world.client_on(0, true), world.client_on(0, true));
    world.listen(client, "t");
    world.connect(client, 1, ConnectOptions::default());
    let rival = world.clients[client].link.take();
    world.connect(client, 2, ConnectOptions::default());
    world.run_for(SECOND);

    let own = world.history.connections.iter().filter(|it| it.client == client);
    assert_eq!(own.flat_map(|it| &it.granted).filter(|grant| grant.resumed).count(), 2);
    assert_eq!(connections(&world, 1) + connections(&world, 2), 1);
    if world.clients[client].link.is_none() {
        world.clients[client].link = rival;
    }
    let message = world.post(publisher, QoS::ExactlyOnce, false);
    world.wait("the winner gets nothing", |world| world.inbox(client) == [message]);
    conclude(world);
}

#[test]
fn of_two_connects_that_wait_for_one_commit_the_later_wins() {
    let mut world = World::formed(0, Layout::lone());
    let (watcher, client) = (world.absent_subscriber("will"), world.add_client(0));
    world.nodes[0].hold(&Thread::STORE, Time::MAX);
    let will = world.draft("will", QoS::AtLeastOnce);
    let will = world.connect_with_will(client, 0, will);
    world.run_for(10 * MILLISECOND);
    world.connect(client, 0, ConnectOptions::default());
    world.run_for(10 * MILLISECOND);
    assert!(world.history.connections[1..].iter().all(|it| it.granted.is_none()));

    world.nodes[0].hold(&Thread::STORE, 0);
    world.run_for(SECOND);
    assert!(world.clients[client].is_idle());
    assert_eq!(connections(&world, 0), 1);
    assert_eq!(world.collect(watcher, 0), [will]);
    conclude(world);
}

#[test]
fn a_takeover_goes_on_when_a_new_leader_hears_of_it_before_it_hears_from_the_holder() {
    let mut hits = 0;
    for (seed, (holder, taker)) in (0..3).flat_map(|seed| [(seed, (1, 2)), (seed, (2, 1))]) {
        let mut world = World::formed(seed, Layout::of(3, 3));
        let client = world.client_under(0, holder);
        let (shard, now) = (world.shard_of(client), world.now());
        let choked_until = now + 2 * SECOND;
        world.nodes[0].terminate(now);
        world.network.trouble(holder, taker, Trouble::Choked, choked_until);
        let leader = |world: &World| world.status(taker).shards.swap_remove(shard.index()).leader;
        world.wait("it stays the leader", |world| leader(world).is_some_and(|it| it != "0"));
        let is_unheard = leader(&world) == Some(taker.to_string()) && world.now() < choked_until;
        hits += u32::from(is_unheard && world.clients[client].is_accepted());

        world.reconnect(client, taker);
        assert!(world.has_resumed(client));
        conclude(world);
    }
    assert!(hits > 0, "the new leader always hears from the holder first");
}

#[test]
fn the_late_requests_of_a_replaced_connection_change_nothing() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (client, publisher) = (world.client_under(0, 1), world.client_on(0, false));
    world.listen(client, "t");
    world.clients[client].deaf_until = Time::MAX;
    let queued = world.post(publisher, QoS::AtLeastOnce, false);
    world.await_answers(publisher);
    world.run_for(SECOND / 4);

    // Its node sends on a PUBACK, a PUBLISH and an UNSUBSCRIBE, and the network holds them up.
    [0, 2].into_iter().for_each(|to| world.network.trouble(1, to, Trouble::Stalled, Time::MAX));
    world.clients[client].deaf_until = 0;
    world.run_for(MILLISECOND);
    assert_eq!(world.inbox(client), [queued]);
    world.post(client, QoS::ExactlyOnce, false);
    world.subscribe(client, "t", None);
    world.run_for(SECOND / 4);
    assert!(world.is_leased(1) && world.clients[client].is_accepted());
    world.disconnect(client, false);

    // The device has restarted, so it resends nothing.
    world.clients[client] = Client::new(NEVER);
    world.clients[client].deaf_until = Time::MAX;
    world.connect(client, 2, ConnectOptions::default());
    world.wait("there is no takeover", |world| world.has_resumed(client));
    world.network.heal();
    world.network.release(world.now());
    world.run_for(2 * SECOND);
    let report = world.report(client, 0);
    assert_eq!((report.connected, report.queued, report.subscriptions), (true, 1, 1));

    world.clients[client].deaf_until = 0;
    world.run_for(SECOND);
    assert_eq!(world.inbox(client), [queued, queued]);
    conclude(world);
}

#[test]
fn a_connect_of_another_user_takes_nothing_over() {
    for (layout, node) in [(Layout::lone(), 0), (Layout::of(3, 3), 1)] {
        let mut world = World::formed(0, Layout { has_passwords: true, ..layout });
        let owner = world.client_on(0, true);
        let (intrusion, clean_start_with_expiry) = (Some(Intrusion::OtherUser), Some(0));
        let options = ConnectOptions { intrusion, clean_start_with_expiry, ..Default::default() };
        world.connect(owner, node, options);
        world.run_for(SECOND);

        assert!(world.last_connection(owner).accepted.is_none());
        assert!(world.clients[owner].is_idle() && world.report(owner, 0).connected);
        conclude(world);
    }
}

/// How many clients a node serves.
fn connections(world: &World, node: usize) -> usize {
    world.nodes[node].process.as_ref().unwrap().shared.registry.connections()
}
