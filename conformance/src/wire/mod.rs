//! MQTT 3.1, 3.1.1 and 5 packets.
//!
//! Building checks nothing, so that a test can send what the standard forbids. Parsing is strict.
//!
//! ```
//! use keelmq_conformance::wire::{Packet, Property, Publish, Version};
//!
//! let packet = Packet::from(Publish::new("a/b", "hi").qos(1).id(7).with(Property::MessageExpiry(60)));
//! assert_eq!(packet.to_string(), r#"PUBLISH "a/b" qos=1 id=7 payload="hi" {MessageExpiry(60)}"#);
//! assert_eq!(Packet::decode(&packet.encode(Version::V5), Version::V5), Ok(packet));
//! ```

mod decode;
mod display;
mod encode;
mod packet;
mod property;
mod reader;
mod server_rules;
mod writer;

pub use decode::frame_length;
pub use display::Hex;
pub use encode::{frame, prefixed};
pub use packet::*;
pub use property::{Properties, Property};
pub use reader::Malformed;

/// A version of the protocol.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, clap::ValueEnum, serde::Serialize,
)]
pub enum Version {
    #[value(name = "3.1")]
    #[serde(rename = "3.1")]
    V31,
    #[value(name = "3.1.1")]
    #[serde(rename = "3.1.1")]
    V311,
    #[value(name = "5")]
    #[serde(rename = "5")]
    V5,
}
