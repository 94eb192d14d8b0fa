//! Connecting, subscribing and cleaning up: all that is said outside the measurement.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::scenario::{Load, Shape};
use super::{Error, Progress, Settings, Subject};
use crate::target::{Stream, Target};
use crate::wire::{self, Connect, Packet, Publish, Reason, Subscribe, Unsubscribe};

/// Below the shortest listen backlog that is common, Mosquitto's 100.
const CONCURRENT_CONNECTS: usize = 64;
const KEEP_ALIVE_SECONDS: u16 = 600;
const SESSION_EXPIRY_SECONDS: u32 = 3600;
const FILTERS_PER_BYSTANDER: usize = 500;
const MAX_REPLY_BYTES: usize = 64 * 1024;

/// The clients of one run. Their ids and topics are their own, so a broker may be in other use.
pub struct Clients<'a> {
    subject: &'a Subject,
    pub settings: &'a Settings,
    pub progress: &'a Progress,
    site: u16,
    token: u32,
}

/// A client id ends in the letter of its role, and its index.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Role {
    Publisher = b'p',
    Subscriber = b's',
    /// It holds subscriptions that match nothing.
    Bystander = b'x',
}

/// An encoded PUBLISH with a random payload, of which each message is a patched copy.
pub struct Template {
    pub packet: Vec<u8>,
    /// `None` at QoS 0.
    pub id_at: Option<usize>,
    pub payload_at: usize,
}

/// A connection that the broker has accepted, with nothing read ahead.
pub struct Connection {
    pub stream: Stream,
    pub receive_maximum: u16,
    pub keep_alive: Duration,
}

impl<'a> Clients<'a> {
    pub fn new(subject: &'a Subject, settings: &'a Settings, progress: &'a Progress) -> Self {
        // Always four digits, so that every run sends packets of the same size.
        let site = fastrand::u16(1000..10_000);
        Self { subject, settings, progress, site, token: fastrand::u32(..) }
    }

    pub async fn publishers(&self, count: usize) -> Result<Vec<Connection>, Error> {
        let target = &self.subject.publish_at;
        self.each(0..count, |index| self.connect(target, self.hello(Role::Publisher, index))).await
    }

    pub async fn subscribers(&self, load: Load) -> Result<Vec<Connection>, Error> {
        self.each(0..load.shape.receivers(), |index| self.subscriber(load, index)).await
    }

    /// Connects the subscribers to the sessions that they have left.
    pub async fn resume(&self, load: Load) -> Result<Vec<Connection>, Error> {
        let hello = |index| self.hello(Role::Subscriber, index).persistent(SESSION_EXPIRY_SECONDS);
        let target = &self.subject.subscribe_at;
        self.each(0..load.shape.receivers(), |index| self.connect(target, hello(index))).await
    }

    /// A subscriber with a clean session and no subscription yet.
    pub async fn clean_subscriber(&self) -> Result<Connection, Error> {
        self.connect(&self.subject.subscribe_at, self.hello(Role::Subscriber, 0)).await
    }

    async fn subscriber(&self, load: Load, index: usize) -> Result<Connection, Error> {
        let mut hello = self.hello(Role::Subscriber, index);
        if load.persistent {
            hello = hello.persistent(SESSION_EXPIRY_SECONDS);
        }
        let mut connection = self.connect(&self.subject.subscribe_at, hello).await?;
        let filter = match load.shape {
            Shape::FanIn(_) => self.topic("+"),
            Shape::Group { .. } => format!("$share/bench{:08x}/{}", self.token, self.topic("+")),
            Shape::Replay(_) => return Ok(connection),
            shape => self.topic(shape.sources(index).start),
        };
        self.subscribe(&mut connection, vec![(filter, load.qos)]).await.map(|()| connection)
    }

