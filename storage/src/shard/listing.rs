//! Finds the sessions of one page of a sorted list.
//!
//! Only client ids have an index, since any other would cost every message. The other orders walk
//! all sessions, a stretch at a time so that commits get their turn.

use std::cmp::Reverse;
use std::ops::Bound;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Shard;
use crate::{StoreError, Timestamp};

/// How much of a shard one query walks, in sessions that are in memory.
const STRETCH: usize = 2048;

/// What a read from disk counts for.
const READ_COST: usize = 32;

/// A page that is being filled, from one source after another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing {
    pub order: Order,
    /// A part of the client id, in any ASCII case.
    pub search: String,
    /// Leaves out the sessions that are owed nothing.
    pub only_behind: bool,
    pub limit: usize,
    /// The end of the previous page.
    pub after: Option<Rank>,
    /// The end of this page, once it is full. Only what comes before can still get in.
    pub before: Option<Rank>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    ClientId,
    MostQueued,
    OldestMessage,
    MostDropped,
}

/// A session's place in a list. In the order of client ids, the weight is 0.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rank {
    pub weight: Reverse<u64>,
    pub client_id: Arc<str>,
}

/// What one stretch has to add to a page.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Stretch {
    pub ranks: Vec<Rank>,
    /// The client id after which the next stretch begins, if one is needed.
    pub rest: Option<Arc<str>>,
}

impl Rank {
    /// In the order of [`Order::OldestMessage`], when that message was queued.
    pub fn queued_at(&self) -> Timestamp {
        Timestamp(u64::MAX - self.weight.0)
    }
}

impl Listing {
    pub fn is_searched(&self, client_id: &str) -> bool {
        let (text, part) = (client_id.as_bytes(), self.search.as_bytes());
        part.is_empty() || text.windows(part.len()).any(|it| it.eq_ignore_ascii_case(part))
    }

    /// The session's rank, if that can be on this page.
    pub fn place(&self, client_id: &Arc<str>, weight: u64) -> Option<Rank> {
        let key = (Reverse(weight), &**client_id);
        let is_within = self.after.as_ref().is_none_or(|it| key > (it.weight, &it.client_id))
            && self.before.as_ref().is_none_or(|it| key < (it.weight, &it.client_id));
        is_within.then(|| Rank { weight: key.0, client_id: client_id.clone() })
    }

    /// Adds `more` to `page`, and keeps what fits.
    pub fn merge(&mut self, page: &mut Vec<Rank>, more: Vec<Rank>) {
        page.extend(more);
        page.sort();
        page.dedup();
        page.truncate(self.limit);
        if page.len() == self.limit {
            self.before = page.last().cloned();
        }
    }
}

impl Shard {
    /// Ranks the persistent sessions of the stretch after `from`.
    pub(super) fn list(
        &self,
        mut listing: Listing,
        from: Option<Arc<str>>,
    ) -> Result<Stretch, StoreError> {
        let (mut found, mut stretch, mut spent) = (Vec::new(), Stretch::default(), 0);
        if listing.only_behind && self.totals.queued == 0 {
            return Ok(stretch);
        }
        let by_id = listing.order == Order::ClientId;
        let id_of = |rank: &Option<Rank>| rank.clone().filter(|_| by_id).map(|it| it.client_id);
        let (from, until) = (from.or(id_of(&listing.after)), id_of(&listing.before));
        let from = from.map_or(Bound::Unbounded, Bound::Excluded);
        for (client_id, id) in self.by_client_id.range((from, Bound::Unbounded)) {
            if until.as_ref().is_some_and(|until| client_id >= until)
                || (by_id && found.len() == listing.limit)
            {
                break;
            }
            let session = self.sessions.get(id).filter(|_| listing.is_searched(client_id));
            if let Some(session) = session.filter(|it| it.record.persistent) {
                let queue = &session.inflight.queue;
                let weight = match listing.order {
                    Order::MostQueued => queue.all.len,
                    Order::MostDropped => session.inflight.drops.total(),
                    Order::OldestMessage if queue.all.len > 0 => {
                        spent += READ_COST;
                        let oldest = queue.first(queue.head, &self.tables)?;
                        oldest.map_or(0, |entry| u64::MAX - entry.queued_at.0)
                    }
                    Order::OldestMessage | Order::ClientId => 0,
                };
                if queue.all.len > 0 || !listing.only_behind {
                    found.extend(listing.place(client_id, weight));
                }
            }
            spent += 1 + client_id.len() / 64;
            if spent >= STRETCH {
                stretch.rest = Some(client_id.clone());
                break;
            }
        }
        listing.merge(&mut stretch.ranks, found);
        Ok(stretch)
    }
}
