//! Route gossip: every node holds a versioned set of distinct routes for each source.
//!
//! The source of a stored subscription's route is its shard, so the route outlives any node. The
//! source of a connection's route is its node, so the route ends with the lease. A source pushes
//! each change at once. Digests reveal what a node has missed, and it pulls that from the digest's
//! sender.
//!
//! The directory's catalog travels the same way, so the same barriers cover it. The host holds it, and
//! its set here has only the version.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use keelmq_storage::cluster::{Demand, NodeHost, Route, RouteUpdate};
use keelmq_storage::directory::{CatalogChange, CatalogUpdate};
use keelmq_storage::ids::Incarnation;

use super::peers::PeerChannels;
use crate::data::message::{Digest, PeerMessage, RouteMessage, RouteSource};

/// A node that is further behind than this is sent the whole route set.
const RECENT_CHANGES: usize = 1024;

/// How many of a lost node's routes are removed in one step. The thread also carries the heartbeats.
const REMOVALS_PER_STEP: usize = 2048;

#[derive(Default)]
pub(super) struct RouteTable {
    sets: BTreeMap<RouteSource, RouteSet>,
    /// The routes of this node's connections, whatever its incarnation.
    own: RouteSet,
    /// The routes to forgotten nodes that the host still has.
    forgotten: BTreeMap<Incarnation, Vec<Route>>,
    /// The changes that led to the catalog's version.
    recent_catalog: VecDeque<CatalogChange>,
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
        host: &dyn NodeHost,
    ) {
        // A node that has lost its own lease forgets peers that live on.
        let stale = self.forgotten.remove(&from).unwrap_or_default();
        stale.iter().for_each(|route| host.route_to_node(from, route, None));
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
            RouteMessage::Catalog(version, update) => {
                let count = if let CatalogUpdate::Changes(it) = &update { it.len() } else { 0 };
                self.note_version(RouteSource::Catalog, version + count as u64, from);
                self.update_catalog(version, update, host);
            }
            RouteMessage::Digest(digest) => self.on_digest(from, &digest),
            RouteMessage::Pull(RouteSource::Catalog, after) => {
                if self.version(RouteSource::Catalog) > after {
                    channels.send(from, PeerMessage::Routes(self.catalog_since(after, host)));
                }
            }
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
        host: &dyn NodeHost,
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

    /// Passes on what is new to the host, unless there would be a gap before it.
    pub(super) fn update_catalog(
        &mut self,
        version: u64,
        update: CatalogUpdate,
        host: &dyn NodeHost,
    ) {
        let set = self.sets.entry(RouteSource::Catalog).or_default();
        let (reached, update) = match update {
            CatalogUpdate::Changes(changes) => {
                let Some(known) = set.version.checked_sub(version) else { return };
                let reached = version + changes.len() as u64;
                (
                    reached,
                    CatalogUpdate::Changes(changes.into_iter().skip(known as usize).collect()),
                )
            }
            whole => (version, whole),
        };
        if reached > set.version {
            (set.version, set.asked) = (reached, None);
            match &update {
                CatalogUpdate::Changes(new) => self.recent_catalog.extend(new.iter().cloned()),
                CatalogUpdate::Whole(_) => self.recent_catalog.clear(),
            }
            self.recent_catalog.drain(..self.recent_catalog.len().saturating_sub(RECENT_CHANGES));
            host.update_catalog(update);
        }
    }

    fn catalog_since(&self, after: u64, host: &dyn NodeHost) -> RouteMessage {
        let version = self.version(RouteSource::Catalog);
        match (self.recent_catalog.len() as u64).checked_sub(version - after) {
            Some(known) => {
                let changes = self.recent_catalog.range(known as usize..).cloned();
                RouteMessage::Catalog(after, CatalogUpdate::Changes(changes.collect()))
            }
            None => RouteMessage::Catalog(version, CatalogUpdate::Whole(Box::new(host.catalog()))),
        }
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

    pub(super) fn forget(&mut self, incarnation: Incarnation) {
        let gone = self.sets.remove(&RouteSource::Node(incarnation)).unwrap_or_default();
        self.forgotten.entry(incarnation).or_default().extend(gone.routes.into_keys());
        for set in self.sets.values_mut() {
            set.known_by.take_if(|known_by| *known_by == incarnation);
            set.asked.take_if(|asked| *asked == incarnation);
        }
    }

    /// Removes some of the routes that [`Self::forget`] has left, and returns whether there are more.
    pub(super) fn remove_forgotten(&mut self, host: &dyn NodeHost) -> bool {
        let mut budget = REMOVALS_PER_STEP;
        self.forgotten.retain(|node, routes| {
            let removed = routes.drain(routes.len().saturating_sub(budget)..);
            budget -= removed.len();
            removed.for_each(|route| host.route_to_node(*node, &route, None));
            !routes.is_empty()
        });
        !self.forgotten.is_empty()
    }

    /// The versions that peers can pull from this node: those of the shards and the catalog, and its own.
    pub(super) fn digest(&self, incarnation: Incarnation) -> Digest {
        let stored = self.sets.iter().filter(|(source, _)| !matches!(source, RouteSource::Node(_)));
        let stored = stored.map(|(source, set)| (*source, set.version));
        stored.chain([(RouteSource::Node(incarnation), self.own.version)]).collect()
    }

    pub(super) fn holds(&self, digest: &Digest) -> bool {
        digest.iter().all(|(source, version)| self.version(*source) >= *version)
    }

    /// Whether this node holds the latest version that it knows of, for every source.
    pub(super) fn is_current(&self) -> bool {
        self.sets.values().all(|set| set.version >= set.latest)
    }

    fn version(&self, source: RouteSource) -> u64 {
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

fn install(source: RouteSource, route: &Route, demand: Option<&Demand>, host: &dyn NodeHost) {
    match source {
        RouteSource::Node(incarnation) => host.route_to_node(incarnation, route, demand),
        RouteSource::Shard(shard) => host.route(route.change_of(shard, demand)),
        RouteSource::Catalog => {}
    }
}
