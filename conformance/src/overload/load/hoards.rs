//! Clients that leave behind as much as they can, and go on when they are refused.

use tokio::time::sleep;

use super::context::{Load, SECOND};
use super::matching::{FILTERS_PER_SESSION, subscribe};
use crate::overload::Result;
use crate::overload::state::persistent;
use crate::wire::Publish;

const PAYLOAD: [u8; 1024] = [0; 1024];

pub async fn sessions(load: &Load<'_>) -> Result<()> {
    let leave = async |index| {
        let client = load.dialer.connect(persistent(load.id(index))).await?;
        load.add("stored", 1);
        Ok(client.disconnect().await?)
    };
    load.misbehave(load.for_each(load.count, async |index| Ok(load.tolerate(leave(index).await))))
        .await
}

pub async fn filters(load: &Load<'_>) -> Result<()> {
    let leave = async |first| {
        let mut client = load.dialer.connect(persistent(load.id(first))).await?;
        let numbers = (first..load.count).take(FILTERS_PER_SESSION);
        subscribe(load, &mut client, numbers.map(|at| format!("{}/{at}/+", load.topic()))).await
    };
    load.misbehave(async {
        for first in (0..load.count).step_by(FILTERS_PER_SESSION) {
            load.tolerate(leave(first).await);
        }
    })
    .await
}

pub async fn retained(load: &Load<'_>) -> Result<()> {
    publish(load, |index| Publish::new(format!("{}/{index}", load.topic()), PAYLOAD).retain()).await
}

pub async fn delayed(load: &Load<'_>) -> Result<()> {
    let topic = |index| format!("$delayed/86400/{}/{index}", load.topic());
    publish(load, |index| Publish::new(topic(index), PAYLOAD)).await
}

async fn publish(load: &Load<'_>, message: impl Fn(usize) -> Publish) -> Result<()> {
    let mut messages = (0..load.count).map(message);
    load.misbehave(async {
        while messages.len() > 0 && load.tolerate(load.publish(&mut messages).await).is_none() {
            sleep(SECOND).await;
        }
    })
    .await
}
