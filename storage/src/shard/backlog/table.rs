//! All the backlogs of a shard: how they begin and end, take messages, and get their turn to
//! assign.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use keelmq_protocol::Position;

use super::context::{BacklogContext, Failure};
use super::dead_letter::{GroupDeadLetterHeader, published_dead_letter};
use super::state::{Backlog, BacklogState, Role};
use crate::drops::{DropCause, Drops};
use crate::error::StoreError;
use crate::format::encode;
use crate::host::ReadAccess;
use crate::identity::Principal;
use crate::ids::{QueueId, QueueKey, ShardHash};
use crate::log::{BacklogKind, BacklogName, OutboxEntry, ShardMessage};
use crate::message::{Message, Parts};
use crate::policy::Policies;
use crate::route::RouteChange;
use crate::shard::context::ShardContext;
use crate::shard::declarations::{BacklogSettings, Declarations};
use crate::shard::effects::Effects;
use crate::shard::queue::{Entry, Queue};
use crate::shard::session::Record;
use crate::time::Timestamp;

/// The most clients that [`Backlogs::readers`] lists.
const MAX_READERS: usize = 512;

pub(crate) struct Backlogs {
    by_id: HashMap<QueueId, Backlog>,
    by_name: BTreeMap<BacklogName, QueueId>,
    pub(crate) settings: BacklogSettings,
    /// The backlogs that take a step at the end of this log entry.
    pub(crate) scheduled: BTreeSet<QueueId>,
    /// Those that take one when the outbox has room again, and the entry since which they wait.
    pub(crate) stalled: BTreeMap<QueueId, u64>,
}

impl Backlogs {
    pub(crate) fn new(
        settings: BacklogSettings,
        scheduled: BTreeSet<QueueId>,
        stalled: BTreeMap<QueueId, u64>,
    ) -> Self {
        Self { by_id: HashMap::default(), by_name: BTreeMap::new(), settings, scheduled, stalled }
    }

    pub(crate) fn get(&self, id: &QueueId) -> Option<&Backlog> {
        self.by_id.get(id)
    }

    pub(crate) fn get_mut(&mut self, id: &QueueId) -> Option<&mut Backlog> {
        self.by_id.get_mut(id)
    }

    pub(crate) fn find(&self, name: &BacklogName) -> Option<&Backlog> {
        self.by_id.get(self.by_name.get(name)?)
    }

