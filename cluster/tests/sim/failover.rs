//! How a cluster with the default settings behaves while one node is dead, cut off or unsteady.

use keelmq_protocol::QoS;

use crate::arrival::DELAYED;
use crate::label::Label;
use crate::network::Trouble;
use crate::node::Thread;
use crate::seeds::seeds;
use crate::world::{Hello, Layout, World};
use crate::{MILLISECOND, SECOND, Time};

/// Returns how long a survivor's next acknowledgement and the will of the victim's client take.
fn lose_node(seed: u64) -> (Time, Time) {
    let mut world = World::formed(seed, Layout::of(3, 3));
    let [victim, near, far] = [0, 1, 2].map(|offset| (seed as usize + offset) % 3);
    let (publisher, subscriber) =
        (world.client_under(victim, near), world.client_under(victim, far));
    // Its route holds up every acknowledgement until the victim's lease is struck.
    let device = world.add_client(false);
    let will = Some((world.draft("will", QoS::AtLeastOnce), 0));
    world.connect(device, victim, Hello { will, ..Hello::default() });
    let will = Label::will(world.history.connections.len() - 1).message;
    world.await_answers(device);
    world.listen(device, "t");
    world.listen(subscriber, "#");
    let pause = world.rng.u64(..SECOND);
    world.run_for(pause);

    match seed / 3 % 2 {
        0 => world.cut_power(victim, 0),
        _ => world.isolate(victim, Trouble::Cut),
    }
    let (start, message) = (world.now(), world.post(publisher, QoS::AtLeastOnce, false));
    while world.history.acknowledged().is_empty() && world.now() < start + 20 * SECOND {
        world.run_for(10 * MILLISECOND);
    }
    let acknowledged = world.now() - start;
    world.wait("there is no will", |world| world.inbox(subscriber).contains(&will));
    let bequeathed = world.now() - start;
    world.run_for(5 * SECOND);
    let mut inbox = world.inbox(subscriber);
    inbox.sort_unstable();
    assert_eq!(inbox, [message, will]);
    assert!(world.clients[publisher].is_idle() && world.clients[subscriber].is_idle());
    (acknowledged, bequeathed)
}

#[test]
fn after_the_loss_of_a_node_acknowledgements_flow_within_3_s_and_wills_fire_within_15_s() {
    let (mut acks, mut wills): (Vec<Time>, Vec<Time>) = seeds(6).map(lose_node).unzip();
    acks.sort_unstable();
    wills.sort_unstable();
    let at = |times: &[Time], percent: usize| times[(times.len() - 1) * percent / 100];
    for (name, times) in [("acknowledgement", &acks), ("will", &wills)] {
        println!(
            "{name}: {:?} ms at 50, 90, 99 and 100%",
            [50, 90, 99, 100].map(|it| at(times, it) / MILLISECOND)
        );
    }
    assert!(at(&acks, 100) < 3 * SECOND && at(&wills, 100) < 15 * SECOND);
}

#[test]
fn a_minority_acknowledges_nothing_and_rejoins_by_itself() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (publisher, subscriber) = (world.client_under(0, 0), world.client_under(0, 0));
    world.listen(subscriber, "t");
    world.isolate(0, Trouble::Cut);
    world.post(publisher, QoS::AtLeastOnce, false);
    world.wait("it keeps its clients", |world| world.clients[publisher].line.is_none());
    assert!(world.history.acknowledged().is_empty() && world.status(0).problem.is_some());
    world.conclude();
}

#[test]
fn a_paused_node_that_wakes_acts_on_nothing_stale() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let client = world.client_under(0, 0);
    world.nodes[0].hold(&Thread::ALL, Time::MAX);
    world.post(client, QoS::AtLeastOnce, true);
    world.run_for(MILLISECOND);
    world.connect(client, 1, Hello::default());
    world.await_answers(client);
    world.post(client, QoS::AtLeastOnce, true);
    world.await_answers(client);

    let published = world.history.publishes.len();
    world.nodes[0].hold(&Thread::ALL, 0);
    world.run_for(2 * SECOND);
    assert_eq!(world.history.publishes.len(), published);
    world.conclude();
}

/// How often a shard's leader changes in 12 s, after the cluster has had time to adapt.
fn changes_of_leader(world: &mut World, observer: usize) -> usize {
    world.run_for(20 * SECOND);
    let mut samples = Vec::from_iter((0..120).map(|_| {
        world.run_for(SECOND / 10);
        Vec::from_iter(world.status(observer).shards.into_iter().map(|shard| shard.leader))
    }));
    samples.dedup();
    samples.len() - 1
}

fn assert_steady(seed: u64, what: &str, trouble: impl Fn(&mut World, usize)) {
    let mut world = World::formed(seed, Layout { shards: 3, ..Layout::of(3, 3) });
    let (node, observer) = (seed as usize % 3, (seed as usize + 2) % 3);
    trouble(&mut world, node);
    assert_eq!(changes_of_leader(&mut world, observer), 0, "{what}");
    let client = world.client_on(observer, true);
    world.post(client, QoS::ExactlyOnce, true);
    world.await_answers(client);
}

#[test]
fn one_way_and_partial_cuts_cause_no_endless_elections() {
    let cuts: [&[(usize, usize)]; 4] =
        [&[(0, 1)], &[(0, 1), (1, 0)], &[(0, 1), (0, 2)], &[(1, 0), (2, 0)]];
    for seed in seeds(4) {
        let cut = cuts[seed as usize % 4];
        assert_steady(seed, &format!("{cut:?}"), |world, node| {
            for (from, to) in cut {
                world.network.trouble((node + from) % 3, (node + to) % 3, Trouble::Cut, Time::MAX);
            }
        });
    }
}

