//! The nodes, the network and the clients, and the one loop that gives each its turn.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keelmq_cluster::{Order, Settings, Standing, Status};
use keelmq_protocol::{QoS, SubscriptionOptions, Terms};
use keelmq_storage::disk::Durability;
use keelmq_storage::ids::ConnectionId;
use keelmq_storage::session::{Connect, Will};
use keelmq_storage::time::Timestamp;

use crate::backlogs::subscription_id;
use crate::client::{Client, Line, client_id};
use crate::history::{Connection, History};
use crate::label::{Draft, Label};
use crate::link::{Link, Socket, Up};
use crate::network::Network;
use crate::node::{Node, Thread};
use crate::{MILLISECOND, SECOND, Time, pick};

pub struct World {
    pub layout: Layout,
    pub nodes: Vec<Node>,
    pub network: Network,
    pub clients: Vec<Client>,
    pub history: History,
    pub rng: Rng,
    /// Sums up who ran when, and what was sent.
    pub fingerprint: u64,
    drafts: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub nodes: u8,
    pub replicas: u8,
    pub shards: u8,
    pub replace_after: Duration,
    /// How far a clock may be off in 1,000 µs.
    pub drift: u64,
}

/// How a client connects.
#[derive(Clone, Default)]
pub struct Hello {
    /// With its delay in seconds.
    pub will: Option<(Draft, u32)>,
    /// See [`Link::new`].
    pub is_hasty: bool,
}

impl Layout {
    /// With the default settings.
    pub fn of(nodes: u8, replicas: u8) -> Self {
        Self { nodes, replicas, shards: 4, replace_after: Duration::from_secs(600), drift: 0 }
    }
}

impl World {
    /// Starts the nodes, which have yet to find each other.
    pub fn new(seed: u64, layout: Layout) -> Self {
        if std::env::var_os("KEELMQ_TRACE").is_some() {
            _ = tracing_subscriber::fmt()
                .without_time()
                .with_target(false)
                .with_test_writer()
                .try_init();
        }
        let mut world = Self {
            layout,
            nodes: Vec::new(),
            network: Network::default(),
            clients: Vec::new(),
            history: History::default(),
            rng: Rng::with_seed(seed),
            fingerprint: 0,
            drafts: 0,
        };
        world.history.is_replicated = layout.replicas > 1;
        world.network.latency = pick(&mut world.rng, [200, 2000, 20_000]);
        (0..layout.nodes).for_each(|_| _ = world.add_node());
        (0..world.nodes.len()).for_each(|node| world.boot(node));
        world
    }

    pub fn now(&self) -> Time {
        self.history.now
    }

    /// Sets a machine up, and does not start it.
    pub fn add_node(&mut self) -> usize {
        let (Layout { nodes, replicas, shards, replace_after, drift }, index) =
            (self.layout, self.nodes.len());
        self.nodes.push(Node {
            settings: Settings {
                name: index.to_string(),
                address: index.to_string().into(),
                expect: nodes,
                replicas,
                failure_timeout: Duration::from_millis(1500),
                replace_after,
                store: keelmq_storage::store::Settings {
                    shards,
                    durability: Durability::Fsync,
                    declaration: Default::default(),
                },
            },
            disk: Arc::default(),
            process: None,
            is_retired: false,
            clock_rate: 1000 - drift + pick(&mut self.rng, [0, drift, 2 * drift]),
            epoch: 1_800_000_000_000 + self.rng.u64(..3_600_000),
            sync_time: pick(&mut self.rng, [300, 3000, 15_000]),
        });
        index
    }

    pub fn boot(&mut self, node: usize) {
        let seeds = self.in_service().map(|it| (it.to_string(), vec![it.to_string().into()]));
        let (seeds, _span) = (seeds.collect(), span(node, self.now()));
        self.nodes[node].settings.store.declaration = self.declaration_of(node);
        self.nodes[node].boot(seeds, &self.network.wire, self.history.now, &mut self.rng);
    }

    /// Forgets all that the node's disk has not synced, but for the first `keep` writes.
    pub fn cut_power(&mut self, node: usize, keep: usize) {
        self.nodes[node].kill();
        self.nodes[node].disk.inner.power_cut(keep);
    }

    pub fn wipe(&mut self, node: usize) {
        self.nodes[node].kill();
        (self.nodes[node].disk, self.nodes[node].is_retired) = (Arc::default(), false);
    }

    pub fn order(&mut self, via: usize, order: Order) {
        if let Some(process) = &mut self.nodes[via].process {
            process.control.order(0, order);
            self.nodes[via].wake(Thread::Control, 0);
        }
    }

    /// The nodes that are up, or will be again.
    pub fn in_service(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(|node| !self.nodes[*node].is_retired)
    }

    pub fn status(&self, node: usize) -> Status {
        self.nodes[node].status(self.now()).unwrap_or_default()
    }

    /// Whether all nodes in service are ready, know of no other, and see nothing left to move.
    pub fn is_healthy(&self) -> bool {
        let count = self.in_service().count();
        let copies = count.min(self.layout.replicas.into());
        self.in_service().all(|node| {
            let status = self.status(node);
            self.nodes[node].is_running()
                && status.problem.is_none()
                && status.nodes.len() == count
                && status.nodes.iter().all(|it| it.is_serving && it.standing == Standing::Active)
                && status.nodes.iter().filter(|it| it.is_voter).count() == count.min(3)
                && status.shards.iter().all(|shard| {
                    let made = shard.copies.iter().filter(|copy| copy.lag.is_some());
                    !shard.is_moving && made.count() == copies
                })
        })
    }

