//! Tells whether a message is owed to a queue that takes most of its volume.
//!
//! The shards say which queues those are. Each worker then judges its own publishes, before anyone
//! has them, and so other traffic neither waits for a shard nor is refused along with them.

use std::collections::BTreeMap;

use keelmq_protocol::{QoS, Terms, TopicTree};
use keelmq_storage::identity::Principal;
use keelmq_storage::ids::{QueueKey, ShardId};
use keelmq_storage::message::Parts;
use keelmq_storage::route::{QueueSource, Targets};

use crate::auth::{Access, Gate};

#[derive(Default)]
pub struct ClosedInlets {
    subscriptions: TopicTree<Vec<(ShardId, Principal, Terms)>>,
    /// With the members by whose rights it is judged, if it is.
    backlogs: BTreeMap<QueueKey, Option<Vec<Principal>>>,
}

impl ClosedInlets {
    /// `None` if there are none.
    pub fn of<'a>(sources: impl Iterator<Item = &'a QueueSource>) -> Option<Self> {
        let mut closed = None::<Self>;
        for source in sources {
            let Self { subscriptions: tree, backlogs } = closed.get_or_insert_default();
            match source {
                QueueSource::Session { shard, owner, subscriptions } => {
                    for (pattern, terms) in subscriptions {
                        tree.get_or_default(pattern).push((*shard, owner.clone(), *terms));
                    }
                }
                QueueSource::Backlog { key, readers } => _ = backlogs.insert(*key, readers.clone()),
            }
        }
        closed
    }

    /// Takes the targets that lead to such a queue out of `targets`, and says whether there were any.
    #[cold]
    pub fn remove_from(
        &self,
        targets: &mut Targets,
        topic: &str,
        parts: &Parts<'_>,
        gate: &Gate,
    ) -> bool {
        let may_read =
            |who: &Principal| gate.allows(&who.client_id, &who.identity, Access::Read, topic);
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
