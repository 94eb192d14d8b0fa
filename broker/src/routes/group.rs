//! A shared subscription (MQTT-4.8.2). What its backlog does not take, its members get in turn.

use std::sync::atomic::{AtomicUsize, Ordering};

use keelmq_protocol::{Grant, QoS, Terms};
use keelmq_storage::identity::Principal;
use keelmq_storage::ids::{ConnectionId, QueueKey};
use keelmq_storage::route::Targets;
use smallvec::SmallVec;

use super::{Envelope, Subscriber, set_sorted};
use crate::auth::{Access, Gate};

/// The name of the group that has a pattern's streams as its backlogs, and no members.
pub const STREAMS: &str = "";

pub struct Group {
    name: Box<str>,
    connected: SmallVec<[(Subscriber, Seat); 1]>,
    /// A shared subscription has two only while one replaces the other.
    backlogs: SmallVec<[QueueKey; 1]>,
    turn: AtomicUsize,
}

type Seat = (Terms, Principal);

/// No member may read the message.
pub struct Barred;

impl Group {
    pub fn new(name: &str) -> Self {
        let (connected, backlogs) = Default::default();
        Self { name: name.into(), connected, backlogs, turn: AtomicUsize::new(0) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_empty(&self) -> bool {
        self.connected.is_empty() && self.backlogs.is_empty()
    }

    pub fn set_connected(&mut self, member: Subscriber, seat: Option<Seat>) {
        set_sorted(&mut self.connected, member, seat);
    }

    pub fn set_backlog(&mut self, backlog: QueueKey, wanted: bool) {
        self.backlogs.retain(|known| *known != backlog);
        self.backlogs.extend(wanted.then_some(backlog));
    }

    /// Gives a message to the backlog, or else to the next connected member. A member that may not
    /// read it is passed over, so that joining cannot deprive the others.
    pub fn pick(
        &self,
        Envelope { topic, qos, retain, .. }: Envelope<'_>,
        gate: Option<&Gate>,
        direct: &mut Vec<(ConnectionId, Grant)>,
        targets: &mut Targets,
    ) -> Result<(), Barred> {
        if &*self.name == STREAMS {
            for backlog in &self.backlogs {
                // A stream whose filter changes has both for a moment.
                if !targets.backlogs.contains(backlog) {
                    targets.backlogs.push(*backlog);
                }
            }
            return Ok(());
        }
        if let Some(backlog) = self.backlogs.last().filter(|_| qos > QoS::AtMostOnce) {
            targets.backlogs.push(*backlog);
            return Ok(());
        }
        let turn = self.turn.fetch_add(1, Ordering::Relaxed).checked_rem(self.connected.len());
        let (before, after) = self.connected.split_at(turn.unwrap_or(0));
        // A member that needs the backlog has no SUBACK until the route to that is here.
        let mut able = after.iter().chain(before).filter(|(member, (terms, _))| {
            member.session.is_none() || qos.min(terms.options.qos) == QoS::AtMostOnce
        });
        let mut is_barred = false;
        let picked = able.find(|(_, (_, who))| {
            is_barred = gate
                .is_some_and(|it| !it.allows(&who.client_id, &who.identity, Access::Read, topic));
            !is_barred
        });
        if let Some((Subscriber { node, connection, .. }, (terms, _))) = picked {
            let pick = (*connection, terms.grant_apart(qos, retain));
            match node {
                Some(node) => targets.relay_to(*node).members.push(pick),
                None => direct.push(pick),
            }
        }
        if is_barred { Err(Barred) } else { Ok(()) }
    }
}
