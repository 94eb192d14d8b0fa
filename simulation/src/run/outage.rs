//! Keeps a node down that holds the only replica of some shards, and tries the other shards.

use keelmq_protocol::QoS;
use keelmq_storage::ids::ShardId;

use crate::client::ConnectOptions;
use crate::history::Probe;
use crate::script::NEVER;
use crate::time::{MILLISECOND, SECOND, Time};
use crate::topics::UNWANTED;
use crate::workload::Workload;
use crate::world::World;

/// How long a client that needs only healthy shards may wait.
const PATIENCE: Time = 10 * SECOND;

/// The survivors must keep their leases, so they have to be a majority.
pub(super) fn is_possible(world: &World) -> bool {
    world.layout.replicas == 1 && world.in_service().count() >= 3
}

/// The cluster must be healthy. The node stays down.
pub(super) fn probe(world: &mut World, workload: &Workload) {
    let nodes = Vec::from_iter(world.in_service());
    let Some(&victim) = nodes.get(world.rng.usize(..nodes.len())).filter(|_| nodes.len() >= 3)
    else {
        return;
    };
    let leaders = Vec::from_iter(world.status(victim).shards.into_iter().map(|shard| shard.leader));
    tracing::warn!(node = victim, ms = world.now() / MILLISECOND, "FAULT: outage");
    act(world, workload, 30);
    world.nodes[victim].kill();
    // The wills of its clients, and what the others publish meanwhile, pile up for its shards.
    act(world, workload, 100);

    let survivors = Vec::from_iter(nodes.into_iter().filter(|node| *node != victim));
    for (shard, leader) in ShardId::all(world.layout.shards).zip(leaders) {
        if leader.is_some_and(|leader| leader != victim.to_string()) {
            let client = client_in(world, shard);
            let is_served = is_served(world, client, &survivors);
            world.history.probes.push(Probe { client, is_served });
        }
    }
}

fn act(world: &mut World, workload: &Workload, steps: usize) {
    for _ in 0..steps {
        workload.act(world);
        world.run_for(30 * MILLISECOND);
    }
}

fn client_in(world: &mut World, shard: ShardId) -> usize {
    while world.shard_of(world.clients.len()) != shard {
        world.add_client(0);
    }
    world.add_client(NEVER)
}

/// Whether it can log in and finish a QoS 2 publish.
fn is_served(world: &mut World, client: usize, survivors: &[usize]) -> bool {
    let mut draft = Some(world.draft(UNWANTED, QoS::ExactlyOnce));
    let served = world.run_until(PATIENCE, |world| {
        if world.clients[client].link.is_none() {
            let node = survivors[world.rng.usize(..survivors.len())];
            world.connect(client, node, ConnectOptions::default());
        }
        if let Some(draft) = draft.take_if(|_| world.clients[client].is_accepted()) {
            world.publish(client, draft);
        }
        world.clients[client].is_idle()
    });
    served.is_some()
}
