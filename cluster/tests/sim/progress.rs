//! What has to happen once the faults have stopped.

use keelmq_protocol::QoS;

use crate::history::Audit;
use crate::workload::ABSENTEE;
use crate::world::{Hello, World};
use crate::{SECOND, Time};

impl World {
    /// Connects every client that is away, and waits until all that they have sent is answered.
    pub fn gather(&mut self) {
        self.gather_but(usize::MAX);
    }

    /// Every client is served and drains its queue, and all nodes agree on the shards and routes.
    pub fn finish(&mut self) {
        self.clients.iter_mut().for_each(|it| (it.deaf_until, it.is_frail) = (0, false));
        self.gather_but(ABSENTEE);
        let delays = self.history.publishes.iter().filter_map(|it| it.delay);
        let last_due = delays.map(|(since, delay)| since + delay + delay / 5).max();
        self.run_for(last_due.unwrap_or(0).saturating_sub(self.now()));
        for client in (0..self.clients.len()).filter(|client| *client != ABSENTEE) {
            let draft = self.draft("t/a", QoS::ExactlyOnce);
            self.publish(client, draft);
        }
        self.gather_but(ABSENTEE);
        self.await_agreement();
        // A member that was overdue may be closed only now.
        let retained = loop {
            self.gather();
            let retained = self.await_agreement();
            if self.clients.iter().all(|client| client.is_accepted()) {
                break retained;
            }
        };
        self.history.audits.push(Audit { retained });
    }

    pub fn give_up(&self, why: &str) -> Time {
        for node in self.in_service() {
            println!("node {node}: {:?}", self.nodes[node].status(self.now()));
        }
        panic!("{why}, at {} ms in {:?}", self.now() / 1000, self.layout);
    }

    fn gather_but(&mut self, absent: usize) {
        let present = Vec::from_iter((0..self.clients.len()).filter(|client| *client != absent));
        let gathered = self.run_until(20 * SECOND, |world| {
            for &client in &present {
                if world.clients[client].line.is_none() {
                    let node = world.rng.usize(..world.nodes.len());
                    world.connect(client, node, Hello::default());
                }
            }
            present.iter().all(|client| world.clients[*client].is_idle())
        });
        gathered.unwrap_or_else(|| {
            let stuck = present.iter().filter(|client| !self.clients[**client].is_idle());
            let lines = stuck.map(|it| {
                (it, self.clients[*it].line.as_ref().map(|it| (it.node, it.is_accepted)))
            });
            self.give_up(&format!("these clients get no answer: {:?}", Vec::from_iter(lines)))
        });
    }

    /// Waits until no client has received anything for a while. Returns the retained messages.
    fn await_agreement(&mut self) -> Vec<keelmq_storage::message::Message> {
        // With a window of one on slow links, the absentee's backlog alone can take minutes.
        let (mut deadline, last_delivery) = (self.now() + 60 * SECOND, self.now() + 300 * SECOND);
        loop {
            let before = self.history.arrivals.len();
            self.run_for(SECOND / 2);
            if self.history.arrivals.len() > before && self.now() < last_delivery {
                deadline = deadline.max(self.now() + SECOND);
            }
            // A drain that was ordered just before the faults ended may finish only now.
            for node in Vec::from_iter(self.in_service().filter(|it| self.status(*it).has_left)) {
                self.nodes[node].kill();
                self.nodes[node].is_retired = true;
            }
            let agreed = match self.history.arrivals.len() > before || !self.is_healthy() {
                true => Err("the cluster does not come to rest".into()),
                false => self.compare_routes().and_then(|()| self.compare_copies()),
            };
            match agreed {
                Ok(retained) => return retained,
                Err(why) if self.now() > deadline => _ = self.give_up(&why),
                Err(_) => {}
            }
        }
    }

    fn compare_routes(&mut self) -> Result<(), String> {
        let brokers = self.nodes.iter_mut().filter_map(|node| node.broker());
        let mut tables = Vec::from_iter(brokers.map(|broker| broker.routes.stored()));
        tables.dedup();
        if tables.len() > 1 { Err(format!("the routes differ: {tables:?}")) } else { Ok(()) }
    }
}
