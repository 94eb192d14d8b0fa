//! What the clients of a random run do.

use std::time::Duration;

use fastrand::Rng;
use keelmq_protocol::{QoS, SubscriptionOptions};
use keelmq_session::link::State;
use keelmq_storage::policy::{Dispatch, Policies, QueuePolicy, Retention, StreamPolicy};

use crate::client::{ConnectOptions, Intrusion};
use crate::history::Draft;
use crate::random::pick;
use crate::script::NEVER;
use crate::time::SECOND;
use crate::topics::{
    BRIDGED_IN, BRIDGED_OUT, DEAD, DELAYED, GROUP, REPLAYS, STREAM, STREAM_FILTER,
};
use crate::world::World;

/// These two keep a session that is subscribed to everything, so that no loss goes unseen. The
/// second stays away until the end, so its queue is on disk whenever its shard is sent to a node.
pub const WITNESS: usize = 0;
pub const ABSENTEE: usize = 1;

const TOPICS: [&str; 4] = ["t/a", "t/a/x", "t/b", "u"];
const FILTERS: [&str; 10] = ["#", "t/#", "t/+", "t/a", "+/+/0", "r/#", "r/#", "u", GROUP, GROUP];

/// Message expiry and quotas make a broker drop messages by design. A run has either those or the
/// features whose checkers account for every message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    /// Work queues with policies, dead letters, a stream, delays, and perhaps a bridge.
    Queues,
    /// Quotas, and messages and sessions that expire or are wiped.
    Limits,
}

pub struct Workload {
    mix: Mix,
    /// The clients that act. Those that are added later only probe.
    clients: usize,
    /// One in this many messages is large, so that checkpoints come early and snapshots are long.
    large_one_in: u32,
}

impl Workload {
    /// Adds the clients, and gives them their first subscriptions.
    pub fn begin(world: &mut World, mix: Mix) -> Self {
        let expiries = if mix == Mix::Limits { [0, 3, 10, NEVER] } else { [0, 0, NEVER, NEVER] };
        let others =
            Vec::from_iter((0..world.rng.usize(..4)).map(|_| pick(&mut world.rng, expiries)));
        [NEVER, NEVER, NEVER, 0].into_iter().chain(others).for_each(|it| _ = world.add_client(it));
        if world.layout.has_bridge {
            let client = world.add_client(NEVER);
            world.clients[client].is_upstream = true;
        }
        let large_one_in = if world.rng.u32(..12) == 0 { 25 } else { u32::MAX };
        let workload = Self { mix, clients: world.clients.len(), large_one_in };
        workload.subscribe_first(world);
        workload
    }

    /// Gives the witnesses and the group's first members their subscriptions, and sends the absentee
    /// away. It also serves to go on after a repair.
    pub fn subscribe_first(&self, world: &mut World) {
        let all = Vec::from_iter(0..self.clients);
        world.wait("a stream or the bridge does not start", |world| is_configured(world));
        world.gather(&all);
        let wishes = self.first_subscriptions(world);
        // A node may lose its lease just after the faults have ended, and its clients their SUBACKs.
        for (client, filter, qos) in wishes {
            loop {
                world.subscribe(client, filter, Some(qos));
                let sent = world.history.subscriptions.len() - 1;
                world.gather(&[client]);
                if world.history.subscriptions[sent].acked.is_some() {
                    break;
                }
            }
        }
        world.disconnect(ABSENTEE, true);
    }

