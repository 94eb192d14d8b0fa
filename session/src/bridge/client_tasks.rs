//! What a client has to do and a server has not: subscribe, ping, keep to a rate, and end a link
//! on which messages have to be sent again. These run beside the bridge's connection.

use std::io;
use std::rc::Rc;
use std::task::Context;
use std::time::Duration;

use keelmq_protocol::{Packet, PacketId, Reason, Violation};
use keelmq_storage::drops::Drops;
use keelmq_storage::ids::{ConnectionId, ShardSet};

use super::announce;
use super::probing::{Probing, Progress};
use super::subscribing::{RemoteFilters, Subscribing};
use super::trial::Trial;
use super::watchdog::{Ping, Watchdog};
use crate::connection::Session;
use crate::end::End;
use crate::link::{Dialect, Ending, Habits, Link, PoisonDetector, Treatment, Unanswered, quote};
use crate::outbound::Outbound;
use crate::time::{Uptime, earliest};
use crate::worker::{Client, Worker};

/// How long a link goes on after one side has had no room, for the rest to be acknowledged.
const FULL_GRACE: Duration = Duration::from_secs(2);

/// A link that follows a stall counts as up if it has had nothing to send for this long.
const IDLE_TIME: Duration = Duration::from_secs(5);

const NO_SUBACK: Violation =
    Violation::new(Reason::UnspecifiedError, "the upstream has not answered a SUBSCRIBE");
const NO_PUBCOMP: Violation =
    Violation::new(Reason::UnspecifiedError, "the upstream has not answered a test of QoS 2");
const NO_ACK: Violation = Violation::new(
    Reason::UnspecifiedError,
    "the upstream answers pings, but has not acknowledged a message; it stays queued",
);
const FULL_THERE: Violation =
    Violation::new(Reason::QuotaExceeded, "the upstream has no room; its messages stay queued");
const UNSUPPORTED: Violation = Violation::new(
    Reason::UnspecifiedError,
    "the upstream has refused a message's QoS or retain flag; the next link does without",
);
const HAS_QOS2: Violation = Violation::new(
    Reason::ServerShuttingDown,
    "the upstream has QoS 2 after all, so a new link uses it",
);
const FULL_HERE: Violation = Violation::new(
    Reason::QuotaExceeded,
    "the disk or a queue here has no room; incoming messages stay with the upstream",
);

pub(super) struct ClientTasks {
    pub(super) link: Rc<Link>,
    /// When the link began to send its queue.
    pub(super) opened_at: Option<Uptime>,
    pub(super) watchdog: Watchdog,
    startup: Startup,
    shown: Shown,
    shown_rate: Option<u64>,
    /// Behind the message to `remote_state_topic`, which has no acknowledgement of its own.
    state_ping: Option<Ping>,
    subscribing: Subscribing,
    /// See [`Habits::may_have_misjudged_qos2`].
    retrial: Option<Trial>,
    /// The shards that were down at the last look. One of them may have missed the state message.
    down: ShardSet,
    /// When the link ends because one side has had no room.
    full_until: Option<Uptime>,
    /// The reason in the upstream's DISCONNECT.
    disconnect_reason: Option<Reason>,
    /// Whether the watchdog has ended the link.
    is_ignored: bool,
    /// The bridge's drops before this link, and how many of this link's its status shows.
    earlier_drops: Drops,
    shown_drops: u64,
}

enum Startup {
    TryingQos2(Trial),
    /// The queue waits for the SUBACKs, so that no reply to one of its messages can be missed.
    AwaitSubAcks,
    Probing(Probing),
    Done,
}

/// What the operator has been told of the link.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shown {
    Nothing {
        follows_stall: bool,
    },
    /// Until an acknowledgement comes, or the queue is found empty at `idle_at` or later.
    Stalled {
        idle_at: Option<Uptime>,
    },
    Up,
}

