//! Work queues, dead letters, delay and replay, on one node and on three.

#[path = "../harness/mod.rs"]
pub mod harness;

mod agreement;
mod bounds;
mod dead_letters;
mod declared;
mod delay;
mod example;
mod groups;
mod operator;
mod recovery;
mod replay;
mod rights;
mod site;

use std::time::Duration;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Property, Publish, Version};

const GROUP: &str = "$share/workers/jobs/#";

/// A persistent session that takes `window` messages at once.
fn worker(id: &str, window: u16) -> Connect {
    harness::persistent(Version::V5, id).with(Property::ReceiveMaximum(window))
}

/// The next `count` messages, unacknowledged.
async fn hold(client: &mut Client, count: usize) -> Vec<Publish> {
    let mut held = Vec::new();
    for _ in 0..count {
        held.push(client.expect_publish().await.unwrap());
    }
    held
}

fn numbers(messages: &[Publish]) -> Vec<usize> {
    messages.iter().map(harness::number).collect()
}

/// Long enough for what is wrongly on its way to show.
async fn expect_silence(client: &mut Client) {
    client.expect_silence(Duration::from_millis(300)).await.unwrap();
}
