//! A bridge whose link is up: it is served like a client until the link ends, and then notes what
//! the link has shown.

use std::io::ErrorKind;
use std::ops::ControlFlow;
use std::task::Context;
use std::time::Duration;

use keelmq_protocol::{Disconnect, Packet, Reason, Version, Violation};
use keelmq_storage::bridge::Upstream;
use keelmq_storage::ids::ConnectionId;

use super::client_tasks::ClientTasks;
use super::downlink;
use super::run::{Command, Memory, Run};
use crate::connection::{Connection, HANDOVER_TIMEOUT};
use crate::drive::Step;
use crate::end::End;
use crate::link::{self, Dialect, Ending, Evidence, Habits, PoisonDetector, Unanswered};
use crate::signal::Watch;
use crate::time::{Uptime, earliest};
use crate::wire::SendBuffer;
use crate::worker::Worker;

/// After a link that has lasted this long, the retry delays start afresh.
const STABLE_TIME: Duration = Duration::from_secs(10);

const NEEDS_RETAINED: Violation = Violation::new(
    Reason::ServerShuttingDown,
    "a retained dead letter was published here, so a new link asks for the current values",
);

const HANGS_UP: &str = "the upstream hangs up on the first queued message; it may be full, or it \
    may refuse that message, which becomes a dead letter if it takes a later one";

const HANGS_UP_ON_RETAINED: &str = "the upstream hangs up on the first queued message; it may be \
    full, or refuse that message, or take no retained messages: in that case, set forward_retain = false";

pub(super) struct Linked {
    connection: Connection,
    tasks: ClientTasks,
    /// The session on the upstream, as it is once the upstream has answered all SUBSCRIBEs.
    /// `None` if it ends with the link.
    upstream: Option<Upstream>,
    retained_request: Watch,
    /// Whether the last write has left bytes in the buffer.
    is_blocked: bool,
    /// What has gone wrong since the last step.
    failure: Option<End>,
    state: State,
}

enum State {
    Serving,
    /// This node ends the link by choice, and lets the upstream acknowledge what it was sent.
    AwaitAcks {
        end: Option<End>,
        deadline: Uptime,
    },
    /// For the store to answer the upstream's publishes.
    AwaitStore(End),
}

impl Linked {
    pub(super) fn new(
        connection: Connection,
        tasks: ClientTasks,
        upstream: Option<Upstream>,
    ) -> Self {
        tasks.link.status.report().connection = Some(connection.session.id);
        Self {
            connection,
            tasks,
            upstream,
            retained_request: Watch::default(),
            is_blocked: false,
            failure: None,
            state: State::Serving,
        }
    }

    /// Its output is the command that closes the stream. The session has been released by then.
    pub(super) fn step(
        &mut self,
        run: &mut Run,
        worker: &mut Worker,
        cx: &mut Context,
    ) -> Step<Command> {
        let end = match &mut self.state {
            State::Serving => match self.serve(run, worker, cx) {
                Ok(step) => return step,
                Err(end) => self.on_end(end, run, worker),
            },
            State::AwaitAcks { end, deadline } => {
                if self.failure.is_none()
                    && worker.now.uptime < *deadline
                    && !self.connection.session.has_finished_deliveries(worker)
                    && let Ok(step) = self.connection.step(worker, cx)
                {
                    return step;
                }
                end.take()
            }
            State::AwaitStore(_) if !self.connection.session.is_settled(worker) => {
                return Step::Wait;
            }
            State::AwaitStore(end) => {
                run.memory.unconfirmed = self.tasks.link.unconfirmed.take();
                return Step::Output(release(&mut self.connection, worker, end));
            }
        };
        self.connection.cancel_wait();
        if let Some(end) = end {
            let mut filters = self.connection.session.take_filters(worker);
            while !self.connection.session.remove_routes(worker, &mut filters) {}
            self.state = State::AwaitStore(end);
        }
        Step::Again
    }

