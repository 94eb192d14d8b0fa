//! Clients that try a broker's listeners one after another, and record what they are allowed.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use fastrand::Rng;
use keelmq_conformance::client::{self, Client};
use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Packet, Publish, Subscribe, Version};

use super::site::Credentials;
use crate::harness::PATIENCE;

const TOPICS: [&str; 11] = [
    "public/news",
    "home",
    "home/lamp",
    "home/safe/key",
    "dev/pump",
    "dev/pump/secret",
    "dev/ann",
    "of/ann/x",
    "of/bob/x",
    "pump/x",
    "$app/x",
];

/// Both brokers retain a message here.
const SYS_TOPIC: &str = "$SYS/broker/version";

const CLIENT_IDS: [&str; 9] =
    ["pump", "pump", "valve", "ann", "pump/secret", "+", "$SYS", "$app", ""];

/// `root` comes first and may write everywhere, so that the others find retained messages.
const LOGINS: [(Option<&str>, Option<&str>); 9] = [
    (Some("root"), Some("root")),
    (None, None),
    (None, None),
    (Some(""), None),
    (Some("ann"), Some("first")),
    (Some("ann"), Some("second")),
    (Some("ann"), None),
    (Some("bob"), Some("bob")),
    (Some("e+e"), Some("guess")),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Visitor {
    /// Its place in the order of visits, which also marks its messages.
    turn: usize,
    /// The index of a port of the site.
    pub listener: usize,
    transport: Transport,
    is_v5: bool,
    client_id: &'static str,
    pub user: Option<&'static str>,
    password: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    Plain,
    Tls,
    CertificateOfAnn,
    RevokedCertificate,
    ForeignCertificate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Connect,
    /// At QoS 1, and retained.
    Publish(&'static str),
    PublishAtQos2(&'static str),
    /// What an earlier visitor has left there.
    ReceiveRetained(&'static str),
    /// The visitor's own message.
    ReceiveLive(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attempt {
    pub action: Action,
    pub visitor: Visitor,
}

#[derive(Default)]
pub struct Outcome {
    pub allowed: BTreeSet<Attempt>,
    /// Only connects, and the publishes and live messages of those who got in.
    pub refused: BTreeSet<Attempt>,
}

/// Each login on each listener, both with and without TLS, since either broker may expect either.
pub fn visitors(listeners: usize, rng: &mut Rng) -> Vec<Visitor> {
    use Transport::*;
    let mut all = Vec::new();
    for (user, password) in LOGINS {
        for listener in 0..listeners {
            let doubtful = rng.choice([Tls, RevokedCertificate, ForeignCertificate]).unwrap();
            for transport in [Plain, CertificateOfAnn, doubtful] {
                let (turn, is_v5) = (all.len(), rng.u8(..4) > 0);
                let client_id = rng.choice(CLIENT_IDS).unwrap();
                all.push(Visitor { turn, listener, transport, is_v5, client_id, user, password });
            }
        }
    }
    all
}

pub async fn visit(
    visitors: &[Visitor],
    addresses: &[SocketAddr],
    credentials: &Credentials,
) -> Outcome {
    let mut outcome = Outcome::default();
    for &visitor in visitors {
        let (scheme, options) = credentials.of(visitor.transport);
        let url = format!("{scheme}://{}", addresses[visitor.listener]);
        let mut allowed = Vec::new();
        let result = visitor.try_all(&Target::new(&url, &options).unwrap(), &mut allowed).await;
        // A broker may refuse by hanging up, but silence is no answer.
        assert!(!result.as_ref().is_err_and(|it| it.is_timeout()), "{visitor:?}: {result:?}");
        if let (Err(error), [_, ..]) = (result, &allowed[..]) {
            println!("{visitor:?} got in and was cut off: {error}");
        }

        let mut tried = vec![Action::Connect];
        if !allowed.is_empty() {
            tried.extend(TOPICS.map(Action::ReceiveLive));
            tried.extend(TOPICS.map(Action::Publish).into_iter().filter(|_| visitor.is_v5));
        }
        tried.retain(|action| !allowed.contains(action));
        outcome.refused.extend(tried.into_iter().map(|action| Attempt { action, visitor }));
        outcome.allowed.extend(allowed.into_iter().map(|action| Attempt { action, visitor }));
    }
    outcome
}

impl Visitor {
    /// MQTT 3 acknowledges a forbidden publish too, so there it shows only in who receives it.
    async fn try_all(self, target: &Target, allowed: &mut Vec<Action>) -> client::Result<()> {
        let version = if self.is_v5 { Version::V5 } else { Version::V311 };
        let mut connect = Connect::new(version, self.client_id);
        (connect.username, connect.password) =
            (self.user.map(Into::into), self.password.map(Into::into));
        let mut client = Client::connect(target, connect).await?;
        client.timeout = PATIENCE;
        allowed.push(Action::Connect);
        client.subscribe_with(Subscribe::new("#", 0).and("$app/#", 0).and(SYS_TOPIC, 0)).await?;

        let mark = self.turn.to_string();
        let ids = TOPICS.map(|topic| {
            let id = client.next_id();
            client.queue(Publish::new(topic, &*mark).qos(1).retain().id(id));
            id
        });
        for (topic, id) in TOPICS.into_iter().zip(ids) {
            // A refusal may overtake the acknowledgement of an earlier message.
            let is_its = |packet: &Packet| matches!(packet, Packet::Puback(ack) if ack.id == id);
            if let Packet::Puback(ack) = client.recv_where("PUBACK", is_its).await? {
                allowed.extend((self.is_v5 && ack.reason < 0x80).then_some(Action::Publish(topic)));
            }
        }
        let topic = TOPICS[self.turn % TOPICS.len()];
        if client.try_publish(Publish::new(topic, &*mark).qos(2)).await? < 0x80 && self.is_v5 {
            allowed.push(Action::PublishAtQos2(topic));
        }

        // Mosquitto has sent all that it owes before it answers this.
        client.queue(Packet::Pingreq);
        while let Packet::Publish(message) = client.recv().await? {
            let mut known = TOPICS.into_iter().chain([SYS_TOPIC]);
            let topic = known.find(|&topic| topic == message.topic).expect(&message.topic);
            allowed.push(match message.text() == mark {
                true => Action::ReceiveLive(topic),
                false => Action::ReceiveRetained(topic),
            });
        }
        client.disconnect().await
    }
}
