//! What MQTT is wrapped in: a PROXY header, TLS and WebSocket, from the outside in.

mod dial;
mod negotiator;
mod proxy;
mod tls;
mod websocket;

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

pub use self::dial::{dial, load_connector};
pub use self::negotiator::Negotiator;
pub use self::tls::{
    Certificate, ClientVerifier, Connector, FileError, Server as TlsServer, check_client_ca,
    client_config, explain_distrust,
};
use crate::config::{Listener, Transport};
use crate::error::{Cause, Error};
use crate::rate::{Attempts, TOO_OFTEN};

/// The bytes of MQTT packets. A write that is not taken whole must be offered again.
pub type Stream = Pin<Box<dyn Duplex>>;

pub trait Duplex: AsyncRead + AsyncWrite + Send {}

impl<S: AsyncRead + AsyncWrite + Send> Duplex for S {}

/// A listener's settings, with the files that they name.
pub struct Endpoint {
    pub listener: Arc<Listener>,
    tls: Option<Arc<tls::Server>>,
}

/// A connection that is ready for its CONNECT.
pub struct Arrival {
    pub stream: Stream,
    pub peer: SocketAddr,
    pub certificate: Option<Box<Certificate>>,
    /// The site of the web page that has connected, unless it is on loopback or the listener's host.
    pub foreign_origin: Option<Box<str>>,
}

impl Arrival {
    pub fn new(stream: Stream, peer: SocketAddr) -> Self {
        Self { stream, peer, certificate: None, foreign_origin: None }
    }
}

impl Endpoint {
    /// `index` is the listener's place in the config.
    pub fn load(index: usize, listener: &Listener) -> Result<Self, Error> {
        let tls = listener.tls.as_ref().map(|tls| tls::Server::load(tls, listener.bind));
        let tls = tls.transpose().map_err(|cause| Error::new(Cause::Tls { index, cause }))?;
        Ok(Self { listener: Arc::new(listener.clone()), tls: tls.map(Arc::new) })
    }

    /// Whether the first byte of a connection is already MQTT.
    pub fn is_plain(&self) -> bool {
        let Listener { transport, tls, proxies, .. } = &*self.listener;
        *transport == Transport::Tcp && tls.is_none() && proxies.is_empty()
    }

    /// Takes up changed certificates for as long as it is polled. `enforce` is shown what
    /// clients are held to, at once and after each change.
    pub async fn watch_files(self: Arc<Self>, enforce: impl Fn(Arc<ClientVerifier>)) {
        if let Some(tls) = &self.tls {
            tokio::join!(tls.watch_files(), tls.report_verifiers(enforce));
        }
    }

    /// Runs the handshakes. A PROXY header changes `peer`, also if a later step fails.
    async fn negotiate(
        &self,
        mut tcp: TcpStream,
        peer: &mut SocketAddr,
        attempts: Option<&Attempts>,
    ) -> io::Result<Arrival> {
        if !self.listener.proxies.is_empty() {
            *peer = proxy::accept(&mut tcp, *peer, &self.listener.proxies).await?;
        }
        let (stream, certificate) = match &self.tls {
            // A CONNACK could say why, but the handshake is the cost that the limit is to spare.
            Some(_) if attempts.is_some_and(|it| !it.allow(peer.ip())) => {
                return Err(invalid(TOO_OFTEN.detail));
            }
            Some(tls) => tls.accept(tcp).await?,
            None => (Box::pin(tcp) as Stream, None),
        };
        let (stream, foreign_origin) = match self.listener.transport {
            Transport::Tcp => (stream, None),
            Transport::WebSocket => websocket::accept(stream, self.tls.is_some()).await?,
        };
        Ok(Arrival { stream, peer: *peer, certificate, foreign_origin })
    }
}

/// An error of this kind is the peer's fault, and is logged as a warning.
fn invalid(detail: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, detail.into())
}
