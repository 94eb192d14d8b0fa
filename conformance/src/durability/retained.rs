//! Reading and clearing the retained messages of a run.

use std::collections::BTreeMap;
use std::time::Instant;

use super::state::{LINGER, RunState};
use super::{MessageId, Published};
use crate::client::{Client, Result};
use crate::wire::{Ack, Packet, Publish};

/// What a new subscriber is given. A damaged message is as good as none.
pub async fn read(
    state: &RunState,
    published: &[Published],
) -> Result<BTreeMap<String, MessageId>> {
    let (client, payloads) = fetch(state, published).await?;
    client.disconnect().await?;
    let parse = |(topic, bytes): (_, Vec<u8>)| Some((topic, MessageId::from_payload(&bytes)?));
    Ok(payloads.into_iter().filter_map(parse).collect())
}

pub async fn clear(state: &RunState) -> Result<()> {
    let (mut client, payloads) = fetch(state, &[]).await?;
    client.unsubscribe(state.filter()).await?;
    let mut topics: Vec<_> = payloads.into_keys().collect();
    let published = state.published.get().into_iter().flatten();
    topics.extend(published.flat_map(|each| each.retained.keys().cloned()));
    topics.sort();
    topics.dedup();
    let erase = |topic| Publish::new(topic, []).qos(1).retain();
    client.publish_all(topics.into_iter().map(erase)).await?;
    client.disconnect().await
}

/// Nothing marks the last retained message, so this listens until those that are due have come.
async fn fetch(state: &RunState, due: &[Published]) -> Result<(Client, BTreeMap<String, Vec<u8>>)> {
    let mut client = state.connect_clean(&format!("{}retained", state.name)).await?;
    client.subscribe(state.filter(), 1).await?;
    let (mut payloads, mut heard) = (BTreeMap::new(), Instant::now());
    while heard.elapsed() < state.options.patience {
        match client.recv_within(LINGER).await? {
            Some(Packet::Publish(Publish { topic, payload, qos, retain, id, .. })) => {
                if qos == 1 {
                    client.queue(Packet::Puback(Ack::new(id)));
                }
                if retain && payloads.insert(topic, payload).is_none() {
                    heard = Instant::now();
                }
            }
            Some(other) => return Err(client.unexpected(other, "a retained message")),
            None => {
                let mut due = due.iter().flat_map(|each| each.retained.keys());
                if due.all(|topic| payloads.contains_key(topic)) {
                    break;
                }
            }
        }
    }
    Ok((client, payloads))
}
