//! Streams a snapshot of a shard to a node whose log ends before the leader's begins.
//!
//! The leader offers the snapshot, and then sends one chunk for each credit that it is given.

use std::collections::VecDeque;
use std::sync::Arc;

use keelmq_storage::StoreError;
use keelmq_storage::ids::{Incarnation, ShardId};
use keelmq_storage::replica::{Replica, TransferError};
use keelmq_storage::store::Checkpoint;

use super::context::ShardContext;
use crate::consensus::{GroupConfig, LogPosition, RaftGroup};
use crate::data::exchange::LaneView;
use crate::data::message::{ShardTraffic, TransferStep};

/// The credit that a receiver gives when it accepts an offer.
pub(super) const CHUNKS_IN_FLIGHT: u8 = 4;

/// How long a shard waits after a transfer has failed.
const RETRY_TICKS: u64 = 20;

/// That doubles, up to this many times, each time that a receiver gives up halfway. Its disk is too
/// small, and each attempt would fill it.
const MAX_DOUBLINGS: u32 = 3;

/// Sends a shard's snapshots, one at a time.
#[derive(Default)]
pub(super) struct SnapshotSender {
    transfer: Option<SnapshotTransfer>,
    doublings: u32,
}

struct SnapshotTransfer {
    to: Incarnation,
    number: u64,
    /// How many more chunks may be sent.
    credit: u8,
    is_sent: bool,
    /// `Some` once it has failed: the ticks until the next may begin.
    pause: Option<u64>,
    sent_bytes: u64,
}

/// Which snapshot's chunks are on this node's disk.
pub(super) enum IncomingSnapshot {
    None,
    Arriving(Arrival),
    /// The sender has lost its lease, so the rest will never come.
    Abandoned,
}

pub(super) struct Arrival {
    pub(super) from: Incarnation,
    /// The number that the sender gave the transfer.
    pub(super) number: u64,
    /// Each is answered once it is written, so the disk sets the sender's pace.
    pub(super) unanswered: VecDeque<ReceivedChunk>,
}

pub(super) struct ReceivedChunk {
    pub(super) writes: Arc<Checkpoint>,
    /// With the last chunk: where the snapshot ends.
    pub(super) end: Option<(LogPosition, GroupConfig)>,
}

impl SnapshotSender {
    /// Offers a snapshot to a peer that needs one. `number` must be new.
    pub(super) fn offer(
        &mut self,
        shard: ShardId,
        number: u64,
        raft: &RaftGroup,
        cx: &mut ShardContext<'_>,
    ) {
        if self.transfer.is_some() {
            return;
        }
        let Some(to) = raft.peers_needing_snapshot().find_map(|node| cx.view.incarnation_of(node))
        else {
            return;
        };
        let offer = TransferStep::Offer(raft.term(), raft.applied());
        cx.send(to, shard, ShardTraffic::Snapshot(number, offer));
        self.transfer = Some(SnapshotTransfer {
            to,
            number,
            credit: 0,
            is_sent: false,
            pause: None,
            sent_bytes: 0,
        });
    }

    /// Sends at most one chunk, so that a snapshot does not hold up the clients' messages.
    pub(super) fn send_chunk(
        &mut self,
        raft: &RaftGroup,
        replica: &mut Replica,
        cx: &mut ShardContext<'_>,
    ) -> Result<(), StoreError> {
        let (id, has_chunk) = (replica.id(), self.has_chunk_to_send());
        let Some(transfer) = self.transfer.as_mut().filter(|_| has_chunk) else { return Ok(()) };
        match replica.next_chunk() {
            Ok(chunk) => {
                (transfer.credit, transfer.is_sent) = (transfer.credit - 1, chunk.is_last);
                transfer.sent_bytes +=
                    chunk.writes.iter().map(|write| write.size() as u64).sum::<u64>();
                let step = TransferStep::Chunk(chunk, raft.applied(), raft.config().clone());
                cx.send(transfer.to, id, ShardTraffic::Snapshot(transfer.number, step));
            }
            Err(TransferError::Store(error)) => return Err(error),
            Err(error @ TransferError::Outrun) => {
                tracing::warn!(shard = id.0, "a snapshot transfer begins again: {error}");
                transfer.pause = Some(RETRY_TICKS);
            }
        }
        Ok(())
    }

    /// Handles a receiver's reply. One to an earlier transfer is ignored.
    pub(super) fn on_reply(
        &mut self,
        from: Incarnation,
        number: u64,
        reply: &TransferStep,
        raft: &mut RaftGroup,
        replica: &mut Replica,
        view: &LaneView,
    ) {
        let current = self.transfer.as_mut().filter(|it| (it.to, it.number) == (from, number));
        let Some(transfer) = current else { return };
        match *reply {
            TransferStep::Credit(chunks) => transfer.credit += chunks,
            TransferStep::Refused => {
                let was_begun = transfer.sent_bytes > 0;
                transfer.pause = Some(RETRY_TICKS << if was_begun { self.doublings } else { 0 });
                self.doublings = MAX_DOUBLINGS.min(self.doublings + u32::from(was_begun));
                replica.stop_transfer();
            }
            TransferStep::Done(index) => {
                self.doublings = 0;
                self.stop(replica);
                if let Some(&node) = view.peers.get(&from) {
                    raft.resume_replication(node, index);
                }
            }
            TransferStep::Offer(..) | TransferStep::Chunk(..) => {}
        }
    }

    pub(super) fn tick(&mut self, replica: &mut Replica) {
        match self.transfer.as_mut().and_then(|transfer| transfer.pause.as_mut()) {
            Some(0) => self.stop(replica),
            Some(ticks) => *ticks -= 1,
            None => {}
        }
    }

    pub(super) fn stop(&mut self, replica: &mut Replica) {
        self.transfer = None;
        replica.stop_transfer();
    }

    pub(super) fn receiver(&self) -> Option<Incarnation> {
        self.transfer.as_ref().map(|transfer| transfer.to)
    }

    pub(super) fn is_active(&self) -> bool {
        self.transfer.as_ref().is_some_and(|transfer| transfer.pause.is_none())
    }

    pub(super) fn has_chunk_to_send(&self) -> bool {
        self.transfer.as_ref().is_some_and(|it| it.credit > 0 && !it.is_sent && it.pause.is_none())
    }

    pub(super) fn sent_bytes(&self) -> u64 {
        self.transfer.as_ref().map_or(0, |transfer| transfer.sent_bytes)
    }
}
