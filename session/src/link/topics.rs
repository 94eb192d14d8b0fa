//! What a topic is called on the other side, by Mosquitto's rules.

use std::collections::BTreeMap;

use keelmq_protocol::{QoS, matches, validate_topic};

/// For one direction.
#[derive(Default, PartialEq)]
pub struct TopicMap(Vec<TopicRule>);

/// Carries the topics that match a filter, and replaces one prefix by another.
#[derive(PartialEq)]
pub struct TopicRule {
    /// On the side that messages come from, so it starts with `from`.
    filter: String,
    from: String,
    to: String,
    qos: QoS,
}

impl TopicRule {
    /// `filter` is the part after either prefix.
    pub fn new(filter: &str, from: &str, to: &str, qos: QoS) -> Self {
        Self { filter: format!("{from}{filter}"), from: from.into(), to: to.into(), qos }
    }
}

impl TopicMap {
    pub fn new(rules: impl IntoIterator<Item = TopicRule>) -> Self {
        Self(rules.into_iter().collect())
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
    pub(super) fn destinations(&self) -> impl Iterator<Item = String> {
        self.0.iter().flat_map(|TopicRule { filter, from, to, .. }| {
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
            let [out, back] = [(local, remote), (remote, local)].map(|(from, to)| {
                TopicMap::new([TopicRule::new(filter, from, to, QoS::AtLeastOnce)])
            });
            assert_eq!(out.translate(here).as_deref(), there, "{filter} {here}");
            if let Some(there) = there {
                assert_eq!(back.translate(there).as_deref(), Some(here), "{filter} {here}");
                assert!(back.destinations().any(|it| matches(&it, here)), "{filter} {here}");
            }
        }
    }
}
