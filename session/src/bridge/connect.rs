//! From dialling an upstream to its CONNACK. Each URL is tried once, in each dialect, the best first.

use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Poll;

use keelmq_protocol::{Connect, MAX_PACKET_SIZE, Packet, QoS, Reason, Will};

use super::run::{Command, Run};
use crate::end::End;
use crate::link::{Agreement, Dialect, quote};
use crate::time::Uptime;
use crate::wire::{Encoder, SendBuffer, next_frame};
use crate::worker::Worker;

const MAX_CONNACK_BYTES: usize = 1 << 20;

pub(super) struct Connector {
    identity: RemoteIdentity,
    negotiation: Negotiation,
    /// What went wrong with each of the earlier URLs.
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
    pub(super) state_topic: Option<String>,
}

pub(super) struct Accepted {
    pub(super) identity: RemoteIdentity,
    pub(super) agreement: Agreement,
}

/// The attempts at one URL.
#[derive(Default)]
struct Negotiation {
    url: usize,
    /// An index into the dialects that the plan allows.
    dialect: usize,
    /// How the upstream has hung up on a better dialect, if it has.
    hang_up: Option<String>,
    is_second_round: bool,
}

enum State {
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

enum Failure {
    /// The upstream says that it does not speak the dialect.
    Unsupported,
    /// It may mean the same by hanging up, or the network may have failed.
    HungUp(String),
    Other(String),
}

impl Connector {
    pub(super) fn begin(run: &mut Run, worker: &Worker, client_id: String) -> Self {
        let state_topic = run.plan.remote_state_topic(&client_id);
        let mut connector = Self {
            identity: RemoteIdentity {
                client_id,
                broker_id: worker.shared.service.broker_id(),
                state_topic,
            },
            negotiation: Negotiation::default(),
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
                // The hang-up on a better dialect may have been the network's fault. MQTT 3.1.1
                // loses properties, so the bridge settles for it only in a second round.
                Poll::Ready(Ok(agreement)) if self.negotiation.is_in_doubt() => {
                    let mut encoder = Encoder::new(agreement.dialect.version(), MAX_PACKET_SIZE, 0);
                    encoder.packet(&Packet::Disconnect(Default::default()));
                    run.command(Command::CloseAndReport(encoder.buffer));
                    self.state = State::AwaitClose;
                    continue;
                }
                Poll::Ready(Ok(agreement)) => {
                    return Poll::Ready(Ok(Accepted {
                        identity: self.identity.clone(),
                        agreement,
                    }));
                }
                Poll::Ready(Err(failure)) => failure,
            };
            if let Some(problem) = self.negotiation.on_failure(failure, run) {
                let url = self.negotiation.url;
                self.problems.push(format!("{}: {problem}", run.plan.urls[url]));
                self.negotiation = Negotiation { url: url + 1, ..Negotiation::default() };
                if url + 1 == run.plan.urls.len() {
                    run.command(Command::Abort);
                    return Poll::Ready(Err(self.problems.join("; ")));
                }
            }
            self.dial(run, worker);
        }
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

    fn dial(&mut self, run: &mut Run, worker: &Worker) {
        run.command(Command::Dial(self.negotiation.url));
        self.deadline = worker.now.uptime + run.plan.answer_timeout();
        self.state = State::AwaitStream;
    }

    fn poll_attempt(&mut self, run: &mut Run, worker: &Worker) -> Poll<Result<Agreement, Failure>> {
        match (&mut self.state, run.outcome.take()) {
            (State::AwaitStream, Some(Err(problem))) => {
                return Poll::Ready(Err(Failure::Other(problem)));
            }
            (State::AwaitStream, Some(Ok(()))) => self.state = self.send_connect(run, worker),
            (State::AwaitClose, Some(_)) => {
                let url = self.negotiation.url;
                self.negotiation = Negotiation { url, is_second_round: true, ..Default::default() };
                self.dial(run, worker);
            }
            (State::AwaitConnAck(attempt), _) => {
                if let Some(answer) = attempt.answer.take() {
                    return Poll::Ready(attempt.conclude(answer, &self.negotiation, run, worker));
                }
                if !attempt.is_overdue {
                    return Poll::Pending;
                }
            }
            (State::AwaitStream | State::AwaitClose, None) => {}
        }
        if self.deadline().is_none_or(|deadline| worker.now.uptime < deadline) {
            return Poll::Pending;
        }
        let secs = run.plan.answer_timeout().as_secs();
        Poll::Ready(Err(Failure::Other(format!("no answer within {secs} s"))))
    }

