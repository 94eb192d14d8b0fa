//! That a delayed message is published once is judged as for any other.

use super::Verdict;
use crate::MILLISECOND;
use crate::history::History;

/// The clocks run at different speeds, and a node's is set only with each lease.
pub fn nothing_is_published_early(history: &History) -> Verdict {
    for (copy, seen) in &history.delayed_seen {
        let (since, delay) = history.publishes[*copy].delay.expect("it has the topic of a delay");
        let waited = seen.saturating_sub(since);
        let is_due = waited + delay / 10 + 200 * MILLISECOND >= delay;
        ensure!(is_due, "copy {copy} has waited {waited} µs of {delay}, from {since}");
    }
    Ok(())
}
