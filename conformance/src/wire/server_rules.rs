//! What a server may put in a packet, whatever came before it.

use super::property::USER;
use super::reader::require;
use super::{Malformed, Packet, Properties, Property, Publish, Version};

/// 0x01 is how a server of MQTT 3 turns MQTT 5 down.
const CONNACK_REASONS: &[u8] = &[
    0x00, 0x01, 0x80, 0x81, 0x82, 0x83, 0x84, 0x85, 0x86, 0x87, 0x88, 0x89, 0x8A, 0x8C, 0x90, 0x95,
    0x97, 0x99, 0x9A, 0x9B, 0x9C, 0x9D, 0x9F,
];
const PUBACK_REASONS: &[u8] = &[0x00, 0x10, 0x80, 0x83, 0x87, 0x90, 0x91, 0x97, 0x99];
const PUBREL_REASONS: &[u8] = &[0x00, 0x92];
const SUBACK_REASONS: &[u8] =
    &[0x00, 0x01, 0x02, 0x80, 0x83, 0x87, 0x8F, 0x91, 0x97, 0x9E, 0xA1, 0xA2];
const UNSUBACK_REASONS: &[u8] = &[0x00, 0x11, 0x80, 0x83, 0x87, 0x8F, 0x91];
/// 0x8C is missing from the table of section 3.14.2.1, but section 2.4 allows it.
const DISCONNECT_REASONS: &[u8] = &[
    0x00, 0x80, 0x81, 0x82, 0x83, 0x87, 0x89, 0x8B, 0x8C, 0x8D, 0x8E, 0x8F, 0x90, 0x93, 0x94, 0x95,
    0x96, 0x97, 0x98, 0x99, 0x9A, 0x9B, 0x9C, 0x9D, 0x9E, 0x9F, 0xA0, 0xA1, 0xA2,
];

const CONNACK_PROPERTIES: &[u8] = &[
    0x11, 0x12, 0x13, 0x15, 0x16, 0x1A, 0x1C, 0x1F, 0x21, 0x22, 0x24, 0x25, 0x27, 0x28, 0x29, 0x2A,
];
const PUBLISH_PROPERTIES: &[u8] = &[0x01, 0x02, 0x03, 0x08, 0x09, 0x0B, 0x23];
const ACK_PROPERTIES: &[u8] = &[0x1F];
const DISCONNECT_PROPERTIES: &[u8] = &[0x1C, 0x1F];
const AUTH_PROPERTIES: &[u8] = &[0x15, 0x16, 0x1F];

pub(super) fn check(packet: &Packet, version: Version) -> Result<(), Malformed> {
    let v5 = version == Version::V5;
    match packet {
        Packet::Connack(connack) => {
            require(
                connack.reason == 0 || !connack.session_present,
                "a refusal says that a session is present",
            )?;
            reasons(&[connack.reason], if v5 { CONNACK_REASONS } else { &[0, 1, 2, 3, 4, 5] })?;
            properties(&connack.properties, CONNACK_PROPERTIES)
        }
        Packet::Publish(message) => publish(message),
        Packet::Puback(p) | Packet::Pubrec(p) => {
            ack(p.id, &[p.reason], PUBACK_REASONS, &p.properties)
        }
        Packet::Pubrel(p) | Packet::Pubcomp(p) => {
            ack(p.id, &[p.reason], PUBREL_REASONS, &p.properties)
        }
        Packet::Suback(p) => {
            require(!p.reasons.is_empty(), "a SUBACK has no reason code")?;
            ack(p.id, &p.reasons, if v5 { SUBACK_REASONS } else { &[0, 1, 2, 0x80] }, &p.properties)
        }
        Packet::Unsuback(p) => {
            require(
                p.reasons.is_empty() != v5,
                "an UNSUBACK has reason codes in MQTT 5, and only there",
            )?;
            ack(p.id, &p.reasons, UNSUBACK_REASONS, &p.properties)
        }
        Packet::Pingresp => Ok(()),
        Packet::Disconnect(reason) if v5 => {
            reasons(&[reason.code], DISCONNECT_REASONS)?;
            properties(&reason.properties, DISCONNECT_PROPERTIES)
        }
        Packet::Auth(reason) => {
            reasons(&[reason.code], &[0x00, 0x18])?;
            properties(&reason.properties, AUTH_PROPERTIES)
        }
        _ => Err(Malformed("only a client may send this packet".into())),
    }
}

fn publish(publish: &Publish) -> Result<(), Malformed> {
    require(publish.qos < 3, "a PUBLISH has QoS 3")?;
    require(publish.qos > 0 || !publish.dup, "a QoS 0 PUBLISH has DUP set")?;
    require(publish.qos == 0 || publish.id != 0, "the packet identifier is 0")?;
    require(!publish.topic.contains(['+', '#']), "a topic name contains a wildcard")?;
    require(
        !publish.topic.is_empty() || publish.properties.topic_alias().is_some(),
        "a PUBLISH has no topic",
    )?;
    properties(&publish.properties, PUBLISH_PROPERTIES)
}

fn ack(id: u16, codes: &[u8], allowed: &[u8], list: &Properties) -> Result<(), Malformed> {
    require(id != 0, "the packet identifier is 0")?;
    reasons(codes, allowed)?;
    properties(list, ACK_PROPERTIES)
}

fn reasons(codes: &[u8], allowed: &[u8]) -> Result<(), Malformed> {
    match codes.iter().find(|code| !allowed.contains(code)) {
        Some(code) => {
            Err(Malformed(format!("reason code {code:#04x} is not defined for this packet")))
        }
        None => Ok(()),
    }
}

fn properties(list: &Properties, allowed: &[u8]) -> Result<(), Malformed> {
    let mut seen = 0u64;
    for property in list.0.iter().filter(|property| property.id() != USER) {
        let bit = 1 << property.id();
        let fault = if !allowed.contains(&property.id()) {
            "is not allowed in this packet"
        } else if seen & bit != 0 && !matches!(property, Property::SubscriptionId(_)) {
            "is repeated"
        } else if !in_range(property) {
            "has a forbidden value"
        } else {
            seen |= bit;
            continue;
        };
        return Err(Malformed(format!("{property:?} {fault}")));
    }
    Ok(())
}

fn in_range(property: &Property) -> bool {
    use Property::*;
    match property {
        PayloadFormat(flag) | MaximumQos(flag) | RetainAvailable(flag) => *flag <= 1,
        WildcardsAvailable(flag) | SubscriptionIdsAvailable(flag) | SharedAvailable(flag) => {
            *flag <= 1
        }
        ReceiveMaximum(value) | TopicAlias(value) => *value != 0,
        SubscriptionId(value) | MaximumPacketSize(value) => *value != 0,
        ResponseTopic(topic) => !topic.contains(['+', '#']),
        _ => true,
    }
}
