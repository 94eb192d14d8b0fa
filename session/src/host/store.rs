//! Turns what the store has to say into mail for the workers, and changes to the routes.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelmq_protocol::Access;
use keelmq_storage::drops::DropCause;
use keelmq_storage::identity::{Identity, Principal};
use keelmq_storage::ids::{ConnectionId, Incarnation, ShardId};
use keelmq_storage::message::Message;
use keelmq_storage::request::{Event, Host};
use keelmq_storage::route::{QueueSource, RouteChange, Targets};

use crate::access::AccessControl;
use crate::routes::{Headers, Recipients};
use crate::shared::{LargeQueueFilter, Mail, MailSender, Shared};

pub struct StoreHost {
    pub(super) shared: Arc<Shared>,
    pub(super) mail: MailSender,
    /// A copy of the shared rules, which is read without a lock.
    access: Arc<dyn AccessControl>,
    access_version: u64,
    /// The queues for which each shard has last asked to refuse publishes.
    large_queues: BTreeMap<ShardId, Vec<QueueSource>>,
}

impl StoreHost {
    pub fn new(shared: Arc<Shared>) -> Self {
        let (access_version, access) = (shared.access.version(), shared.access.rules());
        let mail = MailSender::new(shared.mailboxes.clone());
        Self { shared, mail, access, access_version, large_queues: BTreeMap::new() }
    }

    #[inline]
    fn current_access(&mut self) -> &dyn AccessControl {
        let version = self.shared.access.version();
        if version != self.access_version {
            (self.access_version, self.access) = (version, self.shared.access.rules());
        }
        &*self.access
    }
}

impl Host for StoreHost {
    #[inline]
    fn notify(&mut self, connection: ConnectionId, event: Event) {
        self.mail.add(connection, Mail::Event(connection, event), 0);
    }

    fn route(&mut self, change: RouteChange<'_>) {
        self.shared.routes.write().apply(change);
    }

    fn publish_will(&mut self, will: &Message, _: Incarnation) -> Targets {
        let mut recipients = Recipients::default();
        let targets = self.shared.routes.read().find(Headers::of(will), &mut recipients);
        for (connection, grant) in recipients.list {
            self.mail.add(connection, Mail::Publish(connection, will.clone(), grant), 0);
        }
        // The client's next connection may be accepted before the next flush. What that one
        // publishes must not overtake the will.
        self.flush();
        targets
    }

    fn allows_will(&mut self, author: &Principal, topic: &str) -> bool {
        let Principal { client_id, identity } = author;
        let is_allowed = self.current_access().allows(client_id, identity, Access::Write, topic);
        if !is_allowed {
            let client = &**client_id;
            tracing::warn!(client, topic, "dropped a will or a delayed message: not authorized");
            // The first worker keeps the count.
            self.mail.add(ConnectionId(0), Mail::CountDrop(DropCause::NotAuthorized), 0);
        }
        is_allowed
    }

    #[inline]
    fn restricts_reading(&mut self) -> bool {
        self.current_access().restricts_topics()
    }

    fn may_read(&self, client_id: &str, identity: &Identity, topic: &str) -> bool {
        self.access.allows(client_id, identity, Access::Read, topic)
    }

    fn refuse(&mut self, shard: ShardId, queues: Vec<QueueSource>) {
        let known = self.large_queues.entry(shard).or_default();
        if *known == queues {
            return;
        }
        *known = queues;
        let filter = LargeQueueFilter::of(self.large_queues.values().flatten()).map(Arc::new);
        self.mail.add_to_all(|| Mail::LargeQueues(filter.clone()));
    }

    fn flush(&mut self) {
        self.mail.post();
    }
}
