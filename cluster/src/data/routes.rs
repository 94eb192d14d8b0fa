//! Route gossip: every node holds a versioned set of distinct routes for each source.
//!
//! The source of a stored subscription's route is its shard, so the route outlives any node. The
//! source of a connection's route is its node, so the route ends with the lease. A source pushes
//! each change at once. Digests reveal what a node has missed, and it pulls that from the digest's
//! sender.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use keelmq_storage::cluster::{Demand, NodeHost, Recipient, Route, RouteUpdate};
use keelmq_storage::ids::Incarnation;
use keelmq_storage::route::RouteChange;

use super::message::{Digest, PeerMessage, RouteMessage, RouteSource};
use super::peers::PeerChannels;

/// A node that is further behind than this is sent the whole route set.
const RECENT_CHANGES: usize = 1024;

#[derive(Default)]
pub(super) struct RouteTable {
    sets: BTreeMap<RouteSource, RouteSet>,
    /// The routes of this node's connections, whatever its incarnation.
    own: RouteSet,
}

#[derive(Default)]
struct RouteSet {
    version: u64,
    routes: HashMap<Route, Demand>,
    /// The updates that led to `version`.
    recent: VecDeque<RouteUpdate>,
    /// The latest version that any peer has mentioned, and the peer that can be asked for it.
    latest: u64,
    known_by: Option<Incarnation>,
    asked: Option<Incarnation>,
}

impl RouteTable {
    /// Pushes the changes that this node's connections have made.
    pub(super) fn publish_own(
        &mut self,
        updates: Vec<RouteUpdate>,
        channels: Option<&mut PeerChannels>,
    ) {
        let after = self.own.version;
        updates.iter().for_each(|update| self.own.apply(update.clone()));
        if let Some(channels) = channels.filter(|_| !updates.is_empty()) {
            channels.send_to_peers(&PeerMessage::Routes(RouteMessage::Updates(
                RouteSource::Node(channels.incarnation),
                after,
                updates,
            )));
        }
    }

    pub(super) fn on_message(
        &mut self,
        from: Incarnation,
        message: RouteMessage,
        channels: &mut PeerChannels,
        host: &mut impl NodeHost,
    ) {
        match message {
            RouteMessage::Updates(source, after, updates) => {
                let set = self.note_version(source, after + updates.len() as u64, from);
                let Some(known) = set.version.checked_sub(after) else { return };
                for update in updates.into_iter().skip(known as usize) {
                    install(source, &update.0, update.1.as_ref(), host);
                    set.apply(update);
                }
            }
            RouteMessage::Full(source, version, routes) => {
                self.replace(source, version, routes, host)
            }
            RouteMessage::Digest(digest) => self.on_digest(from, &digest),
            RouteMessage::Pull(source, after) => {
                let is_own = source == RouteSource::Node(channels.incarnation);
                let set = if is_own { Some(&self.own) } else { self.sets.get(&source) };
                if let Some(set) = set.filter(|set| set.version > after) {
                    channels.send(from, PeerMessage::Routes(set.since(source, after)));
                }
            }
        }
    }

    pub(super) fn on_digest(&mut self, from: Incarnation, digest: &Digest) {
        digest.iter().for_each(|(source, version)| _ = self.note_version(*source, *version, from));
    }

    /// Replaces a route set, unless a later version is held. A route that is in both is never
    /// removed in between.
    pub(super) fn replace(
        &mut self,
        source: RouteSource,
        version: u64,
        routes: Vec<(Route, Demand)>,
        host: &mut impl NodeHost,
    ) {
        let set = self.sets.entry(source).or_default();
        if version <= set.version {
            return;
        }
        let mut old = std::mem::replace(&mut set.routes, routes.into_iter().collect());
        for (route, demand) in &set.routes {
            if old.remove(route).as_ref() != Some(demand) {
                install(source, route, Some(demand), host);
            }
        }
        old.keys().for_each(|route| install(source, route, None, host));
        (set.version, set.recent, set.asked) = (version, VecDeque::new(), None);
    }

    /// Asks for all that is known to be missing.
    pub(super) fn pull(&mut self, channels: &mut PeerChannels) {
        for (source, set) in &mut self.sets {
            if set.version < set.latest
                && set.asked.is_none()
                && let Some(known_by) = set.known_by
            {
                set.asked = Some(known_by);
                channels
                    .send(known_by, PeerMessage::Routes(RouteMessage::Pull(*source, set.version)));
            }
        }
    }

