//! What a bridge has found out about an upstream that does not announce its limits.
//!
//! Such an upstream hangs up or stays silent, and so does a bad network. So no single failure
//! teaches anything. None of this is stored: the bridge finds it out again after a restart.

use std::time::Duration;

use keelmq_protocol::{Position, QoS, Reason, Stage};

use super::offer::Offer;
use super::pace::RateEstimate;

/// After this many hang-ups in a row on the state message, it is no longer retained. After as many
/// again, it is left out.
const HANG_UPS_ON_STATE: u32 = 3;

#[derive(Default)]
pub(crate) struct Habits {
    /// What it has accepted in the last attempt.
    pub(crate) offer: Option<Offer>,
    pub(crate) rate: RateEstimate,
    pub(crate) refuses_retain: bool,
    has_taken_retained: bool,
    /// The next link finds out whether it hangs up on this message because of its retain flag.
    pub(crate) retain_suspect: Option<Position>,
    qos2: Qos2,
    hang_ups_on_state: u32,
    /// A link has ended for lack of an acknowledgement, and none has come since.
    pub(crate) is_stalled: bool,
    /// How many links in a row have ended in silence without any acknowledgement.
    pub(crate) silent_links: u32,
    /// How long its slow answers have lately taken.
    pub(crate) lateness: Duration,
}

/// Whether an MQTT 3.1.1 upstream has QoS 2. It cannot say so.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Qos2 {
    #[default]
    Untried,
    /// A link has ended over QoS 2. The next begins with a PUBREL, which must get its PUBCOMP.
    Doubted {
        has_failed: bool,
    },
    /// It has sent that PUBCOMP.
    Plausible {
        has_failed: bool,
    },
    /// It has failed twice, but has yet to take anything at QoS 1 either.
    PresumedLacking,
    Lacking,
    Works,
}

/// What the upstream has done right on one link.
#[derive(Clone, Copy, Default)]
pub(crate) struct Taken {
    /// It has acknowledged a message.
    pub(crate) any: bool,
    pub(crate) ping: bool,
    pub(crate) retained: bool,
    pub(crate) qos2: bool,
    /// It has answered the PUBREL that tests for QoS 2.
    pub(crate) trial_pubrel: bool,
}

/// The oldest packet that the upstream has yet to answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unanswered {
    /// This many SUBSCRIBEs and UNSUBSCRIBEs.
    Filters {
        packets: usize,
        has_qos2: bool,
    },
    /// The PUBREL that tests for QoS 2.
    TrialPubRel,
    /// The ping behind a retained copy of a message that it has just taken without the flag.
    TrialCopy,
    Delivery(Position, Stage, Option<Published>),
}

/// How a PUBLISH has gone out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Published {
    pub(crate) qos: QoS,
    pub(crate) retain: bool,
    /// How many others went in the second before it.
    pub(crate) preceded_by: u64,
}

/// What has ended a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    HangUp,
    /// The upstream has answered pings, and not what it was sent before them.
    Silence,
    /// It has said why it takes no more, in an acknowledgement or a DISCONNECT.
    Refusal(Reason),
    Other,
}

impl Habits {
    pub(crate) fn lacks_qos2(&self) -> bool {
        matches!(self.qos2, Qos2::PresumedLacking | Qos2::Lacking)
    }

    pub(crate) fn doubts_qos2(&self) -> bool {
        matches!(self.qos2, Qos2::Doubted { .. })
    }

    pub(crate) fn takes_state(&self) -> bool {
        self.hang_ups_on_state < 2 * HANG_UPS_ON_STATE
    }

    pub(crate) fn retains_state(&self) -> bool {
        self.hang_ups_on_state < HANG_UPS_ON_STATE && !self.refuses_retain
    }

    /// `is_answered` tells of the ping behind the message to `remote_state_topic`, if there was one.
    pub(crate) fn learn_state(&mut self, ending: Ending, is_answered: Option<bool>, taken: Taken) {
        let count = &mut self.hang_ups_on_state;
        match (is_answered, ending) {
            (Some(true), _) => *count -= *count % HANG_UPS_ON_STATE,
            (Some(false), Ending::HangUp) => *count += 1,
            // It hangs up without that message too.
            (None, Ending::HangUp) if !taken.any && !taken.ping => *count = 0,
            _ => {}
        }
    }

    /// Takes in how a link has ended.
    pub(crate) fn learn(&mut self, ending: Ending, unanswered: Option<Unanswered>, taken: Taken) {
        let is_silent = ending == Ending::Silence;
        self.has_taken_retained |= taken.retained;
        self.refuses_retain |= ending == Ending::Refusal(Reason::RetainNotSupported)
            || (ending, unanswered) == (Ending::HangUp, Some(Unanswered::TrialCopy));
        self.is_stalled |= is_silent && matches!(unanswered, Some(Unanswered::Delivery(..)));
        self.silent_links = if taken.any { 0 } else { self.silent_links + u32::from(is_silent) };
        if ending == Ending::Refusal(Reason::QoSNotSupported) {
            self.qos2 = Qos2::Lacking;
        }
    }

