//! From dialling an upstream to its CONNACK. Each URL is tried in turn.
//!
//! The bridge gives up its session or its will only when no URL has accepted them. So a dead upstream
//! behind a proxy, which hangs up on every offer, does not keep the bridge from its fallback for long.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use keelmq_protocol::{Connect, MAX_PACKET_SIZE, Packet, Reason, Will};

use super::negotiation::{Failure, Negotiation};
use super::run::{Command, Run};
use crate::end::End;
use crate::link::{Agreement, Dialect, Offer, quote};
use crate::time::Uptime;
use crate::wire::{Encoder, SendBuffer, next_frame};
use crate::worker::Worker;

const MAX_CONNACK_BYTES: usize = 1 << 20;

/// The least time from one CONNECT to the next. AWS IoT Core allows a client one in a second.
const CONNECT_GAP: Duration = Duration::from_secs(1);

pub(super) struct Connector {
    identity: RemoteIdentity,
    /// Those that may be made, the best first.
    offers: Vec<Offer>,
    /// The index of the URL that is being tried.
    url: usize,
    negotiation: Negotiation,
    /// The URLs that may accept a poorer offer than they have been made.
    revisits: VecDeque<usize>,
    /// What went wrong with each URL the first time.
    problems: Vec<String>,
    /// For the attempt that is under way.
    deadline: Uptime,
    state: State,
}

/// What the bridge says of itself to the upstream.
#[derive(Clone)]
pub(super) struct RemoteIdentity {
    pub(super) client_id: String,
    pub(super) broker_id: Option<Arc<str>>,
    /// Where it tells the upstream whether the link is up.
    state_topic: Option<String>,
}

pub(super) struct Accepted {
    pub(super) identity: RemoteIdentity,
    pub(super) agreement: Agreement,
}

enum State {
    /// Until the deadline, so that it does not connect too often.
    AwaitTurn,
    AwaitStream,
    AwaitConnAck(Attempt),
    AwaitClose,
}

/// A CONNECT that has been sent.
struct Attempt {
    output: SendBuffer,
    sent_at: Uptime,
    answer: Option<Result<Vec<u8>, End>>,
    /// Set when there is nothing to read after the deadline.
    is_overdue: bool,
    /// What the bridge knew before. If the answer is lost, so is the news that the upstream has made
    /// a new session, and the bridge can no longer be certain of its subscriptions.
    subscribed_at: Option<usize>,
    was_dialect_in_doubt: bool,
}

impl Connector {
    /// `has_session` if the upstream has kept one under this `client_id` before.
    pub(super) fn begin(
        run: &mut Run,
        worker: &Worker,
        client_id: String,
        has_session: bool,
    ) -> Self {
        let state_topic = run.plan.remote_state_topic(&client_id);
        let offers = Offer::all(&run.plan, state_topic.is_some(), has_session);
        let broker_id = worker.shared.service.broker_id();
        let mut connector = Self {
            identity: RemoteIdentity { client_id, broker_id, state_topic },
            negotiation: Negotiation::new(first_offers(&offers, 0, run, worker)),
            revisits: VecDeque::new(),
            offers,
            url: 0,
            problems: Vec::new(),
            deadline: Uptime::ZERO,
            state: State::AwaitStream,
        };
        connector.dial(run, worker);
        connector
    }

    /// The error says what went wrong with each URL.
    pub(super) fn poll(
        &mut self,
        run: &mut Run,
        worker: &Worker,
    ) -> Poll<Result<Accepted, String>> {
        loop {
            let failure = match self.poll_attempt(run, worker) {
                Poll::Pending => return Poll::Pending,
                Poll::Ready(Ok(agreement)) if self.negotiation.is_in_doubt() => {
                    let mut encoder = Encoder::new(agreement.dialect.version(), MAX_PACKET_SIZE, 0);
                    encoder.packet(&Packet::Disconnect(Default::default()));
                    run.command(Command::CloseAndReport(encoder.buffer));
                    self.state = State::AwaitClose;
                    continue;
                }
                Poll::Ready(Ok(agreement)) => {
                    let offer = self.negotiation.offer();
                    run.memory.habits(self.url).on_accepted(offer, worker.now.uptime);
                    return Poll::Ready(Ok(Accepted {
                        identity: self.identity.clone(),
                        agreement,
                    }));
                }
                Poll::Ready(Err(failure)) => failure,
            };
            if let Some(problem) = self.negotiation.on_failure(failure)
                && !self.move_on(&problem, run, worker)
            {
                run.command(Command::Abort);
                return Poll::Ready(Err(self.problems.join("; ")));
            }
            self.dial(run, worker);
        }
    }

