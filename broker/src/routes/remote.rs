//! Routes across a cluster: those to other nodes' connections, and what they hear of this one's.

use keelmq_protocol::Terms;
use keelmq_storage::cluster::{self, Demand, Recipient as Member, RouteUpdate};
use keelmq_storage::identity::Principal;
use keelmq_storage::ids::Incarnation;

use super::{Envelope, Lists, Recipients, Route, Routes, Subscriber};

impl Routes {
    /// Adds this node's ordinary subscribers to `recipients`. The sender has seen to all others.
    pub fn find_here(&self, envelope: Envelope<'_>, recipients: &mut Recipients) {
        let mut lists = Lists::new();
        self.tree.for_each_match(envelope.topic, |route| {
            lists.extend(Some(&route.connected[..]).filter(|list| !list.is_empty()));
        });
        recipients.add(envelope, lists);
    }

    pub fn set_remote(
        &mut self,
        origin: Incarnation,
        remote: &cluster::Route,
        demand: Option<&Demand>,
    ) {
        self.edit(&remote.pattern, |route| match remote.member.as_deref() {
            Some(&(ref group, Member::Connected(connection, session))) => {
                let member = Subscriber { node: Some(origin), connection, session };
                let seat = demand.and_then(Demand::membership);
                route.edit_group(group, |group| group.set_connected(member, seat));
            }
            _ => {
                route.nodes.retain(|(node, _)| *node != origin);
                route.nodes.extend(demand.map(|demand| (origin, *demand == Demand::All)));
            }
        });
    }

    pub fn record_updates(&mut self) {
        self.updates = Some(Vec::new());
    }

    pub fn take_updates(&mut self) -> Vec<RouteUpdate> {
        self.updates.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub(super) fn record_demand(&mut self, pattern: &str, demand: Option<Demand>) {
        if let Some(updates) = &mut self.updates {
            updates.push((cluster::Route { pattern: pattern.into(), member: None }, demand));
        }
    }

    /// Each node picks among all members of a group, so it has to know them one by one.
    pub(super) fn record_member(
        &mut self,
        pattern: &str,
        group: &str,
        member: Subscriber,
        seat: Option<&(Terms, Principal)>,
    ) {
        if let Some(updates) = &mut self.updates {
            let member =
                Box::new((group.into(), Member::Connected(member.connection, member.session)));
            let demand = seat.map(|seat| Demand::Member(Box::new(seat.clone())));
            updates
                .push((cluster::Route { pattern: pattern.into(), member: Some(member) }, demand));
        }
    }
}

impl Route {
    /// What this node's ordinary subscribers need from the other nodes.
    pub(super) fn demand(&self) -> Option<Demand> {
        let demand = if self.taking_all > 0 { Demand::All } else { Demand::AtMostOnce };
        (!self.connected.is_empty()).then_some(demand)
    }
}
