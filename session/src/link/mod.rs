//! A bridge's link: one connection to its upstream, and what it does to the messages that cross it.
//!
//! The states of a bridge are in [`crate::bridge`]. This is the part that `outbound` needs too.

mod agreement;
mod crossing;
mod habits;
mod marks;
mod offer;
mod pace;
mod plan;
mod poison_message;
mod status;
mod topics;

pub(crate) use self::agreement::{Agreement, quote};
pub(crate) use self::crossing::{Crossing, Link, Obstacle};
pub(crate) use self::habits::{Ending, Habits, Published, Unanswered};
pub use self::marks::{fingerprint, hash};
pub(crate) use self::offer::{Dialect, Offer};
pub(crate) use self::pace::MIN_RATE;
pub use self::plan::{
    Plan, SESSION_PREFIX, bridge_options, session_id, state_message, state_topic,
};
pub(crate) use self::poison_message::{Evidence, PoisonDetector, Treatment, quiet_time};
pub use self::status::{Report, State, Status};
pub use self::topics::{TopicMap, TopicRule};
