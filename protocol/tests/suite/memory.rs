//! What is allocated, counted exactly.

use allocation_counter::measure;
use keelmq_protocol::*;

use crate::{ID, encoded, wire};

#[test]
fn messages_and_acks_pass_without_allocating() {
    let mut out = Vec::with_capacity(1024);
    for words in [
        "30 [ 'site/7/temp [ ] 00 ]",
        "32 [ 'a 0001 [ 02 00000001 03 't 26 'k 'v 23 0001 0b 01 0b 02 ] 00 ]",
        "40 [ 0001 ]",
        "50 [ 0001 80 [ 1f 'why 26 'k 'v ] ]",
        "62 [ 0001 ]",
        "70 [ 0001 92 ]",
    ] {
        let frame = wire(words);
        let used =
            measure(|| Packet::decode(&frame, Version::V5).unwrap().encode(Version::V5, &mut out));
        assert_eq!(used.count_total, 0, "{words}");
    }
}

#[test]
fn decoding_takes_at_most_eight_times_the_frame() {
    const COUNT: usize = 4097;
    let filters = vec![("", SubscriptionOptions::default()); COUNT];
    for packet in [
        Packet::Subscribe(Subscribe { id: ID, subscription_id: None, filters }),
        Packet::Unsubscribe(Unsubscribe { id: ID, filters: vec![""; COUNT] }),
        Packet::Publish(Publish {
            topic: "a",
            subscription_ids: vec![1; COUNT].into(),
            ..Publish::default()
        }),
    ] {
        let frame = encoded(&packet, Version::V5);
        let used = measure(|| drop(Packet::decode(&frame, Version::V5).unwrap()));
        assert!(used.bytes_max <= 8 * frame.len() as u64, "{}: {used:?}", packet.name());
    }
}

#[test]
fn matching_does_not_allocate() {
    let mut tree = TopicTree::<()>::default();
    (0..16).for_each(|levels| *tree.get_or_default(&("a/".repeat(levels) + "+/#")) = ());
    let (topic, mut found) = (["a"; 16].join("/"), 0);
    assert_eq!(measure(|| tree.for_each_match(&topic, |()| found += 1)).count_total, 0);
    assert_eq!(found, 16);
}

#[test]
fn a_node_takes_under_80_bytes() {
    const DEVICES: i64 = 30_000;
    let mut tree = TopicTree::<u32>::default();
    let used = measure(|| {
        (0..DEVICES).for_each(|n| *tree.get_or_default(&format!("site/{}/dev/{n}/temp", n % 7)) = 1)
    });
    let per_node = used.bytes_current / (2 * DEVICES);
    assert!(per_node < 80, "{per_node} bytes");
}

#[test]
fn memory_levels_off_under_churn() {
    let mut tree = TopicTree::<u32>::default();
    let pattern = |n| format!("client-with-a-long-name-{n}/+/{n}/#");
    let mut churn = |range: std::ops::Range<u32>| {
        for n in range {
            *tree.get_or_default(&pattern(n)) = n;
            assert_eq!(tree.remove(&pattern(n - 100)), Some(n - 100).filter(|&old| old >= 10_000));
        }
    };
    churn(10_000..11_000);
    // The hash table may double once more, when the marks of removed entries have filled it.
    let grown = measure(|| churn(11_000..30_000)).bytes_current;
    assert!(grown < 4096, "{grown} bytes");
}
