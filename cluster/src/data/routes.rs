//! Subscription gossip: every node holds a versioned ledger of distinct routes for each source.
//!
//! A stored subscription's route is its shard's, and outlives any node. A connection's is its
//! node's, and ends with the lease. A source pushes each change at once. Digests reveal what a node
//! has missed, and it pulls that from whoever told it.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use keelmq_storage::cluster::{Demand, NodeHost, Recipient, Route, RouteUpdate};
use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::route::RouteChange;
use serde::{Deserialize, Serialize};

use super::letter::Letter;
use super::post::Post;

/// A node that is further behind than this is sent the whole ledger.
const RECENT_CHANGES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Source {
    Shard(ShardId),
    Node(Incarnation),
}

pub(super) type Digest = Vec<(Source, u64)>;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum RouteNews {
    /// The updates that follow this version.
    Updates(Source, u64, Vec<RouteUpdate>),
    Whole(Source, u64, Vec<(Route, Demand)>),
    Digest(Digest),
    /// Asks for what follows this version.
    Pull(Source, u64),
}

#[derive(Default)]
pub(super) struct RouteTable {
    ledgers: BTreeMap<Source, Ledger>,
    /// The routes of this node's connections, whatever its origin.
    own: Ledger,
}

#[derive(Default)]
struct Ledger {
    version: u64,
    routes: HashMap<Route, Demand>,
    /// The updates that led to `version`.
    recent: VecDeque<RouteUpdate>,
    /// The latest version that anyone has spoken of, and who can be asked for it.
    latest: u64,
    teller: Option<Incarnation>,
    asked: Option<Incarnation>,
}

impl RouteTable {
    /// Pushes the changes that this node's connections have made.
    pub(super) fn publish_own(&mut self, updates: Vec<RouteUpdate>, post: Option<&mut Post>) {
        let after = self.own.version;
        updates.iter().for_each(|update| self.own.apply(update.clone()));
        if let Some(post) = post.filter(|_| !updates.is_empty()) {
            post.send_to_peers(&Letter::Routes(RouteNews::Updates(
                Source::Node(post.origin),
                after,
                updates,
            )));
        }
    }

    pub(super) fn hear(
        &mut self,
        from: Incarnation,
        news: RouteNews,
        post: &mut Post,
        host: &mut impl NodeHost,
    ) {
        match news {
            RouteNews::Updates(source, after, updates) => {
                let ledger = self.expect(source, after + updates.len() as u64, from);
                let Some(known) = ledger.version.checked_sub(after) else { return };
                for update in updates.into_iter().skip(known as usize) {
                    install(source, &update.0, update.1.as_ref(), host);
                    ledger.apply(update);
                }
            }
            RouteNews::Whole(source, version, routes) => {
                self.replace(source, version, routes, host)
            }
            RouteNews::Digest(digest) => self.hear_digest(from, &digest),
            RouteNews::Pull(source, after) => {
                let is_own = source == Source::Node(post.origin);
                let ledger = if is_own { Some(&self.own) } else { self.ledgers.get(&source) };
                if let Some(ledger) = ledger.filter(|ledger| ledger.version > after) {
                    post.send(from, Letter::Routes(ledger.since(source, after)));
                }
            }
        }
    }

    pub(super) fn hear_digest(&mut self, from: Incarnation, digest: &Digest) {
        digest.iter().for_each(|(source, version)| _ = self.expect(*source, *version, from));
    }

    /// Takes a whole ledger, unless a later one is held. Routes that stay are never missing.
    pub(super) fn replace(
        &mut self,
        source: Source,
        version: u64,
        routes: Vec<(Route, Demand)>,
        host: &mut impl NodeHost,
    ) {
        let ledger = self.ledgers.entry(source).or_default();
        if version <= ledger.version {
            return;
        }
        let mut old = std::mem::replace(&mut ledger.routes, routes.into_iter().collect());
        for (route, demand) in &ledger.routes {
            if old.remove(route).as_ref() != Some(demand) {
                install(source, route, Some(demand), host);
            }
        }
        old.keys().for_each(|route| install(source, route, None, host));
        (ledger.version, ledger.recent, ledger.asked) = (version, VecDeque::new(), None);
    }

    /// Asks for all that is known to be missing.
    pub(super) fn pull(&mut self, post: &mut Post) {
        for (source, ledger) in &mut self.ledgers {
            if ledger.version < ledger.latest
                && ledger.asked.is_none()
                && let Some(teller) = ledger.teller
            {
                ledger.asked = Some(teller);
                post.send(teller, Letter::Routes(RouteNews::Pull(*source, ledger.version)));
            }
        }
    }

    pub(super) fn forget(&mut self, origin: Incarnation, host: &mut impl NodeHost) {
        let source = Source::Node(origin);
        let gone = self.ledgers.remove(&source).unwrap_or_default();
        gone.routes.keys().for_each(|route| install(source, route, None, host));
        for ledger in self.ledgers.values_mut() {
            ledger.teller.take_if(|teller| *teller == origin);
            ledger.asked.take_if(|asked| *asked == origin);
        }
    }

    /// The versions that this node can vouch for: the shards' and its own.
    pub(super) fn digest(&self, origin: Incarnation) -> Digest {
        let shards = self.ledgers.iter().filter(|(source, _)| matches!(source, Source::Shard(_)));
        let shards = shards.map(|(source, ledger)| (*source, ledger.version));
        shards.chain([(Source::Node(origin), self.own.version)]).collect()
    }

    pub(super) fn holds(&self, digest: &Digest) -> bool {
        digest.iter().all(|(source, version)| self.version(*source) >= *version)
    }

    /// Whether it holds all that it has heard of.
    pub(super) fn is_current(&self) -> bool {
        self.ledgers.values().all(|ledger| ledger.version >= ledger.latest)
    }

    pub(super) fn version(&self, source: Source) -> u64 {
        self.ledgers.get(&source).map_or(0, |ledger| ledger.version)
    }

    fn expect(&mut self, source: Source, version: u64, teller: Incarnation) -> &mut Ledger {
        let ledger = self.ledgers.entry(source).or_default();
        if version >= ledger.latest {
            (ledger.latest, ledger.teller) = (version, Some(teller));
        }
        ledger
    }
}

impl Ledger {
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

    fn since(&self, source: Source, after: u64) -> RouteNews {
        match self.recent.len().checked_sub((self.version - after) as usize) {
            Some(start) => {
                RouteNews::Updates(source, after, self.recent.range(start..).cloned().collect())
            }
            None => {
                RouteNews::Whole(source, self.version, self.routes.clone().into_iter().collect())
            }
        }
    }
}

/// A shard's change of route, as its ledger holds it.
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

fn install(source: Source, route: &Route, demand: Option<&Demand>, host: &mut impl NodeHost) {
    let pattern = &*route.pattern;
    match (source, route.member.as_deref()) {
        (Source::Node(origin), _) => host.route_to_node(origin, route, demand),
        (Source::Shard(_), Some((group, Recipient::Backlog(backlog)))) => {
            let (backlog, wanted) = (*backlog, demand.is_some());
            host.route(RouteChange::Backlog { pattern, group, backlog, wanted });
        }
        (Source::Shard(_), Some((name, Recipient::Stream(backlog)))) => {
            let (backlog, wanted) = (*backlog, demand.is_some());
            host.route(RouteChange::Stream { pattern, name, backlog, wanted });
        }
        (Source::Shard(shard), _) => {
            let wanted = if let Some(Demand::Queued(lift)) = demand { Some(*lift) } else { None };
            host.route(RouteChange::Shard { pattern, shard, wanted });
        }
    }
}
