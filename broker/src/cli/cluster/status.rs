//! The cluster's status, as tables.

use std::fmt;

use hyper::Method;
use serde::Deserialize;

use crate::cli::api::{Api, Error};
use crate::cli::output::Table;

#[derive(Deserialize)]
pub struct Status {
    cluster: Option<String>,
    node: String,
    problem: Option<String>,
    replicas: u8,
    tolerated_failures: u64,
    pub nodes: Vec<Node>,
    pub shards: Vec<Shard>,
}

#[derive(Deserialize)]
pub struct Node {
    pub name: String,
    address: String,
    pub state: String,
    pub up: bool,
    voter: bool,
    pub connections: u64,
    pub copies: u64,
    leads: u64,
}

#[derive(Deserialize)]
pub struct Shard {
    shard: u8,
    leader: Option<String>,
    copies: Vec<Holder>,
    moving: bool,
    pub copied_bytes: u64,
}

#[derive(Deserialize)]
struct Holder {
    node: String,
    voter: bool,
    lag: Option<u64>,
}

impl Status {
    pub async fn fetch(api: &Api) -> Result<Self, Error> {
        let status = serde_json::from_value(api.call(Method::GET, "cluster").await?);
        status.map_err(|error| Error::Refused(format!("the status is of another version: {error}")))
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(cluster) = self.cluster.as_ref().filter(|_| !self.nodes.is_empty()) {
            let headings = ["NODE", "ADDRESS", "STATE", "VOTER", "CLIENTS", "COPIES", "LEADS"];
            writeln!(f, "{}\n", Table::new(headings, self.nodes.iter().map(Node::row)))?;
            let headings = ["SHARD", "LEADER", "COPIES", "LAG", "STATE"];
            writeln!(f, "{}\n", Table::new(headings, self.shards.iter().map(Shard::row)))?;
            let (replicas, failures) = (self.replicas, self.tolerated_failures);
            writeln!(
                f,
                "Cluster {cluster}, replicas = {replicas}. Node failures it can take now: {failures}."
            )?;
        }
        match &self.problem {
            Some(problem) => write!(f, "{} is not ready: {problem}.", self.node),
            None => write!(f, "{} is ready.", self.node),
        }
    }
}

impl Node {
    fn row(&self) -> [String; 7] {
        let voter = if self.voter { "yes" } else { "no" };
        let Self { name, address, state, connections, copies, leads, .. } = self;
        [name, address, state, &voter as &dyn ToString, connections, copies, leads]
            .map(ToString::to_string)
    }
}

impl Shard {
    fn row(&self) -> [String; 5] {
        let name = |it: &Holder| format!("{}{}", it.node, if it.voter { "" } else { " (new)" });
        let lag = |it: &Holder| it.lag.map_or("-".into(), |lag| lag.to_string());
        let list = |cell: &dyn Fn(&Holder) -> String| {
            Vec::from_iter(self.copies.iter().map(cell)).join(", ")
        };
        let (leader, state) = match &self.leader {
            Some(leader) => (leader.clone(), if self.moving { "moving" } else { "ok" }),
            None => ("-".into(), "unavailable"),
        };
        [self.shard.to_string(), leader, list(&name), list(&lag), state.into()]
    }
}