    /// One client does one thing.
    pub fn act(&self, world: &mut World) {
        let client = world.rng.usize(..self.clients);
        let is_witness = client == WITNESS || world.clients[client].is_upstream;
        match world.rng.u32(..100) {
            _ if client == ABSENTEE => {}
            0..50 if world.clients[client].link.is_none() => self.connect(world, client),
            0..6 => self.connect(world, client),
            _ if !world.clients[client].is_accepted() => {}
            6..9 => {
                let discard_will = world.rng.bool();
                world.disconnect(client, discard_will);
            }
            9..13 => world.clients[client].deaf_until = world.now() + world.rng.u64(..SECOND),
            13..33 if !is_witness => self.subscribe(world, client),
            33..43 => world.clients[client].ping(&mut world.history),
            43 if world.layout.has_passwords && !world.clients[client].is_upstream => {
                // Only a session that exists belongs to a user.
                let intrusion =
                    if is_witness { Intrusion::OtherUser } else { Intrusion::WrongPassword };
                let (intrusion, clean_start_with_expiry) = (Some(intrusion), Some(0));
                let options =
                    ConnectOptions { intrusion, clean_start_with_expiry, ..Default::default() };
                world.connect_anywhere(client, options);
            }
            44..50 if self.mix == Mix::Queues && !world.clients[client].is_upstream => {
                self.use_queues(world, client);
            }
            _ => {
                for _ in 0..pick(&mut world.rng, [1, 1, 4]) {
                    let draft = self.draft(world, client);
                    world.publish(client, draft);
                }
            }
        }
    }

    fn first_subscriptions(&self, world: &mut World) -> Vec<(usize, &'static str, QoS)> {
        let exactly_once = |client, filter| (client, filter, QoS::ExactlyOnce);
        // With the absentee in it, the group never ends, whoever else leaves.
        let mut wishes = vec![exactly_once(WITNESS, "#"), exactly_once(ABSENTEE, GROUP)];
        // Under a quota the absentee's full queue would have every publish refused or counted.
        if self.mix == Mix::Limits {
            wishes.push(exactly_once(ABSENTEE, "t/b"));
        } else {
            wishes.push(exactly_once(ABSENTEE, "#"));
            wishes.extend([WITNESS, ABSENTEE].map(|client| exactly_once(client, REPLAYS[0])));
        }
        if world.rng.bool() {
            wishes.push((WITNESS, GROUP, QoS::AtLeastOnce));
        }
        for (client, it) in world.clients.iter_mut().enumerate().take(self.clients).skip(2) {
            if it.is_upstream {
                wishes.push(exactly_once(client, "#"));
            } else if it.expiry_secs > 0 && world.rng.u32(..4) > 0 {
                wishes.push((
                    client,
                    GROUP,
                    pick(&mut world.rng, [QoS::AtLeastOnce, QoS::ExactlyOnce]),
                ));
                it.is_frail = true;
            }
        }
        wishes
    }

    fn connect(&self, world: &mut World, client: usize) {
        let mut options = ConnectOptions::default();
        if world.rng.bool() && !world.clients[client].is_upstream {
            let (topic, delay_secs) =
                (format!("r/{client}/0"), Some(pick(&mut world.rng, [0, 0, 2, 5])));
            let draft = self.draft(world, client);
            let payload_len = draft.payload_len.min(u16::MAX.into());
            options.will = Some(Draft { topic, delay_secs, payload_len, ..draft });
        }
        let expiry_secs = world.clients[client].expiry_secs;
        if self.mix == Mix::Limits && client != WITNESS && world.rng.u32(..8) == 0 {
            options.clean_start_with_expiry = Some(pick(&mut world.rng, [0, expiry_secs]));
        }
        if options.clean_start_with_expiry.unwrap_or(expiry_secs) > 0 {
            options.window = Some(pick(&mut world.rng, [1, 4, 64, 64]));
        }
        world.connect_anywhere(client, options);
    }

    fn subscribe(&self, world: &mut World, client: usize) {
        let rng = &mut world.rng;
        let (filter, is_limited) = (pick(rng, FILTERS), self.mix == Mix::Limits);
        let lowest = u8::from(!is_limited || filter == GROUP);
        let qos = QoS::from_u8(pick(rng, [lowest, 1, 1, 2, 2, 2])).expect("it is under 3");
        let no_local = is_limited && filter != GROUP && rng.u32(..5) == 0;
        let options = SubscriptionOptions { qos, no_local, ..Default::default() };
        let options = (rng.u32(..5) > 1).then_some(options);
        if filter != GROUP || has_stored_session(world, client) {
            world.clients[client].subscribe(filter, options, &mut world.history);
        }
    }

