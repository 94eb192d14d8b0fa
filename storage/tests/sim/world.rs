//! One run: clients, faults and time, all drawn from a seed.

use std::num::NonZeroU32;

use fastrand::Rng;
use keelmq_protocol::{PacketId, QoS, SubscriptionOptions, Terms};
use keelmq_storage::StoreError;
use keelmq_storage::disk::{DiskError, Durability};
use keelmq_storage::ids::ConnectionId;
use keelmq_storage::policy::{Overflow, Quota};
use keelmq_storage::request::Request;
use keelmq_storage::session::{Connect, Will};

use crate::client::{Client, PACKET_IDS, client_id};
use crate::faulty_disk::Fault;
use crate::history::{Audit, History, SHARED};
use crate::label::{Draft, Label};
use crate::link::{Context, Link, Up};
use crate::node::Node;

const NEVER: u32 = u32::MAX;

/// Client 0 keeps one session, subscribed to everything, so that no loss goes unseen.
const WITNESS: usize = 0;

const TOPICS: [&str; 4] = ["t/a", "t/a/x", "t/b", "u"];
const FILTERS: [&str; 8] = ["#", "t/#", "t/+", "t/a", "+/+/0", "r/#", "u", "$share/g/#"];

pub struct World {
    pub node: Node,
    pub history: History,
    pub rng: Rng,
    clients: Vec<Client>,
    drafts: usize,
    /// One in this many messages is large enough to bring a checkpoint nearer.
    large_one_in: u32,
    /// Out of 1,000 steps, how many plan a fault.
    fault_rate: u32,
}

impl World {
    pub fn new(seed: u64, durability: Durability) -> Self {
        let mut rng = Rng::with_seed(seed);
        let policies = [Overflow::DropOldest, Overflow::DropNewest, Overflow::Reject];
        let quota = policies.get(seed as usize % 5).map_or(Quota::default(), |&overflow| Quota {
            max_bytes: pick(&mut rng, [50_000, 2 << 20, u64::MAX]),
            max_messages: pick(&mut rng, [5, 40, 90]),
            overflow,
        });
        let others = (0..rng.usize(2..8)).map(|_| pick(&mut rng, [0, 4, 30, NEVER, NEVER]));
        let mut world = Self {
            clients: [NEVER].into_iter().chain(others).map(Client::new).collect(),
            node: Node::new(pick(&mut rng, [1, 2, 4, 16]), quota),
            history: History { quota, ..History::default() },
            drafts: 0,
            large_one_in: pick(&mut rng, [12, 100, 1000, 1000, 1000, 1000]),
            fault_rate: pick(&mut rng, [1, 4, 12]),
            rng,
        };
        world.begin();
        world.node.settings.durability = durability;
        world
    }

    /// Goes on after damage to the disk, which voids all that was promised before.
    pub fn begin_again(&mut self) {
        self.cut_connections();
        self.node.disk.plan(None);
        self.node.boot().unwrap();
        self.history.publishes.iter_mut().for_each(|publish| publish.acked = None);
        self.history.connections.iter_mut().for_each(|old| old.discards_will = true);
        self.history.subscriptions.clear();
        self.clients.iter_mut().for_each(|client| *client = Client::new(client.expiry_secs));
        self.begin();
    }

    fn begin(&mut self) {
        self.drain();
        for packet_id in (1..=PACKET_IDS).filter_map(PacketId::new) {
            self.clients.iter_mut().for_each(|client| client.send(Up::PubRel(packet_id)));
        }
        let options = SubscriptionOptions { qos: QoS::ExactlyOnce, ..Default::default() };
        self.clients[WITNESS]
            .send(Up::Subscribe("#".into(), Some(Terms { options, ..Terms::default() })));
        self.quiesce();
    }

    pub fn run(&mut self, steps: usize) {
        for _ in 0..steps {
            if !self.node.is_up() && self.rng.u32(..8) == 0 {
                self.restart();
            }
            if self.rng.u32(..1000) < self.fault_rate {
                self.disturb();
            }
            self.act();
        }
    }

    /// Ends the faults, lets every client drain its queue, then removes all that is stored.
    pub fn finish(mut self) -> History {
        while !self.node.is_up() {
            self.restart();
        }
        self.node.disk.plan(None);
        self.node.pass(pick(&mut self.rng, [0, 3_000, 12_000]));
        self.drain();
        // Long enough for every retained message that expires to have done so.
        self.node.pass(30_000);
        self.audit();
        self.history.left_when_drained = self.node.families_in_use();
        self.remove_everything();
        self.history
    }