    pub(super) fn handle_input(
        &mut self,
        worker: &mut Worker,
        input: &mut &[u8],
    ) -> ControlFlow<()> {
        let flow = self.connection.receive(worker, input, |connection, worker, frame| {
            downlink::on_frame(connection, &mut self.tasks, worker, frame)
        });
        flow.unwrap_or_else(|end| {
            self.fail(end);
            ControlFlow::Break(())
        })
    }

    pub(super) fn fail(&mut self, end: End) {
        self.failure = Some(end);
    }

    pub(super) fn handle_silence(&mut self, worker: &mut Worker) -> bool {
        if let State::AwaitStore(_) = self.state {
            return false;
        }
        self.connection.on_silence(worker).unwrap_or_else(|end| {
            self.fail(end);
            true
        })
    }

    pub(super) fn write(
        &mut self,
        worker: &mut Worker,
        write: impl FnMut(&mut SendBuffer) -> usize,
    ) -> bool {
        let has_written = self.connection.write(worker, write);
        // A PINGREQ may wait long behind a large message, but a link that takes bytes is alive.
        if self.is_blocked && has_written {
            self.connection.restart_keep_alive(worker.now.uptime);
        }
        self.is_blocked = !worker.clients.own(self.id()).outbound.encoder.buffer.is_empty();
        has_written
    }

    pub(super) fn deadline(&self) -> Option<Uptime> {
        match self.state {
            State::Serving => earliest([self.connection.deadline(), self.tasks.deadline()]),
            State::AwaitAcks { deadline, .. } => {
                earliest([self.connection.deadline(), Some(deadline)])
            }
            State::AwaitStore(_) => None,
        }
    }

    pub(super) fn id(&self) -> ConnectionId {
        self.connection.session.id
    }

    fn serve(
        &mut self,
        run: &mut Run,
        worker: &mut Worker,
        cx: &mut Context,
    ) -> Result<Step<Command>, End> {
        if let Some(end) = self.failure.take() {
            return Err(end);
        }
        self.tasks.poll(&self.connection.session, &run.memory.detector, worker, cx);
        let needs_retained = run.status.poll_retained_request(&mut self.retained_request, cx);
        let why =
            run.interruption(worker, cx).or(needs_retained.is_ready().then_some(NEEDS_RETAINED));
        if let Some(why) = why {
            worker.clients.own(self.id()).close(why);
        }
        self.connection.step(worker, cx)
    }

    /// Returns `end` if the link ends at once, and `None` if it first waits for acknowledgements.
    fn on_end(&mut self, end: End, run: &mut Run, worker: &mut Worker) -> Option<End> {
        let (ending, client) = (self.tasks.ending(&end), worker.clients.own(self.id()));
        client.outbound.drop_paused();
        self.tasks.show_drops(client);
        let diagnosis = self.learn(ending, run, worker);
        run.status.report().connection = None;
        run.show(link::State::Connecting, worker);
        if let Some(topic) =
            self.tasks.link.local_state_topic.as_ref().filter(|_| worker.is_leased())
        {
            worker.publish_unanswered(self.id(), &run.plan.state_message_on(topic, false));
        }
        log_end(run, &end, diagnosis);
        if !end.is_orderly() {
            return Some(end);
        }
        let client = worker.clients.own(self.id());
        client.close_reason = None;
        client.outbound.close();
        self.state =
            State::AwaitAcks { end: Some(end), deadline: worker.now.uptime + HANDOVER_TIMEOUT };
        None
    }

