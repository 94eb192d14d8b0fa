//! Resolves the seeds again and again, since the nodes behind a name come and go.

use std::time::Duration;

use crate::control::Seeds;
use crate::ids::Address;

const INTERVAL: Duration = Duration::from_secs(2);

pub(crate) async fn watch_seeds(names: Vec<String>, deliver: impl Fn(Seeds)) {
    loop {
        let mut seeds = Seeds::new();
        for name in &names {
            let found = tokio::net::lookup_host(name).await;
            let found =
                found.inspect_err(|error| tracing::debug!(seed = name, %error, "no address"));
            let addresses = found.into_iter().flatten().map(|it| Address::from(it.to_string()));
            seeds.push((name.clone(), addresses.collect()));
        }
        deliver(seeds);
        tokio::time::sleep(INTERVAL).await;
    }
}
