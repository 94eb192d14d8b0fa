//! Sends a new subscription its retained messages, a page at a time as the client takes them.

use std::collections::VecDeque;

use foldhash::HashMap;
use keelmq_protocol::{Position, QoS, Reason};
use keelmq_storage::request::{Reply, Request, RetainedPage, RetainedQuery};
use keelmq_storage::session::{Change, RetainedBatch, RetainedCursor};

use super::{Connection, End, Session};
use crate::bridge::SESSION_PREFIX;
use crate::outbound::{Outbound, Publication};
use crate::worker::Worker;

/// The next page is read once the client's backlog is under this.
const LOW_WATER_BYTES: usize = 128 << 10;

/// Up to this many pages go before further input. A client that has gone is not noticed meanwhile.
const MAX_PAGES_IN_A_ROW: u8 = 16;

/// A read that takes this many of `cluster.failure_timeout` waits for a shard that is down. The client
/// is not read from meanwhile, and its next connection would wait for this one.
const READ_TIMEOUTS: u32 = 10;

/// The filters that are still owed retained messages: each once, in the order of subscribing.
#[derive(Default)]
pub struct Owed(Option<Box<Filters>>);

/// At least one.
#[derive(Default)]
struct Filters {
    order: VecDeque<Box<str>>,
    cursors: HashMap<Box<str>, RetainedCursor>,
    pages_since_input: u8,
    /// Since the last of them was added.
    is_flushed: bool,
}

impl Session {
    #[inline]
    pub(super) fn is_ready_for_retained(&self, outbound: &Outbound) -> bool {
        // A lease that has not reached the window yet is backlog too, though it lies on disk.
        self.retained.0.as_ref().is_some_and(|owed| owed.pages_since_input < MAX_PAGES_IN_A_ROW)
            && outbound.backlog_bytes() < LOW_WATER_BYTES.min(outbound.max_bytes() / 2)
            && (outbound.window.end() >= self.leased_until || outbound.window.is_empty())
    }
}

impl Connection {
    pub(super) async fn send_retained_page(&mut self) -> Result<(), End> {
        let Some((filter, cursor)) = self.session.retained.first() else { return Ok(()) };
        let Some(&terms) = self.session.subscriptions.get(&filter) else { return Ok(()) };
        let reader = self.session.stored();
        let can_lease = reader.is_some() && terms.can_queue();
        self.flush_retained().await?;
        let query = RetainedQuery { pattern: filter.clone(), cursor, reader };
        let RetainedPage { messages, next, read_at } = self.read_retained(query).await?;
        self.session.retained.advance_first(next.clone());

        let mut leased = Vec::new();
        // A bridge does not send back what it has brought.
        let own = Some(self.session.client_id.clone()).filter(|id| id.starts_with(SESSION_PREFIX));
        let own = own.as_deref().map(str::as_bytes);
        for message in messages.into_iter().filter(|it| Some(it.parts().publisher) != own) {
            let grant = terms.grant_retained(message.parts().qos);
            let mut worker = self.worker.borrow_mut();
            let outbound = &mut worker.clients.own(self.session.id).outbound;
            if !outbound.passes_acl(&Publication::of(&message)) {
                continue;
            }
            // A bridge sets aside what its upstream does not take.
            if own.is_none() && !outbound.passes_text_check(&message) {
                continue;
            }
            if can_lease && grant.qos > QoS::AtMostOnce {
                leased.push((message, grant));
            } else {
                outbound.send(&Publication::of(&message), &grant);
            }
        }
        if !can_lease || (leased.is_empty() && next.is_some()) {
            return Ok(());
        }
        if !leased.is_empty() {
            self.session.leased_until = Position(read_at.0 + leased.len() as u64);
        }
        let lease = RetainedBatch { filter, messages: leased, next, read_at };
        self.commit(|| Change::EnqueueRetained(Box::new(lease))).await
    }

