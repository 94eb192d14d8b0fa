//! Keeps a dead letter that is sent again from replacing a newer retained value.
//!
//! An outgoing dead letter goes to the end of the queue, so it keeps its retain flag only if it is
//! still its topic's value. For an incoming one only the upstream knows that, so the bridge asks it
//! for its retained values again.

use keelmq_protocol::QoS;
use keelmq_storage::StoreError;
use keelmq_storage::admin::Intervention;
use keelmq_storage::bridge::Resend;
use keelmq_storage::ids::QueueKey;
use keelmq_storage::message::{Message, Parts};
use keelmq_storage::request::{Request, RetainedQuery};
use keelmq_storage::session::RetainedCursor;
use ring::digest::{Context, SHA256};

use crate::node::Node;

/// A topic that changes faster than it can be read is put right by its next update.
const MAX_CORRECTIONS: usize = 8;

/// Stands for a retained value, which may be large. A topic without one has `None`.
#[derive(PartialEq)]
pub struct Fingerprint(Option<Vec<u8>>);

impl Fingerprint {
    fn of(message: &Message) -> Self {
        let Parts { properties, payload, .. } = message.parts();
        let mut hash = Context::new(&SHA256);
        for part in [&properties.len().to_be_bytes()[..], properties, payload] {
            hash.update(part);
        }
        Self((!payload.is_empty()).then(|| hash.finish().as_ref().into()))
    }
}

/// `None` if the topic of `letter` has another value by now.
pub async fn if_current(node: &Node, letter: &Message) -> Result<Option<Fingerprint>, StoreError> {
    let value = Fingerprint::of(&read(node, letter.topic()).await?);
    Ok(Some(value).filter(|it| *it == Fingerprint::of(letter)))
}

/// An update between [`if_current`] and the resend is queued ahead of the dead letter, which would
/// overwrite it. So this queues the update again.
pub async fn correct(
    node: &Node,
    bridge: QueueKey,
    topic: &str,
    mut queued: Fingerprint,
) -> Result<(), StoreError> {
    for _ in 0..MAX_CORRECTIONS {
        let value = read(node, topic).await?;
        if std::mem::replace(&mut queued, Fingerprint::of(&value)) == queued {
            break;
        }
        let correction = Intervention::Resend(vec![Resend::Current(value)]);
        node.store.call(|reply| Request::Intervene(bridge, correction, reply)).await?;
    }
    Ok(())
}

/// The retained message of `topic`, or else one that clears it.
async fn read(node: &Node, topic: &str) -> Result<Message, StoreError> {
    node.store.call(|reply| Request::FlushRetained(None, reply)).await?;
    let mut next = Some(RetainedCursor::default());
    while let Some(cursor) = next {
        let query = Box::new(RetainedQuery {
            pattern: topic.into(),
            cursor,
            reader: None,
            skip: Default::default(),
        });
        let mut page = node.store.call(|reply| Request::ReadRetained(query, reply)).await?;
        if let Some(value) = page.messages.pop() {
            return Ok(value);
        }
        next = page.next;
    }
    Ok(Message::new(Parts {
        qos: QoS::AtLeastOnce,
        retain: true,
        expires_at: None,
        topic: topic.as_bytes(),
        publisher: &[],
        properties: &[],
        payload: &[],
    }))
}
