//! First packets that must not be accepted.

use crate::client::Client;
use crate::suite::Context;
use crate::suite::case::{Case, cases};
use crate::suite::tamper::{with_body, with_first_byte};
use crate::suite::verdict::{Verdict, ensure, lenient_unless};
use crate::suite::violation::{Duty, expect_refusal, expect_silent_refusal};
use crate::wire::Property::*;
use crate::wire::{Connect, Packet, Version, Will};

/// A name, the statements of MQTT 5 and of 3.1.1, and the packet.
type Row = (&'static str, &'static str, &'static str, fn(&Context) -> Packet);

/// Offsets in the body of a CONNECT.
const NAME: usize = 2;
const LEVEL: usize = 6;
const FLAGS: usize = 7;
const KEEP_ALIVE_END: usize = 10;

/// Both versions oblige a server to check the format of CONNECT.
#[rustfmt::skip]
const MALFORMED: &[Row] = &[
    ("the reserved flag", "3.1.2-3 3.1.4-1", "3.1.2-3 3.1.4-1 3.2.2-6", |cx| flip(cx.clean("a"), 0x01)),
    ("flags in its fixed header", "2.1.3-1", "2.2.2-2", |cx| with_first_byte(cx.clean("a"), cx.version, 0x11)),
    ("a will QoS but no will", "3.1.2-11", "3.1.2-11 3.1.2-13", |cx| flip(cx.clean("a"), 0x08)),
    ("will retain but no will", "3.1.2-13", "3.1.2-11 3.1.2-15", |cx| flip(cx.clean("a"), 0x20)),
    ("will QoS 3", "3.1.2-12", "3.1.2-14", |cx| cx.clean("a").will(cx.will().qos(3)).into()),
    ("the will flag but no will", "3.1.2-9", "3.1.2-9", |cx| flip(login(cx, None, None), 0x04)),
    ("a user name but not its flag", "3.1.2-16", "3.1.2-18", |cx| flip(login(cx, Some("user"), None), 0x80)),
    ("the user name flag but no name", "3.1.2-17", "3.1.2-19", |cx| flip(login(cx, None, None), 0x80)),
    ("a password but not its flag", "3.1.2-18", "3.1.2-20", |cx| flip(login(cx, Some("user"), Some("secret")), 0x40)),
    ("the password flag but no password", "3.1.2-19", "3.1.2-21", |cx| flip(login(cx, Some("user"), None), 0x40)),
    ("a password but no user name", "", "3.1.2-22", |cx| login(cx, None, Some("secret")).into()),
    ("no client identifier", "3.1.3-3", "3.1.3-3", |cx| with_body(cx.clean("a"), cx.version, |body| body.truncate(KEEP_ALIVE_END + usize::from(cx.is_v5())))),
    ("bytes after its last field", "3.1.4-1", "3.1.4-1", |cx| with_body(cx.clean("a"), cx.version, |body| body.push(0))),
];

/// These have the right format, and are errors all the same.
#[rustfmt::skip]
const FORBIDDEN: &[Row] = &[
    ("Receive Maximum 0", "4.13.1-1", "", |cx| cx.clean("a").with(ReceiveMaximum(0)).into()),
    ("Maximum Packet Size 0", "4.13.1-1", "", |cx| cx.clean("a").with(MaximumPacketSize(0)).into()),
    ("Request Problem Information 2", "4.13.1-1", "", |cx| cx.clean("a").with(RequestProblemInfo(2)).into()),
    ("a repeated property", "4.13.1-1", "", |cx| cx.clean("a").with(ReceiveMaximum(1)).with(ReceiveMaximum(1)).into()),
    ("authentication data but no method", "4.13.1-1", "", |cx| cx.clean("a").with(AuthData(vec![1])).into()),
];

pub(super) fn cases() -> Vec<Case> {
    let case = |&(name, v5, v311, packet): &Row, duty| {
        Case::new(format!("refuses CONNECT with {name}"), v5, v311, async move |cx: &Context| {
            expect_silent_refusal(cx, packet(cx), duty).await
        })
    };
    let mut all = cases! {
        refuses_another_protocol_name: "3.1.2-1", "3.1.2-1";
        refuses_an_unknown_protocol_level: "3.1.2-2", "3.1.2-2";
        refuses_a_wildcard_in_a_will_topic: "4.7.0-1", "4.7.1-1";
        refuses_a_first_packet_that_is_not_connect: "3.1.0-1", "3.1.0-1 4.8.0-1";
        no_disconnect_comes_before_an_accepting_connack: "3.14.0-1", "";
    };
    all.extend(MALFORMED.iter().map(|row| case(row, Duty::Close)));
    all.extend(FORBIDDEN.iter().map(|row| case(row, Duty::CloseIfNoticed)));
    all
}

fn flip(connect: Connect, flags: u8) -> Packet {
    let version = connect.version;
    with_body(connect, version, |body| body[FLAGS] ^= flags)
}

fn login(cx: &Context, username: Option<&str>, password: Option<&str>) -> Connect {
    let (username, password) = (username.map(Into::into), password.map(Into::into));
    Connect { username, password, ..cx.clean("a") }
}

/// The code of any CONNACK, in the layout of either version: the broker cannot know which is meant.
async fn refusal_of_unknown_protocol(cx: &Context<'_>, at: usize, byte: u8) -> Verdict<Option<u8>> {
    let mut peer = cx.adopt(Client::open(cx.next_target(), Version::V5).await?, "client");
    peer.queue(with_body(cx.clean("a"), cx.version, |body| body[at] = byte));
    let Some(Packet::Connack(connack)) = peer.until_closed().await?.into_iter().next() else {
        return Ok(None);
    };
    ensure(connack.reason != 0, "a refusal")?;
    Ok(Some(connack.reason))
}

async fn refuses_another_protocol_name(cx: &Context<'_>) -> Verdict {
    refusal_of_unknown_protocol(cx, NAME, b'X').await.map(drop)
}

async fn refuses_an_unknown_protocol_level(cx: &Context<'_>) -> Verdict {
    if cx.is_v5() {
        return refusal_of_unknown_protocol(cx, LEVEL, 9).await.map(drop);
    }
    let code = refusal_of_unknown_protocol(cx, LEVEL, 2).await?;
    // A server of both versions may follow MQTT 5 here.
    ensure(matches!(code, Some(0x01 | 0x84)), format!("return code 1, but found {code:?}"))?;
    lenient_unless(code == Some(0x01), "return code 1, which a client of MQTT 3 can read")
}

async fn refuses_a_wildcard_in_a_will_topic(cx: &Context<'_>) -> Verdict {
    let connect = cx.clean("a").will(Will::new(cx.topic("#"), "gone"));
    expect_refusal(cx, connect.into(), Duty::CloseIfNoticed).await.map(drop)
}

async fn refuses_a_first_packet_that_is_not_connect(cx: &Context<'_>) -> Verdict {
    for packet in [Packet::Pingreq, cx.message("t", "early").qos(0).into()] {
        expect_refusal(cx, packet, Duty::CloseIfNoticed).await?;
    }
    Ok(())
}

async fn no_disconnect_comes_before_an_accepting_connack(cx: &Context<'_>) -> Verdict {
    for packet in
        [flip(cx.clean("a"), 0x01), cx.clean("a").with(AuthMethod(cx.unique.clone())).into()]
    {
        let mut peer = cx.open("client").await?;
        peer.queue(packet);
        // Other cases report a broker that accepts these.
        let ends = |packet: &Packet| match packet {
            Packet::Connack(connack) => connack.reason == 0,
            other => matches!(other, Packet::Disconnect(_)),
        };
        let last = peer.recv_where("the connection to close", ends).await;
        ensure(!matches!(last, Ok(Packet::Disconnect(_))), "no DISCONNECT")?;
    }
    Ok(())
}
