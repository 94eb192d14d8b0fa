//! Topic aliases, in both directions.

use std::collections::HashMap;

use crate::suite::case::{Case, cases};
use crate::suite::verdict::{Verdict, ensure, same, skip_unless};
use crate::suite::violation::{Duty, expect_rejection};
use crate::suite::{Context, Peer};
use crate::wire::Property::{TopicAlias, TopicAliasMaximum};
use crate::wire::Publish;

pub(super) fn cases() -> Vec<Case> {
    cases! {
        the_lowest_and_highest_alias_work: "3.3.2-12", "";
        an_alias_can_be_given_a_new_topic: "3.3.2-12", "";
        rejects_an_alias_above_the_maximum: "3.2.2-17 3.3.2-9", "";
        rejects_an_alias_when_it_allows_none: "3.2.2-18", "";
        the_aliases_of_a_client_end_with_its_connection: "3.3.2-7", "";
        the_broker_uses_no_alias_unless_allowed: "3.1.2-27", "";
        the_broker_keeps_within_the_alias_maximum: "3.1.2-26 3.3.2-11", "";
        the_aliases_of_the_broker_end_with_the_connection: "3.3.2-7", "";
    }
}

fn by_alias(alias: u16, payload: &str) -> Publish {
    Publish::new("", payload).qos(1).with(TopicAlias(alias))
}

/// Gives each alias its topic in turn, and publishes by the alias alone.
async fn resolves(cx: &Context<'_>, aliases: [(u16, &str); 2]) -> Verdict {
    let mut peer = cx.client("a").await?;
    for (alias, topic) in aliases {
        let mut watcher = cx.watch(topic, 1).await?;
        peer.publish(cx.message(topic, "named").with(TopicAlias(alias))).await?;
        peer.publish(by_alias(alias, "aliased")).await?;
        watcher.expect("named").await?;
        same("the topic", watcher.expect("aliased").await?.topic, cx.topic(topic))?;
    }
    Ok(())
}

async fn the_lowest_and_highest_alias_work(cx: &Context<'_>) -> Verdict {
    resolves(cx, [(1, "low"), (cx.limits.max_alias(), "high")]).await
}

async fn an_alias_can_be_given_a_new_topic(cx: &Context<'_>) -> Verdict {
    resolves(cx, [(1, "old"), (1, "new")]).await
}

async fn rejects_the_next_alias(cx: &Context<'_>) -> Verdict {
    let message = cx.message("t", "invalid").id(1).with(TopicAlias(cx.limits.max_alias() + 1));
    expect_rejection(&mut cx.client("a").await?, message.into(), Duty::CloseIfNoticed).await
}

async fn rejects_an_alias_above_the_maximum(cx: &Context<'_>) -> Verdict {
    skip_unless(cx.limits.max_alias() < u16::MAX, "the broker allows every topic alias")?;
    rejects_the_next_alias(cx).await
}

async fn rejects_an_alias_when_it_allows_none(cx: &Context<'_>) -> Verdict {
    skip_unless(cx.limits.max_alias() == 0, "the broker allows topic aliases")?;
    rejects_the_next_alias(cx).await
}

async fn the_aliases_of_a_client_end_with_its_connection(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("t", 1).await?;
    let mut peer = cx.connect(cx.lasting("a")).await?;
    peer.publish(cx.message("t", "named").with(TopicAlias(1))).await?;
    peer.leave().await?;
    let mut peer = cx.connect(cx.lasting("a")).await?;
    let rejected =
        expect_rejection(&mut peer, by_alias(1, "stale").id(1).into(), Duty::CloseIfNoticed).await;
    watcher.expect_only(&["named"]).await?;
    rejected
}

/// Each message has the last level of its topic as its payload.
const TOPICS: [&str; 8] = ["a", "a", "b", "c", "a", "b", "c", "c"];

async fn subscribed_and_served<'a>(cx: &'a Context<'_>, maximum: Option<u16>) -> Verdict<Peer<'a>> {
    let mut connect = cx.lasting("a");
    connect.properties.0.extend(maximum.map(TopicAliasMaximum));
    let mut peer = cx.connect(connect).await?;
    for topic in ["a", "b", "c"] {
        peer.subscribe(cx.topic(topic), 1).await?;
    }
    cx.publish(TOPICS.map(|topic| cx.message(topic, topic))).await?;
    Ok(peer)
}

/// Receives `TOPICS` as a client with that many aliases would.
async fn receive_by_alias(cx: &Context<'_>, peer: &mut Peer<'_>, maximum: u16) -> Verdict {
    let mut aliases = HashMap::new();
    for message in peer.receive_many(TOPICS.len()).await? {
        let mut topic = message.topic.clone();
        if let Some(alias) = message.properties.topic_alias() {
            ensure(alias <= maximum, format!("no topic alias above {maximum}, but found {alias}"))?;
            if topic.is_empty() {
                topic = aliases.get(&alias).cloned().unwrap_or_default();
            }
            aliases.insert(alias, topic.clone());
        }
        same("the topic, after resolving any alias,", topic, cx.topic(&message.text()))?;
    }
    Ok(())
}

async fn the_broker_uses_no_alias_unless_allowed(cx: &Context<'_>) -> Verdict {
    receive_by_alias(cx, &mut subscribed_and_served(cx, None).await?, 0).await
}

async fn the_broker_keeps_within_the_alias_maximum(cx: &Context<'_>) -> Verdict {
    receive_by_alias(cx, &mut subscribed_and_served(cx, Some(2)).await?, 2).await
}

async fn the_aliases_of_the_broker_end_with_the_connection(cx: &Context<'_>) -> Verdict {
    let mut peer = subscribed_and_served(cx, Some(3)).await?;
    peer.gather().await?;
    peer.vanish().await?;
    receive_by_alias(cx, &mut cx.connect(cx.lasting("a").with(TopicAliasMaximum(3))).await?, 3)
        .await
}
