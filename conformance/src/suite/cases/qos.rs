//! The three handshakes in both directions, and the order of messages.

use std::collections::HashSet;

use crate::suite::Context;
use crate::suite::case::{Case, cases};
use crate::suite::verdict::{Verdict, ensure, same, skip_unless};
use crate::wire::{Ack, Packet, Publish};

pub(super) fn cases() -> Vec<Case> {
    cases! {
        qos_0_is_forwarded_and_not_answered: "2.2.1-2 3.3.1-2 3.3.4-1 4.3.1-1", "2.3.1-5 3.3.1-2 3.3.4-1 4.3.1-1";
        qos_1_gets_puback: "2.2.1-5 3.3.4-1 3.4.2-1 4.3.2-4", "2.3.1-6 3.3.4-1 4.3.2-2";
        qos_2_gets_pubrec_and_pubcomp: "2.2.1-5 3.3.4-1 3.5.2-1 3.7.2-1 4.3.3-8 4.3.3-11", "2.3.1-6 3.3.4-1 4.3.3-2";
        an_identifier_is_free_after_puback: "4.3.2-5", "2.3.1-3 4.3.2-2";
        an_identifier_is_free_after_pubcomp: "4.3.3-12", "2.3.1-3 4.3.3-2";
        an_identifier_is_free_after_a_refusing_pubrec: "4.3.3-9", "";
        an_unknown_pubrel_gets_pubcomp: "3.7.2-1 4.3.3-11", "4.3.3-2";
        a_forbidden_publish_is_acknowledged_or_ends_the_connection: "", "3.3.5-2";
        qos_1_deliveries_have_distinct_identifiers: "2.2.1-4 4.3.2-1 4.3.2-2", "2.3.1-4 4.3.2-1";
        qos_2_deliveries_have_distinct_identifiers: "2.2.1-4 4.3.3-1 4.3.3-2", "2.3.1-4 4.3.3-1";
        pubrec_gets_pubrel: "2.2.1-5 3.6.2-1 4.3.3-4", "2.3.1-6 4.3.3-1";
        pubrels_follow_the_order_of_pubrecs: "", "4.6.0-4";
        dup_is_not_forwarded: "3.3.1-3", "3.3.1-3";
        delivery_is_at_the_lower_qos: "3.8.4-8", "3.8.4-6";
        every_subscriber_gets_a_copy: "4.5.0-1", "4.5.0-1";
        live_messages_arrive_in_order: "4.6.0-5 4.6.0-6", "4.6.0-5 4.6.0-6";
        queued_messages_arrive_in_order: "4.6.0-5 4.6.0-6", "4.6.0-5 4.6.0-6";
    }
}

/// Both bytes differ, and no counter would reach it by chance.
const ID: u16 = 0xABCD;

async fn qos_0_is_forwarded_and_not_answered(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("t", 0).await?;
    let mut peer = cx.client("a").await?;
    peer.send(cx.message("t", "hello").qos(0)).await?;
    same("the QoS", watcher.expect("hello").await?.qos, 0)?;
    peer.expect_nothing().await?;
    watcher.expect_nothing().await
}

async fn qos_1_gets_puback(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("t", 0).await?;
    let mut peer = cx.client("a").await?;
    peer.send(cx.message("t", "hello").id(ID)).await?;
    ensure(peer.expect_puback(ID).await?.reason < 0x80, "PUBACK to accept")?;
    watcher.expect("hello").await?;
    peer.expect_nothing().await
}

async fn qos_2_gets_pubrec_and_pubcomp(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("t", 0).await?;
    let mut peer = cx.client("a").await?;
    peer.send(cx.message("t", "hello").qos(2).id(ID)).await?;
    ensure(peer.expect_pubrec(ID).await?.reason < 0x80, "PUBREC to accept")?;
    peer.expect_nothing().await?;
    peer.send(Packet::Pubrel(Ack::new(ID))).await?;
    same("the reason code of PUBCOMP", peer.expect_pubcomp(ID).await?.reason, 0)?;
    watcher.expect_only(&["hello"]).await
}

async fn identifier_is_reused(cx: &Context<'_>, qos: u8) -> Verdict {
    let mut watcher = cx.watch("t", qos).await?;
    let message = |payload| cx.message("t", payload).qos(qos).id(ID);
    cx.publish([message("first"), message("second"), message("third").dup()]).await?;
    watcher.expect_only(&["first", "second", "third"]).await
}

async fn an_identifier_is_free_after_puback(cx: &Context<'_>) -> Verdict {
    identifier_is_reused(cx, 1).await
}

async fn an_identifier_is_free_after_pubcomp(cx: &Context<'_>) -> Verdict {
    identifier_is_reused(cx, 2).await
}

async fn an_identifier_is_free_after_a_refusing_pubrec(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("t", 2).await?;
    let mut peer = cx.client("a").await?;
    peer.send(Publish::new(cx.forbidden_topic(), "refused").qos(2).id(ID)).await?;
    let refused = matches!(peer.recv().await, Ok(Packet::Pubrec(ack)) if ack.reason >= 0x80);
    skip_unless(refused, "the broker does not refuse a message below $SYS with PUBREC")?;
    peer.publish(cx.message("t", "new").qos(2).id(ID)).await?;
    watcher.expect_only(&["new"]).await
}

