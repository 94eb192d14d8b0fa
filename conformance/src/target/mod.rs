//! Where a broker is and how to reach it: TCP, TLS, WebSocket, or WebSocket over TLS.

mod tls;
mod websocket;

use std::path::PathBuf;
use std::{fmt, io, str::FromStr};

use percent_encoding::percent_decode_str;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, rustls::pki_types::ServerName};
use url::{Host, Url};

pub(crate) use tls::acceptor;
pub(crate) use websocket::ByteStream;
pub use websocket::WebSocket;

/// An ordered stream of bytes in both directions. Writes may wait for a flush.
pub type Stream = Box<dyn Duplex>;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Duplex for T {}

/// A broker's address, with the credentials and TLS settings for it.
#[derive(Clone)]
pub struct Target {
    pub transport: Transport,
    pub host: Host,
    pub port: u16,
    /// The path and query of a WebSocket URL.
    pub path: String,
    pub username: Option<String>,
    pub password: Option<Vec<u8>>,
    tls: Option<TlsConnector>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Mqtt,
    Mqtts,
    Ws,
    Wss,
}

impl Transport {
    pub fn is_websocket(self) -> bool {
        matches!(self, Self::Ws | Self::Wss)
    }
}

/// Credentials and TLS settings, as command-line flags.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// User name; overrides one in the URL
    #[arg(short, long)]
    pub username: Option<String>,
    /// Password; overrides one in the URL
    #[arg(short = 'P', long)]
    pub password: Option<String>,
    /// PEM certificates to trust instead of the system's
    #[arg(long, value_name = "FILE")]
    pub cafile: Option<PathBuf>,
    /// PEM client certificate chain
    #[arg(long, value_name = "FILE", requires = "key")]
    pub cert: Option<PathBuf>,
    /// PEM private key of the client certificate
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
    /// Accept any server certificate
    #[arg(long)]
    pub insecure: bool,
}

/// A URL or TLS setting that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("invalid broker URL: {0}; write it like mqtt://host:1883, or with mqtts, ws or wss")]
    Url(String),
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("cannot set up TLS: {0}")]
    Tls(String),
}

impl Target {
    /// Reads `scheme://[user[:password]@]host[:port][/path]`, and the files that `options` names.
    pub fn new(url: &str, options: &Options) -> Result<Self, Error> {
        let url = Url::parse(url).map_err(|error| Error::Url(error.to_string()))?;
        let (transport, default_port) = match url.scheme() {
            "mqtt" => (Transport::Mqtt, 1883),
            "mqtts" => (Transport::Mqtts, 8883),
            "ws" => (Transport::Ws, 80),
            "wss" => (Transport::Wss, 443),
            other => return Err(Error::Url(format!("unknown scheme {other:?}"))),
        };
        let username = Some(url.username()).filter(|name| !name.is_empty());
        let username =
            username.map(|name| percent_decode_str(name).decode_utf8_lossy().into_owned());
        let password = url.password().map(|password| percent_decode_str(password).collect());
        let secure = matches!(transport, Transport::Mqtts | Transport::Wss);
        Ok(Self {
            transport,
            host: url.host().ok_or_else(|| Error::Url("no host".into()))?.to_owned(),
            port: url.port().unwrap_or(default_port),
            path: url[url::Position::BeforePath..url::Position::AfterQuery].to_owned(),
            username: options.username.clone().or(username),
            password: options.password.clone().map(String::into_bytes).or(password),
            tls: secure.then(|| tls::connector(options)).transpose()?,
        })
    }

    /// Opens a connection that is ready for a CONNECT. The caller sets the deadline.
    pub async fn open(&self) -> io::Result<Stream> {
        if self.transport.is_websocket() {
            let socket = self.open_websocket("mqtt").await?;
            return Ok(Box::new(ByteStream::new(socket)));
        }
        self.open_socket().await
    }

    /// Opens a WebSocket, for control over its frames. The server must select one of `subprotocols`.
    pub async fn open_websocket(&self, subprotocols: &str) -> io::Result<WebSocket> {
        Ok(self.negotiate_websocket(subprotocols).await?.0)
    }

    /// Like [`Target::open_websocket`], and tells which subprotocol the server selected.
    pub async fn negotiate_websocket(&self, subprotocols: &str) -> io::Result<(WebSocket, String)> {
        let query = self.path.find('?').map_or("", |at| &self.path[at..]);
        let url = format!("{self}{query}");
        websocket::handshake(&url, subprotocols, self.open_socket().await?).await
    }

    /// Opens TCP, and TLS if the scheme has it.
    pub async fn open_socket(&self) -> io::Result<Stream> {
        let host = match &self.host {
            Host::Ipv6(address) => address.to_string(),
            host => host.to_string(),
        };
        let socket = TcpStream::connect((host.as_str(), self.port)).await?;
        socket.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return Ok(Box::new(socket)) };
        let name = ServerName::try_from(host).map_err(io::Error::other)?;
        Ok(Box::new(tls.connect(name, socket).await?))
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self, Error> {
        Self::new(url, &Options::default())
    }
}

/// The URL, without credentials or the query, which may hold a token.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match self.transport {
            Transport::Mqtt => "mqtt",
            Transport::Mqtts => "mqtts",
            Transport::Ws => "ws",
            Transport::Wss => "wss",
        };
        let path = self.path.split('?').next().unwrap_or_default();
        write!(f, "{scheme}://{}:{}{path}", self.host, self.port)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
