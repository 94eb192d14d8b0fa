//! `keelmq retained`: lists retained messages, prints one, or clears them.

use std::io::{self, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clap::{Args, Parser, Subcommand};
use hyper::Method;

use super::api::{self, Api, Paging, escape};
use super::output::{Column, Output, Table, bytes, list, payload, plain, seconds};
use super::{Error, or_list};

const LIST: [Column; 5] = [
    ("TOPIC", "topic", plain),
    ("QOS", "qos", plain),
    ("SIZE", "size", bytes),
    ("EXPIRES", "expires_in_seconds", seconds),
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
    /// List the retained messages, as is done without a command
    List(List),
    /// Write the payload of one topic to standard output, as it is
    Show { topic: String },
    /// Clear one topic, or all that match a filter
    Delete { filter: String },
}

#[derive(Parser, PartialEq)]
struct List {
    #[arg(default_value = "#")]
    filter: String,

    #[command(flatten)]
    paging: Paging,
}

pub async fn retained(api: Api, Options { command, list, output }: Options) -> Result<(), Error> {
    match or_list(command, list, Command::List)? {
        Command::List(List { filter, paging }) => {
            let path = format!("retained?filter={}&", escape(&filter));
            let page = api.pages(&path, "messages", &paging).await?;
            output.print(&page, |it| Table::of(&it["messages"], LIST))
        }
        Command::Show { topic } => show(&api, &topic, output).await,
        Command::Delete { filter } => {
            let path = format!("retained?filter={}", escape(&filter));
            let answer = api.call(Method::DELETE, &path).await?;
            output.print(&answer, |it| format!("Deleted: {}.", it["deleted"]))
        }
    }
}

async fn show(api: &Api, topic: &str, output: Output) -> Result<(), Error> {
    let path = format!("retained?filter={}&max_payload={}", escape(topic), u32::MAX);
    let page = api.call(Method::GET, &path).await?;
    let message = list(&page["messages"]).iter().find(|message| message["topic"] == topic);
    let missing = || api::Error::Refused("no message is retained at this topic".into());
    let message = message.ok_or_else(missing)?;
    if output.json {
        return output.print(message, |_| "");
    }
    let text = message["payload"].as_str().unwrap_or_default();
    let decoded = BASE64_STANDARD.decode(text).ok().filter(|_| message["encoding"] == "base64");
    let mut out = io::stdout();
    let written = out.write_all(decoded.as_deref().unwrap_or(text.as_bytes()));
    written.and_then(|()| out.flush()).map_err(Error::Output)
}
