//! Recounts the queues, and the references to bodies, from the entries that survive.

use std::collections::BTreeMap;

use keelmq_protocol::Position;

use super::checkpoint::{Mender, decoded, split};
use crate::disk::Family;
use crate::format::encode;
use crate::ids::SessionId;
use crate::shard::entry::{Body, Entry, REFERENCES};
use crate::shard::queue::{Amount, Queue};
use crate::shard::session::Inflight;
use crate::shard::tables::Tables;
use crate::shard::timers::Timer;
use crate::{DropCause, Drops, Message, StoreError};

/// A queue that is being filled again with the entries found.
struct Recount {
    inflight: Inflight,
    is_abandoned: bool,
    /// Where it was said to end, and how many of the entries before that have yet to be found.
    tail: Position,
    missing: u64,
    unusable: u64,
}

/// A readable body, and the entries found to refer to it.
#[derive(Default)]
struct Referred {
    size: usize,
    references: u64,
    shared: bool,
}

type Recounts = BTreeMap<SessionId, Recount>;
type Bodies = BTreeMap<u64, Referred>;

impl Mender {
    pub(super) fn mend_queues(&mut self, stored: &Tables) -> Result<(), StoreError> {
        let mut bodies = self.read_bodies(stored)?;
        let mut recounts = self.read_bounds(stored)?;
        stored.scan_all(Family::Queues, |key, value| {
            if !self.take_entry(key, value, &mut recounts, &mut bodies)? {
                self.remove(Family::Queues, key);
            }
            Ok(())
        })?;

        for queue in &mut self.shard.header.abandoned {
            if let Some(recount) = recounts.remove(&queue.owner) {
                *queue = recount.inflight.queue;
            }
        }
        recounts.retain(|id, _| !self.ended.contains(id));
        self.restore_drop_counts(&recounts);
        for (id, Recount { mut inflight, missing, unusable, .. }) in recounts {
            let lost = missing.max(unusable);
            self.report.messages_lost += lost;
            if self.sessions.contains(&id) {
                inflight.drops.add(DropCause::Damaged, lost);
                let key = stored.key(&[id.0], &[]);
                let found = stored.get(Family::Inflight, &key)?;
                self.correct(Family::Inflight, key, found.as_deref(), encode(&inflight));
            }
        }
        self.mend_bodies(stored, &bodies)
    }

    /// The shard has counted at least what its sessions have.
    fn restore_drop_counts(&mut self, recounts: &Recounts) {
        let (total, mut least) = (&mut self.shard.header.drops, Drops::default());
        let kept = self.sessions.iter().filter_map(|id| recounts.get(id));
        kept.for_each(|recount| least.add_all(&recount.inflight.drops));
        for (cause, count) in least.iter() {
            let known = total.iter().find(|(known, _)| *known == cause).map_or(0, |it| it.1);
            total.add(cause, count.saturating_sub(known));
        }
    }

    fn read_bodies(&mut self, stored: &Tables) -> Result<Bodies, StoreError> {
        let mut bodies = Bodies::new();
        stored.scan_all(Family::Messages, |key, value| {
            if let (Some((id, [])), Some(message)) = (split(key), Message::from_stored(value)) {
                bodies.insert(id, Referred { size: message.parts().size(), ..Referred::default() });
                self.shard.header.last_body = self.shard.header.last_body.max(id);
            }
            Ok(())
        })?;
        Ok(bodies)
    }

    /// The queues of lost sessions are included, so that their messages are counted.
    fn read_bounds(&mut self, stored: &Tables) -> Result<Recounts, StoreError> {
        let mut recounts: Recounts =
            self.sessions.iter().map(|id| (*id, Recount::of(*id))).collect();
        for queue in &mut self.shard.header.abandoned {
            let owner = queue.owner;
            let queue = std::mem::replace(queue, Queue::new(owner));
            let recount = Recount::from(Inflight { queue, ..Inflight::default() });
            recounts.insert(owner, Recount { is_abandoned: true, ..recount });
        }
        stored.scan_all(Family::Inflight, |key, value| {
            let Some((id, [])) = split(key).map(|(id, rest)| (SessionId(id), rest)) else {
                self.remove(Family::Inflight, key);
                return Ok(());
            };
            let is_abandoned = recounts.get(&id).is_some_and(|recount| recount.is_abandoned);
            if is_abandoned || !self.is_kept(id) {
                self.remove(Family::Inflight, key);
            }
            let inflight = decoded::<Inflight>(&crate::format::with_added_field(value));
            let inflight = inflight.filter(|it| it.queue.owner == id);
            recounts.extend(inflight.filter(|_| !is_abandoned).map(|it| (id, Recount::from(it))));
            Ok(())
        })?;
        Ok(recounts)
    }

