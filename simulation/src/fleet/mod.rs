//! The devices of a random run: stored users in two tenants, and one outside them.
//!
//! Each tenant has the client ids, topics, group and replays of the ordinary clients. So whatever
//! crosses a border finds someone there who would take it.

mod changes;

use keelmq_protocol::{Connect, Namespace, Packet, PacketId, Publish, QoS, Will};

use self::changes::Changes;
use crate::client::client_id;
use crate::device::{POISON, hello};
use crate::history::{Absence, Credentials};
use crate::network::Trouble;
use crate::random::pick;
use crate::time::{MILLISECOND, SECOND};
use crate::topics::{GROUP, REPLAYS, STREAM_FILTER, TENANTS};
use crate::world::World;

/// Beside the one that is away.
const DEVICES_PER_TENANT: usize = 2;

const TOPICS: [&str; 6] = ["t/a", "t/a", "t/b", "u", "r/0/0", "$delayed/1/t/a"];
const FILTERS: [&str; 5] = ["#", "t/+", "r/#", "$SYS/events/#", "$tenant/#"];

pub struct Fleet {
    devices: Vec<Device>,
    changes: Changes,
}

struct Device {
    /// With its latest password.
    credentials: Credentials,
    old_password: String,
    is_persistent: bool,
    /// Its latest connection, and the node of that.
    visit: Option<usize>,
    node: usize,
}

impl Fleet {
    /// Makes the users, and leaves a session in each tenant that stays away. No fault may be on.
    pub fn begin(world: &mut World) -> Self {
        let devices = Vec::from_iter(credentials(1..=DEVICES_PER_TENANT).map(|credentials| {
            let is_persistent = credentials.client_id == client_id(1) || world.rng.bool();
            Device::new(credentials, is_persistent)
        }));
        let outsider = Device::new(Credentials::new("device-9", "outsider"), false);
        let changes = Changes::new(credentials(0..=0).collect());
        let mut fleet = Self { devices: devices.into_iter().chain([outsider]).collect(), changes };
        fleet.changes.restore_all(world, &fleet.devices);
        for credentials in credentials(0..=0) {
            world.wait("an absentee cannot subscribe", |world| {
                let node = world.any_node();
                let visit = world.log_in(node, &credentials, hello(true));
                let is_granted = world.watch(visit, STREAM_FILTER);
                world.hang_up(visit);
                is_granted
            });
            let since = world.history.moment();
            world.history.devices.absences.push(Absence {
                credentials,
                filter: STREAM_FILTER,
                since,
            });
        }
        fleet
    }

    /// One device or the operator does one thing, or nobody does.
    pub fn act(&mut self, world: &mut World) {
        let device = world.rng.usize(..self.devices.len());
        match world.rng.u32(..100) {
            0..5 => self.revoke(world, device),
            5..25 => self.changes.go_on(world),
            25..65 => self.devices[device].act(world),
            _ => {}
        }
    }

    /// Lets the absentees take what they have, and reads the audit trail. No fault may be on.
    pub fn end(mut self, world: &mut World) {
        world.wait("an order never ends", |world| world.errands.is_empty());
        self.changes.restore_all(world, &self.devices);
        Vec::from_iter(world.device_links.keys().copied())
            .into_iter()
            .for_each(|it| world.hang_up(it));
        for credentials in credentials(0..=0) {
            world.wait("an absentee cannot come back", |world| drain(world, &credentials));
        }
        world.read_audit_trail();
    }

    /// The moment of the answer is the one at which a node is most likely to be behind.
    fn revoke(&mut self, world: &mut World, device: usize) {
        // Its node then keeps its lease, and hears of the change late.
        if world.rng.bool() {
            let (to, until) = (self.devices[device].node, world.now() + SECOND / 4);
            for from in 0..world.nodes.len() {
                world.network.trouble(from, to, Trouble::Choked, until);
            }
        }
        let (change, node) =
            (self.changes.revocation(world, &mut self.devices[device]), world.any_node());
        let (order, patience) =
            (world.administer(node, change), pick(&mut world.rng, [0, 500, 500]));
        if world.await_outcome(order, patience * MILLISECOND).is_some() {
            self.devices.iter().for_each(|device| device.publish(world));
            if world.rng.u32(..3) == 0 {
                self.devices[device].connect(world);
            }
        }
    }
}

