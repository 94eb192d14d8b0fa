//! Finds a poison message: one over which the upstream hangs up, or which it ignores.
//!
//! MQTT 3.1.1 has no other way to refuse a message, and the bridge would send it again for ever. But
//! a bad network ends connections too, and a full upstream hangs up on every message. So:
//!
//! 1. If links keep ending with the same message at the head of the queue, it becomes the suspect.
//! 2. The suspect is sent alone, on a link that has just stayed up for a while. A hang-up before
//!    its acknowledgement counts as a failure.
//! 3. The next link first sends a probe: a message from further back in the queue.
//! 4. The suspect becomes a dead letter only if it keeps failing after a probe has gone through.

use std::time::Duration;

use foldhash::HashMap;
use keelmq_protocol::{Position, Stage};
use keelmq_storage::message::Message;

use crate::time::Uptime;

/// How often in a row a suspect has to fail after a probe has gone through. Once is not
/// enough: the probe may have taken a full upstream's only free place.
const FAILURES_OF_POISON: u32 = 2;

/// After this many hang-ups that come long after one probe, another is tried. One such hang-up may
/// be the network's fault, and the upstream may then hold the probe in the only place of its window.
const SLOW_HANG_UPS_TO_MOVE_ON: u32 = 3;

#[derive(Default)]
pub(crate) struct PoisonDetector {
    /// The head of the queue when the last link ended.
    head: Option<Position>,
    is_suspect: bool,
    /// How often it has failed when it was sent alone.
    failures: u32,
    /// Once a probe has gone through, how often the suspect has failed since.
    overtaken: Option<u32>,
    /// Whether the next link begins with a probe.
    needs_probe: bool,
    /// How often the upstream has hung up on each probe, and on each of their topics.
    failed: HashMap<Position, u32>,
    failed_topics: HashMap<String, u32>,
    /// A probe that the upstream may hold. No other is begun before that one has ended.
    unfinished: Option<Position>,
    /// How often the upstream has hung up on that one.
    slow_hang_ups: u32,
}

/// What the next link does about the head of the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Treatment {
    Send,
    /// Sends the suspect alone.
    Try(Position),
    DeadLetter(Position),
}

/// A message that is sent ahead of the suspect.
pub(crate) struct Probe {
    pub(crate) position: Position,
    topic: String,
    pub(crate) sent_at: Uptime,
    pub(crate) is_delivered: bool,
}

/// How a link has ended.
pub(crate) struct Evidence {
    /// `None` if the queue was empty.
    pub(crate) head: Option<Position>,
    /// If the upstream has hung up or ignored it: how long after the head was sent, or else the probe.
    pub(crate) hung_up_after: Option<Duration>,
    pub(crate) was_head_sent: bool,
    pub(crate) probe: Option<Probe>,
    pub(crate) round_trip: Duration,
}

/// How long the link has to stay up before a suspect is sent.
pub(crate) fn quiet_time(round_trip: Duration) -> Duration {
    4 * reaction_time(round_trip)
}

fn reaction_time(round_trip: Duration) -> Duration {
    (4 * round_trip).max(Duration::from_millis(250))
}

impl PoisonDetector {
    pub(crate) fn treatment(&self) -> Treatment {
        match (self.head, self.overtaken) {
            (Some(head), Some(FAILURES_OF_POISON..)) => Treatment::DeadLetter(head),
            (Some(head), _) if self.is_suspect => Treatment::Try(head),
            _ => Treatment::Send,
        }
    }

    pub(crate) fn failures(&self) -> u32 {
        self.failures
    }

    pub(crate) fn needs_probe(&self) -> bool {
        self.needs_probe
    }

