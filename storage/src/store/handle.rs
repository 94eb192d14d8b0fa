//! How any thread reaches the store.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_channel::oneshot;

use super::completion::Completion;
use super::inbox::Inbox;
use super::mail::{FlushScope, LaneInput, ProposerInput, ProposerMail};
use super::storage::Storage;
use super::threads::StepTimer;
use crate::cluster::Peers;
use crate::error::StoreError;
use crate::host::Host;
use crate::ids::{DEFAULT_SHARDS, Incarnation, ShardId};
use crate::policy::Declaration;
use crate::replica::OverflowLog;
use crate::request::{Reply, Request};
use crate::time::Clock;

#[derive(Clone, Debug)]
pub struct Settings {
    /// From 1 to 64. An empty store that joins a cluster with fewer uses only those.
    pub shards: u8,
    pub workers: usize,
    /// At least 1. More than there are shards are not used.
    pub lanes: usize,
    pub declaration: Arc<Declaration>,
}

/// Clones reach the same store.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    settings: Settings,
    storage: Storage,
    clock: Clock,
    host: Arc<dyn Host>,
    /// `None` on a lone node.
    peers: Option<Arc<dyn Peers>>,
    lanes: Box<[Inbox<LaneInput>]>,
    shards: AtomicU8,
    overflow_log: Mutex<OverflowLog>,
    has_stopped: AtomicBool,
    /// Of the journal writer, and of the checkpoint writer.
    writer_steps: [StepTimer; 2],
}

impl Store {
    /// Nothing is served until its lanes run.
    pub fn new(
        settings: Settings,
        storage: Storage,
        clock: Clock,
        host: Arc<dyn Host>,
        peers: Option<Arc<dyn Peers>>,
    ) -> Self {
        let lanes = (0..settings.lanes.min(settings.shards.into())).map(|_| Inbox::default());
        let (lanes, shards, has_stopped) = (lanes.collect(), settings.shards.into(), false.into());
        // The store may have had more shards before it joined a cluster.
        (settings.shards..DEFAULT_SHARDS)
            .for_each(|it| storage.journal.trim(ShardId(it), u64::MAX));
        Self(Arc::new(Shared {
            settings,
            storage,
            clock,
            host,
            peers,
            lanes,
            shards,
            overflow_log: Mutex::default(),
            writer_steps: Default::default(),
            has_stopped,
        }))
    }

    /// Hands a request to the first worker. Once that has stopped it is dropped, with its reply.
    pub fn submit(&self, request: Request) {
        self.post(0, ProposerMail::Request(Box::new(request)));
    }

    /// Submits one request and waits for its reply.
    pub async fn call<T>(
        &self,
        request: impl FnOnce(Reply<T>) -> Request,
    ) -> Result<T, StoreError> {
        let (reply, answer) = oneshot::channel();
        self.submit(request(reply));
        answer.await.map_err(|_| StoreError::Stopped)
    }

    /// Replaces the node's declaration. It is answered once every shard has that, or once the node
    /// has no lease: it then declares before it serves again.
    pub fn declare(&self, declaration: Arc<Declaration>, reply: Reply<()>) {
        let done = Completion::new(move || _ = reply.send(()));
        for lane in &self.0.lanes {
            lane.send(LaneInput::Declare(declaration.clone(), done.clone()));
        }
    }

    /// Has every proposer of this node, or all but the one at `except`, keep `done` until its
    /// retained updates so far are applied, as far as `scope` says.
    pub fn flush_retained(
        &self,
        incarnation: Incarnation,
        except: Option<usize>,
        scope: FlushScope,
        done: &Completion,
    ) {
        for index in (0..self.proposers()).filter(|index| Some(*index) != except) {
            let flush = ProposerInput::FlushRetained(scope, done.clone());
            self.post(index, ProposerMail::Inputs(incarnation, vec![flush]));
        }
    }

    pub fn post_to_workers(&self, mail: impl Fn() -> ProposerMail) {
        self.0.host.post((0..self.workers()).map(|worker| (worker, mail())).collect());
    }

    pub fn clock(&self) -> &Clock {
        &self.0.clock
    }

    pub fn storage(&self) -> &Storage {
        &self.0.storage
    }

    pub fn host(&self) -> &dyn Host {
        &*self.0.host
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// How many shards are in use.
    pub fn shards(&self) -> u8 {
        self.0.shards.load(Ordering::Relaxed)
    }

    pub fn set_shards(&self, shards: u8) {
        self.0.shards.store(shards, Ordering::Relaxed);
    }

    pub fn lanes(&self) -> usize {
        self.0.lanes.len()
    }

    #[inline]
    pub fn lane_of(&self, shard: ShardId) -> usize {
        shard.index() % self.lanes()
    }

    /// Whether new messages must be refused, so that consumers have room to drain.
    #[inline]
    pub fn is_low_on_space(&self) -> bool {
        self.storage().journal.is_low_on_space() || self.storage().retry.is_failing()
    }

    pub fn is_committing(&self) -> bool {
        !self.storage().retry.is_failing() && !self.0.has_stopped.load(Ordering::Relaxed)
    }

    /// Whether a write has not returned for so long that the disk counts as hung. A checkpoint can
    /// be large, and holds nobody up at first.
    pub fn is_hung(&self) -> bool {
        let [journal, checkpoints] = &self.0.writer_steps;
        journal.elapsed() > Duration::from_secs(2)
            || checkpoints.elapsed() > Duration::from_secs(30)
    }

    pub(super) fn writer_steps(&self) -> &[StepTimer; 2] {
        &self.0.writer_steps
    }

    /// Takes no more work, and has the workers give up on what they have asked for.
    pub fn halt(&self) {
        self.0.has_stopped.store(true, Ordering::Relaxed);
        self.post_to_workers(|| ProposerMail::End);
        self.0.lanes.iter().for_each(Inbox::close);
    }

    pub(crate) fn post(&self, proposer: usize, mail: ProposerMail) {
        match proposer.checked_sub(self.workers()) {
            None => self.0.host.post(vec![(proposer, mail)]),
            Some(lane) => self.inbox(lane).send(LaneInput::Proposer(mail)),
        }
    }

    pub(crate) fn overflow_log(&self) -> MutexGuard<'_, OverflowLog> {
        self.0.overflow_log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn workers(&self) -> usize {
        self.0.settings.workers
    }

    pub(crate) fn proposers(&self) -> usize {
        self.workers() + self.lanes()
    }

    pub(crate) fn inbox(&self, lane: usize) -> &Inbox<LaneInput> {
        &self.0.lanes[lane]
    }

    pub(super) fn inboxes(&self) -> &[Inbox<LaneInput>] {
        &self.0.lanes
    }

    pub(super) fn peers(&self) -> Option<&dyn Peers> {
        self.0.peers.as_deref()
    }
}
