//! When a will is published, and as what.

use crate::suite::case::{Case, cases};
use crate::suite::verdict::{Verdict, lenient_unless, same};
use crate::suite::{Context, Peer};
use crate::wire::Property::{ContentType, CorrelationData, WillDelay};
use crate::wire::{Packet, Property, Reason, Will, frame};

pub(super) fn cases() -> Vec<Case> {
    cases! {
        a_lost_connection_sends_its_will: "3.1.2-7 3.1.2-8 3.1.3-1", "3.1.2-8 3.1.3-1";
        a_protocol_error_sends_the_will: "3.1.2-8", "3.1.2-8";
        a_takeover_sends_the_will: "3.1.2-8", "3.1.2-8";
        disconnect_can_ask_for_the_will: "3.1.2-8", "";
        disconnect_with_reserved_flags_is_no_goodbye: "3.14.1-1", "3.14.1-1";
        disconnect_discards_the_will: "3.1.2-10 3.14.4-3", "3.1.2-10 3.14.4-3";
        a_will_is_sent_once: "3.1.2-10", "3.1.2-10 3.1.2-12";
        a_will_has_its_own_qos: "3.1.2-9 3.1.2-12", "3.1.2-9 3.1.2-14";
        a_plain_will_is_not_retained: "3.1.2-14", "3.1.2-16";
        a_will_can_be_retained: "3.1.2-15", "3.1.2-17";
        a_will_keeps_its_properties: "3.1.3-10", "";
        a_will_is_not_delayed_beyond_a_clean_session: "3.1.2-8", "";
        a_clean_start_cuts_a_will_delay_short: "3.1.2-8", "";
    }
}

/// A subscriber to `will`, and the client whose will it is.
async fn pair<'a>(cx: &'a Context<'_>, will: Will) -> Verdict<(Peer<'a>, Peer<'a>)> {
    Ok((cx.watch("will", cx.limits.max_qos()).await?, cx.connect(cx.clean("a").will(will)).await?))
}

async fn a_lost_connection_sends_its_will(cx: &Context<'_>) -> Verdict {
    let (mut watcher, peer) = pair(cx, cx.will()).await?;
    watcher.expect_nothing().await?;
    drop(peer);
    same("the topic", watcher.expect("gone").await?.topic, cx.topic("will"))
}

async fn sends_the_will_after(cx: &Context<'_>, packet: Packet) -> Verdict {
    let (mut watcher, mut peer) = pair(cx, cx.will()).await?;
    peer.send(packet).await?;
    peer.into_client().hang_up().await?;
    watcher.expect_only(&["gone"]).await
}

async fn a_protocol_error_sends_the_will(cx: &Context<'_>) -> Verdict {
    sends_the_will_after(cx, frame(0x00, &[]).into()).await
}

async fn disconnect_can_ask_for_the_will(cx: &Context<'_>) -> Verdict {
    sends_the_will_after(cx, Packet::Disconnect(Reason::new(0x04))).await
}

/// The connection ends either way. Only the will shows whether the broker has checked.
async fn disconnect_with_reserved_flags_is_no_goodbye(cx: &Context<'_>) -> Verdict {
    sends_the_will_after(cx, frame(0xE1, &[]).into()).await
}

async fn a_takeover_sends_the_will(cx: &Context<'_>) -> Verdict {
    let (mut watcher, _old) = pair(cx, cx.will()).await?;
    let _new = cx.client("a").await?;
    watcher.expect_only(&["gone"]).await
}

async fn disconnect_discards_the_will(cx: &Context<'_>) -> Verdict {
    let (mut watcher, peer) = pair(cx, cx.will()).await?;
    peer.leave().await?;
    watcher.expect_nothing().await
}

async fn a_will_is_sent_once(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("will", 0).await?;
    cx.connect(cx.lasting("a").will(cx.will())).await?.vanish().await?;
    watcher.expect("gone").await?;
    cx.connect(cx.lasting("a")).await?.vanish().await?;
    cx.client("a").await?.vanish().await?;
    watcher.expect_nothing().await
}

async fn a_will_has_its_own_qos(cx: &Context<'_>) -> Verdict {
    for qos in 0..=cx.limits.max_qos() {
        let (mut watcher, peer) = pair(cx, cx.will().qos(qos)).await?;
        peer.vanish().await?;
        same("the QoS", watcher.expect("gone").await?.qos, qos)?;
    }
    Ok(())
}

async fn a_plain_will_is_not_retained(cx: &Context<'_>) -> Verdict {
    let (mut watcher, peer) = pair(cx, cx.will()).await?;
    peer.vanish().await?;
    watcher.expect_only(&["gone"]).await?;
    cx.watch("will", 0).await?.expect_nothing().await
}

async fn a_will_can_be_retained(cx: &Context<'_>) -> Verdict {
    let (mut watcher, peer) = pair(cx, cx.will().retain()).await?;
    peer.vanish().await?;
    watcher.expect_only(&["gone"]).await?;
    same("RETAIN", cx.watch("will", 0).await?.expect("gone").await?.retain, true)
}

async fn a_will_keeps_its_properties(cx: &Context<'_>) -> Verdict {
    let pairs = [("z", "1"), ("a", "2"), ("z", "0")];
    let mut will =
        cx.will().with(ContentType("text/plain".into())).with(CorrelationData(vec![0, 0xFF]));
    will.properties.0.extend(pairs.map(|(name, value)| Property::user(name, value)));
    let (mut watcher, peer) = pair(cx, will).await?;
    peer.vanish().await?;
    let found = watcher.expect("gone").await?.properties;
    same("the user properties", found.user(), pairs)?;
    same("the Content Type", found.content_type().as_deref(), Some("text/plain"))?;
    same("the Correlation Data", found.correlation_data(), Some(vec![0, 0xFF]))
}

async fn a_will_is_not_delayed_beyond_a_clean_session(cx: &Context<'_>) -> Verdict {
    let (mut watcher, peer) = pair(cx, cx.will().with(WillDelay(100))).await?;
    peer.vanish().await?;
    watcher.expect_only(&["gone"]).await
}

/// Section 3.1.4 expects this in a comment, but the statement lets any new connection cancel a will.
async fn a_clean_start_cuts_a_will_delay_short(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("will", 0).await?;
    cx.connect(cx.lasting("a").will(cx.will().with(WillDelay(100)))).await?.vanish().await?;
    let _new = cx.client("a").await?;
    match watcher.receive().await {
        Err(error) if error.is_timeout() => lenient_unless(false, "the will of the ended session"),
        will => same("the will", will?.text(), "gone"),
    }
}