    /// Gives the current URL up. Returns whether there is another to try.
    fn move_on(&mut self, problem: &str, run: &mut Run, worker: &Worker) -> bool {
        run.memory.habits(self.url).forget_offer();
        let urls = &run.plan.urls;
        if self.problems.len() < urls.len() {
            self.problems.push(format!("{}: {problem}", urls[self.url]));
            let has_poorer = self.offers.iter().any(|it| !it.has_terms_of(self.offers[0]));
            if urls.len() > 1 && has_poorer && self.negotiation.is_exhausted() {
                self.revisits.push_back(self.url);
            }
        }
        let offers = if self.problems.len() < urls.len() {
            self.url += 1;
            first_offers(&self.offers, self.url, run, worker)
        } else {
            let Some(url) = self.revisits.pop_front() else { return false };
            self.url = url;
            self.offers.clone()
        };
        self.negotiation = Negotiation::new(offers);
        true
    }

    pub(super) fn wants_input(&self) -> bool {
        matches!(self.state, State::AwaitConnAck(_))
    }

    pub(super) fn handle_input(&mut self, input: &mut &[u8]) -> ControlFlow<()> {
        if let State::AwaitConnAck(attempt) = &mut self.state {
            let frame = next_frame(input, MAX_CONNACK_BYTES).map(|frame| frame.map(Vec::from));
            attempt.answer = frame.transpose();
            if attempt.answer.is_none() {
                return ControlFlow::Continue(());
            }
        }
        ControlFlow::Break(())
    }

    pub(super) fn handle_error(&mut self, error: io::Error) {
        if let State::AwaitConnAck(attempt) = &mut self.state {
            attempt.answer = Some(Err(error.into()));
        }
    }

    /// Returns whether the CONNACK is overdue. If this process has stalled, one that came in time
    /// may still be unread, so the deadline counts only here.
    pub(super) fn handle_silence(&mut self, now: Uptime) -> bool {
        let State::AwaitConnAck(attempt) = &mut self.state else { return false };
        self.deadline <= now && !std::mem::replace(&mut attempt.is_overdue, true)
    }

    pub(super) fn output(&mut self) -> Option<&mut SendBuffer> {
        let State::AwaitConnAck(attempt) = &mut self.state else { return None };
        Some(&mut attempt.output)
    }

    pub(super) fn deadline(&self) -> Option<Uptime> {
        (!matches!(self.state, State::AwaitClose)).then_some(self.deadline)
    }

    /// A shorter `min_retry_delay` shortens the gap, except in the round that decides what the
    /// bridge does without.
    fn dial(&mut self, run: &mut Run, worker: &Worker) {
        let is_decisive = self.negotiation.is_second_round;
        let gap = if is_decisive { CONNECT_GAP } else { CONNECT_GAP.min(run.plan.min_retry_delay) };
        let turn = run.memory.answered_at.map(|at| at + gap);
        if let Some(turn) = turn.filter(|turn| worker.now.uptime < *turn) {
            (self.state, self.deadline) = (State::AwaitTurn, turn);
            return run.command(Command::Abort);
        }
        run.command(Command::Dial(self.url));
        self.deadline = worker.now.uptime + run.plan.answer_timeout();
        self.state = State::AwaitStream;
    }

    fn poll_attempt(&mut self, run: &mut Run, worker: &Worker) -> Poll<Result<Agreement, Failure>> {
        match (&mut self.state, run.outcome.take()) {
            (State::AwaitStream, Some(Err(problem))) => {
                return Poll::Ready(Err(Failure::Other(problem)));
            }
            (State::AwaitStream, Some(Ok(()))) => self.state = self.send_connect(run, worker),
            (State::AwaitTurn, _) if self.deadline <= worker.now.uptime => self.dial(run, worker),
            (State::AwaitClose, Some(_)) => {
                self.negotiation.begin_second_round();
                self.dial(run, worker);
            }
            (State::AwaitConnAck(attempt), _) => {
                if let Some(answer) = attempt.answer.take() {
                    run.memory.answered_at = Some(worker.now.uptime);
                    let negotiation = &self.negotiation;
                    return Poll::Ready(attempt.conclude(
                        answer,
                        self.url,
                        negotiation,
                        run,
                        worker,
                    ));
                }
                if !attempt.is_overdue {
                    return Poll::Pending;
                }
            }
            (State::AwaitStream | State::AwaitClose, None) | (State::AwaitTurn, _) => {}
        }
        if self.deadline().is_none_or(|deadline| worker.now.uptime < deadline) {
            return Poll::Pending;
        }
        let secs = run.plan.answer_timeout().as_secs();
        Poll::Ready(Err(Failure::Other(format!("no answer within {secs} s"))))
    }

