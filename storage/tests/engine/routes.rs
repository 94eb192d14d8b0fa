//! The broker's side of the store: a routing table, a mailbox for its one worker, and one for each
//! connection.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use keelmq_protocol::{Lift, QoS, matches};
use keelmq_storage::directory::{Catalog, CatalogUpdate};
use keelmq_storage::host::Host;
use keelmq_storage::ids::{ConnectionId, Incarnation, QueueKey, ShardId};
use keelmq_storage::message::Message;
use keelmq_storage::request::Event;
use keelmq_storage::route::{Queues, Relay, RouteChange, Targets};
use keelmq_storage::store::ProposerMail;

/// Shared, so that what a store said before it failed can still be acted on.
#[derive(Clone, Default)]
pub struct Routes(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    shards: BTreeMap<(String, ShardId), Queues>,
    /// With their patterns, and whether they are streams.
    backlogs: BTreeSet<(String, QueueKey, bool)>,
    catalog: Catalog,
    mail: Vec<ProposerMail>,
    mailboxes: BTreeMap<ConnectionId, VecDeque<Event>>,
}

impl Routes {
    pub fn targets(&self, message: &Message) -> Targets {
        let (state, parts) = (self.state(), message.parts());
        let (wanted, is_stored) =
            (|it: &str| matches(it, message.topic()), parts.qos > QoS::AtMostOnce);
        let needed = Lift::needed_by(parts.qos, parts.retain);
        let shards =
            state.shards.iter().filter(|(route, it)| it.lift >= needed && wanted(&route.0));
        let backlogs = state.backlogs.iter().filter(|it| (is_stored || it.2) && wanted(&it.0));
        Targets {
            shards: shards.map(|((_, shard), _)| *shard).collect(),
            backlogs: backlogs.map(|(_, backlog, _)| *backlog).collect(),
            retain: parts.retain,
            ..Targets::default()
        }
    }

    /// As the store has announced it.
    pub fn catalog(&self) -> Catalog {
        self.state().catalog.clone()
    }

    pub fn next_event(&self, connection: ConnectionId) -> Option<Event> {
        self.state().mailboxes.get_mut(&connection)?.pop_front()
    }

    pub fn notify(&self, connection: ConnectionId, event: Event) {
        self.state().mailboxes.entry(connection).or_default().push_back(event);
    }

    pub fn take_mail(&self) -> Vec<ProposerMail> {
        std::mem::take(&mut self.state().mail)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl Host for Routes {
    fn post(&self, mail: Vec<(usize, ProposerMail)>) {
        self.state().mail.extend(mail.into_iter().map(|(_, mail)| mail));
    }

    fn route(&self, change: RouteChange<'_>) {
        let mut state = self.state();
        match change {
            RouteChange::Shard { pattern, shard, wanted } => {
                let route = (pattern.to_owned(), shard);
                let before = match wanted {
                    Some(queues) => state.shards.insert(route, queues),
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

    fn update_catalog(&self, update: CatalogUpdate) {
        let catalog = &mut self.state().catalog;
        match update {
            CatalogUpdate::Whole(whole) => *catalog = *whole,
            CatalogUpdate::Changes(all) => all.into_iter().for_each(|it| _ = catalog.apply(it)),
        }
    }

    fn route_will(&self, will: &Message, _: Incarnation) -> Targets {
        self.targets(will)
    }

    fn deliver(&self, _: Vec<(Message, Relay)>) {
        unreachable!("no will is routed to a connection");
    }
}
