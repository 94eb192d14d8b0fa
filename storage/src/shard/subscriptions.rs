//! The subscriptions of a shard's sessions, and which queues a message goes to.

use keelmq_protocol::{Filter, Grant, Lift, QoS, REPLAY_PREFIX, Terms};
use smallvec::SmallVec;

use super::command::{Lease, Overflow, Replay, Share, Subscription};
use super::{Effects, RouteChange, Shard};
use crate::disk::Family;
use crate::format::encode;
use crate::ids::SessionId;
use crate::{DropCause, Host, Message, StoreError};

/// The sessions that subscribe to one pattern, other than through a shared subscription.
#[derive(Debug, Default)]
pub(super) struct Subscribers {
    /// Sorted by session.
    list: SmallVec<[(SessionId, Terms); 1]>,
    /// How many of them are at QoS 1 or 2. The others only add their subscription ids.
    storing: u32,
    /// The highest among them.
    lift: Lift,
}

impl Subscribers {
    fn set(&mut self, id: SessionId, terms: Option<Terms>) {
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

    fn wanted(&self) -> Option<Lift> {
        (self.storing > 0).then_some(self.lift)
    }
}

impl Shard {
    pub(super) fn store(
        &mut self,
        share: Share,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let message = &share.message;
        if share.retain {
            self.retain(message)?;
        }
        if share.to_subscribers {
            let mut matches = std::mem::take(&mut self.matches);
            for (id, grant) in self.recipients(message, &mut matches) {
                self.edit(id, effects, |session, cx| {
                    if share.barred.binary_search(&id).is_err() {
                        return session.enqueue(message, grant, cx);
                    }
                    session.count_drop(DropCause::NotAuthorized, cx);
                    Ok(())
                })?;
            }
            self.matches = matches;
        }
        if let Some(delay) = &share.delay {
            self.delay(message, delay);
        }
        share.backlogs.iter().try_for_each(|id| match share.barred.binary_search(id) {
            Ok(_) => self.bar_from_backlog(*id),
            Err(_) => {
                let before = self.header.drops.of(DropCause::Overflow);
                self.store_in_backlog(*id, message)?;
                effects.overflowed(*id, self.header.drops.of(DropCause::Overflow) - before);
                Ok(())
            }
        })
    }

    /// Notes in `share` which of its recipients may not read it. This is not part of applying it:
    /// the verdicts go into the log, so that a replay needs no ACL.
    pub(crate) fn screen(&mut self, share: &mut Share, host: &impl Host) {
        let (message, backlogs) = (&share.message, share.backlogs.iter().copied());
        share.barred =
            backlogs.filter(|id| self.is_barred_from_backlog(*id, message, host)).collect();
        if share.to_subscribers {
            let topic = message.topic();
            let mut matches = std::mem::take(&mut self.matches);
            let is_barred = |id: &SessionId| {
                let record = &self.sessions[id].record;
                !host.may_read(&record.client_id, &record.identity, topic)
            };
            let recipients = self.recipients(message, &mut matches).map(|(id, _)| id);
            share.barred.extend(recipients.filter(is_barred));
            self.matches = matches;
        }
        share.barred.sort_unstable();
    }

    /// The sessions that are owed `share` and have no room for it.
    pub(crate) fn full_sessions(&self, share: &Share) -> Vec<SessionId> {
        let mut owed = Vec::new();
        if share.to_subscribers {
            let mut matches = Vec::new();
            let recipients = self.recipients(&share.message, &mut matches).map(|(id, _)| id);
            owed.extend(recipients.filter(|id| share.barred.binary_search(id).is_err()));
        }
        let size = share.message.parts().size() as u64;
        owed.retain(|id| {
            self.sessions.get(id).is_some_and(|session| {
                let quota = session.quota(self.header.quota);
                let drops_instead =
                    session.record.bridge.is_some() && quota.overflow != Overflow::Reject;
                let is_full =
                    !session.has_room(&quota, size) || self.is_set_aside_list_full(session, size);
                is_full && !drops_instead
            })
        });
        let backlogs = share.backlogs.iter().filter(|id| share.barred.binary_search(id).is_err());
        owed.extend(backlogs.filter(|id| self.is_backlog_full(**id, size)));
        owed
    }

