//! The MQTT connection behind `pub` and `sub`: framing, keepalive, and how it begins and ends.

mod error;
mod options;
mod tls;

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use keelmq::Config;
use keelmq_protocol::{
    ConnAck, Connect, Disconnect, MAX_PACKET_SIZE, Packet, QoS, Reason, Version, frame_len,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, sleep_until, timeout};

pub use self::error::Error;
use self::options::Address;
pub use self::options::Options;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const BUFFER_BYTES: usize = 64 * 1024;
/// An MQTT 3 broker cannot say how many messages may be in flight. This is Mosquitto's default.
const V3_WINDOW: u16 = 20;

/// What the broker said in its CONNACK that it accepts.
#[derive(Clone, Copy)]
pub struct BrokerLimits {
    pub window: u16,
    pub max_packet_size: usize,
    pub max_qos: QoS,
    pub retain: bool,
}

trait Stream: AsyncRead + AsyncWrite {}

impl<S: AsyncRead + AsyncWrite> Stream for S {}

pub struct Client {
    pub version: Version,
    stream: Pin<Box<dyn Stream>>,
    read_buffer: Vec<u8>,
    taken: usize,
    write_buffer: Vec<u8>,
    written: usize,
    keep_alive: Duration,
    last_write: Instant,
    unanswered_pings: u32,
    silent_since_ping: bool,
}

impl Client {
    pub async fn connect(
        config: &Config,
        options: &Options,
        persistent: bool,
    ) -> Result<(Self, BrokerLimits), Error> {
        let address = options.address(config)?;
        let client_id = options.client_id();
        let connect = options.connect(&client_id, persistent);
        let connector = options.is_tls().then(|| options.tls.connector()).transpose()?;
        let failed = |cause| Error::Connect { address: address.to_string(), cause };
        let attempt = async {
            let tcp = open(&address).await.map_err(failed)?;
            let stream: Pin<Box<dyn Stream>> = match connector {
                Some(it) => Box::pin(it.connect(address.host(), tcp).await.map_err(failed)?),
                None => Box::pin(tcp),
            };
            Self::handshake(stream, connect).await
        };
        timeout(CONNECT_TIMEOUT, attempt).await.map_err(|_| failed(ErrorKind::TimedOut.into()))?
    }

    async fn handshake(
        stream: Pin<Box<dyn Stream>>,
        connect: Connect<'_>,
    ) -> Result<(Self, BrokerLimits), Error> {
        let (version, keep_alive_secs) = (connect.version, connect.keep_alive_secs);
        let mut client = Self {
            version,
            stream,
            read_buffer: Vec::new(),
            taken: 0,
            write_buffer: Vec::new(),
            written: 0,
            keep_alive: Duration::ZERO,
            last_write: Instant::now(),
            unanswered_pings: 0,
            silent_since_ping: false,
        };
        client.send(&Packet::Connect(Box::new(connect)));
        let frame = client.receive().await?;
        let connack = match Packet::decode(&frame, version)? {
            Packet::ConnAck(connack) => connack,
            other => return Err(Error::Unexpected(other.name())),
        };
        let secs = connack.server_keep_alive_secs.unwrap_or(keep_alive_secs); // [MQTT-3.1.2-21]
        client.keep_alive = Duration::from_secs(secs.into());
        Ok((client, accept(&connack, version)?))
    }

    /// Queues a packet. It is written when the client is next awaited.
    pub fn send(&mut self, packet: &Packet) {
        packet.encode(self.version, &mut self.write_buffer);
    }

    pub fn is_congested(&self) -> bool {
        self.write_buffer.len() >= BUFFER_BYTES
    }

