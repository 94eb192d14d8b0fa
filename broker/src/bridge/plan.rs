//! Turns a bridge's config, and the files that it names, into its [`Plan`].

use std::sync::Arc;

use keelmq_protocol::{QoS, Version};
use keelmq_session::link::{Plan, TopicMap, TopicRule};
use keelmq_storage::policy::Quota;

use crate::config::{self, BridgeTopic, Config, Direction, Limits, ProtocolVersion, read_secret};
use crate::error::{Cause, Error};
use crate::{declaration, transport};

/// A reload restarts a bridge only if this has changed.
#[derive(PartialEq)]
pub struct LoadedBridge {
    pub(super) config: config::Bridge,
    pub(super) plan: Arc<Plan>,
}

impl LoadedBridge {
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
        let plan = Plan {
            name: bridge.name.clone(),
            urls: bridge.urls().map(ToString::to_string).collect(),
            outgoing: topic_map(&bridge.topics, Direction::Out),
            incoming: topic_map(&bridge.topics, Direction::In),
            client_id: bridge.client_id.clone(),
            username: bridge.username.clone(),
            password: read_password(bridge)?,
            protocol_version: bridge.protocol_version.map(|version| match version {
                ProtocolVersion::V5 => Version::V5,
                ProtocolVersion::V311 => Version::V311,
            }),
            clean_session: bridge.clean_session,
            forward_retain: bridge.forward_retain,
            keep_alive_secs: bridge.keep_alive.as_secs() as u16,
            min_retry_delay: bridge.min_retry_delay,
            max_retry_delay: bridge.max_retry_delay,
            max_inflight: bridge.max_inflight,
            max_packet_size: bridge.max_packet_size,
            max_message_rate: bridge.max_message_rate,
            max_byte_rate: bridge.max_byte_rate,
            queue_qos0: bridge.queue_qos0,
            mark_origin: bridge.mark_origin,
            local_state_topic: bridge.local_state_topic.clone(),
            remote_state_topic: bridge.remote_state_topic.clone(),
            quota: quota(bridge, all.limits.clone()),
        };
        Ok(Self { config: bridge.clone(), plan: Arc::new(plan) })
    }
}

fn read_password(bridge: &config::Bridge) -> Result<Option<String>, String> {
    let (None, Some(file)) = (&bridge.password, &bridge.password_file) else {
        return Ok(bridge.password.as_ref().map(|password| password.0.clone()));
    };
    let failed = |cause| format!("password_file: {}: {cause}", file.display());
    let password = read_secret(file).map_err(|error| failed(error.to_string()))?;
    u16::try_from(password.len()).map_err(|_| failed("it is too long".into()))?;
    Ok(Some(password))
}

/// The bridge's own limits replace those of `[limits]`.
fn quota(bridge: &config::Bridge, mut limits: Limits) -> Quota {
    limits.max_queue_size = bridge.max_queue_size.unwrap_or(limits.max_queue_size);
    limits.max_queue_messages = bridge.max_queue_messages.or(limits.max_queue_messages);
    limits.queue_overflow = bridge.queue_overflow.unwrap_or(limits.queue_overflow);
    declaration::quota(&limits)
}

fn topic_map(topics: &[BridgeTopic], direction: Direction) -> TopicMap {
    let rule = |topic: &BridgeTopic| {
        let (local, remote) = (&topic.local_prefix, &topic.remote_prefix);
        let (from, to) = if direction == Direction::In { (remote, local) } else { (local, remote) };
        TopicRule::new(&topic.filter, from, to, QoS::from_u8(topic.qos).unwrap_or_default())
    };
    let applies = |it: &&BridgeTopic| [direction, Direction::Both].contains(&it.direction);
    TopicMap::new(topics.iter().filter(applies).map(rule))
}