impl ClientTasks {
    /// Sends the link's first packets.
    pub(super) fn new(
        link: Rc<Link>,
        id: ConnectionId,
        filters: RemoteFilters,
        habits: &Habits,
        worker: &mut Worker,
    ) -> Self {
        let (earlier_drops, now) = (link.status.report().drops.clone(), worker.now.uptime);
        let mut watchdog = Watchdog::new(&link, habits, now);
        let mut subscribing = Subscribing::new(filters);
        let outbound = &mut worker.clients.own(id).outbound;
        let startup = if habits.doubts_qos2() && link.agreement.dialect != Dialect::V5 {
            Startup::TryingQos2(Trial::AwaitPing(watchdog.pings.send(outbound)))
        } else {
            subscribing.send(&link, outbound);
            Startup::AwaitSubAcks
        };
        Self {
            opened_at: None,
            watchdog,
            startup,
            shown: Shown::Nothing { follows_stall: habits.is_stalled },
            shown_rate: habits.rate.rate(),
            state_ping: None,
            subscribing,
            retrial: habits.may_have_misjudged_qos2().then_some(Trial::AwaitAck),
            down: ShardSet::default(),
            full_until: None,
            disconnect_reason: None,
            is_ignored: false,
            earlier_drops,
            shown_drops: 0,
            link,
        }
    }

    /// Does what is due. To end the link, it tells the connection to close.
    pub(super) fn poll(
        &mut self,
        session: &Session,
        detector: &PoisonDetector,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) {
        if self.link.paused_until.get().is_some_and(|until| until <= worker.now.uptime) {
            self.link.paused_until.set(None);
            worker.clients.own(session.id).outbound.end_pause(&worker.now);
        }
        let was_down = std::mem::replace(&mut self.down, worker.store.down());
        if !was_down.without(self.down).is_empty() && self.shown == Shown::Up {
            announce::publish_up_here(&self.link, session.id, worker);
        }
        self.start_up(session, detector, worker, cx);
        self.end_stall(session.id, detector, worker);
        let rate = self.link.pace.borrow().estimate.rate();
        if std::mem::replace(&mut self.shown_rate, rate) != rate {
            announce::new_rate(&self.link, rate);
        }
        let (client, now) = (worker.clients.own(session.id), worker.now.uptime);
        self.close_if_full(client, now);
        self.close_if_ignored(client, now);
        let (link, pings) = (&self.link, &self.watchdog.pings);
        if self.retrial.take_if(|trial| trial.poll(link, pings, &mut client.outbound)).is_some() {
            client.close(HAS_QOS2);
        }
        self.show_drops(client);
    }

    /// Takes a packet that is no part of a message's handshake.
    pub(super) fn on_packet(&mut self, packet: Packet<'_>) -> Result<(), End> {
        match packet {
            Packet::PingResp => {
                self.watchdog.pings.on_answer();
                self.link.note_taken(|taken| taken.ping = true);
            }
            Packet::UnsubAck(ack) => self.subscribing.on_unsuback(ack.id),
            Packet::SubAck(ack) => self.subscribing.on_suback(&ack, &self.link),
            Packet::Disconnect(it) => {
                self.disconnect_reason = Some(it.reason);
                let why = quote(it.reason, it.reason_string);
                return Err(io::Error::other(format!("the upstream has ended it: {why}")).into());
            }
            other => {
                let detail = format!("the upstream has sent an unexpected {}", other.name());
                return Err(End::closed(Reason::ProtocolError, detail));
            }
        }
        Ok(())
    }

    /// Returns whether the PUBCOMP answers a trial, and no message.
    pub(super) fn take_pubcomp(&mut self, id: PacketId) -> bool {
        match (&mut self.startup, &mut self.retrial) {
            (Startup::TryingQos2(trial), _) | (_, Some(trial)) => trial.on_pubcomp(id, &self.link),
            _ => false,
        }
    }

