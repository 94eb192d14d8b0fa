//! The subscriptions of a shard's sessions, and which queues a message goes to.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::{Filter, Grant, Lift, REPLAY_PREFIX, SortedList, Terms, TopicTree};

use super::filters::Filters;
use super::state::Session;
use super::table::Sessions;
use crate::disk::Family;
use crate::format::encode;
use crate::ids::{QueueId, ShardId};
use crate::message::Message;
use crate::route::{Queues, RouteChange};
use crate::session::Subscription;
use crate::shard::context::ShardContext;
use crate::shard::effects::{Effects, NoEffects};
use crate::shard::slice::{KEY_UNITS, Slice};
use crate::shard::tables::Tables;
use crate::tally::subscription_weight;

#[derive(Default)]
pub(crate) struct Subscriptions {
    subscribers: TopicTree<Subscribers>,
    /// The filters that ended sessions have left in the tree and on disk, in ascending order. They
    /// match nothing, and are removed a slice at a time. The header stores the ids.
    pub(crate) ended: BTreeMap<QueueId, Vec<Box<str>>>,
    /// How many there are, of any kind.
    pub(crate) len: u64,
    /// It includes those of ended sessions, which still take memory.
    pub(crate) weight: u64,
    /// Kept only for its capacity.
    pub(crate) matches: Vec<(QueueId, Terms)>,
}

impl Subscriptions {
    /// The `ended` sessions get their filters through [`Self::load_ended`].
    pub(crate) fn new(ended: BTreeSet<QueueId>) -> Self {
        Self { ended: ended.into_iter().map(|id| (id, Vec::new())).collect(), ..Self::default() }
    }

    /// The sessions that get `message` through their queues.
    pub(crate) fn recipients<'m>(
        &self,
        sessions: &Sessions,
        message: &Message,
        matches: &'m mut Vec<(QueueId, Terms)>,
    ) -> impl Iterator<Item = (QueueId, Grant)> + use<'m> {
        let parts = message.parts();
        let is_publisher = |id: &QueueId| {
            sessions.get(id).is_some_and(|it| it.record.client_id.as_bytes() == parts.publisher)
        };
        matches.clear();
        self.subscribers.for_each_match(parts.topic, |subscribers| {
            // MQTT-3.8.3-3
            subscribers.list.for_each(|entry @ (id, terms)| {
                if !(terms.options.no_local && is_publisher(id)) {
                    matches.push(*entry);
                }
            });
        });
        if !self.ended.is_empty() {
            matches.retain(|(id, _)| !self.ended.contains_key(id));
        }
        Grant::merge(matches, parts.qos, parts.retain)
            .filter_map(|(id, grant, is_queued)| is_queued.then_some((id, grant)))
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
        let weight = subscription_weight(&subscription.filter);
        if session.subscriptions.insert(subscription) {
            (self.len, self.weight) = (self.len + 1, self.weight + weight);
        }
    }

    pub(crate) fn remove(
        &mut self,
        context: &mut ShardContext,
        session: &mut Session,
        filter: &str,
        effects: &mut impl Effects,
    ) {
        if session.subscriptions.remove(filter) {
            self.len -= 1;
            self.delete(context, session.inflight.queue.owner, filter, effects);
        }
    }

    /// Takes over the filters of a session that has ended, and removes some of them.
    pub(crate) fn end(
        &mut self,
        context: &mut ShardContext,
        (id, filters): (QueueId, Filters),
        slice: &mut Slice,
        effects: &mut impl Effects,
    ) {
        self.len -= filters.len() as u64;
        self.remove_some(context, (id, filters.into_filters()), slice, effects);
    }

    /// Removes some of the filters that ended sessions have left.
    pub(crate) fn remove_ended(
        &mut self,
        context: &mut ShardContext,
        mut slice: Slice,
        effects: &mut impl Effects,
    ) {
        while !slice.is_spent()
            && let Some(ended) = self.ended.pop_first()
        {
            self.remove_some(context, ended, &mut slice, effects);
        }
    }

    /// Takes a stored filter into memory, and returns whether an ended session has left it.
    pub(crate) fn load_ended(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        Subscription { filter, terms, .. }: Subscription,
    ) -> bool {
        if !self.ended.contains_key(&id) {
            return false;
        }
        self.index(context, id, &filter, Some(terms), &mut NoEffects);
        self.weight += subscription_weight(&filter);
        self.ended.entry(id).or_default().push(filter);
        true
    }

    pub(crate) fn routes(
        &self,
        shard: ShardId,
        sessions: &Sessions,
        visit: &mut impl FnMut(RouteChange<'_>),
    ) {
        let stores = |(_, terms): &&(QueueId, Terms)| terms.can_queue();
        let mut show = |id: QueueId, pattern: &str| {
            if let Some(all) = self.subscribers.get(pattern)
                && all.list.iter().find(stores).is_some_and(|(first, _)| *first == id)
            {
                visit(RouteChange::Shard { pattern, shard, wanted: all.wanted() });
            }
        };
        // Sessions lie in memory in about the order of their ids, so this order is the fastest.
        let mut sessions = Vec::from_iter(sessions.iter());
        sessions.sort_unstable_by_key(|(id, _)| *id);
        for (id, session) in sessions {
            session.subscriptions.iter().for_each(|(filter, _)| show(id, filter));
        }
        for (id, filters) in &self.ended {
            filters.iter().for_each(|filter| show(*id, filter));
        }
    }

    fn remove_some(
        &mut self,
        context: &mut ShardContext,
        (id, mut filters): (QueueId, Vec<Box<str>>),
        slice: &mut Slice,
        effects: &mut impl Effects,
    ) {
        while !slice.is_spent()
            && let Some(filter) = filters.pop()
        {
            self.delete(context, id, &filter, effects);
            slice.spend(units_of(&filter));
        }
        self.ended.extend((!filters.is_empty()).then_some((id, filters)));
    }

    fn delete(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        filter: &str,
        effects: &mut impl Effects,
    ) {
        context.tables.delete(Family::Sessions, context.tables.key(&[id.0], filter.as_bytes()));
        self.weight -= subscription_weight(filter);
        self.index(context, id, filter, None, effects);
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
    list: SortedList<QueueId, Terms>,
    /// How many of them can queue. The others only add their subscription ids.
    storing: u32,
    /// How many lift retained messages only, and how many lift all.
    lifting_retained: u32,
    lifting_all: u32,
}

impl Subscribers {
    fn set(&mut self, id: QueueId, terms: Option<Terms>) {
        self.list.set(id, terms).into_iter().for_each(|old| self.count(old, -1));
        terms.into_iter().for_each(|new| self.count(new, 1));
    }

    fn count(&mut self, terms: Terms, sign: i32) {
        let add = |count: &mut u32, is_counted: bool| {
            *count = count.wrapping_add_signed(sign * i32::from(is_counted));
        };
        add(&mut self.storing, terms.can_queue());
        add(&mut self.lifting_retained, terms.lift == Lift::Retained);
        add(&mut self.lifting_all, terms.lift >= Lift::All);
    }

    fn wanted(&self) -> Option<Queues> {
        let lift = match (self.lifting_all, self.lifting_retained) {
            (1.., _) => Lift::All,
            (0, 1..) => Lift::Retained,
            (0, 0) => Lift::Never,
        };
        (self.storing > 0).then(|| Queues::new(lift, self.storing))
    }
}

/// The work of adding or removing a subscription.
pub(crate) fn units_of(filter: &str) -> usize {
    KEY_UNITS + filter.len() / 64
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
