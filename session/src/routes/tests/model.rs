//! Random changes, made to the routes and to plain lists that are searched from end to end.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use keelmq_protocol::{Filter, Lift, QoS, SubscriptionOptions, Terms, matches};
use keelmq_storage::cluster::{Demand, Recipient, Route};
use keelmq_storage::ids::{ConnectionId, Incarnation, QueueKey, ShardId, ShardSet};
use keelmq_storage::route::{Queues, RouteChange};

use super::{Headers, Recipients, Routes, SharedRoutes, Subscriber, Transaction, someone};

const PATTERNS: &[&str] =
    &["#", "/#", "+", "+/#", "+/b", "a", "a/#", "a/+", "a/b", "a/b/#", "a/+/c", "$SYS/#"];
const TOPICS: &[&str] = &["a", "b", "/", "a/", "a/b", "a/b/c", "x/b", "$SYS", "$SYS/b"];

/// Odd connections have persistent sessions.
const CONNECTIONS: u64 = 4;

/// The members of the group on `PATTERNS[n]` are the connections from `MEMBERS * (n + 1)`.
const MEMBERS: u64 = 100;

#[derive(Default)]
struct Model {
    subscriptions: BTreeMap<(&'static str, u64), QoS>,
    members: BTreeSet<(&'static str, u64)>,
    shards: BTreeMap<(&'static str, ShardId), Lift>,
    /// Whether the node takes all messages.
    nodes: BTreeMap<(&'static str, Incarnation), bool>,
}

/// What another node has been told, by pattern and member.
type Told = BTreeMap<(Box<str>, Option<u64>), Demand>;

fn put<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    map.remove(&key);
    map.extend(value.map(|value| (key, value)));
}

fn matching<'a, K: Copy, V: Copy>(
    map: &'a BTreeMap<(&str, K), V>,
    topic: &'a str,
) -> impl Iterator<Item = (K, V)> {
    let matching = map.iter().filter(|((pattern, _), _)| matches(pattern, topic));
    matching.map(|((_, key), value)| (*key, *value))
}

impl Model {
    fn change(&mut self, routes: &mut Transaction<'_>, rng: &mut Rng, percent_added: u8) {
        let index = rng.usize(..PATTERNS.len());
        let (pattern, is_added) = (PATTERNS[index], rng.u8(..100) < percent_added);
        let mut subscribe = |group, id, is_persistent: bool, qos: Option<QoS>| {
            let key = || serde_json::from_str::<QueueKey>(r#"{"shard":0,"id":0}"#).unwrap();
            let (connection, session) = (ConnectionId(id), is_persistent.then(key));
            let options = qos.map(|qos| SubscriptionOptions { qos, ..Default::default() });
            let terms = options.map(|options| Terms { options, ..Terms::default() });
            let subscriber = Subscriber { node: None, connection, session };
            routes.set(Filter { group, pattern }, subscriber, &someone(), terms);
        };
        match rng.u8(..5) {
            0 | 1 => {
                let id = rng.u64(..CONNECTIONS);
                let qos = rng.choice([QoS::AtMostOnce, QoS::AtLeastOnce]).filter(|_| is_added);
                subscribe(None, id, id % 2 == 1, qos);
                put(&mut self.subscriptions, (pattern, id), qos);
            }
            2 => {
                let id = MEMBERS * (index as u64 + 1) + rng.u64(..3);
                subscribe(Some("group"), id, false, is_added.then_some(QoS::AtMostOnce));
                self.members.remove(&(pattern, id));
                self.members.extend(is_added.then_some((pattern, id)));
            }
            3 => {
                let shard = ShardId(rng.u8(..2));
                let wanted = rng.choice([Lift::Never, Lift::All]).filter(|_| is_added);
                let queues = wanted.map(|lift| Queues::new(lift, rng.u32(1..20)));
                routes.apply(RouteChange::Shard { pattern, shard, wanted: queues });
                put(&mut self.shards, (pattern, shard), wanted);
            }
            _ => {
                let (node, takes_all) = (Incarnation(rng.u64(1..3)), is_added.then(|| rng.bool()));
                let demand =
                    takes_all.map(|all| if all { Demand::All } else { Demand::AtMostOnce });
                let route = Route { pattern: pattern.into(), member: None };
                routes.set_remote(node, &route, demand.as_ref());
                put(&mut self.nodes, (pattern, node), takes_all);
            }
        }
    }

    fn check_find(&self, routes: &Routes, topic: &str, qos: QoS) {
        let mut recipients = Recipients::default();
        let targets =
            routes.find(Headers { topic, qos, retain: false, sender: None }, &mut recipients);
        let (picked, direct): (Vec<_>, Vec<_>) = recipients
            .list
            .iter()
            .map(|(id, grant)| (id.0, grant.qos))
            .partition(|it| it.0 >= MEMBERS);

        let mut granted = BTreeMap::new();
        for (id, asked) in matching(&self.subscriptions, topic) {
            let granted = granted.entry(id).or_insert(QoS::AtMostOnce);
            *granted = asked.min(qos).max(*granted);
        }
        granted.retain(|id, qos| id % 2 == 0 || *qos == QoS::AtMostOnce);
        assert_eq!(direct, Vec::from_iter(granted), "{topic}");

        let members = self.members.iter().filter(|(pattern, _)| matches(pattern, topic));
        let members: BTreeSet<_> = members.map(|(_, id)| *id).collect();
        let groups: BTreeSet<_> = members.iter().map(|id| id / MEMBERS).collect();
        assert!(picked.iter().all(|(id, _)| members.contains(id)), "{topic}");
        assert_eq!(picked.len(), groups.len(), "{topic}");
        assert_eq!(BTreeSet::from_iter(picked.iter().map(|(id, _)| id / MEMBERS)), groups);

        let is_stored = qos > QoS::AtMostOnce;
        let shards = matching(&self.shards, topic).filter(|it| is_stored || it.1 == Lift::All);
        assert_eq!(targets.shards, ShardSet::from_iter(shards.map(|it| it.0)), "{topic}");
        let nodes = matching(&self.nodes, topic).filter(|(_, all)| *all || !is_stored);
        let relays = BTreeSet::from_iter(targets.relays.iter().map(|relay| relay.to));
        assert_eq!(relays, nodes.map(|it| it.0).collect(), "{topic}");
    }

    fn demands(&self) -> Told {
        let mut demands = Told::new();
        for (&(pattern, id), &qos) in &self.subscriptions {
            let demand = demands.entry((pattern.into(), None)).or_insert(Demand::AtMostOnce);
            if id % 2 == 0 || qos == QoS::AtMostOnce {
                *demand = Demand::All;
            }
        }
        for &(pattern, id) in &self.members {
            let demand = Demand::Member((Terms::default(), someone()).into());
            demands.insert((pattern.into(), Some(id)), demand);
        }
        demands
    }

    fn patterns(&self) -> usize {
        let connected = self.subscriptions.keys().chain(&self.members).map(|key| key.0);
        let others = self.shards.keys().map(|key| key.0).chain(self.nodes.keys().map(|key| key.0));
        BTreeSet::from_iter(connected.chain(others)).len()
    }
}

fn tell(routes: &SharedRoutes, told: &mut Told) {
    for (Route { pattern, member }, demand) in routes.write().take_updates() {
        let member = member.map(|member| match member.1 {
            Recipient::Connected(connection, _) => connection.0,
            other => panic!("a node announced {other:?}"),
        });
        put(told, (pattern, member), demand);
    }
}

#[test]
fn the_routes_agree_with_plain_lists() {
    for seed in 0..4 {
        println!("seed {seed}");
        let (routes, mut rng) = (SharedRoutes::default(), Rng::with_seed(seed));
        let (mut model, mut told) = (Model::default(), Told::new());
        routes.write().record_updates();
        for step in 0..800 {
            let mut transaction = routes.write();
            for _ in 0..rng.u8(..6) {
                model.change(&mut transaction, &mut rng, [70, 5, 30, 0][step / 200]);
            }
            drop(transaction);
            let topic = rng.choice(TOPICS).unwrap();
            for qos in [QoS::AtMostOnce, QoS::AtLeastOnce] {
                model.check_find(&routes.read(), topic, qos);
            }
            assert_eq!(routes.read().tree.len(), model.patterns());
            tell(&routes, &mut told);
            assert_eq!(told, model.demands());
        }
    }
}
