//! Counts of the messages that were not delivered, by cause.

use serde::{Deserialize, Serialize};

/// The order of the variants is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DropCause {
    /// Its Message Expiry Interval passed.
    Expired,
    /// The queue was full, and the policy dropped this message.
    Overflow,
    /// The queue was full, and the publisher was refused.
    Rejected,
    SessionEnded,
    /// It exceeds the receiver's Maximum Packet Size.
    TooLarge,
    /// The receiver acknowledged it with an error.
    Refused,
    /// The receiver's send buffer was full.
    SlowConsumer,
    DiskFull,
    NotAuthorized,
    /// A repair could not read it.
    Damaged,
}

impl DropCause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Expired => "expired",
            Self::Overflow => "overflow",
            Self::Rejected => "rejected",
            Self::SessionEnded => "session_ended",
            Self::TooLarge => "too_large",
            Self::Refused => "refused",
            Self::SlowConsumer => "slow_consumer",
            Self::DiskFull => "disk_full",
            Self::NotAuthorized => "not_authorized",
            Self::Damaged => "damaged",
        }
    }
}

/// Holds only the causes that have occurred, so most sessions pay nothing for it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drops(Vec<(DropCause, u64)>);

impl Drops {
    pub fn add(&mut self, cause: DropCause, count: u64) {
        match self.0.iter_mut().find(|(known, _)| *known == cause) {
            Some((_, total)) => *total += count,
            None if count > 0 => self.0.push((cause, count)),
            None => {}
        }
    }

    pub fn add_all(&mut self, other: &Self) {
        other.iter().for_each(|(cause, count)| self.add(cause, count));
    }

    pub fn iter(&self) -> impl Iterator<Item = (DropCause, u64)> {
        self.0.iter().copied()
    }

    pub fn total(&self) -> u64 {
        self.iter().map(|(_, count)| count).sum()
    }
}
