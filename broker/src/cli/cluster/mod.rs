//! `keelmq cluster`: shows the cluster, and takes nodes out of it.

mod recover;
mod status;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use clap::Subcommand;
use hyper::Method;
use indicatif::{ProgressBar, ProgressStyle};

use self::status::Status;
use super::Error;
use super::api::{Api, escape};
use crate::Config;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// An order that has had no effect for this long was lost in an election, and is given again.
const REPEAT_AFTER: Duration = Duration::from_secs(3);

#[derive(Subcommand)]
pub enum Command {
    /// Show the nodes and shards, and how many failures the cluster can take
    Status {
        /// Print the API's JSON
        #[arg(long)]
        json: bool,
    },
    /// Move a running node's data and clients to the others, and let it leave
    Drain { node: String },
    /// Give up on a node that is down, and make its copies anew
    Remove { node: String },
    /// Make one store of the stopped nodes that are left, after a majority is lost for good
    Recover(recover::Options),
}

pub async fn cluster(config: &Config, command: Command) -> Result<(), Error> {
    let api = || Api::new(config);
    let text = match command {
        Command::Recover(options) => return recover::recover(config, &options),
        Command::Status { json: true } => {
            format!("{:#}", api()?.call(Method::GET, "cluster").await?)
        }
        Command::Status { json: false } => Status::fetch(&api()?).await?.to_string(),
        Command::Drain { node } => {
            see_off(&api()?, &node, "drain").await?;
            format!(
                "{node} holds nothing and has left the cluster. Stop it, and delete its data folder."
            )
        }
        Command::Remove { node } => {
            see_off(&api()?, &node, "remove").await?;
            format!("{node} is no longer in the cluster.")
        }
    };
    writeln!(io::stdout(), "{text}").map_err(Error::Output)
}

/// Gives the order, and waits until the node is gone. The cluster carries on if this is stopped.
async fn see_off(api: &Api, name: &str, order: &str) -> Result<(), Error> {
    let path = format!("cluster/nodes/{}/{order}", escape(name));
    api.call(Method::POST, &path).await?;
    let (mut ordered, mut last_problem) = (Instant::now(), None);
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} shards moved, {msg} {elapsed}");
    let bar =
        ProgressBar::new(0).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    loop {
        let status = Status::fetch(api).await?;
        let Some(node) = status.nodes.iter().find(|node| node.name == name) else {
            bar.finish_and_clear();
            return Ok(());
        };
        if !["draining", "removed"].contains(&&*node.state) && ordered.elapsed() > REPEAT_AFTER {
            api.call(Method::POST, &path).await?;
            ordered = Instant::now();
        }
        let total = bar.length().unwrap_or(0).max(node.copies);
        let copied: u64 = status.shards.iter().map(|shard| shard.copied_bytes).sum();
        bar.set_length(total);
        bar.set_position(total - node.copies);
        bar.set_message(format!(
            "{} on the way, {} clients left,",
            ByteSize(copied),
            node.connections
        ));

        let is_needed = |it: &&status::Node| !it.up && ["down", "draining"].contains(&&*it.state);
        let down =
            status.nodes.iter().filter(is_needed).find(|it| order == "drain" || it.name != name);
        let problem =
            down.map(|it| format!("{} is down, so this may wait until it is back", it.name));
        if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
            bar.suspend(|| eprintln!("{problem}"));
        }
        last_problem = problem;
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
