//! Finds the sessions in which Mosquitto keeps the queues of its bridges.

use std::str::FromStr;

use keelmq::config::{self, Direction};
use keelmq_protocol::{Lift, QoS, Terms};
use keelmq_session::link::{bridge_options, session_id};
use keelmq_storage::bridge::{Bridge, Upstream};
use keelmq_storage::identity::Identity;
use keelmq_storage::import::NewSession;
use keelmq_storage::session::Subscription;

use super::error::Cause;

/// Unless it has a `local_clientid`, such a session is called this and then the remote client id.
pub const LOCAL_PREFIX: &str = "local.";

/// `NAME=ID` on the command line.
#[derive(Clone)]
pub struct LocalId {
    bridge: String,
    id: String,
}

pub struct BridgeIds<'a> {
    bridges: &'a [config::Bridge],
    given: Vec<LocalId>,
}

impl<'a> BridgeIds<'a> {
    pub fn new(bridges: &'a [config::Bridge], given: Vec<LocalId>) -> Result<Self, Cause> {
        match given.iter().find(|it| bridges.iter().all(|bridge| bridge.name != it.bridge)) {
            Some(unknown) => Err(Cause::NoSuchBridge(unknown.bridge.clone())),
            None => Ok(Self { bridges, given }),
        }
    }

    /// `None` unless Mosquitto's session `local_id` is that of one of the config's bridges.
    pub fn find(&self, local_id: &str) -> Option<NewSession> {
        let remote_id = local_id.strip_prefix(LOCAL_PREFIX);
        let closeness = |bridge: &config::Bridge| {
            let given = self.given.iter().find(|it| it.bridge == bridge.name);
            match (given, &bridge.client_id) {
                (Some(given), _) => (given.id == local_id).then_some(usize::MAX),
                (None, Some(id)) => (Some(&**id) == remote_id).then_some(usize::MAX),
                (None, None) => {
                    is_default_id(remote_id?, &bridge.name).then_some(bridge.name.len())
                }
            }
        };
        let matches = self.bridges.iter().filter_map(|bridge| Some((closeness(bridge)?, bridge)));
        let (_, bridge) = matches.max_by_key(|(closeness, _)| *closeness)?;
        // With the same client id, the bridge also resumes its session on the upstream.
        let client_id = bridge.client_id.as_deref().or(remote_id);
        let upstream = client_id.map(|id| Upstream { client_id: id.into(), filters: Vec::new() });
        Some(session(bridge, upstream))
    }
}

/// The bridge sets its quota and its identity when it starts.
pub fn session(bridge: &config::Bridge, upstream: Option<Upstream>) -> NewSession {
    NewSession {
        client_id: session_id(&bridge.name).into(),
        identity: Identity::default(),
        expiry_secs: u32::MAX,
        bridge: Some(Bridge { quota: Default::default(), upstream }),
    }
}

/// What a new bridge subscribes to on this broker, with its retained messages yet to be queued.
pub fn subscriptions(bridge: &config::Bridge) -> impl Iterator<Item = Subscription> {
    let outgoing = bridge.topics.iter().filter(|topic| topic.direction != Direction::In);
    let subscriptions = outgoing.map(|topic| {
        let options = bridge_options(QoS::from_u8(topic.qos).unwrap_or_default());
        Subscription {
            filter: format!("{}{}", topic.local_prefix, topic.filter).into(),
            terms: Terms { options, id: None, lift: Lift::Retained },
            retained: Some(Box::default()),
        }
    });
    // Statistics are never stored.
    subscriptions.filter(|it| !it.filter.starts_with("$SYS"))
}

/// Mosquitto's default is `HOST.NAME`. A name in the config has `-` for any unusual character.
fn is_default_id(remote_id: &str, name: &str) -> bool {
    let mut rest = remote_id.chars().rev();
    let is_like =
        |own: char, found: char| own == found || (own == '-' && !found.is_ascii_alphanumeric());
    name.chars().rev().all(|own| rest.next().is_some_and(|found| is_like(own, found)))
        && rest.next() == Some('.')
}

impl FromStr for LocalId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (bridge, id) = text.split_once('=').ok_or("it must be NAME=ID")?;
        Ok(Self { bridge: bridge.into(), id: id.into() })
    }
}
