//! What is stored for a bridge: its settings, and why a message became one of its dead letters.

use keelmq_protocol::{PacketId, Position};
use serde::{Deserialize, Serialize};

use crate::drops::DropCause;
use crate::message::Message;
use crate::policy::Quota;

/// What is stored of a bridge, beside its session.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bridge {
    pub quota: Quota,
    /// `None` until the upstream has kept a session. In a `Connect`, `None` keeps what is stored.
    pub upstream: Option<Upstream>,
}

/// The bridge's session at the other end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upstream {
    pub client_id: String,
    /// All that it may be subscribed to.
    pub filters: Vec<String>,
}

/// Why a message became a dead letter. The order of the fields is part of the stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejection {
    pub reason: RejectionReason,
    /// For the operator, and at most a few hundred bytes long.
    pub detail: String,
    /// A hash of the topic that it was to have on the other side, if the bridge had one for it.
    pub destination: Option<u64>,
}

/// The order of the variants is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum RejectionReason {
    /// The upstream has answered with an error code.
    Refused,
    TooLarge,
    /// The upstream hangs up on this message or ignores it, but takes later ones.
    HangUps,
    /// No entry of the bridge's topics matches it.
    NotCovered,
    TooManyHops,
    /// The upstream has acknowledged it, but may have lost it before passing it on.
    Unconfirmed,
    /// This broker lets nobody publish to its topic.
    InvalidTopic,
    /// It breaks the standard or would block a subscriber, so it can never be published here.
    Malformed,
}

impl RejectionReason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::TooLarge => "too_large",
            Self::HangUps => "hang_ups",
            Self::NotCovered => "not_covered",
            Self::TooManyHops => "too_many_hops",
            Self::Unconfirmed => "unconfirmed",
            Self::InvalidTopic => "invalid_topic",
            Self::Malformed => "malformed",
        }
    }

    /// What a receiver has turned down counts as a drop too, as a group's dead letter does.
    pub fn drop_cause(self) -> Option<DropCause> {
        match self {
            Self::Refused | Self::HangUps | Self::InvalidTopic | Self::Malformed => {
                Some(DropCause::Refused)
            }
            Self::TooLarge => Some(DropCause::TooLarge),
            Self::NotCovered | Self::TooManyHops | Self::Unconfirmed => None,
        }
    }
}

/// A message from the upstream that is acknowledged once it is on the list.
#[derive(Debug, Serialize, Deserialize)]
pub struct RejectedIncoming {
    /// With the upstream's topic.
    pub message: Message,
    pub rejection: Rejection,
    /// The id to remember, at QoS 2.
    pub packet_id: Option<PacketId>,
}

/// One step in trying dead letters again. All but the last kind take a dead letter off the list.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Resend {
    /// It goes to the end of the bridge's queue.
    Outgoing(Position),
    /// It is published here, to this topic.
    Incoming(Position, String),
    /// As `Outgoing`, without its retain flag, since its topic has another value by now.
    Outdated(Position),
    /// Queues the current retained value of a topic again, because an older one has just been
    /// resent. This is addressed to the bridge's session, since the list may have ended.
    Current(Message),
}
