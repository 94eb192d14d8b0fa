//! Subscriptions that are much work to add, to match or to remove.

use std::iter::repeat_n;

use super::context::{Load, SECOND};
use crate::client::Client;
use crate::overload::Result;
use crate::overload::state::{clean, persistent};
use crate::wire::{Publish, Subscribe};

/// The default of `limits.max_subscriptions`.
pub const FILTERS_PER_SESSION: usize = 10_000;
const RARE_TOPICS: usize = 10;
const SCANNERS: usize = 4;

pub async fn huge_subscribe(load: &Load<'_>) -> Result<()> {
    let filter = |index| format!("{}/{index}/+/a/b/c/d/e/f/#", load.topic());
    let round = async |_| {
        let mut client = load.dialer.connect(persistent(load.id(0))).await?;
        let subscribing = subscribe(load, &mut client, (0..load.count).map(filter));
        load.time("longest SUBACK ms", subscribing).await?;
        let ending = load.dialer.connect(clean(load.id(0)));
        Ok(load.time("longest ms to end the session", ending).await?.disconnect().await?)
    };
    load.misbehave(load.repeat(1, SECOND, round)).await
}

/// The bits of a filter's number say which levels of the topic it replaces with `+`.
pub async fn overlaps(load: &Load<'_>) -> Result<()> {
    let filter = |bits: usize| {
        let levels =
            (0..=load.count.ilog2()).map(|at| if bits >> at & 1 == 1 { "/+" } else { "/a" });
        load.topic().to_owned() + &String::from_iter(levels)
    };
    for first in (0..load.count).step_by(FILTERS_PER_SESSION) {
        let mut client = load.dialer.connect(persistent(load.id(first))).await?;
        let filters = (first..load.count).take(FILTERS_PER_SESSION).map(filter);
        subscribe(load, &mut client, filters).await?;
        client.disconnect().await?;
    }
    let round = async |_| load.publish(repeat_n(Publish::new(filter(0), "x"), 100)).await;
    load.misbehave(load.repeat(1, SECOND, round)).await
}

pub async fn retained_scans(load: &Load<'_>) -> Result<()> {
    let message =
        |device, leaf| Publish::new(format!("{}/{device}/{leaf}", load.topic()), "x").retain();
    // These go first, so that a cap on retained topics cannot refuse them.
    let rare =
        (0..RARE_TOPICS).map(|index| message(index * load.count.div_ceil(RARE_TOPICS), "rare"));
    load.publish(rare.chain((0..load.count).map(|device| message(device, "state")))).await?;
    let filter = format!("{}/+/rare", load.topic());
    let scan = async |_| {
        let mut client = load.client().await?;
        let scanning = async {
            client.subscribe(&filter, 1).await?;
            client.receive_many(RARE_TOPICS).await
        };
        load.time("longest scan ms", scanning).await?;
        load.add("scans", 1);
        Ok(())
    };
    load.misbehave(load.repeat(SCANNERS, SECOND / 10, scan)).await
}

/// Sends all `filters` in one packet, and counts the answers.
pub async fn subscribe(
    load: &Load<'_>,
    client: &mut Client,
    filters: impl Iterator<Item = String>,
) -> Result<()> {
    let packet = filters.fold(Subscribe::default(), |packet, filter| packet.and(filter, 1));
    let reasons = client.subscribe_with(packet).await?.reasons;
    for same in reasons.chunk_by(|a, b| a == b) {
        match same[0] {
            0..0x80 => load.add("granted", same.len()),
            reason => load.add(&format!("refused with {reason:#04x}"), same.len()),
        }
    }
    Ok(())
}
