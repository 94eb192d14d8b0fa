//! Accepts the admin listener's connections, with or without TLS.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::Router;
use axum::response::Response;
use hyper::Request;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::caller::Bearer;
use super::seats::{Seats, Visitor};
use super::state::AdminState;
use super::token::{Gate, Tokens};
use super::{health, router};
use crate::config::Config;
use crate::error::{Cause, Error};
use crate::socket_limit::max_admin_guests;
use crate::transport::{Stream, TlsServer};

/// What a connection may buffer of a request's head. The longest URL takes 64 KiB of it.
const MAX_BUFFER_BYTES: usize = 96 << 10;

/// How long a connection may take over its handshake or a request's headers, or stay idle.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);

/// The listener's tokens and TLS certificate, which are read from files.
pub struct Access {
    /// A reload replaces them.
    pub tokens: watch::Sender<Tokens>,
    tls: Option<Arc<TlsServer>>,
}

/// Tells a handler whether anybody still waits for its response. A change goes on after a hang-up,
/// unless it asks.
#[derive(Clone)]
pub struct Requester(Weak<()>);

impl Requester {
    pub fn is_waiting(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl Access {
    pub fn load(config: &Config) -> Result<Self, Error> {
        Ok(Self { tls: load_tls(config)?, tokens: watch::Sender::new(Tokens::load(config)?) })
    }

    /// Like [`Self::load`], but makes no file.
    pub fn check(config: &Config) -> Result<(), Error> {
        load_tls(config).and_then(|_| Tokens::check(config))
    }
}

fn load_tls(config: &Config) -> Result<Option<Arc<TlsServer>>, Error> {
    let load = |tls| TlsServer::load(tls, config.admin.bind.into()).map(Arc::new);
    config.admin.tls.as_ref().map(load).transpose().map_err(|it| Error::new(Cause::AdminTls(it)))
}

pub async fn serve(mut socket: TcpListener, state: AdminState, Access { tokens, tls }: Access) {
    if let Some(tls) = tls.clone() {
        tokio::spawn(async move { tls.watch_files().await });
    }
    let gate = Gate { tokens: tokens.subscribe(), node: state.node.clone() };
    let router = router::build(state, gate.clone());
    let seats = Seats::new(max_admin_guests());
    for number in 0.. {
        let (tcp, peer) = axum::serve::Listener::accept(&mut socket).await;
        let (visitor, closed) = seats.admit(number, peer.ip()).await;
        let (router, gate, tls) = (router.clone(), gate.clone(), tls.clone());
        tokio::spawn(async move {
            let connection =
                Connection { peer, visitor, router, gate, bearer: watch::Sender::new(None) };
            tokio::select! {
                // A request that has arrived is answered first.
                biased;
                outcome = connection.serve(tcp, tls) => if let Err(error) = outcome {
                    tracing::debug!(%peer, %error, "an admin connection has failed");
                },
                Ok(()) = closed => tracing::debug!(%peer, "closed an admin connection to make room"),
                () = connection.outlast_token() => {}
            }
        });
        // The new connection reads, and one that has to close does so, before the next is accepted.
        tokio::task::yield_now().await;
    }
}

struct Connection {
    peer: SocketAddr,
    visitor: Visitor,
    router: Router,
    gate: Gate,
    /// That of its latest request.
    bearer: watch::Sender<Option<Bearer>>,
}

impl Connection {
    /// Returns a while after its token has been revoked. A peer that does not read its response
    /// would otherwise keep the tenant's seat, and its tail.
    async fn outlast_token(&self) {
        const GRACE: Duration = Duration::from_secs(10);
        let is_revoked =
            || self.bearer.borrow().as_ref().is_some_and(|it| it.is_revoked(&self.gate.node));
        loop {
            let was_revoked = is_revoked();
            tokio::time::sleep(GRACE).await;
            if was_revoked && is_revoked() {
                return;
            }
        }
    }

    async fn serve(&self, tcp: TcpStream, tls: Option<Arc<TlsServer>>) -> std::io::Result<()> {
        tcp.set_nodelay(true)?;
        let stream: Stream = match tls {
            Some(tls) => tokio::time::timeout(HEADER_TIMEOUT, tls.accept(tcp, Vec::new)).await??.0,
            None => Box::pin(tcp),
        };
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
        http.max_buf_size(MAX_BUFFER_BYTES);
        let service = service_fn(|request| self.respond(request));
        http.serve_connection(TokioIo::new(stream), service).await.map_err(std::io::Error::other)
    }

    async fn respond(&self, mut request: Request<Incoming>) -> Result<Response, Infallible> {
        let bearer = self.gate.bearer(request.headers());
        self.bearer.send_replace(bearer.clone());
        match bearer.filter(|_| !health::is_check(request.uri().path())) {
            Some(Bearer::Tenant(namespace, _)) => self.visitor.sit(Some(namespace.tenant())).await,
            Some(Bearer::Operator | Bearer::ReadOnly) => self.visitor.sit(None).await,
            None => {}
        }
        request.extensions_mut().insert(self.peer);
        // Hyper drops this future when the peer hangs up.
        let waiting = Arc::new(());
        request.extensions_mut().insert(Requester(Arc::downgrade(&waiting)));
        let mut response = TowerToHyperService::new(self.router.clone()).call(request).await?;
        if !self.visitor.may_stay() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }
}
