//! How other threads reach a worker: in batches, which wake it only if it had no mail.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;

use keelmq_protocol::Grant;
use keelmq_storage::drops::DropCause;
use keelmq_storage::ids::ConnectionId;
use keelmq_storage::message::Message;
use keelmq_storage::request::{Event, Reply};

use super::large_queues::LargeQueueFilter;
use super::location::Location;

/// A publisher that takes a mailbox past this weight waits until its worker has caught up.
const CONGESTED_BYTES: usize = 4 << 20;

pub(crate) enum Mail {
    /// A message that no queue holds.
    Publish(ConnectionId, Message, Grant),
    Event(ConnectionId, Event),
    /// Closes a connection whose client id another has claimed. The worker drops the reply once the
    /// connection has released its session.
    TakeOver(ConnectionId, Option<Reply<()>>),
    /// The worker drops the reply once it has handled the mail before this.
    CatchUp {
        _done: Reply<()>,
    },
    CountDrop(DropCause),
    /// Replaces the queues for which the worker refuses publishes.
    LargeQueues(Option<Arc<LargeQueueFilter>>),
    /// The node has lost its lease, and all its connections with it.
    LeaseLost,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    waiting: Mutex<Batch>,
    has_mail: AtomicBool,
    is_closed: AtomicBool,
    waker: OnceLock<Waker>,
}

#[derive(Default)]
struct Batch {
    mails: Vec<Mail>,
    bytes: usize,
}

/// Gathers one thread's mail for all workers.
pub(crate) struct MailSender {
    mailboxes: Arc<[Mailbox]>,
    batches: Vec<Batch>,
    /// The workers whose batch is not empty.
    addressed: Vec<usize>,
    /// A worker that was far behind when it got mail from [`Self::post_early`].
    congested: Option<usize>,
}

impl Mailbox {
    pub(crate) fn send(&self, mail: Mail) {
        self.post(&mut Batch { mails: vec![mail], bytes: 0 });
    }

    /// Sets what mail wakes from now on. Only the first call counts.
    pub(crate) fn set_waker(&self, waker: &Waker) {
        // Under the lock, so that earlier mail shows in `has_mail` and later mail finds the waker.
        let _waiting = self.waiting();
        self.waker.get_or_init(|| waker.clone());
    }

    #[inline]
    pub(crate) fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Acquire)
    }

    /// Exchanges all the waiting mail for an empty vector.
    pub(crate) fn take(&self, empty: &mut Vec<Mail>) {
        let mut waiting = self.waiting();
        self.has_mail.store(false, Ordering::Relaxed);
        waiting.bytes = 0;
        std::mem::swap(&mut waiting.mails, empty);
    }

    /// Drops all present and future mail, so that nobody waits for a worker that has stopped.
    pub(crate) fn close(&self) {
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
            self.waker.get().into_iter().for_each(Waker::wake_by_ref);
        } else {
            waiting.mails.append(&mut batch.mails);
        }
        is_congested
    }

    fn waiting(&self) -> MutexGuard<'_, Batch> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl MailSender {
    pub(crate) fn new(mailboxes: Arc<[Mailbox]>) -> Self {
        let batches = mailboxes.iter().map(|_| Batch::default()).collect();
        Self { mailboxes, batches, addressed: Vec::new(), congested: None }
    }

    /// `bytes` is the mail's weight. It is 0 for mail that is bounded in another way, as stored
    /// deliveries are by their window.
    #[inline]
    pub(crate) fn add(&mut self, to: ConnectionId, mail: Mail, bytes: usize) {
        let batch = &mut self.batches[to.worker()];
        if batch.mails.is_empty() {
            self.addressed.push(to.worker());
        }
        batch.mails.push(mail);
        batch.bytes += bytes;
    }

    pub(crate) fn add_to_all(&mut self, mail: impl Fn() -> Mail) {
        self.batches.iter_mut().for_each(|batch| batch.mails.push(mail()));
        self.addressed = (0..self.batches.len()).collect();
    }

    /// Posts what has been gathered, and returns a worker that is far behind if there is one.
    #[inline]
    pub(crate) fn post(&mut self) -> Option<usize> {
        self.post_early();
        self.congested.take()
    }

    /// Posts what has been gathered. The next [`Self::post`] names a worker that is far behind.
    #[inline]
    pub(crate) fn post_early(&mut self) {
        while let Some(worker) = self.addressed.pop() {
            if self.mailboxes[worker].post(&mut self.batches[worker]) {
                self.congested = Some(worker);
            }
        }
    }
}
