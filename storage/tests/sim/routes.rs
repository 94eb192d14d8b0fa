//! The broker's side of the engine: a routing table and a mailbox for each connection.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use keelmq_protocol::{Lift, QoS, Terms, matches};
use keelmq_storage::{
    ConnectionId, Event, Host, Message, RouteChange, SessionKey, ShardId, Targets,
};

/// Shared, so that what an engine said before it failed can still be acted on.
#[derive(Clone, Default)]
pub struct Routes(Rc<RefCell<State>>);

#[derive(Default)]
struct State {
    shards: BTreeMap<(String, ShardId), Lift>,
    /// By group and pattern.
    groups: BTreeMap<(String, String), BTreeMap<SessionKey, Terms>>,
    turn: usize,
    unflushed: Vec<(ConnectionId, Event)>,
    mailboxes: BTreeMap<ConnectionId, VecDeque<Event>>,
}

impl Routes {
    /// Empty routes whose groups begin with the member at `turn`.
    pub fn starting_at(turn: usize) -> Self {
        Self(Rc::new(RefCell::new(State { turn, ..State::default() })))
    }

    pub fn targets(&self, message: &Message) -> Targets {
        let (mut state, parts) = (self.state(), message.parts());
        let mut targets = Targets { retain: parts.retain, ..Targets::default() };
        let wanted = |pattern: &str| matches(pattern, message.topic());
        for ((pattern, shard), lift) in &state.shards {
            if wanted(pattern) && *lift >= Lift::needed_by(parts.qos, parts.retain) {
                targets.shards.insert(*shard);
            }
        }
        if parts.qos == QoS::AtMostOnce {
            return targets;
        }
        for (_, members) in state.groups.iter().filter(|((_, pattern), _)| wanted(pattern)) {
            let picked = members.iter().cycle().nth(state.turn % members.len().max(1));
            let picked = picked.map(|(key, terms)| (*key, terms.grant(parts.qos, parts.retain)));
            targets.members.extend(picked.filter(|(_, grant)| grant.qos > QoS::AtMostOnce));
        }
        state.turn += 1;
        targets
    }

    pub fn next_event(&self, connection: ConnectionId) -> Option<Event> {
        self.state().mailboxes.get_mut(&connection)?.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        let state = self.state();
        state.shards.is_empty() && state.groups.values().all(BTreeMap::is_empty)
    }

    fn state(&self) -> RefMut<'_, State> {
        self.0.borrow_mut()
    }
}

impl Host for Routes {
    fn notify(&mut self, connection: ConnectionId, event: Event) {
        self.state().unflushed.push((connection, event));
    }

    fn route(&mut self, change: RouteChange<'_>) {
        let mut state = self.state();
        match change {
            RouteChange::Shard { pattern, shard, wanted } => {
                let route = (pattern.to_owned(), shard);
                let before = match wanted {
                    Some(lift) => state.shards.insert(route, lift),
                    None => state.shards.remove(&route),
                };
                assert!(
                    before != wanted,
                    "the route of {pattern} to {shard:?} was announced twice"
                );
            }
            RouteChange::Member { pattern, group, session, seat } => {
                let members = state.groups.entry((group.into(), pattern.into())).or_default();
                match seat.map(|(terms, _)| terms) {
                    Some(terms) => members.insert(session, terms),
                    None => members.remove(&session),
                };
            }
        }
    }

    fn publish_will(&mut self, will: &Message, _: keelmq_storage::Origin) -> Targets {
        self.targets(will)
    }

    fn flush(&mut self) {
        let state = &mut *self.state();
        for (connection, event) in state.unflushed.drain(..) {
            state.mailboxes.entry(connection).or_default().push_back(event);
        }
    }
}
