//! The queues that take much of their volume, in the status and in the metrics.

use std::cmp::Reverse;

use keelmq_storage::admin::Totals;

use super::metrics::Metrics;
use crate::api::LargeQueue;

/// Clients choose the names, so no more than these are listed or get a label.
const MAX_LISTED: usize = 10;

/// The largest first.
pub fn list(totals: &Totals) -> Vec<LargeQueue> {
    let mut all = Vec::from_iter(&totals.large_queues);
    all.sort_by_key(|it| Reverse((it.is_refusing, it.bytes)));
    let listed = all.into_iter().take(MAX_LISTED).map(|it| LargeQueue {
        kind: it.queue.kind.name().into(),
        name: it.queue.name.clone(),
        bytes: it.bytes,
        refusing: it.is_refusing,
    });
    listed.collect()
}

pub fn metrics(totals: &Totals, metrics: &mut Metrics) {
    for LargeQueue { kind, name: queue, bytes, refusing } in list(totals) {
        for (name, help, value) in [
            ("large_queue_bytes", "The size of a queue that takes much of its volume.", bytes),
            ("large_queue_refusing", "Whether publishes for it are refused.", refusing.into()),
        ] {
            metrics.gauge(name, help, value).label("kind", &kind).label("name", &queue);
        }
    }
}