impl Device {
    fn new(credentials: Credentials, is_persistent: bool) -> Self {
        Self { old_password: "wrong".into(), credentials, is_persistent, visit: None, node: 0 }
    }

    fn act(&mut self, world: &mut World) {
        let Some(visit) = self.visit.filter(|it| !world.visit(*it).is_closed) else {
            return self.connect(world);
        };
        match world.rng.u32(..20) {
            0 => self.connect(world),
            1 => world.hang_up(visit),
            _ if !world.visit(visit).is_accepted() => {}
            2..8 => {
                let backlog = pick(&mut world.rng, [GROUP, GROUP, REPLAYS[1]]);
                let takes_backlog = self.is_persistent && world.rng.bool();
                let filter = if takes_backlog { backlog } else { pick(&mut world.rng, FILTERS) };
                let qos = any_qos(world);
                world.send_subscribe(visit, filter, qos);
            }
            _ => self.publish(world),
        }
    }

    /// Its previous connection is left open.
    fn connect(&mut self, world: &mut World) {
        let mut credentials = self.credentials.clone();
        if world.rng.u32(..4) == 0 {
            credentials.password.clone_from(&self.old_password);
        }
        let payload = format!("will {}", world.history.devices.posts.len());
        let will = Will {
            topic: "r/0/0",
            payload: payload.as_bytes(),
            qos: any_qos(world),
            retain: world.rng.bool(),
            delay_secs: 0,
            expiry_secs: None,
            properties: Default::default(),
        };
        let will = Some(will).filter(|_| credentials.tenant().is_some() && world.rng.bool());
        let node = world.any_node();
        let visit = world.dial(node, &credentials, Connect { will, ..hello(self.is_persistent) });
        world.send_subscribe(visit, "t/#", QoS::AtLeastOnce);
        (self.visit, self.node) = (Some(visit), node);
    }

    fn publish(&self, world: &mut World) {
        let Some(visit) = self.visit.filter(|it| world.visit(*it).is_open()) else { return };
        let (number, qos) = (world.history.devices.posts.len() + 1, any_qos(world));
        let payload = format!("post {number} {}", pick(&mut world.rng, ["", "", "", POISON]));
        let local = pick(&mut world.rng, TOPICS);
        // The outsider keeps off the topics of the ordinary clients, which know only their own messages.
        let is_trespass = self.credentials.tenant().is_none() || world.rng.u32(..16) == 0;
        let foreign = namespace(pick(&mut world.rng, TENANTS)).qualify("t/a");
        let publish = Publish {
            qos,
            // A packet id is used once, so none that a session remembers can swallow a message.
            id: PacketId::new(number as u16).filter(|_| qos > QoS::AtMostOnce),
            retain: local.starts_with("r/"),
            topic: if is_trespass { &foreign } else { local },
            payload: payload.as_bytes(),
            ..Publish::default()
        };
        world.send(visit, Packet::Publish(publish));
    }
}

/// The qualified client ids of the devices in the tenants.
pub fn session_ids() -> impl Iterator<Item = String> {
    credentials(0..=DEVICES_PER_TENANT).map(|it| qualify(&it, &it.client_id))
}

fn credentials(numbers: std::ops::RangeInclusive<usize>) -> impl Iterator<Item = Credentials> {
    numbers.flat_map(|number| {
        TENANTS.map(|it| Credentials::new(&format!("device-{number}@{it}"), &client_id(number)))
    })
}

fn qualify(credentials: &Credentials, name: &str) -> String {
    credentials.tenant().map_or(name.into(), |tenant| namespace(tenant).qualify(name))
}

fn namespace(tenant: &str) -> Namespace {
    Namespace::new(tenant).expect("the name is valid")
}

fn any_qos(world: &mut World) -> QoS {
    pick(&mut world.rng, [QoS::AtMostOnce, QoS::AtLeastOnce, QoS::AtLeastOnce, QoS::ExactlyOnce])
}

/// Connects, and reads until nothing has come for a while. Returns whether the connection has lasted.
fn drain(world: &mut World, credentials: &Credentials) -> bool {
    let node = world.any_node();
    let (visit, mut read) = (world.log_in(node, credentials, hello(true)), None);
    while read.replace(world.visit(visit).frames.len()) != Some(world.visit(visit).frames.len()) {
        world.run_for(SECOND / 2);
    }
    let has_lasted = world.watch(visit, STREAM_FILTER);
    world.hang_up(visit);
    has_lasted
}
