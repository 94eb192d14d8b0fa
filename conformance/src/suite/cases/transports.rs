//! Packets as a stream of bytes, and as WebSocket frames.

use std::fmt::Display;

use futures_util::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::Message;

use crate::client::Client;
use crate::suite::Context;
use crate::suite::case::{Case, cases};
use crate::suite::verdict::{Stop, Verdict, ensure, same, skip_unless};
use crate::target::ByteStream;
use crate::wire::{Packet, Publish, Subscribe};

pub(super) fn cases() -> Vec<Case> {
    cases! {
        packets_may_come_a_byte_at_a_time: "4.2-1", "7.1.1-1";
        packets_may_come_all_at_once: "4.2-1", "7.1.1-1";
        payloads_arrive_intact_at_each_width_of_length: "1.5.5-1 4.2-1", "7.1.1-1";
        packets_need_not_line_up_with_frames: "6.0.0-2", "6.0.0-2";
        a_text_frame_ends_the_connection: "6.0.0-1", "6.0.0-1";
        the_broker_selects_the_subprotocol_mqtt: "6.0.0-4", "6.0.0-4";
    }
}

/// Subscribes and publishes in writes of `size` bytes.
async fn in_pieces(cx: &Context<'_>, size: usize) -> Verdict {
    let mut watcher = cx.watch("t", 0).await?;
    let message = cx.message("t", "hello").qos(0);
    let packets: [Packet; 3] =
        [Subscribe::new(cx.topic("u"), 0).id(1).into(), message.into(), Packet::Pingreq];
    let mut peer = cx.open("a").await?;
    peer.send_in_pieces([cx.clean("a").into()], size).await?;
    ensure(
        matches!(peer.recv().await?, Packet::Connack(connack) if connack.reason == 0),
        "an accepting CONNACK",
    )?;
    peer.send_in_pieces(packets, size).await?;
    peer.recv_where("SUBACK", |packet| matches!(packet, Packet::Suback(_))).await?;
    peer.recv_where("PINGRESP", |packet| *packet == Packet::Pingresp).await?;
    watcher.expect("hello").await.map(drop)
}

async fn packets_may_come_a_byte_at_a_time(cx: &Context<'_>) -> Verdict {
    in_pieces(cx, 1).await
}

async fn packets_may_come_all_at_once(cx: &Context<'_>) -> Verdict {
    in_pieces(cx, usize::MAX).await
}

async fn payloads_arrive_intact_at_each_width_of_length(cx: &Context<'_>) -> Verdict {
    let (mut watcher, mut publisher) = (cx.watch("t", 1).await?, cx.client("pub").await?);
    let overhead = 2 + cx.topic("t").len() + 2 + usize::from(cx.is_v5());
    for remaining_length in [0, 127, 128, 16_383, 16_384, 100_000_usize] {
        let payload: Vec<u8> =
            (0..=u8::MAX).cycle().take(remaining_length.saturating_sub(overhead)).collect();
        publisher.publish(cx.message("t", payload.clone())).await?;
        ensure(
            watcher.receive().await?.payload == payload,
            format!("the same {} bytes", payload.len()),
        )?;
    }
    Ok(())
}

fn needs_websocket(cx: &Context) -> Verdict {
    let all_are = cx.suite.targets.iter().all(|target| target.transport.is_websocket());
    skip_unless(all_are, "the URL is not a WebSocket")
}

fn broken(error: impl Display) -> Stop {
    Stop::Failed(format!("expected a working WebSocket, but {error}"))
}

async fn packets_need_not_line_up_with_frames(cx: &Context<'_>) -> Verdict {
    needs_websocket(cx)?;
    in_pieces(cx, 7).await
}

async fn a_text_frame_ends_the_connection(cx: &Context<'_>) -> Verdict {
    needs_websocket(cx)?;
    let mut socket = cx.next_target().open_websocket("mqtt").await.map_err(broken)?;
    let connect = Packet::from(cx.clean("a")).encode(cx.version);
    socket.send(Message::binary(connect)).await.map_err(broken)?;
    let mut connack = Vec::new();
    while Packet::decode(&connack, cx.version).is_err() {
        let frame = socket.next().await.ok_or_else(|| broken("it closed"))?.map_err(broken)?;
        if let Message::Binary(bytes) = frame {
            connack.extend(bytes);
        }
    }
    // A valid packet that is valid text too, so that only the kind of frame is wrong.
    let packet = Packet::from(Publish::new(cx.unique.as_str(), "text")).encode(cx.version);
    socket.send(Message::text(String::from_utf8_lossy(&packet).as_ref())).await.map_err(broken)?;
    let client = Client::over(Box::new(ByteStream::new(socket)), cx.version);
    cx.adopt(client, "a").expect_closed().await?;
    Ok(())
}

async fn the_broker_selects_the_subprotocol_mqtt(cx: &Context<'_>) -> Verdict {
    needs_websocket(cx)?;
    let (_, selected) = cx.next_target().negotiate_websocket("chat, mqtt").await.map_err(broken)?;
    same("the subprotocol", selected, "mqtt")
}
