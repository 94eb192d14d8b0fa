//! A group's members, and the jobs that it assigns to them.

use std::collections::BTreeMap;

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use crate::ids::Epoch;
use crate::log::{Amount, Member, MemberId};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Worker {
    pub(crate) member: Member,
    pub(super) assigned: Amount,
    /// The turns at which it connected, and at which it was last assigned a job.
    pub(crate) since: u64,
    pub(super) last_turn: u64,
    /// The one job that it holds on that job's last allowed delivery.
    pub(super) last_try: Option<Position>,
}

/// The jobs of one ordering key are done in order.
pub(crate) type OrderingKey = u64;

/// For each ordering key with assigned jobs, the one connection that has them, and their number.
pub(crate) type KeyOwners = BTreeMap<OrderingKey, ((MemberId, Epoch), u32)>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(super) ordering_key: Option<OrderingKey>,
    pub(super) assignee: Option<MemberId>,
    /// How often it may have been sent.
    pub(crate) deliveries: u32,
    /// Its holder may have begun it at QoS 2, so it goes to no other (MQTT-4.8.2-5).
    pub(super) is_begun: bool,
    /// The members that may not read it, or for which it is too large.
    pub(crate) denied: Vec<MemberId>,
}

impl Job {
    pub(super) fn deny(&mut self, member_id: MemberId, workers: &BTreeMap<MemberId, Worker>) {
        self.denied.retain(|known| workers.contains_key(known));
        self.denied.push(member_id);
    }
}
