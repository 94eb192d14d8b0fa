//! An entry of a bridge's `topics`.

use keelmq_protocol::Filter;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::Mistakes;

/// Joins the topics `local_prefix` + `filter` here to `remote_prefix` + `filter` upstream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default = "BridgeTopic::blank", deny_unknown_fields)]
#[schemars(extend("required" = ["filter"]))]
#[non_exhaustive]
pub struct BridgeTopic {
    /// It may be empty, for a single topic that the prefixes name.
    pub filter: String,
    /// Whether messages go to the upstream, come from it, or both.
    pub direction: Direction,
    /// The highest QoS at which a message crosses.
    #[schemars(range(min = 0, max = 2))]
    pub qos: u8,
    /// What the topics start with on this broker.
    pub local_prefix: String,
    /// What the topics start with on the upstream.
    pub remote_prefix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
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

    /// The defaults for serde. The required keys get placeholders, which a file has to replace.
    fn blank() -> Self {
        Self::new("", Direction::Out)
    }

    pub(super) fn check(&self, at: &str, mistakes: &mut Mistakes) {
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
