//! Takes the session anew for a link that the upstream has accepted: with the upstream's window, and
//! with a will that says when the link is down.

use std::rc::Rc;
use std::task::{Context, Poll, ready};

use foldhash::HashMap;
use keelmq_protocol::{MAX_PACKET_SIZE, Position, RetainHandling, Stage};
use keelmq_storage::bridge::Upstream;
use keelmq_storage::session::{Change, Subscription, Will};

use super::claim::{Claim, Held, LinkTerms};
use super::client_tasks::ClientTasks;
use super::connect::{Accepted, RemoteIdentity};
use super::linked::Linked;
use super::run::Run;
use super::subscribing::RemoteFilters;
use crate::connection::{Commit, Connection, Peer, Publisher};
use crate::link::{Agreement, Dialect, Link};
use crate::worker::Worker;

pub(super) struct Linking {
    /// It is released only after the new claim, so that no other node can take the session.
    offline: Held,
    identity: RemoteIdentity,
    link: Rc<Link>,
    starts_over: bool,
    state: State,
}

enum State {
    /// If the upstream has lost its session, it may have lost its retained messages too. Their scans
    /// are stored anew, so that the link sends them all.
    AwaitScans(Commit),
    AwaitClaim(Claim, Option<RemoteFilters>),
}

impl Linking {
    pub(super) fn begin(
        run: &mut Run,
        worker: &mut Worker,
        offline: Held,
        accepted: Accepted,
    ) -> Self {
        let Accepted { identity, agreement } = accepted;
        let (bridge, starts_over) =
            (&*run.plan.name, std::mem::take(&mut run.memory.remote.was_lost));
        let mut rescan = None;
        match (&offline.upstream, starts_over) {
            // That every link has a new session says nothing of the upstream's retained messages.
            _ if agreement.is_clean => {}
            (Some(_), true) => {
                let resent = worker.clients.own(offline.session.id).outbound.window.len();
                tracing::warn!(bridge, resent, "the upstream has lost the bridge's session");
                let retained = Some(Box::default());
                let anew =
                    |it: &Subscription| Subscription { retained: retained.clone(), ..it.clone() };
                let all = || Change::Subscribe(offline.subscriptions.iter().map(anew).collect());
                rescan = agreement.takes_retained.then(all);
            }
            (None, false) => {
                let client_id = &identity.client_id;
                tracing::warn!(
                    bridge,
                    client_id,
                    "the upstream already has a session with this id"
                );
            }
            _ => {}
        }
        let (plan, status, treatment) =
            (run.plan.clone(), run.status.clone(), run.memory.detector.treatment());
        let (habits, RemoteIdentity { client_id, broker_id, .. }) =
            (run.memory.habits(agreement.url), &identity);
        let own_id = broker_id.clone();
        let link =
            Rc::new(Link::new(plan, status, agreement, treatment, habits, client_id, own_id));
        Self { offline, identity, link, starts_over, state: State::AwaitScans(Commit::new(rescan)) }
    }

