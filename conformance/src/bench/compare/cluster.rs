//! Three KeelMQ nodes on this machine, as one of the brokers that are compared.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::net::TcpSocket;
use tokio::process::Command;

use super::Bench;
use super::broker::{Broker, Kind, Running, START_TIMEOUT};
use crate::bench::Error;

const NODES: usize = 3;

/// The cluster at each number of replicas, and a single node to hold them against.
pub async fn layouts(program: &OsStr, notes: &mut Vec<String>) -> Result<Vec<Broker>, Error> {
    notes.push(format!(
        "A cluster is {NODES} nodes on the broker's one CPU and one disk, and their CPU time and \
         memory are summed. Publishers connect to one node and subscribers to another."
    ));
    let mut layouts = Vec::new();
    for kind in [Kind::ThreeReplicas, Kind::OneReplica, Kind::KeelMQ] {
        layouts.push(Broker::inspect(kind, program).await?);
    }
    Ok(layouts)
}

/// Returns once every node is ready and no shard moves.
pub(super) async fn start(
    broker: &Broker,
    replicas: u8,
    bench: &Bench,
    more_config: &str,
) -> Result<Vec<Running>, Error> {
    let secret = secret().map_err(Error::setup)?;
    let reserved = (0..NODES).map(|_| reserve_port()).collect::<io::Result<Vec<_>>>();
    let reserved = reserved.map_err(Error::setup)?;
    let seeds = Vec::from_iter(reserved.iter().map(|(_, address)| address));
    let mut nodes = Vec::new();
    for (index, address) in seeds.iter().enumerate() {
        let config = format!(
            "node.name = \"node{index}\"\n\
             [cluster]\n\
             bind = {address:?}\n\
             seeds = {seeds:?}\n\
             secret_file = {:?}\n\
             replicas = {replicas}\n\
             {more_config}",
            secret.path()
        );
        nodes.push(broker.start(bench, &config).await?);
    }
    let start = Instant::now();
    for node in &mut nodes {
        while !is_settled(&broker.program, &node.config).await {
            if let Some(death) = node.death(Duration::from_millis(100)).await {
                return Err(death);
            }
            if start.elapsed() > START_TIMEOUT {
                let log = node.log_tail();
                return Err(Error::Setup(format!("no cluster after {START_TIMEOUT:?}: {log}")));
            }
        }
    }
    Ok(nodes)
}

fn secret() -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new()?;
    writeln!(file, "{:032x}", fastrand::u128(..))?;
    Ok(file)
}

/// While the socket is open, its port is given to nobody else, but a node can listen on it.
pub fn reserve_port() -> io::Result<(TcpSocket, String)> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let address = socket.local_addr()?.to_string();
    Ok((socket, address))
}

/// Whether the node with this config sees a healthy cluster in which no shard moves.
pub async fn is_settled(program: &Path, config: &Path) -> bool {
    let mut command = Command::new(program);
    command.args(["cluster", "status", "--json", "-c"]).arg(config).kill_on_drop(true);
    let Ok(output) = command.output().await else { return false };
    let status: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let is_still = |shards: &Vec<Value>| shards.iter().all(|shard| shard["moving"] == false);
    status["problem"].is_null() && status["shards"].as_array().is_some_and(is_still)
}
