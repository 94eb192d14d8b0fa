//! Counts of the messages that were not delivered, by cause.

use serde::{Deserialize, Serialize};
use thin_vec::ThinVec;

macro_rules! causes {
    ($($(#[$doc:meta])* $cause:ident = $name:literal,)*) => {
        /// The order of the variants is part of the stored format.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum DropCause {
            $($(#[$doc])* $cause,)*
        }

        impl DropCause {
            pub const ALL: &[Self] = &[$(Self::$cause),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$cause => $name,)*
                }
            }
        }
    };
}

causes! {
    /// Its Message Expiry Interval passed.
    Expired = "expired",
    /// The queue was full, and the policy dropped this message.
    Overflow = "overflow",
    /// The queue was full, and the publisher was refused.
    Rejected = "rejected",
    SessionEnded = "session_ended",
    /// It exceeds the receiver's Maximum Packet Size.
    TooLarge = "too_large",
    /// The receiver acknowledged it with an error.
    Refused = "refused",
    /// The receiver's send buffer was full.
    SlowConsumer = "slow_consumer",
    DiskFull = "disk_full",
    NotAuthorized = "not_authorized",
    /// A repair could not read it.
    Damaged = "damaged",
    /// An operator has purged the queue.
    Purged = "purged",
    /// A group has sent it as often as its policy allows.
    MaxDeliveries = "max_deliveries",
    /// A stream let go of it before a reader had it.
    Retention = "retention",
    /// No member of a group could take it, and it was listed so that later jobs could go on.
    Blocked = "blocked",
    /// It was published at QoS 0, for a queue in a shard that was down.
    Unavailable = "unavailable",
    /// There were too many retained topics or delayed messages to store it.
    TooMany = "too_many",
}

/// Holds only the causes that have occurred, so most sessions pay nothing for it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drops(ThinVec<(DropCause, u64)>);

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

    pub fn of(&self, cause: DropCause) -> u64 {
        self.iter().find(|(known, _)| *known == cause).map_or(0, |(_, count)| count)
    }

    pub fn total(&self) -> u64 {
        self.iter().map(|(_, count)| count).sum()
    }
}
