//! Judges a history. It knows nothing of sockets, clocks or faults.

use std::fmt;

use serde::Serialize;

use super::history::{History, MessageId, Published, Received};

const MAX_EXAMPLES: usize = 5;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Verdict {
    pub published: usize,
    pub acknowledged: usize,
    pub delivered: usize,
    /// QoS 1 messages that a subscriber got again, which is allowed.
    pub redelivered: usize,
    pub retained_topics: usize,
    /// Acknowledged and never delivered, counted for each subscriber.
    pub lost: Violations,
    /// QoS 2 messages that a subscriber got again.
    pub duplicated: Violations,
    /// First deliveries that came after a later message of the same publisher.
    pub reordered: Violations,
    /// Deliveries of something that was never published.
    pub corrupt: Violations,
    pub lost_sessions: Violations,
    /// Topics whose retained message is missing, or older than the last that was acknowledged.
    pub lost_retained: Violations,
}

/// How often one rule was broken, and the first few times.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Violations {
    pub count: usize,
    pub examples: Vec<String>,
}

pub fn check(history: &History) -> Verdict {
    let mut verdict = Verdict::default();
    for (index, publisher) in history.publishers.iter().enumerate() {
        verdict.published += publisher.acknowledged.len();
        verdict.acknowledged += publisher.acknowledged.iter().filter(|&&told| told).count();
        verdict.check_retained(index, publisher, history);
    }
    for subscriber in &history.subscribers {
        verdict.check_deliveries(&history.publishers, subscriber);
    }
    for client_id in &history.lost_sessions {
        verdict.lost_sessions.add(|| format!("{client_id} was told that it had no session"));
    }
    verdict
}

/// Whether a subscriber has every message that was acknowledged.
pub(crate) fn is_complete(publishers: &[Published], subscriber: &Received) -> bool {
    let mut verdict = Verdict::default();
    verdict.check_deliveries(publishers, subscriber);
    verdict.lost.count == 0
}

impl Verdict {
    pub fn passed(&self) -> bool {
        self.violations().iter().all(|(_, violations)| violations.count == 0)
    }

    fn violations(&self) -> [(&'static str, &Violations); 6] {
        [
            ("lost", &self.lost),
            ("duplicated at QoS 2", &self.duplicated),
            ("reordered", &self.reordered),
            ("corrupt", &self.corrupt),
            ("lost sessions", &self.lost_sessions),
            ("lost retained updates", &self.lost_retained),
        ]
    }

    fn check_deliveries(&mut self, publishers: &[Published], subscriber: &Received) {
        let client = &subscriber.client_id;
        let mut seen: Vec<_> =
            publishers.iter().map(|each| vec![false; each.acknowledged.len()]).collect();
        let mut newest = vec![0; publishers.len()];
        self.delivered += subscriber.deliveries.len();
        for _ in 0..subscriber.corrupt {
            self.corrupt.add(|| format!("{client} got a damaged payload"));
        }
        for &id @ MessageId { publisher, sequence } in &subscriber.deliveries {
            match seen.get_mut(publisher).and_then(|seen| seen.get_mut(sequence)) {
                None => self.corrupt.add(|| format!("{client} got {id}, which was never sent")),
                Some(true) if publishers[publisher].qos < 2 => self.redelivered += 1,
                Some(true) => self.duplicated.add(|| format!("{client} got {id} again")),
                Some(seen) => {
                    *seen = true;
                    let newest = &mut newest[publisher];
                    if sequence < *newest {
                        self.reordered.add(|| format!("{client} got {id} after message {newest}"));
                    }
                    *newest = sequence.max(*newest);
                }
            }
        }
        for (publisher, (published, seen)) in publishers.iter().zip(seen).enumerate() {
            let missing = |&sequence: &usize| published.acknowledged[sequence] && !seen[sequence];
            for sequence in (0..seen.len()).filter(missing) {
                let (id, qos) = (MessageId { publisher, sequence }, published.qos);
                self.lost.add(|| format!("{client} never got {id} (QoS {qos})"));
            }
        }
    }

    /// A later update may have been stored without its acknowledgement getting through.
    fn check_retained(&mut self, index: usize, publisher: &Published, history: &History) {
        self.retained_topics += publisher.retained.len();
        for (topic, &sequence) in &publisher.retained {
            let due = MessageId { publisher: index, sequence };
            let allowed = sequence..publisher.acknowledged.len();
            match history.retained.get(topic) {
                Some(held) if held.publisher == index && allowed.contains(&held.sequence) => {}
                Some(held) => self.lost_retained.add(|| format!("{topic} holds {held}, not {due}")),
                None => self.lost_retained.add(|| format!("{topic} holds nothing, not {due}")),
            }
        }
    }
}

impl Violations {
    fn add(&mut self, describe: impl FnOnce() -> String) {
        self.count += 1;
        if self.examples.len() < MAX_EXAMPLES {
            self.examples.push(describe());
        }
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "message {} of publisher {}", self.sequence, self.publisher)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [
            ("published", self.published),
            ("acknowledged", self.acknowledged),
            ("delivered", self.delivered),
            ("redelivered at QoS 1", self.redelivered),
            ("retained topics", self.retained_topics),
        ];
        for (name, count) in counts {
            writeln!(f, "{name:22}{count:>10}")?;
        }
        for (name, Violations { count, examples }) in self.violations() {
            writeln!(f, "{name:22}{count:>10}")?;
            examples.iter().try_for_each(|example| writeln!(f, "    {example}"))?;
        }
        write!(f, "{}", if self.passed() { "PASSED" } else { "FAILED" })
    }
}
