//! A node's statistics. They are gathered when someone asks, and none of them is stored.

mod latency;
mod load;
pub mod sys;
mod traffic;

use keelmq_storage::StoreError;
use keelmq_storage::admin::Totals;
use keelmq_storage::request::Request;

pub use self::latency::{BOUNDS_SECS, Latency, Stopwatch};
pub use self::traffic::{Counter, Traffic};
use crate::node::Node;
use crate::worker::Worker;

#[derive(Default)]
pub struct Snapshot {
    pub totals: Totals,
    pub traffic: Traffic,
    pub latency: Latency,
}

impl Snapshot {
    /// What the store knows, joined with what only this node's workers know.
    pub async fn take(node: &Node) -> Result<Self, StoreError> {
        let mut snapshot = Self::of_workers(node).await;
        snapshot.totals.add(&node.store.call(Request::ReadTotals).await?);
        Ok(snapshot)
    }

    /// Its totals are those of clean sessions, and the drops that the store does not hear of.
    pub async fn of_workers(node: &Node) -> Self {
        let mut sum = Self::default();
        for worker in node.call_all(Self::of_worker).await {
            sum.totals.add(&worker.totals);
            sum.traffic.add_all(&worker.traffic);
            sum.latency.add_all(&worker.latency);
        }
        sum
    }

    fn of_worker(worker: &mut Worker) -> Self {
        worker.submit_requests();
        let mut totals = Totals { drops: worker.clients.drops(), ..Totals::default() };
        for client in worker.clients.iter_mut().filter(|client| client.has_clean_session()) {
            totals.sessions += 1;
            totals.subscriptions += client.subscriptions as u64;
        }
        Self { totals, traffic: Traffic::of_this_thread(), latency: worker.stopwatch.latency }
    }
}
