//! Each line of the input is a filter to add or remove, and a topic to look up. The tree must
//! always agree with trying every pattern in turn.

#![no_main]

use std::collections::BTreeSet;

use keelmq_protocol::{Filter, TopicTree, depth, matches, validate_topic};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut tree = TopicTree::<&str>::default();
    let mut patterns = BTreeSet::new();
    for line in text.lines().take(64) {
        if let Ok(filter @ Filter { pattern, .. }) = Filter::parse(line) {
            assert_eq!(filter.to_string(), line);
            if patterns.insert(pattern) {
                assert_eq!(tree.get(pattern), None);
                *tree.get_or_default(pattern) = pattern;
            } else {
                assert_eq!(tree.remove(pattern), patterns.take(pattern));
            }
            assert_eq!(tree.len(), patterns.len());
        }

        let is_non_character = |c| matches!(c, 0xFDD0..=0xFDEF) || c % 0x1_0000 >= 0xFFFE;
        let is_barred = |c: char| "+#".contains(c) || c.is_control() || is_non_character(c as u32);
        let is_topic = (1..=65_535).contains(&line.len()) && !line.contains(is_barred);
        assert_eq!(validate_topic(line).is_ok(), is_topic);
        assert_eq!(depth(line), line.split('/').count());

        let topic = line.replace(['+', '#'], "a");
        let mut found = Vec::new();
        tree.for_each_match(&topic, |&pattern| found.push(pattern));
        found.sort_unstable();
        let expected: Vec<_> =
            patterns.iter().copied().filter(|pattern| matches(pattern, &topic)).collect();
        assert_eq!(found, expected);
    }
});
