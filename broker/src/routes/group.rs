//! A shared subscription, whose members take turns (MQTT-4.8.2).

use std::sync::atomic::{AtomicUsize, Ordering};

use keelmq_protocol::{Grant, QoS, Terms};
use keelmq_storage::{ConnectionId, SessionKey, Targets};
use smallvec::SmallVec;

use super::{Subscriber, set_sorted};

pub struct Group {
    name: Box<str>,
    connected: SmallVec<[(Subscriber, Terms); 1]>,
    /// The persistent members at QoS 1 or 2, connected or not.
    stored: SmallVec<[(SessionKey, Terms); 1]>,
    turn: AtomicUsize,
}

impl Group {
    pub fn new(name: &str) -> Self {
        let (connected, stored) = Default::default();
        Self { name: name.into(), connected, stored, turn: AtomicUsize::new(0) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_empty(&self) -> bool {
        self.connected.is_empty() && self.stored.is_empty()
    }

    pub fn set_connected(&mut self, member: Subscriber, terms: Option<Terms>) {
        set_sorted(&mut self.connected, member, terms);
    }

    pub fn set_stored(&mut self, member: SessionKey, terms: Option<Terms>) {
        let terms = terms.filter(|terms| terms.options.qos > QoS::AtMostOnce);
        set_sorted(&mut self.stored, member, terms);
    }

    /// Gives a message to the next connected member, or if there is none to an absent one.
    pub fn pick(
        &self,
        qos: QoS,
        retain: bool,
        direct: &mut Vec<(ConnectionId, Grant)>,
        targets: &mut Targets,
    ) {
        let turn = self.turn.fetch_add(1, Ordering::Relaxed);
        if let Some(index) = turn.checked_rem(self.connected.len()) {
            let (Subscriber { connection, session }, terms) = self.connected[index];
            let grant = terms.grant(qos, retain);
            match session.filter(|_| grant.qos > QoS::AtMostOnce) {
                Some(session) => targets.members.push((session, grant)),
                None => direct.push((connection, grant)),
            }
        } else if let Some(index) = turn.checked_rem(self.stored.len())
            && qos > QoS::AtMostOnce
        {
            let (session, terms) = self.stored[index];
            targets.members.push((session, terms.grant(qos, retain)));
        }
    }
}
