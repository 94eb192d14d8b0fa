//! The limits that either side announces. A client checks the size of every packet that it reads.

use crate::suite::case::{Case, cases};
use crate::suite::verdict::{Stop, Verdict, ensure, same, skip_unless};
use crate::suite::violation::{Duty, expect_refusal, expect_rejection};
use crate::suite::{Context, Peer};
use crate::wire::Property::{
    AuthMethod, MaximumPacketSize, ReasonString, ReceiveMaximum, RequestProblemInfo, User,
};
use crate::wire::{Ack, Connect, Packet, Publish, Subscribe, Unsubscribe};

pub(super) fn cases() -> Vec<Case> {
    let mut all = cases! {
        the_announced_maximum_qos_is_supported: "3.2.2-9", "";
        a_subscription_may_ask_for_any_qos: "3.2.2-10", "";
        rejects_a_message_above_the_maximum_qos: "3.2.2-11", "";
        refuses_a_will_above_the_maximum_qos: "3.2.2-12", "";
        refuses_a_retained_will_when_it_retains_nothing: "3.2.2-13", "";
        rejects_a_retained_message_when_it_retains_nothing: "3.2.2-14", "";
        a_message_too_large_for_a_client_is_dropped: "3.1.2-24 3.1.2-25", "";
        connack_fits_a_small_client: "3.2.2-19 3.2.2-20", "";
        puback_and_pubrec_fit_a_small_client: "3.4.2-2 3.4.2-3 3.5.2-2 3.5.2-3", "";
        pubrel_and_pubcomp_fit_a_small_client: "3.6.2-2 3.6.2-3 3.7.2-2 3.7.2-3", "";
        suback_and_unsuback_fit_a_small_client: "3.9.2-1 3.9.2-2 3.11.2-1 3.11.2-2", "";
        disconnect_fits_a_small_client: "3.14.2-3 3.14.2-4", "";
        problem_information_can_be_declined: "3.1.2-29", "";
    };
    // Writing megabytes would hold up the other cases' timers.
    let oversized = cases! { rejects_a_packet_above_the_maximum_size: "3.2.2-15", ""; };
    all.extend(oversized.into_iter().map(Case::alone));
    all
}

const MAX_OVERSIZED_BYTES: usize = 32 << 20;

async fn the_announced_maximum_qos_is_supported(cx: &Context<'_>) -> Verdict {
    cx.publish((0..=cx.limits.max_qos()).map(|qos| cx.message("t", "hello").qos(qos))).await
}

async fn a_subscription_may_ask_for_any_qos(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?.into_client();
    for qos in 0..=2 {
        peer.subscribe(cx.topic("t"), qos).await?;
    }
    Ok(())
}

fn unsupported_qos(cx: &Context) -> Verdict<u8> {
    skip_unless(cx.limits.max_qos() < 2, "the broker supports every QoS")?;
    Ok(cx.limits.max_qos() + 1)
}

async fn rejects_a_message_above_the_maximum_qos(cx: &Context<'_>) -> Verdict {
    let message = cx.message("t", "invalid").qos(unsupported_qos(cx)?).id(1);
    expect_rejection(&mut cx.client("a").await?, message.into(), Duty::CloseIfNoticed).await
}

async fn refuses_a_will_above_the_maximum_qos(cx: &Context<'_>) -> Verdict {
    let connect = cx.clean("a").will(cx.will().qos(unsupported_qos(cx)?));
    expect_refusal(cx, connect.into(), Duty::Close).await.map(drop)
}

async fn refuses_a_retained_will_when_it_retains_nothing(cx: &Context<'_>) -> Verdict {
    skip_unless(!cx.limits.has_retain(), "the broker has retained messages")?;
    expect_refusal(cx, cx.clean("a").will(cx.will().retain()).into(), Duty::Close).await.map(drop)
}

async fn rejects_a_retained_message_when_it_retains_nothing(cx: &Context<'_>) -> Verdict {
    skip_unless(!cx.limits.has_retain(), "the broker has retained messages")?;
    let message = cx.message("t", "invalid").qos(0).retain();
    expect_rejection(&mut cx.client("a").await?, message.into(), Duty::CloseIfNoticed).await
}

async fn rejects_a_packet_above_the_maximum_size(cx: &Context<'_>) -> Verdict {
    let Some(limit) = cx.limits.max_packet_bytes().filter(|limit| *limit <= MAX_OVERSIZED_BYTES)
    else {
        return Err(Stop::Skipped("the broker takes very large packets".into()));
    };
    let message = cx.message("t", vec![b'x'; limit]).qos(0);
    expect_rejection(&mut cx.client("a").await?, message.into(), Duty::CloseIfNoticed).await
}

