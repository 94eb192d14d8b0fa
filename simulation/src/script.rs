//! Single steps in a [`World`], for tests that set the order of events themselves.

use keelmq_protocol::QoS;
use keelmq_storage::admin::SessionReport;
use keelmq_storage::ids::ShardId;
use keelmq_storage::request::Request;

use crate::audit;
use crate::client::{ConnectOptions, client_id};
use crate::history::{Connection, Draft, Label};
use crate::layout::Layout;
use crate::network::Trouble;
use crate::time::{MILLISECOND, SECOND, Time};
use crate::world::World;

/// The Session Expiry Interval of a session that never ends.
pub const NEVER: u32 = u32::MAX;

impl World {
    /// A world whose nodes have found each other and are ready.
    pub fn formed(seed: u64, layout: Layout) -> Self {
        let mut world = Self::new(seed, layout);
        world.wait("the cluster does not form", |world| world.is_healthy());
        world
    }

    /// The same with three nodes and three replicas. `rate` gives each node's clock rate.
    pub fn formed_with_clocks(rate: impl Fn(usize) -> u64) -> Self {
        let mut world = Self::new(0, Layout::of(3, 3));
        (0..3).for_each(|node| world.nodes[node].clock_rate = rate(node));
        world.wait("the cluster does not form", |world| world.is_healthy());
        world
    }

    /// Returns how long it took.
    pub fn wait(&mut self, or_else: &str, is_met: impl FnMut(&mut Self) -> bool) -> Time {
        self.run_until(40 * SECOND, is_met).unwrap_or_else(|| self.give_up(or_else))
    }

    /// Stops right after the turn that meets the condition, whereas [`Self::wait`] may run on.
    pub fn turn_until(&mut self, or_else: &str, mut is_met: impl FnMut(&Self) -> bool) {
        let deadline = self.now() + 40 * SECOND;
        while !is_met(self) {
            if !self.turn(deadline) {
                self.give_up(or_else);
            }
        }
    }

    /// Stops right after the node's next write to its journal.
    pub fn await_write(&mut self, node: usize) {
        let writes = self.nodes[node].disks.journal.writes();
        self.turn_until("nothing is written", |it| it.nodes[node].disks.journal.writes() > writes);
    }

    pub fn give_up(&self, why: &str) -> ! {
        for node in self.in_service() {
            println!("node {node}: {:?}", self.nodes[node].status(self.now()));
        }
        panic!("{why}, at {} ms in {:?}", self.now() / MILLISECOND, self.layout);
    }

    pub fn await_answers(&mut self, client: usize) -> Time {
        self.wait("a client gets no answer", |world| world.clients[client].is_idle())
    }

    /// Connects those of `clients` that are away, and waits until all that they sent is answered.
    pub fn gather(&mut self, clients: &[usize]) {
        let gathered = self.run_until(30 * SECOND, |world| {
            for &client in clients {
                if world.clients[client].link.is_none() {
                    world.connect_anywhere(client, ConnectOptions::default());
                }
            }
            clients.iter().all(|client| world.clients[*client].is_idle())
        });
        if gathered.is_none() {
            let stuck = clients.iter().filter(|client| !self.clients[**client].is_idle());
            let links = stuck.map(|client| {
                let link = self.clients[*client].link.as_ref();
                (client, link.map(|it| (it.node, it.connection, it.is_accepted)))
            });
            self.give_up(&format!("these clients get no answer: {:?}", Vec::from_iter(links)));
        }
    }

    /// A new client that is connected to `node`.
    pub fn client_on(&mut self, node: usize, is_persistent: bool) -> usize {
        let client = self.add_client(if is_persistent { NEVER } else { 0 });
        self.connect(client, node, ConnectOptions::default());
        self.await_answers(client);
        client
    }

    /// A new persistent client that is connected to `node`, and whose shard is led by `leader`.
    pub fn client_under(&mut self, leader: usize, node: usize) -> usize {
        while self.leader_for(self.clients.len()) != leader {
            self.add_client(0);
        }
        self.client_on(node, true)
    }

    /// A new persistent client on node 0, in another shard than that of `other`.
    pub fn client_apart_from(&mut self, other: usize) -> usize {
        while self.shard_of(self.clients.len()) == self.shard_of(other) {
            self.add_client(0);
        }
        self.client_on(0, true)
    }

