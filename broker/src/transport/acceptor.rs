//! Runs the handshakes that a listener needs before MQTT begins.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use keelmq_session::rate::TOO_OFTEN;
use tokio::net::TcpStream;

use super::connection_rate::ConnectionRate;
use super::metered::Meter;
use super::stream::{Stream, invalid};
use super::tls::{self, Certificate, ClientVerifier, FileError};
use super::{proxy, websocket};
use crate::config::{Listener, Transport};

/// A listener's settings, with the files that they name.
pub struct Acceptor {
    pub listener: Arc<Listener>,
    tls: Option<Arc<tls::Server>>,
}

/// A client's stream that is ready for its CONNECT, with what the handshakes have shown.
pub struct ClientStream {
    pub stream: Stream,
    /// From the PROXY header, if there is one.
    pub peer: SocketAddr,
    /// Only one that has been verified.
    pub certificate: Option<Box<Certificate>>,
    /// The site of the web page that has connected, unless it is on loopback or the listener's host
    /// and the listener is without `strict_origins`.
    pub foreign_origin: Option<Box<str>>,
}

impl ClientStream {
    pub fn plain(tcp: TcpStream, peer: SocketAddr) -> Self {
        Self { stream: Box::pin(tcp), peer, certificate: None, foreign_origin: None }
    }
}

impl Acceptor {
    pub fn load(listener: &Listener) -> Result<Self, FileError> {
        let tls = listener.tls.as_ref().map(|tls| tls::Server::load(tls, listener.bind.clone()));
        Ok(Self { listener: Arc::new(listener.clone()), tls: tls.transpose()?.map(Arc::new) })
    }

    /// Whether the first byte of a connection is already MQTT.
    pub fn is_plain(&self) -> bool {
        let Listener { transport, tls, proxies, .. } = &*self.listener;
        *transport == Transport::Tcp && tls.is_none() && proxies.is_empty()
    }

    /// Reloads the TLS files whenever they change. `enforce` gets the verifier of client
    /// certificates, at once and after each change.
    pub async fn watch_files(self: Arc<Self>, enforce: impl Fn(Arc<ClientVerifier>)) {
        if let Some(tls) = &self.tls {
            tokio::join!(tls.watch_files(), tls.report_verifiers(enforce));
        }
    }

    /// Runs the handshakes. A PROXY header changes `peer`, also if a later step fails.
    pub(super) async fn handshake(
        &self,
        mut tcp: TcpStream,
        peer: &mut SocketAddr,
        rate: Option<&ConnectionRate>,
        meter: &Meter,
    ) -> io::Result<ClientStream> {
        if !self.listener.proxies.is_empty() {
            *peer = proxy::accept(&mut tcp, *peer, &self.listener.proxies).await?;
        }
        let tcp = meter.attach(tcp);
        let (stream, certificate) = match &self.tls {
            // The limit exists to spare the cost of handshakes, so this client gets no CONNACK.
            Some(_) if rate.is_some_and(|it| !it.allow(peer.ip())) => {
                return Err(invalid(TOO_OFTEN.detail));
            }
            Some(tls) => tls.accept(tcp, || meter.first_bytes()).await?,
            None => (Box::pin(tcp) as Stream, None),
        };
        let (stream, foreign_origin) = match self.listener.transport {
            Transport::Tcp => (stream, None),
            Transport::WebSocket => websocket::accept(stream, &self.listener).await?,
        };
        Ok(ClientStream { stream, peer: *peer, certificate, foreign_origin })
    }
}
