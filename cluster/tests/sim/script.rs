//! Single steps in a [`World`], for tests that set the order of events themselves.

use keelmq_protocol::QoS;
use keelmq_storage::ids::Incarnation;
use keelmq_storage::proposer::Proposer;
use keelmq_storage::request::Request;
use tokio::sync::oneshot;

use crate::checkers::violations;
use crate::client::client_id;
use crate::faults::Faults;
use crate::label::{Draft, Label};
use crate::network::Trouble;
use crate::world::{Hello, Layout, World};
use crate::{SECOND, Time};

impl World {
    pub fn formed(seed: u64, layout: Layout) -> Self {
        let mut world = Self::new(seed, layout);
        world.wait("the cluster does not form", |world| world.is_healthy());
        world
    }

    /// Returns how long it took.
    pub fn wait(&mut self, or_else: &str, is_met: impl FnMut(&mut Self) -> bool) -> Time {
        self.run_until(40 * SECOND, is_met).unwrap_or_else(|| self.give_up(or_else))
    }

    pub fn await_answers(&mut self, client: usize) -> Time {
        self.wait("a client gets no answer", |world| world.clients[client].is_idle())
    }

    pub fn client_on(&mut self, node: usize, is_persistent: bool) -> usize {
        let client = self.add_client(is_persistent);
        self.connect(client, node, Hello::default());
        self.await_answers(client);
        client
    }

    /// A persistent client whose shard is led by `leader`.
    pub fn client_under(&mut self, leader: usize, node: usize) -> usize {
        while self.leader_for(self.clients.len()) != leader {
            self.add_client(false);
        }
        self.client_on(node, true)
    }

    pub fn listen(&mut self, client: usize, filter: &str) {
        self.subscribe(client, filter, Some(QoS::ExactlyOnce));
        self.await_answers(client);
    }

    /// Publishes, does not wait, and returns the message's id.
    pub fn post(&mut self, client: usize, qos: QoS, retain: bool) -> usize {
        let draft = Draft { retain, ..self.draft("t", qos) };
        self.publish(client, draft.clone());
        draft.id
    }

    /// The ids of the messages that a client has been given, in order.
    pub fn inbox(&self, client: usize) -> Vec<usize> {
        let own = || self.history.connections.iter().filter(move |it| it.client == client);
        let queued = self.history.received().filter(|(session, _, received)| {
            received.handed_over && own().any(|it| it.session == Some(*session))
        });
        let direct = own().flat_map(|connection| &connection.direct).map(|it| &it.message);
        let all = queued.map(|(.., received)| &received.message).chain(direct);
        all.map(|message| Label::of(message).message).collect()
    }

    /// The node that leads the shard of `client`.
    pub fn leader_for(&self, client: usize) -> usize {
        let request = Request::ReadSession(client_id(client), oneshot::channel().0);
        let proposer = Proposer::new(Incarnation::ALONE, self.layout.shards);
        let shard = proposer.needed_by(&request).iter().next().unwrap();
        self.status(0).shards[shard.index()].leader.as_ref().unwrap().parse().unwrap()
    }

    pub fn is_leased(&mut self, node: usize) -> bool {
        let uptime = self.nodes[node].uptime(self.now());
        self.nodes[node].broker().is_some_and(|broker| broker.is_leased(uptime))
    }

    /// Troubles all links of a node, in both directions and until the network is healed.
    pub fn isolate(&mut self, node: usize, trouble: Trouble) {
        for other in 0..self.nodes.len() {
            self.network.trouble(node, other, trouble, Time::MAX);
            self.network.trouble(other, node, trouble, Time::MAX);
        }
    }

    /// Ends all faults, and asks for progress and for every guarantee.
    pub fn conclude(mut self) {
        Faults::default().end(&mut self);
        self.finish();
        assert_eq!(violations(&self.history), []);
    }
}
