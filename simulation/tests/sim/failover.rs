//! How a cluster with the default settings behaves while one node is dead, cut off or unsteady.

use keelmq_protocol::{QoS, Reason};
use keelmq_simulation::history::Draft;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::network::Trouble;
use keelmq_simulation::node::Thread;
use keelmq_simulation::random::seeds;
use keelmq_simulation::run::conclude;
use keelmq_simulation::time::{MILLISECOND, SECOND, Time};
use keelmq_simulation::world::World;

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

/// Returns how long a survivor's next acknowledgement and the will of the victim's client take.
fn lose_node(seed: u64) -> (Time, Time) {
    let mut world = World::formed(seed, Layout::of(3, 3));
    let [victim, near, far] = [0, 1, 2].map(|offset| (seed as usize + offset) % 3);
    let (publisher, subscriber) =
        (world.client_under(victim, near), world.client_under(victim, far));
    // Its route holds up every acknowledgement until the victim's lease has ended.
    let device = world.add_client(0);
    let will = world.draft("will", QoS::AtLeastOnce);
    let will = world.connect_with_will(device, victim, will);
    world.await_answers(device);
    world.listen(device, "t");
    world.listen(subscriber, "#");
    let pause = world.rng.u64(..SECOND);
    world.run_for(pause);

    match seed / 3 % 2 {
        0 => world.cut_power(victim),
        _ => world.isolate(victim, Trouble::Cut),
    }
    let (start, message) = (world.now(), world.post(publisher, QoS::AtLeastOnce, false));
    while world.history.acknowledged().is_empty() && world.now() < start + 20 * SECOND {
        world.run_for(10 * MILLISECOND);
    }
    let acknowledged = world.now() - start;
    world.wait("there is no will", |world| world.inbox(subscriber).contains(&will));
    let will_seen = world.now() - start;
    world.run_for(5 * SECOND);
    let mut inbox = world.inbox(subscriber);
    inbox.sort_unstable();
    assert_eq!(inbox, [message, will]);
    assert!(world.clients[publisher].is_idle() && world.clients[subscriber].is_idle());
    (acknowledged, will_seen)
}

#[test]
fn a_minority_acknowledges_nothing_and_rejoins_by_itself() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let (publisher, subscriber) = (world.client_under(0, 0), world.client_under(0, 0));
    world.listen(subscriber, "t");
    world.isolate(0, Trouble::Cut);
    world.post(publisher, QoS::AtLeastOnce, false);
    world.wait("it keeps its clients", |world| world.clients[publisher].link.is_none());
    assert!(world.history.acknowledged().is_empty() && world.status(0).problem.is_some());
    conclude(world);
}

#[test]
fn a_node_that_is_cut_off_sends_a_publisher_elsewhere_and_blames_no_shard() {
    for seed in 0..6 {
        let mut world = World::formed(seed, Layout::of(3, 3));
        world.absent_subscriber("t");
        let node = seed as usize % 3;
        let publisher = world.client_on(node, true);
        world.isolate(node, Trouble::Cut);
        world.post(publisher, QoS::AtLeastOnce, true);
        world.wait("it stays connected", |world| !world.clients[publisher].is_accepted());
        let reason = world.last_connection(publisher).close_reason;
        assert_eq!(reason, Some(Reason::UseAnotherServer), "seed {seed}");
    }
}

#[test]
fn a_paused_node_that_wakes_acts_on_nothing_stale() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let client = world.client_under(0, 0);
    let watchers = [world.client_on(0, false), world.client_on(1, true)];
    watchers.into_iter().for_each(|watcher| world.listen(watcher, "t"));
    world.nodes[0].hold(&Thread::ALL, Time::MAX);
    let resent = world.post(client, QoS::AtLeastOnce, true);
    let stale = world.history.publishes[0].label;
    world.run_for(MILLISECOND);
    world.reconnect(client, 1);
    let last = world.post(client, QoS::AtLeastOnce, true);
    world.await_answers(client);

    // The first PUBLISH still waits in the socket of node 0.
    world.nodes[0].hold(&Thread::ALL, 0);
    world.run_for(2 * SECOND);
    assert!(world.history.seen().all(|received| received.label != stale));
    assert_eq!((world.inbox(watchers[1]), world.retained()), (vec![resent, last], vec![last]));
    conclude(world);
}

#[test]
fn a_node_whose_journal_hangs_loses_its_leads_and_then_its_lease() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let client = world.client_under(0, 1);
    world.nodes[0].hold(&[Thread::Journal], Time::MAX);
    let began = world.now();
    world.post(client, QoS::ExactlyOnce, true);
    world.await_answers(client);
    assert!(world.now() - began < 5 * SECOND, "it took {} µs", world.now() - began);
    world.wait("it keeps its lease", |world| !world.is_leased(0));
    world.nodes[0].hold(&[Thread::Journal], 0);
    conclude(world);
}

#[test]
fn a_node_without_a_majority_stops_writing_although_its_logs_fill_its_journal() {
    let mut world = World::formed(0, Layout::of(3, 3));
    let client = world.client_under(0, 0);
    [1, 2].into_iter().for_each(|node| world.nodes[node].kill());
    for _ in 0..5 {
        let draft = world.draft("t", QoS::AtLeastOnce);
        world.publish(client, Draft { retain: true, payload_len: 90 << 10, ..draft });
    }
    let written = |world: &World| world.nodes[0].disks.journal.written_bytes();
    let start = written(&world);
    world.run_for(10 * SECOND);
    let settled = written(&world);
    assert!(settled - start > 450 << 10, "the entries have not been logged");
    world.run_for(10 * SECOND);
    assert_eq!(written(&world), settled);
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

fn assert_steady(seed: u64, what: &str, trouble: impl Fn(&mut World, usize)) {
    let mut world = World::formed(seed, Layout { shards: 3, ..Layout::of(3, 3) });
    let (node, observer) = (seed as usize % 3, (seed as usize + 2) % 3);
    trouble(&mut world, node);
    assert_eq!(changes_of_leader(&mut world, observer), 0, "{what}");
    let client = world.client_on(observer, true);
    world.post(client, QoS::ExactlyOnce, true);
    world.await_answers(client);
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
        let took = world.wait("it does not get its shards back", |world| world.is_healthy());
        assert!(took < 5 * SECOND, "it got its shards back after {took} µs");
    }
}

#[test]
fn a_new_leader_whose_only_follower_is_too_far_behind_sends_it_a_snapshot() {
    for behind in 0..3 {
        let mut world = World::formed(0, Layout::of(3, 3));
        let [lost, survivor] = [1, 2].map(|offset| (behind + offset) % 3);
        let client = world.client_on(survivor, true);
        world.nodes[behind].kill();
        // Low space cuts the shards' logs short, and a row of new leases the metadata log.
        world.nodes.iter().for_each(|node| node.disks.checkpoints.inner.set_low_on_space(true));
        world.post(client, QoS::ExactlyOnce, true);
        world.await_answers(client);
        for _ in 0..10 {
            world.nodes[lost].kill();
            world.boot(lost);
            world.wait("it is not let back in", |world| world.is_leased(lost));
        }
        world.run_for(2 * SECOND);
        world.nodes.iter().for_each(|node| node.disks.checkpoints.inner.set_low_on_space(false));

        world.wipe(lost);
        world.run_for(2 * SECOND);
        conclude(world);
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
    conclude(world);
}
