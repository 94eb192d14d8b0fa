//! An entry of a bridge's `topics`.

use keelmq_protocol::Filter;

use super::error::Mistakes;
use super::reader::Section;
use super::value::{self, Count};

const QOS: Count = Count(0, 2);

/// Joins the topics `local_prefix` + `filter` here to `remote_prefix` + `filter` upstream.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BridgeTopic {
    /// It may be empty, for a single topic that the prefixes name.
    pub filter: String,
    pub direction: Direction,
    /// The highest that a message crosses with.
    pub qos: u8,
    pub local_prefix: String,
    pub remote_prefix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Out,
    In,
    Both,
}

impl BridgeTopic {
    /// At QoS 1, with no prefixes.
    pub fn new(filter: impl Into<String>, direction: Direction) -> Self {
        let (local_prefix, remote_prefix) = Default::default();
        Self { filter: filter.into(), direction, qos: 1, local_prefix, remote_prefix }
    }

    pub(super) fn read(section: &Section) -> Option<Self> {
        let filter = section.require("filter", value::text);
        let mut topic = Self::new("", Direction::Out);
        let directions =
            [("out", Direction::Out), ("in", Direction::In), ("both", Direction::Both)];
        section.set("direction", value::choice(&directions), &mut topic.direction);
        section.set("qos", QOS.parse(), &mut topic.qos);
        section.set("local_prefix", value::text, &mut topic.local_prefix);
        section.set("remote_prefix", value::text, &mut topic.remote_prefix);
        Some(Self { filter: filter?, ..topic })
    }

    pub(super) fn check(&self, at: &str, mistakes: &mut Mistakes) {
        mistakes.check(&format!("{at}.qos"), QOS.check(self.qos));
        let sides = [("local_prefix", &self.local_prefix), ("remote_prefix", &self.remote_prefix)];
        for (key, prefix) in sides {
            if prefix.contains(['+', '#']) {
                return mistakes.add(format!("{at}.{key}"), "must not contain a wildcard");
            }
            let whole = format!("{prefix}{}", self.filter);
            let problem = match Filter::parse(&whole) {
                Ok(Filter { group: None, .. }) => continue,
                Ok(_) => "a bridge cannot join a shared subscription",
                Err(violation) => violation.detail,
            };
            let key = if prefix.is_empty() { "filter" } else { key };
            return mistakes.add(format!("{at}.{key}"), format!("{whole:?}: {problem}"));
        }
    }
}
