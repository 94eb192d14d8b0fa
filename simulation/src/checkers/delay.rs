//! Delayed messages wait. That each is published once is judged as for any other message.

use super::Verdict;
use crate::history::History;
use crate::time::{MILLISECOND, SECOND};

/// The clocks run at different speeds, and a node's is set only with each lease.
pub(super) fn nothing_is_published_early(history: &History) -> Verdict {
    for (attempt, seen) in &history.delayed_seen {
        let publish = &history.publishes[*attempt];
        let delay = u64::from(publish.draft.delay_secs.unwrap_or(0)) * SECOND;
        let waited = seen.saturating_sub(publish.sent_at);
        let is_due = waited + delay / 10 + 200 * MILLISECOND >= delay;
        ensure!(is_due, "{:?} has waited {waited} µs of {delay}", publish.label);
    }
    Ok(())
}
