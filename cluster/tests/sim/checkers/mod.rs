//! Judges of a [`History`], one for each promise.

/// Returns a violation unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($violation:tt)+) => {
        if !$holds {
            return Err(format!($($violation)+));
        }
    };
}

mod connections;
mod delay;
#[path = "../../../../storage/tests/sim/checkers/deliveries.rs"]
mod deliveries;
mod groups;
mod loss;
mod order;
mod replay;
mod retained;

use crate::history::History;

type Verdict = Result<(), String>;
type Checker = fn(&History) -> Verdict;

/// With the guarantee that each belongs to.
pub const CHECKERS: [(&str, Checker); 17] = [
    ("1: loss", loss::nothing_acknowledged_is_lost),
    ("1: integrity", deliveries::only_what_was_published_arrives),
    ("1: sessions", connections::sessions_are_resumed),
    ("1: wills", connections::a_will_follows_the_end_of_its_connection),
    ("2: duplicates", deliveries::nothing_is_queued_twice),
    ("2: resends", deliveries::resends_keep_to_the_handshake),
    ("3: queued order", order::queued_messages_arrive_in_publish_order),
    ("3: direct order", order::direct_messages_arrive_once_and_in_publish_order),
    ("3: retained", retained::updates_apply_in_order),
    ("4: routes", loss::a_clean_subscription_gets_what_follows_its_suback),
    ("4: retained", retained::a_subscription_ends_up_with_the_last_value),
    ("5: connections", connections::a_client_id_has_one_live_connection),
    ("groups: loss", groups::a_job_is_done_or_becomes_a_dead_letter),
    ("groups: dead letters", groups::a_job_is_given_up_as_the_policy_says),
    ("groups: order", groups::a_lane_is_done_in_order),
    ("delay", delay::nothing_is_published_early),
    ("replay", replay::a_reader_misses_only_what_it_is_told_of),
];

/// The first violation that each checker finds, under its name.
pub fn violations(history: &History) -> Vec<(&'static str, String)> {
    CHECKERS.iter().filter_map(|(name, check)| Some((*name, check(history).err()?))).collect()
}
