//! Packets that must end an accepted connection.

use crate::suite::Context;
use crate::suite::case::Case;
use crate::suite::tamper::{with_body, with_first_byte};
use crate::suite::violation::{Duty, expect_rejection};
use crate::wire::Property::*;
use crate::wire::{
    Ack, Packet, Property, Publish, Reason, Subscribe, Unsubscribe, frame, prefixed,
};

/// A name, the statements of MQTT 5 and of 3.1.1, and the packet.
type Row = (&'static str, &'static str, &'static str, fn(&Context) -> Packet);

/// MQTT 5 obliges a server to check for these.
#[rustfmt::skip]
const CHECKED: &[Row] = &[
    ("a second CONNECT", "3.1.0-2 4.13.1-1", "3.1.0-2", |cx| cx.clean("a").into()),
    ("PUBREL with flags 0000", "3.6.1-1", "3.6.1-1 2.2.2-2", |_| frame(0x60, &[0, 1]).into()),
    ("SUBSCRIBE with flags 0000", "3.8.1-1", "3.8.1-1 2.2.2-2", |cx| with_first_byte(subscribe(cx, 0), cx.version, 0x80)),
    ("UNSUBSCRIBE with flags 0000", "3.10.1-1", "3.10.1-1 2.2.2-2", |cx| with_first_byte(unsubscribe(cx), cx.version, 0xA0)),
    ("AUTH with flags 0001", "3.15.1-1", "", |_| frame(0xF1, &[]).into()),
    ("SUBSCRIBE with reserved option bits", "3.8.3-5", "3.8.3-4", |cx| subscribe(cx, 0x40).into()),
];

#[rustfmt::skip]
const FORBIDDEN: &[Row] = &[
    ("packet type 0", "4.13.1-1", "4.8.0-1", |_| frame(0x00, &[]).into()),
    ("packet type 15", "", "4.8.0-1", |_| frame(0xF0, &[]).into()),
    ("a remaining length of five bytes", "4.13.1-1", "4.8.0-1", |_| vec![0x30, 0x80, 0x80, 0x80, 0x80, 0x01].into()),
    ("a padded remaining length", "1.5.5-1", "", |_| vec![0xC0, 0x80, 0x00].into()),
    ("PINGREQ with flags 0001", "2.1.3-1", "2.2.2-1 2.2.2-2", |_| frame(0xC1, &[]).into()),
    ("PUBACK with flags 0010", "2.1.3-1", "2.2.2-1 2.2.2-2", |_| frame(0x42, &[0, 1]).into()),
    ("PINGREQ with a body", "4.13.1-1", "4.8.0-1", |_| frame(0xC0, &[0]).into()),
    ("PUBACK with half an identifier", "4.13.1-1", "4.8.0-1", |_| frame(0x40, &[1]).into()),
    ("PUBACK with an undefined reason code", "3.4.2-1", "", |_| Packet::Puback(Ack::new(1).reason(0x7F))),
    ("PUBREL with an undefined reason code", "3.6.2-1", "", |_| Packet::Pubrel(Ack::new(1).reason(0x7F))),
    ("AUTH without an authentication method", "4.12.0-7", "", |_| Packet::Auth(Reason::new(0x19))),

    ("PUBLISH with QoS 3", "3.3.1-4", "3.3.1-4", |cx| publish(cx).qos(3).into()),
    ("PUBLISH with QoS 0 and DUP", "3.3.1-2", "3.3.1-2", |cx| publish(cx).qos(0).dup().into()),
    ("PUBLISH with identifier 0", "2.2.1-3", "2.3.1-1", |cx| publish(cx).id(0).into()),
    ("PUBLISH with + in its topic", "3.3.2-2 4.7.0-1", "3.3.2-2 4.7.1-1", |cx| cx.message("+", "").id(1).into()),
    ("PUBLISH with # in its topic", "3.3.2-2 4.7.0-1", "3.3.2-2 4.7.1-1", |cx| cx.message("#", "").id(1).into()),
    ("PUBLISH with an empty topic", "4.7.3-1", "4.7.3-1", |_| Publish::new("", "").qos(1).id(1).into()),
    ("PUBLISH that ends inside its topic", "3.3.2-1", "3.3.2-1", |cx| with_body(publish(cx), cx.version, |body| body.truncate(5))),
    ("PUBLISH without a property length", "2.2.2-1", "", |cx| frame(0x30, &prefixed(cx.topic("t"))).into()),
    ("PUBLISH with an unknown property", "4.13.1-1", "", |cx| publish(cx).with(Raw(vec![0x7F, 0])).into()),
    ("PUBLISH with a property of CONNECT", "4.13.1-1", "", |cx| publish(cx).with(SessionExpiry(1)).into()),
    ("PUBLISH with a repeated property", "4.13.1-1", "", |cx| publish(cx).with(content_type()).with(content_type()).into()),
    ("PUBLISH with a subscription identifier", "3.3.4-6", "", |cx| publish(cx).with(SubscriptionId(1)).into()),
    ("PUBLISH with a wildcard in its Response Topic", "3.3.2-14", "", |cx| publish(cx).with(ResponseTopic(cx.topic("#"))).into()),
    ("PUBLISH with topic alias 0", "3.3.2-8", "", |cx| publish(cx).with(TopicAlias(0)).into()),

    ("SUBSCRIBE with identifier 0", "2.2.1-3", "2.3.1-1", |cx| subscribe(cx, 0).id(0).into()),
    ("SUBSCRIBE without a filter", "3.8.3-2", "3.8.3-3", |_| Subscribe::default().id(1).into()),
    ("SUBSCRIBE with QoS 3", "4.13.1-1", "3.8.3-4", |cx| subscribe(cx, 3).into()),
    ("SUBSCRIBE with options of MQTT 5", "", "3.8.3-4", |cx| subscribe(cx, Subscribe::NO_LOCAL).into()),
    ("SUBSCRIBE with Retain Handling 3", "4.13.1-1", "", |cx| subscribe(cx, 0x30).into()),
    ("SUBSCRIBE with subscription identifier 0", "4.13.1-1", "", |cx| subscribe(cx, 0).with(SubscriptionId(0)).into()),
    ("SUBSCRIBE to an empty filter", "4.7.3-1", "4.7.3-1", |_| filter("")),
    ("SUBSCRIBE with # before the end", "4.7.1-1", "4.7.1-2", |cx| filter(cx.topic("#/a"))),
    ("SUBSCRIBE with # inside a level", "4.7.1-1", "4.7.1-2", |cx| filter(cx.topic("a#"))),
    ("SUBSCRIBE with + inside a level", "4.7.1-2", "4.7.1-3", |cx| filter(cx.topic("a+/b"))),
    ("SUBSCRIBE with an empty share name", "4.8.2-1", "", |cx| filter(format!("$share//{}", cx.topic("t")))),
    ("SUBSCRIBE with a wildcard as share name", "4.8.2-2", "", |cx| filter(format!("$share/+/{}", cx.topic("t")))),
    ("SUBSCRIBE to a share without a filter", "4.8.2-2", "", |cx| filter(format!("$share/{}", cx.unique))),
    ("SUBSCRIBE to a share with No Local", "3.8.3-4", "", |cx| Subscribe::new(format!("$share/g/{}", cx.topic("t")), Subscribe::NO_LOCAL).id(1).into()),

    ("UNSUBSCRIBE with identifier 0", "2.2.1-3", "2.3.1-1", |cx| unsubscribe(cx).id(0).into()),
    ("UNSUBSCRIBE without a filter", "3.10.3-2", "3.10.3-2", |_| Unsubscribe::default().id(1).into()),
];

pub(super) fn cases() -> Vec<Case> {
    let case = |&(name, v5, v311, packet): &Row, duty| {
        Case::new(format!("rejects {name}"), v5, v311, async move |cx: &Context| {
            expect_rejection(&mut cx.client("a").await?, packet(cx), duty).await
        })
    };
    let checked = CHECKED.iter().map(|row| case(row, Duty::Close));
    checked.chain(FORBIDDEN.iter().map(|row| case(row, Duty::CloseIfNoticed))).collect()
}

fn publish(cx: &Context) -> Publish {
    cx.message("t", "invalid").id(1)
}

fn subscribe(cx: &Context, options: u8) -> Subscribe {
    Subscribe::new(cx.topic("t"), options).id(1)
}

fn unsubscribe(cx: &Context) -> Unsubscribe {
    Unsubscribe::new(cx.topic("t")).id(1)
}

fn filter(filter: impl Into<String>) -> Packet {
    Subscribe::new(filter, 0).id(1).into()
}

fn content_type() -> Property {
    ContentType("text/plain".into())
}
