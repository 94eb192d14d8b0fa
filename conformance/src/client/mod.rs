//! A scripted client. It never pings, acknowledges or reads unless told to, and every wait has a deadline.
//!
//! ```no_run
//! use keelmq_conformance::client::Client;
//! use keelmq_conformance::wire::{Connect, Publish, Version};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let target = "mqtt://127.0.0.1:1883".parse()?;
//! let mut client = Client::connect(&target, Connect::new(Version::V5, "a")).await?;
//! client.subscribe("greetings/#", 1).await?;
//! client.publish(Publish::new("greetings/en", "hello").qos(1)).await?;
//! assert_eq!(client.receive().await?.text(), "hello");
//! # Ok(()) }
//! ```

mod error;
mod handshakes;
mod transcript;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout, timeout_at};

pub use error::{Error, ErrorKind, Result};
pub use transcript::Transcript;

use crate::target::{Stream, Target};
use crate::wire::{self, Connack, Connect, Hex, Malformed, Packet, Reason, Version};
use transcript::Event;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);
const MIN_READ_BYTES: usize = 1024;
const MAX_READ_BYTES: usize = 256 * 1024;
/// More than any window, so only a broker that floods and never answers reaches it.
const MAX_SKIPPED: usize = 1 << 20;

/// One connection to a broker. Dropping it closes the socket without a DISCONNECT.
pub struct Client {
    /// How long any one wait may take; 20 s to begin with.
    pub timeout: Duration,
    /// The broker's answer to [`Client::connect`] or [`Client::handshake`].
    pub connack: Connack,
    version: Version,
    stream: Stream,
    login: (Option<String>, Option<Vec<u8>>),
    input: BytesMut,
    read_bytes: usize,
    output: Vec<u8>,
    /// Packets that arrived during a wait for another, oldest first.
    skipped: VecDeque<Packet>,
    last_id: u16,
    /// The Maximum Packet Size of our CONNECT, which the broker is held to.
    max_packet_bytes: usize,
    name: Arc<str>,
    transcript: Transcript,
}

impl Client {
    /// Opens a connection, sends `connect`, and fails unless the broker accepts it.
    pub async fn connect(target: &Target, connect: Connect) -> Result<Self> {
        let mut client = Self::open(target, connect.version).await?;
        client.name = connect.client_id.as_str().into();
        match client.handshake(connect).await?.reason {
            0 => Ok(client),
            reason => Err(client.error(ErrorKind::Refused(reason), "a successful CONNACK")),
        }
    }

