//! `[cluster]`: how this node finds the others, and how many copies they keep.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use toml::Value;

use super::error::Mistakes;
use super::reader::Section;
use super::value::{self, Count, Period};

const EXPECT: Count = Count(1, 64);
const REPLICAS: Count = Count(1, 7);
const DRAIN_RATE: Count = Count(1, 1_000_000);
const FAILURE_TIMEOUT: Period = Period(Duration::from_millis(300), Duration::from_secs(600));
const REPLACE_AFTER: Period = Period(Duration::from_secs(1), Duration::from_secs(365 * 86_400));

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Cluster {
    pub bind: SocketAddr,
    /// The host and port at which the others reach this node. `None` is `bind`.
    pub advertise: Option<String>,
    /// Hosts and ports. They may include this node.
    pub seeds: Vec<String>,
    pub secret_file: PathBuf,
    /// How many nodes found the cluster.
    pub expect: u8,
    pub replicas: u8,
    /// How long a node may be silent before the others go on without it.
    pub failure_timeout: Duration,
    /// How long a node may be down before its copies are made anew elsewhere.
    pub replace_after: Duration,
    /// How many clients a draining node sends away in a second.
    pub drain_rate: u32,
}

impl Cluster {
    pub fn new(secret_file: PathBuf) -> Self {
        Self {
            bind: ([127, 0, 0, 1], 7883).into(),
            advertise: None,
            seeds: Vec::new(),
            secret_file,
            expect: 3,
            replicas: 3,
            failure_timeout: Duration::from_millis(1500),
            replace_after: Duration::from_secs(600),
            drain_rate: 1000,
        }
    }

    pub(super) fn read(section: &Section) -> Option<Self> {
        let secret_file = section.require("secret_file", value::path).unwrap_or_default();
        let mut cluster = Self::new(section.resolve(secret_file));
        section.set("bind", value::address, &mut cluster.bind);
        cluster.advertise = section.get("advertise", value::text);
        section.set("seeds", seeds, &mut cluster.seeds);
        section.set("expect", EXPECT.parse(), &mut cluster.expect);
        section.set("replicas", REPLICAS.parse(), &mut cluster.replicas);
        section.set("failure_timeout", FAILURE_TIMEOUT.parse(), &mut cluster.failure_timeout);
        section.set("replace_after", REPLACE_AFTER.parse(), &mut cluster.replace_after);
        section.set("drain_rate", DRAIN_RATE.parse(), &mut cluster.drain_rate);
        section.is_present().then_some(cluster)
    }

    pub(super) fn check(&self, mistakes: &mut Mistakes) {
        mistakes.check("cluster.expect", EXPECT.check(self.expect));
        mistakes.check("cluster.replicas", REPLICAS.check(self.replicas));
        mistakes.check("cluster.failure_timeout", FAILURE_TIMEOUT.check(self.failure_timeout));
        mistakes.check("cluster.replace_after", REPLACE_AFTER.check(self.replace_after));
        mistakes.check("cluster.drain_rate", DRAIN_RATE.check(self.drain_rate));
        self.seeds.iter().for_each(|seed| mistakes.check("cluster.seeds", check_endpoint(seed)));
        if self.seeds.is_empty() && self.expect > 1 {
            mistakes.add("cluster.seeds", "must name other nodes, unless cluster.expect is 1");
        }
        match &self.advertise {
            Some(advertise) => mistakes.check("cluster.advertise", check_endpoint(advertise)),
            None if self.bind.ip().is_unspecified() => {
                let why = format!("other nodes cannot reach {}", self.bind);
                mistakes.add("cluster.advertise", format!("must be set, since {why}"));
            }
            None => {}
        }
    }
}

/// A list, or one text with commas, as a variable has to give it.
fn seeds(value: &Value) -> Result<Vec<String>, String> {
    match value {
        Value::Array(list) => list.iter().map(value::text).collect(),
        other => Ok(value::text(other)?.split(',').map(|seed| seed.trim().into()).collect()),
    }
}

fn check_endpoint(text: &str) -> Result<(), String> {
    let is_name = |host: &str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        !host.is_empty() && host.chars().all(is_allowed) && host.parse::<IpAddr>().is_err()
    };
    let is_valid = match (text.parse::<SocketAddr>(), text.rsplit_once(':')) {
        (Ok(address), _) => address.port() != 0 && !address.ip().is_unspecified(),
        (_, Some((host, port))) => is_name(host) && port.parse::<u16>().is_ok_and(|port| port != 0),
        (_, None) => false,
    };
    let rule = "must be a host and a port that can be reached, such as \"node1:7883\"";
    is_valid.then_some(()).ok_or_else(|| format!("{rule}, not {text:?}"))
}
