//! A shard's leader in one term: it logs the desks' batches, and answers them.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use keelmq_storage::StoreError;
use keelmq_storage::cluster::{NodeHost, RouteUpdate};
use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::log::{Batch, LogEntry};
use keelmq_storage::notice::{Notice, NoticeSink};
use keelmq_storage::query::{Query, QueryId};
use keelmq_storage::replica::Replica;
use keelmq_storage::route::RouteChange;
use keelmq_storage::time::Timestamp;

use super::letter::{Errand, Letter};
use super::post::Post;
use super::routes::{RouteNews, Source, update_of};
use crate::consensus::Group;

/// An entry takes no further batch at this size.
const ENTRY_BYTES: usize = 1 << 20;

pub(super) struct Office {
    shard: ShardId,
    pub(super) term: u64,
    /// The desks that have resumed. The others would get notices with some missing before.
    listening: BTreeSet<Incarnation>,
    batches: VecDeque<(Incarnation, Bytes)>,
    /// Each waits until a majority has confirmed the lead with its token, so that no read is stale.
    queries: VecDeque<(u64, Incarnation, QueryId, Query)>,
    /// The last token that was sent round.
    token: u64,
    /// The changes of route that have not been pushed, and the version before them.
    updates: Vec<RouteUpdate>,
    route_version: u64,
}

/// Sends what a replica says to the desks.
pub(super) struct Crier<'a> {
    office: &'a mut Office,
    post: &'a mut Post,
}

impl Office {
    /// `first_token` must be above all that this node has used for the group.
    pub(super) fn take(
        replica: &mut Replica,
        term: u64,
        first_token: u64,
        post: &mut Post,
    ) -> Self {
        replica.start_leading();
        post.send_to_all(Letter::Leads(replica.id(), term));
        Self {
            shard: replica.id(),
            term,
            listening: BTreeSet::new(),
            batches: VecDeque::new(),
            queries: VecDeque::new(),
            token: first_token,
            updates: Vec::new(),
            route_version: replica.route_version(),
        }
    }

    /// Returns the last token that it has used.
    pub(super) fn leave(self, replica: &mut Replica) -> u64 {
        replica.resign();
        self.token
    }

    pub(super) fn hear(
        &mut self,
        from: Incarnation,
        errand: Errand,
        replica: &mut Replica,
        post: &mut Post,
    ) -> Result<(), StoreError> {
        match errand {
            Errand::Resume(readers) => {
                self.listening.insert(from);
                let digest = vec![(Source::Shard(self.shard), self.route_version)];
                post.send(from, Letter::Routes(RouteNews::Digest(digest)));
                replica.resume(from, readers, &mut self.crier(post))?;
            }
            Errand::Batch(bytes) => self.batches.push_back((from, bytes)),
            Errand::Ask(id, query) => self.queries.push_back((self.token + 1, from, id, query)),
        }
        Ok(())
    }

    /// Makes entries of the batches that have come, and starts confirming the lead for the queries.
    pub(super) fn propose(
        &mut self,
        group: &mut Group,
        replica: &mut Replica,
        now: Timestamp,
        host: &mut impl NodeHost,
    ) {
        while !self.batches.is_empty() && group.takes_proposals() {
            let mut entry = LogEntry::header(now, group.replicated());
            while entry.len() < ENTRY_BYTES
                && let Some((origin, bytes)) = self.batches.pop_front()
            {
                let to_screen = host.restricts_reading().then(|| Batch::decode(self.shard, &bytes));
                match to_screen.flatten() {
                    Some(mut batch) => {
                        replica.check_read_access(&mut batch, host);
                        batch.encode_into(origin, &mut entry);
                    }
                    None => entry.extend_from_slice(&bytes),
                }
            }
            group.propose(entry);
        }
        if self.queries.back().is_some_and(|(token, ..)| *token > self.token) {
            self.token += 1;
            group.confirm_lead(self.token);
        }
    }

    pub(super) fn answer(
        &mut self,
        confirmed: u64,
        replica: &mut Replica,
        now: Timestamp,
        post: &mut Post,
        host: &mut impl NodeHost,
    ) -> Result<(), StoreError> {
        while let Some((_, from, id, query)) = self.queries.pop_front_if(|it| it.0 <= confirmed) {
            let answer = Box::new(replica.answer(query, now, host)?);
            self.crier(post).send(from, Notice::Answer(id, answer));
        }
        Ok(())
    }

    pub(super) fn crier<'a>(&'a mut self, post: &'a mut Post) -> Crier<'a> {
        Crier { office: self, post }
    }

    pub(super) fn forget(&mut self, gone: Incarnation) {
        self.listening.remove(&gone);
    }
}

impl Crier<'_> {
    pub(super) fn push_routes(&mut self) {
        let Office { shard, updates, route_version, .. } = self.office;
        if !updates.is_empty() {
            let after = std::mem::replace(route_version, *route_version + updates.len() as u64);
            let news = RouteNews::Updates(Source::Shard(*shard), after, std::mem::take(updates));
            self.post.send_to_all(Letter::Routes(news));
        }
    }
}

impl NoticeSink for Crier<'_> {
    #[inline]
    fn send(&mut self, origin: Incarnation, notice: Notice) {
        // A desk has heard of a subscription's route by the time it hears that this is applied.
        if let Notice::Applied(_) | Notice::Settled(_) = notice {
            self.push_routes();
        }
        if self.office.listening.contains(&origin) {
            self.post.send(origin, Letter::FromLeader(self.office.shard, self.office.term, notice));
        }
    }

    fn broadcast(&mut self, notice: impl Fn() -> Notice) {
        self.office.listening.clone().into_iter().for_each(|origin| self.send(origin, notice()));
    }

    fn route(&mut self, change: RouteChange<'_>) {
        self.office.updates.push(update_of(change));
    }
}

/// The audience of a replica that does not lead, and so says nothing.
pub(super) struct Nobody;

impl NoticeSink for Nobody {
    fn send(&mut self, _: Incarnation, _: Notice) {}

    fn broadcast(&mut self, _: impl Fn() -> Notice) {}

    fn route(&mut self, _: RouteChange<'_>) {}
}
