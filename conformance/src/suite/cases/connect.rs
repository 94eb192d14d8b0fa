//! Accepting, refusing and ending a connection.

use crate::suite::Context;
use crate::suite::case::{Case, cases};
use crate::suite::verdict::{Stop, Verdict, ensure, lenient_unless, same, skip_unless};
use crate::suite::violation::{Duty, expect_refusal, expect_silent_refusal};
use crate::wire::Property::{AuthMethod, RequestResponseInfo};
use crate::wire::{Connect, Packet};

pub(super) fn cases() -> Vec<Case> {
    cases! {
        connect_gets_one_connack: "3.1.4-5 3.2.0-1 3.2.0-2 3.2.2-1 3.2.2-8", "3.1.4-4 3.2.0-1 7.0.0-2";
        pingreq_gets_pingresp: "3.12.4-1", "3.12.4-1";
        connack_volunteers_no_response_information: "3.1.2-28", "";
        connack_volunteers_no_authentication: "4.12.0-6", "";
        identifiers_of_23_letters_and_digits_are_accepted: "3.1.3-5", "3.1.3-5";
        clients_with_empty_identifiers_are_distinct: "3.1.3-6", "3.1.3-6";
        an_assigned_identifier_works_like_a_chosen_one: "3.1.3-7 3.2.2-16", "";
        an_empty_identifier_needs_a_clean_session: "", "3.1.3-7 3.1.3-8 3.1.3-9 3.2.2-4 3.2.2-5";
        a_refused_identifier_ends_the_connection: "3.1.3-8", "";
        a_refused_login_ends_the_connection: "3.1.4-2 3.2.2-7", "3.2.2-5";
        an_unknown_authentication_method_is_refused: "4.12.0-1 4.12.0-4 3.2.2-6 3.2.2-7 4.13.2-1", "";
        nothing_after_a_refused_connect_is_acted_on: "3.1.4-6", "3.1.4-5";
        a_new_connection_closes_the_old_one: "3.1.4-3", "3.1.4-2";
        disconnect_is_the_last_packet: "3.14.2-1 3.14.2-2 3.14.4-1 3.14.4-2 4.13.2-1", "";
    }
}

fn named(cx: &Context, client_id: impl Into<String>) -> Connect {
    Connect { client_id: client_id.into(), ..cx.clean("") }
}

/// A well-formed CONNECT that every broker has to refuse.
fn unacceptable(cx: &Context) -> Connect {
    if cx.is_v5() {
        cx.clean("a").with(AuthMethod(cx.unique.clone()))
    } else {
        named(cx, "").clean_start(false)
    }
}

async fn connect_gets_one_connack(cx: &Context<'_>) -> Verdict {
    cx.client("a").await?.expect_nothing().await
}

async fn pingreq_gets_pingresp(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?;
    peer.send(Packet::Pingreq).await?;
    same("the answer", peer.recv().await?, Packet::Pingresp)
}

async fn connack_volunteers_no_response_information(cx: &Context<'_>) -> Verdict {
    for connect in [cx.clean("a"), cx.clean("b").with(RequestResponseInfo(0))] {
        same(
            "the Response Information",
            cx.connect(connect).await?.connack.properties.response_info(),
            None,
        )?;
    }
    Ok(())
}

async fn connack_volunteers_no_authentication(cx: &Context<'_>) -> Verdict {
    same("the Authentication Method", cx.client("a").await?.connack.properties.auth_method(), None)
}

/// Identifiers of one character are left out: they could be those of the broker's real clients.
async fn identifiers_of_23_letters_and_digits_are_accepted(cx: &Context<'_>) -> Verdict {
    for name in
        ["0123456789012", "abcdefghijklm", "nopqrstuvwxyz", "ABCDEFGHIJKLM", "NOPQRSTUVWXYZ", ""]
    {
        cx.client(name).await?.leave().await?;
    }
    Ok(())
}

