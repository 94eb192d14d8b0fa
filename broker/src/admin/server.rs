//! Accepts the admin listener's connections, with or without TLS.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};

use super::router;
use super::state::AdminState;
use super::token::Tokens;
use crate::config::Config;
use crate::error::{Cause, Error};
use crate::transport::{Stream, TlsServer};

/// Further connections wait in the kernel's backlog, so they cannot use up the broker's open files.
const MAX_CONNECTIONS: usize = 64;

/// How long a connection may take over its handshake or a request's headers, or stay idle.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);

/// The listener's tokens and TLS certificate, which are read from files.
pub struct Access {
    /// A reload replaces them.
    pub tokens: watch::Sender<Tokens>,
    tls: Option<Arc<TlsServer>>,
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
    let load = |tls| TlsServer::load(tls, config.admin.bind).map(Arc::new);
    config.admin.tls.as_ref().map(load).transpose().map_err(|it| Error::new(Cause::AdminTls(it)))
}

pub async fn serve(mut socket: TcpListener, state: AdminState, Access { tokens, tls }: Access) {
    if let Some(tls) = tls.clone() {
        tokio::spawn(async move { tls.watch_files().await });
    }
    let router = router::build(state, tokens.subscribe());
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let (stream, peer) = axum::serve::Listener::accept(&mut socket).await;
        let connection = serve_connection(stream, peer, tls.clone(), router.clone());
        tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!(%peer, %error, "an admin connection has failed");
            }
            drop(permit);
        });
    }
}

async fn serve_connection(
    tcp: TcpStream,
    peer: SocketAddr,
    tls: Option<Arc<TlsServer>>,
    router: Router,
) -> std::io::Result<()> {
    tcp.set_nodelay(true)?;
    let stream: Stream = match tls {
        Some(tls) => tokio::time::timeout(HEADER_TIMEOUT, tls.accept(tcp)).await??.0,
        None => Box::pin(tcp),
    };
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer);
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    http.serve_connection(TokioIo::new(stream), service).await.map_err(std::io::Error::other)
}