    /// Keeps what the next link needs to know of this one. Returns what to tell the operator, if
    /// the upstream keeps hanging up.
    fn learn(
        &mut self,
        ending: Ending,
        Run { memory, .. }: &mut Run,
        worker: &mut Worker,
    ) -> Option<&'static str> {
        let unanswered = self.tasks.unanswered(&worker.clients.own(self.id()).outbound);
        let (url, earlier_failures) = (self.tasks.link.agreement.url, memory.detector.failures());
        self.weigh_head(ending, memory, worker);
        let has_failed = ending == Ending::HangUp && memory.detector.failures() > earlier_failures;
        let habits = memory.habits(url);
        let before = (habits.lacks_qos2(), habits.refuses_retain);
        self.learn_habits(ending, unanswered, habits);
        let may_be_retain = has_failed && habits.on_suspect_failed(unanswered);
        // With another QoS or retain flag, the suspect may well get through.
        if before != (habits.lacks_qos2(), habits.refuses_retain) {
            memory.detector = PoisonDetector::default();
            memory.backoff.reset();
        }
        let is_subscribed = self.tasks.is_subscribed();
        memory.remote.subscribed_at = is_subscribed.then_some(url);
        memory.needs_retained &= !is_subscribed;
        memory.upstream = self.upstream.take().filter(|_| is_subscribed);
        let keeps_hanging_up = ending == Ending::HangUp && memory.detector.failures() > 0;
        keeps_hanging_up.then_some(if may_be_retain { HANGS_UP_ON_RETAINED } else { HANGS_UP })
    }

    fn learn_habits(&self, ending: Ending, it: Option<Unanswered>, habits: &mut Habits) {
        let link = &self.tasks.link;
        (habits.rate, habits.lateness) =
            (link.pace.borrow().estimate, self.tasks.watchdog.lateness);
        habits.is_stalled &= !self.tasks.is_up();
        habits.learn(ending, it, link.taken.get());
        habits.learn_state(ending, self.tasks.is_state_taken(), link.taken.get());
        if link.agreement.dialect != Dialect::V5 {
            habits.learn_qos2(ending, it, link.taken.get());
        }
        if !link.agreement.is_keelmq() {
            habits.learn_rate(ending, it);
        }
    }

    /// Tells the search for a poison message how the link has ended.
    fn weigh_head(&self, ending: Ending, memory: &mut Memory, worker: &mut Worker) {
        let (link, now) = (&self.tasks.link, worker.now.uptime);
        let open_time = self.tasks.opened_at.map(|at| now.saturating_sub(at));
        // A KeelMQ says so if it refuses a message.
        let is_ignored = ending == Ending::Silence && !link.agreement.is_keelmq();
        let (may_be_poison, probe) = (is_ignored || ending == Ending::HangUp, link.probe.take());
        let probe_time = probe.as_ref().map(|probe| now.saturating_sub(probe.sent_at));
        let window = &worker.clients.own(self.connection.session.id).outbound.window;
        let evidence = Evidence {
            head: (!window.is_empty()).then(|| window.start()),
            hung_up_after: open_time.or(probe_time).filter(|_| may_be_poison),
            was_head_sent: open_time.is_some(),
            probe,
            round_trip: link.agreement.round_trip,
        };
        if memory.detector.weigh(evidence) || open_time > Some(STABLE_TIME) {
            memory.backoff.reset();
        }
    }
}

fn log_end(run: &Run, end: &End, diagnosis: Option<&str>) {
    let problem = match (end, diagnosis) {
        (End::Closed(_, cause), _) if end.is_orderly() => {
            return tracing::info!(bridge = run.plan.name, cause = &**cause, "closing the link");
        }
        (_, Some(diagnosis)) => diagnosis.into(),
        (End::Closed(_, detail), _) => detail.to_string(),
        (End::Lost(error), _) if error.kind() != ErrorKind::UnexpectedEof => error.to_string(),
        _ => "the upstream has closed the connection".into(),
    };
    run.status.set_problem("the link is down", problem);
}

/// The upstream keeps its session, with what it holds for this broker.
fn release(connection: &mut Connection, worker: &mut Worker, end: &End) -> Command {
    let mut encoder = connection.session.release(worker, end);
    if let End::Lost(_) | End::Closed(Reason::KeepAliveTimeout, _) = end {
        return Command::Abort;
    }
    // The will tells the upstream that the link is down. In MQTT 3 a DISCONNECT would discard it.
    if encoder.version == Version::V5 {
        let reason = Reason::DisconnectWithWillMessage;
        encoder.packet(&Packet::Disconnect(Disconnect { reason, ..Disconnect::default() }));
    }
    Command::Close(encoder.buffer)
}