    fn send_connect(&self, run: &mut Run, worker: &Worker) -> State {
        let dialect = self.negotiation.dialect(run);
        let mut encoder = Encoder::new(dialect.version(), MAX_PACKET_SIZE, 0);
        encoder.packet(&Packet::Connect(Box::new(self.connect_packet(dialect, run, worker))));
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
        dialect: Dialect,
        run: &'a Run,
        worker: &Worker,
    ) -> Connect<'a> {
        let (plan, limits) = (&run.plan, &worker.settings);
        let (payload, qos) = (b"0", QoS::AtLeastOnce);
        let will = |topic| Will { topic, payload, qos, retain: true, ..Will::default() };
        Connect {
            version: dialect.version(),
            bridge: dialect == Dialect::V311Bridge,
            clean_start: false,
            keep_alive_secs: plan.keep_alive_secs,
            client_id: &self.identity.client_id,
            will: self.identity.state_topic.as_deref().map(will),
            username: plan.username.as_deref(),
            password: plan.password.as_deref().map(str::as_bytes),
            session_expiry_secs: Some(u32::MAX),
            receive_maximum: Some(limits.receive_maximum),
            // Otherwise an upstream could have this broker hold packets of up to 256 MiB.
            maximum_packet_size: Some(limits.max_packet_size),
            topic_alias_maximum: Some(limits.max_topic_aliases).filter(|&max| max > 0),
            broker_id: self.identity.broker_id.as_deref(),
            ..Connect::default()
        }
    }
}

impl Negotiation {
    fn dialect(&self, run: &Run) -> Dialect {
        Dialect::allowed_by(run.plan.protocol_version)[self.dialect]
    }

    fn is_in_doubt(&self) -> bool {
        self.hang_up.is_some() && !self.is_second_round
    }

    /// Moves on to the next dialect, or else returns what is wrong with this URL.
    fn on_failure(&mut self, failure: Failure, run: &Run) -> Option<String> {
        match failure {
            Failure::Unsupported => {}
            Failure::HungUp(problem) => _ = self.hang_up.get_or_insert(problem),
            Failure::Other(problem) => return Some(problem),
        }
        self.dialect += 1;
        let refused = || "it refuses the version (protocol_version)".into();
        (self.dialect == Dialect::allowed_by(run.plan.protocol_version).len())
            .then(|| self.hang_up.take().unwrap_or_else(refused))
    }
}

impl Attempt {
    fn conclude(
        &self,
        answer: Result<Vec<u8>, End>,
        negotiation: &Negotiation,
        run: &mut Run,
        worker: &Worker,
    ) -> Result<Agreement, Failure> {
        let frame = answer.map_err(|end| match end {
            End::Lost(error) if error.kind() == ErrorKind::InvalidData => {
                Failure::Other(error.to_string())
            }
            End::Lost(_) => Failure::HungUp("it has closed the connection".into()),
            _ => Failure::HungUp("its answer is not MQTT".into()),
        })?;
        let dialect = negotiation.dialect(run);
        let Ok(Packet::ConnAck(connack)) = Packet::decode(&frame, dialect.version()) else {
            return Err(Failure::HungUp("its answer is not a valid CONNACK".into()));
        };
        let (remote, is_new) =
            (&mut run.memory.remote, !connack.reason.is_error() && !connack.session_present);
        remote.unanswered.pop_if(|_| !self.was_dialect_in_doubt);
        remote.was_lost |= is_new;
        remote.subscribed_at = self.subscribed_at.filter(|_| !is_new);
        let round_trip = worker.now.uptime.saturating_sub(self.sent_at);
        match connack.reason {
            Reason::Success => {
                Ok(Agreement::new(&run.plan, negotiation.url, dialect, &connack, round_trip))
            }
            Reason::UnsupportedProtocolVersion => Err(Failure::Unsupported),
            reason => {
                Err(Failure::Other(format!("refused: {}", quote(reason, connack.reason_string))))
            }
        }
    }
}
