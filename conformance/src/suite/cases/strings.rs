//! Every kind of invalid string, in every field that holds one.

use crate::suite::Context;
use crate::suite::case::{Case, cases};
use crate::suite::tamper::{MARK, with_marked};
use crate::suite::verdict::{Verdict, same};
use crate::suite::violation::{Duty, expect_refusal, expect_rejection};
use crate::wire::Property::{ContentType, ResponseTopic};
use crate::wire::{Connect, Packet, Property, Subscribe, Unsubscribe, Will};

/// A name, the statements of MQTT 5 and of 3.1.1, and the bytes or the packet that takes them.
type Row<T> = (&'static str, &'static str, &'static str, T);
type Marked = fn(&Context) -> Packet;

const FAULTS: [Row<&[u8; 3]>; 3] = [
    ("overlong UTF-8", "1.5.4-1", "1.5.3-1", b"\xE0\x81\x81"),
    ("a surrogate", "1.5.4-1", "1.5.3-1", b"\xED\xA0\x80"),
    ("U+0000", "1.5.4-2", "1.5.3-2", b"a\0b"),
];

#[rustfmt::skip]
const FIELDS: [Row<Marked>; 10] = [
    ("a client identifier", "3.1.3-4", "3.1.3-4", |cx| cx.clean(MARK).into()),
    ("a will topic", "3.1.3-11", "3.1.3-10", |cx| cx.clean("a").will(Will::new(cx.topic(MARK), "gone")).into()),
    ("a user name", "3.1.3-12", "3.1.3-11", |cx| Connect { username: Some(MARK.into()), ..cx.clean("a") }.into()),
    ("a topic name", "3.3.2-1", "3.3.2-1", |cx| cx.message(MARK, "").id(1).into()),
    ("a filter of SUBSCRIBE", "3.8.3-1", "3.8.3-1", |cx| Subscribe::new(cx.topic(MARK), 0).id(1).into()),
    ("a filter of UNSUBSCRIBE", "3.10.3-1", "3.10.3-1", |cx| Unsubscribe::new(cx.topic(MARK)).id(1).into()),
    ("a Response Topic", "3.3.2-13", "", |cx| carrying(cx, ResponseTopic(cx.topic(MARK)))),
    ("a Content Type", "3.3.2-19", "", |cx| carrying(cx, ContentType(MARK.into()))),
    ("a user property's name", "1.5.7-1", "", |cx| carrying(cx, Property::user(MARK, "value"))),
    ("a user property's value", "1.5.7-1", "", |cx| carrying(cx, Property::user("name", MARK))),
];

pub(super) fn cases() -> Vec<Case> {
    let mut all = cases! {
        a_byte_order_mark_is_kept: "1.5.4-3", "1.5.3-3";
        rejects_a_topic_that_ends_in_a_null_character: "4.7.3-2", "4.7.3-2";
    };
    for (field, field_v5, field_v311, packet) in FIELDS {
        for (fault, fault_v5, fault_v311, bytes) in FAULTS {
            let v5 = format!("{fault_v5} {field_v5}");
            let v311 = if field_v311.is_empty() {
                String::new()
            } else {
                format!("{fault_v311} {field_v311}")
            };
            let script = async move |cx: &Context| rejects(cx, packet(cx), bytes).await;
            all.push(Case::new(format!("rejects {fault} in {field}"), &v5, &v311, script));
        }
    }
    all
}

fn carrying(cx: &Context, property: Property) -> Packet {
    cx.message("t", "").id(1).with(property).into()
}

async fn rejects(cx: &Context<'_>, marked: Packet, bytes: &[u8; 3]) -> Verdict {
    let is_first = matches!(marked, Packet::Connect(_));
    let packet = with_marked(marked, cx.version, bytes);
    if is_first {
        // A CONNACK is in order even in 3.1.1, which has codes for bad identifiers and user names.
        return expect_refusal(cx, packet, Duty::Close).await.map(drop);
    }
    expect_rejection(&mut cx.client("a").await?, packet, Duty::CloseIfNoticed).await
}

async fn rejects_a_topic_that_ends_in_a_null_character(cx: &Context<'_>) -> Verdict {
    let packet = cx.message("t\0", "").id(1).into();
    expect_rejection(&mut cx.client("a").await?, packet, Duty::CloseIfNoticed).await
}

async fn a_byte_order_mark_is_kept(cx: &Context<'_>) -> Verdict {
    let mut marked = cx.watch("\u{FEFF}t", 1).await?;
    let mut plain = cx.watch("t", 1).await?;
    let content_type = "\u{FEFF}text".to_owned();
    let (message, mut publisher) = (cx.message("\u{FEFF}t", "marked"), cx.client("pub").await?);
    cx.preflight.admit(&message.clone().into())?;
    // Some clients fail on it in a property. A broker may refuse such a message, but not change it.
    let is_taken =
        publisher.try_publish(message.clone().with(ContentType(content_type.clone()))).await?
            < 0x80;
    if !is_taken {
        publisher.publish(message).await?;
    }
    publisher.leave().await?;
    let message = marked.expect("marked").await?;
    same("the topic", message.topic, cx.topic("\u{FEFF}t"))?;
    same(
        "the Content Type",
        message.properties.content_type(),
        (cx.is_v5() && is_taken).then_some(content_type),
    )?;
    plain.expect_nothing().await
}