    pub(super) fn deadline(&self) -> Option<Uptime> {
        let startup = match &self.startup {
            Startup::Probing(probing) => probing.deadline(),
            Startup::TryingQos2(_) | Startup::AwaitSubAcks | Startup::Done => None,
        };
        let idle_at = if let Shown::Stalled { idle_at } = self.shown { idle_at } else { None };
        let (watchdog, pause) = (self.watchdog.deadline(), self.link.paused_until.get());
        earliest([startup, idle_at, watchdog, self.full_until, pause])
    }

    /// Whether the upstream has confirmed all the subscriptions of the plan, and no others.
    pub(super) fn is_subscribed(&self) -> bool {
        self.subscribing.is_done() && !self.subscribing.is_refused
    }

    /// Whether the link has been shown as up.
    pub(super) fn is_up(&self) -> bool {
        self.shown == Shown::Up
    }

    /// `None` if it has sent nothing to `remote_state_topic`.
    pub(super) fn is_state_taken(&self) -> Option<bool> {
        self.state_ping.map(|ping| self.watchdog.pings.is_answered(ping))
    }

    pub(super) fn unanswered(&self, outbound: &Outbound) -> Option<Unanswered> {
        let first = match &self.startup {
            Startup::TryingQos2(Trial::AwaitPubComp(_)) => Some(Unanswered::TrialPubRel),
            Startup::AwaitSubAcks => self.subscribing.unanswered(),
            Startup::TryingQos2(_) | Startup::Probing(_) | Startup::Done => None,
        };
        first.or_else(|| outbound.oldest_unanswered())
    }

    pub(super) fn ending(&self, end: &End) -> Ending {
        use Reason::*;
        let of_load = [QuotaExceeded, ReceiveMaximumExceeded, MessageRateTooHigh, ServerBusy];
        let is_closed = matches!(end, End::Lost(error) if error.kind() != io::ErrorKind::TimedOut);
        match self.disconnect_reason.or(self.link.refusal.get()) {
            Some(reason) if of_load.contains(&reason) => Ending::Refusal(reason),
            Some(reason @ RetainNotSupported) if self.link.agreement.takes_retained => {
                Ending::Refusal(reason)
            }
            Some(reason @ QoSNotSupported) if self.link.agreement.has_qos2() => {
                Ending::Refusal(reason)
            }
            Some(ServerShuttingDown | SessionTakenOver | KeepAliveTimeout) => Ending::Other,
            _ if self.is_ignored => Ending::Silence,
            _ if is_closed => Ending::HangUp,
            _ => Ending::Other,
        }
    }

    /// MQTT sends a message again only on a new connection (MQTT-4.4.0-1).
    fn close_if_full(&mut self, client: &mut Client, now: Uptime) {
        let why = match self.link.refusal.get() {
            _ if client.withholds_acks => FULL_HERE,
            Some(Reason::RetainNotSupported | Reason::QoSNotSupported) => UNSUPPORTED,
            Some(_) => FULL_THERE,
            None => return,
        };
        if *self.full_until.get_or_insert(now + FULL_GRACE) <= now {
            self.full_until = Some(Uptime::MAX);
            client.close(why);
        }
    }

    fn close_if_ignored(&mut self, client: &mut Client, now: Uptime) {
        let oldest = self.unanswered(&client.outbound).filter(|_| self.full_until.is_none());
        if self.watchdog.poll(oldest, &self.link, &mut client.outbound, now) && !self.is_ignored {
            self.is_ignored = true;
            client.close(match oldest {
                Some(Unanswered::Filters { .. }) => NO_SUBACK,
                Some(Unanswered::TrialPubRel) => NO_PUBCOMP,
                _ => NO_ACK,
            });
        }
    }

