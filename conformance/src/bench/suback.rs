//! How long a client waits for a subscription.

use std::time::Instant;

use hdrhistogram::Histogram;

use super::clients::Clients;
use super::{Error, Latency, Subacks};

/// `last_level` ends each filter. No filter is used twice, so a broker cannot reuse its route.
pub async fn measure(clients: &Clients<'_>, last_level: &str) -> Result<Subacks, Error> {
    let (warm_up, duration) = (clients.settings.warm_up(), clients.settings.duration);
    let mut bystanders = clients.bystanders().await?;
    let mut client = clients.clean_subscriber().await?;
    let mut latency_ns = Histogram::<u64>::new(3).expect("the precision is valid");
    let mut turn_ns = latency_ns.clone();
    let start = Instant::now();
    for device in 0_u64.. {
        let filter = clients.filter(device, last_level);
        let asked = Instant::now();
        clients.subscribe(&mut client, vec![(filter.clone(), 1)]).await?;
        let waited = asked.elapsed();
        clients.unsubscribe(&mut client, filter).await?;
        let turn = asked.elapsed();

        let Some(measured) = start.elapsed().checked_sub(warm_up) else { continue };
        latency_ns += waited.as_nanos() as u64;
        turn_ns += turn.as_nanos() as u64;
        clients.progress.show(measured.div_duration_f64(duration))?;
        if measured >= duration {
            break;
        }
    }
    clients.ping(&mut bystanders).await?;
    clients.disconnect(bystanders.into_iter().chain([client]).map(|each| each.stream)).await;
    Ok(Subacks {
        subacks: latency_ns.len(),
        latency_us: Latency::of(&latency_ns),
        turn_us: Latency::of(&turn_ns).p50,
    })
}
