//! What a client has asked for in its CONNECT, and the CONNACK that answers it.

use std::net::SocketAddr;
use std::sync::Arc;

use keelmq_protocol::{
    ConnAck, Connect, DELAY_PREFIX, Fault, MAX_PACKET_SIZE, Namespace, Packet, Reason, Version,
    Violation, split_tenant,
};
use keelmq_storage::message::{Message, Parts};
use keelmq_storage::session::Will;

use crate::connection::{Peer, check_depth, check_qualified_len};
use crate::end::End;
use crate::login::SCRAM;
use crate::settings::Settings;
use crate::wire::{Encoder, SendBuffer};

/// A CONNECT that has been checked, without its credentials.
pub(super) struct ConnectRequest {
    pub(super) address: SocketAddr,
    pub(super) client_id: Arc<str>,
    pub(super) peer: Peer,
    pub(super) clean_start: bool,
    /// The Session Expiry Interval that it has asked for, or that its MQTT 3 flag stands for.
    pub(super) expiry_secs: u32,
    pub(super) will: Option<Will>,
    pub(super) wants_reason_strings: bool,
    /// It says that it is a Mosquitto bridge.
    pub(super) is_bridge: bool,
    /// The server's final SCRAM message, which the CONNACK carries.
    pub(super) final_auth_data: Option<String>,
    /// What the broker holds of the CONNECT while it checks the login, which copies the password.
    pub(super) bytes: usize,
    keep_alive_secs: u16,
    needs_client_id: bool,
    /// It is the bridge of another KeelMQ.
    wants_broker_id: bool,
}

impl ConnectRequest {
    pub(super) fn new<'a>(
        connect: &Connect<'a>,
        address: SocketAddr,
        client_id: Arc<str>,
        settings: &Settings,
    ) -> Result<Self, Fault<'a>> {
        let will = connect.will.as_ref().map(|will| {
            checked_will(will, &client_id, settings)
                .map_err(|it| it.in_text("will topic", will.topic))
        });
        let will = will.transpose()?;
        let will_bytes = will.as_ref().map_or(0, |will| will.message.as_stored().len());
        let name_bytes = client_id.len() + connect.username.map_or(0, str::len);
        let password_bytes = connect.password.or(connect.auth_data).map_or(0, <[u8]>::len);
        Ok(Self {
            address,
            peer: limits_of(connect),
            clean_start: connect.clean_start,
            expiry_secs: match connect.version {
                Version::V5 => connect.session_expiry_secs.unwrap_or(0),
                Version::V31 | Version::V311 if connect.clean_start => 0,
                Version::V31 | Version::V311 => u32::MAX,
            },
            will,
            bytes: will_bytes + 3 * name_bytes + 2 * password_bytes,
            wants_reason_strings: connect.request_problem_information != Some(false),
            is_bridge: connect.bridge,
            final_auth_data: None,
            keep_alive_secs: connect.keep_alive_secs,
            needs_client_id: connect.client_id.is_empty(),
            wants_broker_id: connect.broker_id.is_some(),
            client_id,
        })
    }

    /// Takes the client id that the login has given it, and puts the will into that one's tenant.
    pub(super) fn set_client_id(&mut self, client_id: &Arc<str>) -> Result<(), Violation> {
        if let Some(Will { message, .. }) =
            self.will.as_mut().filter(|_| self.client_id != *client_id)
        {
            let qualified = Namespace::of(client_id).map(|it| it.qualify(message.topic()));
            let topic = qualified.as_deref().unwrap_or(message.topic());
            check_qualified_len(topic)?;
            let (topic, publisher) = (topic.as_bytes(), client_id.as_bytes());
            *message = Message::new(Parts { topic, publisher, ..message.parts() });
        }
        self.client_id = client_id.clone();
        Ok(())
    }

    /// The keepalive that the client has to keep to.
    pub(super) fn keep_alive_secs(&self, settings: &Settings) -> u16 {
        self.imposed_keep_alive(settings).unwrap_or(self.keep_alive_secs)
    }

    /// The CONNACK that accepts it.
    pub(super) fn connack<'a>(
        &'a self,
        session_present: bool,
        settings: &Settings,
        broker_id: Option<&'a str>,
    ) -> Packet<'a> {
        let expiry_secs = settings.cap_expiry(self.expiry_secs);
        Packet::ConnAck(Box::new(ConnAck {
            session_present,
            session_expiry_secs: Some(expiry_secs).filter(|&secs| secs != self.expiry_secs),
            server_keep_alive_secs: self.imposed_keep_alive(settings),
            receive_maximum: Some(settings.receive_maximum),
            maximum_packet_size: Some(max_packet_size(settings) as u32),
            assigned_client_id: self.needs_client_id.then_some(split_tenant(&self.client_id).1),
            topic_alias_maximum: Some(settings.max_topic_aliases).filter(|&max| max > 0),
            auth_method: self.final_auth_data.as_ref().map(|_| SCRAM), // MQTT-4.12.0-5
            auth_data: self.final_auth_data.as_deref().map(str::as_bytes),
            broker_id: broker_id.filter(|_| self.wants_broker_id),
            ..ConnAck::default()
        }))
    }

    /// Only MQTT 5 can tell a client to ping more often than it meant to (MQTT-3.1.2-21).
    fn imposed_keep_alive(&self, settings: &Settings) -> Option<u16> {
        let max_secs = u16::try_from(settings.max_keep_alive?.as_secs()).ok()?;
        let is_within = (1..=max_secs).contains(&self.keep_alive_secs);
        (self.peer.version == Version::V5 && !is_within).then_some(max_secs)
    }
}

