//! A shared subscription, whose members take turns (MQTT-4.8.2).

use std::sync::atomic::{AtomicUsize, Ordering};

use keelmq_protocol::{Grant, QoS, Terms};
use keelmq_storage::{ConnectionId, Principal, SessionKey, Targets};
use smallvec::SmallVec;

use super::{Envelope, Subscriber, set_sorted};
use crate::auth::{Access, Gate};

pub struct Group {
    name: Box<str>,
    connected: SmallVec<[(Subscriber, Seat); 1]>,
    /// The persistent members at QoS 1 or 2, connected or not.
    stored: SmallVec<[(SessionKey, Seat); 1]>,
    turn: AtomicUsize,
}

type Seat = (Terms, Principal);

/// No member may read the message.
pub struct Barred;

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

    pub fn set_connected(&mut self, member: Subscriber, seat: Option<Seat>) {
        set_sorted(&mut self.connected, member, seat);
    }

    pub fn set_stored(&mut self, member: SessionKey, seat: Option<Seat>) {
        let seat = seat.filter(|(terms, _)| terms.options.qos > QoS::AtMostOnce);
        set_sorted(&mut self.stored, member, seat);
    }

    /// Gives a message to the next connected member, or if there is none to an absent one.
    /// A member that may not read it is passed over, so that joining cannot deprive the others.
    pub fn pick(
        &self,
        Envelope { topic, qos, retain, .. }: Envelope<'_>,
        gate: Option<&Gate>,
        direct: &mut Vec<(ConnectionId, Grant)>,
        targets: &mut Targets,
    ) -> Result<(), Barred> {
        let turn = self.turn.fetch_add(1, Ordering::Relaxed);
        let may_read = |who: &Principal| {
            gate.is_none_or(|gate| gate.allows(&who.client_id, &who.identity, Access::Read, topic))
        };
        let stored = if qos > QoS::AtMostOnce { &self.stored[..] } else { &[] };
        if let Some((Subscriber { node, connection, session }, terms)) =
            next(&self.connected, turn, may_read)
        {
            let grant = terms.grant(qos, retain);
            match (session.filter(|_| grant.qos > QoS::AtMostOnce), node) {
                (Some(session), _) => targets.members.push((session, grant)),
                (None, Some(node)) => targets.relay_to(node).members.push((connection, grant)),
                (None, None) => direct.push((connection, grant)),
            }
        } else if let Some((session, terms)) = next(stored, turn, may_read) {
            targets.members.push((session, terms.grant(qos, retain)));
        } else if !self.connected.is_empty() || !stored.is_empty() {
            return Err(Barred);
        }
        Ok(())
    }
}

/// The first member from `turn` on that `may_read`.
#[inline]
fn next<K: Copy>(
    members: &[(K, Seat)],
    turn: usize,
    may_read: impl Fn(&Principal) -> bool,
) -> Option<(K, Terms)> {
    let (before, after) = members.split_at(turn.checked_rem(members.len())?);
    let (key, (terms, _)) = after.iter().chain(before).find(|(_, (_, who))| may_read(who))?;
    Some((*key, *terms))
}
