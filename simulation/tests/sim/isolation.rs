//! No sequence of packets from one tenant is visible to another.
//!
//! The clients of one side, the observed, go through a fixed script twice: alone, and amid random
//! packets from all other sides. They must get the same bytes both times, and the others none of theirs.

use fastrand::Rng;
use keelmq_protocol::{
    Connect, Disconnect, Packet, PacketId, Properties, Property, Publish, QoS, Reason, Unsubscribe,
    Version, Will,
};
use keelmq_simulation::checkers::CHECKERS;
use keelmq_simulation::device::{LAST_ID, POISON, hello};
use keelmq_simulation::history::{Credentials, Visit};
use keelmq_simulation::layout::Layout;
use keelmq_simulation::operator::{put_role, put_user};
use keelmq_simulation::random::{pick, seeds};
use keelmq_simulation::time::{MILLISECOND, SECOND};
use keelmq_simulation::topics::{DEAD, GROUP, REPLAYS, STREAM, STREAM_FILTER, TENANTS};
use keelmq_simulation::world::World;
use keelmq_storage::policy::{Policies, QueuePolicy, StreamPolicy};

/// A tenant, or `None` for the clients outside.
type Side = Option<&'static str>;

const SIDES: [Side; 3] = [Some(TENANTS[0]), Some(TENANTS[1]), None];

/// It is in the payloads and the user name of the observed.
const SECRET: &str = "observed";

/// The observed use each for the client with that job, and the others try them all.
const CLIENT_IDS: [&str; 7] = ["live", "away", "worker", "reader", "events", "sender", "late"];

/// The first byte of that packet.
const SUBACK: u8 = 0x90;

const PACKETS_PER_STEP: usize = 20;

#[test]
fn no_sequence_of_packets_from_one_side_is_visible_to_another() {
    let mut got_by_others = 0;
    for seed in seeds(9) {
        let observed = SIDES[seed as usize % SIDES.len()];
        let layout = layout(if seed / 3 % 3 == 2 { 3 } else { 1 });
        let (alone, amid) =
            (Scene::play(&layout, observed, None), Scene::play(&layout, observed, Some(seed)));
        alone.assert_all_ways_are_used();
        assert_eq!(amid.bytes_of_observed(), alone.bytes_of_observed(), "{observed:?} sees others");

        let visits = amid.world.history.devices.visits.iter();
        for visit in visits.filter(|it| it.credentials.tenant() != observed) {
            let leak = visit
                .frames
                .iter()
                .map(|it| it.escape_ascii().to_string())
                .find(|it| it.contains(SECRET));
            assert_eq!(leak, None, "{:?} sees {observed:?}", visit.credentials);
            got_by_others += visit.inbox.len();
        }
        // The other two sides must not see each other either.
        for (name, check) in
            CHECKERS.iter().filter(|it| ["isolation", "tenants' client ids"].contains(&it.0))
        {
            assert_eq!(check(&amid.world.history), Ok(()), "{name}");
        }
    }
    assert!(got_by_others > 0, "the random packets have no effect even on their own side");
}

struct Scene {
    world: World,
    observed: Side,
    /// The visits of the observed.
    visits: Vec<usize>,
    others: Option<Others>,
}

/// The clients of all other sides.
struct Others {
    rng: Rng,
    observed: Side,
    visits: Vec<usize>,
}

impl Scene {
    /// Each step is over before the next begins, so the order of what a client gets is certain.
    fn play(layout: &Layout, observed: Side, seed: Option<u64>) -> Self {
        let mut world = World::formed(0, layout.clone());
        add_users(&mut world);
        let others =
            seed.map(|seed| Others { rng: Rng::with_seed(seed), observed, visits: Vec::new() });
        let mut scene = Self { world, observed, visits: Vec::new(), others };

        scene.subscriber("events", "$SYS/events/#");
        let away = scene.subscriber("away", "t/#");
        scene.step(|world| world.hang_up(away));
        scene.subscriber("live", "#");
        scene.subscriber("worker", GROUP);
        let will = Will { retain: true, ..will("r/will", b"observed will") };
        let sender = scene.connect("sender", Connect { will: Some(will), ..hello(false) });
        let topics = ["t/a", "r/kept", "$delayed/1/t/a", "t/b", "$unwanted", "t/a"];
        for (id, topic) in (1..).zip(topics) {
            let payload = format!("{SECRET} {id} {}", if topic == "t/b" { POISON } else { "" });
            let (qos, id) = (QoS::from_u8(1 + id as u8 % 2).unwrap(), PacketId::new(id));
            let (retain, payload) = (topic.starts_with("r/"), payload.as_bytes());
            let publish = Publish { qos, id, retain, topic, payload, ..Publish::default() };
            scene.step(|world| world.send(sender, Packet::Publish(publish)));
        }
        scene.step(|world| world.hang_up(sender));
        scene.subscriber("reader", REPLAYS[0]);
        scene.subscriber("late", "#");
        scene.connect("away", hello(true));
        scene.step(|_| {});
        scene
    }

