//! Routes across a cluster: those to other nodes' connections, and the changes to this node's own.

use keelmq_storage::cluster::{Demand, Recipient, Route, RouteUpdate};
use keelmq_storage::ids::Incarnation;
use keelmq_storage::message::Parts;

use super::change::{Change, Edit};
use super::group::GroupEdit;
use super::shared::Transaction;
use super::{Lists, Recipients, Routes, Subscriber};

/// The changes that the other nodes have yet to be told of.
#[derive(Default)]
pub(super) struct Updates {
    untold: Vec<RouteUpdate>,
    /// The patterns whose subscribers the open transaction changes, and their demand before it.
    changing: Vec<(Box<str>, Option<Demand>)>,
}

impl Routes {
    /// Adds this node's ordinary subscribers to `recipients`. The node that relays the
    /// message has already picked the members of groups, and sent it to the shards.
    pub(crate) fn find_local(&self, message: &Parts<'_>, recipients: &mut Recipients) {
        let mut lists = Lists::new();
        self.tree.for_each_match(message.topic, |entry| {
            let connected = entry.others.as_ref().map(|route| &route.connected);
            lists.extend(connected.filter(|list| !list.is_empty()));
        });
        recipients.add(message.qos, message.retain, None, lists);
    }

    /// What this node's ordinary subscribers to `pattern` need from the other nodes.
    fn demand(&self, pattern: &str) -> Option<Demand> {
        let route =
            self.tree.get(pattern)?.others.as_ref().filter(|route| !route.connected.is_empty())?;
        Some(if route.taking_all > 0 { Demand::All } else { Demand::AtMostOnce })
    }
}

impl Transaction<'_> {
    pub(crate) fn set_remote(&mut self, node: Incarnation, route: &Route, demand: Option<&Demand>) {
        if let Some(&(ref group, Recipient::Connected(connection, session))) =
            route.member.as_deref()
        {
            let member = Subscriber { node: Some(node), connection, session };
            let membership = demand.and_then(Demand::membership);
            self.edit_group(&route.pattern, group, GroupEdit::Member(member, membership));
        } else {
            let takes_all = demand.map(|demand| *demand == Demand::All);
            self.edit(&route.pattern, Edit::Node { node, takes_all });
        }
    }
}

impl Updates {
    pub(super) fn take(&mut self) -> Vec<RouteUpdate> {
        std::mem::take(&mut self.untold)
    }

    pub(super) fn before_change(&mut self, change: &Change, routes: &Routes) {
        let Change::Pattern(pattern, edit) = change else { return };
        match edit {
            Edit::Connection(..) => self.changing.push((pattern.clone(), routes.demand(pattern))),
            // Each node picks among all members of a group, so it has to know them one by one.
            Edit::Group { name, edit: GroupEdit::Member(member, membership), .. }
                if member.node.is_none() =>
            {
                let recipient = Recipient::Connected(member.connection, member.session);
                let member = Some(Box::new((name.clone(), recipient)));
                let demand = membership.clone().map(|membership| Demand::Member(membership.into()));
                self.untold.push((Route { pattern: pattern.clone(), member }, demand));
            }
            _ => {}
        }
    }

    pub(super) fn after_changes(&mut self, routes: &Routes) {
        for (pattern, before) in self.changing.drain(..) {
            let demand = routes.demand(&pattern);
            if demand != before {
                self.untold.push((Route { pattern, member: None }, demand));
            }
        }
    }
}
