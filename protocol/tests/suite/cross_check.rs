//! Our codec against mqttbytes: it must find the same fields in our bytes, and we in its bytes.

use std::panic::catch_unwind;

use bytes::BytesMut;
use keelmq_protocol::*;
use mqttbytes::{v4, v5};
use proptest::prelude::*;

use crate::generate::version_and_packet;
use crate::{encoded, seeded, wire};

proptest! {
    #![proptest_config(seeded(6000))]

    #[test]
    fn mqttbytes_agrees_on_valid_packets((version, packet) in version_and_packet()) {
        if known_fault(version, &packet).is_none() {
            cross_check(version, &packet);
        }
    }
}

/// Why mqttbytes 0.6 cannot judge this packet.
fn known_fault(version: Version, packet: &Packet) -> Option<&'static str> {
    let v5 = version == Version::V5;
    Some(match packet {
        Packet::Connect(c) if c.version == Version::V31 || c.bridge => {
            "knows only protocol levels 4 and 5"
        }
        Packet::Connect(c) if c.password.is_some_and(|p| str::from_utf8(p).is_err()) => {
            "refuses a binary password"
        }
        Packet::Connect(c) if c.username == Some("") || c.password == Some(b"") => {
            "drops an empty name or password"
        }
        Packet::ConnAck(_) if v5 && encoded(packet, version).len() == 5 => {
            "omits a CONNACK's property length of 0"
        }
        // It counts a byte too many for each id, so it misses a last property that is that short.
        Packet::Publish(p) if loses_last_property(p) => {
            "corrupts a PUBLISH with several subscription ids"
        }
        Packet::Disconnect(d) if v5 && *d == Disconnect::default() => "refuses a short DISCONNECT",
        Packet::Auth(_) => "has no AUTH",
        _ => return None,
    })
}

fn loses_last_property(publish: &Publish) -> bool {
    let ids = &publish.subscription_ids;
    match publish.properties.iter().last() {
        Some(last) => Properties::build([last]).unwrap().as_bytes().len() <= ids.len(),
        None => ids.last().is_some_and(|last| 2 + (last.ilog(128) as usize) < ids.len()),
    }
}

#[test]
fn each_listed_fault_is_real() {
    for words in [
        "10 [ 'MQIsdp 03 02 0000 'c ]",
        "10 [ 'MQTT 05 42 0000 [ ] 'c 0001 ff ]",
        "10 [ 'MQTT 05 82 0000 [ ] 'c ' ]",
        "20 [ 00 00 [ ] ]",
        "30 [ 'a [ 0b 01 0b 02 0b 03 ] ]",
        "e0 00",
        "f0 00",
    ] {
        let bytes = wire(words);
        let packet = Packet::decode(&bytes, Version::V5).unwrap();
        let fault = known_fault(Version::V5, &packet).expect(words);
        assert!(
            catch_unwind(|| cross_check(Version::V5, &packet)).is_err(),
            "mqttbytes no longer {fault}"
        );
    }
}

/// Calls `write` on whichever packet this is: mqttbytes has no such method on its enums.
macro_rules! written {
    ($module:ident, $packet:expr, $disconnect:pat => $body:expr) => {
        written!($module, $packet, $disconnect => $body;
            Connect ConnAck Publish PubAck PubRec PubRel PubComp Subscribe SubAck Unsubscribe UnsubAck)
    };
    ($module:ident, $packet:expr, $disconnect:pat => $body:expr; $($kind:ident)+) => {{
        let mut out = BytesMut::new();
        match $packet {
            $($module::Packet::$kind(packet) => packet.write(&mut out),)+
            $module::Packet::PingReq => $module::PingReq.write(&mut out),
            $module::Packet::PingResp => $module::PingResp.write(&mut out),
            $disconnect => $body.write(&mut out),
        }
        .unwrap();
        out
    }};
}