pub(super) fn limits_of(connect: &Connect<'_>) -> Peer {
    let size = connect.maximum_packet_size.map_or(usize::MAX, |size| size as usize);
    Peer {
        version: connect.version,
        max_packet_size: size.min(MAX_PACKET_SIZE),
        max_aliases: connect.topic_alias_maximum.unwrap_or(0),
        receive_maximum: connect.receive_maximum.unwrap_or(u16::MAX),
    }
}

/// The largest packet that a client may send.
pub(super) fn max_packet_size(settings: &Settings) -> usize {
    MAX_PACKET_SIZE.min(settings.max_packet_size as usize)
}

/// The CONNACK that refuses a client, if its version has one for this `end`.
pub(super) fn refusal(peer: Peer, end: &End) -> SendBuffer {
    let End::Closed(reason, detail) = end else { return SendBuffer::default() };
    let reason = match *reason {
        Reason::ServerShuttingDown => Reason::ServerUnavailable,
        reason => reason,
    };
    let version = if peer.version == Version::V5 { Version::V5 } else { Version::V311 };
    let mut encoder = Encoder::new(version, peer.max_packet_size, 0);
    if version == Version::V5 || reason.v3_connack_code().is_some() {
        let connack = ConnAck { reason, reason_string: Some(detail), ..ConnAck::default() };
        encoder.packet(&Packet::ConnAck(Box::new(connack)));
    }
    encoder.buffer
}

fn checked_will(
    will: &keelmq_protocol::Will<'_>,
    client_id: &str,
    settings: &Settings,
) -> Result<Will, Violation> {
    check_depth(will.topic, settings.max_topic_depth)?;
    will.properties.check(will.payload)?;
    if will.topic.starts_with(DELAY_PREFIX) {
        let detail = "a will takes a Will Delay Interval, and no $delayed topic";
        return Err(Violation::new(Reason::TopicNameInvalid, detail));
    }
    let message = Message::new(Parts {
        qos: will.qos,
        retain: will.retain,
        expires_at: None,
        topic: will.topic.as_bytes(),
        publisher: client_id.as_bytes(),
        properties: will.properties.as_bytes(),
        payload: will.payload,
    });
    Ok(Will { message, delay_secs: will.delay_secs, expiry_secs: will.expiry_secs })
}
