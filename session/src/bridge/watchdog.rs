//! Pings the upstream, and notices when it answers pings but not what it was sent.
//!
//! Time alone cannot tell that from a slow link. So when the oldest packet has had no answer for a
//! while, a ping follows it. Its PINGRESP shows that the upstream has read the packet, and only then
//! does the upstream's time begin. When that is over, a second ping makes sure that the answer is not
//! still on its way, behind other messages or unread by this node.

use std::time::Duration;

use keelmq_protocol::Packet;

use crate::link::{Habits, Link, MIN_RATE, Unanswered};
use crate::outbound::Outbound;
use crate::time::{Uptime, earliest};

const MIN_PING_DELAY: Duration = Duration::from_secs(1);

const PATIENCE: Duration = Duration::from_secs(10);

/// For an upstream that has just answered a burst promptly, and may now be discarding the rest.
const SHORT_PATIENCE: Duration = Duration::from_millis(1500);

/// The patience doubles after each link that has had no answer, in case the upstream is that slow.
const MAX_DOUBLINGS: u32 = 4;
const MAX_LATENESS: Duration = Duration::from_secs(40);

pub(super) struct Watchdog {
    pub(super) pings: Pings,
    /// See [`Habits::lateness`].
    pub(super) lateness: Duration,
    doublings: u32,
    next_keep_alive: Uptime,
    watched: Option<(Unanswered, State)>,
    watched_since: Uptime,
}

#[derive(Default)]
pub(super) struct Pings {
    sent: u64,
    answered: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Ping(u64);

#[derive(Clone, Copy)]
enum State {
    AwaitDelay { until: Uptime },
    AwaitFirstPing(Ping),
    AwaitPatience { until: Uptime },
    AwaitLastPing(Ping),
}

impl Watchdog {
    pub(super) fn new(link: &Link, habits: &Habits, now: Uptime) -> Self {
        Self {
            pings: Pings::default(),
            lateness: habits.lateness,
            doublings: habits.silent_links.min(MAX_DOUBLINGS),
            next_keep_alive: now + keep_alive(link),
            watched: None,
            watched_since: now,
        }
    }

    /// Returns whether the upstream has ignored `oldest`.
    pub(super) fn poll(
        &mut self,
        oldest: Option<Unanswered>,
        link: &Link,
        outbound: &mut Outbound,
        now: Uptime,
    ) -> bool {
        // It pings while it sends, too. Only an answer shows that the link is not half open.
        if self.next_keep_alive <= now {
            self.next_keep_alive = now + keep_alive(link);
            self.pings.send(outbound);
        }
        if self.watched.map(|(it, _)| it) != oldest {
            self.watch(oldest, link, now);
        }
        let Some((oldest, state)) = self.watched else { return false };
        let next = match state {
            State::AwaitDelay { until } if until <= now => {
                State::AwaitFirstPing(self.pings.send(outbound))
            }
            State::AwaitFirstPing(ping) if self.pings.is_answered(ping) => {
                State::AwaitPatience { until: now + self.patience(oldest, link) }
            }
            State::AwaitPatience { until } if until <= now => {
                State::AwaitLastPing(self.pings.send(outbound))
            }
            State::AwaitLastPing(ping) => return self.pings.is_answered(ping),
            unchanged => unchanged,
        };
        self.watched = Some((oldest, next));
        false
    }

    pub(super) fn deadline(&self) -> Option<Uptime> {
        let until = match self.watched {
            Some((_, State::AwaitDelay { until } | State::AwaitPatience { until })) => Some(until),
            _ => None,
        };
        earliest([until, Some(self.next_keep_alive)])
    }

    /// What was watched until now has had its answer.
    fn watch(&mut self, oldest: Option<Unanswered>, link: &Link, now: Uptime) {
        let took = now.saturating_sub(std::mem::replace(&mut self.watched_since, now));
        if self.watched.is_some() && took >= MIN_PING_DELAY {
            self.lateness = took.clamp(self.lateness / 2, MAX_LATENESS);
        }
        let until = now + MIN_PING_DELAY.max(4 * link.agreement.round_trip);
        self.watched = oldest.map(|it| (it, State::AwaitDelay { until }));
    }

    fn patience(&self, oldest: Unanswered, link: &Link) -> Duration {
        let follows_burst = oldest.published().is_some_and(|it| it.preceded_by >= MIN_RATE);
        let usual = if link.agreement.is_keelmq() {
            link.plan.answer_timeout()
        } else if oldest == Unanswered::TrialPubRel || (follows_burst && link.taken.get().any) {
            SHORT_PATIENCE
        } else {
            PATIENCE.min(link.plan.answer_timeout())
        };
        let doublings = if link.taken.get().any { 0 } else { self.doublings };
        (usual * (1 << doublings)).max(2 * self.lateness) + 2 * link.agreement.round_trip
    }
}

impl Pings {
    pub(super) fn send(&mut self, outbound: &mut Outbound) -> Ping {
        outbound.reply(&Packet::PingReq);
        self.sent += 1;
        Ping(self.sent)
    }

    pub(super) fn on_answer(&mut self) {
        self.answered = self.sent.min(self.answered + 1);
    }

    pub(super) fn is_answered(&self, ping: Ping) -> bool {
        self.answered >= ping.0
    }
}

fn keep_alive(link: &Link) -> Duration {
    Duration::from_secs(link.agreement.keep_alive_secs.into())
}
