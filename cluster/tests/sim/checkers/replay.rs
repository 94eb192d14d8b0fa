//! Replays have no gap. Repeats and order are judged as for any other subscription.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::matches;

use super::Verdict;
use super::loss::standing_with;
use crate::arrival::Way;
use crate::backlogs::{REPLAY, REPLAYS, added, subscription_id};
use crate::history::History;
use crate::label::Label;

pub fn a_reader_misses_only_what_it_is_told_of(history: &History) -> Verdict {
    let keeps_all = history.policies.streams.iter().all(|it| it.retention == Default::default());
    let first_publish = history.publishes.first().map(|it| it.submitted);
    for filter in REPLAYS {
        let (id, pattern) = (subscription_id(filter), &filter[REPLAY.len()..]);
        let mut readers = BTreeMap::new();
        for it in standing_with(history, id) {
            readers.entry(history.connections[it.change.connection].session).or_insert(it.from);
        }
        let mut lengths = BTreeSet::new();
        for (reader, since) in readers {
            let read = history.received().filter(|it| Some(it.0) == reader);
            let read = read.filter(|it| Some(it.2.way()) == id.map(Way::Replayed));
            let read = BTreeMap::from_iter(read.map(|(_, packet_id, it)| (packet_id, &it.message)));
            let stray = read.values().find(|it| !matches(pattern, it.topic()));
            ensure!(stray.is_none(), "{reader:?} got {stray:?} for {filter}");

            let gaps = read.values().filter_map(|it| added(it, "replay-skipped"));
            let skipped: usize = gaps.map(|count| count.parse::<usize>().unwrap()).sum();
            let got = BTreeSet::from_iter(read.values().map(|it| Label::of(it).message));
            let owed = history.acknowledged().into_iter().map(|(first, _)| first);
            let owed = owed.filter(|it| keeps_all || since < it.submitted);
            let owed = owed.filter(|it| matches(pattern, it.message.topic()));
            let labels = owed.map(|it| Label::of(&it.message));
            let missed = Vec::from_iter(labels.filter(|it| !got.contains(&it.message)));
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
