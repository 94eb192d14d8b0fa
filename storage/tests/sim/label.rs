//! Messages that say where they came from.

use keelmq_protocol::QoS;
use keelmq_storage::message::{Message, Parts};
use keelmq_storage::time::Timestamp;

/// Names one copy of a message. One client's labels sort in the order it must be applied in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label {
    pub connection: usize,
    /// The index in the history's publishes.
    pub copy: usize,
    /// The same for a resend.
    pub message: usize,
}

impl Label {
    /// A will comes after all that its connection published.
    pub fn will(connection: usize) -> Self {
        Self { connection, copy: usize::MAX, message: usize::MAX - connection }
    }

    pub fn is_will(self) -> bool {
        self.copy == usize::MAX
    }

    pub fn of(message: &Message) -> Self {
        let words = message.parts().properties.as_chunks().0;
        let [connection, copy, message] = [0, 1, 2].map(|at| usize::from_le_bytes(words[at]));
        Self { connection, copy, message }
    }

    /// Without the properties that the broker has added after the label.
    pub fn as_published(message: &Message) -> Parts<'_> {
        let parts = message.parts();
        Parts { properties: &parts.properties[..size_of::<Self>()], ..parts }
    }
}

/// What a client means to publish.
#[derive(Clone, Debug)]
pub struct Draft {
    pub id: usize,
    pub topic: String,
    pub qos: QoS,
    pub retain: bool,
    pub expiry_secs: Option<u32>,
    pub payload_len: usize,
}

impl Draft {
    pub fn message(&self, label: Label, publisher: &str, now: Timestamp) -> Message {
        let words = [label.connection, label.copy, label.message].map(usize::to_le_bytes);
        Message::new(Parts {
            qos: self.qos,
            retain: self.retain,
            expires_at: self.expiry_secs.map(|secs| now.after_secs(secs)),
            topic: self.topic.as_bytes(),
            publisher: publisher.as_bytes(),
            properties: words.as_flattened(),
            payload: &vec![self.id as u8; self.payload_len],
        })
    }
}
