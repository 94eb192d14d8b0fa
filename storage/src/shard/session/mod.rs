//! The sessions of clients: their records, queues, subscriptions and memberships of backlogs.
//!
//! `state` is one session, and `table` holds them all. Connecting, disconnecting and expiring are
//! in `apply/lifecycle.rs`.

mod assignments;
mod context;
mod memberships;
mod received;
mod record;
mod state;
mod subscriptions;
mod table;

pub(crate) use self::assignments::Assignments;
pub(crate) use self::context::SessionContext;
pub(crate) use self::record::{Presence, Record};
pub(crate) use self::state::{Consumer, Inflight, Session};
pub(crate) use self::subscriptions::{Subscriptions, ordinary_pattern, save_subscription};
pub(crate) use self::table::Sessions;
