//! What outlives a connection, and what does not.

use tokio::time::sleep;

use crate::suite::Context;
use crate::suite::case::{Case, cases};
use crate::suite::peer::QUIET;
use crate::suite::verdict::{Verdict, same, skip_unless};
use crate::wire::Property::{SessionExpiry, SubscriptionId};
use crate::wire::{Reason, Subscribe};

pub(super) fn cases() -> Vec<Case> {
    cases! {
        session_present_tells_whether_one_was_found: "3.1.2-6 3.2.2-3", "3.2.2-2 3.2.2-3";
        subscriptions_outlive_a_connection: "3.1.2-5 3.1.2-23 3.1.3-2", "3.1.2-4 3.1.3-2 4.1.0-1";
        messages_wait_for_an_absent_client: "3.1.2-23 4.5.0-1", "3.1.2-5 4.5.0-1";
        a_clean_start_discards_the_session: "3.1.2-4 3.1.4-4 3.2.2-2", "3.1.2-6 3.1.4-3 3.2.2-1";
        a_clean_session_ends_with_its_connection: "4.1.0-2", "3.1.2-6";
        a_clean_session_lasts_as_long_as_its_connection: "4.1.0-1", "4.1.0-2";
        a_clean_start_can_begin_a_lasting_session: "3.1.2-23", "";
        disconnect_can_end_a_lasting_session: "4.1.0-2", "";
        a_takeover_keeps_the_session: "3.1.2-5", "3.1.2-4";
        identifiers_that_differ_in_case_have_their_own_sessions: "3.1.3-2", "3.1.3-2";
        subscription_options_outlive_a_connection: "3.1.2-5 3.3.4-3", "";
    }
}

async fn session_present_tells_whether_one_was_found(cx: &Context<'_>) -> Verdict {
    let mut first = cx.connect(cx.lasting("a")).await?;
    first.expect_session(false)?;
    first.subscribe(cx.topic("t"), 0).await?;
    first.leave().await?;
    cx.resume("a").await.map(drop)
}

async fn subscriptions_outlive_a_connection(cx: &Context<'_>) -> Verdict {
    cx.subscriber(cx.lasting("a"), "t", 1).await?.vanish().await?;
    let mut peer = cx.resume("a").await?;
    cx.publish([cx.message("t", "hello")]).await?;
    peer.expect_only(&["hello"]).await
}

async fn messages_wait_for_an_absent_client(cx: &Context<'_>) -> Verdict {
    cx.subscriber(cx.lasting("a"), "t", 2).await?.leave().await?;
    cx.publish([cx.message("t", "one"), cx.message("t", "two").qos(2)]).await?;
    cx.resume("a").await?.expect_unordered(&["one", "two"]).await
}

async fn a_clean_start_discards_the_session(cx: &Context<'_>) -> Verdict {
    cx.subscriber(cx.lasting("a"), "t", 1).await?.leave().await?;
    cx.publish([cx.message("t", "queued")]).await?;
    let mut peer = cx.client("a").await?;
    peer.expect_session(false)?;
    cx.publish([cx.message("t", "live")]).await?;
    peer.expect_nothing().await
}

async fn a_clean_session_ends_with_its_connection(cx: &Context<'_>) -> Verdict {
    let peer = cx.subscriber(cx.clean("a"), "t", 1).await?;
    let granted_seconds = peer.connack.properties.session_expiry().unwrap_or(0);
    skip_unless(granted_seconds == 0, "the broker lengthens the session expiry")?;
    peer.leave().await?;
    let mut peer = cx.connect(cx.lasting("a")).await?;
    peer.expect_session(false)?;
    cx.publish([cx.message("t", "unwanted")]).await?;
    peer.expect_nothing().await
}

async fn a_clean_session_lasts_as_long_as_its_connection(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.watch("t", 1).await?;
    for payload in ["early", "late"] {
        cx.publish([cx.message("t", payload)]).await?;
        peer.expect_only(&[payload]).await?;
    }
    Ok(())
}

async fn a_clean_start_can_begin_a_lasting_session(cx: &Context<'_>) -> Verdict {
    cx.subscriber(cx.lasting("a").clean_start(true), "t", 1).await?.leave().await?;
    cx.publish([cx.message("t", "queued")]).await?;
    cx.resume("a").await?.expect_only(&["queued"]).await
}

async fn disconnect_can_end_a_lasting_session(cx: &Context<'_>) -> Verdict {
    let peer = cx.subscriber(cx.lasting("a"), "t", 1).await?;
    peer.into_client().disconnect_with(Reason::new(0).with(SessionExpiry(0))).await?;
    // A broker may close first and tidy up a moment later.
    sleep(QUIET).await;
    cx.connect(cx.lasting("a")).await?.expect_session(false)
}

async fn a_takeover_keeps_the_session(cx: &Context<'_>) -> Verdict {
    let mut old = cx.subscriber(cx.lasting("a"), "t", 1).await?;
    let mut new = cx.resume("a").await?;
    old.expect_closed().await?;
    cx.publish([cx.message("t", "hello")]).await?;
    new.expect_only(&["hello"]).await
}

async fn identifiers_that_differ_in_case_have_their_own_sessions(cx: &Context<'_>) -> Verdict {
    let mut lower = cx.subscriber(cx.lasting("a"), "t", 1).await?;
    let mut upper = cx.connect(cx.lasting("A")).await?;
    upper.expect_session(false)?;
    cx.publish([cx.message("t", "hello")]).await?;
    lower.expect("hello").await?;
    upper.expect_nothing().await
}

async fn subscription_options_outlive_a_connection(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.connect(cx.lasting("a")).await?;
    let options = 1 | Subscribe::NO_LOCAL;
    peer.subscribe_all(Subscribe::new(cx.topic("t"), options).with(SubscriptionId(7))).await?;
    peer.leave().await?;
    cx.publish([cx.message("t", "queued")]).await?;
    let mut peer = cx.resume("a").await?;
    same(
        "the subscription identifiers",
        peer.expect("queued").await?.properties.subscription_ids(),
        [7],
    )?;
    peer.publish(cx.message("t", "own")).await?;
    peer.expect_nothing().await
}
