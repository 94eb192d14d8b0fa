//! The journal: the logs of all of a node's shards, and a few small values, in one stream of writes.
//!
//! The stream is cut into *segments*, files of one size that are allocated once and then
//! reused, so that a sync seldom has metadata to write. Each use of a file is a *generation*, and a
//! *position* is the generation times the segment size, plus an offset. Two copies of a *head* say
//! which file holds which generation, and how far the stream is known to be synced. That is how
//! recovery tells a write that a crash tore, which it drops, from damage, which it reports.
//!
//! | Subject | Modules |
//! |---|---|
//! | The format | `frame`, `record`, `head`, `note` |
//! | Writing | `writer`, `stream`, `segments` |
//! | Reading | `index`, `entries`, `reader` |
//! | Opening and checking | `recovery`, `salvage`, `scrub`, `scan` |
//! | The files | `files`, `dir_files`, `simulated`, `buffer` |

mod buffer;
mod dir_files;
mod entries;
mod files;
mod frame;
mod head;
mod index;
mod note;
mod reader;
mod record;
mod recovery;
mod salvage;
mod scan;
mod scrub;
mod segments;
mod simulated;
mod stream;
mod writer;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::dir_files::DirFiles;
pub use self::files::{FileName, Files};
use self::head::Heads;
pub use self::head::Values;
use self::index::Index;
pub use self::simulated::SimulatedFiles;
use self::stream::Stream;
use self::writer::Writer;
use crate::bodies::SharedBodies;
use crate::disk::{DiskError, Durability};
use crate::encoding::Encoded;
use crate::ids::ShardId;
use crate::message::Message;

pub(crate) const VANISHED: &str = "its segment files have vanished";

/// A value that is set when a torn write is dropped, and stays until somebody deletes it. That
/// write may also have been a whole one that was damaged.
pub const TEAR_KEY: &[u8] = b"\xfftear";

/// Only [`write`](Self::write), [`mark`](Self::mark), [`seal`](Self::seal) and
/// [`shrink`](Self::shrink) ever wait for a write or a sync.
pub struct Journal {
    writer: Mutex<Writer>,
    index: Arc<Index>,
    files: Arc<dyn Files>,
    options: Options,
    ending: Ending,
}

/// One change in a write.
#[derive(Clone, Debug)]
pub enum Record {
    /// Replaces the shard's entries from `index` on. Indexes may jump ahead, which leaves a hole.
    Entry { shard: ShardId, index: u64, term: u64, entry: Encoded },
    /// Deletes all entries of a shard.
    Clear(ShardId),
    /// Sets or deletes a small value. Every head repeats all values, so they pin no segment.
    Value(Vec<u8>, Option<Bytes>),
    /// Writes the entries that the shard still has again, so that they stop pinning old segments.
    Rewrite(ShardId),
}

#[derive(Clone)]
pub struct Options {
    /// With [`Durability::Os`], a segment is synced only when it is full or the journal is sealed.
    pub durability: Durability,
    /// Sets the segment size of a new journal, and how many spare segments are kept. No write is
    /// refused for exceeding it.
    pub capacity_bytes: u64,
    pub bodies: SharedBodies,
    /// The salt of a new journal. A client that knew it could forge a frame in a payload.
    pub seed: u64,
}

/// How the journal ended when it was opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// There was no journal.
    New,
    /// With a clean stop, so every write is known to be there.
    Sealed,
    /// With a crash. If that was a power cut, the writes since the last mark may have vanished.
    Unsealed,
    /// As `Unsealed`, and part of a write was found and dropped.
    Torn,
    /// It was damaged, and writes may be missing anywhere.
    Salvaged,
}

/// A point up to which a journal has been synced.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SyncPoint {
    salt: u64,
    position: u64,
}

/// The values as the newest intact head has them, whatever state the segments are in.
pub(crate) fn peek_values(files: &dyn Files) -> Option<Values> {
    Some(Heads::read(files, &files.list().ok()?).ok()?.1?.values)
}

/// The capacity that suits a volume of this size.
pub fn capacity_for(volume_bytes: u64) -> u64 {
    (volume_bytes / 32).clamp(1 << 20, 128 << 20)
}

/// What the files of a new journal take at most, once it has records of this weight in large writes.
pub(crate) fn file_bytes_for(weight: u64, capacity_bytes: u64) -> u64 {
    let segment_bytes = head::segment_bytes(capacity_bytes);
    let with_padding = weight + weight / 64 + 2 * files::BLOCK;
    with_padding.next_multiple_of(segment_bytes) + 2 * head::preallocated_bytes(segment_bytes)
}

impl Journal {
    /// Opens the journal, or creates it if there is none. Damage leaves every file as it was.
    pub fn open(files: Arc<dyn Files>, options: Options) -> Result<Self, DiskError> {
        let (stream, ending) = recovery::open(&files, &options)?;
        Ok(Self::new(stream, files, options, ending))
    }

