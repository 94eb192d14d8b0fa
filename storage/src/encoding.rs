//! The form in which values are stored in a log and sent to other nodes: [postcard], with each large
//! message kept beside the bytes rather than in them.
//!
//! So a message is not copied when it goes into a batch, an entry, a segment and a frame, and the
//! journal and the links can tell that they have it already. Serde has no way to pass state to a
//! field, so the value that is being encoded or decoded is found through a thread-local.

use std::cell::RefCell;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::format::encode_into;
use crate::message::Message;

const MAX_RESERVED_VALUES: usize = 4096;

/// A run of encoded values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Encoded {
    #[serde(deserialize_with = "slice_of_source")]
    pub bytes: Bytes,
    /// The large messages, in order. In `bytes` each is an empty string.
    pub bodies: Vec<Message>,
}

/// Makes an [`Encoded`].
#[derive(Default)]
pub struct Encoder {
    bytes: Vec<u8>,
    bodies: Vec<Message>,
    body_bytes: usize,
}

thread_local! {
    /// The bodies of the [`Encoder`] that is at work.
    static DETACHED: RefCell<Option<Vec<Message>>> = const { RefCell::new(None) };
    /// What is being decoded, with the bodies that are left, the next one last.
    static SOURCE: RefCell<Option<Encoded>> = const { RefCell::new(None) };
}

impl Encoded {
    /// Roughly the memory that it takes.
    pub fn weight(&self) -> usize {
        self.bytes.len() + self.bodies.iter().map(Message::share_of_memory).sum::<usize>()
    }

    /// All the values, or none if any cannot be decoded.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<Vec<T>, postcard::Error> {
        self.decode_part(&self.bytes)
    }

    /// The same for `part`, which is the end of its bytes and refers to all its bodies.
    pub fn decode_part<T: DeserializeOwned>(
        &self,
        mut part: &[u8],
    ) -> Result<Vec<T>, postcard::Error> {
        let bodies = self.bodies.iter().rev().cloned().collect();
        let outer = SOURCE.replace(Some(Self { bytes: self.bytes.clone(), bodies }));
        let (mut values, len) = (Vec::new(), part.len());
        let mut decode = || {
            while !part.is_empty() {
                let value;
                (value, part) = postcard::take_from_bytes(part)?;
                values.push(value);
                if values.len() == values.capacity() {
                    // Those that follow are likely to be as long as those so far.
                    let more = values.len() * part.len() / (len - part.len());
                    values.reserve(more.min(MAX_RESERVED_VALUES));
                }
            }
            Ok(())
        };
        let decoded = decode();
        SOURCE.set(outer);
        decoded.map(|()| values)
    }
}

impl From<Vec<u8>> for Encoded {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes: bytes.into(), bodies: Vec::new() }
    }
}

impl Encoder {
    /// Starts with `bytes`, which hold no large message.
    pub fn after(bytes: Vec<u8>) -> Self {
        Self { bytes, ..Self::default() }
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve(bytes);
    }

    #[inline]
    pub fn push(&mut self, value: &impl Serialize) {
        self.push_all([value]);
    }

    #[inline]
    pub fn push_all(&mut self, values: impl IntoIterator<Item: Serialize>) {
        let before = self.bodies.len();
        let outer = DETACHED.replace(Some(std::mem::take(&mut self.bodies)));
        values.into_iter().for_each(|value| encode_into(&value, &mut self.bytes));
        self.bodies = DETACHED.replace(outer).unwrap_or_default();
        self.count_bodies_from(before);
    }

    /// Appends the values of `encoded`.
    pub fn extend(&mut self, encoded: &Encoded) {
        self.bytes.extend_from_slice(&encoded.bytes);
        self.bodies.extend_from_slice(&encoded.bodies);
        self.count_bodies_from(self.bodies.len() - encoded.bodies.len());
    }

    /// As [`Encoded::weight`].
    pub fn weight(&self) -> usize {
        self.bytes.len() + self.body_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Leaves the encoder empty.
    pub fn finish(&mut self) -> Encoded {
        let Self { bytes, bodies, .. } = std::mem::take(self);
        Encoded { bytes: bytes.into(), bodies }
    }

    #[inline]
    fn count_bodies_from(&mut self, first: usize) {
        self.body_bytes += self.bodies[first..].iter().map(Message::share_of_memory).sum::<usize>();
    }
}

impl Serialize for Message {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let detach = |bodies: &mut Option<Vec<Message>>| {
            bodies.as_mut().map(|bodies| bodies.push(self.clone())).is_some()
        };
        let is_detached = self.is_large() && DETACHED.with_borrow_mut(detach);
        serializer.serialize_bytes(if is_detached { &[] } else { self.as_stored() })
    }
}

impl<'de> Deserialize<'de> for Message {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let message = match <&[u8]>::deserialize(deserializer)? {
            [] => SOURCE.with_borrow_mut(|source| source.as_mut()?.bodies.pop()),
            stored => Self::from_stored(stored),
        };
        message.ok_or_else(|| serde::de::Error::custom("not a message"))
    }
}

/// Bytes within an [`Encoded`] are sliced out of it, and not copied.
fn slice_of_source<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
    let part = <&[u8]>::deserialize(deserializer)?;
    Ok(SOURCE.with_borrow(|source| match source {
        Some(source) => source.bytes.slice_ref(part),
        None => Bytes::copy_from_slice(part),
    }))
}

#[cfg(test)]
mod tests {
    use keelmq_protocol::QoS;

    use super::*;
    use crate::message::Parts;

    fn message(payload: &[u8]) -> Message {
        let (qos, topic, publisher, properties) = (QoS::AtMostOnce, b"t", b"", b"");
        let (retain, expires_at) = (false, None);
        Message::new(Parts { qos, retain, expires_at, topic, publisher, properties, payload })
    }

    #[test]
    fn large_messages_pass_through_nested_values_without_a_copy() {
        let messages = [message(&[1; 9000]), message(b"small"), message(&[2; 600])];
        let (mut inner, mut outer) = (Encoder::default(), Encoder::default());
        inner.push_all(&messages);
        outer.push(&(messages[2].clone(), inner.finish()));
        let frame = outer.finish();
        assert!(frame.bytes.len() < 40 && frame.weight() > 10_000);

        let (first, nested) = frame.decode::<(Message, Encoded)>().unwrap().remove(0);
        assert!(frame.bytes.as_ptr_range().contains(&nested.bytes.as_ptr()));
        let decoded = nested.decode::<Message>().unwrap();
        assert_eq!(decoded, messages);
        assert_eq!(decoded[0].address(), messages[0].address());
        assert_eq!(first.address(), messages[2].address());
    }

    #[test]
    fn a_value_without_its_body_is_refused() {
        let mut encoder = Encoder::default();
        encoder.push_all([message(b"small"), message(&[1; 600])]);
        let cut = Encoded { bodies: Vec::new(), ..encoder.finish() };
        assert!(cut.decode::<Message>().is_err());
    }
}
