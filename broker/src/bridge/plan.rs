//! A bridge's config, with the files that it names and what follows from it.

use std::sync::Arc;

use keelmq_protocol::{Lift, QoS, SubscriptionOptions, Terms, validate_topic};
use keelmq_storage::bridge::{Bridge, Upstream};
use keelmq_storage::identity::{Identity, Scope};
use keelmq_storage::ids::ConnectionId;
use keelmq_storage::message::{Message, Parts};
use keelmq_storage::policy::Quota;
use keelmq_storage::session::Connect;

use super::topics::TopicMap;
use crate::config::{self, Direction, read_secret};
use crate::error::Cause;
use crate::{Config, Error, declaration, transport};

/// A bridge's session has this and its name as client id. No client may use such an id.
pub const SESSION_PREFIX: &str = "$bridge/";

#[derive(PartialEq)]
pub struct Plan {
    pub config: config::Bridge,
    pub outgoing: TopicMap,
    pub incoming: TopicMap,
    pub(super) password: Option<String>,
    quota: Quota,
}

impl Plan {
    /// Reads the files that the bridges of a valid `config` name, and changes nothing.
    pub fn load_all(config: &Config) -> Result<Vec<Self>, Error> {
        let load = |(index, bridge)| {
            Self::load(bridge, config).map_err(|cause| Error::new(Cause::Bridge { index, cause }))
        };
        config.bridges.iter().enumerate().map(load).collect()
    }

    fn load(bridge: &config::Bridge, all: &Config) -> Result<Self, String> {
        if bridge.urls().any(|url| url.is_tls) {
            transport::load_connector(&bridge.tls).map_err(|error| error.to_string())?;
        }
        let password = match (&bridge.password, &bridge.password_file) {
            (Some(password), _) => Some(password.0.clone()),
            (None, Some(file)) => {
                let failed = |cause| format!("password_file: {}: {cause}", file.display());
                let password = read_secret(file).map_err(|error| failed(error.to_string()))?;
                u16::try_from(password.len()).map_err(|_| failed("it is too long".into()))?;
                Some(password)
            }
            (None, None) => None,
        };
        let mut limits = all.limits.clone();
        limits.max_queue_size = bridge.max_queue_size.unwrap_or(limits.max_queue_size);
        limits.max_queue_messages = bridge.max_queue_messages.or(limits.max_queue_messages);
        limits.queue_overflow = bridge.queue_overflow.unwrap_or(limits.queue_overflow);
        Ok(Self {
            config: bridge.clone(),
            outgoing: TopicMap::new(&bridge.topics, Direction::Out),
            incoming: TopicMap::new(&bridge.topics, Direction::In),
            password,
            quota: declaration::quota(&limits),
        })
    }

    pub(super) fn session_id(&self) -> String {
        session_id(&self.config.name)
    }

    /// Asks for the session, and for nothing of its queue. No ACL applies: it has its topics.
    pub(super) fn claim(&self, upstream: Option<Upstream>) -> Connect {
        let publish = self.incoming.destinations().chain([self.state_topic()]).collect();
        let subscribe = self.outgoing.filters().into_keys().map(String::from).collect();
        let scope = Some(Arc::new(Scope::Topics { publish, subscribe }));
        Connect {
            client_id: self.session_id(),
            identity: Identity { user: None, scope },
            may_replace_user: true,
            connection: ConnectionId(0),
            clean_start: false,
            expiry_secs: u32::MAX,
            will: None,
            window: 0,
            bridge: Some(Box::new(Bridge { quota: self.quota, upstream })),
            starts_over: false,
            takes_assignments: false,
        }
    }

    /// A retained message is always queued, or the upstream could keep a stale value for good.
    pub(super) fn subscriptions(&self) -> Vec<(&str, Terms)> {
        let terms = |filter: &str, qos| Terms {
            options: options(qos),
            id: None,
            lift: match self.config.queue_qos0 {
                // Statistics are never stored.
                _ if filter.starts_with("$SYS") => Lift::Never,
                true => Lift::All,
                false => Lift::Retained,
            },
        };
        self.outgoing.filters().into_iter().map(|(it, qos)| (it, terms(it, qos))).collect()
    }

    /// The retained message that says whether the link is up.
    pub(super) fn state(&self, payload: &str) -> Message {
        Message::new(Parts {
            qos: QoS::AtLeastOnce,
            retain: true,
            expires_at: None,
            topic: self.state_topic().as_bytes(),
            publisher: self.session_id().as_bytes(),
            properties: &[],
            payload: payload.as_bytes(),
        })
    }

    pub(super) fn remote_state_topic(&self, client_id: &str) -> Option<String> {
        let topic = self.config.remote_state_topic.as_ref()?.replace("%c", client_id);
        validate_topic(&topic).is_ok().then_some(topic)
    }

    fn state_topic(&self) -> String {
        state_topic(&self.config.name)
    }
}

pub fn session_id(name: &str) -> String {
    format!("{SESSION_PREFIX}{name}")
}

pub fn state_topic(name: &str) -> String {
    format!("$SYS/broker/connection/{name}/state")
}

/// On either side, a bridge does not get its own messages back, and passes the retain flag on.
pub(super) fn options(qos: QoS) -> SubscriptionOptions {
    SubscriptionOptions { qos, no_local: true, retain_as_published: true, ..Default::default() }
}
