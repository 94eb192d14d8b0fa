//! How many there are of the things that clients can create. `[limits]` has a cap for each.

use std::iter::Sum;

use keelmq_protocol::depth;
use serde::{Deserialize, Serialize};

use crate::identity::{Identity, Scope};
use crate::shard::ordinary_pattern;

/// A leader tells the proposers again once a count has changed by this part of it.
const DRIFT_FRACTION: u64 = 64;

/// A session takes about this much memory, beside its names.
const SESSION_BYTES: usize = 1 << 10;

/// A filter with this many more levels, or bytes, takes the memory of another subscription.
const LEVELS_PER_SUBSCRIPTION: usize = 8;
const BYTES_PER_SUBSCRIPTION: usize = 256;

/// A shared subscription or a replay may bring a group or a reader with it.
const BACKLOG_WEIGHT: usize = 4;

/// Sessions and subscriptions live in memory, so they are counted by weight. A usual one weighs 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// The persistent ones.
    pub sessions: u64,
    pub subscriptions: u64,
    pub retained: u64,
    pub delayed: u64,
}

/// What a tenant has stored, which its quotas bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TenantTally {
    /// The persistent ones.
    pub sessions: u64,
    /// Of the messages that are queued for its sessions and groups, dead letters, retained or delayed.
    pub stored_bytes: u64,
}

impl TenantTally {
    /// Queues that are being read shrink and grow all the time, so only new heights count.
    #[inline]
    pub(crate) fn has_drifted_from(self, told: Self) -> bool {
        self.sessions.abs_diff(told.sessions) > told.sessions / DRIFT_FRACTION
            || self.stored_bytes > told.stored_bytes + told.stored_bytes / DRIFT_FRACTION
    }
}

impl Sum for TenantTally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |sum, it| Self {
            sessions: sum.sessions + it.sessions,
            stored_bytes: sum.stored_bytes + it.stored_bytes,
        })
    }
}

impl Tally {
    #[inline]
    pub(crate) fn has_drifted_from(self, told: Self) -> bool {
        let drifts = |count: fn(Self) -> u64| {
            count(self).abs_diff(count(told)) > count(told) / DRIFT_FRACTION
        };
        drifts(|it| it.sessions)
            || drifts(|it| it.subscriptions)
            || drifts(|it| it.retained)
            || drifts(|it| it.delayed)
    }
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |sum, it| Self {
            sessions: sum.sessions + it.sessions,
            subscriptions: sum.subscriptions + it.subscriptions,
            retained: sum.retained + it.retained,
            delayed: sum.delayed + it.delayed,
        })
    }
}

pub(crate) fn session_weight(client_id: &str, identity: &Identity) -> u64 {
    let scope_bytes = match identity.scope.as_deref() {
        Some(Scope::Topics { publish, subscribe }) => {
            publish.iter().chain(subscribe).map(String::len).sum()
        }
        Some(Scope::Rules { publish, subscribe, deny }) => {
            publish.iter().chain(subscribe).chain(deny).map(String::len).sum()
        }
        Some(Scope::Roles { roles, .. }) => roles.iter().map(|role| role.len()).sum(),
        Some(Scope::AclFile(_) | Scope::Unclaimed) | None => 0,
    };
    let bytes = client_id.len() + identity.user.as_deref().map_or(0, str::len) + scope_bytes;
    (1 + bytes / SESSION_BYTES) as u64
}

pub fn subscription_weight(filter: &str) -> u64 {
    let has_backlog = ordinary_pattern(filter).is_none();
    let extra = depth(filter) / LEVELS_PER_SUBSCRIPTION + filter.len() / BYTES_PER_SUBSCRIPTION;
    (extra + if has_backlog { BACKLOG_WEIGHT } else { 1 }) as u64
}
