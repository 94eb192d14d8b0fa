//! SUBSCRIBE, UNSUBSCRIBE, their options, and subscriptions that overlap.

use crate::suite::case::{Case, cases};
use crate::suite::verdict::{Verdict, ensure, same};
use crate::suite::{Context, Peer};
use crate::wire::Property::SubscriptionId;
use crate::wire::{Ack, Packet, Publish, Subscribe, Unsubscribe};

pub(super) fn cases() -> Vec<Case> {
    cases! {
        subscribe_gets_suback: "2.2.1-6 3.8.4-1 3.8.4-2 3.8.4-7 3.9.3-2", "2.3.1-7 3.8.4-1 3.8.4-2 3.9.3-2";
        several_filters_get_one_suback_in_order: "3.8.4-5 3.8.4-6 3.9.3-1", "3.8.4-4 3.8.4-5 3.9.3-1";
        subscribing_again_replaces_the_subscription: "3.8.4-3", "3.8.4-3";
        subscribing_again_loses_no_message: "3.8.4-4", "3.8.4-3";
        no_local_withholds_only_own_messages: "3.8.3-3", "";
        overlapping_subscriptions_deliver_at_the_highest_qos: "3.3.4-2", "3.3.5-1";
        a_message_carries_its_subscription_identifier: "3.3.4-3", "";
        a_retained_message_carries_its_subscription_identifier: "3.3.4-3", "";
        overlapping_subscriptions_each_give_their_identifier: "3.3.4-4 3.3.4-5", "";
        subscribing_again_replaces_the_identifier: "3.8.4-3", "";
        unsubscribe_stops_messages: "2.2.1-6 3.10.4-1 3.10.4-2 3.10.4-4", "2.3.1-7 3.10.4-1 3.10.4-2 3.10.4-4";
        unsubscribe_compares_filters_as_text: "3.10.4-1", "3.10.4-1";
        unsubscribe_from_nothing_gets_unsuback: "3.10.4-5", "3.10.4-5";
        several_filters_get_one_unsuback: "3.10.4-6", "3.10.4-6";
        unsuback_has_a_code_for_each_filter_in_order: "3.11.3-1 3.11.3-2", "";
        a_delivery_is_completed_after_unsubscribe: "3.10.4-3", "3.10.4-3";
    }
}

const ID: u16 = 0xABCD;
const LARGEST_SUBSCRIPTION_ID: u32 = 268_435_455;

async fn subscribe_gets_suback(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?;
    peer.subscribe_all(Subscribe::new(cx.topic("t"), 0).id(ID)).await?;
    peer.expect_nothing().await
}

async fn several_filters_get_one_suback_in_order(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?;
    let subscribe = Subscribe::new(cx.topic("a"), 1).and(cx.topic("b"), 0).and(cx.topic("c"), 0);
    peer.subscribe_all(subscribe).await?;
    cx.publish(["a", "b", "c"].map(|topic| cx.message(topic, topic))).await?;
    peer.expect_unordered(&["a", "b", "c"]).await
}

async fn subscribing_again_replaces_the_subscription(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?;
    for qos in [0, 1, 0] {
        peer.subscribe(cx.topic("t"), qos).await?;
        cx.publish([cx.message("t", "hello")]).await?;
        same("the QoS", peer.expect("hello").await?.qos, qos)?;
    }
    peer.expect_nothing().await
}

async fn subscribing_again_loses_no_message(cx: &Context<'_>) -> Verdict {
    let (mut watcher, mut publisher) = (cx.watch("t", 1).await?, cx.client("pub").await?);
    let messages = cx.numbered("t", 1, 10);
    for message in &messages {
        let again = watcher.subscribe(cx.topic("t"), 1);
        tokio::try_join!(again, publisher.publish(message.clone()))?;
    }
    for message in &messages {
        watcher.expect(&message.text()).await?;
    }
    Ok(())
}

async fn no_local_withholds_only_own_messages(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.watch("t", 1 | Subscribe::NO_LOCAL).await?;
    let mut other = cx.watch("t", 1).await?;
    peer.publish(cx.message("t", "own")).await?;
    other.expect("own").await?;
    other.publish(cx.message("t", "other")).await?;
    peer.expect_only(&["other"]).await
}

/// Receives the copies of a message that two subscriptions match, until they are `enough`.
async fn copies(
    peer: &mut Peer<'_>,
    enough: impl Fn(&[Publish]) -> bool,
    expected: &str,
) -> Verdict {
    let mut copies = vec![peer.expect("hello").await?];
    // The broker may send one copy, or one for each subscription.
    if !enough(&copies) {
        copies.extend(peer.receive().await.ok());
    }
    ensure(enough(&copies), expected)
}

async fn overlapping_subscriptions_deliver_at_the_highest_qos(cx: &Context<'_>) -> Verdict {
    for (level, exact_qos, wild_qos) in [("a", 0, 1), ("b", 1, 0)] {
        let mut peer = cx.watch(&format!("{level}/t"), exact_qos).await?;
        peer.subscribe(cx.topic(&format!("{level}/+")), wild_qos).await?;
        cx.publish([cx.message(&format!("{level}/t"), "hello")]).await?;
        copies(&mut peer, |copies| copies.iter().any(|copy| copy.qos == 1), "a copy at QoS 1")
            .await?;
    }
    Ok(())
}

