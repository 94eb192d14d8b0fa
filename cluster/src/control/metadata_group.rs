//! The Raft group that keeps the metadata. All members follow it, and up to three vote.

use std::sync::Arc;
use std::task::Waker;

use keelmq_storage::StoreError;
use keelmq_storage::journal::Record;
use keelmq_storage::store::Storage;

use super::message::ControlMessage;
use crate::consensus::{GroupConfig, LogPosition, RaftGroup, RaftMessage};
use crate::frame;
use crate::ids::{NodeId, Uptime};
use crate::metadata::ClusterMetadata;
use crate::record::{self, METADATA_GROUP, METADATA_KEY};

/// The first byte of an entry that holds metadata.
const METADATA_ENTRY: u8 = 2;

/// A member that is further behind is sent a snapshot instead.
const KEPT_ENTRIES: u64 = 8;

pub(super) struct MetadataGroup {
    pub(super) raft: RaftGroup,
    /// `None` until this node has received its first snapshot.
    pub(super) metadata: Option<Arc<ClusterMetadata>>,
    storage: Storage,
    /// It is woken when records have been written.
    pub(super) waker: Waker,
    contact: Contact,
}

/// When this node last heard from a controller or was one. A contact before this process started
/// counts as one at its start.
#[derive(Default)]
struct Contact {
    latest: Uptime,
    /// The last contact in any term before `term`.
    earlier: Uptime,
    /// The first contact in `term`.
    first: Option<Uptime>,
    term: u64,
}

impl MetadataGroup {
    pub(super) fn open(id: NodeId, storage: Storage, seed: u64) -> Result<Self, StoreError> {
        let state = record::load(&storage, &record::group_key(METADATA_GROUP))?.unwrap_or_default();
        let raft = RaftGroup::open(id, state, METADATA_GROUP, storage.clone(), seed)?;
        let metadata = record::load(&storage, METADATA_KEY)?.map(Arc::new);
        Ok(Self {
            raft,
            metadata,
            storage,
            waker: Waker::noop().clone(),
            contact: Contact::default(),
        })
    }

    pub(super) fn receive(&mut self, from: NodeId, message: RaftMessage, now: Uptime) {
        self.raft.receive(from, message);
        self.record_contact(self.raft.leader() == Some(from), now);
    }

    /// This node's term, and when it last followed a controller of an earlier term.
    pub(super) fn term_since(&self) -> (u64, Uptime) {
        (self.contact.term, self.contact.earlier)
    }

    /// When this node first heard the controller of its term, or became it.
    pub(super) fn controller_known_since(&self) -> Option<Uptime> {
        self.contact.first
    }

    fn record_contact(&mut self, is_contact: bool, now: Uptime) {
        let Contact { latest, earlier, first, term } = &mut self.contact;
        if *term != self.raft.term() {
            (*term, *earlier, *first) = (self.raft.term(), *latest, None);
        }
        if is_contact {
            *latest = now;
            first.get_or_insert(now);
        }
    }

    /// Starts from `metadata`, and writes that together with `records`.
    pub(super) fn install(
        &mut self,
        position: LogPosition,
        config: GroupConfig,
        metadata: ClusterMetadata,
        mut records: Vec<Record>,
    ) -> Result<(), StoreError> {
        // A node that is rebuilt has lost the number with its manifest.
        self.storage.disk.set_shards(metadata.shards.len() as u8)?;
        self.raft.install(position, config, &mut records)?;
        records.push(record::put(METADATA_KEY, &metadata));
        self.metadata = Some(Arc::new(metadata));
        record::write(&self.storage, records)
    }

    pub(super) fn propose(&mut self, metadata: &ClusterMetadata) {
        self.raft.propose(frame::encode(&(METADATA_ENTRY, metadata)).into());
    }

    /// What a member needs whose log is too short.
    pub(super) fn snapshot(&self) -> Option<ControlMessage> {
        let metadata = ClusterMetadata::clone(self.metadata.as_ref()?);
        let (term, position, config) =
            (self.raft.term(), self.raft.applied(), self.raft.config().clone());
        Some(ControlMessage::Snapshot { term, position, config, metadata })
    }

    /// Takes turns until the group is idle, and never waits for the disk.
    /// Returns the last token that a majority has confirmed.
    pub(super) fn turn(
        &mut self,
        outgoing: &mut Vec<(NodeId, ControlMessage)>,
        now: Uptime,
    ) -> Result<Option<u64>, StoreError> {
        self.record_contact(self.raft.is_elected(), now);
        let (mut confirmed, mut send) =
            (None, |to, message| outgoing.push((to, ControlMessage::Raft(message))));
        self.raft.on_written(&mut send);
        if !self.raft.is_writing() {
            self.raft.trim(self.raft.applied().index.saturating_sub(KEPT_ENTRIES));
            // The journal reuses no segment that holds one of the kept entries.
            let journal = &self.storage.journal;
            if journal.age_bytes(METADATA_GROUP) > journal.capacity_bytes() / 2 {
                self.write(vec![Record::Rewrite(METADATA_GROUP)]);
            }
        }
        while self.raft.has_work() {
            let mut records = Vec::new();
            let output = self.raft.prepare(&mut records, &mut send)?;
            confirmed = confirmed.max(output.confirmed);
            for (_, entry) in &output.committed {
                if let Some((&METADATA_ENTRY, metadata)) = entry.bytes.split_first() {
                    let metadata: ClusterMetadata = record::decode(metadata)?;
                    records.push(record::put(METADATA_KEY, &metadata));
                    self.metadata = Some(Arc::new(metadata));
                }
            }
            records.extend(output.committed.last().map(|_| self.raft.state_record()));
            self.write(records);
            self.raft.on_written(&mut send);
        }
        Ok(confirmed)
    }

    fn write(&mut self, records: Vec<Record>) {
        if self.raft.append(records) {
            let waker = self.waker.clone();
            self.storage.journal.commit_now(|| waker.wake());
        }
    }
}
