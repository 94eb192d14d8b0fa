//! What has to happen once the faults have stopped.

use keelmq_protocol::QoS;
use keelmq_storage::request::Request;

use crate::client::ConnectOptions;
use crate::faults::Faults;
use crate::history::{Audit, Draft, Leftovers};
use crate::time::{SECOND, Time};
use crate::workload::{ABSENTEE, WITNESS};
use crate::world::World;
use crate::{audit, checkers};

/// The store removes what has expired within this time.
const HOUSEKEEPING: Time = 10 * SECOND;

/// For a scripted test: ends all faults, and asks for progress and for every guarantee.
pub fn conclude(mut world: World) {
    Faults::default().end(&mut world);
    finish(&mut world);
    assert_eq!(checkers::violations(&world.history), []);
}

/// Every client is served and drains its queue, and all nodes come to agree. It ends with an audit.
pub fn finish(world: &mut World) {
    world.clients.iter_mut().for_each(|it| (it.deaf_until, it.is_frail) = (0, false));
    let all = known_clients(world);
    let present = Vec::from_iter(all.iter().copied().filter(|client| *client != ABSENTEE));
    world.gather(&present);
    world.run_for(last_timer(world).saturating_sub(world.now()));
    for &client in &present {
        if !world.clients[client].is_upstream {
            let draft = world.draft("t/a", QoS::ExactlyOnce);
            world.publish(client, draft);
        }
    }
    world.gather(&present);
    await_rest(world);
    // A member that was overdue with a job may be closed only now.
    let audit = loop {
        world.gather(&all);
        await_rest(world);
        world.clients.iter_mut().for_each(|client| client.ping(&mut world.history));
        let (arrivals, audit) = (world.history.arrivals.len(), take_audit(world));
        world.run_for(SECOND / 10);
        if all.iter().all(|it| world.clients[*it].is_idle())
            && world.history.arrivals.len() == arrivals
        {
            break audit;
        }
    };
    world.history.audits.push(audit);
}

/// Ends every session and clears every retained message, and notes what is left. The history that
/// the checkers get is otherwise that from before.
pub fn remove_everything(world: &mut World) {
    world.run_for(HOUSEKEEPING);
    let (history, when_drained) = (world.history.clone(), audit::families_in_use(world));
    let all = known_clients(world);
    for &client in &all {
        world.clients[client].expiry_secs = 0;
        world.connect_anywhere(client, ConnectOptions::default());
    }
    world.gather(&all);
    while let Some(retained) = take_audit(world).retained.pop() {
        let clear = Draft {
            retain: true,
            payload_len: 0,
            ..world.draft(&retained.topic, QoS::AtLeastOnce)
        };
        world.publish(WITNESS, clear);
        world.gather(&all);
    }
    all.iter().for_each(|client| world.disconnect(*client, true));
    world.run_for(HOUSEKEEPING);
    let node = world.in_service().next().expect("a node is left");
    let leftovers = Leftovers {
        when_drained,
        when_ended: audit::families_in_use(world),
        totals: audit::call(world, node, Request::ReadTotals).expect("all shards are up"),
        routes: world.nodes[node].process.as_ref().map_or(0, |it| it.stored_routes().len()),
    };
    world.history = history;
    world.history.leftovers = Some(leftovers);
}

/// Those that have ever connected. Others only fill places, to give a client a certain shard.
fn known_clients(world: &World) -> Vec<usize> {
    let is_known = |client: &usize| world.history.connections.iter().any(|it| it.client == *client);
    (0..world.clients.len()).filter(is_known).collect()
}

/// When the last delayed message has been published, and the last expired one has been removed.
fn last_timer(world: &World) -> Time {
    let with_drift = |secs: u32| u64::from(secs) * SECOND * 6 / 5;
    let drafts = || world.history.publishes.iter().map(|publish| &publish.draft);
    let wills =
        || world.history.connections.iter().filter_map(|connection| connection.will.as_ref());
    // An unacknowledged one is resent, and its time then starts anew.
    let delay = drafts().chain(wills()).filter_map(|it| it.delay_secs).max().map_or(0, with_drift);
    let expiry = drafts().chain(wills()).filter_map(|it| it.expiry_secs).max().map(with_drift);
    world.now() + delay + expiry.map_or(0, |expiry| expiry + HOUSEKEEPING)
}

fn take_audit(world: &mut World) -> Audit {
    let mut audit = None;
    world.wait("an audit gets no answer", |world| {
        audit = audit::take(world);
        audit.is_some()
    });
    audit.unwrap_or_default()
}

/// Waits until no client has received anything for a while, and the nodes agree.
fn await_rest(world: &mut World) {
    // With a window of one on slow links, the absentee's backlog alone can take minutes.
    let (mut deadline, last_delivery) = (world.now() + 60 * SECOND, world.now() + 300 * SECOND);
    // A bridge may have to notice a dead link, and then wait for its next attempt.
    let quiet_time = if world.layout.has_bridge { 5 * SECOND } else { SECOND / 2 };
    loop {
        let before = world.history.arrivals.len();
        world.run_for(quiet_time);
        let is_busy = world.history.arrivals.len() > before;
        if is_busy && world.now() < last_delivery {
            deadline = deadline.max(world.now() + 2 * quiet_time);
        }
        // A drain that was ordered just before the faults ended may finish only now.
        for node in Vec::from_iter(world.in_service().filter(|node| world.status(*node).has_left)) {
            world.nodes[node].kill();
            world.nodes[node].is_retired = true;
        }
        let agreed = match is_busy || !world.is_healthy() {
            true => Err("the cluster does not come to rest".into()),
            false => audit::compare_nodes(world),
        };
        match agreed {
            Ok(()) => return,
            Err(why) if world.now() > deadline => world.give_up(&why),
            Err(_) => {}
        }
    }
}