    /// The connections that hold [`Settings::subscriptions`], right beside the run's topics.
    pub async fn bystanders(&self) -> Result<Vec<Connection>, Error> {
        let (site, count) = (self.site, self.settings.subscriptions);
        let filter = |number: usize| match number % 30 {
            0 => format!("site/{site}/dev/x{number}/+"),
            10 => format!("site/{site}/dev/x{number}/#"),
            20 => format!("site/+/dev/x{number}/temp"),
            _ => self.topic(format_args!("x{number}")),
        };
        let bystander = async |first: usize| {
            let hello = self.hello(Role::Bystander, first);
            let mut connection = self.connect(&self.subject.subscribe_at, hello).await?;
            let numbers = first..count.min(first + FILTERS_PER_BYSTANDER);
            let filters = numbers.map(|number| (filter(number), 0)).collect();
            self.subscribe(&mut connection, filters).await.map(|()| connection)
        };
        self.each((0..count).step_by(FILTERS_PER_BYSTANDER), bystander).await
    }

    pub async fn subscribe(
        &self,
        to: &mut Connection,
        filters: Vec<(String, u8)>,
    ) -> Result<(), Error> {
        let wanted: Vec<u8> = filters.iter().map(|(_, qos)| *qos).collect();
        let subscribe = Subscribe { id: 1, filters, properties: Default::default() };
        match self.ask(&mut to.stream, subscribe.into()).await? {
            Packet::Suback(suback) if suback.reasons == wanted => Ok(()),
            answer => Err(Error::Answer { asked: "SUBSCRIBE", answer: answer.into() }),
        }
    }

    pub async fn unsubscribe(&self, from: &mut Connection, filter: String) -> Result<(), Error> {
        match self
            .ask(&mut from.stream, Packet::Unsubscribe(Unsubscribe::new(filter).id(1)))
            .await?
        {
            Packet::Unsuback(unsuback) if unsuback.reasons.iter().all(|&code| code == 0) => Ok(()),
            answer => Err(Error::Answer { asked: "UNSUBSCRIBE", answer: answer.into() }),
        }
    }

    /// A SUBSCRIBE to what this run has published within `age`. Messages may precede its SUBACK.
    pub fn replay(&self, age: Duration, qos: u8) -> Vec<u8> {
        let filter = format!("$replay/{}s/{}", age.as_secs() + 5, self.topic("+"));
        Packet::from(Subscribe::new(filter, qos).id(1)).encode(self.settings.mqtt)
    }

    /// Shows that each connection is still served.
    pub async fn ping(&self, connections: &mut [Connection]) -> Result<(), Error> {
        let ping = async |connection: &mut Connection| match self
            .ask(&mut connection.stream, Packet::Pingreq)
            .await?
        {
            Packet::Pingresp => Ok(()),
            answer => Err(Error::Answer { asked: "PINGREQ", answer: answer.into() }),
        };
        self.each(connections, ping).await.map(drop)
    }

    /// Says goodbye as a courtesy to the broker's log. A connection that fails is closed anyway.
    pub async fn disconnect(&self, streams: impl IntoIterator<Item = Stream>) {
        let goodbyes = async {
            for mut stream in streams {
                let _ = self.send(&mut stream, Packet::Disconnect(Reason::default())).await;
            }
        };
        let _ = tokio::time::timeout(self.settings.timeout, goodbyes).await;
    }

    /// Ends the subscribers' persistent sessions by replacing each with a clean one.
    pub async fn end_sessions(&self, subscribers: usize) -> Result<(), Error> {
        for index in 0..subscribers {
            let connection = self
                .connect(&self.subject.subscribe_at, self.hello(Role::Subscriber, index))
                .await?;
            self.disconnect([connection.stream]).await;
        }
        Ok(())
    }

    pub fn template(&self, publisher: usize, load: Load) -> Template {
        let Load { qos, payload_bytes, .. } = load;
        let mut noise = vec![0; payload_bytes];
        fastrand::fill(&mut noise);
        let publish = Publish::new(self.topic(publisher), noise);
        let packet = Packet::from(publish.qos(qos)).encode(self.settings.mqtt);
        let payload_at = packet.len() - payload_bytes;
        // In MQTT 5, the length of an empty list of properties lies between the id and the payload.
        let id_at = payload_at - usize::from(self.settings.has_properties()) - 2;
        Template { packet, id_at: (qos > 0).then_some(id_at), payload_at }
    }

