//! How sessions begin, lose their connection, publish their will and end.

use std::sync::Arc;

use super::command::{Connect, Disconnect, Will};
use super::outbox::Parcel;
use super::queue::Queue;
use super::session::{Inflight, Presence, Record, Session};
use super::{Connected, Effects, OtherUser, Shard};
use crate::disk::Family;
use crate::format::encode;
use crate::ids::{Epoch, SessionId};
use crate::{DropCause, Message, Parts, Principal, StoreError, Tenure};

impl Shard {
    pub(super) fn connect(
        &mut self,
        connect: Connect,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        if let Some((id, session)) = self.find(&connect.client_id) {
            if session.record.identity.user != connect.identity.user && !connect.may_replace_user {
                effects.connected(connect.connection, Err(OtherUser));
                return Ok(());
            }
            if let Presence::Connected { connection, .. } = session.record.presence {
                effects.deposed(connection);
                self.disconnect(id, Disconnect::default(), effects)?;
            }
            if connect.clean_start {
                self.end(id, effects);
            }
        }
        match self.find(&connect.client_id) {
            Some((id, _)) => self.attach(id, connect, true, effects),
            None if connect.needs_record() => {
                let id = self.create(&connect);
                self.attach(id, connect, false, effects)
            }
            None => {
                effects.connected(connect.connection, Ok(Connected::default()));
                Ok(())
            }
        }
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
        };
        self.insert(id, record, Inflight { queue: Queue::new(id), ..Inflight::default() });
        id
    }

    pub(super) fn insert(&mut self, id: SessionId, record: Record, inflight: Inflight) {
        self.by_client_id.insert(record.client_id.clone(), id);
        self.deadlines.extend(record.deadline().map(|at| (at, id)));
        self.totals.count_record(&record, 1);
        self.totals.count_queue(inflight.queue.all, 1);
        let session = Session { record, subscriptions: Vec::new(), inflight, dirty: false };
        self.sessions.insert(id, Box::new(session));
    }

    fn attach(
        &mut self,
        id: SessionId,
        connect: Connect,
        resumed: bool,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let Connect { connection, window, .. } = connect;
        let is_changed = self.sessions[&id].record.identity != connect.identity;
        self.edit_record(id, |record| {
            record.identity = connect.identity;
            record.epoch.0 += 1;
            record.expiry_secs = connect.expiry_secs;
            // This also cancels a will that is waiting out its delay (MQTT-3.1.3-9).
            record.will = connect.will.map(Box::new);
            record.presence = Presence::Connected { connection, window };
        });
        if is_changed {
            self.announce_again(id, effects);
        }
        let key = self.key_of(id);
        self.edit(id, effects, |session, cx| {
            let connected = Connected {
                tenure: Some(Tenure { session: key, epoch: session.record.epoch }),
                persistent: session.record.persistent,
                resumed,
                subscriptions: session.subscriptions.clone(),
                received: session.inflight.received.iter().copied().collect(),
                begun: session.begun(cx.tables)?,
            };
            cx.effects.connected(connection, Ok(connected));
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
            record.presence = Presence::Away { since };
            record.expiry_secs = disconnect.expiry_secs.unwrap_or(record.expiry_secs);
            record.will.take_if(|_| disconnect.discard_will);
        });
        self.meet_deadlines(effects);
        Ok(())
    }

    /// When the node went down is unknown, so its clients count as away from now.
    pub(super) fn restart(&mut self, effects: &mut impl Effects) -> Result<(), StoreError> {
        let is_connected =
            |session: &Session| !matches!(session.record.presence, Presence::Away { .. });
        let connected = self.sessions.iter().filter(|(_, session)| is_connected(session));
        let mut ids: Vec<SessionId> = connected.map(|(id, _)| *id).collect();
        ids.sort_unstable();
        ids.into_iter().try_for_each(|id| self.disconnect(id, Disconnect::default(), effects))
    }

    /// Publishes the wills and ends the sessions whose time has come.
    pub(super) fn meet_deadlines(&mut self, effects: &mut impl Effects) {
        let now = self.header.now;
        while let Some(&(at, id)) = self.deadlines.first()
            && at <= now
        {
            if self.sessions[&id].record.expires_at() == Some(at) {
                self.totals.expired += u64::from(self.sessions[&id].record.expiry_secs > 0);
                self.end(id, effects);
            } else if let Some(will) = self.edit_record(id, |record| record.will.take()).flatten() {
                self.publish_will(*will, self.sessions[&id].record.principal());
            }
        }
    }

    pub(super) fn end(&mut self, id: SessionId, effects: &mut impl Effects) {
        let Some(session) = self.sessions.remove(&id) else { return };
        let Session { record, subscriptions, inflight: Inflight { mut queue, .. }, .. } = *session;
        self.by_client_id.remove(&record.client_id);
        if let Some(at) = record.deadline() {
            self.deadlines.remove(&(at, id));
        }
        self.totals.count_record(&record, -1);
        self.totals.count_queue(queue.all, -1);
        subscriptions.iter().for_each(|gone| self.forget_subscription(id, &gone.filter, effects));
        self.tables.delete(Family::Sessions, self.tables.key(&[id.0], &[]));
        self.tables.delete(Family::Inflight, self.tables.key(&[id.0], &[]));
        self.header.drops.add(DropCause::SessionEnded, queue.all.len);
        if queue.abandon() {
            self.header.abandoned.push(queue);
        }
        // MQTT-3.1.2-8
        let author = record.principal();
        if let Some(will) = record.will {
            self.publish_will(*will, author);
        }
    }

    fn publish_will(&mut self, will: Will, author: Principal) {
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
