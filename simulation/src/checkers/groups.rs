//! Work queues and their dead letters. That no job is lost is judged with the other losses.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::QoS;
use keelmq_storage::policy::Dispatch;

use super::Verdict;
use crate::history::{History, Received, Way};
use crate::topics::DEAD;

pub(super) fn a_job_is_given_up_as_the_policy_says(history: &History) -> Verdict {
    let limit = history.layout.policies.queues.first().and_then(|policy| policy.max_deliveries);
    let mut deliveries = BTreeMap::<_, BTreeSet<_>>::new();
    for (session, packet_id, job) in history.received().filter(|it| it.2.way() == Way::Job) {
        let label = job.label;
        ensure!(!job.topic.starts_with(DEAD), "the group got the dead letter of {label:?}");
        let places = deliveries.entry(label).or_default();
        places.insert((session, packet_id));
        ensure!(places.len() as u32 <= limit.unwrap_or(u32::MAX), "{label:?} went to {places:?}");
    }
    for letter in came(history, Way::DeadLetter) {
        let said = ["reason", "count", "group"]
            .map(|it| letter.user_property(&format!("dead-letter-{it}")));
        let count = said[1].and_then(|count| count.parse::<u32>().ok());
        let is_due = match said[0] {
            Some("refused") => history.refused_jobs.contains(&letter.label) && count >= Some(1),
            Some("max_deliveries") => limit.is_some() && count == limit,
            _ => false,
        };
        ensure!(is_due && said[2] == Some("g"), "{:?} was given up with {said:?}", letter.label);
    }
    Ok(())
}

/// Under `sticky` the ordering key is the topic, and under `single` all jobs have the same.
pub(super) fn jobs_with_one_key_are_done_in_order(history: &History) -> Verdict {
    let dispatch = history.layout.policies.queues.first().map(|it| it.dispatch).unwrap_or_default();
    // The group goes on past a job that it gives up, or that stays with its member at QoS 2.
    let kept = came(history, Way::Job).filter(|it| it.dup && it.qos == QoS::ExactlyOnce);
    let mut passed =
        BTreeSet::from_iter(kept.chain(came(history, Way::DeadLetter)).map(|it| it.label));
    let mut latest = BTreeMap::new();
    for job in came(history, Way::Job) {
        let key = match dispatch {
            Dispatch::Spread => continue,
            Dispatch::Sticky => &*job.topic,
            Dispatch::Single => "",
        };
        let label = job.label;
        if passed.insert(label) && !job.is_delayed() && !history.is_unordered(label) {
            let before =
                latest.insert((key, history.publisher(label), history.original(label).qos), label);
            ensure!(before < Some(label), "the group got {label:?} after {before:?}");
        }
    }
    Ok(())
}

fn came(history: &History, way: Way) -> impl Iterator<Item = &Received> {
    history.received().map(|(.., it)| it).filter(move |it| it.way() == way)
}
