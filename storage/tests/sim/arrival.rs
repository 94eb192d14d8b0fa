//! What a persistent session's client receives.

use keelmq_protocol::{Grant, PacketId};
use keelmq_storage::ids::QueueKey;
use keelmq_storage::message::Message;

/// The subscription id of the shared subscription, which tells its copies from the others.
/// Those of replays are higher.
pub const SHARED: u32 = 99;

/// The first levels of a dead letter's topic.
pub const DEAD: &str = "dead";

/// The only topic that delayed messages have, and that no others have.
pub const DELAYED: &str = "delayed";

/// How a message came. A session may get it once in each way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    Ordinary,
    Shared,
    /// With the id of the subscription.
    Replayed(u32),
    DeadLetter,
}

/// A PUBLISH or PUBREL that reached a client. No run is long enough to reuse a packet id.
#[derive(Clone)]
pub struct Arrival {
    pub session: QueueKey,
    pub packet_id: PacketId,
    /// `None` is a PUBREL.
    pub publish: Option<Received>,
}

#[derive(Clone, Debug)]
pub struct Received {
    pub message: Message,
    pub grant: Grant,
    pub dup: bool,
    /// Whether the client passed it to its application rather than take it for a QoS 2 resend.
    pub handed_over: bool,
}

impl Received {
    pub fn is_shared(&self) -> bool {
        self.grant.subscription_ids.contains(&SHARED)
    }

    pub fn way(&self) -> Way {
        match self.grant.subscription_ids[..] {
            _ if self.is_shared() => Way::Shared,
            [id] if id > SHARED => Way::Replayed(id),
            _ if self.message.topic().starts_with(DEAD) => Way::DeadLetter,
            _ => Way::Ordinary,
        }
    }

    /// No subscription asks for Retain As Published, so only a lease sets the flag.
    pub fn is_leased(&self) -> bool {
        self.grant.retain
    }
}
