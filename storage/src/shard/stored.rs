//! The values that a checkpoint stores for a shard and for each of its queues. The order of their
//! fields is part of the stored format, and [`Shard`](super::Shard) writes them in that order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use keelmq_protocol::PacketId;
use serde::{Deserialize, Serialize};

use super::backlog::{Backlog, BacklogState};
use super::declarations::Declarations;
use super::delayed::Delayed;
use super::incarnations::Incarnations;
use super::outbox::Outbox;
use super::queue::Queue;
use super::session::{Consumer, Inflight, Record};
use super::tables::Tables;
use crate::disk::{Family, Scan};
use crate::drops::Drops;
use crate::error::StoreError;
use crate::format::{self, decode, encode, with_added_fields};
use crate::ids::{Cut, QueueId};
use crate::log::{BacklogName, DownShards};
use crate::policy::{Policies, Quota};
use crate::time::Timestamp;

/// The state that belongs to no one session or topic.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Header {
    /// The index of the last entry that is wholly applied, and how many commands of the next are.
    pub(crate) applied: u64,
    pub(crate) begun: usize,
    pub(crate) incarnations: Incarnations,
    pub(crate) last_cut: Cut,
    /// How many changes of route it has announced.
    pub(crate) route_version: u64,
    pub(crate) now: Timestamp,
    pub(crate) quota: Quota,
    pub(crate) last_queue: QueueId,
    pub(crate) last_body: u64,
    pub(crate) retained: u64,
    pub(crate) drops: Drops,
    pub(crate) outbox: Outbox,
    /// The queues of ended sessions, until their entries are deleted from disk.
    pub(crate) abandoned: Vec<Queue>,
    pub(crate) policies: Policies,
    /// The backlogs that take a step at the end of this log entry.
    pub(super) scheduled: BTreeSet<QueueId>,
    /// Those that take one when the outbox has room again, and the entry since which they wait.
    pub(super) stalled: BTreeMap<QueueId, u64>,
    pub(crate) delayed: Delayed,
    /// `None` while the log of format 1 is replayed, which must give the result that it gave at
    /// first.
    pub(super) declarations: Option<Declarations>,
    pub(super) down: Option<DownShards>,
}

/// The `inflight` value of a session, or of a backlog.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct StoredInflight {
    pub(crate) queue: Queue,
    pub(crate) received: BTreeSet<PacketId>,
    pub(crate) is_received_stale: bool,
    pub(crate) drops: Drops,
    pub(crate) consumer: Option<Box<Consumer>>,
    pub(crate) backlog: Option<Box<BacklogState>>,
}

/// What owns a stored queue. The client id in its record tells the two apart.
pub(crate) enum QueueOwner {
    Session(Record, Inflight),
    Backlog(Backlog),
}

impl StoredInflight {
    pub(super) fn with_record(self, record: Record) -> QueueOwner {
        let Self { queue, received, is_received_stale, drops, consumer, backlog: state } = self;
        let dirty = false;
        match BacklogName::from_stored(&record.client_id) {
            Some(name) => QueueOwner::Backlog(Backlog { name, queue, drops, state, dirty }),
            None => {
                let inflight = Inflight {
                    queue,
                    received: received.into(),
                    is_received_stale,
                    drops,
                    consumer,
                    dirty,
                };
                QueueOwner::Session(record, inflight)
            }
        }
    }

    pub(super) fn encode_session(inflight: &Inflight) -> Vec<u8> {
        let Inflight { queue, received, is_received_stale, drops, consumer, dirty: _ } = inflight;
        encode(&(queue, &**received, is_received_stale, drops, consumer, None::<BacklogState>))
    }

    pub(super) fn encode_backlog(Backlog { queue, drops, state, .. }: &Backlog) -> Vec<u8> {
        encode(&(queue, BTreeSet::<PacketId>::new(), false, drops, None::<Consumer>, state))
    }
}

/// How many sessions' queues a start reads with one seek.
const QUEUES_PER_READ: usize = 256;

/// Must be called with ascending keys. It reads `ahead`, because one lookup for each queue would
/// take longer than all the rest of a start.
pub(super) fn read_inflight(
    stored: &Tables,
    key: &[u8],
    ahead: &mut VecDeque<(Vec<u8>, Vec<u8>)>,
) -> Result<StoredInflight, StoreError> {
    while ahead.pop_front_if(|(known, _)| **known < *key).is_some() {}
    if ahead.is_empty() {
        stored.scan(Family::Inflight, key, &format::end_of(stored.shard), |key, value| {
            ahead.push_back((key.to_vec(), with_added_fields(value)));
            Ok(if ahead.len() < QUEUES_PER_READ { Scan::Next } else { Scan::Stop })
        })?;
    }
    match ahead.pop_front_if(|(known, _)| known == key) {
        Some((_, value)) => decode(Family::Inflight, &value),
        None => Err(StoreError::inconsistent(Family::Inflight, "a session's queue is missing")),
    }
}
