//! Keeps one copy in memory of each very large message, however often a node reads or receives it.
//! A thousand devices that fetch one firmware image then share that copy.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;

use crate::message::{BodyId, Message, WeakMessage};

/// A copy of a smaller message is cheaper than the lock.
const MIN_BYTES: usize = 8 << 10;

/// From this size on, a message without an id is looked up by its content.
const MIN_HASHED_BYTES: usize = 64 << 10;

/// Messages that nobody holds are let go of whenever this much has been added.
const SWEEP_BYTES: usize = 4 << 20;

/// The shared messages that are in use on one node. Clones show the same set.
#[derive(Clone, Default)]
pub struct SharedBodies(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    by_id: HashMap<BodyId, WeakMessage>,
    unswept_bytes: usize,
}

impl SharedBodies {
    /// Decodes a message, unless it is in use. `None` if `stored` is no message.
    pub fn decode(&self, stored: &[u8]) -> Option<Message> {
        let known = match BodyId::of_stored(stored) {
            _ if stored.len() < MIN_BYTES => return Message::from_stored(stored),
            Some(id) => self.get(id),
            None if stored.len() < MIN_HASHED_BYTES => None,
            None => return self.decode_by_content(stored),
        };
        known.or_else(|| Message::from_stored(stored).inspect(|message| self.insert(message)))
    }

    pub fn get(&self, id: BodyId) -> Option<Message> {
        self.state().by_id.get(&id)?.upgrade()
    }

    /// Makes `message` the copy that is handed out for its id, for as long as anyone holds it.
    #[inline]
    pub fn insert(&self, message: &Message) {
        let len = message.as_stored().len();
        if let Some(id) = message.id().filter(|_| len >= MIN_BYTES) {
            self.state().insert(id, message);
        }
    }

    /// Frees the memory of the messages that nobody holds. Call it about once a second.
    pub fn sweep(&self) {
        self.state().sweep();
    }

    /// A message that went to one shard has no id, though many queues there may hold it. It is kept
    /// under its hash and the number 0, which no id has.
    fn decode_by_content(&self, stored: &[u8]) -> Option<Message> {
        let key = BodyId { origin: xxhash_rust::xxh3::xxh3_64(stored), number: 0 };
        let equal = self.get(key).filter(|known| known.as_stored() == stored);
        equal.or_else(|| Message::from_stored(stored).inspect(|it| self.state().insert(key, it)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn insert(&mut self, id: BodyId, message: &Message) {
        self.by_id.insert(id, message.downgrade());
        self.unswept_bytes += message.as_stored().len();
        if self.unswept_bytes >= SWEEP_BYTES {
            self.sweep();
        }
    }

    fn sweep(&mut self) {
        self.by_id.retain(|_, message| message.is_alive());
        self.unswept_bytes = 0;
    }
}
