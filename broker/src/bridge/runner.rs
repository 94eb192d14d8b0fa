//! The life of one bridge on one node.
//!
//! Whoever holds the session runs the bridge. It holds it between links too, with no window: the
//! other nodes then do not dial, an attempt that fails writes nothing, and the queue can expire.

use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use keelmq_protocol::{Position, Reason, RetainHandling, Stage, Violation};
use keelmq_storage::bridge::Upstream;
use keelmq_storage::request::Request;
use keelmq_storage::session::{Connect, Will};
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;

use super::backoff::Backoff;
use super::dead_letters::{Resending, Selection};
use super::duties::{Duties, Subscribing};
use super::greeting::{Agreement, Dialect, Greeting, Memory};
use super::status::State;
use super::suspicion::{Evidence, Suspicion};
use super::{BrokerId, Link, Plan, Status};
use crate::cluster::Service;
use crate::connection::{End, Seat, Socket};
use crate::node::Node;
use crate::worker::{DRAINING, SharedWorker};

/// How often a node that stands by looks whether the session is free.
const VACANCY_PERIOD: Duration = Duration::from_millis(500);

/// After a link that has lasted this long, the retry delays start afresh.
const STABLE_TIME: Duration = Duration::from_secs(10);

const RECONFIGURED: Violation =
    Violation::new(Reason::ServerShuttingDown, "the bridge's config has changed");

const NEEDS_RETAINED: Violation = Violation::new(
    Reason::ServerShuttingDown,
    "a retained dead letter was published here, so a new link asks for the current values",
);

const HANGS_UP: &str = "the upstream hangs up on the first queued message; it may be full, or it \
    may refuse that message, which is set aside if it takes a later one";

pub struct Runner {
    worker: SharedWorker,
    node: Arc<Node>,
    plan: Arc<Plan>,
    status: Arc<Status>,
    /// Set by a reload that changes or removes the bridge.
    stop: watch::Receiver<bool>,
    /// Dropped once the queue takes messages.
    lacks_queue: Option<oneshot::Sender<()>>,
}

/// What a node knows for as long as it runs the bridge.
#[derive(Default)]
struct Term {
    backoff: Backoff,
    memory: Memory,
    suspicion: Suspicion,
    /// What the last link has made of the session at the other end, and is not stored yet.
    upstream: Option<Upstream>,
    /// As the last link has left it. See [`Link::take_unconfirmed`].
    unconfirmed: HashMap<Position, String>,
    has_checked_dead_letters: bool,
    /// Until a link has had its subscriptions answered. See [`Status::needs_retained`].
    needs_retained: bool,
}

impl Runner {
    pub fn new(
        worker: SharedWorker,
        plan: Arc<Plan>,
        status: Arc<Status>,
        stop: watch::Receiver<bool>,
        lacks_queue: oneshot::Sender<()>,
    ) -> Self {
        let node = worker.borrow().node.clone();
        Self { worker, node, plan, status, stop, lacks_queue: Some(lacks_queue) }
    }

    pub async fn run(mut self) {
        while self.goes_on() {
            self.status.enter(State::Standby, &self.plan.config.url);
            let mut stop = self.stop.clone();
            tokio::select! {
                () = self.await_vacancy() => {}
                _ = stop.wait_for(|is_stopped| *is_stopped) => break,
            }
            let mut term = Term::default();
            while self.goes_on() && !self.is_draining() && self.connect(&mut term).await.is_some() {
            }
            if self.goes_on() {
                sleep(VACANCY_PERIOD).await;
            }
        }
    }

    fn goes_on(&self) -> bool {
        !*self.stop.borrow() && self.worker.borrow().presence.is_some()
    }

    fn is_draining(&self) -> bool {
        self.node.cluster.as_ref().is_some_and(|cluster| cluster.service.is_draining())
    }

    /// Returns when the bridge has to leave this node.
    fn interruption(&self) -> impl Future<Output = Violation> + use<> {
        let (mut stop, node) = (self.stop.clone(), self.node.clone());
        async move {
            let draining = async {
                node.cluster.as_ref()?.service.until(Service::is_draining).await;
                Some(DRAINING)
            };
            tokio::select! {
                _ = stop.wait_for(|is_stopped| *is_stopped) => RECONFIGURED,
                Some(why) = draining => why,
            }
        }
    }

    async fn await_vacancy(&mut self) {
        let mut was_held = false;
        loop {
            self.node.leased().await;
            let read = self.node.store.call(|it| Request::ReadSession(self.plan.session_id(), it));
            match read.await.map(|report| report.filter(|report| report.connected)) {
                Ok(None) if !self.is_draining() => return,
                // Its holder may be about to subscribe, or may have no outgoing topics.
                Ok(Some(held)) if held.subscriptions == 0 && !was_held => was_held = true,
                Ok(Some(_)) => self.lacks_queue = None,
                _ => {}
            }
            sleep(VACANCY_PERIOD).await;
        }
    }

