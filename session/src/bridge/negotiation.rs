//! Finds the best CONNECT that the upstream at one URL accepts.
//!
//! Few upstreams say what they dislike. So the bridge asks for less and less, until one accepts. But
//! the earlier attempts may have failed for a passing reason, such as a restart. Unless the upstream
//! has named the cause, the bridge therefore settles for less only in a second round.

use std::collections::VecDeque;

use keelmq_protocol::{QoS, Reason};

use crate::link::Offer;

pub(super) struct Negotiation {
    /// The best first.
    all: Vec<Offer>,
    /// Those that this round has yet to try. It is never empty.
    left: VecDeque<Offer>,
    /// The first failure whose cause the upstream has not named.
    unexplained: Option<String>,
    pub(super) is_second_round: bool,
    /// Whether the upstream has said in this round that it takes no retained messages.
    pub(super) refuses_retain: bool,
}

pub(super) enum Failure {
    /// With the text for the operator.
    Refused(Reason, String),
    /// The upstream may dislike the offer, or the network may have failed.
    HungUp(String),
    /// No other offer would help.
    Other(String),
}

impl Negotiation {
    pub(super) fn new(all: Vec<Offer>) -> Self {
        let left = all.clone().into();
        Self { all, left, unexplained: None, is_second_round: false, refuses_retain: false }
    }

    pub(super) fn offer(&self) -> Offer {
        self.left[0]
    }

    /// For an offer that has been accepted: whether a better one deserves another try.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.unexplained.is_some() && !self.is_second_round
    }

    /// That round asks for no less than the upstream has just accepted.
    pub(super) fn begin_second_round(&mut self) {
        let accepted = self.offer();
        let is_accepted = |it: &Offer| {
            Offer { will: accepted.will, ..*it } == accepted && it.has_terms_of(accepted)
        };
        let all = self.all.split_inclusive(is_accepted).next().unwrap_or_default().to_vec();
        *self = Self { is_second_round: true, ..Self::new(all) };
    }

    /// Whether it has failed for want of further offers.
    pub(super) fn is_exhausted(&self) -> bool {
        self.left.is_empty()
    }

    /// Moves on to the next offer, or else returns what is wrong with this URL.
    pub(super) fn on_failure(&mut self, failure: Failure) -> Option<String> {
        let failed = self.offer();
        let problem = match failure {
            Failure::Other(problem) => return Some(problem),
            Failure::Refused(reason, problem) if is_final(reason) => return Some(problem),
            Failure::Refused(reason, problem) if self.follow_hint(reason, failed) => problem,
            Failure::Refused(_, problem) => {
                self.left.retain(|it| it.dialect.version() == failed.dialect.version());
                self.skip(problem)
            }
            Failure::HungUp(problem) => self.skip(problem),
        };
        self.left.is_empty().then(|| self.unexplained.take().unwrap_or(problem))
    }

    fn skip(&mut self, problem: String) -> String {
        self.left.pop_front();
        self.unexplained.get_or_insert(problem).clone()
    }

    /// If `reason` names a part of the offer, no further offer has that part.
    fn follow_hint(&mut self, reason: Reason, failed: Offer) -> bool {
        let left = &mut self.left;
        match (reason, failed.will) {
            (Reason::UnsupportedProtocolVersion, _) => {
                left.retain(|it| it.dialect != failed.dialect)
            }
            (Reason::TopicNameInvalid, Some(_)) => left.retain(|it| it.will.is_none()),
            (Reason::RetainNotSupported, Some(will)) if will.retain => {
                left.retain(|it| it.will.is_none_or(|will| !will.retain));
                self.refuses_retain = true;
            }
            (Reason::QoSNotSupported, Some(will)) if will.qos > QoS::AtMostOnce => {
                let wills = left.iter_mut().filter_map(|it| it.will.as_mut());
                wills.for_each(|will| will.qos = QoS::AtMostOnce);
            }
            _ => return false,
        }
        true
    }
}

/// Whether the upstream would answer any other offer in the same way.
fn is_final(reason: Reason) -> bool {
    use Reason::*;
    let of_login = [BadUserNameOrPassword, BadAuthenticationMethod, Banned];
    let of_server = [ServerBusy, ConnectionRateExceeded, UseAnotherServer, ServerMoved];
    // A full upstream may well take a clean session, but the bridge would then keep to that.
    let of_room = [ServerUnavailable, QuotaExceeded];
    of_login.contains(&reason) || of_server.contains(&reason) || of_room.contains(&reason)
}
