//! Handshakes that a lost connection interrupts, at each of their steps.

use crate::suite::Context;
use crate::suite::case::{Case, cases};
use crate::suite::verdict::{Verdict, ensure, same};
use crate::wire::{Ack, Packet, Publish};

pub(super) fn cases() -> Vec<Case> {
    cases! {
        qos_1_is_sent_again_until_puback: "4.3.2-3 4.4.0-1", "2.3.1-4 4.3.2-1 4.4.0-1";
        qos_2_is_sent_again_until_pubrec: "4.3.3-3 4.4.0-1", "2.3.1-4 4.3.3-1 4.4.0-1";
        what_is_sent_again_has_dup_set: "3.3.1-1", "3.3.1-1";
        pubrel_is_sent_again_until_pubcomp: "4.3.3-5 4.3.3-6 4.4.0-1", "4.3.3-1 4.4.0-1";
        messages_are_sent_again_in_order: "4.6.0-5", "4.6.0-1 4.6.0-6";
        a_message_refused_by_puback_is_not_sent_again: "4.4.0-2", "";
        a_message_refused_by_pubrec_is_not_sent_again: "4.4.0-2", "";
        a_repeated_qos_2_message_is_delivered_once: "4.3.3-10", "4.3.3-2";
        a_qos_2_message_repeated_after_a_reconnect_is_delivered_once: "4.3.3-10", "2.3.1-3 4.3.3-2";
        a_qos_2_message_can_be_released_after_a_reconnect: "4.3.3-11", "4.1.0-1 4.3.3-2";
    }
}

/// Returns the second copy.
async fn is_sent_again(cx: &Context<'_>, qos: u8) -> Verdict<Publish> {
    let mut peer = cx.subscriber(cx.lasting("a"), "t", qos).await?;
    cx.publish([cx.message("t", "hello").qos(qos)]).await?;
    let first = peer.expect_unacknowledged("hello").await?;
    peer.vanish().await?;
    let mut peer = cx.resume("a").await?;
    let again = peer.expect("hello").await?;
    same("the identifier and QoS", (again.id, again.qos), (first.id, qos))?;
    peer.leave().await?;
    cx.resume("a").await?.expect_nothing().await?;
    Ok(again)
}

async fn qos_1_is_sent_again_until_puback(cx: &Context<'_>) -> Verdict {
    is_sent_again(cx, 1).await.map(drop)
}

async fn qos_2_is_sent_again_until_pubrec(cx: &Context<'_>) -> Verdict {
    is_sent_again(cx, 2).await.map(drop)
}

async fn what_is_sent_again_has_dup_set(cx: &Context<'_>) -> Verdict {
    for qos in 1..=cx.limits.max_qos().max(1) {
        same("DUP", is_sent_again(cx, qos).await?.dup, true)?;
    }
    Ok(())
}

async fn pubrel_is_sent_again_until_pubcomp(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.subscriber(cx.lasting("a"), "t", 2).await?;
    cx.publish([cx.message("t", "hello").qos(2)]).await?;
    let id = peer.expect_unacknowledged("hello").await?.id;
    peer.send(Packet::Pubrec(Ack::new(id))).await?;
    peer.expect_pubrel(id).await?;
    peer.vanish().await?;
    let mut peer = cx.resume("a").await?;
    peer.expect_pubrel(id).await?;
    peer.send(Packet::Pubcomp(Ack::new(id))).await?;
    peer.expect_nothing().await?;
    peer.leave().await?;
    cx.resume("a").await?.expect_nothing().await
}

async fn messages_are_sent_again_in_order(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.subscriber(cx.lasting("a"), "t", 1).await?;
    cx.publish(cx.numbered("t", 1, 5)).await?;
    peer.gather().await?;
    peer.vanish().await?;
    cx.publish([cx.message("t", "new")]).await?;
    cx.resume("a").await?.expect_only(&["0", "1", "2", "3", "4", "new"]).await
}

async fn is_not_sent_again(cx: &Context<'_>, qos: u8, refusal: fn(Ack) -> Packet) -> Verdict {
    let mut peer = cx.subscriber(cx.lasting("a"), "t", qos).await?;
    cx.publish([cx.message("t", "unwanted").qos(qos)]).await?;
    let id = peer.expect_unacknowledged("unwanted").await?.id;
    peer.send(refusal(Ack::new(id).reason(0x80))).await?;
    peer.expect_nothing().await?;
    peer.leave().await?;
    cx.resume("a").await?.expect_nothing().await
}

async fn a_message_refused_by_puback_is_not_sent_again(cx: &Context<'_>) -> Verdict {
    is_not_sent_again(cx, 1, Packet::Puback).await
}

async fn a_message_refused_by_pubrec_is_not_sent_again(cx: &Context<'_>) -> Verdict {
    is_not_sent_again(cx, 2, Packet::Pubrec).await
}

/// Publishes at QoS 2 as far as PUBREC, takes the chosen detours, and then releases the message.
async fn is_delivered_once(cx: &Context<'_>, reconnects: bool, repeats: bool) -> Verdict {
    let mut watcher = cx.watch("t", 2).await?;
    let mut peer = cx.connect(cx.lasting("a")).await?;
    let message = cx.message("t", "once").qos(2).id(7);
    peer.send(message.clone()).await?;
    peer.expect_pubrec(7).await?;
    if reconnects {
        peer.vanish().await?;
        peer = cx.resume("a").await?;
    }
    if repeats {
        peer.send(message.dup()).await?;
        ensure(peer.expect_pubrec(7).await?.reason < 0x80, "the second PUBREC to accept")?;
    }
    peer.send(Packet::Pubrel(Ack::new(7))).await?;
    peer.expect_pubcomp(7).await?;
    watcher.expect_only(&["once"]).await
}

async fn a_repeated_qos_2_message_is_delivered_once(cx: &Context<'_>) -> Verdict {
    is_delivered_once(cx, false, true).await
}

async fn a_qos_2_message_repeated_after_a_reconnect_is_delivered_once(cx: &Context<'_>) -> Verdict {
    is_delivered_once(cx, true, true).await
}

async fn a_qos_2_message_can_be_released_after_a_reconnect(cx: &Context<'_>) -> Verdict {
    is_delivered_once(cx, true, false).await
}