async fn clients_with_empty_identifiers_are_distinct(cx: &Context<'_>) -> Verdict {
    let mut first = cx.connect_or_skip(named(cx, ""), "empty identifiers").await?;
    let mut second = cx.connect(named(cx, "")).await?;
    first.subscribe(cx.topic("t"), 0).await?;
    second.publish(cx.message("t", "hello").qos(0)).await?;
    first.expect("hello").await?;
    second.expect_nothing().await
}

async fn an_assigned_identifier_works_like_a_chosen_one(cx: &Context<'_>) -> Verdict {
    let mut first = cx.connect_or_skip(named(cx, ""), "empty identifiers").await?;
    let assigned = first.connack.properties.assigned_client_id().unwrap_or_default();
    ensure(!assigned.is_empty(), "an Assigned Client Identifier")?;
    let other = cx.connect(named(cx, "")).await?.connack.properties.assigned_client_id();
    ensure(other.as_ref() != Some(&assigned), "two clients to be assigned different identifiers")?;
    let _second =
        cx.connect_or_skip(named(cx, assigned), "identifiers like those it assigns").await?;
    first.expect_closed().await?;
    Ok(())
}

async fn an_empty_identifier_needs_a_clean_session(cx: &Context<'_>) -> Verdict {
    same(
        "the return code",
        expect_refusal(cx, unacceptable(cx).into(), Duty::Close).await?,
        Some(2),
    )
}

/// The broker may accept `connect`. If it does not, it must close.
async fn closes_if_refused(cx: &Context<'_>, connect: Connect, what: &str) -> Verdict {
    let mut peer = cx.open("client").await?;
    match peer.handshake(connect).await {
        Err(error) if error.is_closed() => return Ok(()),
        connack => skip_unless(connack?.reason != 0, &format!("the broker accepts {what}"))?,
    }
    same("what follows the refusal", peer.until_closed().await?, [])
}

async fn a_refused_identifier_ends_the_connection(cx: &Context<'_>) -> Verdict {
    let connect = cx.clean(&"+/# é".repeat(1000));
    cx.preflight.admit(&connect.clone().into())?;
    closes_if_refused(cx, connect, "a long identifier with odd characters").await
}

async fn a_refused_login_ends_the_connection(cx: &Context<'_>) -> Verdict {
    closes_if_refused(cx, cx.clean("a").login(&cx.unique, "wrong"), "any login").await
}

async fn an_unknown_authentication_method_is_refused(cx: &Context<'_>) -> Verdict {
    expect_silent_refusal(cx, unacceptable(cx).into(), Duty::Close).await
}

async fn nothing_after_a_refused_connect_is_acted_on(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("t", 0).await?;
    let mut peer = cx.open("refused").await?;
    peer.queue(unacceptable(cx));
    peer.queue(cx.message("t", "smuggled").qos(0));
    match peer.recv().await {
        Ok(Packet::Connack(connack)) => {
            skip_unless(connack.reason != 0, "the broker accepts the CONNECT")?
        }
        Err(error) if !error.is_closed() => return Err(error.into()),
        _ => {}
    }
    watcher.expect_nothing().await
}

async fn a_new_connection_closes_the_old_one(cx: &Context<'_>) -> Verdict {
    let mut old = cx.client("a").await?;
    let mut new = cx.client("a").await?;
    let code = old.expect_closed().await?.map(|reason| reason.code);
    new.ping().await?;
    lenient_unless(!cx.is_v5() || code == Some(0x8E), "DISCONNECT with code 0x8e before the close")
}

async fn disconnect_is_the_last_packet(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?;
    peer.queue(cx.message("t", "invalid").qos(3).id(1));
    peer.queue(Packet::Pingreq);
    match peer.recv().await {
        Ok(Packet::Disconnect(_)) => {
            same("what follows DISCONNECT", peer.until_closed().await?, [])
        }
        Err(error) if !error.is_closed() => Err(error.into()),
        _ => Err(Stop::Skipped("the broker sends no DISCONNECT for a malformed packet".into())),
    }
}
