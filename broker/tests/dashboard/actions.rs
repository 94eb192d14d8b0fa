//! What the buttons do to the broker.

use keelmq_conformance::wire::{Publish, Version};

use crate::browser::Browser;
use crate::harness::{Broker, MIB, Volume, messages, padded, persistent};
use crate::{MARKUP, queues_config, stuck_worker};

#[tokio::test]
async fn what_is_published_reaches_clients_and_the_tail() {
    let broker = Broker::start("").await;
    let mut subscriber = broker.subscriber(persistent(Version::V5, "s"), "#", 1).await;
    let mut browser = Browser::signed_in(&broker).await;
    browser.visit("Live tail").await;
    browser.click("button", "Start").await;
    browser.see(".feed", "Live").await;

    browser.fill("[name=topic]", MARKUP).await;
    browser.fill("[name=payload]", "<script>é</script>").await;
    browser.click("button", "Publish").await;
    let heard = subscriber.receive().await.unwrap();
    assert_eq!((&*heard.topic, &*heard.text(), heard.qos), (MARKUP, "<script>é</script>", 1));
    browser.see(".outcome", "Published at").await;
    browser.see("tbody", &format!("{MARKUP} <script>é</script>")).await;

    broker.publish(messages("many", 0, 0..300)).await;
    browser.see("tbody tr:first-child", "many 000299").await;
    browser.see("tbody tr:last-child", "many 000100").await;

    browser.fill("[name=topic]", "a/#").await;
    browser.click("button", "Publish").await;
    browser.see(".outcome .notice", "wildcard").await;
    browser.expect_complaint("status of 400").await;
    browser.close().await;
}

#[tokio::test]
async fn an_operator_clears_up() {
    let broker = Broker::start(&queues_config()).await;
    let mut worker = stuck_worker(&broker).await;
    broker.subscribe_and_leave(persistent(Version::V5, ".."), "a/#", 1).await;
    broker.publish(["a/1", "a/2", "$delayed/999/b"].map(|it| Publish::new(it, "x").qos(1))).await;
    broker.publish(["b/1", "b/2", "c"].map(|it| Publish::new(it, "x").qos(1).retain())).await;
    let mut browser = Browser::signed_in(&broker).await;

    browser.click("tbody a", "..").await;
    browser.click("main button", "Delete").await;
    browser.click("dialog button", "Cancel").await;
    browser.confirm("Purge").await;
    browser.see(".toast", "Purged 2 messages").await;
    // The view may ask for the session once more before it is left.
    browser.tolerate("status of 404");
    browser.confirm("Delete").await;
    browser.see("h1", "Sessions").await;
    assert_eq!(broker.status().await.sessions, 1);

    browser.visit("Topics").await;
    browser.click(".tree li", "b").await;
    browser.confirm("Clear branch").await;
    browser.see(".toast", "Cleared 2 retained messages").await;
    assert_eq!(broker.status().await.retained, 1);

    browser.visit("Queues").await;
    browser.click("tbody a", MARKUP).await;
    browser.click("button", "Send back").await;
    browser.see(".tile", "Dead letters 0").await;
    browser.see(".tile", "Depth 3").await;
    browser.confirm("Purge").await;
    browser.see(".tile", "Depth 1").await;
    browser.click("tbody a", "worker").await;
    browser.confirm("Disconnect").await;
    assert_eq!(worker.expect_closed().await.unwrap().unwrap().code, 0x98);

    browser.visit("Queues").await;
    browser.see("tbody", "0 of 1 online 1 0").await;
    browser.click(".tabs a", "Delayed").await;
    browser.confirm("Discard").await;
    browser.see("h3", "No delayed messages").await;
    browser.click(".tabs a", "Streams").await;
    browser.confirm("Purge").await;
    browser.see(".tile", "Messages 0").await;
    browser.close().await;
}

#[tokio::test]
async fn an_operator_handles_a_bridge_s_dead_letters_and_deletes_it_once_it_is_removed() {
    let hub = Broker::start("limits.max_packet_size = 200").await;
    let url = hub.setup.url(0);
    let toml = format!("[[bridges]]\nname = 'hub'\nurl = '{url}'\ntopics = [{{ filter = '#' }}]");
    let mut edge = Broker::start(&toml).await;
    edge.publish([MARKUP, "b"].map(|it| Publish::new(it, "x".repeat(300)).qos(1))).await;
    let mut browser = Browser::signed_in(&edge).await;
    browser.visit("Bridges").await;
    browser.see(".tile", "Dead letters 2").await;
    browser.click("a", "Open its dead letters").await;
    browser.see("tbody", MARKUP).await;
    browser.see("tbody", "too_large out the upstream takes packets of up to 200 bytes").await;
    browser.click("button", "Send back").await;
    browser.see(".toast", "Sent 1 dead letter back").await;
    edge.session_where("$bridge/hub", |it| it.dropped == 3).await;
    browser.confirm("Discard all").await;
    browser.see(".toast", "Discarded 2 dead letters").await;

    edge.setup.configure("");
    edge.call("POST", "reload").await;
    edge.publish(messages("a", 1, 0..3)).await;
    browser.visit("Bridges").await;
    browser.see("h2", "hub Removed").await;
    browser.confirm("Delete").await;
    browser.see(".toast", "with 3 queued messages").await;
    browser.see("h3", "No bridges").await;
    browser.close().await;
}

#[tokio::test]
async fn a_large_queue_is_named_and_an_unused_backlog_is_deleted() {
    let volume = Volume::new(64 * MIB);
    let queue = "[[queues]]\ngroup = 'g'";
    let broker =
        Broker::start(&format!("node.data_dir = {:?}\n{queue}", volume.path("data"))).await;
    broker.subscribe_and_leave(persistent(Version::V5, MARKUP), "bulk", 1).await;
    broker.publish(messages("bulk", 1, 0..140).map(|it| padded(it, 100_000))).await;
    let _worker = broker.subscriber(persistent(Version::V5, "worker"), "$share/g/jobs", 1).await;
    let mut passer = broker.subscriber(persistent(Version::V5, "passer"), "$share/g/typo", 1).await;
    passer.unsubscribe("$share/g/typo").await.unwrap();
    broker.publish(messages("typo", 1, 0..2)).await;

    let mut browser = Browser::signed_in(&broker).await;
    browser.see(".problems", &format!("The session {MARKUP} holds 13")).await;
    browser.visit("Queues").await;
    browser.click("tbody a", "g").await;
    browser.confirm("Delete").await;
    browser.see(".toast", "Deleted the backlog, with 2 messages").await;
    browser.see(".tile", "Depth 0").await;
    browser.close().await;
}