fn cross_check(version: Version, packet: &Packet) {
    let mut ours = BytesMut::from(&encoded(packet, version)[..]);
    let expected = in_one_order(packet.clone());
    let theirs = if version == Version::V5 {
        let read = v5::read(&mut ours, usize::MAX).unwrap();
        assert_eq!(from_v5(&read), expected);
        written!(v5, &read, v5::Packet::Disconnect(disconnect) => disconnect)
    } else {
        let read = v4::read(&mut ours, usize::MAX).unwrap();
        assert_eq!(from_v4(&read), expected);
        written!(v4, &read, v4::Packet::Disconnect => v4::Disconnect)
    };
    assert_eq!(Packet::decode(&theirs, version).map(in_one_order), Ok(expected));
}

/// mqttbytes keeps the order only among user properties.
fn in_one_order(mut packet: Packet) -> Packet {
    let properties = match &mut packet {
        Packet::Publish(publish) => Some(&mut publish.properties),
        Packet::Connect(connect) => connect.will.as_mut().map(|will| &mut will.properties),
        _ => None,
    };
    if let Some(properties) = properties {
        let mut sorted: Vec<_> = properties.iter().collect();
        sorted.sort_by_key(|&property| Properties::build([property]).unwrap().as_bytes()[0]);
        *properties = Properties::build(sorted).unwrap();
    }
    packet
}

fn id(pkid: u16) -> PacketId {
    PacketId::new(pkid).unwrap()
}

fn qos(qos: mqttbytes::QoS) -> QoS {
    QoS::from_u8(qos as u8).unwrap()
}

fn reason(code: u8) -> Reason {
    Reason::from_code(code).unwrap()
}

/// What a CONNECT, a will and a PUBLISH have in both of mqttbytes' modules.
macro_rules! basic {
    (Connect $c:ident, $version:expr) => {
        Connect {
            version: $version,
            clean_start: $c.clean_session,
            keep_alive_secs: $c.keep_alive,
            client_id: &$c.client_id,
            username: $c
                .login
                .as_ref()
                .map(|login| &*login.username)
                .filter(|name| !name.is_empty()),
            password: $c
                .login
                .as_ref()
                .map(|login| login.password.as_bytes())
                .filter(|word| !word.is_empty()),
            ..Connect::default()
        }
    };
    (Will $w:ident) => {
        Will {
            topic: &$w.topic,
            payload: &$w.message,
            qos: qos($w.qos),
            retain: $w.retain,
            ..Will::default()
        }
    };
    (Publish $p:ident) => {
        Publish {
            dup: $p.dup,
            qos: qos($p.qos),
            retain: $p.retain,
            id: PacketId::new($p.pkid),
            topic: &$p.topic,
            payload: &$p.payload,
            ..Publish::default()
        }
    };
}

