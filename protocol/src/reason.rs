//! Reason codes, and the error that carries one.

use std::fmt;

use crate::{QoS, kind};

/// A peer broke the protocol. `reason` is the code to answer with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}: {detail}")]
pub struct Violation {
    pub reason: Reason,
    pub detail: &'static str,
}

impl Violation {
    #[cold]
    pub const fn new(reason: Reason, detail: &'static str) -> Self {
        Self { reason, detail }
    }

    /// The packet cannot be parsed.
    #[cold]
    pub const fn malformed(detail: &'static str) -> Self {
        Self::new(Reason::MalformedPacket, detail)
    }

    /// The packet can be parsed, but says something that is not allowed.
    #[cold]
    pub const fn protocol(detail: &'static str) -> Self {
        Self::new(Reason::ProtocolError, detail)
    }
}

macro_rules! reasons {
    ($($(#[$attribute:meta])? $code:literal $name:ident $text:literal in $($kind:ident)|+;)+) => {
        /// An MQTT 5 reason code. `Success` also stands for "normal disconnection" and "granted QoS 0".
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum Reason {
            $($(#[$attribute])? $name = $code,)+
        }

        impl Reason {
            #[inline]
            pub const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)+
                    _ => None,
                }
            }

            /// The code's name in words, such as "packet too large".
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)+
                }
            }

            const fn allowed_in(self, packet: u8) -> bool {
                match self {
                    $(Self::$name => matches!(packet, $(kind::$kind)|+),)+
                }
            }
        }
    };
}

// PUBREC has the codes of PUBACK, and PUBCOMP those of PUBREL.
reasons! {
    #[default]
    0x00 Success "success" in CONNACK | PUBACK | PUBREL | SUBACK | UNSUBACK | DISCONNECT | AUTH;
    0x01 GrantedQoS1 "granted QoS 1" in SUBACK;
    0x02 GrantedQoS2 "granted QoS 2" in SUBACK;
    0x04 DisconnectWithWillMessage "disconnect with will message" in DISCONNECT;
    0x10 NoMatchingSubscribers "no matching subscribers" in PUBACK;
    0x11 NoSubscriptionExisted "no subscription existed" in UNSUBACK;
    0x18 ContinueAuthentication "continue authentication" in AUTH;
    0x19 ReAuthenticate "re-authenticate" in AUTH;
    0x80 UnspecifiedError "unspecified error" in CONNACK | PUBACK | SUBACK | UNSUBACK | DISCONNECT;
    0x81 MalformedPacket "malformed packet" in CONNACK | DISCONNECT;
    0x82 ProtocolError "protocol error" in CONNACK | DISCONNECT;
    0x83 ImplementationSpecificError "implementation specific error" in CONNACK | PUBACK | SUBACK | UNSUBACK | DISCONNECT;
    0x84 UnsupportedProtocolVersion "unsupported protocol version" in CONNACK;
    0x85 ClientIdentifierNotValid "client identifier not valid" in CONNACK;
    0x86 BadUserNameOrPassword "bad user name or password" in CONNACK;
    0x87 NotAuthorized "not authorized" in CONNACK | PUBACK | SUBACK | UNSUBACK | DISCONNECT;
    0x88 ServerUnavailable "server unavailable" in CONNACK;
    0x89 ServerBusy "server busy" in CONNACK | DISCONNECT;
    0x8A Banned "banned" in CONNACK;
    0x8B ServerShuttingDown "server shutting down" in DISCONNECT;
    0x8C BadAuthenticationMethod "bad authentication method" in CONNACK | DISCONNECT;
    0x8D KeepAliveTimeout "keep alive timeout" in DISCONNECT;
    0x8E SessionTakenOver "session taken over" in DISCONNECT;
    0x8F TopicFilterInvalid "topic filter invalid" in SUBACK | UNSUBACK | DISCONNECT;
    0x90 TopicNameInvalid "topic name invalid" in CONNACK | PUBACK | DISCONNECT;
    0x91 PacketIdentifierInUse "packet identifier in use" in PUBACK | SUBACK | UNSUBACK;
    0x92 PacketIdentifierNotFound "packet identifier not found" in PUBREL;
    0x93 ReceiveMaximumExceeded "receive maximum exceeded" in DISCONNECT;
    0x94 TopicAliasInvalid "topic alias invalid" in DISCONNECT;
    0x95 PacketTooLarge "packet too large" in CONNACK | DISCONNECT;
    0x96 MessageRateTooHigh "message rate too high" in DISCONNECT;
    0x97 QuotaExceeded "quota exceeded" in CONNACK | PUBACK | SUBACK | DISCONNECT;
    0x98 AdministrativeAction "administrative action" in DISCONNECT;
    0x99 PayloadFormatInvalid "payload format invalid" in CONNACK | PUBACK | DISCONNECT;
    0x9A RetainNotSupported "retain not supported" in CONNACK | DISCONNECT;
    0x9B QoSNotSupported "QoS not supported" in CONNACK | DISCONNECT;
    0x9C UseAnotherServer "use another server" in CONNACK | DISCONNECT;
    0x9D ServerMoved "server moved" in CONNACK | DISCONNECT;
    0x9E SharedSubscriptionsNotSupported "shared subscriptions not supported" in SUBACK | DISCONNECT;
    0x9F ConnectionRateExceeded "connection rate exceeded" in CONNACK | DISCONNECT;
    0xA0 MaximumConnectTime "maximum connect time" in DISCONNECT;
    0xA1 SubscriptionIdentifiersNotSupported "subscription identifiers not supported" in SUBACK | DISCONNECT;
    0xA2 WildcardSubscriptionsNotSupported "wildcard subscriptions not supported" in SUBACK | DISCONNECT;
}

