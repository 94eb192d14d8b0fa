//! Finds the message over which an upstream hangs up.
//!
//! MQTT 3.1.1 has no other way to refuse one, and it would be sent again for ever. But a bad link
//! ends connections too, and an upstream that is full hangs up on every message. So the suspect is
//! sent alone, on a link that has just stayed up for a while, and any hang-up before its
//! acknowledgement counts. Then the links take turns between the suspect and a later message. The
//! suspect is blamed only if it fails again after a later one has gone through.

use std::time::Duration;

use foldhash::HashMap;
use keelmq_protocol::{Position, Stage};
use keelmq_storage::message::Message;
use tokio::time::Instant;

/// How often in a row a suspect has to fail after a later message has gone through. Once would
/// blame it whenever that message has taken a full upstream's only free place.
const FAILURES_TO_BLAME: u32 = 2;

/// After this many slow hang-ups on one later message, another is tried. A single one may be a cut
/// link, and the upstream may then hold that message in the only place of its window.
const SLOW_HANG_UPS_TO_MOVE_ON: u32 = 3;

#[derive(Default)]
pub struct Suspicion {
    /// The head of the queue when the last link ended.
    head: Option<Position>,
    is_suspect: bool,
    /// How often it has failed when it was sent alone.
    failures: u32,
    /// Once a later message has gone through, how often the suspect has failed since.
    overtaken: Option<u32>,
    /// Whether the next link begins with a later message.
    needs_later: bool,
    /// How often the upstream has hung up on each later message, and on each of their topics.
    failed: HashMap<Position, u32>,
    failed_topics: HashMap<String, u32>,
    /// A later message that the upstream may hold. No other is begun before that one has ended.
    unfinished: Option<Position>,
    /// How often the upstream has hung up on that one.
    slow_hang_ups: u32,
}

/// What the next link does about the head of the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    Send,
    Try(Position),
    SetAside(Position),
}

/// A message that is sent ahead of the suspect.
pub struct Later {
    pub position: Position,
    topic: String,
    pub sent_at: Instant,
    pub is_delivered: bool,
}

/// How a link has ended.
pub struct Evidence {
    /// `None` if the queue was empty.
    pub head: Option<Position>,
    /// If the upstream has hung up: how long after the head was sent, or else the later message.
    pub hung_up_after: Option<Duration>,
    pub was_head_sent: bool,
    pub later: Option<Later>,
    pub round_trip: Duration,
}

/// How long the link has to stay up before a suspect is sent.
pub fn quiet_time(round_trip: Duration) -> Duration {
    4 * reaction_time(round_trip)
}

fn reaction_time(round_trip: Duration) -> Duration {
    (4 * round_trip).max(Duration::from_millis(250))
}

