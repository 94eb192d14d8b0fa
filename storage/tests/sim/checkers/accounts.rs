//! What the engine tells an operator, and what it leaves on disk.

use keelmq_storage::admin::{SessionReport, Totals};
use keelmq_storage::disk::Family;
use keelmq_storage::drops::DropCause;
use keelmq_storage::policy::{Overflow, Quota};

use super::Verdict;
use crate::history::History;

pub fn totals_match_the_sessions(history: &History) -> Verdict {
    for audit in &history.audits {
        let (totals, reports) = (&audit.totals, &audit.reports);
        let sum = |part: fn(&SessionReport) -> u64| reports.iter().flatten().map(part).sum();
        let summed = Totals {
            sessions: sum(|_| 1),
            sessions_away: sum(|report| (!report.connected).into()),
            subscriptions: sum(|report| report.subscriptions as u64),
            queued: sum(|report| report.queued),
            queued_bytes: sum(|report| report.queued_bytes),
            ..totals.clone()
        };
        ensure!(*totals == summed, "{totals:?} is not the sum of {reports:?}");
        ensure!(totals.drops.total() >= sum(|it| it.drops.total()), "{totals:?} misses drops");
        // A message that has expired is counted until the next upkeep.
        ensure!(totals.retained >= audit.retained.len() as u64, "{totals:?} misses retained");
        for (cause, _) in totals.drops.iter() {
            ensure!(is_possible(cause, history.quota), "{cause:?} under {:?}", history.quota);
        }
    }
    let last = history.last_audit();
    ensure!(last.totals.retained == last.retained.len() as u64, "{:?} at the end", last.totals);
    Ok(())
}

pub fn nothing_is_left_behind(history: &History) -> Verdict {
    let (drained, left) = (&history.last_audit().totals, &history.left_when_drained);
    ensure!(drained.queued + drained.queued_bytes == 0, "{drained:?} when drained");
    let lasting = [Family::Sessions, Family::Inflight, Family::Retained];
    ensure!(left.iter().all(|family| lasting.contains(family)), "{left:?} in use when drained");

    let (ended, left) = (&history.totals_when_ended, &history.left_when_ended);
    let empty = Totals { expired: ended.expired, drops: ended.drops.clone(), ..Totals::default() };
    ensure!(*ended == empty, "{ended:?} when all has ended");
    ensure!(left.is_empty(), "{left:?} in use when all has ended");
    Ok(())
}

fn is_possible(cause: DropCause, quota: Quota) -> bool {
    match cause {
        DropCause::Overflow => quota != Quota::default() && quota.overflow != Overflow::Reject,
        DropCause::Rejected => quota.overflow == Overflow::Reject,
        _ => true,
    }
}