    fn subscriber(&mut self, client_id: &str, filter: &str) -> usize {
        let visit =
            self.connect(client_id, Connect { topic_alias_maximum: Some(2), ..hello(true) });
        self.step(|world| world.send_subscribe(visit, filter, QoS::AtLeastOnce));
        visit
    }

    fn connect(&mut self, client_id: &str, connect: Connect<'_>) -> usize {
        let credentials = Credentials::new(&user(SECRET, self.observed), client_id);
        let node = self.visits.len() % self.world.nodes.len();
        let visit = self.step(|world| world.dial(node, &credentials, connect));
        self.visits.push(visit);
        visit
    }

    /// The others act before it, and while it is under way.
    fn step<T>(&mut self, action: impl FnOnce(&mut World) -> T) -> T {
        self.let_others_act();
        let outcome = action(&mut self.world);
        self.let_others_act();
        // Long enough for a delayed message.
        self.world.run_for(3 * SECOND / 2);
        outcome
    }

    fn let_others_act(&mut self) {
        let Some(others) = &mut self.others else { return };
        for _ in 0..PACKETS_PER_STEP / 2 {
            others.act(&mut self.world);
            self.world.run_for(pick(&mut others.rng, [0, 1, 20]) * MILLISECOND);
        }
    }

    /// Whether each connection is closed, and its packets without the times in events.
    fn bytes_of_observed(&self) -> Vec<(bool, Vec<String>)> {
        let without_time = |frame: &Vec<u8>| {
            let text = frame.escape_ascii().to_string();
            match text.split_once(r#"\"time\":\""#) {
                Some((before, time)) => [before, time.split_once('Z').unwrap().1].concat(),
                None => text,
            }
        };
        let visits = self.visits.iter().map(|it| self.world.visit(*it));
        let describe = |visit: &Visit| {
            let mut frames = visit.frames.clone();
            // Chance decides whether the first messages of a subscription come before its SUBACK.
            frames.sort_by_key(|frame| frame[0] == SUBACK);
            (visit.is_closed, frames.iter().map(without_time).collect())
        };
        visits.map(describe).collect()
    }

    /// Two runs in which nothing arrived would be equal too.
    fn assert_all_ways_are_used(&self) {
        let topics = |index: usize| {
            Vec::from_iter(self.world.visit(self.visits[index]).inbox.iter().map(|it| &*it.topic))
        };
        assert_eq!(topics(0).len(), 9, "seven connects and two disconnects: {:?}", topics(0));
        assert_eq!(topics(2), ["t/a", "r/kept", "t/a", "t/b", "dead/t/b", "t/a", "r/will"]);
        assert_eq!(topics(3), ["t/a", "r/kept", "t/a", "t/b", "t/a", "r/will"]);
        assert_eq!(topics(5), ["t/a", "t/a", "t/b", "t/a"], "the replay");
        assert_eq!(topics(6).len(), 2, "the retained messages: {:?}", topics(6));
        assert_eq!(topics(7), topics(5), "the queue");
    }
}

impl Others {
    fn act(&mut self, world: &mut World) {
        self.visits.retain(|it| !world.visit(*it).is_closed);
        if self.visits.len() < 3 || self.rng.u32(..10) == 0 {
            return self.connect(world);
        }
        let visit = self.visits[self.rng.usize(..self.visits.len())];
        match self.rng.u32(..30) {
            0 => world.hang_up(visit),
            1 => {
                let disconnect = Disconnect {
                    reason: Reason::DisconnectWithWillMessage,
                    ..Disconnect::default()
                };
                world.send(visit, Packet::Disconnect(disconnect));
            }
            2 | 3 => {
                let (id, filter) = (LAST_ID, self.filter());
                world.send(visit, Packet::Unsubscribe(Unsubscribe { id, filters: vec![&filter] }));
            }
            4..16 => {
                let (filter, qos) = (self.filter(), self.qos());
                world.send_subscribe(visit, &filter, qos);
            }
            _ => self.publish(world, visit),
        }
    }

    fn connect(&mut self, world: &mut World) {
        let sides = Vec::from_iter(SIDES.into_iter().filter(|it| *it != self.observed));
        let side = sides[self.rng.usize(..sides.len())];
        let is_stored = side.is_some() && self.rng.bool();
        let local_id = pick(&mut self.rng, CLIENT_IDS);
        let client_id =
            if self.rng.u32(..4) == 0 { self.disguise(local_id) } else { local_id.into() };
        let credentials =
            Credentials::new(&user(if is_stored { "device" } else { "guest" }, side), &client_id);
        let (topic, payload) =
            (self.topic(), format!("will {}", world.history.devices.posts.len()));
        let will =
            Will { qos: self.qos(), retain: self.rng.bool(), ..will(&topic, payload.as_bytes()) };
        let connect = Connect {
            version: pick(&mut self.rng, [Version::V5, Version::V5, Version::V311]),
            will: self.rng.bool().then_some(will),
            topic_alias_maximum: Some(self.rng.u16(..3)),
            ..hello(self.rng.bool())
        };
        let node = self.rng.usize(..world.nodes.len());
        self.visits.push(world.dial(node, &credentials, connect));
    }

