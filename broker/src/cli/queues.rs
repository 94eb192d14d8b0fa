//! `keelmq queues`: work queues with their dead letters, streams, and delayed messages.

use clap::{Args, Parser, Subcommand};
use hyper::Method;
use serde_json::Value;

use super::api::{Api, Paging, escape};
use super::output::{Column, Output, Table, bytes, payload, plain, seconds};
use super::{Error, or_list};

const QUEUES: [Column; 9] = [
    ("GROUP", "group", plain),
    ("MEMBERS", "", |it| format!("{}/{}", it["connected"], it["members"])),
    ("DEPTH", "depth", plain),
    ("SIZE", "bytes", bytes),
    ("INFLIGHT", "inflight", plain),
    ("OLDEST", "oldest_age_seconds", seconds),
    ("REDELIVERIES", "redeliveries", plain),
    ("DEAD", "dead_letters", plain),
    ("FILTERS", "filters", plain),
];

const QUEUE: [Column; 15] = [
    ("Group", "group", plain),
    ("Filters", "filters", plain),
    ("Unused filters", "unused_filters", plain),
    ("Declared", "declared", plain),
    ("Dispatch", "dispatch", plain),
    ("Durable", "durable", plain),
    ("Depth", "depth", plain),
    ("Size", "bytes", bytes),
    ("In flight", "inflight", plain),
    ("No member can take", "blocked", plain),
    ("Oldest", "oldest_age_seconds", seconds),
    ("Redeliveries", "redeliveries", plain),
    ("Dead letters made", "dead_lettered", plain),
    ("Dead letters listed", "dead_letters", plain),
    ("Dropped", "dropped_by_cause", plain),
];

const MEMBERS: [Column; 4] = [
    ("MEMBER", "client_id", plain),
    ("CONNECTED", "connected", plain),
    ("INFLIGHT", "inflight", plain),
    ("FILTER", "filter", plain),
];

const DEAD_LETTERS: [Column; 6] = [
    ("ID", "id", plain),
    ("REASON", "reason", plain),
    ("COUNT", "count", plain),
    ("AGE", "age_seconds", seconds),
    ("TOPIC", "topic", plain),
    ("PAYLOAD", "", payload),
];

const STREAMS: [Column; 7] = [
    ("STREAM", "name", plain),
    ("DEPTH", "depth", plain),
    ("SIZE", "bytes", bytes),
    ("OLDEST", "oldest_age_seconds", seconds),
    ("READERS", "readers", plain),
    ("SKIPPED", "skipped", plain),
    ("FILTER", "filter", plain),
];

const DELAYED: [Column; 5] = [
    ("ID", "id", plain),
    ("DUE IN", "due_in_seconds", seconds),
    ("PUBLISHER", "publisher", plain),
    ("TOPIC", "topic", plain),
    ("PAYLOAD", "", payload),
];

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    command: Option<Command>,

    #[command(flatten)]
    list: List,

    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Command {
    /// List the groups, as is done without a command
    List(List),
    /// Show one group, with its members
    Show { group: String },
    /// Drop a group's backlog, except for what is in flight
    Purge { group: String },
    /// Delete the backlog of a filter that no member uses any more, so that it stops collecting
    Delete { group: String, filter: String },
    /// List a group's dead letters
    DeadLetters {
        group: String,
        #[command(flatten)]
        paging: Paging,
    },
    /// Send dead letters back to their group
    Retry(Letters),
    /// Take dead letters off the list
    Discard(Letters),
    /// List the streams
    Streams,
    /// Remove all that a stream holds
    PurgeStream { name: String },
    /// List the delayed messages, the next first
    Delayed(Paging),
    /// Cancel a delayed message
    Cancel { id: String },
}

#[derive(Parser, PartialEq)]
struct List {
    #[command(flatten)]
    paging: Paging,
}

#[derive(Args)]
struct Letters {
    group: String,
    /// Only this one, rather than all
    #[arg(long)]
    id: Option<u64>,
}

pub async fn queues(api: Api, Options { command, list, output }: Options) -> Result<(), Error> {
    let act = async |method, path: String, text: fn(&Value) -> String| {
        output.print(&api.call(method, &path).await?, text)
    };
    let purged = |it: &Value| format!("Removed: {}.", it["purged"]);
    match or_list(command, list, Command::List)? {
        Command::List(List { paging }) => {
            let page = api.pages("queues?", "queues", &paging).await?;
            output.print(&page, |it| Table::of(&it["queues"], QUEUES))
        }
        Command::Show { group } => {
            let text = |it: &Value| {
                format!(
                    "{}\n\n{}",
                    Table::fields(it, &QUEUE),
                    Table::of(&it["member_list"], MEMBERS)
                )
            };
            act(Method::GET, format!("queues/{}", escape(&group)), text).await
        }
        Command::Purge { group } => {
            act(Method::DELETE, format!("queues/{}/messages", escape(&group)), purged).await
        }
        Command::Delete { group, filter } => {
            let path = format!("queues/{}?filter={}", escape(&group), escape(&filter));
            act(Method::DELETE, path, purged).await
        }
        Command::DeadLetters { group, paging } => {
            let path = format!("queues/{}/dead-letters?", escape(&group));
            let page = api.pages(&path, "messages", &paging).await?;
            output.print(&page, |it| Table::of(&it["messages"], DEAD_LETTERS))
        }
        Command::Retry(letters) => {
            let text = |it: &Value| format!("Sent back: {}. Left: {}.", it["retried"], it["left"]);
            act(Method::POST, letters.path("/retry"), text).await
        }
        Command::Discard(letters) => act(Method::DELETE, letters.path(""), purged).await,
        Command::Streams => {
            act(Method::GET, "streams".into(), |it| Table::of(&it["streams"], STREAMS).to_string())
                .await
        }
        Command::PurgeStream { name } => {
            act(Method::DELETE, format!("streams/{}/messages", escape(&name)), purged).await
        }
        Command::Delayed(paging) => {
            let page = api.pages("delayed?", "messages", &paging).await?;
            output.print(&page, |it| Table::of(&it["messages"], DELAYED))
        }
        Command::Cancel { id } => {
            act(Method::DELETE, format!("delayed/{}", escape(&id)), |_| "Cancelled.".into()).await
        }
    }
}

impl Letters {
    fn path(&self, action: &str) -> String {
        let query = self.id.map(|id| format!("?id={id}")).unwrap_or_default();
        format!("queues/{}/dead-letters{action}{query}", escape(&self.group))
    }
}
