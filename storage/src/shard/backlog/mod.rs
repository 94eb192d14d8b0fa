//! Queues that belong to no client: a group's jobs, its dead letters, and a stream's history.
//!
//! Each is stored as a session without a connection, so checkpoints, copies and repairs treat it
//! like any other. Its members are sessions in any shard. It lends them entries, a window at a
//! time, and they report what became of those. Both ways that is a [`Note`] through the outbox.

mod dead;
mod declared;
mod group;
mod name;
mod note;
mod policy;
mod report;
mod round;
mod stream;

use std::sync::Arc;

use keelmq_protocol::{Position, QoS, Terms};
use serde::{Deserialize, Serialize};

use self::dead::Failure;
use self::group::Group;
pub(crate) use self::name::{Kind, Name};
pub(crate) use self::note::{Address, Note};
pub(super) use self::note::{Attendance, Lender, Lot, Member, Outcome, Seat};
pub use self::policy::{Dispatch, Policies, QueuePolicy, Retention, StreamPolicy};
pub use self::report::{Backlogs, DeadLetter, Extent, GroupReport, MemberReport, StreamReport};
use self::stream::Stream;
use super::declaration::Declarations;
use super::outbox::Outbox;
use super::queue::Queue;
use super::session::{Inflight, Presence, Record};
use super::tables::Tables;
use super::{Effects, Quota, RouteChange, Shard};
use crate::ids::{Epoch, SessionId};
use crate::{DropCause, Host, Identity, Message, Principal, SessionKey, StoreError, Timestamp};

/// The most entries that one step looks at, so that other work gets its turn.
const ENTRIES_PER_STEP: usize = 4096;

/// The most members by whose rights the nodes judge what a group is owed.
const MAX_READERS: usize = 512;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Backlog {
    /// The pattern by which publishers find it.
    route: Option<Box<str>>,
    role: Role,
}

#[derive(Debug, Serialize, Deserialize)]
enum Role {
    Group(Group),
    /// Dead letters are a stream that has no route and no readers.
    Stream(Stream),
}

/// What a backlog may use of its shard.
struct Scope<'a> {
    key: SessionKey,
    now: Timestamp,
    quota: Quota,
    /// The command is from a log of format 1, and has to end as it did the first time.
    is_format_1: bool,
    queue: &'a mut Queue,
    tables: &'a mut Tables,
    outbox: &'a mut Outbox,
    failures: &'a mut Vec<Failure>,
}

impl Scope<'_> {
    /// The entries of a backlog have no receiver yet, so their grants say nothing.
    fn push(&mut self, message: Message) {
        let grant = Terms::default().grant_apart(QoS::AtMostOnce, false);
        self.queue.push(message, grant, self.now, self.tables);
    }

    /// Has the backlog take another step, once other work has had its turn.
    fn go_on(&mut self) {
        self.outbox.note(self.key.shard.into(), Note::Resume(self.key.id));
    }
}

impl Backlog {
    fn new(name: &Name) -> Self {
        let role = match name.kind() {
            Kind::Group { .. } => Role::Group(Group::default()),
            Kind::Stream(_) | Kind::DeadLetters(_) | Kind::SetAside(_) => {
                Role::Stream(Stream::default())
            }
        };
        Self { route: None, role }
    }

    fn configure(&mut self, name: &Name, policies: &Policies, declarations: Option<&Declarations>) {
        match (&mut self.role, name.kind()) {
            (Role::Group(it), Kind::Group { group, pattern }) => {
                it.policy = policies.queue(group).cloned();
                if let Some(declarations) = declarations {
                    let filters = declarations.filters().filter(|(of, _)| *of == group);
                    it.declare(pattern, &Vec::from_iter(filters.map(|(_, filter)| filter)));
                }
            }
            (Role::Stream(it), Kind::Stream(name)) => it.configure(policies.stream(name)),
            (Role::Stream(it), Kind::DeadLetters(group)) => {
                it.keep(policies.queue(group).map(|policy| policy.keep_dead_letters));
            }
            _ => {}
        }
    }

    fn wanted_route<'a>(&'a self, name: &'a Name) -> Option<&'a str> {
        match (&self.role, name.kind()) {
            (Role::Group(group), Kind::Group { pattern, .. }) => group.stores().then_some(pattern),
            (Role::Stream(stream), _) => stream.pattern(),
            _ => None,
        }
    }
}

