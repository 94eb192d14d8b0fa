//! Reports the counts of dropped messages, in the API and in the metrics.

use keelmq_storage::drops::{DropCause, Drops};

use super::metrics::Metrics;
use crate::api::Dropped;

pub fn by_cause(drops: &Drops) -> Dropped {
    let counts = drops.iter().map(|(cause, count)| (cause.name().into(), count));
    Dropped { dropped: drops.total(), dropped_by_cause: counts.collect() }
}

/// Adds a counter for every cause, also at 0. Otherwise Prometheus's `rate` would miss the first
/// drops of a cause.
pub fn add_counters(
    dropped: &Dropped,
    name: &'static str,
    help: &'static str,
    metrics: &mut Metrics,
) {
    for cause in DropCause::ALL.iter().map(|cause| cause.name()) {
        let count = dropped.dropped_by_cause.get(cause).copied().unwrap_or(0);
        metrics.counter(name, help, count).label("cause", cause);
    }
}
