//! Puts dead letters on their list, and takes them off again.

use std::collections::BTreeMap;

use keelmq_protocol::Position;

use super::context::Failure;
use super::dead_letter::{GroupDeadLetterHeader, published_dead_letter};
use super::state::Backlog;
use super::table::Backlogs;
use crate::error::StoreError;
use crate::format::encode;
use crate::ids::{QueueId, ShardHash};
use crate::log::{BacklogKind, BacklogName, OutboxEntry};
use crate::message::{Message, Parts};
use crate::shard::context::ShardContext;
use crate::shard::queue::Entry;

impl Backlogs {
    /// `header` takes the place of the publisher. The list is made if it does not exist.
    pub(crate) fn add_dead_letter(
        &mut self,
        context: &mut ShardContext,
        list: &BacklogName,
        header: &[u8],
        parts: Parts<'_>,
    ) -> Result<(), StoreError> {
        let dead_letter = Message::new(Parts { publisher: header, expires_at: None, ..parts });
        let list = self.open(context, list);
        self.store(context, list, &dead_letter)
    }

    pub(crate) fn remove_dead_letter(
        &mut self,
        context: &mut ShardContext,
        list: QueueId,
        entry: &Entry,
    ) -> Result<(), StoreError> {
        self.edit(context, list, |_, cx| cx.queue.remove(entry, cx.tables))
    }

    /// Takes dead letters off their list. With `retry` each goes back to the end of its queue, or
    /// stays listed if that queue has ended. The caller keeps the range short.
    pub(crate) fn unlist(
        &mut self,
        context: &mut ShardContext,
        list: QueueId,
        (from, until): (Position, Position),
        retry: bool,
    ) -> Result<(), StoreError> {
        let Some(Backlog { name, queue, .. }) = self.by_id.get(&list) else { return Ok(()) };
        let mut entries = Vec::new();
        let group = match name.kind() {
            BacklogKind::DeadLetters(group) => group,
            BacklogKind::BridgeDeadLetters(bridge) if !retry => bridge,
            _ => return Ok(()),
        };
        queue.read((from.max(queue.head), until), &context.tables, &mut entries, |_| true)?;
        let queues = self.by_name.iter().filter(|(name, _)| name.route_group() == group);
        let queues =
            BTreeMap::from_iter(queues.map(|(name, id)| (ShardHash::of(name.as_bytes()), *id)));
        for entry in entries {
            if retry {
                let message = entry.message(&context.tables)?;
                let Some(queue) = queues.get(&GroupDeadLetterHeader::of(&message)?.source) else {
                    continue;
                };
                let message = Message::new(Parts { publisher: &[], ..message.parts() });
                self.store(context, *queue, &message)?;
            }
            self.remove_dead_letter(context, list, &entry)?;
        }
        Ok(())
    }

    /// Counts a message that a group has given up on, and makes its dead letter if it gets one. One
    /// command removes the message, posts the dead letter and lists it, so it is never in neither
    /// place.
    pub(super) fn give_up(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        failure: Failure,
    ) -> Result<(), StoreError> {
        let Failure { cause, deliveries, dead_letter } = failure;
        let Some(Backlog { name, drops, .. }) = self.by_id.get_mut(&id) else { return Ok(()) };
        drops.add(cause, 1);
        context.drops.add(cause, 1);
        let (Some(message), BacklogKind::Group { group, .. }) = (dead_letter, name.kind()) else {
            return Ok(());
        };
        let parts = Parts { retain: false, expires_at: None, ..message.parts() };
        let header =
            GroupDeadLetterHeader { cause, deliveries, source: ShardHash::of(name.as_bytes()) };
        if let Some(message) = published_dead_letter(name, &self.settings.policies, &header, parts)
        {
            context.outbox.post(OutboxEntry { message, targets: None, author: None });
        }
        let list = BacklogName::dead_letters(group);
        self.add_dead_letter(context, &list, &encode(&header), parts)
    }
}
