//! The subscriptions of a shard's sessions, and which queues a message goes to.

use keelmq_protocol::{Filter, Grant, Lift, QoS, REPLAY_PREFIX, Terms, TopicTree};
use smallvec::SmallVec;

use super::state::Session;
use super::table::Sessions;
use crate::disk::Family;
use crate::format::encode;
use crate::ids::{QueueId, ShardId};
use crate::message::Message;
use crate::route::{Queues, RouteChange};
use crate::session::Subscription;
use crate::shard::context::ShardContext;
use crate::shard::effects::Effects;
use crate::shard::tables::Tables;

#[derive(Default)]
pub(crate) struct Subscriptions {
    subscribers: TopicTree<Subscribers>,
    /// How many there are, of any kind.
    pub(crate) len: u64,
    /// Kept only for its capacity.
    pub(crate) matches: Vec<(QueueId, Terms)>,
}

impl Subscriptions {
    /// The sessions that get `message` at QoS 1 or 2. At QoS 0 it does not pass through a queue.
    pub(crate) fn recipients<'m>(
        &self,
        sessions: &Sessions,
        message: &Message,
        matches: &'m mut Vec<(QueueId, Terms)>,
    ) -> impl Iterator<Item = (QueueId, Grant)> + use<'m> {
        let parts = message.parts();
        let is_publisher =
            |id: &QueueId| sessions[id].record.client_id.as_bytes() == parts.publisher;
        matches.clear();
        self.subscribers.for_each_match(parts.topic, |subscribers| {
            // MQTT-3.8.3-3
            for entry @ (id, terms) in &subscribers.list {
                if !(terms.options.no_local && is_publisher(id)) {
                    matches.push(*entry);
                }
            }
        });
        Grant::merge(matches, parts.qos, parts.retain)
            .filter(|(_, grant)| grant.qos > QoS::AtMostOnce)
    }

    /// Takes a subscription into memory, in place of any with the same filter (MQTT-3.8.4-3).
    pub(crate) fn add(
        &mut self,
        context: &mut ShardContext,
        session: &mut Session,
        subscription: Subscription,
        effects: &mut impl Effects,
    ) {
        let id = session.inflight.queue.owner;
        self.index(context, id, &subscription.filter, Some(subscription.terms), effects);

        match session.subscription_index(&subscription.filter) {
            Ok(index) => session.subscriptions[index] = subscription,
            Err(index) => {
                session.subscriptions.insert(index, subscription);
                self.len += 1;
            }
        }
    }

    /// Deletes a subscription that has been taken out of its session.
    pub(crate) fn remove(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        filter: &str,
        effects: &mut impl Effects,
    ) {
        self.len -= 1;
        context.tables.delete(Family::Sessions, context.tables.key(&[id.0], filter.as_bytes()));
        self.index(context, id, filter, None, effects);
    }

    pub(crate) fn routes(
        &self,
        shard: ShardId,
        sessions: &Sessions,
        visit: &mut impl FnMut(RouteChange<'_>),
    ) {
        let stores = |(_, terms): &&(QueueId, Terms)| terms.can_queue();
        // Sessions lie in memory in about the order of their ids, so this order is the fastest.
        let mut sessions = Vec::from_iter(sessions.iter());
        sessions.sort_unstable_by_key(|(id, _)| *id);
        for (id, session) in sessions {
            for Subscription { filter: pattern, .. } in &session.subscriptions {
                if let Some(all) = self.subscribers.get(pattern)
                    && all.list.iter().find(stores).is_some_and(|(first, _)| *first == id)
                {
                    visit(RouteChange::Shard { pattern, shard, wanted: all.wanted() });
                }
            }
        }
    }

    /// Sets or removes a session's terms in the tree, and announces a change of route.
    fn index(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        filter: &str,
        terms: Option<Terms>,
        effects: &mut impl Effects,
    ) {
        let Some(pattern) = ordinary_pattern(filter) else { return };
        let subscribers = self.subscribers.get_or_default(pattern);
        let was_wanted = subscribers.wanted();
        subscribers.set(id, terms);
        let wanted = subscribers.wanted();
        if subscribers.list.is_empty() {
            self.subscribers.remove(pattern);
        }
        // The logs of format 1 counted no change of route for the number of queues.
        let lift = |queues: Option<Queues>| queues.map(|it| it.lift);
        if wanted != was_wanted && (!context.is_format_1 || lift(wanted) != lift(was_wanted)) {
            context.route_version += 1;
            effects.route(RouteChange::Shard { pattern, shard: context.tables.shard, wanted });
        }
    }
}

/// The sessions that subscribe to one pattern, other than through a shared subscription.
#[derive(Debug, Default)]
struct Subscribers {
    /// Sorted by session.
    list: SmallVec<[(QueueId, Terms); 1]>,
    /// How many of them are at QoS 1 or 2. The others only add their subscription ids.
    storing: u32,
    /// The highest lift among them.
    lift: Lift,
}

impl Subscribers {
    fn set(&mut self, id: QueueId, terms: Option<Terms>) {
        let index = self.list.partition_point(|(known, _)| *known < id);
        if self.list.get(index).is_some_and(|(known, _)| *known == id) {
            let (_, old) = self.list.remove(index);
            self.storing -= u32::from(old.can_queue());
            if old.lift > Lift::Never {
                self.lift = self.list.iter().map(|(_, it)| it.lift).max().unwrap_or_default();
            }
        }
        if let Some(terms) = terms {
            self.storing += u32::from(terms.can_queue());
            self.lift = self.lift.max(terms.lift);
            self.list.insert(index, (id, terms));
        }
    }

    fn wanted(&self) -> Option<Queues> {
        (self.storing > 0).then(|| Queues::new(self.lift, self.storing))
    }
}

pub(crate) fn save_subscription(tables: &mut Tables, id: QueueId, subscription: &Subscription) {
    let key = tables.key(&[id.0], subscription.filter.as_bytes());
    tables.put(Family::Sessions, key, encode(&(subscription.terms, &subscription.retained)));
}

/// `None` for a subscription that gets its messages from a backlog.
pub(crate) fn ordinary_pattern(filter: &str) -> Option<&str> {
    let Filter { group, pattern } = Filter::parse(filter).ok()?;
    (group.is_none() && !pattern.starts_with(REPLAY_PREFIX)).then_some(pattern)
}
