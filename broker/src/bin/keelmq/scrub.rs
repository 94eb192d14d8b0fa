//! `keelmq scrub`: has every node check what it stores, and waits for the outcome.

use std::time::Duration;

use clap::Args;
use keelmq::api::{NodeScrub, Scrubs};

use crate::admin::AdminClient;
use crate::error::Error;
use crate::output::Output;
use crate::table::{Column, Table, bytes, plain, seconds};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

const NODES: &[Column<NodeScrub>] = &[
    ("NODE", |it| plain(&it.node)),
    ("SCRUBS", |it| plain(&it.passes)),
    ("READ", |it| bytes(it.read_bytes)),
    ("ENDED", |it| it.ended_seconds_ago.map_or("-".into(), |ago| format!("{} ago", seconds(ago)))),
    ("SHARDS COMPARED", |it| it.compared_shards.to_string()),
    ("RESULT", result),
];

#[derive(Args)]
pub struct Options {
    /// Begin no scrub, and show what the last one has found
    #[arg(long)]
    last: bool,
    #[command(flatten)]
    output: Output,
}

pub async fn scrub(admin: AdminClient, Options { last, output }: Options) -> Result<(), Error> {
    let mut answer = match last {
        true => admin.get::<Scrubs>("scrub").await?,
        false => admin.post::<Scrubs>("scrub").await?,
    };
    let mut scrubs = answer.body()?;
    // A node of a cluster restarts soon after it has found damage, and then knows of it no more.
    let has_found_damage = |it: &NodeScrub| it.damage.is_some() && !it.running;
    while !last
        && scrubs.nodes.iter().any(|it| it.running)
        && !scrubs.nodes.iter().any(has_found_damage)
    {
        tokio::time::sleep(POLL_INTERVAL).await;
        answer = admin.get("scrub").await?;
        scrubs = answer.body()?;
    }
    output.print(&answer, |it| Table::of(&it.nodes, NODES))?;
    let is_faulty =
        |it: &NodeScrub| it.damage.is_some() || it.failure.is_some() || it.differing_shards > 0;
    match (scrubs.nodes.iter().any(is_faulty), scrubs.unanswered.is_empty()) {
        (true, _) => Err(Error::ScrubFinding),
        (false, true) => Ok(()),
        (false, false) => Err(Error::NotAllNodes),
    }
}

fn result(scrub: &NodeScrub) -> String {
    match scrub {
        NodeScrub { damage: Some(finding), .. } => plain(finding),
        NodeScrub { running: true, .. } => "running".into(),
        NodeScrub { failure: Some(cause), .. } => plain(cause),
        NodeScrub { differing_shards: count @ 1.., .. } => {
            format!("the replicas of {count} shards differ")
        }
        NodeScrub { passes: 0, .. } => "-".into(),
        _ => "sound".into(),
    }
}
