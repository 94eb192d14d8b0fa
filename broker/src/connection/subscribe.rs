//! SUBSCRIBE and UNSUBSCRIBE. A persistent session's are committed before they are answered.

use keelmq_protocol::{
    self as protocol, Filter, Packet, PacketId, QoS, REPLAY_PREFIX, Reason, RetainHandling, SubAck,
    SubscriptionOptions, Terms, UnsubAck, Violation, depth, is_safe_in_property,
};
use keelmq_storage::request::Request;
use keelmq_storage::session::{Change, Replay, RetainedCursor, Subscription};

use super::borrow::{parse_replay, takes_assignments};
use super::input::TOO_DEEP;
use super::{Connection, End, Errand, Session};
use crate::config::Limits;
use crate::worker::Worker;

/// The filters of a session may take this much for each subscription that it is allowed,
const MEAN_FILTER_BYTES: usize = 1 << 10;
/// and this much in any case.
const MIN_FILTER_BUDGET_BYTES: usize = 1 << 20;

pub struct Subscribe {
    id: PacketId,
    filters: Vec<(Box<str>, Terms)>,
}

pub struct Unsubscribe {
    id: PacketId,
    filters: Vec<Box<str>>,
}

impl Connection {
    pub(super) async fn subscribe(&mut self, request: Subscribe) -> Result<(), End> {
        // For a clean session nothing below has to wait, so a flood of these would keep the worker.
        tokio::task::yield_now().await;
        let mut suback = SubAck { id: request.id, reasons: Vec::new(), reason_string: None };
        let mut granted = Vec::new();
        for (filter, terms) in request.filters {
            match self.session.grant(&mut self.worker.borrow_mut(), filter, terms) {
                Ok(grant) => {
                    suback.reasons.push(Reason::granted(terms.options.qos));
                    granted.push(grant);
                }
                Err(Violation { reason, detail }) => {
                    suback.reasons.push(reason);
                    suback.reason_string = Some(detail);
                }
            }
        }
        if let Some(detail) = suback.reason_string
            && !std::mem::replace(&mut self.session.was_refused, true)
        {
            tracing::warn!(client = &*self.session.client_id, detail, "refused a subscription");
        }
        self.store_subscriptions(&granted).await?;

        let granted = granted.into_iter().map(|(subscription, _)| subscription).collect();
        self.session.adopt(&mut self.worker.borrow_mut(), granted);
        self.announce().await?;
        // Before the SUBACK, since an update that comes during this wait is sent again in the page.
        self.flush_retained().await?;

        let worker = &mut *self.worker.borrow_mut();
        let client = worker.clients.own(self.session.id);
        suback.reason_string.take_if(|_| !client.wants_reason_strings); // MQTT-3.1.2-29
        client.outbound.reply(&Packet::SubAck(suback));
        Ok(())
    }

    pub(super) async fn unsubscribe(&mut self, request: Unsubscribe) -> Result<(), End> {
        tokio::task::yield_now().await;
        let Unsubscribe { id, mut filters } = request;
        let mut reasons = Vec::new();
        filters.retain(|filter| {
            let existed = self.session.subscriptions.remove(filter).is_some();
            reasons.push(if existed { Reason::Success } else { Reason::NoSubscriptionExisted });
            existed
        });
        let Session { subscriptions, filter_bytes, retained, .. } = &mut self.session;
        *filter_bytes -= filters.iter().map(|filter| filter.len()).sum::<usize>();
        retained.retain(|filter| subscriptions.contains_key(filter));
        self.session.route(&self.worker.borrow(), filters.iter().map(|filter| (&**filter, None)));
        if !filters.is_empty() {
            if filters.iter().any(|filter| takes_assignments(filter)) {
                self.commit_seats(Change::Unsubscribe(filters)).await?;
            } else {
                self.commit(|| Change::Unsubscribe(filters)).await?;
            }
            self.announce().await?;
        }

        let mut worker = self.worker.borrow_mut();
        let client = worker.clients.own(self.session.id);
        client.subscriptions = self.session.subscriptions.len();
        client.outbound.reply(&Packet::UnsubAck(UnsubAck { id, reasons, reason_string: None }));
        Ok(())
    }

    async fn store_subscriptions(
        &mut self,
        granted: &[(Subscription, Option<Replay>)],
    ) -> Result<(), End> {
        let is_stored =
            |it: &&Subscription| self.session.is_persistent || takes_assignments(&it.filter);
        let plain = granted.iter().filter(|(_, replay)| replay.is_none()).map(|(it, _)| it);
        let plain = Vec::from_iter(plain.filter(is_stored).map(to_store));
        if !plain.is_empty() {
            self.commit_seats(Change::Subscribe(plain)).await?;
        }
        for (subscription, replay) in granted {
            if let Some(replay) = replay.clone() {
                self.commit_seats(Change::Replay(subscription.clone().into(), replay.into()))
                    .await?;
            }
        }
        Ok(())
    }

    pub(super) async fn announce(&mut self) -> Result<(), End> {
        let announced = self.worker.borrow_mut().announce_routes();
        Ok(self.wait(announced).await?)
    }

    /// Does nothing for a session that is not persistent.
    pub(super) async fn commit(&mut self, change: impl FnOnce() -> Change) -> Result<(), End> {
        let Some(handle) = self.session.stored() else { return Ok(()) };
        let done = self.worker.borrow_mut().ask(|reply| Request::Change(handle, change(), reply));
        Ok(self.wait(done).await?)
    }
}