    pub(super) fn forget(&mut self, incarnation: Incarnation, host: &mut impl NodeHost) {
        let source = RouteSource::Node(incarnation);
        let gone = self.sets.remove(&source).unwrap_or_default();
        gone.routes.keys().for_each(|route| install(source, route, None, host));
        for set in self.sets.values_mut() {
            set.known_by.take_if(|known_by| *known_by == incarnation);
            set.asked.take_if(|asked| *asked == incarnation);
        }
    }

    /// The versions that peers can pull from this node: those of the shards, and its own.
    pub(super) fn digest(&self, incarnation: Incarnation) -> Digest {
        let shards = self.sets.iter().filter(|(source, _)| matches!(source, RouteSource::Shard(_)));
        let shards = shards.map(|(source, set)| (*source, set.version));
        shards.chain([(RouteSource::Node(incarnation), self.own.version)]).collect()
    }

    pub(super) fn holds(&self, digest: &Digest) -> bool {
        digest.iter().all(|(source, version)| self.version(*source) >= *version)
    }

    /// Whether this node holds the latest version that it knows of, for every source.
    pub(super) fn is_current(&self) -> bool {
        self.sets.values().all(|set| set.version >= set.latest)
    }

    pub(super) fn version(&self, source: RouteSource) -> u64 {
        self.sets.get(&source).map_or(0, |set| set.version)
    }

    fn note_version(
        &mut self,
        source: RouteSource,
        version: u64,
        known_by: Incarnation,
    ) -> &mut RouteSet {
        let set = self.sets.entry(source).or_default();
        if version >= set.latest {
            (set.latest, set.known_by) = (version, Some(known_by));
        }
        set
    }
}

impl RouteSet {
    fn apply(&mut self, update: RouteUpdate) {
        match update.clone() {
            (route, Some(demand)) => self.routes.insert(route, demand),
            (route, None) => self.routes.remove(&route),
        };
        if self.recent.len() == RECENT_CHANGES {
            self.recent.pop_front();
        }
        self.recent.push_back(update);
        (self.version, self.asked) = (self.version + 1, None);
    }

    fn since(&self, source: RouteSource, after: u64) -> RouteMessage {
        match self.recent.len().checked_sub((self.version - after) as usize) {
            Some(start) => {
                RouteMessage::Updates(source, after, self.recent.range(start..).cloned().collect())
            }
            None => {
                RouteMessage::Full(source, self.version, self.routes.clone().into_iter().collect())
            }
        }
    }
}

/// A shard's change of route, as its route set holds it.
pub(super) fn update_of(change: RouteChange<'_>) -> RouteUpdate {
    match change {
        RouteChange::Shard { pattern, wanted, .. } => {
            (Route { pattern: pattern.into(), member: None }, wanted.map(Demand::Queued))
        }
        RouteChange::Backlog { pattern, group, backlog, wanted } => {
            let member = Some(Box::new((group.into(), Recipient::Backlog(backlog))));
            (Route { pattern: pattern.into(), member }, wanted.then_some(Demand::All))
        }
        RouteChange::Stream { pattern, name, backlog, wanted } => {
            let member = Some(Box::new((name.into(), Recipient::Stream(backlog))));
            (Route { pattern: pattern.into(), member }, wanted.then_some(Demand::All))
        }
    }
}

fn install(source: RouteSource, route: &Route, demand: Option<&Demand>, host: &mut impl NodeHost) {
    let pattern = &*route.pattern;
    match (source, route.member.as_deref()) {
        (RouteSource::Node(incarnation), _) => host.route_to_node(incarnation, route, demand),
        (RouteSource::Shard(_), Some((group, Recipient::Backlog(backlog)))) => {
            let (backlog, wanted) = (*backlog, demand.is_some());
            host.route(RouteChange::Backlog { pattern, group, backlog, wanted });
        }
        (RouteSource::Shard(_), Some((name, Recipient::Stream(backlog)))) => {
            let (backlog, wanted) = (*backlog, demand.is_some());
            host.route(RouteChange::Stream { pattern, name, backlog, wanted });
        }
        (RouteSource::Shard(shard), _) => {
            let wanted = if let Some(Demand::Queued(lift)) = demand { Some(*lift) } else { None };
            host.route(RouteChange::Shard { pattern, shard, wanted });
        }
    }
}
