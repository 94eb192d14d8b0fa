//! One run of one case: its private names, its connections, and what it must clean up.

use std::cell::Cell;

use super::preflight::Preflight;
use super::verdict::{Stop, Verdict, skip_unless};
use super::{Limits, Peer, Suite};
use crate::client::{self, Client, Transcript};
use crate::target::Target;
use crate::wire::{Connect, Publish, Version, Will};

/// Long enough for any case, and short enough to tidy up after a run that was killed.
const SESSION_SECONDS: u32 = 120;

pub(super) struct Context<'a> {
    pub suite: &'a Suite,
    pub limits: &'a Limits,
    pub version: Version,
    /// Letters and digits that no other case or run uses.
    pub unique: String,
    pub transcript: Transcript,
    pub preflight: Preflight<'a>,
    turn: Cell<usize>,
}

impl<'a> Context<'a> {
    pub fn new(suite: &'a Suite, limits: &'a Limits, version: Version, number: usize) -> Self {
        Self {
            suite,
            limits,
            version,
            unique: super::unique_name(),
            transcript: Transcript::default(),
            preflight: Preflight::new(limits, version),
            turn: Cell::new(number),
        }
    }

    pub fn is_v5(&self) -> bool {
        self.version == Version::V5
    }

    /// A topic or filter below this case's own root.
    pub fn topic(&self, name: &str) -> String {
        format!("{}/{}/{name}", self.suite.prefix, self.unique)
    }

    /// A QoS 1 message on one of this case's topics.
    pub fn message(&self, topic: &str, payload: impl Into<Vec<u8>>) -> Publish {
        Publish::new(self.topic(topic), payload).qos(1)
    }

    /// Messages on one topic whose payloads count from 0.
    pub fn numbered(&self, topic: &str, qos: u8, count: usize) -> Vec<Publish> {
        (0..count).map(|number| self.message(topic, number.to_string()).qos(qos)).collect()
    }

    /// A topic that most brokers do not let clients publish to.
    pub fn forbidden_topic(&self) -> String {
        format!("$SYS/{}/x", self.unique)
    }

    /// A will on this case's topic `will`, with the payload `gone`.
    pub fn will(&self) -> Will {
        Will::new(self.topic("will"), "gone").qos(self.limits.max_qos().min(1))
    }

    /// A CONNECT for a clean session. A `name` of up to 13 letters gives an id that every broker must accept.
    pub fn clean(&self, name: &str) -> Connect {
        let Target { username, password, .. } = self.suite.targets[0].clone();
        Connect {
            username,
            password,
            ..Connect::new(self.version, format!("{}{name}", self.unique))
        }
    }

    /// A CONNECT that starts or resumes a session which outlives its connection.
    pub fn lasting(&self, name: &str) -> Connect {
        self.clean(name).persistent(SESSION_SECONDS)
    }

    /// Connections take the targets in turn, which spreads a case over a cluster.
    pub fn next_target(&self) -> &Target {
        &self.suite.targets[self.turn.replace(self.turn.get() + 1) % self.suite.targets.len()]
    }

    /// A connection on which nothing has been sent.
    pub async fn open(&self, name: &str) -> Verdict<Peer<'_>> {
        Ok(self.adopt(Client::open(self.next_target(), self.version).await?, name))
    }

    pub fn adopt(&self, mut client: Client, name: &str) -> Peer<'_> {
        client.timeout = self.suite.timeout;
        Peer::new(client.recording(&self.transcript, name), &self.preflight)
    }

    /// An accepted connection.
    pub async fn connect(&self, connect: Connect) -> Verdict<Peer<'_>> {
        self.preflight.admit(&connect.clone().into())?;
        let wanted_seconds = connect.properties.session_expiry().unwrap_or(0);
        let mut peer =
            self.open(connect.client_id.strip_prefix(&self.unique).unwrap_or("client")).await?;
        let connack = peer.handshake(connect).await?;
        if connack.reason != 0 {
            return Err(Stop::Failed(format!(
                "expected CONNACK to accept, but its code is {:#04x}",
                connack.reason
            )));
        }
        let granted_seconds = connack.properties.session_expiry().unwrap_or(wanted_seconds);
        skip_unless(
            granted_seconds >= wanted_seconds.min(30),
            "the broker shortens the session expiry",
        )?;
        Ok(peer)
    }

    /// A connection that the broker is free to refuse, in which case the case is skipped.
    pub async fn connect_or_skip(&self, connect: Connect, what: &str) -> Verdict<Peer<'_>> {
        self.preflight.admit(&connect.clone().into())?;
        let mut peer = self.open("client").await?;
        let accepted = match peer.handshake(connect).await {
            Err(error) if error.is_closed() => false,
            connack => connack?.reason == 0,
        };
        skip_unless(accepted, &format!("the broker refuses {what}"))?;
        Ok(peer)
    }

    /// Connects to the lasting session `name`, which must be there.
    pub async fn resume(&self, name: &str) -> Verdict<Peer<'_>> {
        let peer = self.connect(self.lasting(name)).await?;
        peer.expect_session(true)?;
        Ok(peer)
    }

    pub async fn client(&self, name: &str) -> Verdict<Peer<'_>> {
        self.connect(self.clean(name)).await
    }

    /// A connection that is subscribed to one of this case's topics.
    pub async fn subscriber(
        &self,
        connect: Connect,
        filter: &str,
        options: u8,
    ) -> Verdict<Peer<'_>> {
        let mut peer = self.connect(connect).await?;
        peer.subscribe(self.topic(filter), options).await?;
        Ok(peer)
    }

    /// A subscriber with a clean session.
    pub async fn watch(&self, filter: &str, options: u8) -> Verdict<Peer<'_>> {
        self.subscriber(self.clean(&format!("sub{}", self.turn.get() % 100)), filter, options).await
    }

    /// Publishes in order from a connection of its own.
    pub async fn publish(&self, messages: impl IntoIterator<Item = Publish>) -> Verdict {
        let mut publisher = self.client("pub").await?;
        for message in messages {
            publisher.publish(message).await?;
        }
        publisher.leave().await
    }

    /// Publishes and waits to see each message forwarded. An acknowledgement alone does not say that
    /// the broker has acted yet, so a later subscription could still race with it.
    pub async fn publish_settled(&self, messages: impl IntoIterator<Item = Publish>) -> Verdict {
        let mut publisher = self.client("pub").await?;
        for message in messages {
            publisher.subscribe(&message.topic, 0).await?;
            publisher.publish(message.clone()).await?;
            // An older retained message may come first.
            while publisher.receive().await?.payload != message.payload {}
            publisher.unsubscribe(message.topic).await?;
        }
        publisher.leave().await
    }

    /// Ends the case's sessions, and then clears its retained messages, which their wills may have set.
    pub async fn clean_up(&self) -> client::Result<()> {
        for client_id in self.preflight.take_sessions() {
            Client::connect(self.next_target(), Connect { client_id, ..self.clean("") })
                .await?
                .disconnect()
                .await?;
        }
        let topics = self.preflight.take_retained();
        if topics.is_empty() || !self.limits.has_retain() {
            return Ok(());
        }
        let mut client = Client::connect(self.next_target(), self.clean("tidy")).await?;
        for topic in topics {
            client
                .publish(Publish::new(topic, "").retain().qos(self.limits.max_qos().min(1)))
                .await?;
        }
        client.disconnect().await
    }
}
