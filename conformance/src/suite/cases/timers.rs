//! Keep alive, will delay and expiry: the cases that have to wait.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::suite::case::{Case, cases};
use crate::suite::verdict::{Verdict, ensure, same, skip_unless};
use crate::suite::{Context, Peer};
use crate::wire::Property::{MessageExpiry, SessionExpiry, WillDelay};
use crate::wire::{Ack, Packet, Publish};

pub(super) fn cases() -> Vec<Case> {
    cases! {
        silence_ends_a_connection_and_sends_its_will: "3.1.2-22 3.2.2-22", "3.1.2-24";
        pings_keep_a_connection_open: "3.1.2-22 3.12.4-1", "3.1.2-24 3.12.4-1";
        a_will_waits_for_its_delay: "3.1.2-7 3.1.2-8", "";
        resuming_a_session_cancels_its_delayed_will: "3.1.3-9", "";
        session_expiry_cuts_a_will_delay_short: "3.1.2-8", "";
        a_session_ends_after_its_expiry_interval: "4.1.0-2", "";
        a_session_does_not_expire_while_connected: "4.1.0-1", "";
        queued_messages_expire: "3.3.2-5", "";
        queued_messages_age: "3.3.2-6", "";
        retained_messages_expire: "3.3.2-5", "";
        retained_messages_age: "3.3.2-6", "";
        a_qos_2_message_in_flight_does_not_expire: "4.3.3-7", "";
        an_expired_qos_2_message_is_still_completed: "4.3.3-13", "";
        nothing_is_sent_again_on_a_live_connection: "4.4.0-1", "";
    }
}

/// Many brokers count whole seconds, so their timers can be this early or late.
const TICK: Duration = Duration::from_secs(1);
/// Well past a timer of one second.
const PAUSE: Duration = Duration::from_secs(4);
const KEEP_ALIVE_SECONDS: u16 = 5;
const DELAY_SECONDS: u32 = 4;
const LONG_SECONDS: u32 = 100;

fn seconds(count: impl Into<u64>) -> Duration {
    Duration::from_secs(count.into())
}

fn keep_alive(peer: &Peer) -> Verdict<Duration> {
    let in_force = peer.connack.properties.server_keep_alive().unwrap_or(KEEP_ALIVE_SECONDS);
    skip_unless((1..=10).contains(&in_force), "the broker imposes a long keep alive")?;
    Ok(seconds(in_force))
}

async fn silence_ends_a_connection_and_sends_its_will(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("will", 0).await?;
    let start = Instant::now();
    let connect = cx.clean("idle").keep_alive(KEEP_ALIVE_SECONDS).will(cx.will());
    let mut idle = cx.connect_or_skip(connect, "a short keep alive").await?;
    let due = keep_alive(&idle)? * 3 / 2;
    // Some brokers look for idle connections only every few seconds.
    idle.timeout = due + 2 * cx.suite.timeout;
    idle.expect_closed().await?;
    let waited = start.elapsed();
    ensure(waited + 2 * TICK >= due, format!("a close after {due:?}, not after {waited:.1?}"))?;
    watcher.expect("gone").await.map(drop)
}

async fn pings_keep_a_connection_open(cx: &Context<'_>) -> Verdict {
    let connect = cx.clean("pinger").keep_alive(KEEP_ALIVE_SECONDS);
    let mut peer = cx.connect_or_skip(connect, "a short keep alive").await?;
    let interval = keep_alive(&peer)? / 4;
    for _ in 0..8 {
        peer.expect_silence(interval).await?;
        peer.ping().await?;
    }
    Ok(())
}

async fn a_will_waits_for_its_delay(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("will", 0).await?;
    let peer = cx.connect(cx.lasting("a").will(cx.will().with(WillDelay(DELAY_SECONDS)))).await?;
    let (start, due) = (Instant::now(), seconds(DELAY_SECONDS));
    peer.vanish().await?;
    watcher.timeout += due;
    watcher.expect("gone").await?;
    let waited = start.elapsed();
    ensure(waited + TICK >= due, format!("the will after {due:?}, not after {waited:.1?}"))
}

async fn resuming_a_session_cancels_its_delayed_will(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("will", 0).await?;
    let delay = 2 * DELAY_SECONDS;
    let peer = cx.connect(cx.lasting("a").will(cx.will().with(WillDelay(delay)))).await?;
    let start = Instant::now();
    peer.vanish().await?;
    let _resumed = cx.resume("a").await?;
    skip_unless(start.elapsed() + TICK < seconds(delay), "reconnecting took too long")?;
    Ok(watcher.expect_silence(seconds(delay) + 2 * TICK).await?)
}

