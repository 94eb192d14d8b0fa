//! Judges of a [`History`], one for each promise.

/// Returns a violation unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($violation:tt)+) => {
        if !$holds {
            return Err(format!($($violation)+));
        }
    };
}

mod accounts;
mod deliveries;
mod loss;
mod retained;
mod sessions;
mod wills;

use crate::history::History;

type Verdict = Result<(), String>;
type Checker = fn(&History) -> Verdict;

pub const CHECKERS: [(&str, Checker); 12] = [
    ("loss", loss::nothing_acknowledged_is_lost_uncounted),
    ("integrity", deliveries::only_what_was_published_arrives),
    ("duplicates", deliveries::nothing_is_queued_twice),
    ("order", deliveries::messages_arrive_in_publish_order),
    ("resends", deliveries::resends_keep_to_the_handshake),
    ("lifetime", sessions::sessions_last_as_long_as_promised),
    ("state", sessions::acknowledged_changes_are_resumed),
    ("wills", wills::cancelled_wills_stay_unpublished),
    ("retained", retained::updates_apply_in_order),
    ("leases", retained::no_lease_follows_a_newer_update),
    ("totals", accounts::totals_match_the_sessions),
    ("leftovers", accounts::nothing_is_left_behind),
];

/// The first violation that each checker finds, under its name.
pub fn violations(history: &History) -> Vec<(&'static str, String)> {
    CHECKERS.iter().filter_map(|(name, check)| Some((*name, check(history).err()?))).collect()
}
