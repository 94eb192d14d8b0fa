//! What one bridge is to do: its config, with the files that it names already read.

use std::sync::Arc;
use std::time::Duration;

use keelmq_protocol::{Lift, QoS, SubscriptionOptions, Terms, Version, validate_topic};
use keelmq_storage::identity::{Identity, Principal, Scope};
use keelmq_storage::message::{Message, Parts};
use keelmq_storage::policy::Quota;

use super::topics::TopicMap;

/// A bridge's session has this and its name as client id. No client may use such an id.
pub const SESSION_PREFIX: &str = "$bridge/";

const MAX_ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// A field without a comment is the key of that name in `[[bridges]]`.
#[derive(PartialEq)]
pub struct Plan {
    pub name: String,
    /// As they are shown, in the order in which they are tried. There is at least one.
    pub urls: Vec<String>,
    pub outgoing: TopicMap,
    pub incoming: TopicMap,
    pub client_id: Option<String>,
    pub username: Option<String>,
    pub password: Option<String>,
    pub protocol_version: Option<Version>,
    pub clean_session: Option<bool>,
    pub forward_retain: bool,
    pub keep_alive_secs: u16,
    pub min_retry_delay: Duration,
    pub max_retry_delay: Duration,
    pub max_inflight: Option<u16>,
    pub max_packet_size: Option<u32>,
    pub max_message_rate: Option<u64>,
    pub max_byte_rate: Option<u64>,
    pub queue_qos0: bool,
    pub mark_origin: bool,
    pub local_state_topic: Option<String>,
    pub remote_state_topic: Option<String>,
    /// The limits of its queue.
    pub quota: Quota,
}

impl Plan {
    /// Who the bridge is on this broker. No ACL applies to it: it may use exactly its topics.
    pub(crate) fn principal(&self) -> Principal {
        let publish = self.incoming.destinations().chain([state_topic(&self.name)]).collect();
        let subscribe = self.outgoing.filters().into_keys().map(String::from).collect();
        let scope = Some(Arc::new(Scope::Topics { publish, subscribe }));
        Principal {
            client_id: session_id(&self.name).into(),
            identity: Identity { user: None, scope },
        }
    }

    /// Its subscriptions on this broker. A retained message is queued even at QoS 0, or the upstream
    /// could keep a stale value for good.
    pub(crate) fn subscriptions(&self) -> Vec<(&str, Terms)> {
        let terms = |filter: &str, qos| Terms {
            options: bridge_options(qos),
            id: None,
            lift: match self.queue_qos0 {
                // Statistics are never stored.
                _ if filter.starts_with("$SYS") => Lift::Never,
                true => Lift::All,
                false => Lift::Retained,
            },
        };
        self.outgoing.filters().into_iter().map(|(it, qos)| (it, terms(it, qos))).collect()
    }

    /// The retained message that says on this broker whether the link is up.
    pub(crate) fn state_message(&self, is_up: bool) -> Message {
        self.state_message_on(&state_topic(&self.name), is_up)
    }

    pub(crate) fn state_message_on(&self, topic: &str, is_up: bool) -> Message {
        state_message(&self.name, topic, is_up)
    }

    /// A second topic that says the same here, for the bridge's client id on the upstream.
    pub(crate) fn local_state_topic(&self, client_id: &str) -> Option<String> {
        expand(self.local_state_topic.as_ref()?, client_id)
            .filter(|it| *it != state_topic(&self.name))
    }

    /// The topic that says it on the upstream.
    pub(crate) fn remote_state_topic(&self, client_id: &str) -> Option<String> {
        expand(self.remote_state_topic.as_ref()?, client_id)
    }

    /// How long the upstream may take to answer a CONNECT.
    pub(crate) fn answer_timeout(&self) -> Duration {
        Duration::from_secs(2 * u64::from(self.keep_alive_secs)).min(MAX_ANSWER_TIMEOUT)
    }
}

pub fn session_id(name: &str) -> String {
    format!("{SESSION_PREFIX}{name}")
}

pub fn state_topic(name: &str) -> String {
    format!("$SYS/broker/connection/{name}/state")
}

/// The retained message in which the bridge `name` says whether its link is up.
pub fn state_message(name: &str, topic: &str, is_up: bool) -> Message {
    Message::new(Parts {
        qos: QoS::AtLeastOnce,
        retain: true,
        expires_at: None,
        topic: topic.as_bytes(),
        publisher: session_id(name).as_bytes(),
        properties: &[],
        payload: if is_up { b"1" } else { b"0" },
    })
}

fn expand(topic: &str, client_id: &str) -> Option<String> {
    Some(topic.replace("%c", client_id)).filter(|topic| validate_topic(topic).is_ok())
}

/// On either side, a bridge does not get its own messages back, and passes the retain flag on.
pub fn bridge_options(qos: QoS) -> SubscriptionOptions {
    SubscriptionOptions { qos, no_local: true, retain_as_published: true, ..Default::default() }
}
