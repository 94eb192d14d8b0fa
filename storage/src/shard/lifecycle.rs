//! How sessions begin, lose their connection, publish their will and end.

use std::sync::Arc;

use super::backlog::Name;
use super::command::{Connect, Disconnect, Will};
use super::outbox::Parcel;
use super::queue::Queue;
use super::session::{Inflight, Presence, Record, Session};
use super::{Connected, Effects, OtherUser, Shard, Welcome};
use crate::disk::Family;
use crate::format::encode;
use crate::ids::{Epoch, Holder, SessionId};
use crate::{DropCause, Message, Origin, Parts, Principal, StoreError, Tenure};

impl Shard {
    pub(super) fn connect(
        &mut self,
        connect: Connect,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let holder = Holder { origin: self.header.origins.current, connection: connect.connection };
        if let Some((id, session)) = self.find(&connect.client_id) {
            let is_other_user = session.record.identity.user != connect.identity.user;
            let runs_elsewhere = session.record.bridge.is_some()
                && session.record.holder().is_some_and(|old| old.origin != holder.origin);
            if (is_other_user && !connect.may_replace_user) || runs_elsewhere {
                effects.connected(holder, Welcome { result: Err(OtherUser), awaits_will: false });
                return Ok(());
            }
            match session.record.holder() {
                // The first answer was lost with a leader.
                Some(old) if old == holder => return self.welcome(id, holder, effects),
                // Its node closes it first, so that the id never has two live connections.
                Some(old) if old.origin != holder.origin => {
                    effects.contested(old, holder);
                    return Ok(());
                }
                Some(old) => {
                    effects.deposed(old);
                    self.disconnect(id, Disconnect::default(), effects)?;
                }
                None => {}
            }
            if connect.clean_start {
                self.end(id, effects)?;
            }
        }
        let id = match self.find(&connect.client_id) {
            Some((id, _)) => id,
            // In a cluster, the record is how the next node finds the connection to close.
            None if connect.needs_record() || holder.origin != Origin::ALONE => {
                self.create(&connect)
            }
            None => {
                let awaits_will = self.header.outbox.has_parcel_of(&connect.client_id);
                effects
                    .connected(holder, Welcome { result: Ok(Connected::default()), awaits_will });
                return Ok(());
            }
        };
        if connect.starts_over {
            self.edit(id, effects, |session, cx| session.start_over(cx))?;
        }
        self.attach(id, connect, holder);
        self.welcome(id, holder, effects)
    }

    fn create(&mut self, connect: &Connect) -> SessionId {
        self.header.last_session.0 += 1;
        let id = self.header.last_session;
        let record = Record {
            client_id: Arc::from(&*connect.client_id),
            identity: connect.identity.clone(),
            persistent: connect.expiry_secs > 0,
            epoch: Epoch::default(),
            expiry_secs: u32::MAX,
            will: None,
            presence: Presence::Away { since: self.header.now },
            bridge: None,
        };
        self.insert(id, record, Inflight { queue: Queue::new(id), ..Inflight::default() });
        id
    }

    pub(super) fn insert(&mut self, id: SessionId, record: Record, inflight: Inflight) {
        if record.is_backlog() {
            self.backlogs.insert(Name::of(&record), id);
        } else {
            self.by_client_id.insert(record.client_id.clone(), id);
            self.totals.count_queue(inflight.queue.all, 1);
        }
        self.largest.resize(id, 0, inflight.queue.all.bytes);
        self.timed.extend(inflight.borrower.is_some().then_some(id));
        self.deadlines.extend(record.deadline().map(|at| (at, id)));
        self.totals.count_record(&record, 1);
        let session = Session { record, subscriptions: Vec::new(), inflight };
        self.sessions.insert(id, Box::new(session));
    }

    fn attach(&mut self, id: SessionId, connect: Connect, holder: Holder) {
        self.edit_record(id, |record| {
            record.identity = connect.identity;
            record.epoch.0 += 1;
            record.expiry_secs = connect.expiry_secs;
            // This also cancels a will that is waiting out its delay (MQTT-3.1.3-9).
            record.will = connect.will.map(Box::new);
            record.presence = Presence::Connected { holder, window: connect.window };
            let known = record.bridge.take().and_then(|bridge| bridge.upstream);
            record.bridge = connect.bridge;
            if let Some(bridge) = &mut record.bridge {
                bridge.upstream = bridge.upstream.take().or(known);
            }
        });
        self.attend(id);
    }

    fn welcome(
        &mut self,
        id: SessionId,
        holder: Holder,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let key = self.key_of(id);
        let awaits_will = self.header.outbox.has_parcel_of(&self.sessions[&id].record.client_id);
        self.edit(id, effects, |session, cx| {
            let (epoch, bridge) = (session.record.epoch, session.record.bridge.as_ref());
            let connected = Connected {
                tenure: Some(Tenure { session: key, epoch, connection: holder.connection }),
                persistent: session.record.persistent,
                resumed: epoch.0 > 1,
                subscriptions: session.subscriptions.clone(),
                received: session.inflight.received.iter().copied().collect(),
                is_received_stale: session.inflight.is_received_stale,
                begun: session.begun(cx.tables)?,
                upstream: bridge.and_then(|it| it.upstream.clone()).map(Box::new),
            };
            cx.effects.connected(holder, Welcome { result: Ok(connected), awaits_will });
            session.hand_out(cx)
        })
    }