impl Shard {
    /// Queues a message that was routed to a backlog.
    pub(super) fn store_in_backlog(
        &mut self,
        id: SessionId,
        message: &Message,
    ) -> Result<(), StoreError> {
        let Some(session) = self.sessions.get(&id).filter(|it| it.record.is_backlog()) else {
            self.header.drops.add(DropCause::SessionEnded, 1);
            return Ok(());
        };
        // A group is not sent its own dead letters.
        if message.parts().origin == session.record.client_id.as_bytes() {
            return Ok(());
        }
        self.edit_backlog(id, |role, scope| match role {
            Role::Group(group) => group.admit(message, scope),
            Role::Stream(stream) => {
                stream.admit(message.clone(), scope);
                Ok(())
            }
        })
    }

    /// Whether this is a group of which no member may read `message`. If it were queued, whoever
    /// may read the group's dead letters could get any topic by subscribing and staying away.
    pub(super) fn is_barred_from_backlog(
        &self,
        id: SessionId,
        message: &Message,
        host: &impl Host,
    ) -> bool {
        let Some(Role::Group(group)) = self.role(id) else { return false };
        let Some(mut readers) = group.readers() else { return false };
        !readers.any(|(client_id, identity)| host.may_read(client_id, identity, message.topic()))
            && message.parts().origin != self.sessions[&id].record.client_id.as_bytes()
    }

    /// Some of those by whose rights a backlog is screened. `None` if it takes all that matches.
    pub(super) fn backlog_readers(&self, id: SessionId) -> Option<Vec<Principal>> {
        let Some(Role::Group(group)) = self.role(id) else { return None };
        let readers = group.readers()?.take(MAX_READERS);
        Some(Vec::from_iter(readers.map(|(client_id, identity)| Principal {
            client_id: client_id.clone(),
            identity: identity.clone(),
        })))
    }

    pub(super) fn bar_from_backlog(&mut self, id: SessionId) -> Result<(), StoreError> {
        self.touch(id);
        self.give_up(id, Failure { cause: DropCause::NotAuthorized, deliveries: 0, letter: None })
    }

    /// Whether the `reject` policy refuses a message of `size` for this backlog.
    pub(super) fn is_backlog_full(&self, id: SessionId, size: u64) -> bool {
        matches!(self.role(id), Some(Role::Group(_)))
            && !self.sessions[&id].has_room(&self.header.quota, size)
    }

    /// The size past which a stream, or a list of dead letters, removes its oldest messages.
    pub(super) fn retention_bytes(&self, id: SessionId) -> Option<u64> {
        let Some(Role::Stream(stream)) = self.role(id) else { return None };
        Some(stream.retention.max_bytes.unwrap_or(u64::MAX))
    }

    /// Whether a reader waits for the next message of this stream.
    pub(crate) fn is_followed(&self, id: SessionId) -> bool {
        matches!(self.role(id), Some(Role::Stream(stream)) if stream.is_followed())
    }

    pub(super) fn take_note(
        &mut self,
        note: Note,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        match note {
            Note::Join(name, seat, member) => {
                let id = self.open_backlog(&name);
                self.edit_backlog(id, |role, scope| match role {
                    Role::Group(group) => {
                        group.join(seat, member);
                        Ok(())
                    }
                    Role::Stream(stream) => stream.join(seat, member, scope),
                })
            }
            Note::Leave(name, seat) => {
                let Some(&id) = self.backlogs.get(&name) else { return Ok(()) };
                self.edit_backlog(id, |role, _| {
                    match role {
                        Role::Group(group) => group.leave(seat),
                        Role::Stream(stream) => stream.leave(seat),
                    }
                    Ok(())
                })
            }
            Note::Lend(lot) => self.borrow(lot, effects),
            Note::Settle { backlog, seat, freed, outcomes } => {
                if self.role(backlog).is_none() {
                    // The group has ended, and has left these for their members to account for.
                    let causes = outcomes.iter().filter_map(|(_, outcome)| outcome.loss());
                    causes.for_each(|cause| self.header.drops.add(cause, 1));
                }
                self.edit_backlog(backlog, |role, scope| match role {
                    Role::Group(group) => group.settle(seat, outcomes, scope),
                    Role::Stream(stream) => {
                        stream.settle(seat, freed);
                        Ok(())
                    }
                })
            }
            Note::Resume(id) => self.stir(id),
        }
    }

