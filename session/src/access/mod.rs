//! Which topics a client may publish to and read. The rules themselves come from the broker.

use keelmq_protocol::{Access, matches};
use keelmq_storage::identity::{Identity, Principal};

/// A longer topic is not remembered, which bounds what a connection holds.
const MAX_REMEMBERED_BYTES: usize = 256;

/// The access rules of one config. A reload replaces them whole.
pub trait AccessControl: Send + Sync {
    /// Whether any client can have a user name.
    fn has_users(&self) -> bool;

    /// Whether any client can lack the right to a topic.
    fn restricts_topics(&self) -> bool;

    /// The rules for one connection, or `None` if it may use every topic.
    fn rules(&self, principal: &Principal) -> Option<Box<dyn TopicRules>>;

    /// Judges a session by its stored identity, as its [`Self::rules`] would.
    fn allows(&self, client_id: &str, identity: &Identity, access: Access, topic: &str) -> bool;
}

/// The rules that apply to one client.
pub trait TopicRules {
    fn allow(&self, access: Access, topic: &str) -> bool;

    /// Whether a subscription to `pattern` could receive anything.
    fn allow_some_of(&self, pattern: &str) -> bool;
}

/// A connection's rules, with a cache in front of them.
pub(crate) struct Rights {
    rules: Box<dyn TopicRules>,
    /// For each access, the topic that was last allowed. A device mostly keeps to one.
    last: [Vec<u8>; 2],
}

impl Rights {
    /// `None` if the client may use every topic.
    pub(crate) fn of(principal: &Principal, access: &dyn AccessControl) -> Option<Box<Self>> {
        access.rules(principal).map(|rules| Box::new(Self { rules, last: Default::default() }))
    }

    /// `topic` is valid, and so is not empty.
    #[inline]
    pub(crate) fn allow(&mut self, access: Access, topic: &[u8]) -> bool {
        self.last[access as usize] == topic || self.judge(access, topic)
    }

    pub(crate) fn allow_some_of(&self, pattern: &str) -> bool {
        self.rules.allow_some_of(pattern)
    }

    #[inline(never)]
    fn judge(&mut self, access: Access, bytes: &[u8]) -> bool {
        let is_allowed = str::from_utf8(bytes).is_ok_and(|topic| self.rules.allow(access, topic));
        if is_allowed && bytes.len() <= MAX_REMEMBERED_BYTES {
            bytes.clone_into(&mut self.last[access as usize]);
        }
        is_allowed
    }
}

/// Only the broker publishes under `$SYS`. The exception is the topic on which a Mosquitto bridge
/// reports its state.
#[inline]
pub fn is_reserved(topic: &str) -> bool {
    topic.starts_with("$SYS")
        && matches("$SYS/#", topic)
        && !matches("$SYS/broker/connection/+/state", topic)
}
