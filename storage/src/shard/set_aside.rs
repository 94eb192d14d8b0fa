//! A bridge's dead letters: the messages that one of its two sides does not take.
//!
//! They are listed as a group's are, in the shard of the bridge's session. So one command moves a
//! message from the queue to the list, or back, and it is never in neither place.

use std::sync::Arc;

use keelmq_protocol::{Grant, PacketId, Position, QoS};
use serde::{Deserialize, Serialize};

use super::backlog::{Kind, Name};
use super::session::Session;
use super::{Effects, Parcel, Shard};
use crate::disk::Family;
use crate::format::{decode, encode};
use crate::ids::SessionId;
use crate::{
    DropCause, Intervention, Message, Overflow, Parts, Peek, Queued, SessionKey, StoreError,
    Timestamp,
};

/// Why a message is set aside. This is stored, so nothing in it may move.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejection {
    pub reason: RejectionReason,
    /// For the operator, and at most a few hundred bytes long.
    pub detail: String,
    /// A hash of the topic that it was to have on the other side, if the bridge had one for it.
    pub destination: Option<u64>,
}

/// The order of the variants is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum RejectionReason {
    /// The upstream has answered with an error code.
    Refused,
    TooLarge,
    /// The upstream hangs up on it, and takes later messages.
    HangUps,
    /// No entry of the bridge's topics matches it.
    NotCovered,
    TooManyHops,
    /// The upstream has acknowledged it, but may have lost it before passing it on.
    Unconfirmed,
    /// This broker lets nobody publish to its topic.
    InvalidTopic,
    /// It breaks the standard or would block a subscriber, so it can never be published here.
    Malformed,
}

/// A message from the upstream that is acknowledged once it is on the list.
#[derive(Debug, Serialize, Deserialize)]
pub struct RejectedIncoming {
    /// With the upstream's topic.
    pub message: Message,
    pub rejection: Rejection,
    /// The id to remember, at QoS 2.
    pub packet_id: Option<PacketId>,
}

/// One step in trying dead letters again. All but the last kind take a letter off the list.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Resend {
    /// It goes to the end of the bridge's queue.
    Outgoing(Position),
    /// It is published here, to this topic.
    Incoming(Position, String),
    /// As `Outgoing`, without its retain flag, since its topic has another value by now.
    Outdated(Position),
    /// Queues a retained value behind a letter that has overtaken it. This is addressed to the
    /// bridge's session, since the list may have ended.
    Current(Message),
}

/// A page of a bridge's dead letters.
#[derive(Debug, Serialize, Deserialize)]
pub struct SetAsidePage {
    pub list: SessionKey,
    pub bridge: SessionKey,
    /// The length and the end of the whole list.
    pub len: u64,
    pub end: Position,
    pub letters: Vec<SetAside>,
    pub has_more: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SetAside {
    pub rejection: Rejection,
    pub is_incoming: bool,
    pub queued: Queued,
}

/// Stands in a listed message in place of its publisher.
#[derive(Serialize, Deserialize)]
struct Label {
    rejection: Rejection,
    /// How it was to be sent. `None` for an incoming message.
    grant: Option<Grant>,
    /// It does not expire on the list, but it does once it is sent again.
    expires_at: Option<Timestamp>,
}

impl RejectionReason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::TooLarge => "too_large",
            Self::HangUps => "hang_ups",
            Self::NotCovered => "not_covered",
            Self::TooManyHops => "too_many_hops",
            Self::Unconfirmed => "unconfirmed",
            Self::InvalidTopic => "invalid_topic",
            Self::Malformed => "malformed",
        }
    }

    /// What a receiver has turned down counts as a drop too, as a group's dead letter does.
    pub fn drop_cause(self) -> Option<DropCause> {
        match self {
            Self::Refused | Self::HangUps | Self::InvalidTopic | Self::Malformed => {
                Some(DropCause::Refused)
            }
            Self::TooLarge => Some(DropCause::TooLarge),
            Self::NotCovered | Self::TooManyHops | Self::Unconfirmed => None,
        }
    }
}

