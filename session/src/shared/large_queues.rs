//! Tells whether a message would go to a queue that takes most of its volume.
//!
//! The shards say which queues those are. Each worker then refuses such a publish itself, before any
//! subscriber has it. So other publishes need not ask a shard first, and are not refused with it.

use std::collections::BTreeMap;

use keelmq_protocol::{Access, QoS, Terms, TopicTree};
use keelmq_storage::identity::Principal;
use keelmq_storage::ids::{QueueKey, ShardId};
use keelmq_storage::message::Parts;
use keelmq_storage::route::{QueueSource, Targets};

use crate::access::AccessControl;

/// What the shards have last said.
#[derive(Default)]
pub(crate) struct LargeQueues {
    by_shard: BTreeMap<ShardId, Vec<QueueSource>>,
    /// `None` unless some queue takes most of its volume.
    pub(crate) filter: Option<Box<LargeQueueFilter>>,
}

#[derive(Default)]
pub(crate) struct LargeQueueFilter {
    subscriptions: TopicTree<Vec<(ShardId, Principal, Terms)>>,
    /// With its members, if it takes only the messages that one of them may read.
    backlogs: BTreeMap<QueueKey, Option<Vec<Principal>>>,
}

impl LargeQueues {
    pub(crate) fn set(&mut self, shard: ShardId, queues: Vec<QueueSource>) {
        let known = self.by_shard.entry(shard).or_default();
        if *known != queues {
            *known = queues;
            self.filter = LargeQueueFilter::of(self.by_shard.values().flatten()).map(Box::new);
        }
    }
}

impl LargeQueueFilter {
    /// `None` if there are none.
    fn of<'a>(queues: impl Iterator<Item = &'a QueueSource>) -> Option<Self> {
        let mut filter = None::<Self>;
        for queue in queues {
            let Self { subscriptions: tree, backlogs } = filter.get_or_insert_default();
            match queue {
                QueueSource::Session { shard, owner, subscriptions } => {
                    for (pattern, terms) in subscriptions {
                        tree.get_or_default(pattern).push((*shard, owner.clone(), *terms));
                    }
                }
                QueueSource::Backlog { key, readers } => _ = backlogs.insert(*key, readers.clone()),
            }
        }
        filter
    }

    /// Takes the targets that lead to such a queue out of `targets`, and says whether there were any.
    #[cold]
    pub(crate) fn remove_from(
        &self,
        targets: &mut Targets,
        topic: &str,
        parts: &Parts<'_>,
        access: &dyn AccessControl,
    ) -> bool {
        let may_read =
            |who: &Principal| access.allows(&who.client_id, &who.identity, Access::Read, topic);
        let before = (targets.shards, targets.backlogs.len());
        targets.backlogs.retain(|key| {
            let readers = self.backlogs.get(key);
            !readers.is_some_and(|it| it.as_ref().is_none_or(|all| all.iter().any(may_read)))
        });
        self.subscriptions.for_each_match(topic, |subscriptions| {
            for (shard, owner, terms) in subscriptions {
                let is_own =
                    terms.options.no_local && parts.publisher == owner.client_id.as_bytes();
                let is_queued = terms.grant(parts.qos, parts.retain).qos > QoS::AtMostOnce;
                if is_queued && !is_own && may_read(owner) {
                    targets.shards.remove(*shard);
                }
            }
        });
        before != (targets.shards, targets.backlogs.len())
    }
}
