//! The properties that travel with a message, by each way that it can take.

use crate::suite::Context;
use crate::suite::case::Case;
use crate::suite::verdict::{Verdict, same};
use crate::wire::Property::{ContentType, CorrelationData, PayloadFormat, ResponseTopic};
use crate::wire::{Property, Publish};

/// A name, the statements of MQTT 5, and properties of one kind.
type Row = (&'static str, &'static str, fn(&Context) -> Vec<Property>);

#[rustfmt::skip]
const FORWARDED: [Row; 5] = [
    ("the Payload Format Indicator", "3.3.2-4", |_| vec![PayloadFormat(1)]),
    ("the Response Topic", "3.3.2-15", |cx| vec![ResponseTopic(cx.topic("reply"))]),
    ("Correlation Data", "3.3.2-16", |_| vec![CorrelationData(vec![0x00, 0xFF, 0xC0])]),
    ("the Content Type", "3.3.2-20", |_| vec![ContentType("text/plain; charset=ütf-8".into())]),
    ("user properties", "3.3.2-17 3.3.2-18", |_| USER.map(|(name, value)| Property::user(name, value)).into()),
];

/// Unsorted, with repeats: a map would lose something.
const USER: [(&str, &str); 5] = [("z", "1"), ("a", "2"), ("z", "0"), ("a", "2"), ("m", "")];

#[derive(Clone, Copy)]
enum Way {
    Live,
    Queued,
    Retained,
}

pub(super) fn cases() -> Vec<Case> {
    let mut all = Vec::new();
    for (name, v5, properties) in FORWARDED {
        for (kind, way) in
            [("live", Way::Live), ("queued", Way::Queued), ("retained", Way::Retained)]
        {
            let script = async move |cx: &Context| forwards(cx, properties(cx), way).await;
            all.push(Case::new(format!("a {kind} message keeps {name}"), v5, "", script));
        }
    }
    all
}

async fn forwards(cx: &Context<'_>, sent: Vec<Property>, way: Way) -> Verdict {
    let message = sent.iter().cloned().fold(cx.message("t", "hello"), Publish::with);
    let mut watcher = match way {
        Way::Live => {
            let watcher = cx.watch("t", 1).await?;
            cx.publish([message]).await?;
            watcher
        }
        Way::Queued => {
            cx.subscriber(cx.lasting("a"), "t", 1).await?.leave().await?;
            cx.publish([message]).await?;
            cx.resume("a").await?
        }
        Way::Retained => {
            cx.publish_settled([message.retain()]).await?;
            cx.watch("t", 1).await?
        }
    };
    // The broker may add properties of its own.
    let mut found = watcher.expect("hello").await?.properties.0;
    found.retain(|property| sent.contains(property));
    same("the properties", found, sent)
}