impl Label {
    /// Also returns the message as it was before it was listed, but for its publisher.
    fn split(listed: &Message) -> Result<(Self, Parts<'_>), StoreError> {
        let label: Self = decode(Family::Queues, listed.parts().origin)?;
        let parts = Parts { origin: &[], expires_at: label.expires_at, ..listed.parts() };
        Ok((label, parts))
    }
}

impl Shard {
    pub(super) fn set_aside(
        &mut self,
        id: SessionId,
        at: Position,
        rejection: Rejection,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let mut taken = None;
        self.edit(id, effects, |session, cx| {
            let Some(entry) = session.inflight.queue.get(at, cx.tables)? else { return Ok(()) };
            taken = Some((entry.message(cx.tables)?, entry.grant.clone()));
            session.remove_entry(&entry, rejection.reason.drop_cause(), cx)
        })?;
        let Some((message, grant)) = taken else { return Ok(()) };
        self.list_rejected(id, &message, rejection, Some(grant), effects)
    }

    pub(super) fn set_aside_incoming(
        &mut self,
        id: SessionId,
        RejectedIncoming { message, rejection, packet_id }: RejectedIncoming,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let mut is_new = false;
        self.edit(id, effects, |session, cx| {
            is_new = packet_id.is_none_or(|it| session.inflight.received.insert(it));
            if let Some(cause) = rejection.reason.drop_cause().filter(|_| is_new) {
                session.count_drop(cause, cx);
            }
            Ok(())
        })?;
        if is_new { self.list_rejected(id, &message, rejection, None, effects) } else { Ok(()) }
    }

    /// The list is held to the bridge's quota, apart from the queue.
    fn list_rejected(
        &mut self,
        id: SessionId,
        message: &Message,
        rejection: Rejection,
        grant: Option<Grant>,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let Some(session) = self.sessions.get(&id) else { return Ok(()) };
        let (client_id, quota) =
            (session.record.client_id.clone(), session.quota(self.header.quota));
        let label = encode(&Label { rejection, grant, expires_at: message.parts().expires_at });
        let size = Parts { origin: &label, ..message.parts() }.size() as u64;
        let has_room = |shard: &Self| {
            let list = shard.set_aside_list(&client_id).and_then(|it| shard.sessions.get(&it));
            list.map_or(quota.admits(0, 0, size), |list| list.has_room(&quota, size))
        };
        let evicts = quota.overflow == Overflow::DropOldest && quota.admits(0, 0, size);
        let mut dropped = 0;
        // A list that is far over a lowered cap shrinks in steps.
        while evicts
            && !has_room(self)
            && dropped < Intervention::PURGE_STEP
            && self.drop_oldest_letter(&client_id)?
        {
            dropped += 1;
        }
        // Under `reject` nothing is dropped: a full list has the next publishers refused.
        if has_room(self) || quota.overflow == Overflow::Reject {
            self.add_dead_letter(&Name::set_aside(&client_id), &label, message.parts())?;
        } else {
            dropped += 1;
        }
        self.edit(id, effects, |session, cx| {
            (0..dropped).for_each(|_| session.count_drop(DropCause::Overflow, cx));
            Ok(())
        })
    }

    /// Returns whether there was one.
    fn drop_oldest_letter(&mut self, client_id: &Arc<str>) -> Result<bool, StoreError> {
        let Some(list) = self.set_aside_list(client_id) else { return Ok(false) };
        let queue = &self.sessions[&list].inflight.queue;
        let Some(oldest) = queue.first(queue.head, &self.tables)? else { return Ok(false) };
        self.remove_dead_letter(list, &oldest).map(|()| true)
    }