fn from_v4(packet: &v4::Packet) -> Packet<'_> {
    match packet {
        v4::Packet::Connect(c) => {
            let will = c.last_will.as_ref().map(|w| basic!(Will w));
            Packet::Connect(Box::new(Connect { will, ..basic!(Connect c, Version::V311) }))
        }
        v4::Packet::ConnAck(c) => {
            let reason = reason([0x00, 0x84, 0x85, 0x88, 0x86, 0x87][c.code as usize]);
            Packet::ConnAck(Box::new(ConnAck {
                session_present: c.session_present,
                reason,
                ..ConnAck::default()
            }))
        }
        v4::Packet::Publish(p) => Packet::Publish(basic!(Publish p)),
        v4::Packet::PubAck(a) => Packet::PubAck(Ack::new(id(a.pkid))),
        v4::Packet::PubRec(a) => Packet::PubRec(Ack::new(id(a.pkid))),
        v4::Packet::PubRel(a) => Packet::PubRel(Ack::new(id(a.pkid))),
        v4::Packet::PubComp(a) => Packet::PubComp(Ack::new(id(a.pkid))),
        v4::Packet::Subscribe(s) => {
            let options = |f: &v4::SubscribeFilter| SubscriptionOptions {
                qos: qos(f.qos),
                ..Default::default()
            };
            let filters = s.filters.iter().map(|f| (&*f.path, options(f))).collect();
            Packet::Subscribe(Subscribe { id: id(s.pkid), subscription_id: None, filters })
        }
        v4::Packet::SubAck(s) => {
            let reasons = s.return_codes.iter().map(|code| match *code {
                v4::SubscribeReasonCode::Success(granted) => Reason::granted(qos(granted)),
                v4::SubscribeReasonCode::Failure => Reason::UnspecifiedError,
            });
            Packet::SubAck(SubAck {
                id: id(s.pkid),
                reasons: reasons.collect(),
                reason_string: None,
            })
        }
        v4::Packet::Unsubscribe(u) => Packet::Unsubscribe(Unsubscribe {
            id: id(u.pkid),
            filters: u.topics.iter().map(String::as_str).collect(),
        }),
        v4::Packet::UnsubAck(u) => {
            Packet::UnsubAck(UnsubAck { id: id(u.pkid), reasons: vec![], reason_string: None })
        }
        v4::Packet::PingReq => Packet::PingReq,
        v4::Packet::PingResp => Packet::PingResp,
        v4::Packet::Disconnect => Packet::Disconnect(Disconnect::default()),
    }
}

/// One property of an mqttbytes packet: copied, borrowed, or as a flag.
macro_rules! get {
    ($packet:ident.$field:ident) => {
        $packet.properties.as_ref().and_then(|properties| properties.$field)
    };
    (&$packet:ident.$field:ident) => {
        $packet.properties.as_ref().and_then(|properties| properties.$field.as_deref())
    };
    ($packet:ident.$field:ident as bool) => {
        get!($packet.$field).map(|flag| flag == 1)
    };
}

macro_rules! travelling {
    ($m:ident) => {{
        let singles = [
            get!($m.payload_format_indicator as bool).map(Property::PayloadIsUtf8),
            get!(&$m.content_type).map(Property::ContentType),
            get!(&$m.response_topic).map(Property::ResponseTopic),
            get!(&$m.correlation_data).map(Property::CorrelationData),
        ];
        let users = $m
            .properties
            .iter()
            .flat_map(|p| &p.user_properties)
            .map(|(k, v)| Property::User(k, v));
        Properties::build(singles.into_iter().flatten().chain(users)).unwrap()
    }};
}

macro_rules! ack {
    ($a:ident) => {
        Ack {
            id: id($a.pkid),
            reason: reason($a.reason as u8),
            reason_string: get!(&$a.reason_string),
        }
    };
}

