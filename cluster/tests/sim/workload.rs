//! What the clients of a random run do.

use keelmq_protocol::QoS;

use crate::arrival::DELAYED;
use crate::backlogs::{GROUP, REPLAYS, random_policies};
use crate::label::Draft;
use crate::world::{Hello, World};
use crate::{SECOND, pick};

/// These keep a session that is subscribed to everything, so that no loss goes unseen. The second
/// stays away until the end, so its queue is on disk whenever its shard is copied.
const WITNESS: usize = 0;
pub const ABSENTEE: usize = 1;

const TOPICS: [&str; 4] = ["t/a", "t/a/x", "t/b", "u"];
const FILTERS: [&str; 9] = ["t/#", "t/+", "t/a", "+/+/0", "r/#", "r/#", "u", GROUP, GROUP];

pub struct Workload {
    /// One in this many messages is large, so that a copy has several pieces.
    large_one_in: u32,
}

impl Workload {
    pub fn begin(world: &mut World) -> Self {
        let policies = random_policies(&mut world.rng);
        world.configure(policies);
        let mut kinds = vec![true, true, true, false];
        kinds.extend((0..world.rng.usize(..3)).map(|_| world.rng.bool()));
        kinds.into_iter().for_each(|is_persistent| _ = world.add_client(is_persistent));
        world.gather();
        for client in [WITNESS, ABSENTEE] {
            world.subscribe(client, "#", Some(QoS::ExactlyOnce));
            world.subscribe(client, REPLAYS[0], Some(QoS::ExactlyOnce));
        }
        // So the group never ends, whoever else leaves it.
        world.subscribe(ABSENTEE, GROUP, Some(QoS::ExactlyOnce));
        for client in 2..world.clients.len() {
            if world.clients[client].is_persistent && world.rng.u32(..4) > 0 {
                let qos = pick(&mut world.rng, [QoS::AtLeastOnce, QoS::ExactlyOnce]);
                world.subscribe(client, GROUP, Some(qos));
                world.clients[client].is_frail = true;
            }
        }
        if world.rng.bool() {
            world.subscribe(WITNESS, GROUP, Some(QoS::AtLeastOnce));
        }
        world.gather();
        world.disconnect(ABSENTEE, true);
        Self { large_one_in: if world.rng.u32(..12) == 0 { 25 } else { u32::MAX } }
    }

    pub fn act(&self, world: &mut World) {
        let client = world.rng.usize(..world.clients.len());
        let is_accepted = world.clients[client].is_accepted();
        match world.rng.u32(..100) {
            _ if client == ABSENTEE => {}
            0..50 if world.clients[client].line.is_none() => self.connect(world, client),
            0..6 => self.connect(world, client),
            _ if !is_accepted => {}
            6..9 => {
                let discard_will = world.rng.bool();
                world.disconnect(client, discard_will);
            }
            9..13 => world.clients[client].deaf_until = world.now() + world.rng.u64(..SECOND),
            13..33 if client != WITNESS => subscribe(world, client),
            33 if world.clients[client].is_persistent => {
                let filter = pick(&mut world.rng, REPLAYS);
                world.subscribe(client, filter, Some(QoS::ExactlyOnce));
            }
            34..39 => {
                let topic = format!("$delayed/{}/{DELAYED}", pick(&mut world.rng, [0, 1, 2, 5]));
                let draft = Draft { topic, retain: false, ..self.draft(world, client) };
                world.publish(client, draft);
            }
            _ => {
                for _ in 0..pick(&mut world.rng, [1, 1, 4]) {
                    let draft = self.draft(world, client);
                    world.publish(client, draft);
                }
            }
        }
    }

    fn connect(&self, world: &mut World, client: usize) {
        let will = world.rng.bool().then(|| {
            let draft = Draft { topic: format!("r/{client}/0"), ..self.draft(world, client) };
            (draft, pick(&mut world.rng, [0, 0, 0, 2]))
        });
        let (node, is_hasty) = (world.rng.usize(..world.nodes.len()), world.rng.bool());
        world.connect(client, node, Hello { will, is_hasty });
    }

    /// Each client retains on topics of its own, where the order of its updates is promised.
    fn draft(&self, world: &mut World, client: usize) -> Draft {
        let rng = &mut world.rng;
        let (retain, qos) = (rng.u32(..3) == 0, QoS::from_u8(pick(rng, [0, 1, 1, 1, 2, 2, 2])));
        let topic =
            if retain { format!("r/{client}/{}", rng.u32(..2)) } else { pick(rng, TOPICS).into() };
        let payload_len = if rng.u32(..self.large_one_in) == 0 { rng.usize(1..300_000) } else { 9 };
        Draft { retain, payload_len, ..world.draft(&topic, qos.unwrap()) }
    }
}

fn subscribe(world: &mut World, client: usize) {
    let filter = pick(&mut world.rng, FILTERS);
    let qos = pick(&mut world.rng, [None, None, Some(QoS::AtLeastOnce), Some(QoS::ExactlyOnce)]);
    if world.clients[client].is_persistent || !filter.starts_with("$share/") {
        world.subscribe(client, filter, qos);
    }
}