    /// Of the `waiting` messages behind the first, the one that the upstream is likeliest to take:
    /// it has not been tried, its topic has not failed, and it is much smaller than the suspect.
    pub(crate) fn choose_probe<'a>(
        &self,
        waiting: impl Iterator<Item = (Position, Stage, &'a Message)>,
        now: Uptime,
    ) -> Option<Probe> {
        let waiting = Vec::from_iter(waiting);
        // If the suspect has had its PUBREL, the upstream has taken it, and its window may be full.
        let ((.., suspect), later) =
            waiting.split_first().filter(|(it, _)| it.1 != Stage::Released)?;
        // If a topic's newest retained value went first, an older one would replace it for good.
        let mut retained = HashMap::<&str, Vec<Position>>::default();
        for (at, _, it) in waiting.iter().filter(|(.., it)| it.parts().retain) {
            retained.entry(it.topic()).or_default().push(*at);
        }
        let may_overtake = later.iter().filter(|(at, stage, it)| {
            let updates = retained.get(it.topic()).map_or(&[][..], Vec::as_slice);
            *stage != Stage::Released && !matches!(updates, [_, .., newest] if newest == at)
        });
        let &(position, _, message) = may_overtake.min_by_key(|(at, _, it)| {
            let topic_failures = self.failed_topics.get(it.topic()).copied().unwrap_or(0)
                + u32::from(it.topic() == suspect.topic());
            let is_as_large = it.parts().size() > suspect.parts().size() / 2;
            (self.unfinished != Some(*at), self.failed.get(at), topic_failures, is_as_large)
        })?;
        Some(Probe { position, topic: message.topic().into(), sent_at: now, is_delivered: false })
    }

    /// Returns whether the link has brought the queue, or the search, any further.
    pub(crate) fn weigh(&mut self, evidence: Evidence) -> bool {
        let Evidence { head, hung_up_after, was_head_sent, probe, round_trip } = evidence;
        if head != self.head {
            self.move_on(head);
            return true;
        }
        if !self.is_suspect {
            self.is_suspect = head.is_some() && hung_up_after.is_some();
            return false;
        }
        match probe {
            Some(probe) if probe.is_delivered => {
                (self.overtaken, self.unfinished) = (Some(0), None);
            }
            // The head waits until the probe has ended.
            Some(probe) if !was_head_sent => {
                return self.on_probe_cut_off(probe, hung_up_after, round_trip);
            }
            _ => {}
        }
        if hung_up_after.is_none() || !was_head_sent {
            (self.overtaken, self.needs_probe) = (None, self.unfinished.is_some());
            return false;
        }
        self.failures = self.failures.saturating_add(1);
        self.overtaken.iter_mut().for_each(|failures| *failures += 1);
        self.needs_probe = self.overtaken.is_none();
        true
    }

    fn on_probe_cut_off(
        &mut self,
        probe: Probe,
        hung_up_after: Option<Duration>,
        round_trip: Duration,
    ) -> bool {
        let earlier = if self.unfinished == Some(probe.position) { self.slow_hang_ups } else { 0 };
        self.slow_hang_ups = earlier + u32::from(hung_up_after.is_some());
        let has_failed = hung_up_after.is_some_and(|time| time < reaction_time(round_trip))
            || self.slow_hang_ups >= SLOW_HANG_UPS_TO_MOVE_ON;
        self.unfinished = (!has_failed).then_some(probe.position);
        if has_failed {
            *self.failed.entry(probe.position).or_default() += 1;
            *self.failed_topics.entry(probe.topic).or_default() += 1;
            self.needs_probe = false;
        }
        has_failed
    }

    /// The new head needs no further probe if it has failed as one before another went through.
    fn move_on(&mut self, head: Option<Position>) {
        let was_poison = matches!(self.treatment(), Treatment::DeadLetter(_));
        let old = std::mem::replace(self, Self { head, ..Self::default() });
        if was_poison && head.is_some_and(|head| old.failed.contains_key(&head)) {
            (self.is_suspect, self.overtaken) = (true, Some(0));
            self.failed = old.failed;
        }
    }
}

#[cfg(test)]
mod tests {
    use keelmq_protocol::QoS;
    use keelmq_storage::message::Parts;

    use super::*;

