use std::collections::BTreeSet;

use super::rig::*;
use crate::disk::Family;
use crate::ids::{ShardId, ShardSet};
use crate::log::{Command, DownShards};
use crate::policy::Declaration;
use crate::route::Targets;
use crate::session::{Connect, Will};
use crate::shard::Shard;

const WILL_BYTES: usize = 256 << 10;

fn with_will(client: u64, delay_secs: u32) -> Connect {
    let message = message(&client.to_string(), &vec![7; WILL_BYTES]);
    Connect { will: Some(Will { message, delay_secs, expiry_secs: None }), ..hello(client) }
}

/// The number and the topic of each will in the outbox.
fn posted(rig: &Rig) -> Vec<(u64, String)> {
    let entries =
        rig.shard.outbox().after(0).filter_map(|(number, it)| Some((number, it.entry()?)));
    entries.map(|(number, entry)| (number, entry.message.topic().into())).collect()
}

/// Confirms wills until none is left, and returns their topics.
fn drain(rig: &mut Rig) -> Vec<String> {
    let mut all = Vec::new();
    while let (numbers, topics) = posted(rig).into_iter().unzip::<_, _, Vec<_>, Vec<_>>()
        && !topics.is_empty()
    {
        all.extend(topics);
        rig.apply([Command::Confirm(numbers)]);
        rig.settle();
        assert!(posted(rig).len() * WILL_BYTES <= 1 << 20);
    }
    all
}

#[test]
fn a_will_is_written_once_and_takes_no_memory() {
    let mut rig = Rig::new(Declaration::default(), false);
    rig.apply((0..20).map(|it| command_of(with_will(it, 60))));
    assert!(rig.checkpoint() > 20 * WILL_BYTES);
    rig.apply(Vec::from_iter((0..20).map(|it| rig.disconnect(it))));
    assert!(rig.checkpoint() < 4096);

    let disk = rig.shard.context.tables.disk.clone();
    let load = || rig.shard = Shard::load(ShardId(0), disk).unwrap();
    assert!(allocation_counter::measure(load).bytes_max < WILL_BYTES as u64);
    rig.now = rig.now.after_secs(60);
    rig.settle();
    assert_eq!((drain(&mut rig).len(), rig.stored_keys(Family::Messages)), (20, 0));
}

#[test]
fn a_storm_of_wills_for_a_shard_that_is_down_fills_the_outbox_only_to_its_bound() {
    let mut rig = Rig::new(Declaration::default(), false);
    rig.apply((0..200).map(|it| command_of(Connect { expiry_secs: 0, ..with_will(it, 0) })));
    rig.apply([command_of(Connect { expiry_secs: 1, ..hello(200) })]);
    let shards = ShardSet::from_iter([ShardId(1)]);
    rig.apply([Command::SetDown(Some(DownShards { shards, of: 2 })), Command::Restart]);
    for _ in 0..100 {
        rig.settle();
        let route =
            |(number, _)| Command::Routed(number, Targets { shards, ..Targets::default() }.into());
        rig.apply(posted(&rig).into_iter().map(route));
    }
    assert!((120..=132).contains(&posted(&rig).len()), "32 MiB are 128 of them");

    rig.now = rig.now.after_secs(1);
    rig.settle();
    assert_eq!(rig.shard.sessions.counts.expired, 1, "a session without a will does not wait");
    assert_eq!(rig.shard.deadline(), None, "no tick could get further");

    rig.apply([Command::SetDown(None)]);
    let topics = drain(&mut rig);
    assert_eq!((topics.len(), BTreeSet::from_iter(&topics).len()), (200, 200));
    assert!(rig.shard.is_empty());
}

#[test]
fn a_client_that_returns_neither_cancels_nor_overtakes_a_will_that_waits() {
    let mut rig = Rig::new(Declaration::default(), true);
    rig.apply((0..30).map(|it| command_of(with_will(it, 0))));
    rig.apply(Vec::from_iter((0..30).map(|it| rig.disconnect(it))));
    rig.seen.handles.clear();
    rig.apply((0..30).rev().map(|it| command_of(hello(it))));
    assert!(posted(&rig).len() * WILL_BYTES <= 3 << 20);
    let is_posted = |client: &u64| rig.shard.outbox().has_entry_of(&hello(*client).client_id);
    assert!(rig.seen.handles.keys().all(is_posted) && rig.seen.handles.contains_key(&29));
    let deferred = rig.seen.deferred.len();
    assert!(deferred > 0 && deferred + rig.seen.handles.len() == 30);

    assert_eq!(drain(&mut rig).len(), 30);
    assert_eq!(rig.seen.caught_up.len(), deferred);
}
