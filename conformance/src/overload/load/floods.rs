//! Publishers that send small messages as fast as the broker takes them.

use std::iter::repeat_n;

use super::context::{Load, SECOND};
use crate::overload::Result;
use crate::overload::state::clean;
use crate::wire::{Packet, Publish, Version};

const PAYLOAD: [u8; 64] = [0; 64];
/// Encoded once and sent many times, which leaves the CPU to the broker.
const BATCH: usize = 1000;

pub async fn qos0(load: &Load<'_>) -> Result<()> {
    let batch = Packet::from(Publish::new(load.topic(), PAYLOAD)).encode(Version::V5).repeat(BATCH);
    let flood = async |_| {
        let _subscriber = load.subscriber(clean(""), load.topic(), 0).await?;
        let mut client = load.client().await?;
        for _ in 0..load.count.div_ceil(BATCH) {
            client.send(batch.clone()).await?;
            load.add("sent", BATCH);
        }
        Ok(client.ping().await?)
    };
    load.misbehave(load.repeat(1, SECOND, flood)).await
}

pub async fn qos1(load: &Load<'_>) -> Result<()> {
    load.abandon_sessions(1).await?;
    let message = Publish::new(load.topic(), PAYLOAD);
    let flood = async |_| load.publish(repeat_n(message.clone(), load.count)).await;
    load.misbehave(load.repeat(1, SECOND, flood)).await
}
