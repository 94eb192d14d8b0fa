//! Nodes whose clocks run at different speeds, and whose links are slow.

use keelmq_protocol::QoS;
use keelmq_simulation::history::Draft;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::network::Trouble;
use keelmq_simulation::run::conclude;
use keelmq_simulation::time::{MILLISECOND, SECOND, Time};
use keelmq_simulation::topics::DELAYED;
use keelmq_simulation::world::World;

#[test]
fn a_clock_that_ran_ahead_on_a_slow_link_cuts_no_delay_short_when_its_node_takes_over() {
    for [victim, fast, other] in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]]
    {
        let mut world = World::formed_with_clocks(|it| if it == fast { 1045 } else { 955 });
        let client = world.client_under(other, other);
        world.listen(client, DELAYED);
        world.network.trouble(fast, victim, Trouble::Slow(900 * MILLISECOND), Time::MAX);
        world.run_for(8 * SECOND);

        let draft = Draft { delay_secs: Some(2), ..world.draft(DELAYED, QoS::AtLeastOnce) };
        world.publish(client, draft);
        world.await_answers(client);
        world.nodes[victim].kill();
        world.wait("it is not published", |world| !world.inbox(client).is_empty());
        conclude(world);
    }
}

#[test]
fn a_clock_that_fell_behind_on_a_slow_link_cuts_no_delay_short() {
    for (far, slow) in [(0, 1), (1, 2), (2, 0)] {
        let mut world = World::formed_with_clocks(|it| if it == slow { 955 } else { 1045 });
        let client = world.client_under(far, slow);
        world.listen(client, DELAYED);
        let late = Trouble::Slow(900 * MILLISECOND);
        (0..3).for_each(|from| world.network.trouble(from, slow, late, Time::MAX));
        world.run_for(10 * SECOND);

        let draft = Draft { delay_secs: Some(2), ..world.draft(DELAYED, QoS::AtLeastOnce) };
        world.publish(client, draft);
        world.network.heal();
        world.wait("it is not published", |world| !world.inbox(client).is_empty());
        conclude(world);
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