    /// Counts an entry into its queue, and returns whether it stays.
    fn take_entry(
        &mut self,
        key: &[u8],
        value: &[u8],
        recounts: &mut Recounts,
        bodies: &mut Bodies,
    ) -> Result<bool, StoreError> {
        let place = split(key).and_then(|(id, rest)| Some((id, rest.try_into().ok()?)));
        let Some((id, position)) = place else { return Ok(false) };
        let (id, position) = (SessionId(id), Position(u64::from_be_bytes(position)));
        let recount = recounts.entry(id).or_insert_with(|| Recount::of(id));
        // It had left the queue, and only its deletion was lost.
        if position < recount.inflight.queue.head {
            return Ok(false);
        }
        let is_owned = recount.is_abandoned || self.is_kept(id);
        let entry = decoded::<Entry>(value).filter(|it| is_owned && it.position == position);
        let Some(entry) = entry.filter(|entry| refer(entry, bodies)) else {
            recount.unusable += 1;
            return Ok(false);
        };
        recount.add(&entry);
        if position >= recount.inflight.queue.mark {
            self.require_timer(Timer::of_entry(id, &entry))?;
        }
        Ok(true)
    }

    fn mend_bodies(&mut self, stored: &Tables, bodies: &Bodies) -> Result<(), StoreError> {
        stored.scan_all(Family::Messages, |key, _| {
            let found = split(key).and_then(|(id, rest)| Some((bodies.get(&id)?, rest)));
            match found {
                Some((body, [])) if body.references > 0 => {}
                Some((body, REFERENCES)) if body.shared => {}
                _ => self.remove(Family::Messages, key),
            }
            Ok(())
        })?;
        for (id, body) in bodies.iter().filter(|(_, body)| body.shared) {
            let key = stored.key(&[*id], REFERENCES);
            let found = stored.get(Family::Messages, &key)?;
            self.correct(Family::Messages, key, found.as_deref(), encode(&body.references));
        }
        Ok(())
    }
}

/// Counts the entry's reference to its body, and returns whether that body is there.
fn refer(entry: &Entry, bodies: &mut Bodies) -> bool {
    let (id, shared) = match &entry.body {
        Body::Inline(_) => return true,
        Body::Apart { id, shared } => (id, shared),
    };
    let body = bodies.get_mut(id).filter(|body| body.size == entry.size as usize);
    let Some(body) = body else { return false };
    body.references += 1;
    body.shared |= shared;
    true
}

impl Recount {
    /// For a queue whose bounds are lost.
    fn of(owner: SessionId) -> Self {
        Self::from(Inflight { queue: Queue::new(owner), ..Inflight::default() })
    }

    /// Entries come in order. One beyond the bounds shows that those are out of date.
    fn add(&mut self, entry: &Entry) {
        let (queue, end) = (&mut self.inflight.queue, entry.position.next());
        self.missing = self.missing.saturating_sub((entry.position < self.tail).into());
        queue.all.add(entry);
        queue.tail = queue.tail.max(end);
        queue.spilled = queue.tail;
        if entry.position < queue.mark || entry.released || self.is_abandoned {
            (queue.mark, queue.handed_out) = (queue.mark.max(end), queue.all);
        }
    }
}

impl From<Inflight> for Recount {
    fn from(mut inflight: Inflight) -> Self {
        let queue = &mut inflight.queue;
        let (tail, missing) = (queue.tail, queue.all.len);
        (queue.all, queue.handed_out) = (Amount::default(), Amount::default());
        Self { inflight, is_abandoned: false, tail, missing, unusable: 0 }
    }
}
