//! What a quiet connection costs in resident memory.

use std::time::Duration;

use super::clients::Clients;
use super::scenario::{Load, Shape};
use super::{Error, Memory, process};

/// Time for the broker to finish what the connections set off.
const SETTLE: Duration = Duration::from_millis(500);

pub async fn measure(clients: &Clients<'_>, pids: &[u32]) -> Result<Memory, Error> {
    let count = clients.settings.connections.get();
    process::allow_connections(count)?;
    let load =
        Load { shape: Shape::Pairs(count), qos: 0, window: 0, persistent: false, payload_bytes: 0 };

    // A broker may listen before it has finished starting. What it needs for that is no connection's.
    clients.disconnect([clients.clean_subscriber().await?.stream]).await;
    let before = process::usage(pids)?.resident_bytes;
    let mut connections = clients.subscribers(load).await?;
    tokio::time::sleep(SETTLE).await;
    let after = process::usage(pids)?.resident_bytes;

    // A broker that had dropped connections would look frugal.
    clients.ping(&mut connections).await?;
    clients.disconnect(connections.into_iter().map(|connection| connection.stream)).await;
    Ok(Memory {
        connections: count,
        resident_bytes_before: before,
        resident_bytes_after: after,
        bytes_per_connection: after.saturating_sub(before) as f64 / count as f64,
    })
}
