//! Shared subscriptions.

use crate::suite::case::{Case, cases};
use crate::suite::verdict::{Verdict, same};
use crate::suite::{Context, Peer};
use crate::wire::{Ack, Connect, Packet, Publish};

pub(super) fn cases() -> Vec<Case> {
    cases! {
        each_message_goes_to_one_member_of_a_group: "4.8.2-1 4.8.2-2", "";
        each_group_gets_its_own_copy: "4.8.2-2", "";
        a_member_can_leave_its_group: "3.10.4-2", "";
        a_member_is_served_at_its_own_qos: "4.8.2-3", "";
        a_qos_2_delivery_waits_for_its_member: "4.8.2-4", "";
        a_qos_2_delivery_ends_with_the_session_of_its_member: "4.8.2-5", "";
        a_message_refused_by_puback_goes_to_no_other_member: "4.8.2-6", "";
        a_message_refused_by_pubrec_goes_to_no_other_member: "4.8.2-6", "";
    }
}

fn share(cx: &Context, group: &str) -> String {
    format!("$share/{group}{}/{}", cx.unique, cx.topic("t"))
}

async fn join<'a>(
    cx: &'a Context<'_>,
    connect: Connect,
    group: &str,
    qos: u8,
) -> Verdict<Peer<'a>> {
    let mut peer = cx.connect(connect).await?;
    peer.subscribe(share(cx, group), qos).await?;
    Ok(peer)
}

/// Which of two members the broker chose for the next message, which is acknowledged.
async fn next_of(members: &mut [Peer<'_>; 2]) -> Verdict<(usize, Publish)> {
    let [first, second] = &mut *members;
    let (index, message) = tokio::select! {
        message = first.expect_publish() => (0, message?),
        message = second.expect_publish() => (1, message?),
    };
    members[index].acknowledge(&message).await?;
    Ok((index, message))
}

async fn each_message_goes_to_one_member_of_a_group(cx: &Context<'_>) -> Verdict {
    let mut members =
        [join(cx, cx.clean("a"), "g", 1).await?, join(cx, cx.clean("b"), "g", 1).await?];
    let mut publisher = cx.client("pub").await?;
    for message in cx.numbered("t", 1, 6) {
        publisher.publish(message.clone()).await?;
        let (_, found) = next_of(&mut members).await?;
        same("the message", (&found.topic, found.text()), (&message.topic, message.text()))?;
    }
    members[0].expect_nothing().await?;
    members[1].expect_nothing().await
}

async fn each_group_gets_its_own_copy(cx: &Context<'_>) -> Verdict {
    let (first, second) =
        (join(cx, cx.clean("a"), "g", 1).await?, join(cx, cx.clean("b"), "h", 1).await?);
    let plain = cx.watch("t", 1).await?;
    cx.publish([cx.message("t", "hello")]).await?;
    for mut peer in [first, second, plain] {
        peer.expect_only(&["hello"]).await?;
    }
    Ok(())
}

async fn a_member_can_leave_its_group(cx: &Context<'_>) -> Verdict {
    let (mut leaver, mut stayer) =
        (join(cx, cx.clean("a"), "g", 1).await?, join(cx, cx.clean("b"), "g", 1).await?);
    leaver.unsubscribe(share(cx, "g")).await?;
    cx.publish(cx.numbered("t", 1, 4)).await?;
    stayer.expect_unordered(&["0", "1", "2", "3"]).await?;
    leaver.expect_nothing().await
}

async fn a_member_is_served_at_its_own_qos(cx: &Context<'_>) -> Verdict {
    let mut members =
        [join(cx, cx.clean("a"), "g", 0).await?, join(cx, cx.clean("b"), "g", 1).await?];
    let mut publisher = cx.client("pub").await?;
    for message in cx.numbered("t", cx.limits.max_qos(), 6) {
        publisher.publish(message).await?;
        let (granted, found) = next_of(&mut members).await?;
        same("the QoS", usize::from(found.qos), granted)?;
    }
    Ok(())
}

/// A member `a` that holds an unacknowledged message, that message, and a member that joined later.
async fn held<'a>(cx: &'a Context<'_>, qos: u8) -> Verdict<(Peer<'a>, Publish, Peer<'a>)> {
    let mut holder = join(cx, cx.lasting("a"), "g", qos).await?;
    cx.publish([cx.message("t", "held").qos(qos)]).await?;
    let message = holder.expect_unacknowledged("held").await?;
    Ok((holder, message, join(cx, cx.clean("b"), "g", qos).await?))
}

async fn a_qos_2_delivery_waits_for_its_member(cx: &Context<'_>) -> Verdict {
    let (holder, message, mut other) = held(cx, 2).await?;
    holder.vanish().await?;
    other.expect_nothing().await?;
    same("the packet identifier", cx.resume("a").await?.expect("held").await?.id, message.id)
}

async fn a_qos_2_delivery_ends_with_the_session_of_its_member(cx: &Context<'_>) -> Verdict {
    let (holder, _, mut other) = held(cx, 2).await?;
    holder.vanish().await?;
    cx.client("a").await?.leave().await?;
    other.expect_nothing().await
}

async fn goes_to_no_other_member(cx: &Context<'_>, qos: u8, refusal: fn(Ack) -> Packet) -> Verdict {
    let (mut holder, message, mut other) = held(cx, qos).await?;
    holder.send(refusal(Ack::new(message.id).reason(0x80))).await?;
    holder.ping().await?;
    other.expect_nothing().await
}

async fn a_message_refused_by_puback_goes_to_no_other_member(cx: &Context<'_>) -> Verdict {
    goes_to_no_other_member(cx, 1, Packet::Puback).await
}

async fn a_message_refused_by_pubrec_goes_to_no_other_member(cx: &Context<'_>) -> Verdict {
    goes_to_no_other_member(cx, 2, Packet::Pubrec).await
}
