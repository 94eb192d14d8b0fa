//! A bridge whose own node stalls, or has no room.

use keelmq_protocol::QoS;
use keelmq_session::link::State;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::node::Thread;
use keelmq_simulation::random::seeds;
use keelmq_simulation::script::NEVER;
use keelmq_simulation::time::SECOND;
use keelmq_simulation::topics::BRIDGED_IN;
use keelmq_simulation::world::World;

fn is_connected(world: &World) -> bool {
    let bridge = world.nodes[0].process.as_ref().unwrap().bridge.as_ref().unwrap();
    matches!(bridge.report().state, State::Connected(_))
}

#[test]
fn an_incoming_message_does_not_overtake_one_whose_refusal_is_still_to_be_sent() {
    for seed in seeds(4) {
        let mut world = World::formed(seed, Layout { has_bridge: true, ..Layout::lone() });
        world.wait("the bridge does not connect", |world| is_connected(world));
        let reader = world.absent_subscriber(BRIDGED_IN);
        let sender = world.add_client(NEVER);
        world.clients[sender].is_upstream = true;
        world.gather(&[sender]);

        // The first message waits for its commit, and the refusal of the second waits behind it.
        let until = world.now() + SECOND;
        world.nodes[0].hold(&Thread::STORE, until);
        let sent = [false, true, false].map(|is_full| {
            world.nodes[0].disks.checkpoints.inner.set_low_on_space(is_full);
            let draft = world.draft(BRIDGED_IN, QoS::ExactlyOnce);
            world.publish(sender, draft.clone());
            world.run_for(SECOND / 4);
            draft.id
        });
        world.bridge_cable = None;
        world.run_for(10 * SECOND);
        assert!(world.bridge_cable.is_some(), "the refusal has ended the link");
        assert_eq!(world.collect(reader, 0), sent);
    }
}

#[test]
fn a_connack_that_arrives_during_a_stall_is_not_taken_for_a_timeout() {
    for seed in seeds(4) {
        let mut world = World::new(seed, Layout { has_bridge: true, ..Layout::lone() });
        let (edge, upstream) = (0, world.upstream().unwrap());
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