impl Session {
    pub(super) fn on_subscribe(&self, packet: protocol::Subscribe<'_>) -> Result<Errand, End> {
        let id = packet.subscription_id.and_then(std::num::NonZero::new);
        let check = |(filter, mut options): (&str, SubscriptionOptions)| {
            let is_shared = Filter::parse(filter)?.group.is_some();
            options.no_local |= self.is_bridge && !is_shared;
            options.retain_as_published |= self.is_bridge;
            Ok((filter.into(), Terms { options, id, ..Terms::default() }))
        };
        let filters = packet.filters.into_iter().map(check).collect::<Result<_, Violation>>()?;
        Ok(Errand::Subscribe(Box::new(Subscribe { id: packet.id, filters })))
    }

    pub(super) fn on_unsubscribe(&self, packet: protocol::Unsubscribe<'_>) -> Result<Errand, End> {
        let check = |filter: &str| Filter::parse(filter).map(|_| filter.into());
        let filters = packet.filters.into_iter().map(check).collect::<Result<_, _>>()?;
        Ok(Errand::Unsubscribe(Box::new(Unsubscribe { id: packet.id, filters })))
    }

    /// Puts subscriptions that are new or resumed into effect.
    pub(super) fn adopt(&mut self, worker: &mut Worker, subscriptions: Vec<Subscription>) {
        self.route(worker, subscriptions.iter().map(|new| (&*new.filter, Some(new.terms))));
        for Subscription { filter, terms, retained } in subscriptions {
            retained.into_iter().for_each(|cursor| self.retained.set(&filter, cursor));
            self.insert(filter, terms);
        }
        worker.clients.own(self.id).subscriptions = self.subscriptions.len();
    }

    /// Sets the direct routes to this connection, or removes those whose terms are `None`.
    pub(super) fn route<'a>(
        &self,
        worker: &Worker,
        changes: impl ExactSizeIterator<Item = (&'a str, Option<Terms>)>,
    ) {
        if changes.len() == 0 {
            return;
        }
        let who = &worker.clients.login(self.id).principal;
        let mut routes = worker.node.routes.write();
        for (filter, terms) in changes.filter(|(filter, _)| !filter.starts_with(REPLAY_PREFIX)) {
            if let Ok(filter) = Filter::parse(filter) {
                routes.set(filter, self.subscriber(), who, terms);
            }
        }
    }

    /// Takes up the room for a subscription, and decides whether it gets retained messages.
    fn grant(
        &mut self,
        worker: &mut Worker,
        filter: Box<str>,
        terms: Terms,
    ) -> Result<(Subscription, Option<Replay>), Violation> {
        let parsed = Filter::parse(&filter)?;
        // Its dead letters carry the name to other clients, in a property.
        if parsed.group.is_some_and(|name| !is_safe_in_property(name)) {
            let detail =
                "the group's name contains a control character, a Unicode non-character or U+FEFF";
            return Err(Violation::new(Reason::TopicFilterInvalid, detail));
        }
        let replay = parse_replay(parsed, worker)?;
        let pattern = replay.as_ref().map_or(parsed.pattern, |replay| &replay.pattern);
        self.check_limits(&filter, pattern, &worker.config.limits)?;
        if worker.config.auth.check_subscriptions
            && let Some(rights) = &worker.clients.own(self.id).outbound.rights
            && !rights.allow_some_of(pattern)
        {
            let detail = "the client may read no topic that the filter matches";
            return Err(Violation::new(Reason::NotAuthorized, detail));
        }
        let old = self.insert(filter.clone(), terms);
        // The store is about to stop queueing for it, and the flow must go on (MQTT-3.8.4-4).
        if old.is_some() && terms.options.qos == QoS::AtMostOnce {
            self.route(worker, [(&*filter, Some(terms))].into_iter());
        }
        let mut retained = self.retained.get(&filter).cloned();
        // MQTT-3.3.1-9 to MQTT-3.3.1-11
        let wants_retained = match terms.options.retain_handling {
            RetainHandling::Always => true,
            RetainHandling::IfNew => old.is_none(),
            RetainHandling::Never => false,
        };
        if wants_retained && !takes_assignments(&filter) {
            retained = Some(RetainedCursor::default());
        }
        Ok((Subscription { filter, terms, retained }, replay))
    }

    /// Returns the terms that the filter had.
    fn insert(&mut self, filter: Box<str>, terms: Terms) -> Option<Terms> {
        let len = filter.len();
        let old = self.subscriptions.insert(filter, terms);
        self.filter_bytes += if old.is_none() { len } else { 0 };
        old
    }

    fn check_limits(&self, filter: &str, pattern: &str, limits: &Limits) -> Result<(), Violation> {
        if depth(pattern) > limits.max_topic_depth {
            return Err(Violation::new(Reason::TopicFilterInvalid, TOO_DEEP));
        }
        if self.subscriptions.contains_key(filter) {
            return Ok(());
        }
        let budget = limits.max_subscriptions.saturating_mul(MEAN_FILTER_BYTES);
        if self.filter_bytes + filter.len() > budget.max(MIN_FILTER_BUDGET_BYTES) {
            let detail = "the session's filters exceed 1 KiB times limits.max_subscriptions";
            return Err(Violation::new(Reason::QuotaExceeded, detail));
        }
        if self.subscriptions.len() >= limits.max_subscriptions {
            let detail = "the session has as many subscriptions as limits.max_subscriptions allows";
            return Err(Violation::new(Reason::QuotaExceeded, detail));
        }
        Ok(())
    }
}

/// Retained messages at QoS 0 are not owed beyond this connection.
fn to_store(subscription: &Subscription) -> Subscription {
    let mut stored = subscription.clone();
    stored.retained.take_if(|_| stored.terms.options.qos == QoS::AtMostOnce);
    stored
}