    /// Opens a connection and sends nothing.
    pub async fn open(target: &Target, version: Version) -> Result<Self> {
        let opened = timeout(DEFAULT_TIMEOUT, target.open()).await;
        let stream =
            opened.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())).map_err(|error| {
                Error {
                    kind: ErrorKind::Open(error),
                    expected: format!("a connection to {target}"),
                    transcript: Transcript::default(),
                }
            })?;
        let mut client = Self::over(stream, version);
        client.login = (target.username.clone(), target.password.clone());
        Ok(client)
    }

    /// Speaks over a stream that the caller opened.
    pub fn over(stream: Stream, version: Version) -> Self {
        Self {
            timeout: DEFAULT_TIMEOUT,
            connack: Connack::default(),
            version,
            stream,
            login: (None, None),
            input: BytesMut::new(),
            read_bytes: MIN_READ_BYTES,
            output: Vec::new(),
            skipped: VecDeque::new(),
            last_id: 0,
            max_packet_bytes: usize::MAX,
            name: "client".into(),
            transcript: Transcript::default(),
        }
    }

    /// Records under `name` in a transcript that other clients may share.
    pub fn recording(mut self, transcript: &Transcript, name: &str) -> Self {
        (self.transcript, self.name) = (transcript.clone(), name.into());
        self
    }

    pub fn transcript(&self) -> &Transcript {
        &self.transcript
    }

    pub fn version(&self) -> Version {
        self.version
    }

    /// Sends `connect`, with the target's credentials if it has none, and returns any CONNACK.
    pub async fn handshake(&mut self, mut connect: Connect) -> Result<Connack> {
        if connect.username.is_none() && connect.password.is_none() {
            (connect.username, connect.password) = self.login.clone();
        }
        if let (Version::V5, Some(limit)) =
            (connect.version, connect.properties.maximum_packet_size())
        {
            self.max_packet_bytes = limit as usize;
        }
        self.queue(connect);
        match self.next("CONNACK").await? {
            Packet::Connack(connack) => self.connack = connack,
            other => return Err(self.unexpected(other, "CONNACK")),
        }
        Ok(self.connack.clone())
    }

    /// Sends a packet, or raw bytes, exactly as given.
    pub async fn send(&mut self, packet: impl Into<Packet>) -> Result<()> {
        self.queue(packet);
        self.flush().await
    }

    /// Sends packets in writes of `size` bytes, whatever their boundaries. Over WebSocket each
    /// write is a frame.
    pub async fn send_in_pieces(
        &mut self,
        packets: impl IntoIterator<Item = Packet>,
        size: usize,
    ) -> Result<()> {
        packets.into_iter().for_each(|packet| self.queue(packet));
        for piece in std::mem::take(&mut self.output).chunks(size) {
            self.output.extend_from_slice(piece);
            self.flush().await?;
        }
        Ok(())
    }

    /// Holds a packet until the next flush, send, or receive that has to wait.
    pub fn queue(&mut self, packet: impl Into<Packet>) {
        let (packet, start) = (packet.into(), self.output.len());
        packet.encode_into(self.version, &mut self.output);
        self.transcript.record(&self.name, "->", Event::packet(&packet, self.output.len() - start));
    }

    /// Writes what is queued. Cancelling it loses nothing.
    pub async fn flush(&mut self) -> Result<()> {
        let kind = match timeout(self.timeout, self.write()).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => ErrorKind::Closed(error.to_string()),
            Err(_) => ErrorKind::Timeout(self.timeout),
        };
        Err(self.error(kind, "the broker to read what was sent"))
    }

    /// The next packet.
    pub async fn recv(&mut self) -> Result<Packet> {
        self.next("a packet").await
    }

    /// The next packet, or `None` if none comes in time. Cancelling it loses nothing.
    pub async fn recv_within(&mut self, wait: Duration) -> Result<Option<Packet>> {
        if let Some(packet) = self.skipped.pop_front() {
            return Ok(Some(packet));
        }
        self.read(Instant::now() + wait)
            .await
            .map_err(|kind| self.error(kind, "an open connection"))
    }

    /// Waits for the first packet that is `wanted`. Others stay in order for later calls.
    pub async fn recv_where(
        &mut self,
        expected: &str,
        wanted: impl Fn(&Packet) -> bool,
    ) -> Result<Packet> {
        let waiting = self.skipped.iter().position(&wanted);
        if let Some(packet) = waiting.and_then(|index| self.skipped.remove(index)) {
            return Ok(packet);
        }
        let deadline = Instant::now() + self.timeout;
        loop {
            match self.read(deadline).await.map_err(|kind| self.error(kind, expected))? {
                Some(packet) if wanted(&packet) => return Ok(packet),
                Some(packet) if self.skipped.len() >= MAX_SKIPPED => {
                    return Err(self.unexpected(packet, expected));
                }
                Some(packet) => self.skipped.push_back(packet),
                None => return Err(self.error(ErrorKind::Timeout(self.timeout), expected)),
            }
        }
    }

    /// Fails if a packet is waiting or arrives within `wait`, or if the connection closes.
    pub async fn expect_silence(&mut self, wait: Duration) -> Result<()> {
        match self.recv_within(wait).await? {
            Some(packet) => Err(self.unexpected(packet, "nothing")),
            None => Ok(()),
        }
    }

    /// Waits for the broker to close the connection. Only a DISCONNECT may come first, and is returned.
    pub async fn expect_closed(&mut self) -> Result<Option<Reason>> {
        let mut packets = self.until_closed().await?.into_iter();
        match (packets.next(), packets.next()) {
            (None, _) => Ok(None),
            (Some(Packet::Disconnect(reason)), None) => Ok(Some(reason)),
            (Some(Packet::Disconnect(_)), Some(other)) | (Some(other), _) => {
                Err(self.unexpected(other, "the connection to close"))
            }
        }
    }

    /// Waits for the broker to close the connection, and returns every packet not yet taken.
    pub async fn until_closed(&mut self) -> Result<Vec<Packet>> {
        match self.recv_where("the connection to close", |_| false).await {
            Err(error) if !error.is_closed() => Err(error),
            _ => Ok(self.skipped.drain(..).collect()),
        }
    }

    /// A packet identifier, counting from 1 and wrapping.
    pub fn next_id(&mut self) -> u16 {
        self.last_id = self.last_id.checked_add(1).unwrap_or(1);
        self.last_id
    }

    /// The error for having received `packet` instead of what was `expected`.
    pub fn unexpected(&self, packet: Packet, expected: &str) -> Error {
        self.error(ErrorKind::Unexpected(Box::new(packet)), expected)
    }

    fn error(&self, kind: ErrorKind, expected: &str) -> Error {
        Error { kind, expected: expected.to_owned(), transcript: self.transcript.clone() }
    }

    async fn next(&mut self, expected: &str) -> Result<Packet> {
        self.recv_where(expected, |_| true).await
    }

    async fn write(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            match self.stream.write(&self.output).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => self.output.drain(..written),
            };
        }
        self.stream.flush().await
    }

    async fn read(&mut self, deadline: Instant) -> Result<Option<Packet>, ErrorKind> {
        loop {
            if let Some(packet) = self.parse().map_err(ErrorKind::Malformed)? {
                return Ok(Some(packet));
            }
            let cause = match timeout_at(deadline, self.fill()).await {
                Err(_) => return Ok(None),
                Ok(Ok(1..)) => continue,
                Ok(Ok(0)) => "end of stream".to_owned(),
                Ok(Err(error)) => error.to_string(),
            };
            self.transcript.record(&self.name, "<-", Event::Text(format!("closed ({cause})")));
            return Err(ErrorKind::Closed(cause));
        }
    }

    async fn fill(&mut self) -> io::Result<usize> {
        // A broker that has closed may have said why first, so a failed write does not stop the read.
        if self.write().await.is_err() {
            self.output.clear();
        }
        self.input.reserve(self.read_bytes);
        let count = self.stream.read_buf(&mut self.input).await?;
        self.read_bytes = (2 * count).clamp(MIN_READ_BYTES, MAX_READ_BYTES);
        Ok(count)
    }

    fn parse(&mut self) -> Result<Option<Packet>, Malformed> {
        let Some(frame) =
            wire::frame_length(&self.input)?.and_then(|length| self.input.get(..length))
        else {
            return Ok(None);
        };
        let (packet, length) = (Packet::decode_from_server(frame, self.version), frame.len());
        let event = match &packet {
            Ok(packet) => Event::packet(packet, length),
            Err(fault) => Event::Text(format!("bytes {} ({fault})", Hex(frame))),
        };
        self.transcript.record(&self.name, "<-", event);
        self.input.advance(length);
        if length > self.max_packet_bytes {
            return Err(Malformed(format!(
                "its {length} bytes exceed our limit of {}",
                self.max_packet_bytes
            )));
        }
        packet.map(Some)
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Client({:?})", self.name)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.transcript.record(&self.name, "->", Event::Text("closed".into()));
    }
}
