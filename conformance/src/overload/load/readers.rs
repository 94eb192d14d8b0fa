//! Subscribers that do not keep up. After a while they leave, and new ones take their place.

use std::iter::repeat_n;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::context::{Load, SECOND};
use crate::client::Client;
use crate::overload::Result;
use crate::overload::state::{clean, persistent};
use crate::wire::Publish;

const PUBLISHED_BYTES: usize = 22_000_000;
const PAYLOAD_BYTES: usize = 16_000;
const STAY_SECONDS: u32 = 30;

pub async fn stalled_qos0(load: &Load<'_>) -> Result<()> {
    stalled(load, 0).await
}

pub async fn stalled_qos1(load: &Load<'_>) -> Result<()> {
    stalled(load, 1).await
}

async fn stalled(load: &Load<'_>, qos: u8) -> Result<()> {
    let round = async |_| {
        let _readers = subscribe(load, qos).await?;
        publish_and_wait(load).await
    };
    load.misbehave(load.repeat(1, SECOND, round)).await
}

pub async fn no_acks(load: &Load<'_>) -> Result<()> {
    let read = async |mut client: Client| -> Result<()> {
        client.timeout += load.state.duration;
        loop {
            client.expect_publish().await?;
            load.add("read", 1);
        }
    };
    let round = async |_| {
        let readers = subscribe(load, 1).await?.into_iter();
        let reading = join_all(readers.map(async |client| load.tolerate(read(client).await)));
        tokio::select! {
            result = publish_and_wait(load) => result,
            _ = reading => Ok(()),
        }
    };
    load.misbehave(load.repeat(1, SECOND, round)).await
}

/// At QoS 1 every other session is persistent, since a broker queues for those in another way.
async fn subscribe(load: &Load<'_>, qos: u8) -> Result<Vec<Client>> {
    let subscribe = async |index: usize| {
        let is_persistent = qos > 0 && index.is_multiple_of(2);
        let id = load.id(index);
        let connect = if is_persistent { persistent(id).clean_start(true) } else { clean(id) };
        Ok(load.tolerate(load.subscriber(connect, load.topic(), qos).await))
    };
    let readers = Vec::from_iter(load.for_each(load.count, subscribe).await?.into_iter().flatten());
    load.add("subscribed", readers.len());
    Ok(readers)
}

async fn publish_and_wait(load: &Load<'_>) -> Result<()> {
    let message = Publish::new(load.topic(), vec![0; PAYLOAD_BYTES]);
    load.publish(repeat_n(message, PUBLISHED_BYTES / PAYLOAD_BYTES)).await?;
    sleep(STAY_SECONDS * SECOND).await;
    Ok(())
}
