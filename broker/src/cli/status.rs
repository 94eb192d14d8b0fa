//! `keelmq status` and `keelmq reload`.

use std::fmt::Display;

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
    output.print(&api.call(Method::GET, "status").await?, |status| {
        let large = list(&status["large_queues"]).iter().map(large_queue);
        with_warnings(Table::fields(status, &TOTALS), large.chain(differences(status)))
    })
}

pub async fn reload(api: Api, output: Output) -> Result<(), Error> {
    let line = |node: &Value| match (plain(&node["node"]), &node["needs_restart"]) {
        (name, keys) if list(keys).is_empty() => format!("{name} has reloaded."),
        (name, keys) => format!("{name} has reloaded. These need a restart: {}", plain(keys)),
    };
    let answer = api.call(Method::POST, "reload").await?;
    output.print(&answer, |it| {
        with_warnings(
            Vec::from_iter(list(&it["nodes"]).iter().map(line)).join("\n"),
            differences(it),
        )
    })?;
    if list(&answer["unanswered"]).is_empty() { Ok(()) } else { Err(Error::NotAllNodes) }
}

fn with_warnings(text: impl Display, warnings: impl Iterator<Item = String>) -> String {
    let warnings = String::from_iter(warnings.map(|it| format!("\nWarning: {it}")));
    format!("{text}{}{warnings}", if warnings.is_empty() { "" } else { "\n" })
}

fn large_queue(it: &Value) -> String {
    let (name, size) = (plain(&it["name"]), bytes(&it["bytes"]));
    let queue = match it["kind"].as_str() {
        Some("dead_letters") => format!("the list of dead letters of {name}"),
        _ => format!("the {} {name}", plain(&it["kind"])),
    };
    let verb = if it["refusing"] == true { "are" } else { "will be" };
    let when = if it["refusing"] == true {
        "until it drains or is emptied"
    } else {
        "if it goes on growing"
    };
    format!("{queue} holds {size}. Publishes that it is owed {verb} refused {when}.")
}

fn differences(answer: &Value) -> impl Iterator<Item = String> {
    list(&answer["differences"]).iter().map(|it| {
        let groups = Vec::from_iter(list(&it["nodes"]).iter().map(plain));
        format!("the nodes differ in {}: {}.", plain(&it["part"]), groups.join(" against "))
    })
}
