//! Receive Maximum, in both directions.

use crate::suite::case::{Case, cases};
use crate::suite::verdict::{Verdict, ensure, skip_unless};
use crate::suite::violation::{Duty, expect_rejection};
use crate::suite::{Context, Peer};
use crate::wire::Property::ReceiveMaximum;
use crate::wire::{Ack, Packet};

pub(super) fn cases() -> Vec<Case> {
    cases! {
        no_more_than_the_receive_maximum_is_in_flight: "3.3.4-9 4.9.0-1 4.9.0-2", "";
        the_window_stays_the_same_size_as_it_moves: "3.3.4-9 4.9.0-2", "";
        qos_2_holds_its_place_until_pubcomp: "3.3.4-9 4.9.0-2", "";
        a_refusing_pubrec_frees_its_place: "4.4.0-2", "";
        messages_wait_for_room_in_the_window: "4.5.0-1", "";
        a_full_window_holds_up_only_messages: "3.3.4-10 4.9.0-3", "";
        a_new_connection_brings_its_own_receive_maximum: "3.3.4-9 4.9.0-1", "";
        rejects_more_messages_than_its_receive_maximum: "3.3.4-7", "";
    }
}

const MAX_FILLED_WINDOW: u16 = 2048;

async fn with_window<'a>(cx: &'a Context<'_>, size: u16, qos: u8) -> Verdict<Peer<'a>> {
    cx.subscriber(cx.lasting("a").with(ReceiveMaximum(size)), "t", qos).await
}

/// A subscriber with a window of `size`, for which five messages have been published.
async fn flooded<'a>(cx: &'a Context<'_>, size: u16, qos: u8) -> Verdict<Peer<'a>> {
    let peer = with_window(cx, size, qos).await?;
    cx.publish(cx.numbered("t", qos, 5)).await?;
    Ok(peer)
}

async fn at_most(size: usize, peer: &mut Peer<'_>) -> Verdict {
    let count = peer.gather().await?.len();
    ensure(count <= size, format!("at most {size} unacknowledged messages, but {count} came"))
}

async fn no_more_than_the_receive_maximum_is_in_flight(cx: &Context<'_>) -> Verdict {
    at_most(2, &mut flooded(cx, 2, 1).await?).await
}

async fn the_window_stays_the_same_size_as_it_moves(cx: &Context<'_>) -> Verdict {
    let mut peer = with_window(cx, 1, 1).await?;
    for payload in ["first", "second"] {
        cx.publish([cx.message("t", payload)]).await?;
        peer.expect(payload).await?;
        peer.ping().await?;
    }
    cx.publish(cx.numbered("t", 1, 5)).await?;
    at_most(1, &mut peer).await
}

async fn qos_2_holds_its_place_until_pubcomp(cx: &Context<'_>) -> Verdict {
    let mut peer = flooded(cx, 1, 2).await?;
    let id = peer.expect_unacknowledged("0").await?.id;
    peer.send(Packet::Pubrec(Ack::new(id))).await?;
    peer.expect_pubrel(id).await?;
    cx.publish([cx.message("t", "more").qos(2)]).await?;
    peer.expect_nothing().await
}

async fn a_refusing_pubrec_frees_its_place(cx: &Context<'_>) -> Verdict {
    let mut peer = with_window(cx, 1, 2).await?;
    cx.publish([cx.message("t", "unwanted").qos(2)]).await?;
    let id = peer.expect_unacknowledged("unwanted").await?.id;
    peer.send(Packet::Pubrec(Ack::new(id).reason(0x80))).await?;
    peer.ping().await?;
    cx.publish([cx.message("t", "next").qos(2)]).await?;
    peer.expect("next").await.map(drop)
}

/// The other cases pass a broker that drops what does not fit.
async fn messages_wait_for_room_in_the_window(cx: &Context<'_>) -> Verdict {
    for qos in 1..=cx.limits.max_qos().max(1) {
        flooded(cx, 1, qos).await?.expect_only(&["0", "1", "2", "3", "4"]).await?;
    }
    Ok(())
}

async fn a_full_window_holds_up_only_messages(cx: &Context<'_>) -> Verdict {
    let mut peer = flooded(cx, 1, 1).await?;
    peer.expect_unacknowledged("0").await?;
    peer.ping().await?;
    peer.subscribe(cx.topic("other"), 0).await?;
    peer.unsubscribe(cx.topic("other")).await?;
    peer.publish(cx.message("other", "hello")).await
}

async fn a_new_connection_brings_its_own_receive_maximum(cx: &Context<'_>) -> Verdict {
    let mut peer = flooded(cx, 5, 1).await?;
    peer.gather().await?;
    peer.vanish().await?;
    at_most(1, &mut cx.connect(cx.lasting("a").with(ReceiveMaximum(1))).await?).await
}

/// QoS 2 without PUBREL fills the window, however promptly the broker answers.
async fn rejects_more_messages_than_its_receive_maximum(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?;
    let window = peer.connack.properties.receive_maximum().unwrap_or(u16::MAX);
    skip_unless(window <= MAX_FILLED_WINDOW, "the broker's Receive Maximum is very large")?;
    let message = cx.message("t", "held").qos(2);
    cx.preflight.admit(&message.clone().into())?;
    (1..=window).for_each(|id| peer.queue(message.clone().id(id)));
    for id in 1..=window {
        skip_unless(peer.expect_pubrec(id).await?.reason < 0x80, "the broker refuses a message")?;
    }
    expect_rejection(&mut peer, message.id(window + 1).into(), Duty::CloseIfNoticed).await
}