    fn publish(&mut self, world: &mut World, visit: usize) {
        let (number, qos) = (world.history.devices.posts.len() + 1, self.qos());
        let payload = format!("post {number} {}", pick(&mut self.rng, ["", POISON]));
        let (topic, response_topic) = (self.topic(), self.disguise("t/a"));
        let publish = Publish {
            qos,
            id: PacketId::new(number as u16).filter(|_| qos > QoS::AtMostOnce),
            retain: self.rng.u32(..3) == 0,
            topic: &topic,
            alias: (self.rng.u32(..4) == 0).then_some(1),
            properties: Properties::build([Property::ResponseTopic(&response_topic)]).unwrap(),
            // An empty one clears what is retained.
            payload: if self.rng.u32(..6) == 0 { b"" } else { payload.as_bytes() },
            ..Publish::default()
        };
        world.send(visit, Packet::Publish(publish.clone()));
        if publish.alias.is_some() && world.visit(visit).version == Version::V5 {
            let (id, payload) = (PacketId::new(!(number as u16)), format!("aliased {number}"));
            let (qos, payload) = (QoS::AtLeastOnce, payload.as_bytes());
            world.send(visit, Packet::Publish(Publish { qos, id, topic: "", payload, ..publish }));
        }
    }

    fn topic(&mut self) -> String {
        let topics = ["t/a", "t/a", "t/b", "r/kept", "r/will", "dead/t/b", "$SYS/events/connected"];
        let topic = pick(&mut self.rng, topics);
        let topic = if self.rng.bool() { self.disguise(topic) } else { topic.into() };
        pick(&mut self.rng, ["", "", "", "$delayed/0/", "$delayed/1/"]).to_owned() + &topic
    }

    fn filter(&mut self) -> String {
        let patterns = ["#", "#", "t/#", "+/#", "+/+/#", "+/+/t/a", "$unwanted", "$SYS/events/#"];
        let pattern = pick(&mut self.rng, patterns);
        let pattern = match self.rng.u32(..8) {
            0..3 => self.disguise(pattern),
            3 => pick(&mut self.rng, ["$tenant/#", "$tenant/+/#", "$tenant/+/$SYS/#"]).into(),
            _ => pattern.into(),
        };
        let foreign_group = format!("$share/$tenant:{}:g/", self.tenant());
        let backlogs = ["$share/g/", "$queue/", &foreign_group, "$replay/earliest/", "$replay/"];
        let nested = ["$share/g/$replay/earliest/", "$replay/1h/$replay/1h/", "$share/g/$share/g/"];
        let prefix = match self.rng.u32(..10) {
            0..5 => pick(&mut self.rng, backlogs),
            5 => pick(&mut self.rng, nested),
            _ => "",
        };
        [prefix, &pattern].concat()
    }

    /// A name that could be taken for `local` on another side.
    fn disguise(&mut self, local: &str) -> String {
        let tenant = self.tenant();
        match self.rng.u32(..10) {
            0 => format!("../{tenant}/{local}"),
            1 => format!("/{local}"),
            2 => format!("{tenant}/{local}"),
            3 => format!("$tenant//{local}"),
            4 => format!("$tenant/{tenant}/$tenant/{tenant}/{local}"),
            _ => format!("$tenant/{tenant}/{local}"),
        }
    }

    fn tenant(&mut self) -> &'static str {
        self.observed.unwrap_or_else(|| pick(&mut self.rng, TENANTS))
    }

    fn qos(&mut self) -> QoS {
        QoS::from_u8(self.rng.u8(..3)).unwrap()
    }
}

/// The clients outside have the group and the stream that each tenant has.
fn layout(nodes: u8) -> Layout {
    let queue =
        QueuePolicy { group: "g".into(), dead_letter: Some(DEAD.into()), ..QueuePolicy::default() };
    let (name, pattern) = (STREAM.into(), STREAM_FILTER.into());
    let streams = vec![StreamPolicy { name, pattern, retention: Default::default() }];
    let policies = Policies { queues: vec![queue], streams }.into();
    Layout { has_directory: true, policies, ..Layout::of(nodes, 1) }
}

/// Outside a tenant, this role would grant all that the tenants have.
fn add_users(world: &mut World) {
    let all = ["#", "$SYS/#", "$tenant/#", "$tenant/+/$SYS/#"];
    world.insist(put_role("all", &all, &all)).unwrap();
    for tenant in TENANTS {
        let credentials = Credentials::new(&user("device", Some(tenant)), "");
        world.insist(put_user(&credentials, &["all"])).unwrap();
    }
    world.run_for(SECOND);
}

fn user(name: &str, side: Side) -> String {
    side.map_or(name.into(), |tenant| format!("{name}@{tenant}"))
}

fn will<'a>(topic: &'a str, payload: &'a [u8]) -> Will<'a> {
    let (qos, properties) = (QoS::AtLeastOnce, Properties::default());
    Will { topic, payload, qos, retain: false, delay_secs: 0, expiry_secs: None, properties }
}