fn identified(cx: &Context, filter: &str, id: u32) -> Subscribe {
    Subscribe::new(cx.topic(filter), 1).with(SubscriptionId(id))
}

async fn expect_ids(peer: &mut Peer<'_>, ids: &[u32]) -> Verdict {
    same(
        "the subscription identifiers",
        peer.expect("hello").await?.properties.subscription_ids(),
        ids,
    )
}

async fn a_message_carries_its_subscription_identifier(cx: &Context<'_>) -> Verdict {
    let (mut peer, mut other) = (cx.client("a").await?, cx.watch("t", 1).await?);
    peer.subscribe_all(identified(cx, "t", LARGEST_SUBSCRIPTION_ID)).await?;
    peer.subscribe_all(identified(cx, "other", 1)).await?;
    cx.publish([cx.message("t", "hello")]).await?;
    expect_ids(&mut peer, &[LARGEST_SUBSCRIPTION_ID]).await?;
    expect_ids(&mut other, &[]).await
}

async fn a_retained_message_carries_its_subscription_identifier(cx: &Context<'_>) -> Verdict {
    cx.publish_settled([cx.message("t", "hello").retain()]).await?;
    let mut peer = cx.client("a").await?;
    peer.subscribe_all(identified(cx, "t", 7)).await?;
    expect_ids(&mut peer, &[7]).await
}

async fn overlapping_subscriptions_each_give_their_identifier(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?;
    peer.subscribe_all(identified(cx, "t", 1)).await?;
    peer.subscribe_all(identified(cx, "+", 2)).await?;
    cx.publish([cx.message("t", "hello")]).await?;
    let has_both = |copies: &[Publish]| {
        let ids: Vec<_> =
            copies.iter().flat_map(|copy| copy.properties.subscription_ids()).collect();
        ids == [1, 2] || ids == [2, 1]
    };
    copies(&mut peer, has_both, "subscription identifiers 1 and 2, in one copy or in two").await
}

async fn subscribing_again_replaces_the_identifier(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?;
    peer.subscribe_all(identified(cx, "t", 1)).await?;
    for (subscribe, ids) in
        [(identified(cx, "t", 2), &[2][..]), (Subscribe::new(cx.topic("t"), 1), &[])]
    {
        peer.subscribe_all(subscribe).await?;
        cx.publish([cx.message("t", "hello")]).await?;
        expect_ids(&mut peer, ids).await?;
    }
    Ok(())
}

async fn unsubscribe_stops_messages(cx: &Context<'_>) -> Verdict {
    let (mut peer, mut other) = (cx.watch("t", 1).await?, cx.watch("t", 1).await?);
    peer.unsubscribe_with(Unsubscribe::new(cx.topic("t")).id(ID)).await?;
    cx.publish([cx.message("t", "hello")]).await?;
    other.expect("hello").await?;
    peer.expect_nothing().await
}

async fn unsubscribe_compares_filters_as_text(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.watch("a/b", 1).await?;
    peer.subscribe(cx.topic("c/+"), 1).await?;
    for filter in ["a/+", "a/#", "a", "A/B", "c/d"] {
        peer.unsubscribe(cx.topic(filter)).await?;
    }
    cx.publish([cx.message("a/b", "exact"), cx.message("c/d", "wild")]).await?;
    peer.expect_unordered(&["exact", "wild"]).await
}

async fn unsubscribe_from_nothing_gets_unsuback(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?;
    peer.unsubscribe_with(Unsubscribe::new(cx.topic("t")).id(ID)).await?;
    peer.expect_nothing().await
}

async fn several_filters_get_one_unsuback(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.watch("a", 1).await?;
    peer.subscribe_all(Subscribe::new(cx.topic("b"), 1).and(cx.topic("c"), 1)).await?;
    peer.unsubscribe_with(Unsubscribe::new(cx.topic("a")).and(cx.topic("c"))).await?;
    cx.publish(["a", "b", "c"].map(|topic| cx.message(topic, topic))).await?;
    peer.expect_only(&["b"]).await
}

async fn unsuback_has_a_code_for_each_filter_in_order(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.watch("a", 0).await?;
    let unsubscribe = Unsubscribe::new(cx.topic("a")).and(cx.topic("b")).and(cx.topic("c"));
    let codes = peer.unsubscribe_with(unsubscribe).await?.reasons;
    // No statement obliges the broker to tell that a subscription did not exist.
    let holds = matches!(codes[..], [0x00, 0x11, 0x11] | [0x00, 0x00, 0x00]);
    ensure(holds, format!("the codes [00, 11, 11], but found {codes:02x?}"))
}

async fn a_delivery_is_completed_after_unsubscribe(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.watch("t", 2).await?;
    cx.publish([cx.message("t", "begun").qos(2)]).await?;
    let id = peer.expect_unacknowledged("begun").await?.id;
    peer.unsubscribe(cx.topic("t")).await?;
    peer.send(Packet::Pubrec(Ack::new(id))).await?;
    same("the reason code of PUBREL", peer.expect_pubrel(id).await?.reason, 0)
}