    /// Waits for the updates from before the newest subscription, once.
    pub(super) async fn flush_retained(&mut self) -> Result<(), End> {
        if self.session.retained.take_flush() {
            let reader = self.session.stored();
            self.ask_in_time(|reply| Request::FlushRetained(reader, reply)).await?;
        }
        Ok(())
    }

    /// Leaves out the topics whose next value has reached the client while the page was read.
    async fn read_retained(&mut self, query: RetainedQuery) -> Result<RetainedPage, End> {
        let id = self.session.id;
        let first_of = (query.cursor == RetainedCursor::default()).then(|| query.pattern.clone());
        self.worker.borrow_mut().clients.own(id).outbound.watch_retained_updates();
        let mut page = self.ask_in_time(|reply| Request::ReadRetained(query.into(), reply)).await?;
        if !page.messages.is_empty() {
            // A worker may have submitted an update that is in the page, and not yet mailed it.
            drop(self.worker.borrow().node.routes.write());
            Worker::collect_mail(&self.worker);
        }
        if let Some(pattern) = first_of {
            page.messages.extend(self.worker.borrow().node.sys.matching(&pattern));
        }
        let updated = self.worker.borrow_mut().clients.own(id).outbound.take_retained_updates();
        page.messages.retain(|message| !updated.since(page.read_at, message.parts().topic));
        Ok(page)
    }

    /// Submits before a SUBACK can be written, and so ahead of any update that follows it.
    async fn ask_in_time<T>(
        &mut self,
        request: impl FnOnce(Reply<T>) -> Request,
    ) -> Result<T, End> {
        let answer = self.worker.borrow_mut().ask(request);
        self.worker.borrow_mut().submit_requests();
        let timeout = self.worker.borrow().config.cluster.as_ref().map(|it| it.failure_timeout);
        let Some(timeout) = timeout else { return Ok(self.wait(answer).await?) };
        let detail = "the retained messages wait for a shard that is unavailable";
        let answer = self.wait(tokio::time::timeout(READ_TIMEOUTS * timeout, answer)).await;
        Ok(answer.map_err(|_| End::dismissed(Reason::ServerBusy, detail))??)
    }
}

impl Owed {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn get(&self, filter: &str) -> Option<&RetainedCursor> {
        self.0.as_ref()?.cursors.get(filter)
    }

    pub fn set(&mut self, filter: &str, cursor: RetainedCursor) {
        let owed = self.0.get_or_insert_default();
        owed.is_flushed = false;
        if owed.cursors.insert(filter.into(), cursor).is_none() {
            owed.order.push_back(filter.into());
        }
    }

    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        let Some(owed) = &mut self.0 else { return };
        owed.order.retain(|filter| is_kept(filter));
        owed.cursors.retain(|filter, _| is_kept(filter));
        self.0.take_if(|owed| owed.order.is_empty());
    }

    /// The client's input has had its turn.
    #[inline]
    pub fn on_input(&mut self) {
        if let Some(owed) = &mut self.0 {
            owed.pages_since_input = 0;
        }
    }

    /// Whether a [`Request::FlushRetained`] has to come before the next page.
    fn take_flush(&mut self) -> bool {
        self.0.as_mut().is_some_and(|owed| !std::mem::replace(&mut owed.is_flushed, true))
    }

    fn first(&self) -> Option<(Box<str>, RetainedCursor)> {
        let owed = self.0.as_ref()?;
        let filter = owed.order.front()?;
        Some((filter.clone(), owed.cursors[filter].clone()))
    }

    /// `None` after the last page.
    fn advance_first(&mut self, next: Option<RetainedCursor>) {
        let Some(owed) = &mut self.0 else { return };
        let Some(filter) = owed.order.pop_front() else { return };
        owed.pages_since_input += 1;
        match next {
            Some(cursor) => {
                owed.cursors.insert(filter.clone(), cursor);
                owed.order.push_front(filter);
            }
            None if owed.order.is_empty() => self.0 = None,
            None => _ = owed.cursors.remove(&filter),
        }
    }
}
