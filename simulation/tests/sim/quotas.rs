//! A tenant's quotas hold for the cluster as a whole.

use keelmq_protocol::{Packet, Publish, Reason};
use keelmq_simulation::device::hello;
use keelmq_simulation::history::Credentials;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::network::Trouble;
use keelmq_simulation::random::seeds;
use keelmq_simulation::time::{MILLISECOND, SECOND};
use keelmq_simulation::world::World;
use keelmq_storage::directory::{Change, Quotas};

const MAX_CONNECTIONS: usize = 3;

#[test]
fn clients_that_race_on_different_nodes_never_exceed_max_connections() {
    for seed in seeds(6) {
        let mut world = capped(seed);
        let slow = Trouble::Slow(100 * MILLISECOND);
        world.network.trouble(
            seed as usize % 3,
            (seed as usize + 1) % 3,
            slow,
            world.now() + 2 * SECOND,
        );
        let mut most = 0;
        for number in 0..80 {
            let node = world.any_node();
            world.dial(node, &guest(number), hello(false));
            let until = world.now() + [0, 0, 0, 1, 100][world.rng.usize(..5)] * MILLISECOND;
            while world.turn(until) {
                most = most.max(open_visits(&world).len());
            }
            if let Some(visit) = world.rng.choice(open_visits(&world)).filter(|_| number % 3 == 0) {
                world.hang_up(visit);
            }
        }
        // Racers may all be refused, but none of them keeps a place.
        for number in 80..81 + MAX_CONNECTIONS {
            world.run_for(SECOND);
            world.log_in(number % 3, &guest(number), hello(false));
        }
        assert!(most <= MAX_CONNECTIONS, "{most} were connected");
        assert_eq!(open_visits(&world).len(), MAX_CONNECTIONS);
    }
}

#[test]
fn at_max_connections_a_device_replaces_its_own_connection_on_another_node() {
    for (seed, is_persistent) in [(0, false), (1, true)] {
        let mut world = capped(seed);
        let first = [0, 1, 2].map(|node| world.log_in(node, &guest(node), hello(is_persistent)));
        let second = world.log_in(1, &guest(0), hello(is_persistent));
        world.run_for(SECOND);
        assert_eq!(open_visits(&world), [first[1], first[2], second]);
        assert_eq!(world.visit(first[0]).dismissed.unwrap().1, Reason::SessionTakenOver);

        let stranger = world.log_in(0, &guest(3), hello(is_persistent));
        assert_eq!(world.visit(stranger).connack.unwrap().1, Reason::QuotaExceeded);
        let neighbour = world.log_in(0, &Credentials::new("guest@acme-2", "3"), hello(false));
        assert!(world.visit(neighbour).is_accepted());
    }
}

#[test]
fn the_connections_of_a_dead_node_give_their_places_up() {
    let mut world = capped(0);
    (0..MAX_CONNECTIONS).for_each(|number| _ = world.log_in(2, &guest(number), hello(false)));
    world.cut_power(2);
    world.wait("the places stay taken", |world| {
        let visit = world.log_in(0, &guest(9), hello(false));
        world.visit(visit).is_accepted()
    });
}

#[test]
fn max_message_rate_is_shared_by_all_nodes_and_slows_no_other_tenant() {
    const RATE: usize = 100;
    const SECS: usize = 4;
    let mut world =
        with_quotas(0, Quotas { max_message_rate: Some(RATE as u64), ..Quotas::default() });
    let subscribers = ["guest@acme", "guest@acme-2"].map(|user| {
        let subscriber = world.log_in(0, &Credentials::new(user, "subscriber"), hello(false));
        assert!(world.watch(subscriber, "t"));
        let publishers = [0, 1, 2]
            .map(|it| world.log_in(it, &Credentials::new(user, &it.to_string()), hello(false)));
        (subscriber, publishers)
    });
    for publisher in subscribers.iter().flat_map(|it| it.1) {
        for _ in 0..RATE * SECS {
            world.send(publisher, Packet::Publish(Publish { topic: "t", ..Publish::default() }));
        }
    }
    let counts = |world: &World| subscribers.map(|it| world.visit(it.0).inbox.len());
    world.run_for(SECS as u64 * SECOND);
    let [limited, free] = counts(&world);
    // A burst is one second's worth, and each node may allow one before it hears of the others'.
    assert!((RATE * SECS..=RATE * (SECS + 3)).contains(&limited), "{limited} have passed");
    assert_eq!(free, 3 * RATE * SECS);

    let took = world.wait("a message is lost", |world| counts(world)[0] == free);
    let rate = (free - limited) as u64 * SECOND / took;
    assert!(rate <= RATE as u64 * 11 / 10, "the rest has passed at {rate} a second");
}

fn capped(seed: u64) -> World {
    with_quotas(seed, Quotas { max_connections: Some(MAX_CONNECTIONS as u64), ..Quotas::default() })
}

fn with_quotas(seed: u64, quotas: Quotas) -> World {
    let mut world = World::formed(seed, Layout { has_directory: true, ..Layout::of(3, 3) });
    world.insist(Change::PutTenant("acme".into(), quotas)).unwrap();
    world
}

fn guest(number: usize) -> Credentials {
    Credentials::new("guest@acme", &number.to_string())
}

fn open_visits(world: &World) -> Vec<usize> {
    (0..world.history.devices.visits.len()).filter(|it| world.visit(*it).is_open()).collect()
}