    /// Holds the session until there is a link, and serves that. `None` if it cannot go on.
    async fn connect(&mut self, term: &mut Term) -> Option<()> {
        let mut parked = Seat::hold(&self.worker, self.plan.claim(term.upstream.take())).await?;
        self.status.enter(State::Connecting, &self.plan.config.url);
        let (client, interruption) = (parked.handle(), self.interruption());
        let reached = tokio::select! {
            biased;
            () = client.until(|it| it.dismissal.is_some()) => None,
            _ = interruption => None,
            reached = self.reach(&mut parked, term) => reached,
        };
        let linked = match reached {
            Some(reached) => self.take_up(&mut parked, reached, term).await,
            None => None,
        };
        parked.vacate();
        self.serve(linked?, term).await;
        Some(())
    }

    /// Sees to the queue, and then dials until an upstream accepts.
    async fn reach(&mut self, parked: &mut Seat, term: &mut Term) -> Option<Reached> {
        if parked.is_new {
            parked.handle().publish(&self.plan.state("0"));
        }
        if parked.has_subscriptions(&self.plan.subscriptions()) {
            self.lacks_queue = None;
        }
        // They go behind what is queued, but ahead of the retained values of a new subscription.
        if !std::mem::replace(&mut term.has_checked_dead_letters, true) {
            self.resend_renamed().await?;
        }
        parked.subscribe(self.plan.subscriptions()).await.ok()?;
        self.lacks_queue = None;

        let (plan, own_id) = (&*self.plan, BrokerId::of(&self.node).await);
        let stored = parked.upstream.as_ref().map(|upstream| &upstream.client_id);
        let client_id = (plan.config.client_id.as_ref().or(stored).cloned())
            .unwrap_or_else(|| format!("{}.{}", self.node.name, plan.config.name));
        term.memory.was_lost |= stored.is_some_and(|stored| *stored != client_id);
        loop {
            sleep(term.backoff.next(&plan.config)).await;
            self.node.leased().await;
            let (config, memory) = (self.worker.borrow().config.clone(), &mut term.memory);
            let (limits, broker_id) = (&config.limits, own_id.as_deref());
            let state_topic = plan.remote_state_topic(&client_id);
            let mut greeting =
                Greeting { plan, limits, client_id: &client_id, broker_id, state_topic, memory };
            match greeting.deliver().await {
                Ok((socket, agreement)) => {
                    return Some(Reached { socket, agreement, client_id, own_id });
                }
                Err(problem) => self.status.complain("cannot reach the upstream", problem),
            }
        }
    }

    /// So whoever corrects a slip in `topics` has nothing else to do.
    async fn resend_renamed(&self) -> Option<()> {
        let config = self.worker.borrow().config.clone();
        let mut resending =
            Resending::new(&self.node, &self.plan, &config.limits, Selection::Renamed);
        while resending.step().await.ok()? {}
        if let count @ 1.. = resending.resent {
            let bridge = &*self.status.name;
            tracing::info!(
                bridge,
                count,
                "trying dead letters again, since their topics have changed"
            );
        }
        Some(())
    }

    /// Takes the session anew, with the upstream's window.
    async fn take_up(
        &self,
        parked: &mut Seat,
        reached: Reached,
        term: &mut Term,
    ) -> Option<Linked> {
        let Reached { socket, agreement, client_id, own_id } = reached;
        let (bridge, starts_over) = (&*self.status.name, std::mem::take(&mut term.memory.was_lost));
        match (&parked.upstream, starts_over) {
            (Some(_), true) => {
                let resent = parked.handle().with(|it| it.outbound.window.len());
                tracing::warn!(bridge, resent, "the upstream has lost the bridge's session");
                parked.owe_retained().await.ok()?;
            }
            (None, false) => {
                tracing::warn!(
                    bridge,
                    client_id,
                    "the upstream already has a session with this id"
                );
            }
            _ => {}
        }
        let mut subscribing =
            self.subscribing(parked.upstream.as_deref(), &agreement, &term.memory);
        term.needs_retained |= self.status.needs_retained.send_replace(false);
        if term.needs_retained {
            subscribing.retain_handling = Some(RetainHandling::Always);
        }
        let wanted = self.plan.incoming.filters().into_keys().map(String::from).collect();
        let upstream = Upstream { client_id, filters: wanted };
        let mut for_now = upstream.clone();
        for_now.filters.extend(subscribing.obsolete.iter().cloned());
        let claim = Connect {
            will: Some(Will { message: self.plan.state("0"), delay_secs: 0, expiry_secs: None }),
            window: agreement.window,
            starts_over,
            ..self.plan.claim(Some(for_now))
        };
        let (bridge, treatment) =
            ((self.plan.clone(), self.status.clone()), term.suspicion.treatment());
        let link = Rc::new(Link::new(bridge, agreement, treatment, own_id));
        let seat = Seat::link(&self.worker, claim, socket, link.clone()).await?;
        link.unconfirmed.replace(term.take_unconfirmed(&seat, &link.agreement));
        Some(Linked { seat, link, subscribing, upstream })
    }