    fn use_queues(&self, world: &mut World, client: usize) {
        if world.rng.u32(..6) == 0 && has_stored_session(world, client) {
            let filter = pick(&mut world.rng, REPLAYS);
            return world.subscribe(client, filter, Some(QoS::ExactlyOnce));
        }
        let (topic, delay_secs) = (DELAYED.into(), Some(pick(&mut world.rng, [0, 1, 2, 5])));
        let draft = Draft { topic, delay_secs, retain: false, ..self.draft(world, client) };
        world.publish(client, draft);
    }

    fn draft(&self, world: &mut World, client: usize) -> Draft {
        // Below QoS 2 a bridge may repeat a message, which no other path does.
        if world.clients[client].is_upstream {
            return world.draft(BRIDGED_IN, QoS::ExactlyOnce);
        }
        if world.layout.has_bridge && has_stored_session(world, client) && world.rng.u32(..4) == 0 {
            return world.draft(BRIDGED_OUT, QoS::ExactlyOnce);
        }
        let (rng, is_limited) = (&mut world.rng, self.mix == Mix::Limits);
        let qos = QoS::from_u8(pick(rng, [0, 1, 1, 1, 2, 2, 2])).expect("it is under 3");
        // Each client retains on topics of its own, where the order of its updates is promised.
        let (retain, own_topic) = (rng.u32(..3) == 0, format!("r/{client}/{}", rng.u32(..2)));
        // A reader is told of a gap on its next message, and at QoS 0 that message may be lost.
        let has_gaps =
            world.layout.policies.streams.iter().any(|it| it.retention != Retention::default());
        let topic = if qos == QoS::AtMostOnce && has_gaps { "u" } else { pick(rng, TOPICS) };
        let expiry_secs = (is_limited && rng.u32(..6) == 0).then(|| pick(rng, [1, 3, 5]));
        let payload_len = match rng.u32(..self.large_one_in) {
            0 => rng.usize(1..300_000),
            _ if is_limited => pick(rng, [0, 9, 9, 40, 2500]),
            _ => 9,
        };
        let draft = world.draft(if retain { &own_topic } else { topic }, qos);
        Draft { retain, expiry_secs, payload_len, ..draft }
    }
}

/// The policies of the group and the stream, for [`Mix::Queues`].
pub fn random_policies(rng: &mut Rng) -> Policies {
    let queue = QueuePolicy {
        group: "g".into(),
        dispatch: pick(rng, [Dispatch::Spread, Dispatch::Sticky, Dispatch::Single]),
        max_deliveries: pick(rng, [None, Some(1), Some(2), Some(3)]),
        ack_timeout: pick(rng, [None, None, Some(Duration::from_secs(1))]),
        dead_letter: Some(DEAD.into()),
        keep_dead_letters: Retention { max_age: None, max_bytes: Some(500) },
    };
    let retention = match rng.u32(..4) {
        0 => Retention { max_age: None, max_bytes: Some(400) },
        _ => Retention::default(),
    };
    Policies {
        queues: Vec::from_iter((rng.u32(..6) > 0).then_some(queue)),
        streams: vec![StreamPolicy {
            name: STREAM.into(),
            pattern: STREAM_FILTER.into(),
            retention,
        }],
    }
}

/// Whether every node has a route to the stream, and the bridge has subscribed on the upstream.
fn is_configured(world: &World) -> bool {
    let processes = || world.in_service().filter_map(|node| world.nodes[node].process.as_ref());
    let mut bridges = processes().filter_map(|process| process.bridge.as_ref());
    let is_linked = bridges.any(|bridge| matches!(bridge.report().state, State::Connected(_)));
    let has_stream = world.layout.policies.streams.is_empty()
        || processes().all(|process| process.shared.has_stream(STREAM, STREAM_FILTER));
    has_stream && is_linked == world.layout.has_bridge
}

fn has_stored_session(world: &World, client: usize) -> bool {
    let link = world.clients[client].link.as_ref();
    link.is_some_and(|link| world.history.connections[link.connection].session().is_some())
}