impl Reason {
    #[inline]
    pub const fn code(self) -> u8 {
        self as u8
    }

    #[inline]
    pub const fn is_error(self) -> bool {
        self.code() >= 0x80
    }

    /// The SUBACK code that grants `qos`.
    pub const fn granted(qos: QoS) -> Self {
        match qos {
            QoS::AtMostOnce => Self::Success,
            QoS::AtLeastOnce => Self::GrantedQoS1,
            QoS::ExactlyOnce => Self::GrantedQoS2,
        }
    }

    /// The MQTT 3 CONNACK return code that says the same. Where there is none, as for a malformed
    /// packet, a server closes the connection without a CONNACK [MQTT 3.1.1, MQTT-3.2.2-6].
    pub const fn v3_connack_code(self) -> Option<u8> {
        match self {
            Self::Success => Some(0),
            Self::UnsupportedProtocolVersion => Some(1),
            Self::ClientIdentifierNotValid => Some(2),
            Self::ServerUnavailable
            | Self::ServerBusy
            | Self::ServerShuttingDown
            | Self::QuotaExceeded
            | Self::UseAnotherServer
            | Self::ServerMoved
            | Self::ConnectionRateExceeded => Some(3),
            Self::BadUserNameOrPassword => Some(4),
            Self::NotAuthorized | Self::Banned | Self::BadAuthenticationMethod => Some(5),
            _ => None,
        }
    }

    pub(crate) fn from_v3_connack(code: u8) -> Result<Self, Violation> {
        match code {
            0 => Ok(Self::Success),
            1 => Ok(Self::UnsupportedProtocolVersion),
            2 => Ok(Self::ClientIdentifierNotValid),
            3 => Ok(Self::ServerUnavailable),
            4 => Ok(Self::BadUserNameOrPassword),
            5 => Ok(Self::NotAuthorized),
            _ => Err(Violation::protocol("the CONNACK return code is reserved")),
        }
    }

    /// Reads a code that arrived in a packet of the type `packet`.
    pub(crate) fn decode(code: u8, packet: u8) -> Result<Self, Violation> {
        Self::from_code(code)
            .filter(|reason| reason.allowed_in(packet))
            .ok_or(Violation::protocol("the reason code is not one that this packet may carry"))
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