    fn subscribing(
        &self,
        known: Option<&Upstream>,
        agreement: &Agreement,
        memory: &Memory,
    ) -> Subscribing {
        let is_certain = memory.subscribed_at.as_ref() == Some(&agreement.url);
        let retain_handling = match known {
            Some(_) if is_certain && agreement.dialect != Dialect::V5 => None,
            Some(_) => Some(RetainHandling::IfNew),
            None => Some(RetainHandling::Always),
        };
        let (wanted, had) = (self.plan.incoming.filters(), known.iter().flat_map(|it| &it.filters));
        let obsolete =
            had.filter(|filter| !wanted.contains_key(filter.as_str())).cloned().collect();
        Subscribing { retain_handling, obsolete }
    }

    async fn serve(
        &self,
        Linked { mut seat, link, subscribing, upstream }: Linked,
        term: &mut Term,
    ) {
        let duties = Duties { link: &link, client: seat.handle(), suspicion: &term.suspicion };
        self.status.tally().connection = Some(duties.client.id);
        let mut needs_retained = self.status.needs_retained.subscribe();
        let interruption = async {
            tokio::select! {
                why = self.interruption() => why,
                _ = needs_retained.wait_for(|is_needed| *is_needed) => NEEDS_RETAINED,
            }
        };
        // The duties look at what the connection has just done, so they come second.
        let end = tokio::select! {
            biased;
            end = seat.serve() => end,
            never = duties.run(subscribing, interruption) => match never {},
        };
        self.status.tally().connection = None;
        let open_time = link.opened_at.get().map(|at| at.elapsed());
        let (may_blame, later) = (link.may_blame_message(&end), link.later.take());
        let later_time = later.as_ref().map(|it| it.sent_at.elapsed());
        let evidence = Evidence {
            head: duties.client.with(|it| {
                Some(&it.outbound.window).filter(|it| !it.is_empty()).map(|it| it.start())
            }),
            hung_up_after: open_time.or(later_time).filter(|_| may_blame),
            was_head_sent: open_time.is_some(),
            later,
            round_trip: link.agreement.round_trip,
        };
        if term.suspicion.weigh(evidence) || open_time > Some(STABLE_TIME) {
            term.backoff.reset();
        }
        let is_settled = link.unanswered.borrow().is_empty() && !link.lacks_subscription.get();
        term.memory.subscribed_at = is_settled.then(|| link.agreement.url.clone());
        term.needs_retained &= !is_settled;
        term.upstream = is_settled.then_some(upstream);
        self.report(&end, may_blame && term.suspicion.failures() > 0);
        seat.leave(end).await;
        term.unconfirmed = link.unconfirmed.take();
    }

    fn report(&self, end: &End, keeps_hanging_up: bool) {
        self.status.enter(State::Connecting, &self.plan.config.url);
        let problem = match end {
            End::Dismissed(_, cause) if end.is_orderly() => {
                return tracing::info!(
                    bridge = self.status.name,
                    cause = &**cause,
                    "closing the link"
                );
            }
            _ if keeps_hanging_up => HANGS_UP.into(),
            End::Dismissed(_, detail) => detail.to_string(),
            End::Lost(error) if error.kind() != ErrorKind::UnexpectedEof => error.to_string(),
            _ => "the upstream has closed the connection".into(),
        };
        self.status.complain("the link is down", problem);
    }
}

impl Term {
    /// The messages that have had their PUBREC from a session which may be gone. Mosquitto passes
    /// one on only at its PUBREL, and its PUBCOMP does not say whether it still had it. A second
    /// PUBLISH is forbidden (MQTT-4.3.3-6), so a copy is kept for the operator.
    fn take_unconfirmed(
        &mut self,
        seat: &Seat,
        agreement: &Agreement,
    ) -> HashMap<Position, String> {
        // A KeelMQ has stored the message for its subscribers before its PUBREC.
        let is_in_doubt = std::mem::take(&mut self.memory.unanswered).contains(&agreement.dialect)
            && agreement.broker_id.is_none();
        let earlier = std::mem::take(&mut self.unconfirmed);
        seat.handle().with(|client| {
            let unconfirmed = client.outbound.window.waiting().filter(|(at, stage, _)| {
                *stage == Stage::Released && (is_in_doubt || earlier.contains_key(at))
            });
            unconfirmed.map(|(at, _, (message, _))| (at, message.topic().into())).collect()
        })
    }
}

struct Reached {
    socket: Socket,
    agreement: Agreement,
    client_id: String,
    own_id: Option<String>,
}

struct Linked {
    seat: Seat,
    link: Rc<Link>,
    subscribing: Subscribing,
    /// As it will be once the subscribing is done.
    upstream: Upstream,
}
