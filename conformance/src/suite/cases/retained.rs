//! Storing, replacing, clearing and sending retained messages.

use crate::suite::Context;
use crate::suite::case::{Case, cases};
use crate::suite::verdict::{Verdict, ensure, same};
use crate::wire::{Publish, Subscribe};

pub(super) fn cases() -> Vec<Case> {
    cases! {
        a_new_subscription_gets_the_retained_message: "3.3.1-5 3.3.1-9", "3.1.2-7 3.3.1-6 3.3.1-8";
        a_retained_message_keeps_its_qos: "3.8.4-8", "3.3.1-5 3.8.4-6";
        a_retained_message_replaces_the_last: "3.3.1-5", "3.3.1-5 3.3.1-6";
        a_retained_qos_0_message_displaces_the_last: "3.3.1-5", "3.3.1-7";
        an_empty_retained_message_clears_its_topic: "3.3.1-6 3.3.1-7", "3.3.1-10 3.3.1-11";
        a_plain_message_leaves_the_retained_one: "3.3.1-8", "3.3.1-12";
        a_wildcard_gets_each_matching_retained_message: "3.3.1-9", "3.3.1-6";
        subscribing_again_sends_retained_messages_again: "3.3.1-9 3.8.4-4", "3.8.4-3";
        retain_handling_1_sends_them_once: "3.3.1-10", "";
        retain_handling_2_never_sends_them: "3.3.1-11", "";
        a_forwarded_message_loses_retain: "3.3.1-12", "3.3.1-9";
        retain_as_published_keeps_retain: "3.3.1-13", "";
    }
}

fn kept(cx: &Context, payload: &str) -> Publish {
    cx.message("t", payload).retain()
}

async fn a_new_subscription_gets_the_retained_message(cx: &Context<'_>) -> Verdict {
    cx.publish_settled([kept(cx, "kept")]).await?;
    for _ in 0..2 {
        same("RETAIN", cx.watch("t", 1).await?.expect("kept").await?.retain, true)?;
    }
    Ok(())
}

async fn a_retained_message_keeps_its_qos(cx: &Context<'_>) -> Verdict {
    cx.publish_settled([kept(cx, "kept")]).await?;
    for granted in 0..=cx.limits.max_qos() {
        same("the QoS", cx.watch("t", granted).await?.expect("kept").await?.qos, granted.min(1))?;
    }
    Ok(())
}

async fn a_retained_message_replaces_the_last(cx: &Context<'_>) -> Verdict {
    cx.publish_settled([kept(cx, "old"), kept(cx, "new")]).await?;
    cx.watch("t", 1).await?.expect_only(&["new"]).await
}

/// The broker may discard the new one too.
async fn a_retained_qos_0_message_displaces_the_last(cx: &Context<'_>) -> Verdict {
    cx.publish_settled([kept(cx, "old"), kept(cx, "new").qos(0)]).await?;
    let mut watcher = cx.watch("t", 1).await?;
    match watcher.receive().await {
        Err(error) if error.is_timeout() => Ok(()),
        message => ensure(message?.text() == "new", "the older message to be gone"),
    }
}

async fn an_empty_retained_message_clears_its_topic(cx: &Context<'_>) -> Verdict {
    cx.publish_settled([kept(cx, "old"), kept(cx, "")]).await?;
    cx.watch("t", 1).await?.expect_nothing().await
}

async fn a_plain_message_leaves_the_retained_one(cx: &Context<'_>) -> Verdict {
    cx.publish_settled([kept(cx, "kept"), cx.message("t", "plain"), cx.message("t", "")]).await?;
    cx.watch("t", 1).await?.expect_only(&["kept"]).await
}

async fn a_wildcard_gets_each_matching_retained_message(cx: &Context<'_>) -> Verdict {
    let topics = ["a", "a/b", "a/c", "a/b/c", "ab", "b/c"];
    cx.publish_settled(topics.map(|topic| cx.message(topic, topic).retain())).await?;
    cx.watch("a/#", 1).await?.expect_unordered(&["a", "a/b", "a/c", "a/b/c"]).await?;
    cx.watch("+/c", 1).await?.expect_unordered(&["a/c", "b/c"]).await
}

/// Subscribes twice with `options`, and expects `first` and then `second`.
async fn subscribe_twice(
    cx: &Context<'_>,
    options: u8,
    first: &[&str],
    second: &[&str],
) -> Verdict {
    cx.publish_settled([kept(cx, "kept")]).await?;
    let mut watcher = cx.watch("t", options).await?;
    watcher.expect_only(first).await?;
    watcher.subscribe(cx.topic("t"), options).await?;
    watcher.expect_only(second).await?;
    cx.publish([cx.message("t", "live")]).await?;
    watcher.expect("live").await.map(drop)
}

async fn subscribing_again_sends_retained_messages_again(cx: &Context<'_>) -> Verdict {
    subscribe_twice(cx, 1, &["kept"], &["kept"]).await
}

async fn retain_handling_1_sends_them_once(cx: &Context<'_>) -> Verdict {
    subscribe_twice(cx, 1 | Subscribe::RETAINED_IF_NEW, &["kept"], &[]).await
}

async fn retain_handling_2_never_sends_them(cx: &Context<'_>) -> Verdict {
    subscribe_twice(cx, 1 | Subscribe::RETAINED_NEVER, &[], &[]).await
}

async fn forwards_retain_as(cx: &Context<'_>, options: u8, retain: bool) -> Verdict {
    let mut watcher = cx.watch("t", options).await?;
    // A broker may look for retained messages some time after its SUBACK.
    watcher.expect_nothing().await?;
    cx.publish([kept(cx, "kept"), cx.message("t", "plain")]).await?;
    same("RETAIN", watcher.expect("kept").await?.retain, retain)?;
    same("RETAIN", watcher.expect("plain").await?.retain, false)
}

async fn a_forwarded_message_loses_retain(cx: &Context<'_>) -> Verdict {
    forwards_retain_as(cx, 1, false).await
}

async fn retain_as_published_keeps_retain(cx: &Context<'_>) -> Verdict {
    forwards_retain_as(cx, 1 | Subscribe::RETAIN_AS_PUBLISHED, true).await
}
