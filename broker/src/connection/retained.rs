//! Sends a new subscription its retained messages, a page at a time as the client takes them.

use keelmq_protocol::{Position, QoS};
use keelmq_storage::{Change, Lease, Request, RetainedCursor, RetainedPage, RetainedQuery};

use super::{Connection, End, Session};
use crate::outbound::{Outbound, Publication};

/// The next page is read once the client's backlog is under this.
const LOW_WATER_BYTES: usize = 128 << 10;

impl Session {
    #[inline]
    pub(super) fn is_ready_for_retained(&self, outbound: &Outbound) -> bool {
        // A lease that has not reached the window yet is backlog too, though it lies on disk.
        !self.retained.is_empty()
            && outbound.backlog_bytes() < LOW_WATER_BYTES.min(outbound.max_bytes() / 2)
            && (outbound.window.end() >= self.leased_until || outbound.window.is_empty())
    }
}

impl Connection {
    pub(super) async fn send_retained_page(&mut self) -> Result<(), End> {
        let Some((filter, cursor)) = self.session.retained.pop_front() else { return Ok(()) };
        let Some(&terms) = self.session.subscriptions.get(&filter) else { return Ok(()) };
        let reader = self.session.stored().filter(|_| terms.options.qos > QoS::AtMostOnce);
        let query = RetainedQuery { pattern: filter.clone(), cursor, reader };
        let RetainedPage { messages, next, read_at } = self.read_retained(query).await?;
        match &next {
            Some(cursor) => self.session.retained.push_front((filter.clone(), cursor.clone())),
            None if self.session.retained.is_empty() => self.session.retained.shrink_to_fit(),
            None => {}
        }

        let mut leased = Vec::new();
        for message in messages {
            let grant = terms.grant_retained(message.parts().qos);
            let mut worker = self.worker.borrow_mut();
            let outbound = &mut worker.clients.own(self.session.id).outbound;
            if !outbound.passes_acl(&Publication::of(&message)) {
                continue;
            }
            if reader.is_some() && grant.qos > QoS::AtMostOnce {
                leased.push((message, grant));
            } else {
                outbound.send(&Publication::of(&message), &grant);
            }
        }
        if reader.is_none() || (leased.is_empty() && next.is_some()) {
            return Ok(());
        }
        if !leased.is_empty() {
            self.session.leased_until = Position(read_at.0 + leased.len() as u64);
        }
        let lease = Lease { filter, messages: leased, next, read_at };
        self.commit(|| Change::Lease(Box::new(lease))).await
    }

    /// Leaves out the topics whose next value has reached the client while the page was read.
    async fn read_retained(&mut self, query: RetainedQuery) -> Result<RetainedPage, End> {
        let id = self.session.id;
        let first_of = (query.cursor == RetainedCursor::default()).then(|| query.pattern.clone());
        self.worker.borrow_mut().clients.own(id).outbound.watch_retained_updates();
        let page =
            self.worker.borrow_mut().ask(|reply| Request::ReadRetained(Box::new(query), reply));
        let mut page = self.wait(page).await?;
        if let Some(pattern) = first_of {
            page.messages.extend(self.worker.borrow().node.sys.matching(&pattern));
        }
        let updated = self.worker.borrow_mut().clients.own(id).outbound.take_retained_updates();
        page.messages.retain(|message| !updated.contains(message.parts().topic));
        Ok(page)
    }
}