    pub fn add_client(&mut self, is_persistent: bool) -> usize {
        self.clients.push(Client::new(is_persistent));
        self.clients.len() - 1
    }

    /// The client's previous connection is left open, without a word.
    pub fn connect(&mut self, client: usize, node: usize, hello: Hello) {
        let (connection, client_id) = (self.history.connections.len(), client_id(client));
        let will = hello.will.map(|(draft, delay_secs)| Will {
            message: draft.message(Label::will(connection), &client_id, Timestamp::default()),
            delay_secs,
            expiry_secs: None,
        });
        let will_not_before = self.history.moment();
        self.history.connections.push(Connection {
            will_not_before,
            client,
            will: will.clone(),
            ..Default::default()
        });
        let is_persistent = self.clients[client].is_persistent;
        let connect = Connect {
            client_id,
            identity: Default::default(),
            may_replace_user: false,
            takes_assignments: false,
            connection: ConnectionId(connection as u64),
            clean_start: !is_persistent,
            expiry_secs: if is_persistent { u32::MAX } else { 0 },
            will,
            window: pick(&mut self.rng, [1, 4, 64, 64]),
            bridge: None,
            starts_over: false,
        };
        let socket = Rc::new(Socket::default());
        self.clients[client].line = self.nodes[node].broker().map(|broker| {
            let id = connect.connection;
            broker.accept(id, Link::new(client, connect, socket.clone(), hello.is_hasty));
            Line { node, connection, socket, is_accepted: false, subacks_owed: 0 }
        });
        self.nodes[node].wake(Thread::Worker, 0);
    }

    pub fn disconnect(&mut self, client: usize, discard_will: bool) {
        self.send(client, Up::Close { discard_will });
        self.clients[client].line = None;
    }

    /// `None` unsubscribes.
    pub fn subscribe(&mut self, client: usize, filter: &str, qos: Option<QoS>) {
        let id = subscription_id(filter).and_then(std::num::NonZero::new);
        let options = |qos| SubscriptionOptions { qos, ..Default::default() };
        self.send(
            client,
            Up::Subscribe(
                filter.into(),
                qos.map(|qos| Terms { options: options(qos), id, ..Terms::default() }),
            ),
        );
    }

    pub fn draft(&mut self, topic: &str, qos: QoS) -> Draft {
        self.drafts += 1;
        let (id, topic) = (self.drafts, topic.into());
        Draft { id, topic, qos, retain: false, expiry_secs: None, payload_len: 9 }
    }

    pub fn publish(&mut self, client: usize, draft: Draft) {
        self.clients[client].publish(draft);
        self.wake_for(client);
    }

    pub fn run_for(&mut self, duration: Time) {
        let end = self.now() + duration;
        self.let_clients_read();
        while self.turn(end) {}
        self.history.now = end;
    }

    /// Returns how long it took, or `None` if that is more than `limit`.
    pub fn run_until(
        &mut self,
        limit: Time,
        mut is_met: impl FnMut(&mut Self) -> bool,
    ) -> Option<Time> {
        let start = self.now();
        while !is_met(self) {
            let elapsed = Some(self.now() - start).filter(|elapsed| *elapsed < limit)?;
            self.run_for((elapsed / 16).clamp(MILLISECOND, SECOND / 4));
        }
        Some(self.now() - start)
    }

    /// Delivers a frame or runs a thread, if either is due by `end`.
    pub fn turn(&mut self, end: Time) -> bool {
        let turns =
            self.nodes.iter().enumerate().filter_map(|(index, it)| Some((it.next_turn()?, index)));
        let ((at, thread), node) = turns.min().unwrap_or(((Time::MAX, Thread::Worker), 0));
        let arrival = self.network.next_arrival();
        if arrival.min(at) > end {
            return false;
        }
        let now = self.now().max(arrival.min(at));
        self.history.now = now;
        if arrival <= at
            && let Some((to, frame)) = self.network.pop()
        {
            self.fingerprint = (self.fingerprint ^ now ^ frame.len() as u64).wrapping_mul(31);
            self.nodes[to].receive(frame, now);
            return true;
        }
        let _span = span(node, now);
        self.nodes[node].run(thread, &mut self.history, &mut self.rng);
        self.network.carry(node, now, &mut self.rng);
        if thread == Thread::Worker {
            self.note_live_connections();
            self.let_clients_read();
        }
        true
    }

    fn note_live_connections(&mut self) {
        let at = self.history.moment();
        for node in &mut self.nodes {
            let uptime = node.uptime(self.history.now);
            let live = node.broker().into_iter().flat_map(|broker| broker.live(uptime));
            live.for_each(|id| self.history.note_live(id.0 as usize, at));
        }
    }

    fn let_clients_read(&mut self) {
        for client in &mut self.clients {
            if let Some(node) = client.read(&mut self.history) {
                self.nodes[node].wake(Thread::Worker, self.history.now + self.rng.u64(1..2000));
            }
        }
    }

    fn send(&mut self, client: usize, packet: Up) {
        self.clients[client].send(packet);
        self.wake_for(client);
    }

    fn wake_for(&mut self, client: usize) {
        if let Some(line) = &self.clients[client].line {
            self.nodes[line.node].wake(Thread::Worker, self.history.now + self.rng.u64(..500));
        }
    }
}

fn span(node: usize, now: Time) -> tracing::span::EnteredSpan {
    tracing::info_span!("node", node, ms = now / MILLISECOND).entered()
}
