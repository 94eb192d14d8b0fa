//! Valid packets of every type, each holding only what its version can say.

use keelmq_protocol::*;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use crate::wire;

/// Long enough to take a length of two bytes.
const LONG: &str = match str::from_utf8(&[b'x'; 200]) {
    Ok(text) => text,
    Err(_) => unreachable!(),
};

pub fn version_and_packet() -> impl Strategy<Value = (Version, Packet<'static>)> {
    let of = |version| packet(version).prop_map(move |packet| (version, packet));
    prop_oneof![1 => of(Version::V31), 2 => of(Version::V311), 5 => of(Version::V5)]
}

fn packet(version: Version) -> BoxedStrategy<Packet<'static>> {
    let v5 = version == Version::V5;
    let (published, released) = ("00 10 80 83 87 90 91 97 99", "00 92");
    prop_oneof![
        3 => connect(version).prop_map(|connect| Packet::Connect(Box::new(connect))),
        3 => connack(version).prop_map(|connack| Packet::ConnAck(Box::new(connack))),
        4 => publish(v5).prop_map(Packet::Publish),
        1 => ack(v5, published).prop_map(Packet::PubAck),
        1 => ack(v5, published).prop_map(Packet::PubRec),
        1 => ack(v5, released).prop_map(Packet::PubRel),
        1 => ack(v5, released).prop_map(Packet::PubComp),
        2 => subscribe(v5).prop_map(Packet::Subscribe),
        1 => suback(v5).prop_map(Packet::SubAck),
        1 => (id(), vec(filter(), 1..4)).prop_map(|(id, filters)| Packet::Unsubscribe(Unsubscribe { id, filters })),
        1 => unsuback(v5).prop_map(Packet::UnsubAck),
        1 => select(vec![Packet::PingReq, Packet::PingResp]),
        2 => only(v5, disconnect()).prop_map(Packet::Disconnect),
        1 => auth().prop_map(move |auth| if v5 { Packet::Auth(auth) } else { Packet::PingReq }),
    ]
    .boxed()
}

/// Values of `strategy` if `condition` holds, and else the default.
fn only<S: Strategy<Value: Default>>(
    condition: bool,
    strategy: S,
) -> impl Strategy<Value = S::Value> {
    strategy.prop_map(move |value| if condition { value } else { Default::default() })
}

fn property<S: Strategy>(v5: bool, strategy: S) -> impl Strategy<Value = Option<S::Value>> {
    only(v5, option::of(strategy))
}

fn text() -> impl Strategy<Value = &'static str> {
    select(&["", "a", "two words", "\u{feff}é温𪛔", "+/#", LONG])
}

fn topic() -> impl Strategy<Value = &'static str> {
    select(&["a", "/", "$SYS/x", "site/7/küche", LONG])
}

fn filter() -> impl Strategy<Value = &'static str> {
    select(&["a", "#", "+/é/#", LONG])
}

fn binary() -> impl Strategy<Value = &'static [u8]> {
    select(vec![&b""[..], b"text", b"\0", b"\xff\0\x80", LONG.as_bytes()])
}

fn id() -> impl Strategy<Value = PacketId> {
    (1..=u16::MAX).prop_map(|id| PacketId::new(id).unwrap())
}

fn qos() -> impl Strategy<Value = QoS> {
    select(&[QoS::AtMostOnce, QoS::AtLeastOnce, QoS::ExactlyOnce])
}

fn subscription_id() -> impl Strategy<Value = u32> {
    select(&[1, 127, 128, 16_383, 16_384, 2_097_151, 2_097_152, 268_435_455])
}

fn reason(codes: &str) -> impl Strategy<Value = Reason> + use<> {
    select(wire(codes)).prop_map(|code| Reason::from_code(code).unwrap())
}

fn properties() -> impl Strategy<Value = Properties<'static>> {
    let singles = [
        option::of(any::<bool>().prop_map(Property::PayloadIsUtf8)).boxed(),
        option::of(text().prop_map(Property::ContentType)).boxed(),
        option::of(topic().prop_map(Property::ResponseTopic)).boxed(),
        option::of(binary().prop_map(Property::CorrelationData)).boxed(),
    ];
    let users = vec((text(), text()).prop_map(|(name, value)| Property::User(name, value)), 0..3);
    (singles, users)
        .prop_map(|(singles, users)| singles.into_iter().flatten().chain(users).collect::<Vec<_>>())
        .prop_shuffle()
        .prop_map(|properties| Properties::build(properties).unwrap())
}

prop_compose! {
    fn will(v5: bool)(
        topic in topic(), payload in binary(), qos in qos(), retain in any::<bool>(),
        delay_secs in only(v5, select(&[0, 1, u32::MAX])),
        expiry_secs in property(v5, any::<u32>()),
        properties in only(v5, properties()),
    ) -> Will<'static> {
        Will { topic, payload, qos, retain, delay_secs, expiry_secs, properties }
    }
}

prop_compose! {
    fn connect(version: Version)(
        (bridge, clean_start, keep_alive_secs) in (prop::bool::weighted(0.1), any::<bool>(), any::<u16>()),
        client_id in topic(),
        will in option::of(will(version == Version::V5)),
        (username, password) in (option::of(text()), option::of(binary())),
        (session_expiry_secs, receive_maximum, maximum_packet_size, topic_alias_maximum) in only(
            version == Version::V5,
            (any::<Option<u32>>(), option::of(1..=u16::MAX), option::of(1..=u32::MAX), any::<Option<u16>>()),
        ),
        (request_response_information, request_problem_information) in only(
            version == Version::V5,
            any::<(Option<bool>, Option<bool>)>(),
        ),
        auth in property(version == Version::V5, (text(), option::of(binary()))),
    ) -> Connect<'static> {
        let v5 = version == Version::V5;
        Connect {
            version, clean_start, keep_alive_secs, client_id, will, username,
            bridge: bridge && !v5,
            password: password.filter(|_| v5 || username.is_some()),
            session_expiry_secs, receive_maximum, maximum_packet_size, topic_alias_maximum,
            request_response_information, request_problem_information,
            auth_method: auth.map(|(method, _)| method),
            auth_data: auth.and_then(|(_, data)| data),
            broker_id: None,
        }
    }
}

