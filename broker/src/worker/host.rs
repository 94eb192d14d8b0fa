//! Carries what the commit thread has to say to the workers.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelmq_storage::drops::DropCause;
use keelmq_storage::identity::{Identity, Principal};
use keelmq_storage::ids::{ConnectionId, Incarnation, ShardId};
use keelmq_storage::message::Message;
use keelmq_storage::request::{Event, Host};
use keelmq_storage::route::{QueueSource, RouteChange, Targets};
use tokio::sync::watch;

use super::{ClosedInlets, Courier, Mail};
use crate::auth::{Access, Gate};
use crate::routes::{Envelope, Recipients, SharedRoutes};

pub struct StoreHost {
    pub routes: SharedRoutes,
    pub courier: Courier,
    gates: watch::Receiver<Arc<Gate>>,
    /// The last of `gates` that was seen, which is read without a lock.
    gate: Arc<Gate>,
    /// What each shard has last asked to be refused.
    closed: BTreeMap<ShardId, Vec<QueueSource>>,
}

impl StoreHost {
    pub fn new(routes: SharedRoutes, courier: Courier, gates: watch::Receiver<Arc<Gate>>) -> Self {
        let gate = gates.borrow().clone();
        Self { routes, courier, gates, gate, closed: BTreeMap::new() }
    }

    #[inline]
    fn latest_gate(&mut self) -> &Gate {
        if self.gates.has_changed().unwrap_or(false) {
            self.gate = self.gates.borrow_and_update().clone();
        }
        &self.gate
    }
}

impl Host for StoreHost {
    #[inline]
    fn notify(&mut self, connection: ConnectionId, event: Event) {
        self.courier.add(connection, Mail::Event(connection, event), 0);
    }

    fn route(&mut self, change: RouteChange<'_>) {
        self.routes.write().apply(change);
    }

    fn publish_will(&mut self, will: &Message, _: Incarnation) -> Targets {
        let mut recipients = Recipients::default();
        let targets = self.routes.read().find(Envelope::of(will), &mut recipients);
        for (connection, grant) in recipients.list {
            self.courier.add(connection, Mail::Publish(connection, will.clone(), grant), 0);
        }
        // The client's next connection may be accepted before the next flush, and must not
        // overtake its own will.
        self.flush();
        targets
    }

    fn allows_will(&mut self, author: &Principal, topic: &str) -> bool {
        let Principal { client_id, identity } = author;
        let is_allowed = self.latest_gate().allows(client_id, identity, Access::Write, topic);
        if !is_allowed {
            tracing::warn!(
                client = &**client_id,
                topic,
                "dropped a will or a delayed message: not authorized"
            );
            let count =
                Mail::call(|it| it.borrow_mut().clients.count_drop(DropCause::NotAuthorized));
            // The first worker keeps the count.
            self.courier.add(ConnectionId(0), count, 0);
        }
        is_allowed
    }

    #[inline]
    fn restricts_reading(&mut self) -> bool {
        self.latest_gate().restricts_topics()
    }

    fn may_read(&self, client_id: &str, identity: &Identity, topic: &str) -> bool {
        self.gate.allows(client_id, identity, Access::Read, topic)
    }

    fn refuse(&mut self, shard: ShardId, sources: Vec<QueueSource>) {
        let known = self.closed.entry(shard).or_default();
        if *known == sources {
            return;
        }
        *known = sources;
        let closed = ClosedInlets::of(self.closed.values().flatten()).map(Arc::new);
        self.courier.add_to_all(|| {
            let closed = closed.clone();
            Mail::call(move |worker| worker.borrow_mut().closed = closed)
        });
    }

    fn flush(&mut self) {
        self.courier.post();
    }
}
