//! Sends a message to the connections that get it directly, on this worker and on the others.

use keelmq_protocol::Grant;
use keelmq_storage::ids::ConnectionId;

use super::clients::Clients;
use crate::publication::Publication;
use crate::routes::Recipients;
use crate::shared::{Mail, MailSender, Shared};
use crate::time::Now;

/// A connection that has made copies of this weight lets their recipients write before it goes on.
const MAX_BURST_BYTES: usize = 16 << 20;

pub(super) struct FanOut {
    /// Those of the message that is being published.
    pub(super) recipients: Recipients,
    worker: usize,
    mail: MailSender,
    /// The weight of the copies that have been made in this turn.
    burst_bytes: usize,
}

impl FanOut {
    pub(super) fn new(worker: usize, shared: &Shared) -> Self {
        let mail = MailSender::new(shared.mailboxes.clone());
        Self { recipients: Recipients::default(), worker, mail, burst_bytes: 0 }
    }

    /// Sends to [`Self::recipients`].
    #[inline]
    pub(super) fn send(&mut self, clients: &mut Clients, message: &Publication<'_>, now: &Now) {
        let recipients = std::mem::take(&mut self.recipients.list);
        self.send_to(&recipients, clients, message, now);
        self.recipients.list = recipients;
    }

    /// Takes [`Self::recipients`], to send to them later. If the worker of one is far behind, the
    /// publisher waits for it as if they had been sent to.
    pub(super) fn hold(&mut self) -> Vec<(ConnectionId, Grant)> {
        let workers = self.recipients.list.iter().map(|(to, _)| to.worker());
        workers.filter(|it| *it != self.worker).for_each(|it| self.mail.note_congestion(it));
        self.recipients.list.drain(..).collect()
    }

    /// Posts the copies for other workers that have been made so far.
    #[inline]
    pub(super) fn post_copies(&mut self) {
        self.mail.post_early();
    }

    #[inline]
    pub(super) fn send_to(
        &mut self,
        recipients: &[(ConnectionId, Grant)],
        clients: &mut Clients,
        publication: &Publication<'_>,
        now: &Now,
    ) {
        let weight = publication.weight();
        self.burst_bytes = self.burst_bytes.saturating_add(weight.saturating_mul(recipients.len()));
        for (to, grant) in recipients {
            if to.worker() == self.worker {
                clients.offer(*to, publication, grant, now);
            } else {
                let mail = Mail::Publish(*to, publication.message().clone(), grant.clone());
                self.mail.add(*to, mail, weight);
            }
        }
    }

    #[inline]
    pub(super) fn is_turn_over(&self) -> bool {
        self.burst_bytes > MAX_BURST_BYTES
    }

    #[inline]
    pub(super) fn end_turn(&mut self) -> Option<usize> {
        self.burst_bytes = 0;
        self.mail.post()
    }
}
