//! What a bridge has found out about an upstream that does not announce its limits.
//!
//! Such an upstream hangs up or stays silent, and so does a bad network. So no single failure
//! teaches anything. None of this is stored: the bridge finds it out again after a restart.

use std::time::Duration;

use keelmq_protocol::{Position, QoS, Reason, Stage};

use super::offer::Offer;
use super::pace::RateEstimate;
use crate::time::Uptime;

/// How long a bridge goes on making the offer that it has settled on, without trying better ones.
const OFFER_LIFETIME: Duration = Duration::from_secs(600);

/// After this many hang-ups in a row on the state message, it is no longer retained. After as many
/// again, it is left out.
const HANG_UPS_ON_STATE: u32 = 3;

#[derive(Default)]
pub(crate) struct Habits {
    /// The offer that the upstream has last accepted, and when the bridge settled on it.
    offer: Option<(Offer, Uptime)>,
    pub(crate) rate: RateEstimate,
    pub(crate) refuses_retain: bool,
    has_taken_retained: bool,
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
///
/// `has_failed` means that one more failure gives QoS 2 up. Silence sets it at once, and a hang-up,
/// which is more often the network's fault, only the second time.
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
    PresumedLacking {
        has_ignored_pubrel: bool,
    },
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
    /// The only offer to make, unless that has just failed or was settled on long ago.
    pub(crate) fn known_offer(&self, now: Uptime) -> Option<Offer> {
        self.offer.filter(|(_, since)| now < *since + OFFER_LIFETIME).map(|(offer, _)| offer)
    }

    pub(crate) fn on_accepted(&mut self, offer: Offer, now: Uptime) {
        if self.known_offer(now) != Some(offer) {
            self.offer = Some((offer, now));
        }
    }

    pub(crate) fn forget_offer(&mut self) {
        self.offer = None;
    }

    pub(crate) fn lacks_qos2(&self) -> bool {
        matches!(self.qos2, Qos2::PresumedLacking { .. } | Qos2::Lacking)
    }

    pub(crate) fn doubts_qos2(&self) -> bool {
        matches!(self.qos2, Qos2::Doubted { .. })
    }

    /// The upstream may have been answering nothing but pings. So the next link repeats the trial
    /// once a message has been acknowledged.
    pub(crate) fn may_have_misjudged_qos2(&self) -> bool {
        self.qos2 == Qos2::PresumedLacking { has_ignored_pubrel: true }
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
            // The hang-ups are no longer in a row, but what they have led to stays.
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
        self.refuses_retain |= ending == Ending::Refusal(Reason::RetainNotSupported);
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
        match self.qos2 {
            Doubted { has_failed } if taken.trial_pubrel => self.qos2 = Plausible { has_failed },
            PresumedLacking { .. } if taken.trial_pubrel => {
                self.qos2 = Plausible { has_failed: true }
            }
            _ => {}
        }
        self.qos2 = match self.qos2 {
            _ if taken.qos2 => Works,
            PresumedLacking { .. } if taken.any => Lacking,
            PresumedLacking { .. } if is_silent => Untried,
            known if !is_failure => known,
            Untried => Doubted { has_failed: is_silent },
            Doubted { has_failed: false } => Doubted { has_failed: true },
            Plausible { has_failed: false } => Plausible { has_failed: is_silent },
            Doubted { .. } => PresumedLacking { has_ignored_pubrel: is_silent },
            Plausible { .. } if is_silent => PresumedLacking { has_ignored_pubrel: false },
            known => known,
        };
    }

    /// Not for a KeelMQ upstream, which slows a fast sender down and discards nothing.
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

    /// The upstream has hung up on a message that was sent alone. Returns whether its retain flag
    /// may be the cause.
    ///
    /// A full upstream hangs up too, and would lose retained values if the flag were cleared. So it
    /// is cleared only if the upstream has also refused a retained will.
    pub(crate) fn on_suspect_failed(&mut self, unanswered: Option<Unanswered>) -> bool {
        let is_retained = unanswered.and_then(Unanswered::published).is_some_and(|it| it.retain);
        let may_be_flag = is_retained && !self.has_taken_retained;
        let will = self.offer.and_then(|(offer, _)| offer.will);
        self.refuses_retain |= may_be_flag && will.is_some_and(|will| !will.retain);
        may_be_flag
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
    use crate::link::Dialect;
    use Ending::{HangUp, Other, Silence};

    #[test]
    fn better_offers_are_tried_again_however_often_a_poor_one_is_accepted() {
        let offer =
            Offer { dialect: Dialect::V5, has_broker_id: false, will: None, is_clean: true };
        let mut habits = Habits::default();
        let is_known = [0, 300, 599, 600, 601].map(Duration::from_secs).map(|now| {
            let is_known = habits.known_offer(now).is_some();
            habits.on_accepted(offer, now);
            is_known
        });
        assert_eq!(is_known, [false, true, true, false, true]);
    }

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
            ([&ignored[..], &[(Other, None, Taken { any: true, ..none })]].concat(), true),
            ([&ignored[..], &[(Other, None, Taken { any: true, ..passed })]].concat(), false),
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
