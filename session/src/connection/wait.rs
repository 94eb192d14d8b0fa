//! What a connection can wait for before it reads on.

use std::task::{Context, Poll};

use super::retained::PageRead;
use super::session::Session;
use super::subscribe::{Subscribing, Unsubscribing};
use super::waiting_publish::WaitingPublish;
use crate::budget::Usage;
use crate::end::End;
use crate::shared::Mail;
use crate::signal::Watch;
use crate::time::Uptime;
use crate::worker::{Pending, Worker};

/// Why a connection stops before its next packet.
pub(crate) enum Pause {
    /// The other connections are due a turn.
    Yield,
    For(Box<Wait>),
}

pub(crate) enum Wait {
    /// For the store to commit enough of its publishes.
    Store,
    /// For this node to have its lease again.
    Lease(Watch),
    /// For another worker to work off its mail.
    CatchUp(Pending<()>),
    /// For the time at which it is within its rate limits again.
    RateLimit(Uptime),
    Publish(Box<WaitingPublish>),
    Subscribe(Subscribing),
    Unsubscribe(Unsubscribing),
    Retained(PageRead),
}

impl Wait {
    pub(super) fn catch_up(behind: usize, worker: &Worker) -> Self {
        let (_done, caught_up) = Pending::channel();
        worker.shared.mailboxes[behind].send(Mail::CatchUp { _done });
        Self::CatchUp(caught_up)
    }

    /// A clean session subscribes without really waiting, so a flood of SUBSCRIBEs would otherwise
    /// keep the worker from its other connections.
    pub(super) fn yields_first(&self) -> bool {
        matches!(self, Self::Subscribe(_) | Self::Unsubscribe(_))
    }

    pub(super) fn poll(
        &mut self,
        session: &mut Session,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), End>> {
        let is_closing = worker.clients.own(session.id).close_reason.is_some();
        let now = worker.now.uptime;
        let is_over = match self {
            Self::Store => !worker.is_waiting_for_store(session.id),
            Self::Lease(watch) => {
                let service = &worker.shared.service;
                is_closing || service.poll_until(watch, cx, |it| it.is_leased(now)).is_ready()
            }
            Self::CatchUp(caught_up) => caught_up.poll(cx).is_ready(),
            Self::RateLimit(until) => is_closing || *until <= now,
            Self::Publish(waiting) => return waiting.poll(session, worker, cx),
            Self::Subscribe(subscribing) => return subscribing.poll(session, worker, cx),
            Self::Unsubscribe(unsubscribing) => return unsubscribing.poll(session, worker, cx),
            Self::Retained(page) => return page.poll(session, worker, cx),
        };
        if is_over { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    /// Whether a shard that is down, or a disk that hangs, could make it last. The others end by
    /// themselves.
    pub(super) fn is_for_store(&self) -> bool {
        match self {
            Self::Store | Self::Publish(_) | Self::Retained(_) => true,
            Self::Subscribe(_) | Self::Unsubscribe(_) => true,
            Self::Lease(_) | Self::CatchUp(_) | Self::RateLimit(_) => false,
        }
    }

    /// Whether it has a packet that counts, even if the peer hangs up meanwhile.
    pub(super) fn has_publish(&self) -> bool {
        matches!(self, Self::Publish(_))
    }

    pub(super) fn usage(&self) -> Usage {
        Usage::holding(match self {
            Self::Publish(waiting) => waiting.bytes(),
            Self::Subscribe(subscribing) => subscribing.bytes(),
            Self::Unsubscribe(unsubscribing) => unsubscribing.bytes(),
            _ => 0,
        })
    }
}

impl From<Wait> for Pause {
    #[cold]
    fn from(wait: Wait) -> Self {
        Self::For(Box::new(wait))
    }
}
