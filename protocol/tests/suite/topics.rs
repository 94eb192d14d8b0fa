//! Names, filters, matching and the tree.

use std::collections::BTreeMap;

use keelmq_protocol::{Filter, Reason, TopicTree, depth, matches, validate_topic};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::seeded;

fn tree_of<'a>(patterns: impl IntoIterator<Item = &'a str>) -> TopicTree<&'a str> {
    let mut tree = TopicTree::default();
    patterns.into_iter().for_each(|pattern| *tree.get_or_default(pattern) = pattern);
    tree
}

fn visited<'a>(tree: &TopicTree<&'a str>, topic: &str) -> Vec<&'a str> {
    let mut found = Vec::new();
    tree.for_each_match(topic, |&pattern| found.push(pattern));
    found
}

#[test]
fn valid_filters_are_split_into_group_and_pattern() {
    for text in ["a", "#", "+", "/", "+/+/#", "/+", "a//b", " ", "$SYS/#", "$share", "$shared/g/a"]
    {
        assert_eq!(Filter::parse(text), Ok(Filter { group: None, pattern: text }));
    }
    for (text, pattern) in
        [("$share/g/#", "#"), ("$share/g//", "/"), ("$share/g/$share/h/a", "$share/h/a")]
    {
        let filter = Filter::parse(text).unwrap();
        assert_eq!(filter, Filter { group: Some("g"), pattern });
        assert_eq!(filter.to_string(), text);
    }
}

#[test]
fn invalid_filters_are_refused() {
    let plain = ["", "a#", "#a", "#/", "a/#/b", "##", "a+", "+a/b", "++", &"a".repeat(65_536)];
    let shared = [
        "$share/",
        "$share/g",
        "$share/g/",
        "$share//a",
        "$share/+/a",
        "$share/g#/a",
        "$share/g/a#",
    ];
    for text in plain.into_iter().chain(shared) {
        assert_eq!(Filter::parse(text).unwrap_err().reason, Reason::TopicFilterInvalid, "{text}");
    }
    assert_eq!(Filter::parse("a\0").unwrap_err().reason, Reason::MalformedPacket);
}

#[test]
fn a_forbidden_character_is_found_at_any_place_in_a_topic() {
    for character in (0..=0xFF).map(char::from) {
        let expected = match character {
            '\0' => Err(Reason::MalformedPacket),
            '+' | '#' | '\x01'..='\x1F' | '\x7F'..='\u{9F}' => Err(Reason::TopicNameInvalid),
            _ => Ok(()),
        };
        for (before, after) in (0..20).flat_map(|before| (0..20).map(move |after| (before, after)))
        {
            let topic = format!("{}{character}{}", "a".repeat(before), "/".repeat(after));
            assert_eq!(
                validate_topic(&topic).map_err(|violation| violation.reason),
                expected,
                "{topic:?}"
            );
        }
    }
}

#[test]
fn the_66_non_characters_are_refused_in_a_topic_but_not_in_a_filter() {
    let ends_of_planes = (0..=16).flat_map(|plane| [plane << 16 | 0xFFFE, plane << 16 | 0xFFFF]);
    let expected = Vec::from_iter((0xFDD0..=0xFDEF).chain(ends_of_planes));
    let mut refused = Vec::new();
    for character in '\u{A0}'..=char::MAX {
        let text = format!("a/{character}");
        if validate_topic(&text).is_err() {
            assert!(Filter::parse(&text).is_ok());
            refused.push(u32::from(character));
        }
    }
    assert_eq!(refused, expected);
}

#[test]
fn a_topic_has_1_to_65535_bytes() {
    for (len, valid) in [(0, false), (1, true), (65_535, true), (65_536, false)] {
        assert_eq!(validate_topic(&"a".repeat(len)).is_ok(), valid, "{len}");
    }
}

#[test]
fn empty_levels_count_towards_depth() {
    assert_eq!(["a", "/", "a/b/", "a//#"].map(depth), [1, 2, 3, 3]);
}

#[test]
fn wildcards_match_as_the_standard_says() {
    let rows: [(&str, &[&str], &[&str]); 10] = [
        ("a/b", &["a/b"], &["a", "a/b/", "/a/b", "A/b", "a/bc"]),
        ("a/#", &["a", "a/", "a/b/c", "a/$b"], &["ab", "b/a"]),
        ("#", &["a", "/", "a/b", "a$"], &["$a", "$SYS/a"]),
        ("+", &["a"], &["/a", "a/", "$a"]),
        ("a/+", &["a/", "a/b", "a/$b"], &["a", "a/b/c"]),
        ("+/+", &["/a", "/", "a/b"], &["a", "$a/b"]),
        ("+/#", &["a", "/", "a/b/c"], &["$a"]),
        ("a/+/#", &["a/b", "a/", "a/b/c"], &["a"]),
        ("$SYS/#", &["$SYS", "$SYS/a"], &["SYS/a"]),
        ("$SYS/+/b", &["$SYS/a/b"], &["$SYS/b"]),
    ];
    for (pattern, hits, misses) in rows {
        for topic in hits.iter().chain(misses) {
            assert_eq!(matches(pattern, topic), hits.contains(topic), "{pattern} against {topic}");
            assert_eq!(
                visited(&tree_of([pattern]), topic).len(),
                hits.contains(topic).into(),
                "{pattern}, {topic}"
            );
        }
    }
}