    /// A letter stays listed if there is no room for it.
    pub(super) fn resend(
        &mut self,
        list: SessionId,
        resend: Resend,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let at = match resend {
            Resend::Outgoing(at) | Resend::Outdated(at) | Resend::Incoming(at, _) => at,
            Resend::Current(value) => return self.queue_current(list, value, effects),
        };
        let Some(session) = self.sessions.get(&list) else { return Ok(()) };
        let name = Name::of(&session.record);
        let Kind::SetAside(client_id) = name.kind() else { return Ok(()) };
        let Some(entry) = session.inflight.queue.get(at, &self.tables)? else { return Ok(()) };
        let listed = entry.message(&mut self.tables)?;
        let (label, parts) = Label::split(&listed)?;
        let Some((id, bridge)) = self.find(client_id) else { return Ok(()) };
        let has_room = bridge.has_room(&bridge.quota(self.header.quota), parts.size() as u64);
        match (resend, label.grant) {
            _ if parts.has_expired(self.header.now) => self.edit(id, effects, |session, cx| {
                session.count_drop(DropCause::Expired, cx);
                Ok(())
            })?,
            (Resend::Outgoing(_), Some(grant)) if has_room => {
                let message = Message::new(parts);
                self.edit(id, effects, |session, cx| session.enqueue(&message, grant, cx))?;
            }
            (Resend::Outdated(_), Some(grant)) if has_room => {
                let message = Message::new(Parts { retain: false, ..parts });
                let grant = Grant { retain: false, ..grant };
                self.edit(id, effects, |session, cx| session.enqueue(&message, grant, cx))?;
            }
            (Resend::Incoming(_, topic), None) if !self.outbox().is_congested() => {
                // As its publisher, the bridge does not carry it back.
                let (topic, origin) = (topic.as_bytes(), client_id.as_bytes());
                let message = Message::new(Parts { topic, origin, ..parts });
                self.header.outbox.post(Parcel { message, targets: None, author: None });
            }
            _ => return Ok(()),
        }
        self.remove_dead_letter(list, &entry)
    }

    /// Like a page of retained messages, it is exempt from the quota.
    fn queue_current(
        &mut self,
        id: SessionId,
        value: Message,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let (qos, subscription_ids) = (QoS::AtLeastOnce, Default::default());
        let grant = Grant { qos, retain: true, subscription_ids, is_apart: false };
        self.edit(id, effects, |session, cx| {
            session.inflight.queue.push(value, grant, cx.now, cx.tables);
            session.hand_out(cx)
        })
    }

    /// Whether the dead letters of `session`, if it is a bridge's, leave no room for one of `size`.
    pub(super) fn is_set_aside_list_full(&self, session: &Session, size: u64) -> bool {
        let Some(bridge) = &session.record.bridge else { return false };
        let list = self.set_aside_list(&session.record.client_id);
        list.is_some_and(|list| !self.sessions[&list].has_room(&bridge.quota, size))
    }

    /// `None` while the bridge has no dead letters.
    pub(super) fn set_aside_list(&self, client_id: &Arc<str>) -> Option<SessionId> {
        self.backlogs.get(&Name::set_aside(client_id)).copied()
    }

    pub(super) fn report_set_aside(
        &self,
        peek: &Peek,
        now: Timestamp,
    ) -> Result<Option<SetAsidePage>, StoreError> {
        let Some(list) = self.set_aside_list(&peek.client_id) else { return Ok(None) };
        let Some((bridge, _)) = self.find(&peek.client_id) else { return Ok(None) };
        let (listed, has_more) = self.peek(Some(&list), peek, now)?;
        let letters = listed.into_iter().map(|mut queued| {
            let (Label { rejection, grant, .. }, parts) = Label::split(&queued.excerpt.message)?;
            queued.excerpt.message = Message::new(parts);
            Ok(SetAside { rejection, is_incoming: grant.is_none(), queued })
        });
        let letters = letters.collect::<Result<_, StoreError>>()?;
        let queue = &self.sessions[&list].inflight.queue;
        let (list, len, end) = (self.key_of(list), queue.all.len, queue.tail);
        Ok(Some(SetAsidePage { list, bridge: self.key_of(bridge), len, end, letters, has_more }))
    }
}
