//! The changes to the routes. Each is a value, because it is applied to both of their copies.

use std::sync::Arc;

use keelmq_protocol::{Filter, Lift, Terms};
use keelmq_storage::identity::Principal;
use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::route::{Queues, RouteChange};

use super::group::{self, Group, GroupEdit, Turn};
use super::shared::Transaction;
use super::{Entry, Key, Others, Routes, Subscriber};
use crate::access::AccessControl;

pub(super) enum Change {
    Pattern(Box<str>, Edit),
    Stream { name: String, pattern: Box<str>, wanted: bool },
    Access(Option<Arc<dyn AccessControl>>),
}

/// A change to who wants one pattern. `None` removes.
pub(super) enum Edit {
    Connection(Key, Option<Terms>),
    Shard(ShardId, Option<Queues>),
    Node {
        node: Incarnation,
        takes_all: Option<bool>,
    },
    /// If this creates the group, both copies of it count their turns in `turn`.
    Group {
        name: Box<str>,
        turn: Turn,
        edit: GroupEdit,
    },
}

impl Transaction<'_> {
    /// Adds or replaces a connection's subscription, or removes it if `terms` is `None`.
    pub(crate) fn set(
        &mut self,
        Filter { group, pattern }: Filter<'_>,
        subscriber: Subscriber,
        who: &Principal,
        terms: Option<Terms>,
    ) {
        if let Some(name) = group {
            let membership = terms.map(|terms| (terms, who.clone()));
            self.edit_group(pattern, name, GroupEdit::Member(subscriber, membership));
        } else {
            let key = (subscriber.connection, subscriber.session.is_some());
            self.edit(pattern, Edit::Connection(key, terms));
        }
    }

    pub(crate) fn set_access(&mut self, access: &Arc<dyn AccessControl>) {
        self.push(Change::Access(access.restricts_topics().then(|| access.clone())));
    }

    pub(crate) fn apply(&mut self, change: RouteChange<'_>) {
        match change {
            RouteChange::Shard { pattern, shard, wanted } => {
                self.edit(pattern, Edit::Shard(shard, wanted));
            }
            RouteChange::Backlog { pattern, group, backlog, wanted } => {
                self.edit_group(pattern, group, GroupEdit::Backlog { backlog, wanted });
            }
            RouteChange::Stream { pattern, name, backlog, wanted } => {
                self.push(Change::Stream { name: name.into(), pattern: pattern.into(), wanted });
                self.edit_group(pattern, group::STREAMS, GroupEdit::Backlog { backlog, wanted });
            }
        }
    }

    pub(super) fn edit_group(&mut self, pattern: &str, name: &str, edit: GroupEdit) {
        self.edit(pattern, Edit::Group { name: name.into(), turn: Turn::default(), edit });
    }

    pub(super) fn edit(&mut self, pattern: &str, edit: Edit) {
        self.push(Change::Pattern(pattern.into(), edit));
    }
}

impl Routes {
    pub(super) fn apply(&mut self, change: &Change) {
        match change {
            Change::Pattern(pattern, edit) => {
                let entry = self.tree.get_or_default(pattern);
                entry.apply(edit);
                if entry.is_empty() {
                    self.tree.remove(pattern);
                }
            }
            Change::Stream { name, pattern, wanted } => {
                let stream = (name.clone(), pattern.clone());
                self.streams.remove(&stream);
                self.streams.extend(wanted.then_some(stream));
            }
            Change::Access(access) => self.access.clone_from(access),
        }
    }
}

impl Entry {
    fn apply(&mut self, edit: &Edit) {
        if let Edit::Shard(shard, wanted) = *edit {
            self.shards.set(shard, wanted.is_some());
        }
        let mut others = self.others.take().unwrap_or_default();
        others.apply(edit);
        self.others = Some(others).filter(|it| !it.is_empty());
    }

    fn is_empty(&self) -> bool {
        self.shards.is_empty() && self.others.is_none()
    }
}

impl Others {
    fn apply(&mut self, edit: &Edit) {
        match *edit {
            Edit::Connection(key @ (_, is_persistent), terms) => {
                let takes_all = |terms: Terms| u32::from(!is_persistent || !terms.can_queue());
                self.taking_all += terms.map_or(0, takes_all);
                self.taking_all -= self.connected.set(key, terms).map_or(0, takes_all);
            }
            Edit::Shard(shard, wanted) => {
                let lift = wanted.map(|it| it.lift);
                self.lifting[0].set(shard, lift >= Some(Lift::Retained));
                self.lifting[1].set(shard, lift >= Some(Lift::All));
                self.wide_shards.retain(|(known, _)| *known != shard);
                let count = wanted.map(Queues::count).filter(|count| *count > 1);
                self.wide_shards.extend(count.map(|count| (shard, count)));
                self.wide_queues = self.wide_shards.iter().map(|(_, count)| count).sum();
            }
            Edit::Node { node, takes_all } => {
                self.nodes.retain(|(known, _)| *known != node);
                if let Some(takes_all) = takes_all {
                    // A device's own pattern is wanted by one node, and there may be millions.
                    self.nodes.reserve_exact(1);
                    self.nodes.push((node, takes_all));
                }
            }
            Edit::Group { ref name, ref turn, ref edit } => self.edit_group(name, turn, edit),
        }
    }

    fn edit_group(&mut self, name: &str, turn: &Turn, edit: &GroupEdit) {
        let mut group =
            self.groups.remove(name).unwrap_or_else(|| Group::new(name, turn.clone()).into());
        group.apply(edit);
        if !group.is_empty() {
            self.groups.set(name.into(), Some(group));
        }
    }

    fn is_empty(&self) -> bool {
        let Self { connected, lifting: [lifting, _], wide_shards, nodes, groups, .. } = self;
        connected.is_empty()
            && wide_shards.is_empty()
            && lifting.is_empty()
            && nodes.is_empty()
            && groups.is_empty()
    }
}
