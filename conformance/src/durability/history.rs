//! What publishers were told and what subscribers got.

use std::collections::BTreeMap;

use serde::Serialize;

/// All that the clients of one run saw. Every subscriber must receive every acknowledged message.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub publishers: Vec<Published>,
    pub subscribers: Vec<Received>,
    /// A client id for each CONNACK that denied a session which the broker had confirmed.
    pub lost_sessions: Vec<String>,
    /// What the broker held as retained at the end, by topic.
    pub retained: BTreeMap<String, MessageId>,
}

/// One publisher's side.
#[derive(Clone, Debug, Default)]
pub struct Published {
    pub qos: u8,
    /// For each message in publish order, whether a PUBACK or PUBREC reported success.
    pub acknowledged: Vec<bool>,
    /// The sequence number of the last acknowledged retained message, by topic.
    pub retained: BTreeMap<String, usize>,
}

/// One subscriber's side.
#[derive(Clone, Debug, Default)]
pub struct Received {
    pub client_id: String,
    /// What a correct client would hand to its application, in order of arrival.
    pub deliveries: Vec<MessageId>,
    /// Deliveries whose payload no publisher wrote.
    pub corrupt: usize,
}

/// Indexes into [`History::publishers`] and that publisher's [`Published::acknowledged`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct MessageId {
    pub publisher: usize,
    pub sequence: usize,
}

impl MessageId {
    pub(crate) const PAYLOAD_BYTES: usize = 64;

    /// The id as text, repeated, so that damage anywhere in the payload shows.
    pub(crate) fn payload(self) -> Vec<u8> {
        let id = format!("{}:{} ", self.publisher, self.sequence);
        id.bytes().cycle().take(Self::PAYLOAD_BYTES).collect()
    }

    pub(crate) fn from_payload(payload: &[u8]) -> Option<Self> {
        let (id, _) = str::from_utf8(payload).ok()?.split_once(' ')?;
        let (publisher, sequence) = id.split_once(':')?;
        let id = Self { publisher: publisher.parse().ok()?, sequence: sequence.parse().ok()? };
        (id.payload() == payload).then_some(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_to_any_byte_of_a_payload_shows() {
        let id = MessageId { publisher: 3, sequence: 1041 };
        assert_eq!(MessageId::from_payload(&id.payload()), Some(id));
        assert_eq!(MessageId::from_payload(&id.payload()[..63]), None);
        for at in 0..MessageId::PAYLOAD_BYTES {
            let mut payload = id.payload();
            payload[at] ^= 1;
            assert_eq!(MessageId::from_payload(&payload), None, "byte {at}");
        }
    }
}