prop_compose! {
    fn connack_properties()(
        (session_expiry_secs, topic_alias_maximum, server_keep_alive_secs)
            in any::<(Option<u32>, Option<u16>, Option<u16>)>(),
        (receive_maximum, maximum_packet_size) in (option::of(1..=u16::MAX), option::of(1..=u32::MAX)),
        maximum_qos in option::of(select(&[QoS::AtMostOnce, QoS::AtLeastOnce])),
        [retain_available, wildcards_available, subscription_ids_available, shared_available]
            in any::<[Option<bool>; 4]>(),
        [assigned_client_id, response_information, server_reference, auth_method, reason_string]
            in prop::array::uniform5(option::of(text())),
        auth_data in option::of(binary()),
    ) -> ConnAck<'static> {
        ConnAck {
            session_present: false, reason: Reason::Success,
            session_expiry_secs, topic_alias_maximum, server_keep_alive_secs, receive_maximum, maximum_packet_size,
            maximum_qos, retain_available, wildcards_available, subscription_ids_available, shared_available,
            assigned_client_id, response_information, server_reference, auth_method, reason_string, auth_data,
            broker_id: None,
        }
    }
}

fn connack(version: Version) -> impl Strategy<Value = ConnAck<'static>> {
    let refusals = match version {
        Version::V5 => "80 81 82 83 84 85 86 87 88 89 8a 8c 90 95 97 99 9a 9b 9c 9d 9f",
        _ => "84 85 86 87 88",
    };
    let verdict = prop_oneof![
        (only(version != Version::V31, any::<bool>()), Just(Reason::Success)),
        (Just(false), reason(refusals))
    ];
    (verdict, property(version == Version::V5, connack_properties())).prop_map(
        |((session_present, reason), rest)| ConnAck {
            session_present,
            reason,
            ..rest.unwrap_or_default()
        },
    )
}

prop_compose! {
    fn publish(v5: bool)(
        [dup, retain, by_alias] in any::<[bool; 3]>(),
        qos in qos(), id in id(), topic in topic(), payload in binary(),
        alias in property(v5, 1..=u16::MAX),
        expiry_secs in property(v5, any::<u32>()),
        ids in only(v5, vec(subscription_id(), 0..4)),
        properties in property(v5, properties()),
    ) -> Publish<'static> {
        let id = (qos != QoS::AtMostOnce).then_some(id);
        Publish {
            qos, retain, id, alias, expiry_secs, payload,
            dup: dup && id.is_some(),
            topic: if by_alias && alias.is_some() { "" } else { topic },
            subscription_ids: ids.into(),
            properties: properties.unwrap_or_default(),
        }
    }
}

fn ack(v5: bool, codes: &str) -> impl Strategy<Value = Ack<'static>> + use<> {
    (id(), only(v5, reason(codes)), property(v5, text()))
        .prop_map(|(id, reason, reason_string)| Ack { id, reason, reason_string })
}

prop_compose! {
    fn options(v5: bool)(
        qos in qos(),
        (no_local, retain_as_published) in only(v5, any::<(bool, bool)>()),
        retain_handling in only(v5, select(&[RetainHandling::Always, RetainHandling::IfNew, RetainHandling::Never])),
    ) -> SubscriptionOptions {
        SubscriptionOptions { qos, no_local, retain_as_published, retain_handling }
    }
}

fn subscribe(v5: bool) -> impl Strategy<Value = Subscribe<'static>> {
    (id(), property(v5, subscription_id()), vec((filter(), options(v5)), 1..4))
        .prop_map(|(id, subscription_id, filters)| Subscribe { id, subscription_id, filters })
}

fn suback(v5: bool) -> impl Strategy<Value = SubAck<'static>> {
    let codes = if v5 { "00 01 02 80 83 87 8f 91 97 9e a1 a2" } else { "00 01 02 80" };
    (id(), vec(reason(codes), 1..4), property(v5, text()))
        .prop_map(|(id, reasons, reason_string)| SubAck { id, reasons, reason_string })
}

fn unsuback(v5: bool) -> impl Strategy<Value = UnsubAck<'static>> {
    (id(), only(v5, vec(reason("00 11 80 83 87 8f 91"), 1..4)), property(v5, text()))
        .prop_map(|(id, reasons, reason_string)| UnsubAck { id, reasons, reason_string })
}

prop_compose! {
    fn disconnect()(
        reason in reason("00 04 80 81 82 83 87 89 8b 8d 8e 8f 90 93 94 95 96 97 98 99 9a 9b 9c 9d 9e 9f a0 a1 a2"),
        session_expiry_secs in any::<Option<u32>>(),
        server_reference in option::of(text()),
        reason_string in option::of(text()),
    ) -> Disconnect<'static> {
        Disconnect { reason, session_expiry_secs, server_reference, reason_string }
    }
}

fn auth() -> impl Strategy<Value = Auth<'static>> {
    (reason("00 18 19"), text(), option::of(binary()), option::of(text())).prop_map(
        |(reason, method, data, reason_string)| Auth {
            reason,
            method: Some(method),
            data,
            reason_string,
        },
    )
}
