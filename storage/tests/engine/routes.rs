//! The broker's side of the engine: a routing table and a mailbox for each connection.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use keelmq_protocol::{Lift, QoS, matches};
use keelmq_storage::ids::{ConnectionId, QueueKey, ShardId};
use keelmq_storage::message::Message;
use keelmq_storage::request::{Event, Host};
use keelmq_storage::route::{RouteChange, Targets};

/// Shared, so that what an engine said before it failed can still be acted on.
#[derive(Clone, Default)]
pub struct Routes(Rc<RefCell<State>>);

#[derive(Default)]
struct State {
    shards: BTreeMap<(String, ShardId), Lift>,
    /// With their patterns, and whether they are streams.
    backlogs: BTreeSet<(String, QueueKey, bool)>,
    unflushed: Vec<(ConnectionId, Event)>,
    mailboxes: BTreeMap<ConnectionId, VecDeque<Event>>,
}

impl Routes {
    pub fn targets(&self, message: &Message) -> Targets {
        let (state, parts) = (self.state(), message.parts());
        let (wanted, is_stored) =
            (|it: &str| matches(it, message.topic()), parts.qos > QoS::AtMostOnce);
        let needed = Lift::needed_by(parts.qos, parts.retain);
        let shards =
            state.shards.iter().filter(|(route, lift)| **lift >= needed && wanted(&route.0));
        let backlogs = state.backlogs.iter().filter(|it| (is_stored || it.2) && wanted(&it.0));
        Targets {
            shards: shards.map(|((_, shard), _)| *shard).collect(),
            backlogs: backlogs.map(|(_, backlog, _)| *backlog).collect(),
            retain: parts.retain,
            ..Targets::default()
        }
    }

    pub fn next_event(&self, connection: ConnectionId) -> Option<Event> {
        self.state().mailboxes.get_mut(&connection)?.pop_front()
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
            RouteChange::Backlog { pattern, backlog, wanted, .. }
            | RouteChange::Stream { pattern, backlog, wanted, .. } => {
                let is_stream = matches!(change, RouteChange::Stream { .. });
                let (route, all) = ((pattern.into(), backlog, is_stream), &mut state.backlogs);
                let changed = if wanted { all.insert(route) } else { all.remove(&route) };
                assert!(changed, "the route of {pattern} to {backlog:?} was announced twice");
            }
        }
    }

    fn publish_will(&mut self, will: &Message, _: keelmq_storage::ids::Incarnation) -> Targets {
        self.targets(will)
    }

    fn flush(&mut self) {
        let state = &mut *self.state();
        for (connection, event) in state.unflushed.drain(..) {
            state.mailboxes.entry(connection).or_default().push_back(event);
        }
    }
}