    pub(super) fn disconnect(
        &mut self,
        id: SessionId,
        disconnect: Disconnect,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        if let Some(unsent) = disconnect.unsent_from {
            let mut first_expiry = None;
            self.edit(id, effects, |session, cx| {
                first_expiry = session.inflight.queue.pull_back(unsent, cx.tables)?;
                Ok(())
            })?;
            first_expiry.into_iter().for_each(|at| self.note_timer(at));
        }
        let since = self.header.now;
        self.edit_record(id, |record| {
            record.holder().into_iter().for_each(|holder| effects.vacated(holder));
            record.presence = Presence::Away { since };
            record.expiry_secs = disconnect.expiry_secs.unwrap_or(record.expiry_secs);
            record.will.take_if(|_| disconnect.discard_will);
        });
        self.attend(id);
        self.return_jobs(id, false, effects)?;
        self.meet_deadlines(effects)
    }

    fn return_jobs(
        &mut self,
        id: SessionId,
        is_ending: bool,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        if !self.sessions.get(&id).is_some_and(|session| session.has_loans()) {
            return Ok(());
        }
        self.edit(id, effects, |session, cx| session.return_jobs(is_ending, cx))
    }

    /// When a node went down is unknown, so its clients count as away from now.
    pub(super) fn disconnect_where(
        &mut self,
        is_gone: impl Fn(Origin) -> bool,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let is_cut_off =
            |session: &Session| session.record.holder().is_some_and(|it| is_gone(it.origin));
        let cut_off = self.sessions.iter().filter(|(_, session)| is_cut_off(session));
        let mut ids: Vec<SessionId> = cut_off.map(|(id, _)| *id).collect();
        ids.sort_unstable();
        ids.into_iter().try_for_each(|id| self.disconnect(id, Disconnect::default(), effects))
    }

    /// Publishes the wills and ends the sessions whose time has come.
    pub(super) fn meet_deadlines(&mut self, effects: &mut impl Effects) -> Result<(), StoreError> {
        let now = self.header.now;
        while let Some(&(at, id)) = self.deadlines.first()
            && at <= now
        {
            if self.sessions[&id].record.expires_at() == Some(at) {
                self.totals.expired += u64::from(self.sessions[&id].record.expiry_secs > 0);
                self.end(id, effects)?;
            } else if let Some(will) = self.edit_record(id, |record| record.will.take()).flatten() {
                self.publish_will(*will, self.sessions[&id].record.principal());
            }
        }
        Ok(())
    }

    pub(super) fn end(
        &mut self,
        id: SessionId,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        self.return_jobs(id, true, effects)?;
        self.leave_seats(id);
        let Some(session) = self.sessions.remove(&id) else { return Ok(()) };
        self.header.drops.add(DropCause::SessionEnded, session.inflight.owed());
        let Session { record, subscriptions, inflight: Inflight { mut queue, .. }, .. } = *session;
        if record.is_backlog() {
            self.backlogs.remove(&Name::of(&record));
            self.header.stalled.remove(&id);
        } else {
            self.by_client_id.remove(&record.client_id);
            self.totals.count_queue(queue.all, -1);
        }
        if let Some(at) = record.deadline() {
            self.deadlines.remove(&(at, id));
        }
        self.largest.resize(id, queue.all.bytes, 0);
        self.totals.count_record(&record, -1);
        subscriptions.iter().for_each(|gone| self.forget_subscription(id, &gone.filter, effects));
        self.tables.delete(Family::Sessions, self.tables.key(&[id.0], &[]));
        self.tables.delete(Family::Inflight, self.tables.key(&[id.0], &[]));
        if queue.abandon() {
            self.header.abandoned.push(queue);
        }
        // MQTT-3.1.2-8
        let author = record.principal();
        if let Some(will) = record.will {
            self.publish_will(*will, author);
        }
        Ok(())
    }

    pub(super) fn publish_will(&mut self, will: Will, author: Principal) {
        let expires_at = will.expiry_secs.map(|secs| self.header.now.after_secs(secs));
        let message = Message::new(Parts { expires_at, ..will.message.parts() });
        self.header.outbox.post(Parcel { message, targets: None, author: Some(author) });
    }

    /// Changes a record, and keeps what is derived from it in step.
    pub(super) fn edit_record<T>(
        &mut self,
        id: SessionId,
        edit: impl FnOnce(&mut Record) -> T,
    ) -> Option<T> {
        let record = &mut self.sessions.get_mut(&id)?.record;
        if let Some(at) = record.deadline() {
            self.deadlines.remove(&(at, id));
        }
        self.totals.count_record(record, -1);
        let result = edit(record);
        self.totals.count_record(record, 1);
        self.deadlines.extend(record.deadline().map(|at| (at, id)));
        self.tables.put(Family::Sessions, self.tables.key(&[id.0], &[]), encode(record));
        Some(result)
    }
}