    /// A new persistent client on node 0 that has subscribed to `filter` and left.
    pub fn absent_subscriber(&mut self, filter: &str) -> usize {
        let client = self.client_on(0, true);
        self.listen(client, filter);
        self.disconnect(client, true);
        self.await_release(client);
        client
    }

    /// Connects a client again, and waits until all that it resends is answered.
    pub fn reconnect(&mut self, client: usize, node: usize) {
        self.connect(client, node, ConnectOptions::default());
        self.await_answers(client);
    }

    /// Does not wait for the CONNACK. Returns the id that the will has in an inbox.
    pub fn connect_with_will(&mut self, client: usize, node: usize, will: Draft) -> usize {
        self.connect(client, node, ConnectOptions { will: Some(will), ..Default::default() });
        Label::will(self.history.connections.len() - 1).message
    }

    /// Stops right after the store has committed the end of the client's last connection.
    pub fn await_release(&mut self, client: usize) {
        self.turn_until("the session is not released", |world| {
            world.last_connection(client).released.is_some()
        });
    }

    pub fn last_connection(&self, client: usize) -> &Connection {
        self.history.connections.iter().rfind(|it| it.client == client).expect("it has connected")
    }

    /// Whether the client's last connection has found a stored session.
    pub fn has_resumed(&self, client: usize) -> bool {
        self.last_connection(client).granted.as_ref().is_some_and(|grant| grant.resumed)
    }

    /// Subscribes at QoS 2, and waits for the SUBACK.
    pub fn listen(&mut self, client: usize, filter: &str) {
        self.subscribe(client, filter, Some(QoS::ExactlyOnce));
        self.await_answers(client);
    }

    /// Publishes to `t`, does not wait, and returns the message's id.
    pub fn post(&mut self, client: usize, qos: QoS, retain: bool) -> usize {
        let draft = Draft { retain, ..self.draft("t", qos) };
        self.publish(client, draft.clone());
        draft.id
    }

    /// The ids of the messages that a client has been given: from its queue, and then directly.
    pub fn inbox(&self, client: usize) -> Vec<usize> {
        let own = || self.history.connections.iter().filter(move |it| it.client == client);
        let queued = self.history.received().filter(|(session, _, received)| {
            received.is_handed_over && own().any(|it| it.session() == Some(*session))
        });
        let all = queued.map(|(.., received)| received).chain(own().flat_map(|it| &it.direct));
        all.map(|received| received.label.message).collect()
    }

    /// Connects a client that is away, and returns its inbox a second later.
    pub fn collect(&mut self, client: usize, node: usize) -> Vec<usize> {
        self.reconnect(client, node);
        self.run_for(SECOND);
        self.inbox(client)
    }

    /// The ids of the retained messages.
    pub fn retained(&mut self) -> Vec<usize> {
        let audit = audit::take(self).expect("the store answers");
        audit.retained.iter().map(|received| received.label.message).collect()
    }

    /// What an operator who asks `node` is told of the client's session.
    pub fn report(&mut self, client: usize, node: usize) -> SessionReport {
        let report = audit::call(self, node, |it| Request::ReadSession(client_id(client), it));
        report.expect("the store answers").expect("the session exists")
    }

    pub fn shard_of(&self, client: usize) -> ShardId {
        ShardId::of(client_id(client).as_bytes(), self.layout.shards.into())
    }

    /// The node that leads the shard of `client`, as the first node that is up sees it.
    pub fn leader_for(&self, client: usize) -> usize {
        let via = self.in_service().find(|node| self.nodes[*node].is_up()).expect("a node is up");
        let leader = self.status(via).shards.swap_remove(self.shard_of(client).index()).leader;
        leader.expect("the shard has a leader").parse().expect("a name is an index")
    }

    pub fn is_leased(&self, node: usize) -> bool {
        self.nodes[node].is_leased(self.now())
    }

    /// Cuts a node's power, and starts it again at once.
    pub fn power_cycle(&mut self, node: usize) {
        self.cut_power(node);
        self.boot(node);
    }

    /// Troubles all links of a node, in both directions and until the network is healed.
    pub fn isolate(&mut self, node: usize, trouble: Trouble) {
        for other in 0..self.nodes.len() {
            self.network.trouble(node, other, trouble, Time::MAX);
            self.network.trouble(other, node, trouble, Time::MAX);
        }
    }
}