    /// Waits for the next frame. Cancel safe.
    pub async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        // A slow caller can spend longer than the keepalive on frames that have already arrived.
        self.ping_if_due();
        unconstrained(poll_fn(|cx| Poll::Ready(self.write(cx)))).await;
        loop {
            match self.take_frame()? {
                Some(frame) => return Ok(frame),
                None => self.exchange().await?,
            }
        }
    }

    /// The next frame that has arrived whole. PINGRESP and DISCONNECT are dealt with here.
    pub fn take_frame(&mut self) -> Result<Option<Vec<u8>>, Error> {
        loop {
            let rest = &self.read_buffer[self.taken..];
            let Some(frame) = frame_len(rest)?.and_then(|len| rest.get(..len)) else {
                return Ok(None);
            };
            self.taken += frame.len();
            self.silent_since_ping = false;
            match Packet::decode(frame, self.version)? {
                Packet::PingResp => self.unanswered_pings = self.unanswered_pings.saturating_sub(1),
                Packet::Disconnect(Disconnect { reason, reason_string, .. }) => {
                    return Err(Error::disconnected(reason, reason_string));
                }
                _ => return Ok(Some(frame.to_vec())),
            }
        }
    }

    /// Waits until bytes can move either way, and moves them. Cancel safe.
    pub async fn exchange(&mut self) -> Result<(), Error> {
        // A socket that is always ready would otherwise keep timers from firing.
        tokio::task::yield_now().await;
        self.ping_if_due();
        let pings = !self.keep_alive.is_zero();
        let next_ping = self.last_write + self.keep_alive;
        let moved = poll_fn(|cx| match (self.write(cx), self.poll_read(cx)) {
            (true, Poll::Pending) => Poll::Ready(Ok(())),
            (_, read) => read,
        });
        tokio::select! {
            biased;
            moved = moved => moved,
            () = sleep_until(next_ping), if pings => {
                if self.silent_since_ping { Err(Error::PingTimeout) } else { Ok(()) }
            }
        }
    }

    /// Returns once the broker has read all that was sent and kept the connection, which is the
    /// only confirmation that QoS 0 can get.
    pub async fn confirm(&mut self) -> Result<(), Error> {
        self.ping();
        while self.unanswered_pings > 0 {
            self.exchange().await?;
            if let Some(frame) = self.take_frame()? {
                return Err(Error::Unexpected(Packet::decode(&frame, self.version)?.name()));
            }
        }
        Ok(())
    }

    /// Disconnects, and reads until the broker hangs up: closing with bytes unread resets the
    /// connection, and that can discard the last acknowledgements.
    pub async fn close(mut self) {
        self.send(&Packet::Disconnect(Disconnect::default()));
        self.keep_alive = Duration::ZERO;
        let drain = async {
            while self.exchange().await.is_ok() {
                self.taken = self.read_buffer.len();
            }
        };
        _ = timeout(CLOSE_TIMEOUT, drain).await;
    }

    fn ping_if_due(&mut self) {
        let idle = !self.keep_alive.is_zero() && self.last_write.elapsed() >= self.keep_alive;
        if idle && !self.silent_since_ping {
            self.ping();
        }
    }

    fn ping(&mut self) {
        self.send(&Packet::PingReq);
        self.unanswered_pings += 1;
        self.silent_since_ping = true;
        self.last_write = Instant::now();
    }

    /// Returns whether any unsent bytes were written or discarded.
    fn write(&mut self, cx: &mut Context<'_>) -> bool {
        let unwritten = &self.write_buffer[self.written..];
        if unwritten.is_empty() {
            // TLS may still hold the end of the last write.
            _ = self.stream.as_mut().poll_flush(cx);
            return false;
        }
        match self.stream.as_mut().poll_write(cx, unwritten) {
            Poll::Ready(Ok(len)) => {
                (self.written, self.last_write) = (self.written + len, Instant::now());
            }
            // Reading fails too, but first yields any DISCONNECT that gives the reason.
            Poll::Ready(Err(_)) => self.written = self.write_buffer.len(),
            Poll::Pending => return false,
        }
        if self.written == self.write_buffer.len() {
            self.write_buffer.clear();
            self.written = 0;
        }
        true
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.read_buffer.drain(..std::mem::take(&mut self.taken));
        self.read_buffer.reserve(BUFFER_BYTES);
        let read = ready!(pin!(self.stream.read_buf(&mut self.read_buffer)).poll(cx));
        Poll::Ready(match read {
            Ok(0) => Err(Error::Closed),
            Ok(_) => {
                self.silent_since_ping = false;
                Ok(())
            }
            Err(error) => Err(match error.kind() {
                ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof => Error::Closed,
                _ => error.into(),
            }),
        })
    }
}

/// A Unix socket is read and written with the same system calls, so one type serves for both.
async fn open(address: &Address) -> io::Result<TcpStream> {
    match address {
        Address::Tcp { host, port } => {
            let tcp = TcpStream::connect((host.as_str(), *port)).await?;
            tcp.set_nodelay(true).map(|()| tcp)
        }
        Address::Unix(path) => {
            let socket = OwnedFd::from(UnixStream::connect(path).await?.into_std()?);
            TcpStream::from_std(socket.into())
        }
    }
}

fn accept(connack: &ConnAck, version: Version) -> Result<BrokerLimits, Error> {
    match connack.reason {
        Reason::Success => {}
        Reason::UnsupportedProtocolVersion => return Err(Error::Version(version)),
        reason => return Err(Error::refused("the connection", reason, connack.reason_string)),
    }
    let default_window = if version == Version::V5 { u16::MAX } else { V3_WINDOW };
    let max_packet_size = connack.maximum_packet_size.map_or(usize::MAX, |size| size as usize);
    Ok(BrokerLimits {
        window: connack.receive_maximum.unwrap_or(default_window),
        max_packet_size: max_packet_size.min(MAX_PACKET_SIZE),
        max_qos: connack.maximum_qos.unwrap_or(QoS::ExactlyOnce),
        retain: connack.retain_available.unwrap_or(true),
    })
}