/// With a window of one, the second message comes only if the first counts as delivered.
async fn a_message_too_large_for_a_client_is_dropped(cx: &Context<'_>) -> Verdict {
    let (large, small) = (cx.message("t", [b'x'; 500]), cx.message("t", "small"));
    let one_short = size(cx, large.clone()) - 1;
    let connect = cx.lasting("a").with(MaximumPacketSize(one_short)).with(ReceiveMaximum(1));
    let (mut peer, mut other) = (cx.subscriber(connect, "t", 1).await?, cx.watch("t", 1).await?);
    cx.publish([large.clone()]).await?;
    same(
        "the size of another client's message",
        other.receive().await?.payload.len(),
        large.payload.len(),
    )?;
    peer.expect_nothing().await?;
    cx.publish([small]).await?;
    peer.expect_only(&["small"]).await?;
    peer.leave().await?;
    cx.resume("a").await?.expect_nothing().await
}

fn size(cx: &Context, packet: impl Into<Packet>) -> u32 {
    u32::try_from(packet.into().encode(cx.version).len()).unwrap_or(u32::MAX)
}

/// A CONNECT with room for the broker's CONNACK, less its diagnostics, and for `bytes`.
async fn small(cx: &Context<'_>, bytes: u32) -> Verdict<Connect> {
    let mut connack = cx.client("b").await?.connack.clone();
    connack.properties.0.retain(|property| !matches!(property, ReasonString(_) | User(..)));
    Ok(cx.clean("a").with(MaximumPacketSize(size(cx, connack).max(bytes))))
}

async fn small_client<'a>(cx: &'a Context<'_>, bytes: u32) -> Verdict<Peer<'a>> {
    cx.connect_or_skip(small(cx, bytes).await?, "a small Maximum Packet Size").await
}

/// The answer to a request that the broker may well dislike, and so explain at length, or close on.
async fn answer(peer: &mut Peer<'_>, request: impl Into<Packet>) -> Verdict<Option<Packet>> {
    peer.queue(request);
    match peer.recv().await {
        Err(error) if error.is_closed() => Ok(None),
        packet => Ok(Some(packet?)),
    }
}

/// Sends each request as a new small client.
async fn answers_fit(cx: &Context<'_>, requests: impl IntoIterator<Item = Packet>) -> Verdict {
    for request in requests {
        cx.preflight.admit(&request)?;
        answer(&mut small_client(cx, 8).await?, request).await?;
    }
    Ok(())
}

fn troubled_messages(cx: &Context) -> Vec<Packet> {
    let topics = [cx.topic("unheard"), cx.forbidden_topic()];
    let at = |qos| topics.clone().map(|topic| Publish::new(topic, "x").qos(qos).id(1).into());
    (1..=cx.limits.max_qos()).flat_map(at).collect()
}

fn troubled_filters(cx: &Context) -> [Packet; 2] {
    let subscribe = Subscribe::new(cx.forbidden_topic(), 2).id(1);
    [subscribe.into(), Unsubscribe::new(cx.topic("unknown")).id(1).into()]
}

async fn connack_fits_a_small_client(cx: &Context<'_>) -> Verdict {
    let connect = small(cx, 8).await?;
    let refusable = connect.clone().with(AuthMethod(cx.unique.clone()));
    for connect in [connect, refusable] {
        match cx.open("client").await?.handshake(connect).await {
            Err(error) if !error.is_closed() => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}

async fn puback_and_pubrec_fit_a_small_client(cx: &Context<'_>) -> Verdict {
    answers_fit(cx, troubled_messages(cx)).await
}

async fn pubrel_and_pubcomp_fit_a_small_client(cx: &Context<'_>) -> Verdict {
    let message = cx.message("t", "x").qos(2);
    let mut peer = small_client(cx, size(cx, message.clone())).await?;
    peer.subscribe(cx.topic("t"), 2).await?;
    peer.publish(message).await?;
    peer.expect("x").await?;
    peer.leave().await?;
    answers_fit(cx, [Packet::Pubrel(Ack::new(1))]).await
}

async fn suback_and_unsuback_fit_a_small_client(cx: &Context<'_>) -> Verdict {
    answers_fit(cx, troubled_filters(cx)).await
}

async fn disconnect_fits_a_small_client(cx: &Context<'_>) -> Verdict {
    answer(&mut small_client(cx, 8).await?, cx.clean("a")).await?;
    let mut old = small_client(cx, 8).await?;
    let _new = cx.client("a").await?;
    old.until_closed().await?;
    Ok(())
}

async fn problem_information_can_be_declined(cx: &Context<'_>) -> Verdict {
    for request in troubled_messages(cx).into_iter().chain(troubled_filters(cx)) {
        let mut peer = cx.connect(cx.clean("a").with(RequestProblemInfo(0))).await?;
        let ack = answer(&mut peer, request)
            .await?
            .filter(|packet| !matches!(packet, Packet::Disconnect(_)));
        let is_bare =
            ack.as_ref().and_then(Packet::properties).is_none_or(|list| list.0.is_empty());
        ensure(is_bare, "no reason string and no user property")?;
    }
    Ok(())
}