    /// Forgets the connections, as the end of the broker's process does.
    fn cut_connections(&mut self) {
        let cx = &mut Context { node: &mut self.node, history: &mut self.history };
        for client in &mut self.clients {
            client.leave(cx);
            client.old_link = None;
        }
    }

    fn act(&mut self) {
        let index = self.rng.usize(..self.clients.len());
        let budget = pick(&mut self.rng, [1, 3, 50]);
        let (client, rng) = (&mut self.clients[index], &mut self.rng);
        let cx = &mut Context { node: &mut self.node, history: &mut self.history };
        match rng.u32(..1000) {
            0..280 => client.link.iter_mut().for_each(|link| link.run(budget, cx)),
            280..320 => client.old_link.iter_mut().for_each(|link| link.run(budget, cx)),
            320..540 => client.read(budget, cx),
            540..700 => _ = self.node.step(),
            700..870 => (0..budget.min(4)).for_each(|_| self.publish(index)),
            870..900 if index != WITNESS => self.subscribe(index),
            900..906 => client.link.iter_mut().for_each(|link| link.disconnect(rng.bool(), cx)),
            906..908 => client.old_link.iter_mut().for_each(|link| link.disconnect(true, cx)),
            908..920 => self.connect(index, true),
            920..960 if client.link.is_none() => self.connect(index, true),
            960..998 => {
                self.node.tick(pick(rng, [1, 10, 100, 100, 600, 2500]));
                self.history.moment(self.node.now());
            }
            998 if self.node.is_up() => self.audit(),
            _ => {}
        }
    }

    fn disturb(&mut self) {
        match self.rng.u32(..10) {
            0..6 => self.plan_fault(6),
            6 => self.node.kill(),
            7 => self.node.stop(),
            8 => self.node.disk.inner.set_low_on_space(self.rng.u32(..3) == 0),
            _ => self.set_date(),
        }
    }

    fn plan_fault(&mut self, within_writes: u32) {
        let fault = Fault { after_writes: self.rng.u32(..within_writes), lands: self.rng.bool() };
        self.node.disk.plan(Some(fault));
    }

    fn set_date(&mut self) {
        let step = pick(&mut self.rng, [3_600_000, -3_600_000, -100_000_000_000]);
        self.node.date = self.node.date.saturating_add_signed(step);
    }

    /// Leaves the node down if its recovery meets a fault.
    fn restart(&mut self) {
        self.cut_connections();
        if self.rng.u32(..4) > 0 {
            self.node.disk.inner.power_cut(self.rng.usize(..3));
        }
        self.node.date += pick(&mut self.rng, [0, 50, 1000, 5000]);
        match self.rng.u32(..20) {
            0 => self.set_date(),
            1..6 => self.plan_fault(4),
            _ => {}
        }
        match self.node.boot() {
            Ok(()) => _ = self.history.moment(self.node.now()),
            Err(StoreError::Disk(DiskError::Unavailable { .. })) => {}
            Err(error) => panic!("{error}"),
        }
    }

    fn connect(&mut self, index: usize, is_wild: bool) {
        let mut connect = self.plain_connect(index);
        if is_wild && index != WITNESS && self.rng.u32(..8) == 0 {
            connect.clean_start = true;
            connect.expiry_secs = pick(&mut self.rng, [0, connect.expiry_secs]);
        }
        if is_wild && self.rng.bool() {
            let draft = Draft { topic: format!("r/{index}/0"), ..self.draft(index) };
            let label = Label::will(self.history.connections.len());
            let timeless = Draft { expiry_secs: None, ..draft };
            connect.will = Some(Will {
                message: timeless.message(label, &connect.client_id, self.node.now()),
                delay_secs: pick(&mut self.rng, [0, 0, 2, 10]),
                expiry_secs: draft.expiry_secs,
            });
        }
        let cx = &mut Context { node: &mut self.node, history: &mut self.history };
        self.clients[index].connect(index, connect, cx);
    }

