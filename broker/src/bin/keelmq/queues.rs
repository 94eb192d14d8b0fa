//! `keelmq queues`: work queues with their dead letters, streams, and delayed messages.

use clap::{Args, Parser, Subcommand};
use keelmq::api::{
    Cancelled, DeadLetter, DeadLetterPage, DelayedMessage, DelayedPage, Emptied, Queue,
    QueueMember, QueuePage, Retried, Stream, Streams,
};

use crate::admin::{AdminClient, Paging, escape};
use crate::default_command::or_list;
use crate::error::Error;
use crate::output::Output;
use crate::table::{Column, Table, bytes, payload, plain, seconds};

const QUEUES: &[Column<Queue>] = &[
    ("GROUP", |it| plain(&it.group)),
    ("MEMBERS", |it| format!("{}/{}", it.connected, it.members)),
    ("DEPTH", |it| plain(&it.depth)),
    ("SIZE", |it| bytes(it.bytes)),
    ("INFLIGHT", |it| plain(&it.inflight)),
    ("OLDEST", |it| seconds(it.oldest_age_seconds)),
    ("REDELIVERIES", |it| plain(&it.redeliveries)),
    ("DEAD", |it| plain(&it.dead_letters)),
    ("FILTERS", |it| plain(&it.filters)),
];

const MEMBERS: &[Column<QueueMember>] = &[
    ("MEMBER", |it| plain(&it.client_id)),
    ("CONNECTED", |it| plain(&it.connected)),
    ("INFLIGHT", |it| plain(&it.inflight)),
    ("FILTER", |it| plain(&it.filter)),
];

const DEAD_LETTERS: &[Column<DeadLetter>] = &[
    ("ID", |it| plain(&it.id)),
    ("REASON", |it| plain(&it.reason)),
    ("COUNT", |it| it.count.to_string()),
    ("AGE", |it| seconds(it.age_seconds)),
    ("TOPIC", |it| plain(&it.message.topic)),
    ("PAYLOAD", |it| payload(&it.message)),
];

const STREAMS: &[Column<Stream>] = &[
    ("STREAM", |it| plain(&it.name)),
    ("DEPTH", |it| plain(&it.depth)),
    ("SIZE", |it| bytes(it.bytes)),
    ("OLDEST", |it| seconds(it.oldest_age_seconds)),
    ("READERS", |it| plain(&it.readers)),
    ("SKIPPED", |it| plain(&it.skipped)),
    ("FILTER", |it| plain(&it.filter)),
];

const DELAYED: &[Column<DelayedMessage>] = &[
    ("ID", |it| plain(&it.id)),
    ("DUE IN", |it| seconds(it.due_in_seconds)),
    ("PUBLISHER", |it| plain(&it.message.publisher)),
    ("TOPIC", |it| plain(&it.message.topic)),
    ("PAYLOAD", |it| payload(&it.message)),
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
    Retry(DeadLetterSelection),
    /// Take dead letters off the list
    Discard(DeadLetterSelection),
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
struct DeadLetterSelection {
    group: String,
    /// Only this one, rather than all
    #[arg(long)]
    id: Option<u64>,
}

pub async fn queues(admin: AdminClient, options: Options) -> Result<(), Error> {
    let Options { command, list, output } = options;
    let remove = async |path: String| {
        let answer = admin.delete::<Emptied>(&path).await?;
        output.print(&answer, |it| format!("Removed: {}.", it.purged))
    };
    match or_list(command, list, Command::List)? {
        Command::List(List { paging }) => {
            let page = admin.pages::<QueuePage>("queues?", &paging).await?;
            output.print(&page, |it| Table::of(&it.queues, QUEUES))
        }
        Command::Show { group } => {
            output.print(&admin.get(&format!("queues/{}", escape(&group))).await?, detail)
        }
        Command::Purge { group } => remove(format!("queues/{}/messages", escape(&group))).await,
        Command::Delete { group, filter } => {
            remove(format!("queues/{}?filter={}", escape(&group), escape(&filter))).await
        }
        Command::DeadLetters { group, paging } => {
            let path = format!("queues/{}/dead-letters?", escape(&group));
            let page = admin.pages::<DeadLetterPage>(&path, &paging).await?;
            output.print(&page, |it| Table::of(&it.messages, DEAD_LETTERS))
        }
        Command::Retry(selection) => {
            let answer = admin.post::<Retried>(&selection.path("/retry")).await?;
            output.print(&answer, |it| format!("Sent back: {}. Left: {}.", it.retried, it.left))
        }
        Command::Discard(selection) => remove(selection.path("")).await,
        Command::Streams => {
            let answer = admin.get::<Streams>("streams").await?;
            output.print(&answer, |it| Table::of(&it.streams, STREAMS))
        }
        Command::PurgeStream { name } => {
            remove(format!("streams/{}/messages", escape(&name))).await
        }
        Command::Delayed(paging) => {
            let page = admin.pages::<DelayedPage>("delayed?", &paging).await?;
            output.print(&page, |it| Table::of(&it.messages, DELAYED))
        }
        Command::Cancel { id } => {
            let answer = admin.delete::<Cancelled>(&format!("delayed/{}", escape(&id))).await?;
            output.print(&answer, |_| "Cancelled.")
        }
    }
}

fn detail(queue: &Queue) -> String {
    let fields = Table::fields([
        ("Group", Some(plain(&queue.group))),
        ("Filters", Some(plain(&queue.filters))),
        ("Unused filters", Some(plain(&queue.unused_filters))),
        ("Declared", Some(plain(&queue.declared))),
        ("Dispatch", queue.dispatch.as_ref().map(plain)),
        ("Durable", Some(plain(&queue.durable))),
        ("Depth", Some(plain(&queue.depth))),
        ("Size", Some(bytes(queue.bytes))),
        ("In flight", Some(plain(&queue.inflight))),
        ("No member can take", Some(plain(&queue.blocked))),
        ("Oldest", queue.oldest_age_seconds.map(seconds)),
        ("Redeliveries", Some(plain(&queue.redeliveries))),
        ("Dead letters made", Some(plain(&queue.dead_lettered))),
        ("Dead letters listed", Some(plain(&queue.dead_letters))),
        ("Dropped", Some(plain(&queue.dropped.dropped_by_cause))),
    ]);
    format!("{fields}\n\n{}", Table::of(&queue.member_list, MEMBERS))
}

impl DeadLetterSelection {
    fn path(&self, action: &str) -> String {
        let query = self.id.map(|id| format!("?id={id}")).unwrap_or_default();
        format!("queues/{}/dead-letters{action}{query}", escape(&self.group))
    }
}
