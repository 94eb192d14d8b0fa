//! The cases, by subject. Each file begins with a table of its cases and the statements they test.
//!
//! A case fails only on what the standard forbids. It never counts on an order across topics, on a
//! window of more than one message, or on a timer that is better than a second.

mod aliases;
mod connect;
mod flow;
mod invalid_connects;
mod invalid_packets;
mod limits;
mod properties;
mod qos;
mod redelivery;
mod retained;
mod sessions;
mod shared;
mod strings;
mod subscriptions;
mod timers;
mod topics;
mod transports;
mod wills;

use super::case::Case;

pub(super) fn all() -> Vec<Case> {
    // The slow ones come first, so that the rest run while they wait.
    let subjects = [
        timers::cases,
        invalid_packets::cases,
        invalid_connects::cases,
        strings::cases,
        connect::cases,
        sessions::cases,
        wills::cases,
        qos::cases,
        redelivery::cases,
        flow::cases,
        retained::cases,
        properties::cases,
        aliases::cases,
        subscriptions::cases,
        topics::cases,
        shared::cases,
        limits::cases,
        transports::cases,
    ];
    subjects.iter().flat_map(|cases| cases()).collect()
}