    fn plain_connect(&mut self, index: usize) -> Connect {
        let expiry_secs = self.clients[index].expiry_secs;
        Connect {
            client_id: client_id(index),
            identity: Default::default(),
            may_replace_user: false,
            connection: ConnectionId(self.history.connections.len() as u64),
            clean_start: expiry_secs == 0,
            expiry_secs,
            will: None,
            window: pick(&mut self.rng, [1, 4, 64]),
            bridge: None,
            starts_over: false,
            takes_assignments: false,
        }
    }

    fn subscribe(&mut self, index: usize) {
        let filter = pick(&mut self.rng, FILTERS);
        let is_shared = filter.starts_with("$share/");
        let qos = self.qos();
        let no_local = !is_shared && self.rng.u32(..5) == 0;
        let options = SubscriptionOptions { qos, no_local, ..Default::default() };
        let terms = Terms {
            options,
            id: NonZeroU32::new(if is_shared { SHARED } else { 0 }),
            ..Terms::default()
        };
        let terms = (self.rng.u32(..4) > 0).then_some(terms);
        self.clients[index].send(Up::Subscribe(filter.into(), terms));
    }

    fn publish(&mut self, index: usize) {
        let draft = self.draft(index);
        self.clients[index].publish(draft);
    }

    /// Each client retains on topics of its own, where the order of its updates is promised.
    fn draft(&mut self, index: usize) -> Draft {
        self.drafts += 1;
        let (qos, rng) = (self.qos(), &mut self.rng);
        let retain = rng.u32(..3) == 0;
        let own_topic = format!("r/{index}/{}", rng.u32(..3));
        let is_large = rng.u32(..self.large_one_in) == 0;
        Draft {
            id: self.drafts,
            topic: if retain { own_topic } else { pick(rng, TOPICS).into() },
            qos,
            retain,
            expiry_secs: (rng.u32(..6) == 0).then(|| pick(rng, [1, 5, 20])),
            payload_len: if is_large {
                rng.usize(..600_000)
            } else {
                pick(rng, [0, 9, 9, 40, 2500])
            },
        }
    }

    fn qos(&mut self) -> QoS {
        QoS::from_u8(pick(&mut self.rng, [0, 1, 1, 1, 2, 2, 2, 2])).unwrap()
    }

    fn audit(&mut self) {
        self.node.disk.plan(None);
        let at = self.history.moment(self.node.now());
        self.node.settle();
        let ids = (0..self.clients.len()).map(client_id);
        let reports: Vec<_> =
            ids.map(|id| self.node.ask(|reply| Request::ReadSession(id, reply))).collect();
        let totals = self.node.totals();
        let reports = reports.into_iter().map(|answer| self.node.wait(answer)).collect();
        self.history.audits.push(Audit { at, totals, reports, retained: self.node.retained("#") });
    }

    fn drain(&mut self) {
        (0..self.clients.len()).for_each(|index| self.connect(index, false));
        self.quiesce();
    }

    /// Runs everybody until nothing is left to do.
    fn quiesce(&mut self) {
        let cx = &mut Context { node: &mut self.node, history: &mut self.history };
        let mut idle_rounds = 0;
        for _ in 0..10_000 {
            cx.node.settle();
            for client in &mut self.clients {
                client.link.iter_mut().for_each(|link| link.run(usize::MAX, cx));
                client.read(usize::MAX, cx);
            }
            let is_idle = self.clients.iter().flat_map(|client| &client.link).all(Link::is_idle);
            idle_rounds = if is_idle { idle_rounds + 1 } else { 0 };
            if idle_rounds == 3 {
                return;
            }
        }
        panic!("a connection is stuck");
    }

    fn remove_everything(&mut self) {
        let history = self.history.clone();
        self.clients.iter_mut().for_each(|client| client.expiry_secs = 0);
        self.drain();
        for message in self.node.retained("#") {
            let (topic, qos) = (message.topic().into(), QoS::AtLeastOnce);
            let clear =
                Draft { id: 0, topic, qos, retain: true, expiry_secs: None, payload_len: 0 };
            self.clients[WITNESS].publish(clear);
            self.quiesce();
        }
        self.node.pass(10_000);
        assert!(self.node.routes.is_empty(), "a route has outlived its sessions");
        self.history = History {
            left_when_ended: self.node.families_in_use(),
            totals_when_ended: self.node.totals(),
            ..history
        };
    }
}

pub fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
