//! `keelmq sessions`: who is behind, and what to do about it.

use clap::{Args, Parser, Subcommand};
use hyper::Method;
use serde_json::Value;

use super::api::{Api, Paging, escape};
use super::output::{Column, Output, Table, bytes, list, payload, plain, seconds};
use super::{Error, or_list};

const LIST: [Column; 8] = [
    ("CLIENT", "client_id", plain),
    ("NODE", "connection", |it| plain(&it["node"])),
    ("PERSISTENT", "persistent", plain),
    ("QUEUED", "queued", plain),
    ("BYTES", "queued_bytes", bytes),
    ("OLDEST", "oldest_age_seconds", seconds),
    ("INFLIGHT", "inflight", plain),
    ("DROPPED", "dropped", plain),
];

const DETAIL: [Column; 12] = [
    ("Client id", "client_id", plain),
    ("User", "user", plain),
    ("Persistent", "persistent", plain),
    ("Connected", "connection", connection),
    ("Offline for", "offline_seconds", seconds),
    ("Expires in", "expires_in_seconds", seconds),
    ("Queued", "queued", plain),
    ("Queued bytes", "queued_bytes", bytes),
    ("Oldest", "oldest_age_seconds", seconds),
    ("In flight", "inflight", plain),
    ("Dropped", "dropped", plain),
    ("Dropped by cause", "dropped_by_cause", plain),
];

const FILTERS: [Column; 2] = [("FILTER", "filter", plain), ("QOS", "qos", plain)];

const BACKLOG: [Column; 6] = [
    ("AGE", "age_seconds", seconds),
    ("INFLIGHT", "inflight", plain),
    ("TOPIC", "topic", plain),
    ("QOS", "qos", plain),
    ("SIZE", "size", bytes),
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
    /// List the sessions, as is done without a command
    List(List),
    /// Show a session and its subscriptions
    Show { client_id: String },
    /// Show the oldest messages in a session's queue
    Peek {
        client_id: String,
        #[command(flatten)]
        paging: Paging,
    },
    /// Drop the messages in a session's queue, except those in flight
    Purge { client_id: String },
    /// Close a client's connection
    Disconnect { client_id: String },
    /// End a session, with its subscriptions and its queue
    Delete { client_id: String },
}

#[derive(Parser, PartialEq)]
struct List {
    /// Only the client ids that hold this text
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    search: String,

    /// All but client_id put the largest first
    #[arg(long, default_value = "client_id",
        value_parser = ["client_id", "queued", "oldest_age", "dropped"])]
    sort: String,

    /// Only those that are owed something
    #[arg(long)]
    behind: bool,

    #[command(flatten)]
    paging: Paging,
}

pub async fn sessions(
    api: Api,
    Options { command, list: all, output }: Options,
) -> Result<(), Error> {
    let delete = async |what, id| api.call(Method::DELETE, &format!("{what}/{}", escape(id))).await;
    match &or_list(command, all, Command::List)? {
        Command::List(List { search, sort, behind, paging }) => {
            let path = format!("sessions?search={}&sort={sort}&behind={behind}&", escape(search));
            let page = api.pages(&path, "sessions", paging).await?;
            output.print(&page, |it| Table::of(&it["sessions"], LIST))
        }
        Command::Show { client_id } => {
            let session = api.call(Method::GET, &format!("sessions/{}", escape(client_id))).await?;
            output.print(&session, |it| match (Table::fields(it, &DETAIL), &it["filters"]) {
                (fields, filters) if list(filters).is_empty() => fields.to_string(),
                (fields, filters) => format!("{fields}\n\n{}", Table::of(filters, FILTERS)),
            })
        }
        Command::Peek { client_id, paging } => {
            let path = format!("backlog/{}?", escape(client_id));
            let page = api.pages(&path, "messages", paging).await?;
            output.print(&page, |it| Table::of(&it["messages"], BACKLOG))
        }
        Command::Purge { client_id } => output.print(&delete("backlog", client_id).await?, |it| {
            format!("Purged: {}. Still queued: {}.", it["purged"], it["queued"])
        }),
        Command::Disconnect { client_id } => {
            let answer = delete("connections", client_id).await?;
            output.print(&answer, |it| format!("Disconnected from {}.", plain(&it["node"])))
        }
        Command::Delete { client_id } => {
            output.print(&delete("sessions", client_id).await?, |_| "Deleted.")
        }
    }
}

fn connection(it: &Value) -> String {
    let [node, address, protocol] = ["node", "address", "protocol"].map(|field| plain(&it[field]));
    format!("for {} to {node}, from {address}, with MQTT {protocol}", seconds(&it["age_seconds"]))
}
