//! A bridge whose own process stalls.

use keelmq_session::link::State;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::node::Thread;
use keelmq_simulation::random::seeds;
use keelmq_simulation::time::SECOND;
use keelmq_simulation::world::World;

#[test]
fn a_connack_that_arrives_during_a_stall_is_not_taken_for_a_timeout() {
    for seed in seeds(4) {
        let mut world = World::new(seed, Layout { has_bridge: true, ..Layout::lone() });
        let (edge, upstream) = (0, world.upstream().unwrap());
        let is_connected = |world: &World| {
            let bridge = world.nodes[edge].process.as_ref().unwrap().bridge.as_ref().unwrap();
            matches!(bridge.report().state, State::Connected(_))
        };
        world.nodes[upstream].hold(&Thread::ALL, SECOND);
        world.run_for(SECOND / 2);
        assert!(world.bridge_cable.take().is_some(), "the bridge has dialled");

        // The upstream answers, and then stalls too, so that it does not miss the bridge's pings.
        world.nodes[edge].hold(&Thread::ALL, 120 * SECOND);
        world.run_for(SECOND);
        world.nodes[upstream].hold(&Thread::ALL, 121 * SECOND);
        world.run_for(118 * SECOND);
        assert!(!is_connected(&world));

        world.wait("the bridge does not connect", |world| is_connected(world));
        assert!(world.bridge_cable.is_none(), "the bridge has dialled again");
    }
}