    /// In order of name.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Backlog> {
        self.by_name.values().map(|id| &self.by_id[id])
    }

    /// `None` while the bridge has no dead letters.
    pub(crate) fn bridge_dead_letters(&self, client_id: &str) -> Option<&Backlog> {
        self.find(&BacklogName::bridge_dead_letters(client_id))
    }

    /// Queues a message that was routed to a backlog.
    pub(crate) fn store(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        message: &Message,
    ) -> Result<(), StoreError> {
        let Some(backlog) = self.by_id.get(&id) else {
            context.drops.add(DropCause::SessionEnded, 1);
            return Ok(());
        };
        // A group is not sent its own dead letters.
        if message.parts().publisher == backlog.name.as_bytes() {
            return Ok(());
        }
        self.edit(context, id, |role, cx| match role {
            Role::Group(group) => group.admit(message, cx),
            Role::Stream(stream) => {
                stream.admit(message.clone(), cx);
                Ok(())
            }
        })
    }

    /// Whether this is a group of which no member may read `message`. If it were queued, whoever
    /// may read the group's dead letters could get any topic by subscribing and staying away.
    pub(crate) fn is_denied(
        &self,
        id: QueueId,
        message: &Message,
        access: &dyn ReadAccess,
    ) -> bool {
        let Some(Role::Group(group)) = self.role(id) else { return false };
        let Some(mut readers) = group.readers() else { return false };
        !readers.any(|(client_id, identity)| access.may_read(client_id, identity, message.topic()))
            && message.parts().publisher != self.by_id[&id].name.as_bytes()
    }

    /// Some of the clients whose read rights decide what a backlog stores. `None` if it takes all
    /// that matches.
    pub(crate) fn readers(&self, id: QueueId) -> Option<Vec<Principal>> {
        let Some(Role::Group(group)) = self.role(id) else { return None };
        let readers = group.readers()?.take(MAX_READERS);
        Some(Vec::from_iter(readers.map(|(client_id, identity)| Principal {
            client_id: client_id.clone(),
            identity: identity.clone(),
        })))
    }

    pub(crate) fn count_denied(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
    ) -> Result<(), StoreError> {
        if let Some(backlog) = self.by_id.get_mut(&id) {
            context.queues.mark_dirty(id, &mut backlog.dirty);
        }
        self.give_up(
            context,
            id,
            Failure { cause: DropCause::NotAuthorized, deliveries: 0, dead_letter: None },
        )
    }

    /// Whether the `reject` policy refuses a message of `size` for this backlog.
    pub(crate) fn is_full(&self, context: &ShardContext, id: QueueId, size: u64) -> bool {
        matches!(self.role(id), Some(Role::Group(_)))
            && !self.by_id[&id].has_room(&context.quota, size)
    }

    /// The size past which a stream, or a list of dead letters, removes its oldest messages.
    pub(crate) fn retention_bytes(&self, id: QueueId) -> Option<u64> {
        let Some(Role::Stream(stream)) = self.role(id) else { return None };
        Some(stream.retention.max_bytes.unwrap_or(u64::MAX))
    }

    pub(crate) fn receive(
        &mut self,
        context: &mut ShardContext,
        message: ShardMessage,
    ) -> Result<(), StoreError> {
        match message {
            ShardMessage::Join(name, member_id, member) => {
                let id = self.open(context, &name);
                self.edit(context, id, |role, cx| match role {
                    Role::Group(group) => {
                        group.join(member_id, member);
                        Ok(())
                    }
                    Role::Stream(stream) => stream.join(member_id, member, cx),
                })
            }
            ShardMessage::Leave(name, member_id) => {
                let Some(&id) = self.by_name.get(&name) else { return Ok(()) };
                self.edit(context, id, |role, _| {
                    match role {
                        Role::Group(group) => group.leave(member_id),
                        Role::Stream(stream) => stream.leave(member_id),
                    }
                    Ok(())
                })
            }
            // These are addressed to a session.
            ShardMessage::Assign(_) => Ok(()),
            ShardMessage::Outcomes { backlog, member_id, freed, outcomes } => {
                if self.role(backlog).is_none() {
                    // The group has ended without counting its assigned jobs, so they are counted
                    // here.
                    let causes = outcomes.iter().filter_map(|(_, outcome)| outcome.loss());
                    causes.for_each(|cause| context.drops.add(cause, 1));
                }
                self.edit(context, backlog, |role, cx| match role {
                    Role::Group(group) => group.resolve(member_id, outcomes, cx),
                    Role::Stream(stream) => {
                        stream.resolve(member_id, freed);
                        Ok(())
                    }
                })
            }
            ShardMessage::Resume(id) => self.schedule_step(context, id),
        }
    }

    pub(crate) fn set_policies(
        &mut self,
        context: &mut ShardContext,
        policies: Policies,
    ) -> Result<(), StoreError> {
        self.settings.policies = policies;
        let streams = self.settings.policies.streams.iter().map(|it| BacklogName::stream(&it.name));
        let filters = self.settings.declarations.iter().flat_map(Declarations::filters);
        let queues =
            filters.filter_map(|(group, it)| BacklogName::shared(&format!("$share/{group}/{it}")));
        Vec::from_iter(streams.chain(queues)).iter().for_each(|name| _ = self.open(context, name));
        for (name, id) in self.by_name.clone() {
            if let Some(state) = self.by_id.get_mut(&id).and_then(|it| it.state.as_mut()) {
                state.configure(
                    &name,
                    &self.settings.policies,
                    self.settings.declarations.as_ref(),
                );
            }
            self.schedule_step(context, id)?;
        }
        Ok(())
    }

    /// The backlog ends with this log entry, as one of a group that is not declared would.
    pub(crate) fn delete(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
    ) -> Result<(), StoreError> {
        self.edit(context, id, |role, _| {
            if let Role::Group(group) = role {
                group.delete();
            }
            Ok(())
        })
    }

    /// Removes an entry whose Message Expiry Interval has passed.
    pub(crate) fn expire(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        at: Position,
    ) -> Result<(), StoreError> {
        self.edit(context, id, |role, cx| match role {
            Role::Group(group) => group.expire(at, cx),
            Role::Stream(_) => match cx.queue.get(at, cx.tables)? {
                Some(entry) => cx.queue.remove(&entry, cx.tables),
                None => Ok(()),
            },
        })
    }

    /// Drops some of the entries before `until` that are not assigned.
    pub(crate) fn purge(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        until: Position,
    ) -> Result<(), StoreError> {
        let mut unowed = 0;
        self.edit(context, id, |role, cx| match role {
            Role::Group(group) => group.purge(until, cx),
            Role::Stream(stream) => stream.purge(until, cx).map(|count| unowed = count),
        })?;
        // A stream promises delivery to nobody, so the shard's totals do not count these drops.
        self.by_id.entry(id).and_modify(|it| it.drops.add(DropCause::Purged, unowed));
        Ok(())
    }

    /// The streams whose oldest entry may have passed their age limit.
    pub(crate) fn aged(&self, now: Timestamp) -> impl Iterator<Item = QueueId> {
        self.by_name.values().copied().filter(move |id| match self.role(*id) {
            Some(Role::Stream(stream)) => stream.is_aged(now),
            _ => false,
        })
    }

    /// Has a backlog take a step at the end of this log entry.
    pub(crate) fn schedule_step(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
    ) -> Result<(), StoreError> {
        self.edit(context, id, |_, _| Ok(()))
    }

    /// Lets each backlog that this log entry has changed assign what it can, once for the whole
    /// entry.
    pub(crate) fn step_all(
        &mut self,
        context: &mut ShardContext,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        if !self.stalled.is_empty() && context.outbox.can_assign() {
            let mut stalled = Vec::from_iter(self.stalled.iter().map(|(id, at)| (*at, *id)));
            stalled.sort_unstable();
            for (_, id) in stalled {
                if !context.outbox.can_assign() {
                    break;
                }
                self.stalled.remove(&id);
                self.step(context, id, effects)?;
            }
        }
        while let Some(&id) = self.scheduled.first() {
            self.step(context, id, effects)?;
        }
        Ok(())
    }

    fn step(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        self.edit(context, id, |role, cx| match role {
            Role::Group(group) => group.step(cx),
            Role::Stream(stream) => stream.step(cx),
        })?;
        self.scheduled.remove(&id);
        if !context.outbox.can_assign() {
            self.stalled.entry(id).or_insert(context.applied);
        }
        self.update_route(context, id, effects)
    }

    /// Brings a backlog's route up to date, and ends it if nothing keeps it.
    fn update_route(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let backlog_key = context.key_of(id);
        let Some(Backlog { name, queue, state: Some(state), .. }) = self.by_id.get_mut(&id) else {
            return Ok(());
        };
        if state.wanted_route(name) != state.route.as_deref() {
            let new = state.wanted_route(name).map(Box::from);
            let old = std::mem::replace(&mut state.route, new);
            let changes = state.route.iter().map(|it| (it, true));
            for (pattern, wanted) in changes.chain(old.iter().map(|it| (it, false))) {
                context.route_version += 1;
                effects.route(route_change(name, pattern, backlog_key, wanted));
            }
        }
        let is_over = match &state.role {
            Role::Group(group) => group.is_unused(queue.all.len),
            Role::Stream(stream) => stream.is_unused() && queue.all.len == 0,
        };
        if is_over {
            self.end(context, id);
        }
        Ok(())
    }

    pub(crate) fn routes(&self, context: &ShardContext, visit: &mut impl FnMut(RouteChange<'_>)) {
        for (name, id) in &self.by_name {
            let route = self.by_id[id].state.as_ref().and_then(|it| it.route.as_ref());
            if let Some(pattern) = route {
                visit(route_change(name, pattern, context.key_of(*id), true));
            }
        }
    }

    /// Makes the backlogs forget what they have assigned, after some shard has lost a part of its
    /// history. They assign it again once their members have joined anew.
    pub(crate) fn recall_assignments(
        &mut self,
        context: &mut ShardContext,
    ) -> Result<(), StoreError> {
        for (name, id) in self.by_name.clone() {
            if let Some(backlog) = self.by_id.get_mut(&id) {
                backlog.state.get_or_insert_with(|| Box::new(BacklogState::new(&name)));
            }
            self.edit(context, id, |role, cx| match role {
                Role::Group(group) => group.recall(cx),
                Role::Stream(stream) => {
                    stream.recall(cx);
                    Ok(())
                }
            })?;
        }
        self.set_policies(context, self.settings.policies.clone())
    }

    /// Counts a publish that was refused because this backlog is full.
    pub(crate) fn count_rejected(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        effects: &mut impl Effects,
    ) {
        let Some(backlog) = self.by_id.get_mut(&id) else { return };
        context.queues.mark_dirty(id, &mut backlog.dirty);
        backlog.drops.add(DropCause::Rejected, 1);
        context.drops.add(DropCause::Rejected, 1);
        effects.overflowed(id, 1);
    }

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
    fn give_up(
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

    /// Returns the id of the backlog `name`, which is made if it does not exist.
    fn open(&mut self, context: &mut ShardContext, name: &BacklogName) -> QueueId {
        if let Some(id) = self.by_name.get(name) {
            return *id;
        }
        let id = context.queues.next_id();
        let mut state = Box::new(BacklogState::new(name));
        state.configure(name, &self.settings.policies, self.settings.declarations.as_ref());
        // On disk a backlog has the records of a session, with its name as the client id.
        Record::new(name.clone().into(), context.now).save(id, &mut context.tables);
        let (name, queue, drops) = (name.clone(), Queue::new(id), Drops::default());
        self.insert(context, id, Backlog { name, queue, drops, state: Some(state), dirty: false });
        id
    }

    pub(crate) fn insert(&mut self, context: &mut ShardContext, id: QueueId, backlog: Backlog) {
        context.queues.largest.resize(id, 0, backlog.queue.all.bytes);
        self.by_name.insert(backlog.name.clone(), id);
        self.by_id.insert(id, backlog);
    }

    pub(crate) fn end(&mut self, context: &mut ShardContext, id: QueueId) {
        let Some(backlog) = self.by_id.remove(&id) else { return };
        self.by_name.remove(&backlog.name);
        self.stalled.remove(&id);
        context.drops.add(DropCause::SessionEnded, backlog.lost_if_ended());
        context.queues.abandon(backlog.queue, &mut context.tables);
    }

    fn role(&self, id: QueueId) -> Option<&Role> {
        self.by_id.get(&id)?.role()
    }

    /// Changes a backlog, if it still exists, and disposes of the messages that it gives up on.
    fn edit(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        edit: impl FnOnce(&mut Role, &mut BacklogContext<'_>) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let (key, mut failures) = (context.key_of(id), Vec::new());
        let Some(Backlog { state: Some(state), queue, dirty, .. }) = self.by_id.get_mut(&id) else {
            return Ok(());
        };
        context.queues.mark_dirty(id, dirty);
        self.scheduled.insert(id);
        let bytes_before = queue.all.bytes;
        let mut cx = BacklogContext {
            key,
            now: context.now,
            quota: context.quota,
            is_format_1: context.is_format_1,
            queue,
            tables: &mut context.tables,
            outbox: &mut context.outbox,
            failures: &mut failures,
        };
        edit(&mut state.role, &mut cx)?;
        context.queues.largest.resize(id, bytes_before, queue.all.bytes);
        failures.into_iter().try_for_each(|failure| self.give_up(context, id, failure))
    }
}

fn route_change<'a>(
    name: &'a BacklogName,
    pattern: &'a str,
    backlog: QueueKey,
    wanted: bool,
) -> RouteChange<'a> {
    match name.kind() {
        BacklogKind::Stream(name) => RouteChange::Stream { pattern, name, backlog, wanted },
        _ => RouteChange::Backlog { pattern, group: name.route_group(), backlog, wanted },
    }
}
