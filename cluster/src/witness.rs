//! Remembers how far each peer has come, which exposes one that starts from an old copy of its data.
//!
//! Every frame bears its sender's [`Stamp`]. A new process that has started from before a point that
//! an earlier one had reached has lost writes. Its frames are dropped, so none of its votes counts,
//! and it is told.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use keelmq_storage::StoreError;

use keelmq_storage::store::Storage;
use serde::{Deserialize, Serialize};

use crate::ids::NodeId;
use crate::record::{self, PEERS_KEY};

/// How far a node's storage has come.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// How often it has started.
    pub(crate) starts: u32,
    /// In its journal.
    pub(crate) position: u64,
    /// The number of starts at which it last owned up to a loss. Only that lets its position fall.
    pub(crate) reset_at: u32,
}

impl Progress {
    /// An old copy that is started twice has more starts than it had, but not its old position.
    fn is_before(self, other: Self) -> bool {
        (self.starts, self.position) < (other.starts, other.position)
            || (self.reset_at, self.position) < (other.reset_at, other.position)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Stamp {
    /// Drawn at random for each process. Two may start from the very same copy.
    pub(crate) process: u32,
    /// What the process found when it started.
    began_at: Progress,
    position: u64,
}

/// The two planes of a node share it.
pub struct Witness {
    pub(crate) id: NodeId,
    process: u32,
    began_at: Progress,
    storage: Storage,
    memory: Mutex<Memory>,
    is_exposed: AtomicBool,
}

struct Memory {
    /// The last process of each peer, and how far that has come.
    peers: BTreeMap<NodeId, (u32, Progress)>,
    unstored: News,
}

/// What has been seen since the memory was last stored.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum News {
    None,
    /// Worth adding to a write that is made anyway. Idle nodes would otherwise keep each other
    /// writing.
    Writes,
    /// Worth a write of its own.
    Start,
}

impl Witness {
    pub(crate) fn open(
        id: NodeId,
        process: u32,
        began_at: Progress,
        storage: Storage,
    ) -> Result<Self, StoreError> {
        let peers = record::load(&storage, PEERS_KEY)?.unwrap_or_default();
        let memory = Memory { peers, unstored: News::None }.into();
        Ok(Self { id, process, began_at, storage, memory, is_exposed: false.into() })
    }

    /// How often this node has started, with this time.
    pub(crate) fn starts(&self) -> u32 {
        self.began_at.starts + 1
    }

    pub(crate) fn stamp(&self) -> Stamp {
        let Self { process, began_at, .. } = *self;
        Stamp { process, began_at, position: self.storage.journal.position() }
    }

    /// Takes note of a frame. An error is how far its sender had come before it went back. A late
    /// frame from a process that has ended gets that too.
    pub(crate) fn admit(&self, from: NodeId, stamp: Stamp) -> Result<(), Progress> {
        let Memory { peers, unstored } = &mut *self.memory();
        let progress = Progress {
            starts: stamp.began_at.starts + 1,
            position: stamp.position,
            ..stamp.began_at
        };
        let news = match peers.get(&from) {
            Some((process, seen)) if *process == stamp.process && !seen.is_before(progress) => {
                return Ok(());
            }
            Some((process, _)) if *process == stamp.process => News::Writes,
            Some((_, seen)) if stamp.began_at.is_before(*seen) => return Err(*seen),
            _ => News::Start,
        };
        peers.insert(from, (stamp.process, progress));
        *unstored = news.max(*unstored);
        Ok(())
    }

    /// Appends the memory to the journal if it holds such `news`, and returns whether it did. The
    /// caller commits.
    pub(crate) fn store(&self, news: News) -> bool {
        let Memory { peers, unstored } = &mut *self.memory();
        let is_due = *unstored >= news;
        if is_due {
            *unstored = News::None;
            self.storage.journal.append([record::put(PEERS_KEY, peers)]);
        }
        is_due
    }

    pub(crate) fn forget(&self, node: NodeId) {
        self.memory().peers.remove(&node);
    }

    /// A peer has found this process out. It has to stop, and sends nothing more until then.
    pub(crate) fn set_exposed(&self) {
        self.is_exposed.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_exposed(&self) -> bool {
        self.is_exposed.load(Ordering::Relaxed)
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
