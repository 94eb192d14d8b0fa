//! A publish for many recipients, while it waits for its turn.

use std::task::{Context, Poll, ready};

use keelmq_protocol::{Answer, PacketId};
use keelmq_storage::ids::SessionHandle;
use keelmq_storage::message::Message;

use super::publish::refuse;
use super::session::Session;
use crate::end::End;
use crate::publication::Publication;
use crate::time::Uptime;
use crate::worker::{Incoming, WidePublish, Worker};

/// Its recipients are chosen only when its turn has come.
pub(crate) struct Paced {
    turn: WidePublish,
    message: Message,
    answer: Option<Answer>,
    claim: Option<(SessionHandle, PacketId)>,
    survives_refusal: bool,
    /// When the client is within its rate limits again, if this publish has taken it past them.
    pub(crate) rate_limited_until: Option<Uptime>,
}

impl Paced {
    #[cold]
    pub(super) fn new(turn: WidePublish, incoming: &Incoming, survives_refusal: bool) -> Box<Self> {
        let Incoming { ref publication, answer, claim, .. } = *incoming;
        let message = publication.message().clone();
        Box::new(Self { turn, message, answer, claim, survives_refusal, rate_limited_until: None })
    }

    pub(super) fn poll(
        &mut self,
        session: &Session,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), End>> {
        let Self { ref mut turn, ref message, answer, claim, survives_refusal, .. } = *self;
        // As before any input: see `Connection::receive`.
        worker.handle_mail(worker.now);
        worker.clients.own(session.id).check_may_publish()?;
        ready!(turn.poll(session.id, worker, cx));
        let (from, topic, publication) = (session.id, message.topic(), Publication::of(message));
        let outcome = worker.publish(&Incoming { from, topic, publication, answer, claim });
        worker.end_turn();
        Poll::Ready(outcome.or_else(|why| refuse(session, worker, answer, why, survives_refusal)))
    }

    pub(super) fn bytes(&self) -> usize {
        self.message.as_stored().len()
    }
}
