//! Which topics a filter matches.

use tokio::time::Instant;

use crate::client::ErrorKind;
use crate::suite::Context;
use crate::suite::case::{Case, cases};
use crate::suite::peer::QUIET;
use crate::suite::verdict::{Verdict, ensure, same, skip_unless};
use crate::wire::{Packet, Publish, Subscribe};

/// A filter, the statements of MQTT 5 and of 3.1.1, topics that it matches, and some that it does not.
type Row =
    (&'static str, &'static str, &'static str, &'static [&'static str], &'static [&'static str]);

#[rustfmt::skip]
const MATCHES: &[Row] = &[
    ("a/b",       "3.3.2-3", "3.3.2-3", &["a/b"], &["a", "a/b/c", "a/bc", "a/c"]),
    ("a/#",       "4.7.1-1", "4.7.1-2", &["a", "a/", "a/b", "a/b/c"], &["ab", "b/a"]),
    ("a/+",       "4.7.1-2", "4.7.1-3", &["a/b", "a/"], &["a", "a/b/c", "a/b/"]),
    ("+/b",       "4.7.1-2", "4.7.1-3", &["a/b", "/b"], &["b", "a/c", "a/a/b"]),
    ("a/+/c",     "4.7.1-2", "4.7.1-3", &["a/b/c", "a//c"], &["a/c", "a/b/b/c"]),
    ("+/+/#",     "4.7.1-1 4.7.1-2", "4.7.1-2 4.7.1-3", &["a/b", "/", "a/b/c/d"], &["a"]),
    ("+",         "4.7.2-1", "4.7.2-1", &["$a"], &["$a/b"]),
    ("Case",      "4.7.3-4", "4.7.3-4", &["Case"], &["case", "CASE"]),
    ("a b",       "4.7.3-4", "4.7.3-4", &["a b"], &["ab", "a  b", "a b ", "a%20b"]),
    ("a//b/",     "4.7.3-4", "4.7.3-4", &["a//b/"], &["a/b", "a//b", "a/b/", "/a//b/"]),
    ("a/../b",    "4.7.3-4", "4.7.3-4", &["a/../b"], &["b", "a/xx/b"]),
    ("caf\u{E9}", "4.7.3-4", "4.7.3-4", &["caf\u{E9}"], &["cafe\u{301}", "cafe", "caf?"]),
    ("\u{2A6D4}", "1.5.4-1 4.7.3-4", "1.5.3-1 4.7.3-4", &["\u{2A6D4}"], &["\u{2A6D5}"]),
];

pub(super) fn cases() -> Vec<Case> {
    let mut all = cases! {
        wildcards_work_or_are_refused: "", "3.8.3-2";
    };
    for &(filter, v5, v311, matching, others) in MATCHES {
        let script = async move |cx: &Context| matches(cx, filter, matching, others).await;
        all.push(Case::new(
            format!("the filter {} matches what it should", filter.escape_default()),
            v5,
            v311,
            script,
        ));
    }
    for filter in ["#", "+/+/+"] {
        let script = async move |cx: &Context| passes_over_dollar_topics(cx, filter).await;
        let name = format!("the filter {filter} passes over topics that begin with $");
        all.push(Case::new(name, "4.7.2-1", "4.7.2-1", script).alone());
    }
    all
}

async fn matches(cx: &Context<'_>, filter: &str, matching: &[&str], others: &[&str]) -> Verdict {
    let mut watcher = cx.watch(filter, 1).await?;
    cx.publish(others.iter().chain(matching).map(|topic| cx.message(topic, *topic))).await?;
    watcher.expect_unordered(matching).await
}

async fn wildcards_work_or_are_refused(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.client("sub").await?.into_client();
    match watcher.subscribe(cx.topic("+/#"), 0).await {
        Err(error) if matches!(error.kind, ErrorKind::Refused(_)) => return Ok(()),
        granted => granted?,
    };
    cx.publish([cx.message("a/b", "hello")]).await?;
    same("the topic", watcher.receive().await?.topic, cx.topic("a/b"))
}

/// A witness shows that there was such a message: ours, or else one of the broker's own `$SYS`.
async fn passes_over_dollar_topics(cx: &Context<'_>, filter: &str) -> Verdict {
    let mut watcher = cx.client("sub").await?;
    watcher.subscribe(filter, 0).await?;
    let (topic, mut witness) = (format!("${}/a/b", cx.unique), cx.client("witness").await?);
    let own = format!("$SYS/{}", filter.strip_prefix("+/").unwrap_or(filter));
    witness.subscribe_with(Subscribe::new(&topic, 0).and(own, 0)).await?;
    let mut publisher = cx.client("pub").await?;
    publisher.send(Publish::new(topic, "hidden")).await?;
    // The broker may close the connection of a client that publishes there.
    let _ = publisher.ping().await;
    let is_witnessed = witness.expect_publish().await.is_ok();
    watcher.ping().await?;
    let end = Instant::now() + QUIET;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        if let Some(Packet::Publish(message)) = watcher.recv_within(left).await? {
            ensure(!message.topic.starts_with('$'), format!("no message on {:?}", message.topic))?;
        }
    }
    skip_unless(is_witnessed, "the broker forwards no topic that begins with $")
}
