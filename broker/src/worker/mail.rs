//! How other threads reach a worker: in batches, which wake it only if it had no mail.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use keelmq_protocol::Grant;
use keelmq_storage::ids::ConnectionId;
use keelmq_storage::message::Message;
use keelmq_storage::request::Event;
use tokio::sync::Notify;

use super::{Address, SharedWorker};

/// A publisher that takes a mailbox past this weight waits until its worker has caught up.
const CONGESTED_BYTES: usize = 4 << 20;

pub enum Mail {
    /// A message that no queue holds.
    Publish(ConnectionId, Message, Grant),
    Event(ConnectionId, Event),
    Call(Box<dyn FnOnce(&SharedWorker) + Send>),
}

#[derive(Default)]
pub struct Mailbox {
    waiting: Mutex<Batch>,
    has_mail: AtomicBool,
    is_closed: AtomicBool,
    arrival: Notify,
}

#[derive(Default)]
struct Batch {
    mails: Vec<Mail>,
    bytes: usize,
}

/// Gathers one thread's mail for all workers.
pub struct Courier {
    mailboxes: Arc<[Mailbox]>,
    batches: Vec<Batch>,
    /// The workers whose batch is not empty.
    addressed: Vec<usize>,
    /// A worker that was far behind when it got mail from [`Self::post_early`].
    congested: Option<usize>,
}

impl Mail {
    pub fn call(call: impl FnOnce(&SharedWorker) + Send + 'static) -> Self {
        Self::Call(Box::new(call))
    }
}

impl Mailbox {
    pub fn send(&self, mail: Mail) {
        self.post(&mut Batch { mails: vec![mail], bytes: 0 });
    }

    #[inline]
    pub(super) fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Acquire)
    }

    pub(super) async fn arrival(&self) {
        self.arrival.notified().await;
    }

    /// Exchanges all the waiting mail for an empty vector.
    pub(super) fn take(&self, empty: &mut Vec<Mail>) {
        let mut waiting = self.waiting();
        self.has_mail.store(false, Ordering::Relaxed);
        waiting.bytes = 0;
        std::mem::swap(&mut waiting.mails, empty);
    }

    /// Drops all present and future mail, so that nobody waits for a worker that has stopped.
    pub(super) fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.take(&mut Vec::new());
    }

    /// Empties `batch`, and returns whether the worker is far behind.
    fn post(&self, batch: &mut Batch) -> bool {
        let mut waiting = self.waiting();
        waiting.bytes += std::mem::take(&mut batch.bytes);
        let is_congested = waiting.bytes > CONGESTED_BYTES;
        if self.is_closed.load(Ordering::SeqCst) {
            drop(waiting);
            batch.mails.clear();
        } else if waiting.mails.is_empty() {
            std::mem::swap(&mut waiting.mails, &mut batch.mails);
            self.has_mail.store(true, Ordering::Release);
            drop(waiting);
            self.arrival.notify_one();
        } else {
            waiting.mails.append(&mut batch.mails);
        }
        is_congested
    }

    fn waiting(&self) -> MutexGuard<'_, Batch> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Courier {
    pub fn new(mailboxes: Arc<[Mailbox]>) -> Self {
        let batches = mailboxes.iter().map(|_| Batch::default()).collect();
        Self { mailboxes, batches, addressed: Vec::new(), congested: None }
    }

    /// `bytes` is the weight of a mail that nothing else bounds.
    #[inline]
    pub fn add(&mut self, to: ConnectionId, mail: Mail, bytes: usize) {
        let batch = &mut self.batches[to.worker()];
        if batch.mails.is_empty() {
            self.addressed.push(to.worker());
        }
        batch.mails.push(mail);
        batch.bytes += bytes;
    }

    pub fn add_to_all(&mut self, mail: impl Fn() -> Mail) {
        self.batches.iter_mut().for_each(|batch| batch.mails.push(mail()));
        self.addressed = (0..self.batches.len()).collect();
    }

    /// Posts what has been gathered, and returns a worker that is far behind if there is one.
    #[inline]
    pub fn post(&mut self) -> Option<usize> {
        self.post_early();
        self.congested.take()
    }

    /// Leaves it to the next [`Self::post`] to name a worker that is far behind.
    #[inline]
    pub fn post_early(&mut self) {
        while let Some(worker) = self.addressed.pop() {
            if self.mailboxes[worker].post(&mut self.batches[worker]) {
                self.congested = Some(worker);
            }
        }
    }
}
