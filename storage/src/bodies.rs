//! Keeps one copy in memory of each very large message, however often a node reads or receives it.
//! A thousand devices that fetch one firmware image then share that copy.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;

use crate::message::{BodyId, Message, WeakMessage};

/// A copy of a smaller message is cheaper than the lock.
const MIN_BYTES: usize = 8 << 10;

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
        let id = BodyId::of_stored(stored).filter(|_| stored.len() >= MIN_BYTES);
        id.and_then(|id| self.get(id))
            .or_else(|| Message::from_stored(stored).inspect(|message| self.insert(message)))
    }

    pub fn get(&self, id: BodyId) -> Option<Message> {
        self.state().by_id.get(&id)?.upgrade()
    }

    /// Makes `message` the copy that is handed out for its id, for as long as anyone holds it.
    #[inline]
    pub fn insert(&self, message: &Message) {
        let len = message.as_stored().len();
        if let Some(id) = message.id().filter(|_| len >= MIN_BYTES) {
            let mut state = self.state();
            state.by_id.insert(id, message.downgrade());
            state.unswept_bytes += len;
            if state.unswept_bytes >= SWEEP_BYTES {
                state.sweep();
            }
        }
    }

    /// Frees the memory of the messages that nobody holds. Call it about once a second.
    pub fn sweep(&self) {
        self.state().sweep();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn sweep(&mut self) {
        self.by_id.retain(|_, message| message.is_alive());
        self.unswept_bytes = 0;
    }
}