fn from_v5(packet: &v5::Packet) -> Packet<'_> {
    match packet {
        v5::Packet::Connect(c) => Packet::Connect(Box::new(connect_from_v5(c))),
        v5::Packet::ConnAck(c) => Packet::ConnAck(Box::new(connack_from_v5(c))),
        v5::Packet::Publish(p) => Packet::Publish(Publish {
            alias: get!(p.topic_alias),
            expiry_secs: get!(p.message_expiry_interval),
            subscription_ids: p
                .properties
                .iter()
                .flat_map(|p| &p.subscription_identifiers)
                .map(|&n| n as u32)
                .collect(),
            properties: travelling!(p),
            ..basic!(Publish p)
        }),
        v5::Packet::PubAck(a) => Packet::PubAck(ack!(a)),
        v5::Packet::PubRec(a) => Packet::PubRec(ack!(a)),
        v5::Packet::PubRel(a) => Packet::PubRel(ack!(a)),
        v5::Packet::PubComp(a) => Packet::PubComp(ack!(a)),
        v5::Packet::Subscribe(s) => Packet::Subscribe(Subscribe {
            id: id(s.pkid),
            subscription_id: get!(s.id).map(|id| id as u32),
            filters: s
                .filters
                .iter()
                .map(|filter| (&*filter.path, options_from_v5(filter)))
                .collect(),
        }),
        v5::Packet::SubAck(s) => Packet::SubAck(SubAck {
            id: id(s.pkid),
            reasons: s.return_codes.iter().map(|&code| reason(code as u8)).collect(),
            reason_string: get!(&s.reason_string),
        }),
        v5::Packet::Unsubscribe(u) => Packet::Unsubscribe(Unsubscribe {
            id: id(u.pkid),
            filters: u.filters.iter().map(String::as_str).collect(),
        }),
        v5::Packet::UnsubAck(u) => Packet::UnsubAck(UnsubAck {
            id: id(u.pkid),
            reasons: u.reasons.iter().map(|&code| reason(code as u8)).collect(),
            reason_string: get!(&u.reason_string),
        }),
        v5::Packet::PingReq => Packet::PingReq,
        v5::Packet::PingResp => Packet::PingResp,
        v5::Packet::Disconnect(d) => Packet::Disconnect(Disconnect {
            reason: reason(d.reason_code as u8),
            session_expiry_secs: get!(d.session_expiry_interval),
            server_reference: get!(&d.server_reference),
            reason_string: get!(&d.reason_string),
        }),
    }
}

fn connect_from_v5(c: &v5::Connect) -> Connect<'_> {
    Connect {
        will: c.last_will.as_ref().map(|w| Will {
            delay_secs: get!(w.delay_interval).unwrap_or(0),
            expiry_secs: get!(w.message_expiry_interval),
            properties: travelling!(w),
            ..basic!(Will w)
        }),
        session_expiry_secs: get!(c.session_expiry_interval),
        receive_maximum: get!(c.receive_maximum),
        maximum_packet_size: get!(c.max_packet_size),
        topic_alias_maximum: get!(c.topic_alias_max),
        request_response_information: get!(c.request_response_info as bool),
        request_problem_information: get!(c.request_problem_info as bool),
        auth_method: get!(&c.authentication_method),
        auth_data: get!(&c.authentication_data),
        ..basic!(Connect c, Version::V5)
    }
}

fn connack_from_v5(c: &v5::ConnAck) -> ConnAck<'_> {
    ConnAck {
        session_present: c.session_present,
        reason: reason(c.code as u8),
        session_expiry_secs: get!(c.session_expiry_interval),
        receive_maximum: get!(c.receive_max),
        maximum_qos: get!(c.max_qos).and_then(QoS::from_u8),
        retain_available: get!(c.retain_available as bool),
        maximum_packet_size: get!(c.max_packet_size),
        assigned_client_id: get!(&c.assigned_client_identifier),
        topic_alias_maximum: get!(c.topic_alias_max),
        wildcards_available: get!(c.wildcard_subscription_available as bool),
        subscription_ids_available: get!(c.subscription_identifiers_available as bool),
        shared_available: get!(c.shared_subscription_available as bool),
        server_keep_alive_secs: get!(c.server_keep_alive),
        response_information: get!(&c.response_information),
        server_reference: get!(&c.server_reference),
        auth_method: get!(&c.authentication_method),
        auth_data: get!(&c.authentication_data),
        reason_string: get!(&c.reason_string),
        broker_id: None,
    }
}

fn options_from_v5(filter: &v5::SubscribeFilter) -> SubscriptionOptions {
    let retain_handling = match filter.retain_forward_rule {
        v5::RetainForwardRule::OnEverySubscribe => RetainHandling::Always,
        v5::RetainForwardRule::OnNewSubscribe => RetainHandling::IfNew,
        v5::RetainForwardRule::Never => RetainHandling::Never,
    };
    let (no_local, retain_as_published) = (filter.nolocal, filter.preserve_retain);
    SubscriptionOptions { qos: qos(filter.qos), no_local, retain_as_published, retain_handling }
}
