//! `keelmq bridges`.

use clap::{Args, Subcommand};
use hyper::Method;
use serde_json::Value;

use super::Error;
use super::api::{Api, Paging, escape};
use super::output::{Column, Output, Table, payload, plain, seconds};

const BRIDGES: [Column; 12] = [
    ("BRIDGE", "name", plain),
    ("UPSTREAM", "url", plain),
    ("STATE", "state", plain),
    ("FOR", "state_seconds", seconds),
    ("NODE", "node", plain),
    ("QUEUED", "queued", plain),
    ("OLDEST", "oldest_age_seconds", seconds),
    ("DEAD", "dead_letters", plain),
    ("SENT", "sent", plain),
    ("RECEIVED", "received", plain),
    ("DROPPED", "dropped_by_cause", plain),
    ("PROBLEM", "problem", plain),
];

const DEAD_LETTERS: [Column; 7] = [
    ("ID", "id", plain),
    ("DIRECTION", "direction", plain),
    ("REASON", "reason", plain),
    ("AGE", "age_seconds", seconds),
    ("TOPIC", "topic", plain),
    ("PAYLOAD", "", payload),
    ("DETAIL", "detail", plain),
];

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    command: Option<Command>,

    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Command {
    /// List the bridges, as is done without a command
    List,
    /// List the messages that a bridge has set aside
    DeadLetters {
        name: String,
        #[command(flatten)]
        paging: Paging,
    },
    /// Send dead letters again
    Retry(Letters),
    /// Take dead letters off the list
    Discard(Letters),
    /// Delete the queue and the dead letters of a bridge that no config has any more
    Delete { name: String },
}

#[derive(Args)]
struct Letters {
    name: String,
    /// Only this one, rather than all
    #[arg(long)]
    id: Option<u64>,
}

pub async fn bridges(api: Api, Options { command, output }: Options) -> Result<(), Error> {
    let act = async |method, path: String, text: fn(&Value) -> String| {
        output.print(&api.call(method, &path).await?, text)
    };
    match command.unwrap_or(Command::List) {
        Command::List => {
            act(Method::GET, "bridges".into(), |it| Table::of(&it["bridges"], BRIDGES).to_string())
                .await
        }
        Command::DeadLetters { name, paging } => {
            let path = format!("bridges/{}/dead-letters?", escape(&name));
            let page = api.pages(&path, "messages", &paging).await?;
            output.print(&page, |it| Table::of(&it["messages"], DEAD_LETTERS))
        }
        Command::Retry(letters) => {
            let text = |it: &Value| {
                let expired = it["expired"].as_u64().filter(|count| *count > 0);
                let expired =
                    expired.map(|count| format!(" Expired: {count}.")).unwrap_or_default();
                format!("Sent again: {}.{expired} Left: {}.", it["retried"], it["left"])
            };
            act(Method::POST, letters.path("/retry"), text).await
        }
        Command::Discard(letters) => {
            act(Method::DELETE, letters.path(""), |it| format!("Removed: {}.", it["purged"])).await
        }
        Command::Delete { name } => {
            let text = |it: &Value| {
                format!("Deleted. Queued: {}. Dead letters: {}.", it["queued"], it["dead_letters"])
            };
            act(Method::DELETE, format!("bridges/{}", escape(&name)), text).await
        }
    }
}

impl Letters {
    fn path(&self, action: &str) -> String {
        let query = self.id.map(|id| format!("?id={id}")).unwrap_or_default();
        format!("bridges/{}/dead-letters{action}{query}", escape(&self.name))
    }
}