    fn send_connect(&self, run: &mut Run, worker: &Worker) -> State {
        let mut offer @ Offer { dialect, .. } = self.negotiation.offer();
        let habits = run.memory.habits(self.url);
        offer.will.take_if(|_| !habits.takes_state());
        offer.will.iter_mut().for_each(|will| will.retain &= habits.retains_state());
        let mut encoder = Encoder::new(dialect.version(), MAX_PACKET_SIZE, 0);
        encoder.packet(&Packet::Connect(Box::new(self.connect_packet(offer, run, worker))));
        let remote = &mut run.memory.remote;
        let was_dialect_in_doubt = remote.unanswered.contains(&dialect);
        remote.unanswered.extend((!was_dialect_in_doubt).then_some(dialect));
        State::AwaitConnAck(Attempt {
            output: encoder.buffer,
            sent_at: worker.now.uptime,
            answer: None,
            is_overdue: false,
            subscribed_at: remote.subscribed_at.take(),
            was_dialect_in_doubt,
        })
    }

    fn connect_packet<'a>(
        &'a self,
        Offer { dialect, has_broker_id, will, is_clean }: Offer,
        run: &'a Run,
        worker: &Worker,
    ) -> Connect<'a> {
        let (plan, limits) = (&run.plan, &worker.settings);
        let will = self.identity.state_topic.as_deref().zip(will).map(|(topic, flags)| Will {
            topic,
            payload: b"0",
            qos: flags.qos,
            retain: flags.retain,
            ..Will::default()
        });
        Connect {
            version: dialect.version(),
            bridge: dialect == Dialect::V311Bridge,
            clean_start: is_clean,
            keep_alive_secs: plan.keep_alive_secs,
            client_id: &self.identity.client_id,
            will,
            username: plan.username.as_deref(),
            password: plan.password.as_deref().map(str::as_bytes),
            session_expiry_secs: (!is_clean).then_some(u32::MAX),
            receive_maximum: Some(limits.receive_maximum),
            // Otherwise an upstream could have this broker hold packets of up to 256 MiB.
            maximum_packet_size: Some(limits.max_packet_size),
            topic_alias_maximum: Some(limits.max_topic_aliases).filter(|&max| max > 0),
            broker_id: self.identity.broker_id.as_deref().filter(|_| has_broker_id),
            ..Connect::default()
        }
    }
}

/// Those of `all` that a URL is made before the next URL is tried.
fn first_offers(all: &[Offer], url: usize, run: &mut Run, worker: &Worker) -> Vec<Offer> {
    if let Some(known) = run.memory.habits(url).known_offer(worker.now.uptime) {
        return vec![known];
    }
    all.iter().copied().filter(|it| run.plan.urls.len() == 1 || it.has_terms_of(all[0])).collect()
}

impl Attempt {
    fn conclude(
        &self,
        answer: Result<Vec<u8>, End>,
        url: usize,
        negotiation: &Negotiation,
        run: &mut Run,
        worker: &Worker,
    ) -> Result<Agreement, Failure> {
        let offer = negotiation.offer();
        let frame = answer.map_err(|end| match end {
            End::Lost(error) if error.kind() == ErrorKind::InvalidData => {
                Failure::Other(error.to_string())
            }
            End::Lost(_) => Failure::HungUp("it has closed the connection".into()),
            _ => Failure::HungUp("its answer is not MQTT".into()),
        })?;
        let Ok(Packet::ConnAck(connack)) = Packet::decode(&frame, offer.dialect.version()) else {
            return Err(Failure::HungUp("its answer is not a valid CONNACK".into()));
        };
        let (remote, is_new) =
            (&mut run.memory.remote, !connack.reason.is_error() && !connack.session_present);
        remote.unanswered.pop_if(|_| !self.was_dialect_in_doubt);
        remote.was_lost |= is_new;
        remote.subscribed_at = self.subscribed_at.filter(|_| !is_new);
        let round_trip = worker.now.uptime.saturating_sub(self.sent_at);
        let problem = match connack.reason {
            Reason::Success => {
                let habits = run.memory.habits(url);
                habits.refuses_retain |= negotiation.refuses_retain;
                return Ok(Agreement::new(&run.plan, url, offer, habits, &connack, round_trip));
            }
            Reason::UnsupportedProtocolVersion => {
                "it refuses the version (protocol_version)".into()
            }
            reason => format!("refused: {}", quote(reason, connack.reason_string)),
        };
        Err(Failure::Refused(connack.reason, problem))
    }
}