    fn start_up(
        &mut self,
        session: &Session,
        detector: &PoisonDetector,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) {
        loop {
            let (outbound, link) = (&mut worker.clients.own(session.id).outbound, &*self.link);
            self.startup = match &mut self.startup {
                Startup::TryingQos2(trial) => {
                    let true = trial.poll(link, &self.watchdog.pings, outbound) else { return };
                    self.subscribing.send(link, outbound);
                    Startup::AwaitSubAcks
                }
                Startup::AwaitSubAcks if !self.subscribing.is_done() => return,
                Startup::AwaitSubAcks => self.begin_queue(session, detector, worker),
                Startup::Probing(probing) => {
                    match probing.poll(link, session, detector, worker, cx) {
                        Progress::Waiting => return,
                        Progress::SendSuspect => self.open(session.id, 1, worker),
                        Progress::Widen(window) => self.widen(session.id, window, worker),
                    }
                    continue;
                }
                Startup::Done => return,
            };
        }
    }

    fn begin_queue(
        &mut self,
        session: &Session,
        detector: &PoisonDetector,
        worker: &mut Worker,
    ) -> Startup {
        self.link.status.report().connects += 1;
        announce::adaptations(&self.link);
        if self.shown == (Shown::Nothing { follows_stall: true }) {
            self.shown = Shown::Stalled { idle_at: Some(worker.now.uptime + IDLE_TIME) };
            announce::stalled(&self.link, worker);
        } else {
            self.show_up(session.id, detector, worker);
        }
        worker.clients.own(session.id).outbound.release_out_of_turn();
        if let Treatment::Try(suspect) = self.link.treatment {
            return Startup::Probing(Probing::begin(
                suspect, &self.link, session, detector, worker,
            ));
        }
        self.open(session.id, u16::MAX, worker);
        Startup::Done
    }

    fn end_stall(&mut self, id: ConnectionId, detector: &PoisonDetector, worker: &mut Worker) {
        let Shown::Stalled { idle_at } = &mut self.shown else { return };
        idle_at.take_if(|at| *at <= worker.now.uptime);
        let is_idle = idle_at.is_none() && worker.clients.own(id).outbound.window.is_empty();
        if self.link.taken.get().any || is_idle {
            self.show_up(id, detector, worker);
        }
        if is_idle {
            self.clear_problem();
        }
    }

    fn show_up(&mut self, id: ConnectionId, detector: &PoisonDetector, worker: &mut Worker) {
        self.shown = Shown::Up;
        // While the upstream keeps hanging up, a new link is no news and solves no problem.
        if detector.failures() == 0 || matches!(self.link.treatment, Treatment::DeadLetter(_)) {
            self.clear_problem();
            announce::log(&self.link);
        }
        announce::up(&self.link, id, worker);
        if self.link.remote_state_topic.is_some() {
            self.state_ping = Some(self.watchdog.pings.send(&mut worker.clients.own(id).outbound));
        }
    }

    fn clear_problem(&self) {
        self.link.status.report().problem.take_if(|_| !self.subscribing.is_refused);
    }

    /// The upstream has taken all that it was sent so far. A `window` of `u16::MAX` ends the startup.
    fn widen(&mut self, id: ConnectionId, window: u16, worker: &mut Worker) {
        self.clear_problem();
        self.open(id, window, worker);
        if window == u16::MAX {
            self.startup = Startup::Done;
        }
    }

    /// Sends the queue, with up to `window` messages unacknowledged.
    fn open(&mut self, id: ConnectionId, window: u16, worker: &mut Worker) {
        self.opened_at.get_or_insert(worker.now.uptime);
        let client = worker.clients.own(id);
        client.outbound.window.set_limit(window.min(self.link.agreement.window));
        if client.close_reason.is_none() && self.link.refusal.get().is_none() {
            client.outbound.open(&worker.now);
        }
    }

    pub(super) fn show_drops(&mut self, client: &Client) {
        if client.outbound.drops.total() > self.shown_drops {
            let mut drops = client.outbound.drops.clone();
            self.shown_drops = drops.total();
            drops.add_all(&self.earlier_drops);
            self.link.status.report().drops = drops;
        }
    }
}
