//! How a link begins when the head of its queue may be a poison message. `link::poison_message`
//! explains the search, and weighs what each link has shown.
//!
//! The delay between two tries passes on the link, so that incoming messages flow meanwhile.

use std::task::{Context, Poll};
use std::time::Duration;

use keelmq_protocol::Position;
use keelmq_storage::admin::SessionReport;
use keelmq_storage::request::Request;
use keelmq_storage::session::Change;

use super::backoff::Backoff;
use crate::connection::Session;
use crate::link::{Link, PoisonDetector, quiet_time};
use crate::time::Uptime;
use crate::worker::{Pending, Worker};

/// How long the messages that the store has handed out may take to reach the connection.
const LOOK_AHEAD_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Probing {
    suspect: Position,
    /// The retry delay for this try.
    delay: Duration,
    state: State,
}

enum State {
    /// The store hands out more of the queue than the window, to choose a probe from.
    AwaitLookAhead(Pending<()>),
    /// For how many messages that is.
    AwaitCount(Pending<Option<SessionReport>>),
    /// For them to arrive. One that has ended since is in the count too, so there is a deadline.
    AwaitMessages {
        count: u64,
        deadline: Uptime,
    },
    /// For a message that can serve as a probe.
    AwaitCandidate {
        deadline: Uptime,
    },
    AwaitProbe(Position),
    /// For the link to stay up long enough that a hang-up can be blamed on the suspect.
    AwaitQuiet {
        until: Uptime,
    },
    /// For this many messages to be acknowledged. The window doubles step by step, since the poison
    /// message may be any of those that were in flight with the suspect.
    AwaitWindow(u16),
}

/// What the link is to do next.
pub(super) enum Progress {
    Waiting,
    SendSuspect,
    /// All so far has been acknowledged. A window of `u16::MAX` ends the probing.
    Widen(u16),
}

impl Probing {
    pub(super) fn begin(
        suspect: Position,
        link: &Link,
        session: &Session,
        detector: &PoisonDetector,
        worker: &mut Worker,
    ) -> Self {
        let delay = Backoff::after(detector.failures()).next(&link.plan, worker);
        let state = match session.handle.filter(|_| detector.needs_probe()) {
            Some(handle) => {
                let look_ahead = |reply| Request::Change(handle, Change::LookAhead, reply);
                State::AwaitLookAhead(worker.requests.ask(look_ahead))
            }
            None => State::quiet_from(worker.now.uptime + delay, link),
        };
        Self { suspect, delay, state }
    }

    pub(super) fn poll(
        &mut self,
        link: &Link,
        session: &Session,
        detector: &PoisonDetector,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) -> Progress {
        let (outbound, now) = (&mut worker.clients.own(session.id).outbound, worker.now.uptime);
        let await_candidate = || State::AwaitCandidate { deadline: now + self.delay };
        loop {
            self.state = match &mut self.state {
                State::AwaitLookAhead(done) => match done.poll(cx) {
                    Poll::Pending => return Progress::Waiting,
                    Poll::Ready(Err(_)) => await_candidate(),
                    Poll::Ready(Ok(())) => {
                        let read =
                            |reply| Request::ReadSession(session.client_id.to_string(), reply);
                        State::AwaitCount(worker.requests.ask(read))
                    }
                },
                State::AwaitCount(report) => match report.poll(cx) {
                    Poll::Pending => return Progress::Waiting,
                    Poll::Ready(Ok(Some(SessionReport { inflight: count, .. }))) => {
                        State::AwaitMessages { count, deadline: now + LOOK_AHEAD_TIMEOUT }
                    }
                    Poll::Ready(_) => await_candidate(),
                },
                State::AwaitMessages { count, deadline } => {
                    if (outbound.window.len() as u64) < *count && now < *deadline {
                        return Progress::Waiting;
                    }
                    await_candidate()
                }
                State::AwaitCandidate { deadline } => {
                    let waiting =
                        outbound.window.waiting().map(|(at, stage, it)| (at, stage, &it.0));
                    match detector.choose_probe(waiting, now) {
                        None if now < *deadline => return Progress::Waiting,
                        None => State::quiet_from(now, link),
                        Some(probe) => {
                            let position = probe.position;
                            link.probe.replace(Some(probe));
                            outbound.send_out_of_turn(position, &worker.now);
                            State::AwaitProbe(position)
                        }
                    }
                }
                State::AwaitProbe(at) if outbound.is_in_flight(*at) => return Progress::Waiting,
                State::AwaitProbe(_) => State::quiet_from(now, link),
                State::AwaitQuiet { until } if now < *until => return Progress::Waiting,
                State::AwaitQuiet { .. } => {
                    self.state = State::AwaitWindow(1);
                    return Progress::SendSuspect;
                }
                State::AwaitWindow(window) => {
                    if outbound.window.start().0 < self.suspect.0 + u64::from(*window) {
                        return Progress::Waiting;
                    }
                    let doubled = window.checked_mul(2).filter(|it| *it <= link.agreement.window);
                    *window = doubled.unwrap_or(u16::MAX);
                    return Progress::Widen(*window);
                }
            };
        }
    }

    pub(super) fn deadline(&self) -> Option<Uptime> {
        match self.state {
            State::AwaitMessages { deadline, .. } | State::AwaitCandidate { deadline } => {
                Some(deadline)
            }
            State::AwaitQuiet { until } => Some(until),
            _ => None,
        }
    }
}

impl State {
    fn quiet_from(start: Uptime, link: &Link) -> Self {
        Self::AwaitQuiet { until: start + quiet_time(link.agreement.round_trip) }
    }
}
