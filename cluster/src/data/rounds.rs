//! Waits until every other node has done something, or has lost its lease.
//!
//! All the requests of one step share a round. A node that gets its lease later is not asked: it
//! fetches everyone's routes before it serves.

use std::collections::BTreeMap;

use keelmq_storage::ids::{Incarnation, ShardSet};
use keelmq_storage::proposer::WaitId;

use super::letter::Letter;
use super::post::Post;
use super::routes::{Digest, RouteTable};

#[derive(Default)]
pub(super) struct Rounds {
    /// What waits for the next round of each kind.
    pub(super) to_confirm: Vec<WaitId>,
    pub(super) to_flush: Vec<WaitId>,
    pub(super) queues_to_flush: ShardSet,
    /// By number.
    under_way: BTreeMap<u64, Round>,
    last: u64,
    /// The rounds of others, which wait for this node's routes or for its desk.
    owed_confirms: Vec<(Incarnation, u64, Digest)>,
    owed_flushes: BTreeMap<u64, (Incarnation, u64)>,
}

struct Round {
    /// Who has yet to answer, and what waits for that.
    awaited: Vec<Incarnation>,
    parts: Vec<WaitId>,
    is_flush: bool,
}

impl Rounds {
    /// Begins the rounds that can begin, and answers those that can be answered. A flush also waits
    /// until the origins that have ended are `settled`, since nobody answers for those.
    pub(super) fn advance(
        &mut self,
        routes: &RouteTable,
        post: &mut Post,
        settled: impl Fn() -> bool,
    ) {
        // The route that is to be confirmed may be one that this node has only heard of.
        if !self.to_confirm.is_empty() && routes.is_current() {
            let (parts, digest) =
                (std::mem::take(&mut self.to_confirm), routes.digest(post.origin));
            self.begin(parts, |number| Letter::Confirm(number, digest), post);
        }
        if !self.to_flush.is_empty() {
            let parts = std::mem::take(&mut self.to_flush);
            let queues = std::mem::take(&mut self.queues_to_flush);
            self.begin(parts, |number| Letter::Flush(number, queues), post);
        }
        for (asker, number, _) in self.owed_confirms.extract_if(.., |owed| routes.holds(&owed.2)) {
            post.send(asker, Letter::Done(number));
        }
        let is_complete = |it: &Round| it.awaited.is_empty() && (!it.is_flush || settled());
        let complete = self.under_way.extract_if(.., |_, round| is_complete(round));
        post.finished.extend(complete.flat_map(|(_, round)| round.parts));
    }

    fn begin(&mut self, parts: Vec<WaitId>, letter: impl FnOnce(u64) -> Letter, post: &mut Post) {
        self.last += 1;
        let letter = letter(self.last);
        post.send_to_peers(&letter);
        let (awaited, is_flush) = (post.peers().collect(), matches!(letter, Letter::Flush(..)));
        self.under_way.insert(self.last, Round { awaited, parts, is_flush });
    }

    pub(super) fn on_done(&mut self, from: Incarnation, number: u64) {
        if let Some(Round { awaited, .. }) = self.under_way.get_mut(&number) {
            awaited.retain(|origin| *origin != from);
        }
    }

    pub(super) fn owe_confirm(&mut self, asker: Incarnation, number: u64, digest: Digest) {
        self.owed_confirms.push((asker, number, digest));
    }

    /// Returns the token to pass to [`Self::on_flushed`].
    pub(super) fn owe_flush(&mut self, asker: Incarnation, number: u64) -> u64 {
        self.last += 1;
        self.owed_flushes.insert(self.last, (asker, number));
        self.last
    }

    pub(super) fn on_flushed(&mut self, token: u64, post: &mut Post) {
        if let Some((asker, number)) = self.owed_flushes.remove(&token) {
            post.send(asker, Letter::Done(number));
        }
    }

    pub(super) fn forget(&mut self, gone: Incarnation) {
        self.under_way.values_mut().for_each(|round| round.awaited.retain(|it| *it != gone));
        self.owed_confirms.retain(|(asker, ..)| *asker != gone);
    }
}
