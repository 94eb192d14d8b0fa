//! Gives the backlogs their turns to assign, and keeps their routes up to date.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::state::{Backlog, Role};
use super::table::Backlogs;
use crate::error::StoreError;
use crate::ids::{QueueId, QueueKey};
use crate::log::{BacklogKind, BacklogName};
use crate::route::RouteChange;
use crate::shard::context::ShardContext;
use crate::shard::effects::Effects;
use crate::shard::slice::Slice;

/// What a log entry spends on the backlogs that it has changed, and again on those that are stalled.
const ENTRY_UNITS: usize = 2048;

/// The backlogs that had more to do when the outbox was full or their slice was spent.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(from = "BTreeMap<QueueId, u64>")]
pub(crate) struct Stalled {
    /// The log entry since which each waits.
    since: BTreeMap<QueueId, u64>,
    #[serde(skip)]
    in_order: BTreeSet<(u64, QueueId)>,
}

impl Backlogs {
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
        let mut slice = context.slice(ENTRY_UNITS);
        while !slice.is_spent()
            && context.outbox.can_assign()
            && let Some(id) = self.stalled.pop_first()
        {
            self.step(context, id, &mut slice, effects)?;
        }
        // Even once this is spent, each gets its route. A SUBACK may wait for that.
        let mut slice = context.slice(ENTRY_UNITS);
        while let Some(&id) = self.scheduled.first() {
            self.step(context, id, &mut slice, effects)?;
        }
        Ok(())
    }

    /// Whether another log entry would let some backlog get further.
    #[inline]
    pub(crate) fn can_go_on(&self, context: &ShardContext) -> bool {
        !self.stalled.since.is_empty() && context.outbox.can_assign()
    }

    fn step(
        &mut self,
        context: &mut ShardContext,
        id: QueueId,
        slice: &mut Slice,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let mut has_more = false;
        self.edit(context, id, |role, cx| {
            has_more = match role {
                Role::Group(group) => group.step(slice, cx)?,
                Role::Stream(stream) => stream.step(slice, cx)?,
            };
            Ok(())
        })?;
        slice.spend(1);
        self.scheduled.remove(&id);
        if has_more || !context.outbox.can_assign() {
            self.stalled.insert(id, context.applied);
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
}

impl Stalled {
    /// One that waits already keeps its place.
    fn insert(&mut self, id: QueueId, since: u64) {
        self.in_order.insert((*self.since.entry(id).or_insert(since), id));
    }

    pub(super) fn remove(&mut self, id: QueueId) {
        self.since.remove(&id).into_iter().for_each(|since| _ = self.in_order.remove(&(since, id)));
    }

    #[inline]
    fn pop_first(&mut self) -> Option<QueueId> {
        let (_, id) = self.in_order.pop_first()?;
        self.since.remove(&id);
        Some(id)
    }
}

impl From<BTreeMap<QueueId, u64>> for Stalled {
    fn from(since: BTreeMap<QueueId, u64>) -> Self {
        Self { in_order: since.iter().map(|(id, since)| (*since, *id)).collect(), since }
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
