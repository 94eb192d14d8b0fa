//! A bridge that holds its session and has no link: it prepares its queue, and then dials until an
//! upstream accepts it.

use std::io;
use std::ops::ControlFlow;
use std::task::{Context, Poll, ready};

use keelmq_protocol::Version;
use keelmq_storage::ids::ConnectionId;

use super::claim::{Claim, Held, LinkTerms};
use super::connect::{Accepted, Connector};
use super::filters::FilterUpdate;
use super::run::{Command, Run};
use crate::connection::Peer;
use crate::link;
use crate::signal::Watch;
use crate::time::Uptime;
use crate::wire::SendBuffer;
use crate::worker::Worker;

pub(super) struct Offline {
    claim: Claim,
    /// `None` until the claim is answered.
    held: Option<Held>,
    state: State,
}

enum State {
    Start,
    AwaitResend,
    AwaitFilters(FilterUpdate),
    AwaitRetry(Uptime),
    AwaitLease(Watch),
    AwaitUpstream(Box<Connector>),
}

impl Offline {
    pub(super) fn begin(run: &mut Run, worker: &mut Worker) -> Self {
        let (peer, upstream) = (Peer::unlimited(Version::V5), run.memory.upstream.take());
        let claim = Claim::begin(worker, &run.plan, peer, upstream, LinkTerms::default());
        Self { claim, held: None, state: State::Start }
    }

    /// Ready once an upstream has accepted the bridge. `None` if this node cannot go on, and no
    /// longer holds the session.
    pub(super) fn poll(
        &mut self,
        run: &mut Run,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) -> Poll<Option<(Held, Accepted)>> {
        let held = match &mut self.held {
            Some(held) => held,
            None => match ready!(self.claim.poll(worker, cx)) {
                Some(held) => self.held.insert(held),
                None => return Poll::Ready(None),
            },
        };
        let must_close = worker.clients.own(held.session.id).close_reason.is_some();
        if !must_close
            && run.interruption(worker, cx).is_none()
            && let Some(accepted) = ready!(self.state.poll(held, run, worker, cx))
        {
            return Poll::Ready(self.held.take().map(|held| (held, accepted)));
        }
        held.release(worker);
        Poll::Ready(None)
    }

    pub(super) fn wants_input(&self) -> bool {
        matches!(&self.state, State::AwaitUpstream(connector) if connector.wants_input())
    }

    pub(super) fn handle_input(&mut self, input: &mut &[u8]) -> ControlFlow<()> {
        let State::AwaitUpstream(connector) = &mut self.state else {
            return ControlFlow::Break(());
        };
        connector.handle_input(input)
    }

    pub(super) fn handle_error(&mut self, error: io::Error) {
        if let State::AwaitUpstream(connector) = &mut self.state {
            connector.handle_error(error);
        }
    }

    pub(super) fn handle_silence(&mut self, now: Uptime) -> bool {
        let State::AwaitUpstream(connector) = &mut self.state else { return false };
        connector.handle_silence(now)
    }

    pub(super) fn write(&mut self, mut write: impl FnMut(&mut SendBuffer) -> usize) -> bool {
        let State::AwaitUpstream(connector) = &mut self.state else { return false };
        connector.output().is_some_and(|buffer| write(buffer) > 0)
    }

    pub(super) fn deadline(&self) -> Option<Uptime> {
        match &self.state {
            State::AwaitRetry(until) => Some(*until),
            State::AwaitUpstream(connector) => connector.deadline(),
            State::Start | State::AwaitResend | State::AwaitFilters(_) | State::AwaitLease(_) => {
                None
            }
        }
    }

    pub(super) fn id(&self) -> ConnectionId {
        self.claim.id()
    }
}

impl State {
    /// `None` if the store cannot be reached.
    fn poll(
        &mut self,
        held: &mut Held,
        run: &mut Run,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Accepted>> {
        let now = worker.now.uptime;
        loop {
            *self = match self {
                Self::Start => start(held, run, worker),
                Self::AwaitResend => match run.outcome.take() {
                    None => return Poll::Pending,
                    Some(Err(_)) => return Poll::Ready(None),
                    Some(Ok(())) => {
                        Self::AwaitFilters(FilterUpdate::begin(held, worker, &run.plan))
                    }
                },
                Self::AwaitFilters(update) => {
                    if ready!(update.poll(held, worker, cx)).is_err() {
                        return Poll::Ready(None);
                    }
                    run.has_queue = true;
                    Self::AwaitRetry(now + run.memory.backoff.next(&run.plan, worker))
                }
                Self::AwaitRetry(until) if now < *until => return Poll::Pending,
                Self::AwaitRetry(_) => Self::AwaitLease(Watch::default()),
                Self::AwaitLease(watch) => {
                    ready!(worker.shared.service.poll_until(watch, cx, |it| it.is_leased(now)));
                    let (client_id, known) = (remote_client_id(held, run, worker), &held.upstream);
                    let is_same = known.as_ref().map(|it| it.client_id == client_id);
                    run.memory.remote.was_lost |= is_same == Some(false);
                    let has_session = is_same == Some(true);
                    let connector = Connector::begin(run, worker, client_id, has_session);
                    Self::AwaitUpstream(Box::new(connector))
                }
                Self::AwaitUpstream(connector) => match ready!(connector.poll(run, worker)) {
                    Ok(accepted) => return Poll::Ready(Some(accepted)),
                    Err(problem) => {
                        run.status.set_problem("cannot reach the upstream", problem);
                        Self::AwaitRetry(now + run.memory.backoff.next(&run.plan, worker))
                    }
                },
            };
        }
    }
}

fn start(held: &mut Held, run: &mut Run, worker: &mut Worker) -> State {
    run.show(link::State::Connecting, worker);
    if held.is_new {
        worker.publish_unanswered(held.session.id, &run.plan.state_message(false));
    }
    let is_stored = |filter: &str| held.subscriptions.iter().any(|it| *it.filter == *filter);
    run.has_queue |= run.plan.subscriptions().iter().all(|(filter, _)| is_stored(filter));
    if std::mem::replace(&mut run.memory.has_resent_renamed, true) {
        return State::AwaitFilters(FilterUpdate::begin(held, worker, &run.plan));
    }
    // The session has room for one will. If the last holder has crashed, this topic still says `1`.
    if let Some(topic) = run.plan.local_state_topic(&remote_client_id(held, run, worker)) {
        worker.publish_unanswered(held.session.id, &run.plan.state_message_on(&topic, false));
    }
    // An operator who corrects a mistake in `topics` then has nothing else to do. The dead letters
    // go behind what is queued, but ahead of the retained values of a new subscription.
    run.command(Command::ResendRenamed);
    State::AwaitResend
}

/// The id in the config, or else the one that the upstream already knows, or else a new one.
fn remote_client_id(held: &Held, run: &Run, worker: &Worker) -> String {
    let stored = held.upstream.as_ref().map(|upstream| &upstream.client_id);
    (run.plan.client_id.as_ref().or(stored).cloned())
        .unwrap_or_else(|| format!("{}.{}", worker.shared.name, run.plan.name))
}
