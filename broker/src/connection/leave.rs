//! Ends a connection: lets go of its session, makes way for its successor, and says why.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use keelmq_protocol::{self as protocol, Packet, Reason, Version};
use keelmq_storage::request::Request;
use keelmq_storage::session::{Change, Disconnect};

use super::{Connection, End, Errand, Session};
use crate::outbound::Encoder;
use crate::worker::{DRAINING, Worker};

/// How many more buffers are read from a connection that is closed through no fault of its own.
const LAST_READS: usize = 16;

/// How long a client that is sent to another node has for its last acknowledgements.
pub const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);

impl Connection {
    pub(super) async fn leave(mut self, mut end: End) {
        if matches!(&end, End::Dismissed(_, detail) if detail == DRAINING.detail) {
            let finished = tokio::time::timeout(HANDOVER_TIMEOUT, self.finish_deliveries()).await;
            end = finished.ok().and_then(Result::err).unwrap_or(end);
        }
        if let End::Dismissed(Reason::SessionTakenOver | Reason::ServerShuttingDown, _) = end {
            end = self.read_last_words().await.unwrap_or(end);
        }
        end.log(Some(&self.session.client_id), self.socket.peer);
        let mut encoder = self.let_go(&end).await;
        match &end {
            End::Lost(_) => {}
            End::Dismissed(reason, detail) if encoder.version == Version::V5 => {
                let (reason, reason_string) = (*reason, Some(&**detail));
                let farewell = protocol::Disconnect { reason, reason_string, ..Default::default() };
                encoder.packet(&Packet::Disconnect(farewell));
            }
            End::Dismissed(..) | End::Goodbye { .. } => {}
        }
        self.socket.close(encoder.buffer).await;
    }

    /// Gives up the routes and the session. Returns what has yet to be written.
    pub(super) async fn let_go(&mut self, end: &End) -> Encoder {
        let filters = self.session.subscriptions.keys().map(|filter| (&**filter, None));
        self.session.route(&self.worker.borrow(), filters);
        if !self.session.subscriptions.is_empty() {
            drop(self.worker.borrow_mut().announce_routes());
        }
        if self.session.link.is_none() {
            self.report_departure(end);
        }
        // What it has published is acknowledged, and counts against it, until it is stored.
        let Session { id, will_may_overtake, .. } = self.session;
        self.wait_until(|worker| {
            let client = worker.clients.own(id);
            client.inbound.owed() == 0
                && !(will_may_overtake && client.storing_bytes > 0)
                && !worker.is_waiting_for_disk(id)
        })
        .await;

        self.session.vacate(&mut self.worker.borrow_mut(), end)
    }

    /// Serves the client until it has acknowledged what it was sent, so that the next node repeats
    /// nothing.
    pub(super) async fn finish_deliveries(&mut self) -> Result<(), End> {
        let (id, worker) = (self.session.id, self.worker.clone());
        worker.borrow_mut().clients.own(id).outbound.close();
        worker.borrow_mut().clients.own(id).dismissal.take_if(|why| *why == DRAINING);
        let is_done = || worker.borrow_mut().clients.own(id).outbound.window.in_flight() == 0;
        loop {
            let next = poll_fn(|cx| match self.poll(cx) {
                Poll::Pending | Poll::Ready(Ok(_)) if is_done() => Poll::Ready(None),
                other => other.map(Some),
            });
            let Some(errand) = next.await else { return Ok(()) };
            self.run(errand?).await?;
        }
    }

    /// A client that says DISCONNECT and connects again at once may be heard in the other order.
    /// Its acknowledgements and its DISCONNECT still count.
    async fn read_last_words(&mut self) -> Option<End> {
        for _ in 0..LAST_READS {
            // This lets the runtime learn which sockets are readable.
            tokio::task::yield_now().await;
            match poll_fn(|cx| Poll::Ready(self.poll_input(cx))).await {
                Poll::Ready(Ok(Errand::Subscribe(_) | Errand::Unsubscribe(_))) => {}
                Poll::Ready(Ok(errand)) => self.run(errand).await.ok()?,
                Poll::Ready(Err(end)) => return matches!(end, End::Goodbye { .. }).then_some(end),
                Poll::Pending => break,
            }
        }
        None
    }
}

impl Session {
    /// Hands the session back to the store, ahead of anything that the next connection asks.
    pub(super) fn vacate(&self, worker: &mut Worker, end: &End) -> Encoder {
        self.report_progress(worker);
        if let Some(handle) = self.handle {
            let unsent_from = worker.clients.own(self.id).outbound.unsent_from();
            let disconnect = match *end {
                End::Goodbye { discard_will, expiry_secs } => {
                    Disconnect { expiry_secs, discard_will, unsent_from }
                }
                _ => Disconnect { unsent_from, ..Disconnect::default() },
            };
            drop(
                worker.ask(|reply| Request::Change(handle, Change::Disconnect(disconnect), reply)),
            );
        }
        worker.submit_requests();
        worker.node.registry.release(&self.client_id, self.id);
        worker.clients.remove(self.id).encoder
    }
}
