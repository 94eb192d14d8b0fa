//! Replays have no gap. Repeats and order are judged as for any other subscription.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::matches;
use keelmq_storage::policy::Retention;

use super::Verdict;
use super::promises::standing;
use crate::history::{History, Way};
use crate::topics::{REPLAY_PREFIX, REPLAYS, subscription_id};

pub(super) fn a_reader_misses_only_what_it_is_told_of(history: &History) -> Verdict {
    let keeps_all =
        history.layout.policies.streams.iter().all(|it| it.retention == Retention::default());
    let (first_publish, acknowledged) =
        (history.publishes.first().map(|it| it.sent), history.acknowledged());
    for filter in REPLAYS {
        let (id, pattern) = (subscription_id(filter), &filter[REPLAY_PREFIX.len()..]);
        let mut readers = BTreeMap::new();
        for standing in standing(history, id) {
            readers.entry(standing.connection.session()).or_insert(standing.from);
        }
        let mut lengths = BTreeSet::new();
        for (reader, since) in readers {
            let read = history.received().filter(|it| Some(it.0) == reader);
            let read = read.filter(|it| Some(it.2.way()) == id.map(Way::Replayed));
            let read = BTreeMap::from_iter(read.map(|(_, packet_id, it)| (packet_id, it)));
            let stray = read.values().find(|it| !matches(pattern, &it.topic)).map(|it| it.label);
            ensure!(stray.is_none(), "{reader:?} got {stray:?} for {filter}");

            let gaps = read.values().filter_map(|it| it.user_property("replay-skipped"));
            let skipped: usize = gaps.map(|count| count.parse::<usize>().unwrap()).sum();
            let got = BTreeSet::from_iter(read.values().map(|it| it.label.message));
            let due = acknowledged.iter().map(|(first, _)| first);
            let due = due
                .filter(|it| (keeps_all || since < it.sent) && matches(pattern, &it.draft.topic));
            let missed =
                Vec::from_iter(due.map(|it| it.label).filter(|it| !got.contains(&it.message)));
            let most = if keeps_all { 0 } else { skipped };
            ensure!(
                missed.len() <= most,
                "{reader:?} missed {missed:?}, and was told of {skipped}"
            );
            if keeps_all || Some(since) < first_publish {
                lengths.insert(read.len() + skipped);
            }
        }
        ensure!(lengths.len() <= 1, "the readers of {filter} account for {lengths:?} messages");
    }
    Ok(())
}