/// A client whose PUBCOMP was lost sends this.
async fn an_unknown_pubrel_gets_pubcomp(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?;
    peer.publish(cx.message("t", "hello").qos(2).id(ID)).await?;
    peer.send(Packet::Pubrel(Ack::new(ID))).await?;
    peer.expect_pubcomp(ID).await?;
    Ok(())
}

async fn a_forbidden_publish_is_acknowledged_or_ends_the_connection(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?;
    peer.send(Publish::new(cx.forbidden_topic(), "refused").qos(1).id(ID)).await?;
    match peer.expect_puback(ID).await {
        Err(error) if !error.is_closed() => Err(error.into()),
        _ => Ok(()),
    }
}

async fn deliveries_have_distinct_identifiers(cx: &Context<'_>, qos: u8) -> Verdict {
    let mut watcher = cx.watch("t", qos).await?;
    // Both publishers use one identifier throughout, which the broker must not pass on.
    for _ in 0..2 {
        cx.publish(cx.numbered("t", qos, 2).into_iter().map(|message| message.id(ID))).await?;
    }
    let mut in_use = HashSet::new();
    for message in watcher.gather().await? {
        same("the QoS and DUP", (message.qos, message.dup), (qos, false))?;
        ensure(in_use.insert(message.id), format!("identifier {} to be used once", message.id))?;
    }
    Ok(())
}

async fn qos_1_deliveries_have_distinct_identifiers(cx: &Context<'_>) -> Verdict {
    deliveries_have_distinct_identifiers(cx, 1).await
}

async fn qos_2_deliveries_have_distinct_identifiers(cx: &Context<'_>) -> Verdict {
    deliveries_have_distinct_identifiers(cx, 2).await
}

async fn pubrec_gets_pubrel(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("t", 2).await?;
    cx.publish([cx.message("t", "hello").qos(2)]).await?;
    let id = watcher.expect_unacknowledged("hello").await?.id;
    watcher.expect_nothing().await?;
    watcher.send(Packet::Pubrec(Ack::new(id))).await?;
    same("the reason code of PUBREL", watcher.expect_pubrel(id).await?.reason, 0)?;
    watcher.send(Packet::Pubcomp(Ack::new(id))).await?;
    watcher.expect_nothing().await
}

async fn pubrels_follow_the_order_of_pubrecs(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("t", 2).await?;
    cx.publish(cx.numbered("t", 2, 5)).await?;
    let messages = watcher.gather().await?;
    for message in &messages {
        watcher.queue(Packet::Pubrec(Ack::new(message.id)));
    }
    for message in &messages {
        watcher.expect_pubrel(message.id).await?;
    }
    Ok(())
}

async fn dup_is_not_forwarded(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("t", 1).await?;
    cx.publish([cx.message("t", "hello").dup()]).await?;
    same("DUP", watcher.expect("hello").await?.dup, false)
}

async fn delivery_is_at_the_lower_qos(cx: &Context<'_>) -> Verdict {
    let levels = 0..=cx.limits.max_qos();
    for granted in levels.clone() {
        for published in levels.clone() {
            // A watcher for each, because a message that is lowered from QoS 1 may come twice.
            let topic = format!("published at {published}, granted {granted}");
            let mut watcher = cx.watch(&topic, granted).await?;
            cx.publish([cx.message(&topic, "hello").qos(published)]).await?;
            same("the QoS", watcher.expect("hello").await?.qos, published.min(granted))?;
        }
    }
    Ok(())
}

async fn every_subscriber_gets_a_copy(cx: &Context<'_>) -> Verdict {
    let mut peers = [cx.watch("t", 0).await?, cx.watch("t", 1).await?, cx.watch("t", 1).await?];
    peers[0].publish(cx.message("t", "hello")).await?;
    for peer in &mut peers {
        peer.expect("hello").await?;
    }
    Ok(())
}

fn in_order(found: &[Publish], published: &[Publish]) -> Verdict {
    let texts =
        |messages: &[Publish]| messages.iter().map(|m| m.text().into_owned()).collect::<Vec<_>>();
    same("the order", texts(found), texts(published))
}

async fn live_messages_arrive_in_order(cx: &Context<'_>) -> Verdict {
    for qos in 0..=cx.limits.max_qos() {
        let (topic, mut peer) = (qos.to_string(), cx.client("a").await?);
        let (mut watcher, messages) = (cx.watch(&topic, qos).await?, cx.numbered(&topic, qos, 15));
        peer.publish_all(messages.clone()).await?;
        in_order(&watcher.receive_many(messages.len()).await?, &messages)?;
        peer.leave().await?;
    }
    Ok(())
}

async fn queued_messages_arrive_in_order(cx: &Context<'_>) -> Verdict {
    cx.subscriber(cx.lasting("a"), "t", 1).await?.leave().await?;
    let messages = cx.numbered("t", 1, 30);
    cx.publish(messages.clone()).await?;
    in_order(&cx.resume("a").await?.receive_many(messages.len()).await?, &messages)
}