    fn topic(&self, device: impl std::fmt::Display) -> String {
        self.filter(device, "temp")
    }

    pub fn filter(&self, device: impl std::fmt::Display, last_level: &str) -> String {
        format!("site/{}/dev/{device}/{last_level}", self.site)
    }

    /// The id keeps to the 23 letters and digits that every broker accepts [MQTT-3.1.3-5].
    fn hello(&self, role: Role, index: usize) -> Connect {
        let id = format!("bench{:08x}{}{index}", self.token, role as u8 as char);
        Connect::new(self.settings.mqtt, id).keep_alive(KEEP_ALIVE_SECONDS)
    }

    async fn connect(&self, target: &Target, hello: Connect) -> Result<Connection, Error> {
        let (username, password) = (target.username.clone(), target.password.clone());
        let hello = Connect { username, password, ..hello };
        let opened = self.in_time(target.open()).await?;
        let target = target.to_string();
        let mut stream = opened.map_err(|cause| Error::Unreachable { target, cause })?;
        let granted = match self.ask(&mut stream, hello.into()).await? {
            Packet::Connack(connack) if connack.reason == 0 => connack.properties,
            answer => return Err(Error::Answer { asked: "CONNECT", answer: answer.into() }),
        };
        let keep_alive = granted.server_keep_alive().filter(|&seconds| seconds > 0);
        Ok(Connection {
            stream,
            receive_maximum: granted.receive_maximum().unwrap_or(u16::MAX),
            keep_alive: Duration::from_secs(keep_alive.unwrap_or(KEEP_ALIVE_SECONDS).into()),
        })
    }

    async fn ask(&self, stream: &mut Stream, packet: Packet) -> Result<Packet, Error> {
        let exchange = async {
            self.send(stream, packet).await?;
            Ok(Packet::decode_from_server(&read_frame(stream).await?, self.settings.mqtt)?)
        };
        self.in_time(exchange).await?
    }

    async fn send(&self, stream: &mut Stream, packet: Packet) -> std::io::Result<()> {
        stream.write_all(&packet.encode(self.settings.mqtt)).await?;
        stream.flush().await
    }

    async fn in_time<T>(&self, step: impl Future<Output = T>) -> Result<T, Error> {
        let timeout = self.settings.timeout;
        tokio::time::timeout(timeout, step).await.map_err(|_| Error::NoAnswer(timeout))
    }

    async fn each<I, T, F: Future<Output = Result<T, Error>>>(
        &self,
        items: impl IntoIterator<Item = I>,
        step: impl FnMut(I) -> F,
    ) -> Result<Vec<T>, Error> {
        let results = stream::iter(items).map(step).buffered(CONCURRENT_CONNECTS);
        results.map(|result| self.progress.show(0.0).and(result)).try_collect().await
    }
}

impl Role {
    /// The role and index in a CONNECT that ends in its client id.
    pub fn at_end_of(connect: &[u8]) -> Option<(Self, usize)> {
        let at = connect.iter().rposition(|byte| !byte.is_ascii_digit())?;
        let mut roles = [Self::Publisher, Self::Subscriber, Self::Bystander].into_iter();
        let index = str::from_utf8(&connect[at + 1..]).ok()?.parse().ok()?;
        Some((roles.find(|role| *role as u8 == connect[at])?, index))
    }
}

/// Reads one packet and no further, since the load generator takes the stream over.
pub async fn read_frame(stream: &mut Stream) -> Result<Vec<u8>, Error> {
    let mut frame = Vec::new();
    loop {
        let (have, need) = (frame.len(), wire::frame_length(&frame)?.unwrap_or(frame.len() + 1));
        if have == need {
            return Ok(frame);
        }
        if need > MAX_REPLY_BYTES {
            return Err(Error::Protocol("an answer of more than 64 KiB"));
        }
        frame.resize(need, 0);
        stream.read_exact(&mut frame[have..]).await?;
    }
}