async fn session_expiry_cuts_a_will_delay_short(cx: &Context<'_>) -> Verdict {
    let mut watcher = cx.watch("will", 0).await?;
    let will = cx.will().with(WillDelay(LONG_SECONDS));
    let peer = cx.connect(cx.clean("a").with(SessionExpiry(1)).will(will)).await?;
    keeps_short_expiry(&peer)?;
    peer.vanish().await?;
    watcher.timeout += PAUSE;
    watcher.expect("gone").await.map(drop)
}

fn keeps_short_expiry(peer: &Peer) -> Verdict {
    let granted = peer.connack.properties.session_expiry();
    skip_unless(
        granted.is_none_or(|seconds| seconds <= 1),
        "the broker lengthens the session expiry",
    )
}

async fn a_session_ends_after_its_expiry_interval(cx: &Context<'_>) -> Verdict {
    let peer = cx.subscriber(cx.clean("a").persistent(1), "t", 1).await?;
    keeps_short_expiry(&peer)?;
    peer.leave().await?;
    sleep(PAUSE).await;
    let mut peer = cx.connect(cx.lasting("a")).await?;
    peer.expect_session(false)?;
    cx.publish([cx.message("t", "unwanted")]).await?;
    peer.expect_nothing().await
}

async fn a_session_does_not_expire_while_connected(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.subscriber(cx.clean("a").persistent(1), "t", 1).await?;
    peer.expect_silence(PAUSE).await?;
    cx.publish([cx.message("t", "later")]).await?;
    peer.expect_only(&["later"]).await
}

async fn queued_messages_expire(cx: &Context<'_>) -> Verdict {
    cx.subscriber(cx.lasting("a"), "t", 1).await?.leave().await?;
    cx.publish([cx.message("t", "brief").with(MessageExpiry(1)), cx.message("t", "lasting")])
        .await?;
    sleep(PAUSE).await;
    cx.resume("a").await?.expect_only(&["lasting"]).await
}

async fn queued_messages_age(cx: &Context<'_>) -> Verdict {
    cx.subscriber(cx.lasting("a"), "t", 1).await?.leave().await?;
    let start = Instant::now();
    cx.publish([cx.message("t", "old").with(MessageExpiry(LONG_SECONDS))]).await?;
    sleep(PAUSE).await;
    has_aged(&cx.resume("a").await?.expect("old").await?, start)
}

async fn retained_messages_expire(cx: &Context<'_>) -> Verdict {
    cx.publish([cx.message("t", "brief").retain().with(MessageExpiry(1))]).await?;
    sleep(PAUSE).await;
    cx.watch("t", 1).await?.expect_nothing().await
}

async fn retained_messages_age(cx: &Context<'_>) -> Verdict {
    let start = Instant::now();
    cx.publish_settled([cx.message("t", "old").retain().with(MessageExpiry(LONG_SECONDS))]).await?;
    sleep(PAUSE).await;
    has_aged(&cx.watch("t", 1).await?.expect("old").await?, start)
}

/// The message has waited for at least `PAUSE`, and at most since `start`.
fn has_aged(message: &Publish, start: Instant) -> Verdict {
    let left = |waited: Duration| u64::from(LONG_SECONDS).saturating_sub(waited.as_secs());
    let range = left(start.elapsed() + 2 * TICK)..=left(PAUSE - TICK);
    let found = message.properties.message_expiry();
    let holds = found.is_some_and(|seconds| range.contains(&seconds.into()));
    ensure(holds, format!("an expiry interval in {range:?}, but found {found:?}"))
}

async fn a_qos_2_message_in_flight_does_not_expire(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.subscriber(cx.lasting("a"), "t", 2).await?;
    cx.publish([cx.message("t", "begun").qos(2).with(MessageExpiry(DELAY_SECONDS))]).await?;
    let first = peer.expect_unacknowledged("begun").await?;
    peer.vanish().await?;
    sleep(seconds(DELAY_SECONDS) + 2 * TICK).await;
    same("the packet identifier", cx.resume("a").await?.expect("begun").await?.id, first.id)
}

async fn an_expired_qos_2_message_is_still_completed(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.client("a").await?;
    peer.send(cx.message("t", "brief").qos(2).id(1).with(MessageExpiry(1))).await?;
    peer.expect_pubrec(1).await?;
    peer.expect_silence(PAUSE).await?;
    peer.send(Packet::Pubrel(Ack::new(1))).await?;
    peer.expect_pubcomp(1).await?;
    Ok(())
}

async fn nothing_is_sent_again_on_a_live_connection(cx: &Context<'_>) -> Verdict {
    let mut peer = cx.subscriber(cx.lasting("a"), "t", 1).await?;
    cx.publish([cx.message("t", "once")]).await?;
    peer.expect_unacknowledged("once").await?;
    Ok(peer.expect_silence(2 * PAUSE).await?)
}