    /// `None` if this node no longer holds the session.
    pub(super) fn poll(
        &mut self,
        run: &mut Run,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Linked>> {
        let linked = loop {
            match &mut self.state {
                State::AwaitScans(commit) => {
                    if ready!(commit.poll(&mut self.offline.session, worker, cx)).is_err() {
                        break None;
                    }
                    self.state = self.claim(run, worker);
                }
                State::AwaitClaim(claim, filters) => {
                    let claimed = ready!(claim.poll(worker, cx)).zip(filters.take());
                    break claimed.map(|(held, filters)| self.link_up(held, filters, run, worker));
                }
            }
        };
        self.offline.release(worker);
        Poll::Ready(linked)
    }

    fn claim(&self, run: &mut Run, worker: &mut Worker) -> State {
        let (agreement, filters) = (&self.link.agreement, self.remote_filters(run));
        // Until the upstream has answered the UNSUBSCRIBEs, it may still have the obsolete filters.
        let mut upstream = self.upstream(run);
        upstream.iter_mut().for_each(|it| it.filters.extend(filters.obsolete.iter().cloned()));
        let will =
            Will { message: run.plan.state_message(false), delay_secs: 0, expiry_secs: None };
        let terms =
            LinkTerms { will: Some(will), window: agreement.window, starts_over: self.starts_over };
        let peer = Peer {
            max_packet_size: agreement.max_packet_size as usize,
            max_aliases: agreement.max_aliases,
            ..Peer::unlimited(agreement.dialect.version())
        };
        State::AwaitClaim(Claim::begin(worker, &run.plan, peer, upstream, terms), Some(filters))
    }

    /// The session on the upstream, as it will be once its subscriptions are those of the plan.
    /// `None` if it ends with the link.
    fn upstream(&self, run: &Run) -> Option<Upstream> {
        let filters = run.plan.incoming.filters().into_keys().map(String::from).collect();
        let client_id = self.identity.client_id.clone();
        (!self.link.agreement.is_clean).then_some(Upstream { client_id, filters })
    }

    fn remote_filters(&self, run: &mut Run) -> RemoteFilters {
        let (known, agreement) = (self.offline.upstream.as_deref(), &self.link.agreement);
        let known = known.filter(|_| !agreement.is_clean);
        let is_certain = run.memory.remote.subscribed_at == Some(agreement.url);
        run.memory.needs_retained |= run.status.take_retained_request();
        let retain_handling = match known.filter(|_| !run.memory.needs_retained) {
            Some(_) if is_certain && agreement.dialect != Dialect::V5 => None,
            Some(_) => Some(RetainHandling::IfNew),
            None => Some(RetainHandling::Always),
        };
        let (wanted, had) = (run.plan.incoming.filters(), known.iter().flat_map(|it| &it.filters));
        let obsolete = had.filter(|it| !wanted.contains_key(it.as_str())).cloned().collect();
        RemoteFilters { retain_handling, obsolete }
    }

    /// Nothing of the queue is sent until the client's tasks open its outbound.
    fn link_up(
        &self,
        held: Held,
        filters: RemoteFilters,
        run: &mut Run,
        worker: &mut Worker,
    ) -> Linked {
        let (Held { mut session, mut subscriptions, .. }, link) = (held, self.link.clone());
        worker.clients.own(session.id).outbound.set_uplink(link.clone());
        for statistics in subscriptions.iter_mut().filter(|it| it.filter.starts_with("$SYS")) {
            statistics.retained = Some(Box::default());
        }
        session.activate(worker, subscriptions);
        worker.announce_routes();
        let window = &worker.clients.own(session.id).outbound.window;
        let released = window.waiting().filter(|(_, stage, _)| *stage == Stage::Released);
        let released = released.map(|(at, _, (message, _))| (at, message.topic()));
        link.unconfirmed.replace(unconfirmed(released, &link.agreement, run));

        let habits = run.memory.habits(link.agreement.url);
        let tasks = ClientTasks::new(link, session.id, filters, habits, worker);
        let publisher = Publisher::new(worker.settings.max_topic_aliases, true);
        let (secs, now) = (self.link.agreement.keep_alive_secs, worker.now.uptime);
        // It takes a packet of any size, and makes a dead letter of one that is too large. Hanging
        // up would only bring the packet again.
        let connection = Connection::new(session, publisher, MAX_PACKET_SIZE, secs, now);
        Linked::new(connection, tasks, self.upstream(run))
    }
}

/// Those of the `released` messages whose PUBREC came from a session that may be gone.
///
/// Mosquitto passes a QoS 2 message on only at its PUBREL, and its PUBCOMP does not say whether it
/// still had it. A second PUBLISH is forbidden (MQTT-4.3.3-6), so the bridge keeps a copy for the
/// operator. A KeelMQ has stored the message for its subscribers before its PUBREC.
fn unconfirmed<'a>(
    released: impl Iterator<Item = (Position, &'a str)>,
    agreement: &Agreement,
    run: &mut Run,
) -> HashMap<Position, String> {
    let unanswered = std::mem::take(&mut run.memory.remote.unanswered);
    let is_in_doubt = unanswered.contains(&agreement.dialect) && !agreement.is_keelmq();
    let earlier = std::mem::take(&mut run.memory.unconfirmed);
    let unconfirmed = released.filter(|(at, _)| is_in_doubt || earlier.contains_key(at));
    unconfirmed.map(|(at, topic)| (at, topic.into())).collect()
}
