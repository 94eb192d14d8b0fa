//! Work queues and their dead letters.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::QoS;
use keelmq_storage::message::Parts;
use keelmq_storage::policy::Dispatch;

use super::Verdict;
use super::loss::{promised, standing_with};
use crate::arrival::{DEAD, DELAYED, Received, SHARED, Way};
use crate::backlogs::added;
use crate::history::{History, Moment};
use crate::label::Label;

pub fn a_job_is_done_or_becomes_a_dead_letter(history: &History) -> Verdict {
    let done = came(history, Way::Shared).chain(came(history, Way::DeadLetter));
    let done = BTreeSet::from_iter(done.filter(|it| it.1.handed_over).map(|it| it.0.message));
    let members = standing_with(history, Some(SHARED));
    for (message, from, _) in promised(history) {
        let is_owed = members.iter().any(|it| it.from < from && it.until == Moment::MAX);
        let label = Label::of(message);
        ensure!(!is_owed || done.contains(&label.message), "the group lost {label:?}");
    }
    Ok(())
}

pub fn a_job_is_given_up_as_the_policy_says(history: &History) -> Verdict {
    let limit = history.policies.queues.first().and_then(|policy| policy.max_deliveries);
    let mut deliveries = BTreeMap::<_, BTreeSet<_>>::new();
    for (session, packet_id, job) in history.received().filter(|it| it.2.is_shared()) {
        let label = Label::of(&job.message);
        ensure!(!job.message.topic().starts_with(DEAD), "the group got the letter of {label:?}");
        let places = deliveries.entry(label).or_default();
        places.insert((session, packet_id));
        ensure!(places.len() as u32 <= limit.unwrap_or(u32::MAX), "{label:?} went to {places:?}");
    }
    for (label, letter) in came(history, Way::DeadLetter) {
        let original = match &history.connections[label.connection].will {
            Some(will) if label.is_will() => &will.message,
            _ => &history.publishes[label.copy].message,
        };
        let (topic, found) =
            (format!("{DEAD}/{}", original.topic()), Label::as_published(&letter.message));
        let (topic, publisher) = (topic.as_bytes(), found.publisher);
        let is_intact = found == Parts { topic, publisher, retain: false, ..original.parts() };
        ensure!(is_intact, "the letter of {label:?} was changed");

        let property = |name| added(&letter.message, &format!("dead-letter-{name}"));
        let count = property("count").and_then(|count| count.parse::<u32>().ok());
        let is_due = match property("reason") {
            Some("refused") => history.refused.contains(&label) && count >= Some(1),
            Some("max_deliveries") => limit.is_some() && count == limit,
            _ => false,
        };
        let said = ["reason", "count", "group"].map(property);
        ensure!(is_due && said[2] == Some("g"), "{label:?} was given up with {said:?}");
    }
    Ok(())
}

/// Under `sticky` each topic is a lane, and under `single` all are one.
pub fn a_lane_is_done_in_order(history: &History) -> Verdict {
    let dispatch = history.policies.queues.first().map(|it| it.dispatch).unwrap_or_default();
    // The group goes on past a job that it gives up, or that stays with its member at QoS 2.
    let kept =
        came(history, Way::Shared).filter(|(_, it)| it.dup && it.grant.qos == QoS::ExactlyOnce);
    let mut passed = BTreeSet::from_iter(kept.chain(came(history, Way::DeadLetter)).map(|it| it.0));
    let mut latest = BTreeMap::new();
    for (label, job) in came(history, Way::Shared) {
        let (parts, topic) = (job.message.parts(), job.message.topic());
        let lane = match dispatch {
            Dispatch::Spread => continue,
            Dispatch::Sticky => topic,
            Dispatch::Single => "",
        };
        if passed.insert(label) && topic != DELAYED && !history.is_stray(label) {
            let before = latest.insert((lane, parts.publisher, parts.qos), label);
            ensure!(before < Some(label), "the group got {label:?} after {before:?}");
        }
    }
    Ok(())
}

fn came(history: &History, way: Way) -> impl Iterator<Item = (Label, &Received)> {
    let received = history.received().filter(move |it| it.2.way() == way);
    received.map(|(.., it)| (Label::of(&it.message), it))
}
