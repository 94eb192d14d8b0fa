//! MQTT 3.1, 3.1.1 and 5, without I/O or a clock.
//!
//! [`frame_len`] finds where a packet ends, [`Packet::decode`] reads it without copying, and
//! [`Packet::encode`] writes one. Statement ids in comments are MQTT 5's unless they say otherwise.
//!
//! | Subject | Start at |
//! |---|---|
//! | Packets, and why one is refused | [`Packet`], [`Violation`], [`Fault`] |
//! | Which filters match a topic | [`Filter`], [`TopicTree`] |
//! | The names of a tenant's topics | [`Namespace`] |
//! | The QoS and flags that a subscriber gets a message with | [`Grant`] |
//! | The QoS 1 and 2 handshakes | [`SendWindow`], [`ReceiveWindow`] |
//!
//! ```
//! use keelmq_protocol::{Packet, Publish, Version, frame_len, matches};
//!
//! let sent = Publish { topic: "hall/temp", payload: b"21.5", ..Publish::default() };
//! let mut stream = Vec::new();
//! Packet::Publish(sent.clone()).encode(Version::V5, &mut stream);
//!
//! let len = frame_len(&stream)?.expect("the fixed header has arrived");
//! assert_eq!(Packet::decode(&stream[..len], Version::V5)?, Packet::Publish(sent));
//! assert!(matches("+/temp", "hall/temp"));
//! # Ok::<(), keelmq_protocol::Violation>(())
//! ```

mod fault;
mod field;
mod frame;
mod grant;
mod kind;
mod packet;
mod property;
mod reason;
mod receive;
mod sorted_list;
mod text;
mod topic;
mod window;
mod wire;

pub use fault::Fault;
pub use field::{PacketId, QoS, Version};
pub use frame::frame_len;
pub use grant::{Grant, Lift, Terms};
pub use packet::{
    Ack, Auth, ConnAck, Connect, Disconnect, Packet, Publish, PublishHead, RetainHandling, SubAck,
    Subscribe, SubscriptionIds, SubscriptionOptions, UnsubAck, Unsubscribe, Will,
};
pub use property::{Properties, Property};
pub use reason::{Reason, Violation};
pub use receive::{Answer, AnswerKind, ReceiveWindow, Ticket};
pub use sorted_list::SortedList;
pub use text::{has_disallowed_character, is_safe_in_property};
pub use topic::{
    Access, DELAY_PREFIX, Filter, Namespace, REPLAY_PREFIX, TENANT_GROUP_PREFIX, TENANT_PREFIX,
    TopicTree, check_topic_text, depth, intersection, matches, split_tenant, split_tenant_group,
    validate_topic,
};
pub use window::{Position, SendWindow, Stage, Transmit};
pub use wire::MAX_PACKET_SIZE;
