//! `keelmq pub`. It succeeds only if the broker took every message.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use clap::Args;
use keelmq::Config;
use keelmq_protocol::{Ack, MAX_PACKET_SIZE, Packet, PacketId, Publish, QoS, validate_topic};
use tokio::io::{AsyncBufReadExt, BufReader, Split, Stdin};

use crate::client::{self, BrokerLimits, Client};
use crate::error::Error;

const STANDARD_INPUT: &str = "standard input";

#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct Options {
    /// The topic to publish to
    #[arg(short, long, value_parser = topic)]
    topic: String,

    #[command(flatten)]
    payload: Payload,

    /// Have the broker keep it for later subscribers; an empty one clears what it kept
    #[arg(short, long)]
    retain: bool,

    #[command(flatten)]
    client: client::Options,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Payload {
    /// Send this text
    #[arg(short, long, allow_hyphen_values = true)]
    message: Option<OsString>,

    /// Send an empty message
    #[arg(short, long)]
    null_message: bool,

    /// Send the contents of this file
    #[arg(short, long)]
    file: Option<PathBuf>,

    /// Send all of standard input as one message
    #[arg(short, long)]
    stdin_file: bool,

    /// Send each line of standard input as a message
    #[arg(short = 'l', long)]
    stdin_line: bool,
}

pub async fn publish(config: &Config, options: Options) -> Result<(), Error> {
    let messages = Messages::open(options.payload)?;
    let (client, limits) = Client::connect(config, &options.client, false).await?;
    let (qos, retain) = (options.client.qos, options.retain);
    let template = Publish { topic: &options.topic, qos, retain, ..Publish::default() };
    let mut publisher = Publisher {
        client,
        limits,
        template,
        in_flight: HashSet::new(),
        last_id: 0,
        failure: None,
    };
    let sent = publisher.send_all(messages).await;
    publisher.client.close().await;
    publisher.failure.map_or(sent.map_err(Error::from), Err)
}

struct Publisher<'a> {
    client: Client,
    limits: BrokerLimits,
    template: Publish<'a>,
    /// Packet ids whose handshake has not ended.
    in_flight: HashSet<PacketId>,
    last_id: u16,
    /// The first failure. No more input is read after it, but the messages in flight are completed.
    failure: Option<Error>,
}

impl Publisher<'_> {
    async fn send_all(&mut self, mut messages: Messages) -> Result<(), client::Error> {
        let mut more = true;
        while more || !self.in_flight.is_empty() {
            let room =
                self.in_flight.len() < self.limits.window.into() && !self.client.is_congested();
            tokio::select! {
                biased;
                message = messages.next(), if more && room => match message {
                    Ok(Some(payload)) => self.failure = self.send(&payload).err().map(Error::from),
                    Ok(None) => more = false,
                    Err(error) => self.failure = Some(error),
                },
                exchanged = self.client.exchange() => exchanged?,
            }
            while let Some(frame) = self.client.take_frame()? {
                self.handle(&frame)?;
            }
            more &= self.failure.is_none();
        }
        if self.template.qos == QoS::AtMostOnce {
            self.client.confirm().await?;
        }
        Ok(())
    }

    fn send(&mut self, payload: &[u8]) -> Result<(), client::Error> {
        let Publish { qos, retain, .. } = self.template;
        let id = (qos != QoS::AtMostOnce).then(|| self.free_id());
        let publish = Publish { id, payload, ..self.template.clone() };
        if qos > self.limits.max_qos {
            return Err(client::Error::Unsupported("that QoS")); // [MQTT-3.2.2-11]
        }
        if retain && !self.limits.retain {
            return Err(client::Error::Unsupported("retained messages")); // [MQTT-3.2.2-14]
        }
        if publish.head().packet_len(self.client.version) > self.limits.max_packet_size {
            return Err(client::Error::TooLarge(self.limits.max_packet_size)); // [MQTT-3.2.2-15]
        }
        self.in_flight.extend(id);
        self.client.send(&Packet::Publish(publish));
        Ok(())
    }

    /// An id is always free, because the window is no larger than the number of ids.
    fn free_id(&mut self) -> PacketId {
        loop {
            self.last_id = self.last_id.wrapping_add(1);
            if let Some(id) = PacketId::new(self.last_id).filter(|id| !self.in_flight.contains(id))
            {
                return id;
            }
        }
    }

    fn handle(&mut self, frame: &[u8]) -> Result<(), client::Error> {
        match Packet::decode(frame, self.client.version)? {
            Packet::PubRec(ack) if !ack.reason.is_error() => {
                self.client.send(&Packet::PubRel(Ack::new(ack.id)));
            }
            Packet::PubAck(ack) | Packet::PubRec(ack) | Packet::PubComp(ack) => {
                self.in_flight.remove(&ack.id);
                if ack.reason.is_error() {
                    let refusal =
                        client::Error::refused("the message", ack.reason, ack.reason_string);
                    self.failure.get_or_insert(refusal.into());
                }
            }
            other => return Err(client::Error::Unexpected(other.name())),
        }
        Ok(())
    }
}

enum Messages {
    One(Option<Vec<u8>>),
    Lines(Split<BufReader<Stdin>>),
}

impl Messages {
    fn open(payload: Payload) -> Result<Self, Error> {
        let only = match payload {
            Payload { stdin_line: true, .. } => {
                return Ok(Self::Lines(BufReader::new(tokio::io::stdin()).split(b'\n')));
            }
            Payload { stdin_file: true, .. } => read_whole(STANDARD_INPUT, Ok(io::stdin()))?,
            Payload { file: Some(file), .. } => read_whole(file.display(), File::open(&file))?,
            Payload { message, .. } => message.unwrap_or_default().into_vec(),
        };
        Ok(Self::One(Some(only)))
    }

    /// Cancel safe.
    async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let line = match self {
            Self::One(message) => return Ok(message.take()),
            Self::Lines(lines) => lines.next_segment().await,
        };
        let mut line = line.map_err(|cause| Error::Input { name: STANDARD_INPUT.into(), cause })?;
        if let Some(line) = &mut line {
            line.pop_if(|last| *last == b'\r');
        }
        Ok(line)
    }
}

/// Stops reading at a length that no packet can carry, so a truncated payload is never sent.
fn read_whole(name: impl ToString, input: io::Result<impl Read>) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let read = input.and_then(|input| input.take(MAX_PACKET_SIZE as u64).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|cause| Error::Input { name: name.to_string(), cause })
}

fn topic(text: &str) -> Result<String, &'static str> {
    validate_topic(text).map(|()| text.into()).map_err(|violation| violation.detail)
}
