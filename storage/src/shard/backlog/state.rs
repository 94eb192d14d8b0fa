//! One backlog: its queue, and the group or stream that manages it.

use super::group::Group;
use super::stream::Stream;
use crate::admin::Extent;
use crate::drops::Drops;
use crate::error::StoreError;
use crate::log::{BacklogKind, BacklogName};
use crate::policy::{Policies, Quota};
use crate::shard::context::ShardContext;
use crate::shard::declarations::Declarations;
use crate::shard::queue::Queue;
use crate::time::Timestamp;

pub(crate) struct Backlog {
    pub(crate) name: BacklogName,
    pub(crate) queue: Queue,
    pub(crate) drops: Drops,
    /// `None` only during a repair that has lost it. The backlog then takes and assigns nothing.
    pub(crate) state: Option<Box<BacklogState>>,
    /// Whether it has changed since the last checkpoint.
    pub(crate) dirty: bool,
}

#[derive(Debug)]
pub(crate) struct BacklogState {
    /// The pattern by which publishers find it.
    pub(crate) route: Option<Box<str>>,
    pub(crate) role: Role,
}

#[derive(Debug)]
pub(crate) enum Role {
    Group(Group),
    /// Dead letters are a stream that has no route and no readers.
    Stream(Stream),
}

impl Backlog {
    pub(crate) fn role(&self) -> Option<&Role> {
        Some(&self.state.as_ref()?.role)
    }

    pub(crate) fn has_room(&self, quota: &Quota, size: u64) -> bool {
        quota.admits(self.queue.all.len, self.queue.all.bytes, size)
    }

    /// How many messages are lost if it ends now. Assigned jobs are counted when their outcome
    /// arrives, and a stream's history does not count as lost.
    pub(crate) fn lost_if_ended(&self) -> u64 {
        let assigned = match self.role() {
            Some(Role::Group(group)) => group.assigned(),
            Some(Role::Stream(_)) => self.queue.all.len,
            None => 0,
        };
        self.queue.all.len.saturating_sub(assigned)
    }

    pub(crate) fn extent(
        &self,
        context: &ShardContext,
        now: Timestamp,
    ) -> Result<Extent, StoreError> {
        let queue = &self.queue;
        Ok(Extent {
            key: context.key_of(queue.owner),
            end: queue.tail,
            depth: queue.all.len,
            bytes: queue.all.bytes,
            oldest_age: queue.first(queue.head, &context.tables)?.map(|it| now.since(it.queued_at)),
            drops: self.drops.clone(),
        })
    }
}

impl BacklogState {
    pub(crate) fn new(name: &BacklogName) -> Self {
        let role = match name.kind() {
            BacklogKind::Group { .. } => Role::Group(Group::default()),
            BacklogKind::Stream(_)
            | BacklogKind::DeadLetters(_)
            | BacklogKind::BridgeDeadLetters(_) => Role::Stream(Stream::default()),
        };
        Self { route: None, role }
    }

    pub(super) fn configure(
        &mut self,
        name: &BacklogName,
        policies: &Policies,
        declarations: Option<&Declarations>,
    ) {
        match (&mut self.role, name.kind()) {
            (Role::Group(it), BacklogKind::Group { group, pattern }) => {
                it.policy = policies.queue(group).cloned();
                if let Some(declarations) = declarations {
                    let filters = declarations.filters().filter(|(of, _)| *of == group);
                    it.declare(pattern, &Vec::from_iter(filters.map(|(_, filter)| filter)));
                }
            }
            (Role::Stream(it), BacklogKind::Stream(name)) => it.configure(policies.stream(name)),
            (Role::Stream(it), BacklogKind::DeadLetters(group)) => {
                it.keep(policies.queue(group).map(|policy| policy.keep_dead_letters));
            }
            _ => {}
        }
    }

    pub(super) fn wanted_route<'a>(&'a self, name: &'a BacklogName) -> Option<&'a str> {
        match (&self.role, name.kind()) {
            (Role::Group(group), BacklogKind::Group { pattern, .. }) => {
                group.stores().then_some(pattern)
            }
            (Role::Stream(stream), _) => stream.pattern(),
            _ => None,
        }
    }
}
