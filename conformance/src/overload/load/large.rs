//! Clients that make the broker hold things that are as large as it allows.

use std::iter::once;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::context::{Load, SECOND};
use crate::overload::Result;
use crate::overload::state::{clean, persistent};
use crate::wire::{Property, Publish, Will};

/// Near the most that a string or a will's payload can have.
const FIELD_BYTES: usize = 60 * 1024;

/// With its topic, it just fits the default `limits.max_packet_size`.
pub fn largest_payload() -> Vec<u8> {
    // Random, so that a broker that compresses gains nothing.
    let mut block = vec![0; 1 << 20];
    fastrand::fill(&mut block);
    let mut payload = block.repeat(16);
    payload.truncate(payload.len() - 1024);
    payload
}

pub async fn publish(load: &Load<'_>) -> Result<()> {
    load.abandon_sessions(load.count).await?;
    let message = Publish::new(load.topic(), largest_payload());
    let publish = async |_| load.publish(once(message.clone())).await;
    load.misbehave(load.repeat(1, 60 * SECOND, publish)).await
}

pub async fn retained(load: &Load<'_>) -> Result<()> {
    let message = Publish::new(load.topic(), largest_payload()).qos(1).retain();
    load.client().await?.publish(message).await?;
    let read = async |index| {
        let connect = persistent(load.id(index)).clean_start(true);
        load.subscriber(connect, load.topic(), 1).await?.receive().await?;
        load.add("read", 1);
        Ok(())
    };
    load.misbehave(load.repeat(load.count, 60 * SECOND, read)).await
}

pub async fn wills(load: &Load<'_>) -> Result<()> {
    let will = Will::new(load.topic(), vec![0; FIELD_BYTES]).qos(1);
    let connect = async |index| {
        let client = load.dialer.connect(clean(load.id(index)).will(will.clone())).await?;
        load.add("connected", 1);
        Ok(client)
    };
    let round = async |_| {
        let all = (0..load.count).map(async |index| load.tolerate(connect(index).await));
        let _clients = join_all(all).await;
        sleep(30 * SECOND).await;
        Ok(())
    };
    load.abandon_sessions(1).await?;
    load.misbehave(load.repeat(1, SECOND, round)).await
}

pub async fn aliases(load: &Load<'_>) -> Result<()> {
    let padding = "x".repeat(FIELD_BYTES);
    let fill = async |index| {
        let mut client = load.client().await?;
        for alias in 1..=client.connack.properties.topic_alias_maximum().unwrap_or(0) {
            let topic = format!("{}/{index}/{alias}/{padding}", load.topic());
            client.send(Publish::new(topic, "").with(Property::TopicAlias(alias))).await?;
            load.add("aliases sent", 1);
        }
        load.hold(client).await
    };
    load.misbehave(load.repeat(load.count, 5 * SECOND, fill)).await
}
