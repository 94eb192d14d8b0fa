//! How other threads reach a worker: in batches, which wake it only if it had no mail.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;

use keelmq_protocol::Grant;
use keelmq_storage::drops::DropCause;
use keelmq_storage::ids::ConnectionId;
use keelmq_storage::message::Message;
use keelmq_storage::request::Reply;
use keelmq_storage::store::ProposerMail;

use crate::access::Review;
/// A publisher that takes a mailbox past this weight waits until its worker has caught up.
const CONGESTED_BYTES: usize = 4 << 20;

pub(crate) enum Mail {
    /// A message that no queue holds.
    Publish(ConnectionId, Message, Grant),
    /// For the worker's proposer.
    Store(ProposerMail),
    /// Closes a connection whose client id another has claimed. The worker drops the reply once the
    /// connection has released its session.
    TakeOver(ConnectionId, Reply<()>),
    /// The worker drops the reply once it has handled the mail before this.
    CatchUp {
        _done: Reply<()>,
    },
    CountDrop(DropCause),
    /// The node's catalog has changed.
    Review(Arc<Review>),
    /// The node has lost its lease, and all its connections with it.
    LeaseLost,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    waiting: Mutex<Batch>,
    has_mail: AtomicBool,
    is_congested: AtomicBool,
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
    /// A worker that has been seen far behind since the last [`Self::post`].
    congested: Option<usize>,
}

impl Mailbox {
    pub(crate) fn send(&self, mail: Mail) {
        if self.put(&mut Batch { mails: vec![mail], bytes: 0 }) {
            self.wake();
        }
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
        self.is_congested.store(false, Ordering::Relaxed);
        waiting.bytes = 0;
        std::mem::swap(&mut waiting.mails, empty);
    }

    /// Drops all present and future mail, so that nobody waits for a worker that has stopped.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.take(&mut Vec::new());
    }

    /// Whether the worker is far behind.
    #[inline]
    pub(crate) fn is_congested(&self) -> bool {
        self.is_congested.load(Ordering::Relaxed)
    }

    /// Empties `batch`, and returns whether the worker has to be woken.
    fn put(&self, batch: &mut Batch) -> bool {
        let (mut waiting, bytes) = (self.waiting(), std::mem::take(&mut batch.bytes));
        if self.is_closed.load(Ordering::SeqCst) {
            drop(waiting);
            batch.mails.clear();
            return false;
        }
        waiting.bytes += bytes;
        self.is_congested.store(waiting.bytes > CONGESTED_BYTES, Ordering::Relaxed);
        let was_empty = waiting.mails.is_empty();
        if was_empty {
            std::mem::swap(&mut waiting.mails, &mut batch.mails);
            self.has_mail.store(true, Ordering::Release);
        } else {
            waiting.mails.append(&mut batch.mails);
        }
        was_empty
    }

    fn wake(&self) {
        self.waker.get().into_iter().for_each(Waker::wake_by_ref);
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
        self.add_for(to.worker(), mail, bytes);
    }

    #[inline]
    pub(crate) fn add_for(&mut self, worker: usize, mail: Mail, bytes: usize) {
        let batch = &mut self.batches[worker];
        if batch.mails.is_empty() {
            self.addressed.push(worker);
        }
        batch.mails.push(mail);
        batch.bytes += bytes;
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
        if !self.addressed.is_empty() {
            self.post_all();
        }
    }

    /// Has the next [`Self::post`] name `worker`, if that is far behind.
    pub(crate) fn note_congestion(&mut self, worker: usize) {
        self.congested = self.congested.or(self.mailboxes[worker].is_congested().then_some(worker));
    }

    /// A worker that is woken may take the core, so all have their mail before that.
    fn post_all(&mut self) {
        self.addressed.retain(|&worker| {
            let must_wake = self.mailboxes[worker].put(&mut self.batches[worker]);
            self.congested =
                self.congested.or(self.mailboxes[worker].is_congested().then_some(worker));
            must_wake
        });
        self.addressed.drain(..).for_each(|worker| self.mailboxes[worker].wake());
    }
}