impl Suspicion {
    pub fn treatment(&self) -> Treatment {
        match (self.head, self.overtaken) {
            (Some(head), Some(FAILURES_TO_BLAME..)) => Treatment::SetAside(head),
            (Some(head), _) if self.is_suspect => Treatment::Try(head),
            _ => Treatment::Send,
        }
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn needs_later(&self) -> bool {
        self.needs_later
    }

    /// Of the `waiting` messages behind the first, the one that the upstream is likeliest to take:
    /// it has not been tried, its topic has not failed, and it is much smaller than the suspect.
    pub fn choose_later<'a>(
        &self,
        waiting: impl Iterator<Item = (Position, Stage, &'a Message)>,
    ) -> Option<Later> {
        let waiting = Vec::from_iter(waiting);
        // The upstream has taken a released suspect, which may fill its window.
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
        let (topic, sent_at) = (message.topic().into(), Instant::now());
        Some(Later { position, topic, sent_at, is_delivered: false })
    }

    /// Returns whether the link has brought the queue, or the search, any further.
    pub fn weigh(&mut self, evidence: Evidence) -> bool {
        let Evidence { head, hung_up_after, was_head_sent, later, round_trip } = evidence;
        if head != self.head {
            self.move_on(head);
            return true;
        }
        if !self.is_suspect {
            self.is_suspect = head.is_some() && hung_up_after.is_some();
            return false;
        }
        match later {
            Some(later) if later.is_delivered => {
                (self.overtaken, self.unfinished) = (Some(0), None);
            }
            // The head waits until the later message has ended.
            Some(later) if !was_head_sent => {
                return self.on_later_cut_off(later, hung_up_after, round_trip);
            }
            _ => {}
        }
        if hung_up_after.is_none() || !was_head_sent {
            (self.overtaken, self.needs_later) = (None, self.unfinished.is_some());
            return false;
        }
        self.failures = self.failures.saturating_add(1);
        self.overtaken.iter_mut().for_each(|failures| *failures += 1);
        self.needs_later = self.overtaken.is_none();
        true
    }

    fn on_later_cut_off(
        &mut self,
        later: Later,
        hung_up_after: Option<Duration>,
        round_trip: Duration,
    ) -> bool {
        let earlier = if self.unfinished == Some(later.position) { self.slow_hang_ups } else { 0 };
        self.slow_hang_ups = earlier + u32::from(hung_up_after.is_some());
        let has_failed = hung_up_after.is_some_and(|time| time < reaction_time(round_trip))
            || self.slow_hang_ups >= SLOW_HANG_UPS_TO_MOVE_ON;
        self.unfinished = (!has_failed).then_some(later.position);
        if has_failed {
            *self.failed.entry(later.position).or_default() += 1;
            *self.failed_topics.entry(later.topic).or_default() += 1;
            self.needs_later = false;
        }
        has_failed
    }

    /// A new head that had failed before a later message went through needs no other one.
    fn move_on(&mut self, head: Option<Position>) {
        let was_blamed = matches!(self.treatment(), Treatment::SetAside(_));
        let old = std::mem::replace(self, Self { head, ..Self::default() });
        if was_blamed && head.is_some_and(|head| old.failed.contains_key(&head)) {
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
        LaterFails,
        LaterPassesAndHeadFails,
    }
    use Link::*;

    /// Begins with the two links that make the head a suspect.
    fn after(links: &[Link]) -> Suspicion {
        let mut suspicion = Suspicion::default();
        for link in [HeadFails; 2].iter().chain(links) {
            let is_delivered = matches!(link, LaterPassesAndHeadFails);
            let (position, sent_at) = (HEAD.next(), Instant::now());
            let later = Later { position, topic: "b".into(), sent_at, is_delivered };
            let millis = if matches!(link, HeadFailsLate) { 900 } else { 10 };
            suspicion.weigh(Evidence {
                head: Some(HEAD),
                hung_up_after: (!matches!(link, HeadTimesOut))
                    .then_some(Duration::from_millis(millis)),
                was_head_sent: !matches!(link, LaterFails),
                later: matches!(link, LaterFails | LaterPassesAndHeadFails).then_some(later),
                round_trip: Duration::from_millis(10),
            });
        }
        suspicion
    }

    #[test]
    fn a_message_is_blamed_only_if_it_keeps_failing_after_a_later_one_has_passed() {
        for (links, is_blamed) in [
            (vec![HeadFails; 50], false),
            ([HeadFails, LaterFails].repeat(50), false),
            (vec![HeadFails, LaterPassesAndHeadFails], false),
            (vec![HeadFails, LaterPassesAndHeadFails, HeadTimesOut, HeadFails, HeadFails], false),
            (vec![HeadFailsLate; 50], false),
            (vec![HeadFailsLate, LaterPassesAndHeadFails, HeadFailsLate], true),
            (vec![HeadFails, LaterPassesAndHeadFails, HeadFails], true),
        ] {
            let expected = if is_blamed { Treatment::SetAside(HEAD) } else { Treatment::Try(HEAD) };
            assert_eq!(after(&links).treatment(), expected);
        }
    }

    #[test]
    fn the_later_message_is_the_first_of_those_least_like_what_has_failed() {
        let chosen = |suspicion: &Suspicion, queue: &[(&str, usize)]| {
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
            suspicion.choose_later(waiting).map(|later| later.position.0 - HEAD.0)
        };
        let fresh = after(&[HeadFails]);
        assert_eq!(chosen(&fresh, &[("a", 90)]), None);
        assert_eq!(chosen(&fresh, &[("a", 90), ("a", 90), ("a", 80)]), Some(1));
        assert_eq!(chosen(&fresh, &[("a", 90), ("a", 90), ("a", 9), ("a", 1)]), Some(2));
        assert_eq!(chosen(&fresh, &[("a", 90), ("a", 9), ("b", 90)]), Some(2));
        assert_eq!(chosen(&fresh, &[("retained", 90), ("retained", 9)]), None);
        assert_eq!(chosen(&fresh, &[("retained", 90), ("retained", 90), ("retained", 9)]), Some(1));
        let tried = after(&[HeadFails, LaterFails]);
        assert_eq!(chosen(&tried, &[("a", 9), ("b", 9), ("b", 9), ("c", 9)]), Some(3));
    }
}
