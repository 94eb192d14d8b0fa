//! Judges how a broker takes a packet that the standard forbids.

use super::verdict::{Stop, Verdict, ensure, lenient_unless, same};
use super::{Context, Peer};
use crate::client;
use crate::wire::{Packet, Version};

/// What MQTT 5 asks of a server. MQTT 3.1.1 always has it close [MQTT-4.8.0-1].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Duty {
    /// A statement obliges it to check.
    Close,
    /// Section 4.13.1 leaves it to the server how much it checks.
    CloseIfNoticed,
}

/// Sends `packet` on an accepted connection, which must then end.
pub(super) async fn expect_rejection(peer: &mut Peer<'_>, packet: Packet, duty: Duty) -> Verdict {
    let version = peer.version();
    peer.queue(packet);
    let ends = |packet: &Packet| {
        matches!(packet, Packet::Disconnect(_))
            || duty == Duty::CloseIfNoticed && is_refusal(packet)
    };
    match peer.recv_where("the connection to close", ends).await {
        Ok(Packet::Disconnect(reason)) => {
            peer.until_closed().await?;
            lenient_unless(reason.code >= 0x80, "DISCONNECT to give an error as its reason")
        }
        // MQTT 5 has codes for invalid topics. A failure in a 3.1.1 SUBACK does no harm either.
        Ok(_) if version == Version::V5 => Ok(()),
        Ok(_) => lenient_unless(peer.until_closed().await.is_ok(), "a close, not just a refusal"),
        Err(error) if error.is_closed() => Ok(()),
        Err(error) => Err(overlooked(&error, version, duty)),
    }
}

/// Sends `packet` first on a new connection, which must end. Returns the code of any CONNACK.
pub(super) async fn expect_refusal(
    cx: &Context<'_>,
    packet: Packet,
    duty: Duty,
) -> Verdict<Option<u8>> {
    let mut peer = cx.open("client").await?;
    peer.queue(packet);
    let is_accepted =
        |packet: &Packet| matches!(packet, Packet::Connack(connack) if connack.reason == 0);
    match peer.recv_where("the connection to close", is_accepted).await {
        Err(error) if error.is_closed() => {}
        Err(error) => return Err(overlooked(&error, cx.version, duty)),
        Ok(connack) => {
            return Err(overlooked(&peer.unexpected(connack, "a refusal"), cx.version, duty));
        }
    }
    Ok(peer.until_closed().await?.iter().find_map(|packet| match packet {
        Packet::Connack(connack) => Some(connack.reason),
        _ => None,
    }))
}

/// Like [`expect_refusal`], where MQTT 3.1.1 forbids any CONNACK [MQTT-3.1.4-1].
pub(super) async fn expect_silent_refusal(cx: &Context<'_>, packet: Packet, duty: Duty) -> Verdict {
    let code = expect_refusal(cx, packet, duty).await?;
    if cx.is_v5() {
        return ensure(code.is_none_or(|code| code >= 0x80), "an MQTT 5 reason code in CONNACK");
    }
    same("the return code of a CONNACK before the close", code, None)
}

fn is_refusal(packet: &Packet) -> bool {
    match packet {
        Packet::Puback(ack) | Packet::Pubrec(ack) => ack.reason >= 0x80,
        Packet::Suback(ack) | Packet::Unsuback(ack) => ack.reasons.iter().any(|code| *code >= 0x80),
        _ => false,
    }
}

fn overlooked(error: &client::Error, version: Version, duty: Duty) -> Stop {
    match (version, duty) {
        (Version::V5, Duty::CloseIfNoticed) => Stop::Lenient(error.to_string()),
        _ => Stop::Failed(error.to_string()),
    }
}