    /// The sessions that get `message` at QoS 1 or 2. At QoS 0 it does not pass through a queue.
    fn recipients<'m>(
        &self,
        message: &Message,
        matches: &'m mut Vec<(SessionId, Terms)>,
    ) -> impl Iterator<Item = (SessionId, Grant)> + use<'m> {
        let parts = message.parts();
        let is_publisher =
            |id: &SessionId| self.sessions[id].record.client_id.as_bytes() == parts.origin;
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

    pub(super) fn subscribe(
        &mut self,
        id: SessionId,
        subscription: Subscription,
        replay: Option<Replay>,
        effects: &mut impl Effects,
    ) {
        self.take_seat(id, &subscription.filter, subscription.terms, replay);
        // A clean session's connection holds its subscriptions.
        if self.sessions[&id].record.persistent {
            self.save_subscription(id, &subscription);
            self.add_subscription(id, subscription, effects);
        }
    }

    /// Takes a subscription into memory, in place of any with the same filter (MQTT-3.8.4-3).
    pub(super) fn add_subscription(
        &mut self,
        id: SessionId,
        subscription: Subscription,
        effects: &mut impl Effects,
    ) {
        self.index(id, &subscription.filter, Some(subscription.terms), effects);
        let Some(session) = self.sessions.get_mut(&id) else { return };
        match session.subscription_index(&subscription.filter) {
            Ok(index) => session.subscriptions[index] = subscription,
            Err(index) => {
                if session.subscriptions.is_empty() {
                    session.subscriptions.reserve_exact(1);
                }
                session.subscriptions.insert(index, subscription);
                self.totals.subscriptions += 1;
            }
        }
    }

    pub(super) fn unsubscribe(&mut self, id: SessionId, filter: &str, effects: &mut impl Effects) {
        self.leave_seat(id, filter);
        if let Some(session) = self.sessions.get_mut(&id)
            && let Ok(index) = session.subscription_index(filter)
        {
            session.subscriptions.remove(index);
            self.forget_subscription(id, filter, effects);
        }
    }

    pub(super) fn forget_subscription(
        &mut self,
        id: SessionId,
        filter: &str,
        effects: &mut impl Effects,
    ) {
        self.totals.subscriptions -= 1;
        self.tables.delete(Family::Sessions, self.tables.key(&[id.0], filter.as_bytes()));
        self.index(id, filter, None, effects);
    }

    pub(super) fn lease(
        &mut self,
        id: SessionId,
        lease: Lease,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(()) };
        let Ok(index) = session.subscription_index(&lease.filter) else { return Ok(()) };
        session.subscriptions[index].retained = lease.next.clone();
        let subscription = session.subscriptions[index].clone();
        self.save_subscription(id, &subscription);
        self.edit(id, effects, |session, cx| session.lease(lease, cx))
    }

    fn save_subscription(&mut self, id: SessionId, subscription: &Subscription) {
        let key = self.tables.key(&[id.0], subscription.filter.as_bytes());
        self.tables.put(
            Family::Sessions,
            key,
            encode(&(subscription.terms, &subscription.retained)),
        );
    }

    pub(crate) fn routes(&self, mut visit: impl FnMut(RouteChange<'_>)) {
        let stores = |(_, terms): &&(SessionId, Terms)| terms.can_queue();
        // Sessions and their patterns lie in memory in about this order.
        let mut sessions = Vec::from_iter(self.sessions.iter().map(|(id, it)| (*id, &**it)));
        sessions.sort_unstable_by_key(|(id, _)| *id);
        for (id, session) in sessions {
            for Subscription { filter: pattern, .. } in &session.subscriptions {
                if let Some(all) = self.subscribers.get(pattern)
                    && all.list.iter().find(stores).is_some_and(|(first, _)| *first == id)
                {
                    visit(RouteChange::Shard { pattern, shard: self.id(), wanted: all.wanted() });
                }
            }
        }
        self.backlog_routes(&mut visit);
    }

    /// Sets or removes a session's terms in the tree, and announces a change of route.
    fn index(
        &mut self,
        id: SessionId,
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
        if wanted != was_wanted {
            self.header.route_version += 1;
            effects.route(RouteChange::Shard { pattern, shard: self.id(), wanted });
        }
    }
}

/// `None` for a subscription that gets its messages from a backlog.
pub(super) fn ordinary_pattern(filter: &str) -> Option<&str> {
    let Filter { group, pattern } = Filter::parse(filter).ok()?;
    (group.is_none() && !pattern.starts_with(REPLAY_PREFIX)).then_some(pattern)
}
