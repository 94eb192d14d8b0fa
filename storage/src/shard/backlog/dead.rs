//! The lists of dead letters, and what becomes of a message that a group gives up on.
//!
//! The command that takes it out of the group also posts its dead letter to the outbox, and adds it
//! to the group's list for the operator. So there is no moment at which it is in neither place.

use std::collections::BTreeMap;

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use super::stream::with_properties;
use super::{Address, Kind, Name};
use crate::disk::Family;
use crate::format::{decode, encode};
use crate::ids::SessionId;
use crate::shard::entry::Entry;
use crate::shard::{Parcel, Shard};
use crate::{DropCause, Message, Parts, StoreError};

pub(super) struct Failure {
    pub(super) cause: DropCause,
    pub(super) deliveries: u32,
    /// The message, if it gets a dead letter.
    pub(super) letter: Option<Message>,
}

/// Stands in a listed message in place of its publisher, whom no group asks about.
#[derive(Serialize, Deserialize)]
pub(super) struct Epitaph {
    pub(super) cause: DropCause,
    pub(super) deliveries: u32,
    /// The hash of its backlog's name, since a group has one for each of its filters.
    source: Address,
}

impl Epitaph {
    pub(super) fn of(message: &Message) -> Result<Self, StoreError> {
        decode(Family::Queues, message.parts().origin)
    }
}

impl Shard {
    pub(super) fn give_up(&mut self, id: SessionId, failure: Failure) -> Result<(), StoreError> {
        let Failure { cause, deliveries, letter } = failure;
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(()) };
        session.inflight.drops.add(cause, 1);
        self.header.drops.add(cause, 1);
        let name = Name::of(&session.record);
        let (Some(message), Kind::Group { group, .. }) = (letter, name.kind()) else {
            return Ok(());
        };
        let prefix = self.header.policies.queue(group).and_then(|it| it.dead_letter.as_deref());
        // One that no member could take may be one that its readers must not see.
        let prefix = prefix.filter(|_| cause != DropCause::Blocked);
        let topic = prefix.map(|prefix| format!("{prefix}/{}", message.topic()));
        let parts = Parts { retain: false, expires_at: None, ..message.parts() };
        // One whose topic would be too long is only listed.
        if let Some(topic) = topic.filter(|it| u16::try_from(it.len()).is_ok()) {
            let properties = [
                ("dead-letter-reason", cause.name()),
                ("dead-letter-count", &deliveries.to_string()),
                ("dead-letter-group", group),
            ];
            let parts = Parts { topic: topic.as_bytes(), origin: name.as_bytes(), ..parts };
            let message = with_properties(parts, &properties);
            self.header.outbox.post(Parcel { message, targets: None, author: None });
        }
        let epitaph = encode(&Epitaph { cause, deliveries, source: Address::of(name.as_bytes()) });
        self.add_dead_letter(&Name::dead_letters(group), &epitaph, parts)
    }

    /// `reason` takes the place of the publisher. The list is opened if this is its first letter.
    pub(in crate::shard) fn add_dead_letter(
        &mut self,
        list: &Name,
        reason: &[u8],
        parts: Parts<'_>,
    ) -> Result<(), StoreError> {
        let letter = Message::new(Parts { origin: reason, expires_at: None, ..parts });
        let list = self.open_backlog(list);
        self.store_in_backlog(list, &letter)
    }

    pub(in crate::shard) fn remove_dead_letter(
        &mut self,
        list: SessionId,
        entry: &Entry,
    ) -> Result<(), StoreError> {
        self.edit_backlog(list, |_, scope| scope.queue.remove(entry, scope.tables))
    }

    /// Takes dead letters off their list. With `retry` each goes back to the end of its queue, or
    /// stays listed if that queue has ended. The caller keeps `range` short.
    pub(in crate::shard) fn unlist(
        &mut self,
        list: SessionId,
        (from, until): (Position, Position),
        retry: bool,
    ) -> Result<(), StoreError> {
        let Some(session) = self.sessions.get(&list) else { return Ok(()) };
        let (name, queue, mut entries) =
            (Name::of(&session.record), &session.inflight.queue, Vec::new());
        let group = match name.kind() {
            Kind::DeadLetters(group) => group,
            Kind::SetAside(bridge) if !retry => bridge,
            _ => return Ok(()),
        };
        queue.read((from.max(queue.head), until), &self.tables, &mut entries, |_| true)?;
        let queues = self.backlogs.iter().filter(|(name, _)| name.route_group() == group);
        let queues =
            BTreeMap::from_iter(queues.map(|(name, id)| (Address::of(name.as_bytes()), *id)));
        for entry in entries {
            if retry {
                let message = entry.message(&mut self.tables)?;
                let Some(queue) = queues.get(&Epitaph::of(&message)?.source) else { continue };
                let message = Message::new(Parts { origin: &[], ..message.parts() });
                self.store_in_backlog(*queue, &message)?;
            }
            self.remove_dead_letter(list, &entry)?;
        }
        Ok(())
    }
}
