//! A message that a group has begun to find a member for.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::ids::Epoch;
use crate::log::MemberId;

/// The jobs of one ordering key are done in order.
pub(super) type OrderingKey = u64;

/// For each ordering key with assigned jobs, the one connection that has them, and their number.
pub(super) type KeyOwners = BTreeMap<OrderingKey, ((MemberId, Epoch), u32)>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) ordering_key: Option<OrderingKey>,
    pub(super) assignee: Option<MemberId>,
    /// How often it may have been sent.
    pub(super) deliveries: u32,
    /// Its holder may have begun it at QoS 2, so it goes to no other (MQTT-4.8.2-5).
    pub(super) is_begun: bool,
    /// The members that may not read it, or for which it is too large. Some may have left.
    pub(super) denied: BTreeSet<MemberId>,
    /// The assignee's connection. Format 1 has no such field, so a page stores it beside the job.
    #[serde(skip)]
    pub(super) epoch: Epoch,
}
