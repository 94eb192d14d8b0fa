//! `keelmq status` and `keelmq reload`.

use hyper::Method;
use serde_json::Value;

use super::Error;
use super::api::Api;
use super::output::{Column, Output, Table, bytes, list, plain, seconds};

const TOTALS: [Column; 8] = [
    ("Connections", "connections", plain),
    ("Sessions", "sessions", plain),
    ("Subscriptions", "subscriptions", plain),
    ("Queued", "queued", plain),
    ("Queued bytes", "queued_bytes", bytes),
    ("Retained", "retained", plain),
    ("Dropped", "dropped", plain),
    ("Dropped by cause", "dropped_by_cause", plain),
];

const NODES: [Column; 9] = [
    ("NODE", "node", plain),
    ("VERSION", "version", plain),
    ("UPTIME", "uptime_seconds", seconds),
    ("CLIENTS", "connections", plain),
    ("RECEIVED", "messages_received", plain),
    ("SENT", "messages_sent", plain),
    ("DISK FREE", "disk_free_bytes", bytes),
    ("DISK LOW", "low_on_space", plain),
    ("PROBLEM", "problem", plain),
];

pub async fn status(api: Api, output: Output) -> Result<(), Error> {
    // The nodes come first, since they explain why the totals may not be had.
    if !output.json {
        let mut stats = api.call(Method::GET, "stats").await?;
        stats["unanswered"].take();
        output.print(&stats, |stats| format!("{}\n", Table::of(&stats["nodes"], NODES)))?;
    }
    output.print(&api.call(Method::GET, "status").await?, |it| Table::fields(it, &TOTALS))
}

pub async fn reload(api: Api, output: Output) -> Result<(), Error> {
    let line = |node: &Value| match (plain(&node["node"]), &node["needs_restart"]) {
        (name, keys) if list(keys).is_empty() => format!("{name} has reloaded."),
        (name, keys) => format!("{name} has reloaded. These need a restart: {}", plain(keys)),
    };
    let answer = api.call(Method::POST, "reload").await?;
    output.print(&answer, |it| Vec::from_iter(list(&it["nodes"]).iter().map(line)).join("\n"))?;
    if list(&answer["unanswered"]).is_empty() { Ok(()) } else { Err(Error::NotAllNodes) }
}