#[test]
fn a_flapping_node_causes_no_endless_elections() {
    for seed in seeds(4) {
        let period = [300, 900, 1400, 2500][seed as usize % 4];
        assert_steady(seed, &format!("every {period} ms"), |world, node| {
            world.isolate(node, Trouble::Flapping(period * MILLISECOND));
        });
    }
}

#[test]
fn a_node_that_pauses_does_not_take_the_others_for_unsteady() {
    for seed in 0..3 {
        let mut world = World::formed(seed, Layout { shards: 9, ..Layout::of(3, 3) });
        for _ in 0..3 {
            let until = world.now() + 600 * MILLISECOND;
            world.nodes[0].hold(&[Thread::Control], until);
            world.run_for(SECOND);
        }
        world.nodes[1].kill();
        world.run_for(3 * SECOND);
        world.boot(1);
        let took = world.wait("the leads do not go back", |world| world.is_healthy());
        assert!(took < 5 * SECOND, "the leads went back after {took} µs");
    }
}

#[test]
fn a_new_leader_whose_only_follower_is_too_far_behind_sends_it_a_copy() {
    for behind in 0..3 {
        let mut world = World::formed(0, Layout::of(3, 3));
        let [lost, survivor] = [1, 2].map(|offset| (behind + offset) % 3);
        let client = world.client_on(survivor, true);
        world.nodes[behind].kill();
        // Low space cuts the shards' logs short, and a row of new leases the metadata log.
        world.nodes.iter().for_each(|node| node.disk.inner.set_low_on_space(true));
        world.post(client, QoS::ExactlyOnce, true);
        world.await_answers(client);
        for _ in 0..10 {
            world.nodes[lost].kill();
            world.boot(lost);
            world.wait("it is not let back in", |world| world.is_leased(lost));
        }
        world.run_for(2 * SECOND);
        world.nodes.iter().for_each(|node| node.disk.inner.set_low_on_space(false));

        world.wipe(lost);
        world.run_for(2 * SECOND);
        world.conclude();
    }
}

#[test]
fn a_node_that_lost_its_disk_does_not_vote_as_its_former_self() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (publisher, subscriber) = (world.client_under(0, 0), world.client_under(0, 0));
    world.listen(subscriber, "t");
    world.disconnect(subscriber, true);
    world.isolate(2, Trouble::Cut);
    world.post(publisher, QoS::AtLeastOnce, false);
    world.await_answers(publisher);

    // Only node 0 has the message now, and the other two would be a majority.
    world.nodes[0].kill();
    world.wipe(1);
    world.boot(1);
    world.network.heal();
    world.run_for(8 * SECOND);
    assert!(!world.is_leased(1) && !world.is_leased(2));
    world.conclude();
}

#[test]
fn a_new_node_joins_although_a_seed_that_has_answered_it_is_dead() {
    for dead in 0..3 {
        let mut world = World::formed(0, Layout::of(3, 3));
        let new = world.add_node();
        world.boot(new);
        world.run_for(60 * MILLISECOND);
        world.nodes[dead].kill();
        world.wait("it does not join", |world| world.is_leased(new));
    }
}

#[test]
fn a_clock_that_ran_ahead_on_a_slow_link_cuts_no_delay_short_when_its_node_takes_over() {
    for [victim, fast, other] in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]]
    {
        let mut world = World::new(0, Layout::of(3, 3));
        (0..3).for_each(|it| world.nodes[it].clock_rate = if it == fast { 1045 } else { 955 });
        world.wait("the cluster does not form", |world| world.is_healthy());
        let client = world.client_under(other, other);
        world.listen(client, DELAYED);
        world.network.trouble(fast, victim, Trouble::Slow(900 * MILLISECOND), Time::MAX);
        world.run_for(8 * SECOND);

        let draft = world.draft(&format!("$delayed/2/{DELAYED}"), QoS::AtLeastOnce);
        world.publish(client, draft);
        world.await_answers(client);
        world.nodes[victim].kill();
        world.wait("it is not published", |world| !world.inbox(client).is_empty());
        world.conclude();
    }
}

#[test]
fn late_reports_do_not_make_a_new_leader_set_a_right_clock_back() {
    for seed in 0..6 {
        let mut world = World::formed(seed, Layout::of(3, 3));
        let slow = Trouble::Slow(150 * MILLISECOND);
        (0..3).for_each(|node| world.isolate(node, slow));
        let (victim, others) = (seed as usize % 3, [1, 2].map(|it| (seed as usize + it) % 3));
        world.run_for(2 * SECOND);
        let offsets = |world: &World| others.map(|it| world.nodes[it].clock_offset());
        let before = offsets(&world);
        world.nodes[victim].kill();
        world.run_for(10 * SECOND);
        assert!(others.iter().all(|node| world.is_leased(*node)));
        assert_eq!(offsets(&world), before);
    }
}

#[test]
fn a_clock_that_fell_behind_on_a_slow_link_cuts_no_delay_short() {
    for (far, slow) in [(0, 1), (1, 2), (2, 0)] {
        let mut world = World::new(0, Layout::of(3, 3));
        (0..3).for_each(|it| world.nodes[it].clock_rate = if it == slow { 955 } else { 1045 });
        world.wait("the cluster does not form", |world| world.is_healthy());
        let client = world.client_under(far, slow);
        world.listen(client, DELAYED);
        let late = Trouble::Slow(900 * MILLISECOND);
        (0..3).for_each(|from| world.network.trouble(from, slow, late, Time::MAX));
        world.run_for(10 * SECOND);

        let draft = world.draft(&format!("$delayed/2/{DELAYED}"), QoS::AtLeastOnce);
        world.publish(client, draft);
        world.network.heal();
        world.wait("it is not published", |world| !world.inbox(client).is_empty());
        world.conclude();
    }
}