#[test]
fn matches_are_visited_in_the_documented_order() {
    let order = ["#", "a/#", "a/b/#", "a/b", "a/+", "+/#", "+/b", "+/+"];
    assert_eq!(visited(&tree_of(order.into_iter().rev()), "a/b"), order);
}

#[test]
fn levels_of_any_length_match_only_themselves() {
    // A dot differs from a slash in one bit.
    let levels = (0..=18).flat_map(|len| ["", ".", "é"].map(|end| "a".repeat(len) + end));
    let levels = Vec::from_iter(levels);
    let pairs = levels.iter().flat_map(|a| levels.iter().map(move |b| format!("{a}/{b}")));
    let topics = Vec::from_iter(pairs);
    let tree = tree_of(topics.iter().map(String::as_str));
    topics.iter().for_each(|topic| assert_eq!(visited(&tree, topic), [topic]));
}

#[test]
fn the_deepest_topic_needs_no_stack() {
    let deepest = || {
        let (topic, wild) = ("/".repeat(65_535), "+/".repeat(32_767) + "#");
        let mut tree = tree_of([&*topic, &*wild]);
        assert!(matches(&wild, &topic));
        assert_eq!(visited(&tree, &topic).len(), 2);
        assert!(tree.remove(&topic).is_some());
    };
    std::thread::Builder::new().stack_size(64 * 1024).spawn(deepest).unwrap().join().unwrap();
}

#[test]
fn a_wildcard_beside_every_level_of_a_deep_topic_is_tried() {
    let patterns: Vec<_> = (0..100).map(|levels| "a/".repeat(levels) + "+/#").collect();
    assert_eq!(
        visited(&tree_of(patterns.iter().map(String::as_str)), &["a"; 100].join("/")).len(),
        100
    );
}

/// The rules as they read, sharing nothing with the code under test.
fn naive_match(pattern: &str, topic: &str) -> bool {
    fn rest_matches(pattern: &[&str], topic: &[&str]) -> bool {
        match (pattern, topic) {
            (["#"], _) | ([], []) => true,
            ([level, pattern @ ..], [name, topic @ ..]) => {
                (*level == "+" || level == name) && rest_matches(pattern, topic)
            }
            _ => false,
        }
    }
    let (pattern, topic): (Vec<_>, Vec<_>) =
        (pattern.split('/').collect(), topic.split('/').collect());
    !(topic[0].starts_with('$') && ["+", "#"].contains(&pattern[0]))
        && rest_matches(&pattern, &topic)
}

const NAMES: &[&str] = &["a", "b", "", "$s", "12345678", "x12345678", "y12345678"];

fn topic() -> impl Strategy<Value = String> {
    vec(select(NAMES), 1..5).prop_map(|levels| levels.join("/"))
}

fn pattern() -> impl Strategy<Value = String> {
    let level = || prop_oneof![2 => select(NAMES), 1 => Just("+")];
    (vec(level(), 0..4), prop_oneof![3 => level(), 1 => Just("#")])
        .prop_map(|(levels, last)| [levels, vec![last]].concat().join("/"))
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn the_tree_agrees_with_a_naive_matcher_through_inserts_and_removals(
        patterns in vec(pattern(), 1..40),
        steps in vec((any::<prop::sample::Index>(), any::<bool>(), topic()), 1..100),
    ) {
        let (mut tree, mut model) = (TopicTree::<&str>::default(), BTreeMap::new());
        for (index, insert, topic) in steps {
            let pattern = index.get(&patterns).as_str();
            prop_assert_eq!(tree.get(pattern), model.get(pattern));
            prop_assert_eq!(tree.get_mut(pattern), model.get_mut(pattern));
            if insert {
                let before = std::mem::replace(tree.get_or_default(pattern), pattern);
                prop_assert_eq!(before, model.insert(pattern, pattern).unwrap_or_default());
            } else {
                prop_assert_eq!(tree.remove(pattern), model.remove(pattern));
            }
            prop_assert_eq!((tree.len(), tree.is_empty()), (model.len(), model.is_empty()));
            prop_assert_eq!(matches(pattern, &topic), naive_match(pattern, &topic));

            let mut found = visited(&tree, &topic);
            prop_assert_eq!(&found, &visited(&tree_of(model.keys().copied()), &topic), "the order depends on history");
            found.sort_unstable();
            let expected: Vec<_> = model.keys().copied().filter(|pattern| naive_match(pattern, &topic)).collect();
            prop_assert_eq!(found, expected);
        }
    }
}
