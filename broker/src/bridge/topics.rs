//! What a topic is called on the other side, by Mosquitto's rules.

use std::collections::BTreeMap;

use keelmq_protocol::{QoS, matches, validate_topic};

use crate::config::{BridgeTopic, Direction};

/// For one direction.
#[derive(PartialEq)]
pub struct TopicMap(Vec<Rule>);

#[derive(PartialEq)]
struct Rule {
    /// On the side that messages come from, so it starts with `from`.
    filter: String,
    from: String,
    to: String,
    qos: QoS,
}

impl TopicMap {
    pub fn new(topics: &[BridgeTopic], direction: Direction) -> Self {
        let rule = |topic: &BridgeTopic| {
            let (mut from, mut to) = (topic.local_prefix.clone(), topic.remote_prefix.clone());
            if direction == Direction::In {
                std::mem::swap(&mut from, &mut to);
            }
            let qos = QoS::from_u8(topic.qos).unwrap_or_default();
            Rule { filter: format!("{from}{}", topic.filter), from, to, qos }
        };
        let applies = |it: &&BridgeTopic| [direction, Direction::Both].contains(&it.direction);
        Self(topics.iter().filter(applies).map(rule).collect())
    }

    /// The first rule that matches decides. `None` if there is none, or it yields no valid topic.
    pub fn translate(&self, topic: &str) -> Option<String> {
        let rule = self.0.iter().find(|rule| matches(&rule.filter, topic))?;
        // `a/#` also matches `a`, which lacks the prefix `a/`.
        let translated = [&rule.to, topic.strip_prefix(&rule.from).unwrap_or(topic)].concat();
        validate_topic(&translated).is_ok().then_some(translated)
    }

    /// What to subscribe to: each filter once, at its highest QoS.
    pub fn filters(&self) -> BTreeMap<&str, QoS> {
        let mut filters = BTreeMap::new();
        for rule in &self.0 {
            let qos = filters.entry(&*rule.filter).or_insert(rule.qos);
            *qos = rule.qos.max(*qos);
        }
        filters
    }

    /// The filters that match what arrives on the other side.
    pub fn destinations(&self) -> impl Iterator<Item = String> {
        self.0.iter().flat_map(|Rule { filter, from, to, .. }| {
            let parent = filter.strip_suffix("/#").filter(|parent| parent.len() < from.len());
            [&filter[from.len()..]].into_iter().chain(parent).map(move |it| format!("{to}{it}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_are_swapped_with_no_slash_added() {
        for (filter, local, remote, here, there) in [
            ("a/#", "", "", "a/b", Some("a/b")),
            ("a/#", "", "site7/", "a/b", Some("site7/a/b")),
            ("+/t", "here/", "there/", "here/x/t", Some("there/x/t")),
            ("/#", "a", "b", "a/c", Some("b/c")),
            ("", "one", "other/one", "one", Some("other/one")),
            ("a/#", "", "x", "b/a", None),
            ("#", "", "", "$SYS/a", None),
            ("#", "a/", "", "a/", None),
        ] {
            let mut topic = BridgeTopic::new(filter, Direction::Both);
            (topic.local_prefix, topic.remote_prefix) = (local.into(), remote.into());
            let [out, back] =
                [Direction::Out, Direction::In].map(|it| TopicMap::new(&[topic.clone()], it));
            assert_eq!(out.translate(here).as_deref(), there, "{topic:?}");
            if let Some(there) = there {
                assert_eq!(back.translate(there).as_deref(), Some(here), "{topic:?}");
                assert!(back.destinations().any(|filter| matches(&filter, here)), "{topic:?}");
            }
        }
    }
}
