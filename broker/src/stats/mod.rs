//! A node's statistics. They are gathered when someone asks, and none of them is stored.

mod load;
pub mod sys;
mod traffic;

use keelmq_storage::{Request, StoreError, Totals};

pub use self::traffic::{Counter, Traffic};
use crate::node::Node;
use crate::worker::Worker;

/// What the store knows, joined with what only the workers know.
pub struct Snapshot {
    /// Over all sessions, the clean ones included.
    pub totals: Totals,
    pub traffic: Traffic,
}

impl Snapshot {
    pub async fn take(node: &Node) -> Result<Self, StoreError> {
        let workers = node.call_all(Self::of_worker).await;
        let (mut totals, mut traffic) =
            (node.store.call(Request::ReadTotals).await?, Traffic::default());
        for worker in workers {
            totals.sessions += worker.totals.sessions;
            totals.subscriptions += worker.totals.subscriptions;
            totals.drops.add_all(&worker.totals.drops);
            traffic.add_all(&worker.traffic);
        }
        Ok(Self { totals, traffic })
    }

    fn of_worker(worker: &mut Worker) -> Self {
        worker.submit_requests();
        let mut totals = Totals { drops: worker.clients.drops(), ..Totals::default() };
        for client in worker.clients.iter_mut().filter(|client| !client.outbound.is_persistent()) {
            totals.sessions += 1;
            totals.subscriptions += client.subscriptions as u64;
        }
        Self { totals, traffic: Traffic::of_this_thread() }
    }
}