    /// For a link over MQTT 3.1.1.
    pub(crate) fn learn_qos2(&mut self, ending: Ending, it: Option<Unanswered>, taken: Taken) {
        use Qos2::*;
        let is_silent = ending == Ending::Silence;
        let is_failure = (is_silent || ending == Ending::HangUp) && it.is_some_and(is_qos2);
        if let (Doubted { has_failed }, true) = (self.qos2, taken.trial_pubrel) {
            self.qos2 = Plausible { has_failed };
        }
        self.qos2 = match self.qos2 {
            _ if taken.qos2 => Works,
            PresumedLacking if taken.any => Lacking,
            PresumedLacking if is_silent => Untried,
            known if !is_failure => known,
            Untried => Doubted { has_failed: is_silent },
            Doubted { has_failed: false } => Doubted { has_failed: true },
            Plausible { has_failed: false } => Plausible { has_failed: is_silent },
            Doubted { .. } => PresumedLacking,
            Plausible { .. } if is_silent => PresumedLacking,
            known => known,
        };
    }

    /// For an upstream that is no KeelMQ. That one holds a fast sender back, and discards nothing.
    pub(crate) fn learn_rate(&mut self, ending: Ending, unanswered: Option<Unanswered>) {
        let is_certain = ending == Ending::Refusal(Reason::MessageRateTooHigh);
        let may_be_rate =
            matches!(ending, Ending::Silence | Ending::Refusal(Reason::QuotaExceeded));
        match unanswered.and_then(Unanswered::published) {
            Some(it) if is_certain || may_be_rate => {
                self.rate.on_overrun(it.preceded_by, is_certain)
            }
            _ => self.rate.on_other_end(),
        }
    }

    /// The upstream has hung up on a message that was sent alone, for the nth time.
    ///
    /// Few links try it without its retain flag. An upstream that was merely full, and has room again
    /// on just that link, gets the message twice.
    pub(crate) fn on_suspect_failed(&mut self, unanswered: Option<Unanswered>, nth: u32) {
        if let Some(Unanswered::Delivery(at, _, Some(Published { retain: true, .. }))) = unanswered
            && nth % 16 == 1
            && !self.has_taken_retained
        {
            self.retain_suspect = Some(at);
        }
    }
}

impl Unanswered {
    pub(crate) fn published(self) -> Option<Published> {
        let Self::Delivery(.., published) = self else { return None };
        published
    }
}

fn is_qos2(unanswered: Unanswered) -> bool {
    matches!(unanswered, Unanswered::TrialPubRel | Unanswered::Filters { has_qos2: true, .. })
        || unanswered.published().is_some_and(|it| it.qos == QoS::ExactlyOnce)
}

#[cfg(test)]
mod tests {
    use super::*;
    use Ending::{HangUp, Other, Silence};

    #[test]
    fn qos_2_is_given_up_only_after_failures_that_no_bad_network_explains() {
        let publish = |qos| {
            let published = Published { qos, retain: false, preceded_by: 0 };
            Some(Unanswered::Delivery(Position(0), Stage::Published, Some(published)))
        };
        let (two, one) = (publish(QoS::ExactlyOnce), publish(QoS::AtLeastOnce));
        let (trial, none) = (Some(Unanswered::TrialPubRel), Taken::default());
        let (passed, works) = (Taken { trial_pubrel: true, ..none }, Taken { qos2: true, ..none });
        let ignored = [(Silence, two, none), (Silence, trial, none)];
        for (case, (links, lacks_it)) in [
            (vec![(HangUp, two, none), (HangUp, trial, none)], false),
            (vec![(HangUp, two, none), (HangUp, trial, none), (HangUp, trial, none)], true),
            (vec![(HangUp, two, none), (Other, trial, none), (HangUp, None, none)], false),
            ([(HangUp, two, none), (HangUp, two, passed)].repeat(9), false),
            (ignored.to_vec(), true),
            (vec![(Silence, two, none), (Silence, two, passed)], true),
            ([&ignored[..], &[(Silence, one, none)]].concat(), false),
            ([&[(HangUp, None, works)], &ignored[..]].concat(), false),
        ]
        .into_iter()
        .enumerate()
        {
            let mut habits = Habits::default();
            links.into_iter().for_each(|(end, it, taken)| habits.learn_qos2(end, it, taken));
            assert_eq!(habits.lacks_qos2(), lacks_it, "case {case}");
        }
    }
}