    /// Opens a journal that may be damaged, keeps every intact write, and says what it found. There
    /// are no findings if it is sound. Otherwise it needs room for a copy of the entries.
    pub fn salvage(
        files: Arc<dyn Files>,
        options: Options,
    ) -> Result<(Self, Vec<String>), DiskError> {
        match Self::open(Arc::clone(&files), options.clone()) {
            Err(DiskError::Damaged { cause, .. }) => salvage::rebuild(files, options, &cause),
            Ok(new) if new.ending == Ending::New => {
                let finding =
                    format!("The journal was damaged: {VANISHED}, with all their writes.");
                Ok((Self { ending: Ending::Salvaged, ..new }, vec![finding]))
            }
            opened => Ok((opened?, Vec::new())),
        }
    }

    fn new(stream: Stream, files: Arc<dyn Files>, options: Options, ending: Ending) -> Self {
        let index = Arc::clone(stream.index());
        let writer = Mutex::new(Writer::new(stream, Arc::clone(&files), options.clone()));
        Self { writer, index, files, options, ending }
    }

    /// Writes all of `records` or none, in order. After an error they are not in the journal,
    /// though a restart may find them, and the caller may write them again.
    pub fn write(&self, records: &[Record]) -> Result<(), DiskError> {
        self.writer().write(records)
    }

    /// The entries from `indexes.start` on, until `max_bytes` is passed or one is missing.
    pub fn read(
        &self,
        shard: ShardId,
        indexes: Range<u64>,
        max_bytes: usize,
    ) -> Result<Vec<Encoded>, DiskError> {
        let Self { files, index, options, .. } = self;
        let entries = entries::read(&**files, index, &options.bodies, shard, indexes, max_bytes)?;
        Ok(entries.into_iter().map(|(_term, entry)| entry).collect())
    }

    /// The runs of entries that the shard has.
    pub fn indexes(&self, shard: ShardId) -> Vec<Range<u64>> {
        self.index.runs(shard)
    }

    pub fn value(&self, key: &[u8]) -> Option<Bytes> {
        self.index.value(key)
    }

    /// Forgets the entries up to and including `index`. A restart may bring some of them back.
    pub fn trim(&self, shard: ShardId, index: u64) {
        self.index.trim(shard, index);
    }

    /// What has been written since the oldest byte that the shard's entries or their bodies need.
    pub fn age_bytes(&self, shard: ShardId) -> u64 {
        self.index.age_bytes(shard)
    }

    /// The greatest age of any shard.
    pub fn len_bytes(&self) -> u64 {
        self.index.len_bytes()
    }

    pub fn capacity_bytes(&self) -> u64 {
        self.options.capacity_bytes
    }

    /// What its files take.
    pub fn file_bytes(&self) -> u64 {
        self.index.file_bytes()
    }

    /// The end of the last write. It only grows, across restarts too, unless writes are lost.
    pub fn position(&self) -> u64 {
        self.index.end()
    }

    /// The file and the offset of the last block that has been written.
    pub fn last_block(&self) -> (FileName, u64) {
        let position = self.position().saturating_sub(files::BLOCK);
        let layout = self.index.layout();
        layout.locate(position.max(layout.start)).expect("a journal has a segment")
    }

    pub(crate) fn sync_point(&self) -> SyncPoint {
        SyncPoint { salt: self.index.layout().salt, position: self.index.synced() }
    }

    /// Fails if this journal has once reached `point`, and no longer does.
    pub(crate) fn check_reaches(&self, point: SyncPoint) -> Result<(), DiskError> {
        if point.salt == self.index.layout().salt && point.position > self.position() {
            let cause = "its files are older than the database beside it".into();
            return Err(files::damaged(&*self.files, cause));
        }
        Ok(())
    }

    /// See [`Files::created`].
    pub fn created(&self) -> Option<SystemTime> {
        self.files.created()
    }

    pub fn ending(&self) -> Ending {
        self.ending
    }

    /// Records how far the journal is synced, so that damage to the last write cannot pass for a
    /// tear. It writes nothing if that is recorded already.
    pub fn mark(&self) -> Result<(), DiskError> {
        self.writer().stream.mark()
    }

    pub fn syncs_each_write(&self) -> bool {
        self.options.durability == Durability::Fsync
    }

    pub fn sync(&self) -> Result<(), DiskError> {
        self.writer().stream.sync()
    }

    /// Syncs, and records the exact end. A later write breaks the seal.
    pub fn seal(&self) -> Result<(), DiskError> {
        self.writer().stream.seal()
    }

    /// Deletes all but two of the segments that no entry needs.
    pub fn shrink(&self) {
        // An error here meets the next write as well, which has a caller to tell.
        let _ = self.writer().stream.shrink();
    }

    fn writer(&self) -> MutexGuard<'_, Writer> {
        self.writer.lock().expect("no write panics")
    }
}

impl Record {
    /// Roughly the bytes that it adds to a write.
    pub fn weight(&self) -> usize {
        const FRAMING_BYTES: usize = 40;
        FRAMING_BYTES
            + match self {
                Self::Entry { entry: Encoded { bytes, bodies }, .. } => {
                    bytes.len() + bodies.iter().map(Message::share_of_memory).sum::<usize>()
                }
                Self::Value(key, value) => key.len() + value.as_ref().map_or(0, Bytes::len),
                Self::Clear(_) | Self::Rewrite(_) => 0,
            }
    }
}
