//! Scans of the retained messages, against a map and the naive matcher.

use std::collections::BTreeMap;

use fastrand::Rng;
use keelmq_protocol::matches;
use keelmq_storage::policy::Quota;
use keelmq_storage::request::{Request, RetainedQuery};
use keelmq_storage::session::RetainedCursor;

use crate::node::Node;
use crate::random::{pick, seeds};
use crate::script::{A_WHILE, retained, text};

/// Levels that are empty, begin like each other, or sort around `/`, `$` and the key's separator.
const LEVELS: [&str; 10] = ["", "a", "ab", "a b", "a\u{1}", "\u{1}", "b", "$", "$s", "é"];

type Model = BTreeMap<String, String>;

#[test]
fn a_scan_finds_each_match_once_across_pages_and_checkpoints() {
    let mut page_turns = 0;
    for seed in seeds(4) {
        let rng = &mut Rng::with_seed(seed);
        let (mut node, mut model) =
            (Node::new([1, 3][seed as usize % 2], Quota::default()), Model::new());
        update(600, &mut node, &mut model, rng);
        for _ in 0..60 {
            update(rng.usize(..20), &mut node, &mut model, rng);
            page_turns += check_scan(&pattern(rng), &mut node, &mut model, rng);
            assert_eq!(node.totals().retained, model.len() as u64);
        }
    }
    assert!(page_turns > 0);
}

#[test]
fn a_scan_hides_the_dollar_topics_of_a_tenant_as_matching_does() {
    let names = |levels: &[&str]| {
        let longer = |names: &Vec<String>| {
            Some(
                names
                    .iter()
                    .flat_map(|it| levels.iter().map(move |level| format!("{it}/{level}")))
                    .collect(),
            )
        };
        let firsts = ["$tenant", "t"].map(String::from).to_vec();
        Vec::from_iter(std::iter::successors(Some(firsts), longer).take(4).flatten())
    };
    let (mut node, mut topics) = (Node::new(1, Quota::default()), names(&["!", "$y", "x"]));
    topics.sort();
    topics.iter().for_each(|topic| node.publish(retained(topic, "value")));
    node.settle();
    for pattern in names(&["+", "$y", "x"]).into_iter().flat_map(|it| [format!("{it}/#"), it]) {
        let mut found =
            Vec::from_iter(node.retained(&pattern).iter().map(|it| it.topic().to_owned()));
        found.sort();
        let expected = topics.iter().filter(|topic| matches(&pattern, topic)).cloned();
        assert_eq!(found, Vec::from_iter(expected), "{pattern}");
    }
}

/// Between pages topics change. One that did not must be found, and none twice or out of date.
fn check_scan(pattern: &str, node: &mut Node, model: &mut Model, rng: &mut Rng) -> usize {
    let (mut unchanged, mut found) = (model.clone(), Model::new());
    let (mut cursor, mut page_turns) = (RetainedCursor::default(), 0);
    loop {
        let query = RetainedQuery {
            pattern: pattern.into(),
            cursor,
            reader: None,
            skip: Default::default(),
        };
        let page = node.call(|reply| Request::ReadRetained(query.into(), reply));
        for message in &page.messages {
            let topic = message.topic();
            assert!(matches(pattern, topic), "{pattern:?} found {topic:?}");
            assert_eq!(model.get(topic).map(|it| it.trim_end()), Some(text(message)), "{topic:?}");
            assert!(found.insert(topic.into(), text(message).into()).is_none(), "{topic:?} twice");
        }
        let Some(next) = page.next else { break };
        (cursor, page_turns) = (next, page_turns + 1);
        update(5, node, model, rng);
        unchanged.retain(|topic, payload| model.get(topic) == Some(payload));
    }
    for topic in unchanged.keys().filter(|topic| matches(pattern, topic)) {
        assert!(found.contains_key(topic), "{pattern:?} missed {topic:?}");
    }
    page_turns
}

/// Leaves the changes in memory, in the log or in a checkpoint.
fn update(count: usize, node: &mut Node, model: &mut Model, rng: &mut Rng) {
    for _ in 0..count {
        let known = model.keys().nth(rng.usize(..=3 * model.len())).cloned();
        let levels: Vec<_> = (0..rng.usize(1..5)).map(|_| pick(rng, LEVELS)).collect();
        let topic = known.unwrap_or(levels.join("/"));
        if topic.is_empty() {
            continue;
        }
        if rng.u32(..4) == 0 {
            node.publish(retained(&topic, ""));
            model.remove(&topic);
        } else {
            let padding = " ".repeat(if rng.u32(..60) == 0 { 100_000 } else { 0 });
            let payload = rng.u64(..).to_string() + &padding;
            node.publish(retained(&topic, &payload));
            model.insert(topic, payload);
        }
    }
    node.pass(pick(rng, [0, 0, 0, 0, A_WHILE]));
    if rng.u32(..20) == 0 {
        node.lose_power();
    }
}

fn pattern(rng: &mut Rng) -> String {
    let level = |rng: &mut Rng| if rng.bool() { "+" } else { pick(rng, LEVELS) };
    let mut levels: Vec<_> = (0..rng.usize(..5)).map(|_| level(rng)).collect();
    if rng.bool() || levels.join("/").is_empty() {
        levels.push("#");
    }
    levels.join("/")
}
