//! Routes across a cluster: those to other nodes' connections, and the changes to this node's own.

use keelmq_protocol::Terms;
use keelmq_storage::cluster::{Demand, Recipient, Route, RouteUpdate};
use keelmq_storage::identity::Principal;
use keelmq_storage::ids::Incarnation;

use super::{Entry, Headers, Lists, Recipients, Routes, Subscriber};

impl Routes {
    /// Adds this node's ordinary subscribers to `recipients`. The node that relays the
    /// message has already picked the members of groups, and sent it to the shards.
    pub(crate) fn find_local(&self, headers: Headers<'_>, recipients: &mut Recipients) {
        let mut lists = Lists::new();
        self.tree.for_each_match(headers.topic, |route| {
            lists.extend(Some(&route.connected[..]).filter(|list| !list.is_empty()));
        });
        recipients.add(headers, lists);
    }

    pub(crate) fn set_remote(
        &mut self,
        source: Incarnation,
        remote: &Route,
        demand: Option<&Demand>,
    ) {
        self.edit(&remote.pattern, |route| match remote.member.as_deref() {
            Some(&(ref group, Recipient::Connected(connection, session))) => {
                let member = Subscriber { node: Some(source), connection, session };
                let membership = demand.and_then(Demand::membership);
                route.edit_group(group, |group| group.set_connected(member, membership));
            }
            _ => {
                route.nodes.retain(|(node, _)| *node != source);
                route.nodes.extend(demand.map(|demand| (source, *demand == Demand::All)));
            }
        });
    }

    pub(crate) fn record_updates(&mut self) {
        self.updates = Some(Vec::new());
    }

    pub(crate) fn take_updates(&mut self) -> Vec<RouteUpdate> {
        self.updates.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub(super) fn record_demand(&mut self, pattern: &str, demand: Option<Demand>) {
        if let Some(updates) = &mut self.updates {
            updates.push((Route { pattern: pattern.into(), member: None }, demand));
        }
    }

    /// Each node picks among all members of a group, so it has to know them one by one.
    pub(super) fn record_member(
        &mut self,
        pattern: &str,
        group: &str,
        member: Subscriber,
        membership: Option<&(Terms, Principal)>,
    ) {
        if let Some(updates) = &mut self.updates {
            let member =
                Box::new((group.into(), Recipient::Connected(member.connection, member.session)));
            let demand = membership.map(|membership| Demand::Member(Box::new(membership.clone())));
            updates.push((Route { pattern: pattern.into(), member: Some(member) }, demand));
        }
    }
}

impl Entry {
    /// What this node's ordinary subscribers need from the other nodes.
    pub(super) fn demand(&self) -> Option<Demand> {
        let demand = if self.taking_all > 0 { Demand::All } else { Demand::AtMostOnce };
        (!self.connected.is_empty()).then_some(demand)
    }
}