    pub(super) fn set_policies(&mut self, policies: Policies) -> Result<(), StoreError> {
        self.header.policies = policies;
        let streams = self.header.policies.streams.iter().map(|it| Name::stream(&it.name));
        let filters = self.header.declarations.iter().flat_map(Declarations::filters);
        let queues =
            filters.filter_map(|(group, it)| Name::shared(&format!("$share/{group}/{it}")));
        Vec::from_iter(streams.chain(queues)).iter().for_each(|name| _ = self.open_backlog(name));
        for (name, id) in self.backlogs.clone() {
            let backlog = self.sessions.get_mut(&id).and_then(|it| it.inflight.backlog.as_mut());
            if let Some(backlog) = backlog {
                backlog.configure(&name, &self.header.policies, self.header.declarations.as_ref());
            }
            self.stir(id)?;
        }
        Ok(())
    }

    /// The backlog ends with this log entry, as one of a group that is not declared would.
    pub(super) fn delete_backlog(&mut self, id: SessionId) -> Result<(), StoreError> {
        self.edit_backlog(id, |role, _| {
            if let Role::Group(group) = role {
                group.delete();
            }
            Ok(())
        })
    }

    /// Removes an entry whose Message Expiry Interval has passed.
    pub(super) fn expire_in_backlog(
        &mut self,
        id: SessionId,
        at: Position,
    ) -> Result<(), StoreError> {
        self.edit_backlog(id, |role, scope| match role {
            Role::Group(group) => group.expire(at, scope),
            Role::Stream(_) => match scope.queue.get(at, scope.tables)? {
                Some(entry) => scope.queue.remove(&entry, scope.tables),
                None => Ok(()),
            },
        })
    }

    /// Drops some of the entries before `until` that are not lent.
    pub(super) fn purge_backlog(
        &mut self,
        id: SessionId,
        until: Position,
    ) -> Result<(), StoreError> {
        let mut unowed = 0;
        self.edit_backlog(id, |role, scope| match role {
            Role::Group(group) => group.purge(until, scope),
            Role::Stream(stream) => stream.purge(until, scope).map(|count| unowed = count),
        })?;
        // What is owed to nobody is no drop in the totals.
        self.sessions.entry(id).and_modify(|it| it.inflight.drops.add(DropCause::Purged, unowed));
        Ok(())
    }

    /// The streams whose oldest entry may have passed their age limit.
    pub(super) fn aged_backlogs(&self, now: Timestamp) -> impl Iterator<Item = SessionId> {
        let is_aged = move |id: &SessionId| matches!(self.role(*id), Some(Role::Stream(it)) if it.is_aged(now));
        self.backlogs.values().copied().filter(is_aged)
    }

    /// Has a backlog take a step at the end of this log entry.
    pub(super) fn stir(&mut self, id: SessionId) -> Result<(), StoreError> {
        self.edit_backlog(id, |_, _| Ok(()))
    }

    /// Lets each backlog that this log entry has touched lend what it can, once for all of it.
    pub(super) fn step_backlogs(&mut self, effects: &mut impl Effects) -> Result<(), StoreError> {
        if !self.header.stalled.is_empty() && self.outbox().can_lend() {
            let mut stalled = Vec::from_iter(self.header.stalled.iter().map(|(id, at)| (*at, *id)));
            stalled.sort_unstable();
            for (_, id) in stalled {
                if !self.outbox().can_lend() {
                    break;
                }
                self.header.stalled.remove(&id);
                self.step_backlog(id, effects)?;
            }
        }
        while let Some(&id) = self.header.stirred.first() {
            self.step_backlog(id, effects)?;
        }
        Ok(())
    }

    fn step_backlog(
        &mut self,
        id: SessionId,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        self.edit_backlog(id, |role, scope| match role {
            Role::Group(group) => group.step(scope),
            Role::Stream(stream) => stream.step(scope),
        })?;
        self.header.stirred.remove(&id);
        if !self.outbox().can_lend() {
            self.header.stalled.entry(id).or_insert(self.header.applied);
        }
        self.route_backlog(id, effects)
    }

