//! The form in which dead letters are listed for the operator, and in which they are published.

use keelmq_protocol::Grant;
use keelmq_protocol::{TENANT_PREFIX, split_tenant_group};
use serde::{Deserialize, Serialize};

use super::stream::with_properties;
use crate::bridge::Rejection;
use crate::disk::Family;
use crate::drops::DropCause;
use crate::error::StoreError;
use crate::format::decode;
use crate::ids::ShardHash;
use crate::log::BacklogName;
use crate::message::{Message, Parts};
use crate::policy::Policies;
use crate::time::Timestamp;

/// Why a group gave up on a message. A listed message holds this in place of its publisher's client
/// id, which a group does not need.
#[derive(Serialize, Deserialize)]
pub(crate) struct GroupDeadLetterHeader {
    pub(crate) cause: DropCause,
    pub(crate) deliveries: u32,
    /// The hash of its backlog's name, since a group has one for each of its filters.
    pub(crate) source: ShardHash,
}

impl GroupDeadLetterHeader {
    pub(crate) fn of(message: &Message) -> Result<Self, StoreError> {
        decode(Family::Queues, message.parts().publisher)
    }
}

/// The message that announces a dead letter of `backlog` on the group's `dead_letter` topic. `None`
/// if there is no such topic, or if it would be too long.
pub(super) fn published_dead_letter(
    backlog: &BacklogName,
    policies: &Policies,
    header: &GroupDeadLetterHeader,
    parts: Parts<'_>,
) -> Option<Message> {
    let group = backlog.route_group();
    let prefix = policies.queue(group)?.dead_letter.as_deref();
    // If no member may read a message, the readers of the dead letters may not be allowed to
    // either.
    let prefix = prefix.filter(|_| header.cause != DropCause::Blocked)?;
    // A tenant's group has only that tenant's messages, and its dead letters stay there.
    let (tenant, group) = split_tenant_group(group);
    let namespace_len = tenant.map_or(0, |tenant| TENANT_PREFIX.len() + tenant.len() + 1);
    let (namespace, local) = parts.topic.split_at_checked(namespace_len)?;
    let topic = [namespace, prefix.as_bytes(), b"/", local].concat();
    u16::try_from(topic.len()).ok()?;
    let properties = [
        ("dead-letter-reason", header.cause.name()),
        ("dead-letter-count", &header.deliveries.to_string()),
        ("dead-letter-group", group),
    ];
    Some(with_properties(
        Parts { topic: &topic, publisher: backlog.as_bytes(), ..parts },
        &properties,
    ))
}

/// Why a bridge gave up on a message. A listed message holds this in place of its publisher.
#[derive(Serialize, Deserialize)]
pub(crate) struct BridgeDeadLetterHeader {
    pub(crate) rejection: Rejection,
    /// How it was to be sent. `None` for an incoming message.
    pub(crate) grant: Option<Grant>,
    /// It does not expire on the list, but it does once it is sent again.
    pub(crate) expires_at: Option<Timestamp>,
}

impl BridgeDeadLetterHeader {
    /// Also returns the message as it was before it was listed, but for its publisher.
    pub(crate) fn split(listed: &Message) -> Result<(Self, Parts<'_>), StoreError> {
        let header: Self = decode(Family::Queues, listed.parts().publisher)?;
        let parts = Parts { publisher: &[], expires_at: header.expires_at, ..listed.parts() };
        Ok((header, parts))
    }
}