    const HEAD: Position = Position(7);

    /// What happens on one link.
    #[derive(Clone, Copy)]
    enum Link {
        HeadFails,
        HeadFailsLate,
        HeadTimesOut,
        ProbeFails,
        ProbePassesAndHeadFails,
    }
    use Link::*;

    /// Begins with the two links that make the head a suspect.
    fn after(links: &[Link]) -> PoisonDetector {
        let mut detector = PoisonDetector::default();
        for link in [HeadFails; 2].iter().chain(links) {
            let is_delivered = matches!(link, ProbePassesAndHeadFails);
            let (position, sent_at) = (HEAD.next(), Uptime::ZERO);
            let probe = Probe { position, topic: "b".into(), sent_at, is_delivered };
            let millis = if matches!(link, HeadFailsLate) { 900 } else { 10 };
            detector.weigh(Evidence {
                head: Some(HEAD),
                hung_up_after: (!matches!(link, HeadTimesOut))
                    .then_some(Duration::from_millis(millis)),
                was_head_sent: !matches!(link, ProbeFails),
                probe: matches!(link, ProbeFails | ProbePassesAndHeadFails).then_some(probe),
                round_trip: Duration::from_millis(10),
            });
        }
        detector
    }

    #[test]
    fn a_message_is_poison_only_if_it_keeps_failing_after_a_probe_has_passed() {
        for (links, is_poison) in [
            (vec![HeadFails; 50], false),
            ([HeadFails, ProbeFails].repeat(50), false),
            (vec![HeadFails, ProbePassesAndHeadFails], false),
            (vec![HeadFails, ProbePassesAndHeadFails, HeadTimesOut, HeadFails, HeadFails], false),
            (vec![HeadFailsLate; 50], false),
            (vec![HeadFailsLate, ProbePassesAndHeadFails, HeadFailsLate], true),
            (vec![HeadFails, ProbePassesAndHeadFails, HeadFails], true),
        ] {
            let expected =
                if is_poison { Treatment::DeadLetter(HEAD) } else { Treatment::Try(HEAD) };
            assert_eq!(after(&links).treatment(), expected);
        }
    }

    #[test]
    fn the_probe_is_the_first_of_those_least_like_what_has_failed() {
        let chosen = |detector: &PoisonDetector, queue: &[(&str, usize)]| {
            let messages = Vec::from_iter(queue.iter().map(|(topic, size)| {
                let (topic, payload) = (topic.as_bytes(), &vec![0; *size]);
                let (qos, publisher, properties) = (QoS::AtLeastOnce, &[], &[]);
                let (retain, expires_at) = (topic == b"retained", None);
                Message::new(Parts {
                    qos,
                    retain,
                    expires_at,
                    topic,
                    publisher,
                    properties,
                    payload,
                })
            }));
            let waiting = (HEAD.0..).zip(&messages).map(|(n, it)| (Position(n), Stage::Unsent, it));
            detector.choose_probe(waiting, Uptime::ZERO).map(|probe| probe.position.0 - HEAD.0)
        };
        let fresh = after(&[HeadFails]);
        assert_eq!(chosen(&fresh, &[("a", 90)]), None);
        assert_eq!(chosen(&fresh, &[("a", 90), ("a", 90), ("a", 80)]), Some(1));
        assert_eq!(chosen(&fresh, &[("a", 90), ("a", 90), ("a", 9), ("a", 1)]), Some(2));
        assert_eq!(chosen(&fresh, &[("a", 90), ("a", 9), ("b", 90)]), Some(2));
        assert_eq!(chosen(&fresh, &[("retained", 90), ("retained", 9)]), None);
        assert_eq!(chosen(&fresh, &[("retained", 90), ("retained", 90), ("retained", 9)]), Some(1));
        let tried = after(&[HeadFails, ProbeFails]);
        assert_eq!(chosen(&tried, &[("a", 9), ("b", 9), ("b", 9), ("c", 9)]), Some(3));
    }
}