    /// Brings a backlog's route up to date, and ends it if nothing keeps it.
    fn route_backlog(
        &mut self,
        id: SessionId,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let backlog_key = self.key_of(id);
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(()) };
        let Inflight { backlog: Some(backlog), queue, .. } = &mut session.inflight else {
            return Ok(());
        };
        let name = Name::of(&session.record);
        if backlog.wanted_route(&name) != backlog.route.as_deref() {
            let new = backlog.wanted_route(&name).map(Box::from);
            let old = std::mem::replace(&mut backlog.route, new);
            let changes = backlog.route.iter().map(|it| (it, true));
            for (pattern, wanted) in changes.chain(old.iter().map(|it| (it, false))) {
                self.header.route_version += 1;
                effects.route(route_change(&name, pattern, backlog_key, wanted));
            }
        }
        let is_over = match &backlog.role {
            Role::Group(group) => group.is_deserted(queue.all.len),
            Role::Stream(stream) => stream.is_deserted() && queue.all.len == 0,
        };
        if is_over { self.end(id, effects) } else { Ok(()) }
    }

    pub(super) fn backlog_routes(&self, visit: &mut impl FnMut(RouteChange<'_>)) {
        for (name, id) in &self.backlogs {
            let route =
                self.sessions[id].inflight.backlog.as_ref().and_then(|it| it.route.as_ref());
            if let Some(pattern) = route {
                visit(route_change(name, pattern, self.key_of(*id), true));
            }
        }
    }

    /// Makes the backlogs forget what they have lent, after some shard has lost a part of its
    /// history. They lend it again once their members have joined anew.
    pub(super) fn recall_loans(&mut self) -> Result<(), StoreError> {
        for (name, id) in self.backlogs.clone() {
            if let Some(session) = self.sessions.get_mut(&id) {
                session.inflight.backlog.get_or_insert_with(|| Box::new(Backlog::new(&name)));
            }
            self.edit_backlog(id, |role, scope| match role {
                Role::Group(group) => group.recall(scope),
                Role::Stream(stream) => {
                    stream.recall(scope);
                    Ok(())
                }
            })?;
        }
        self.set_policies(self.header.policies.clone())
    }

    fn open_backlog(&mut self, name: &Name) -> SessionId {
        if let Some(id) = self.backlogs.get(name) {
            return *id;
        }
        self.header.last_session.0 += 1;
        let id = self.header.last_session;
        let mut backlog = Box::new(Backlog::new(name));
        backlog.configure(name, &self.header.policies, self.header.declarations.as_ref());
        let record = Record {
            client_id: Arc::from(name.clone()),
            identity: Identity::default(),
            persistent: false,
            epoch: Epoch::default(),
            expiry_secs: u32::MAX,
            will: None,
            presence: Presence::Away { since: self.header.now },
            bridge: None,
        };
        let (queue, backlog) = (Queue::new(id), Some(backlog));
        self.insert(id, record, Inflight { queue, backlog, ..Inflight::default() });
        self.edit_record(id, |_| ());
        id
    }

    fn role(&self, id: SessionId) -> Option<&Role> {
        Some(&self.sessions.get(&id)?.inflight.backlog.as_ref()?.role)
    }

    /// Changes a backlog, if it still exists, and disposes of the messages that it gives up on.
    fn edit_backlog(
        &mut self,
        id: SessionId,
        edit: impl FnOnce(&mut Role, &mut Scope<'_>) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let (key, mut failures) = (self.key_of(id), Vec::new());
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(()) };
        let Inflight { backlog: Some(backlog), queue, dirty, .. } = &mut session.inflight else {
            return Ok(());
        };
        if !std::mem::replace(dirty, true) {
            self.dirty.push(id);
        }
        self.header.stirred.insert(id);
        let bytes_before = queue.all.bytes;
        let mut scope = Scope {
            key,
            now: self.header.now,
            quota: self.header.quota,
            is_format_1: self.header.declarations.is_none(),
            queue,
            tables: &mut self.tables,
            outbox: &mut self.header.outbox,
            failures: &mut failures,
        };
        edit(&mut backlog.role, &mut scope)?;
        self.largest.resize(id, bytes_before, queue.all.bytes);
        failures.into_iter().try_for_each(|failure| self.give_up(id, failure))
    }
}

fn route_change<'a>(
    name: &'a Name,
    pattern: &'a str,
    backlog: SessionKey,
    wanted: bool,
) -> RouteChange<'a> {
    match name.kind() {
        Kind::Stream(name) => RouteChange::Stream { pattern, name, backlog, wanted },
        _ => RouteChange::Backlog { pattern, group: name.route_group(), backlog, wanted },
    }
}

impl Inflight {
    /// How many messages are lost if its session ends now. What is lent is counted by the side
    /// that learns of its fate, and what a stream merely keeps is owed to nobody.
    pub(super) fn owed(&self) -> u64 {
        let lent = match self.backlog.as_ref().map(|backlog| &backlog.role) {
            Some(Role::Group(group)) => group.lent(),
            Some(Role::Stream(_)) => self.queue.all.len,
            None => 0,
        };
        self.queue.all.len.saturating_sub(lent)
    }
}
