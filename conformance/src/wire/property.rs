//! MQTT 5 properties, as the ordered list that they are on the wire.

use super::reader::{Malformed, Reader};
use super::writer::Writer;

/// Properties in wire order. Repeats and properties foreign to a packet are kept as given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Properties(pub Vec<Property>);

/// Each row: identifier, variant, value type, wire type, and the getter for its first occurrence.
macro_rules! properties {
    ($($id:literal $variant:ident($value:ty) $wire:ident $getter:ident,)*) => {
        /// One property of section 2.2.2.2.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Property {
            $($variant($value),)*
            User(String, String),
            /// Bytes written as they are, identifier included.
            Raw(Vec<u8>),
        }

        impl Property {
            /// The identifier on the wire.
            pub fn id(&self) -> u8 {
                match self {
                    $(Self::$variant(_) => $id,)*
                    Self::User(..) => USER,
                    Self::Raw(bytes) => bytes.first().copied().unwrap_or(0),
                }
            }

            pub(super) fn write(&self, out: &mut Writer) {
                match self {
                    $(Self::$variant(value) => out.byte(&$id).$wire(value),)*
                    Self::User(name, value) => out.byte(&USER).string(name).string(value),
                    Self::Raw(bytes) => out.raw(bytes),
                };
            }

            pub(super) fn read(input: &mut Reader) -> Result<Self, Malformed> {
                match input.byte()? {
                    $($id => Ok(Self::$variant(input.$wire()?)),)*
                    USER => Ok(Self::User(input.string()?, input.string()?)),
                    id => Err(Malformed(format!("unknown property {id:#04x}"))),
                }
            }
        }

        impl Properties {
            $(pub fn $getter(&self) -> Option<$value> {
                self.0.iter().find_map(|property| match property {
                    Property::$variant(value) => Some(value.to_owned()),
                    _ => None,
                })
            })*
        }
    };
}

pub(super) const USER: u8 = 0x26;

properties! {
    0x01 PayloadFormat(u8) byte payload_format,
    0x02 MessageExpiry(u32) four_bytes message_expiry,
    0x03 ContentType(String) string content_type,
    0x08 ResponseTopic(String) string response_topic,
    0x09 CorrelationData(Vec<u8>) binary correlation_data,
    0x0B SubscriptionId(u32) variable subscription_id,
    0x11 SessionExpiry(u32) four_bytes session_expiry,
    0x12 AssignedClientId(String) string assigned_client_id,
    0x13 ServerKeepAlive(u16) two_bytes server_keep_alive,
    0x15 AuthMethod(String) string auth_method,
    0x16 AuthData(Vec<u8>) binary auth_data,
    0x17 RequestProblemInfo(u8) byte request_problem_info,
    0x18 WillDelay(u32) four_bytes will_delay,
    0x19 RequestResponseInfo(u8) byte request_response_info,
    0x1A ResponseInfo(String) string response_info,
    0x1C ServerReference(String) string server_reference,
    0x1F ReasonString(String) string reason_string,
    0x21 ReceiveMaximum(u16) two_bytes receive_maximum,
    0x22 TopicAliasMaximum(u16) two_bytes topic_alias_maximum,
    0x23 TopicAlias(u16) two_bytes topic_alias,
    0x24 MaximumQos(u8) byte maximum_qos,
    0x25 RetainAvailable(u8) byte retain_available,
    0x27 MaximumPacketSize(u32) four_bytes maximum_packet_size,
    0x28 WildcardsAvailable(u8) byte wildcards_available,
    0x29 SubscriptionIdsAvailable(u8) byte subscription_ids_available,
    0x2A SharedAvailable(u8) byte shared_available,
}

impl Property {
    pub fn user(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self::User(name.into(), value.into())
    }
}

impl Properties {
    /// Every subscription identifier, sorted, because their order means nothing.
    pub fn subscription_ids(&self) -> Vec<u32> {
        let ids = self.0.iter().filter_map(|property| match property {
            Property::SubscriptionId(id) => Some(*id),
            _ => None,
        });
        let mut ids: Vec<u32> = ids.collect();
        ids.sort_unstable();
        ids
    }

    /// Every user property, in order.
    pub fn user(&self) -> Vec<(&str, &str)> {
        let pairs = self.0.iter().filter_map(|property| match property {
            Property::User(name, value) => Some((name.as_str(), value.as_str())),
            _ => None,
        });
        pairs.collect()
    }
}
