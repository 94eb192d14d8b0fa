//! Accepts connections and deals them out to the workers.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinSet, spawn_local};

use crate::config::Limits;
use crate::connection::{self, Socket};
use crate::node::Node;
use crate::ports::Registered;
use crate::transport::{Arrival, ClientVerifier, Endpoint, Negotiator};
use crate::worker::{Mail, SharedWorker};

/// Open files that are kept for RocksDB, the runtimes and the admin listener.
const RESERVED_FILES: usize = 256;

/// Sockets allowed beyond `max_connections`, for handshakes, takeovers and polite refusals.
const SPARE_SOCKETS: usize = 1024;

const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// What all the listeners of a broker share.
pub struct Acceptor {
    node: Arc<Node>,
    max_sockets: AtomicUsize,
    sockets: Arc<AtomicUsize>,
    next_worker: AtomicUsize,
    negotiator: Negotiator,
}

/// Counts one socket for as long as it lives. The default is for one that no limit applies to.
#[derive(Default)]
pub struct Permit(Arc<AtomicUsize>);

/// The limit on clients: the configured one, or else what open files allow.
pub fn max_connections(limits: &Limits) -> usize {
    let sockets = max_open_sockets();
    let possible = sockets - (sockets / 16).min(SPARE_SOCKETS);
    limits.max_connections.map_or(possible, |limit| limit.min(possible))
}

fn max_open_sockets() -> usize {
    let files = getrlimit(Resource::Nofile).current.and_then(|files| files.try_into().ok());
    let files: usize = files.unwrap_or(usize::MAX);
    files - RESERVED_FILES.min(files / 2)
}

impl Acceptor {
    pub fn new(node: Arc<Node>, limits: &Limits) -> io::Result<Self> {
        let negotiator = Negotiator::start(node.mailboxes.len())?;
        let (max_sockets, sockets, next_worker) = Default::default();
        let acceptor = Self { node, max_sockets, sockets, next_worker, negotiator };
        acceptor.set_limits(limits);
        Ok(acceptor)
    }

    pub fn set_limits(&self, limits: &Limits) {
        let possible = max_connections(limits);
        if let Some(wanted) = limits.max_connections.filter(|wanted| *wanted > possible) {
            tracing::warn!(
                wanted,
                possible,
                "the limit on open files is too low for limits.max_connections; raise it with \
                 `ulimit -Hn`, or LimitNOFILE= under systemd"
            );
        }
        let max_sockets = max_open_sockets().min(possible + SPARE_SOCKETS);
        self.max_sockets.store(max_sockets, Ordering::Relaxed);
    }

    /// Accepts on the current runtime until the tasks are dropped. Connections outlive them.
    pub fn serve(self: &Arc<Self>, sockets: Registered) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        for (socket, endpoint) in sockets {
            tasks.spawn(self.clone().accept(socket, endpoint.clone()));
            let acceptor = self.clone();
            tasks.spawn(endpoint.watch_files(move |verifier| acceptor.hold_clients_to(verifier)));
        }
        tasks
    }

    /// Disconnects the clients that a new `client_ca` or `crl` no longer admits.
    fn hold_clients_to(&self, verifier: Arc<ClientVerifier>) {
        for mailbox in self.node.mailboxes.iter() {
            let verifier = verifier.clone();
            mailbox.send(Mail::call(move |worker| {
                let gate = worker.borrow().gate.clone();
                gate.renew(verifier);
                worker.borrow_mut().reload(gate);
            }));
        }
    }

    async fn accept(self: Arc<Self>, socket: TcpListener, endpoint: Arc<Endpoint>) {
        let mut last_warning: Option<Instant> = None;
        loop {
            let accepted = socket.accept().await;
            let backs_off = accepted.is_err();
            let result = accepted.and_then(|(stream, peer)| self.deal(stream, peer, &endpoint));
            let Err(error) = result else { continue };
            if last_warning.is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
                tracing::warn!(address = %endpoint.listener.bind, "cannot accept a connection: {error}");
                last_warning = Some(Instant::now());
            }
            if backs_off && error.kind() != io::ErrorKind::ConnectionAborted {
                tokio::time::sleep(ACCEPT_BACKOFF).await;
            }
        }
    }

    fn deal(
        self: &Arc<Self>,
        stream: TcpStream,
        peer: SocketAddr,
        endpoint: &Arc<Endpoint>,
    ) -> io::Result<()> {
        let permit = Permit(self.sockets.clone());
        if self.sockets.fetch_add(1, Ordering::Relaxed) >= self.max_sockets.load(Ordering::Relaxed)
        {
            let cause = "too many sockets are open (limits.max_connections, or ulimit -n)";
            return Err(io::Error::other(cause));
        }
        stream.set_nodelay(true)?;
        let (stream, endpoint, acceptor) = (stream.into_std()?, endpoint.clone(), self.clone());
        let turn = self.next_worker.fetch_add(1, Ordering::Relaxed);
        let mailbox = &self.node.mailboxes[turn % self.node.mailboxes.len()];
        mailbox.send(Mail::call(move |worker| match TcpStream::from_std(stream) {
            Ok(stream) => acceptor.welcome(worker.clone(), endpoint, stream, peer, permit),
            Err(error) => tracing::warn!(%peer, "cannot serve a connection: {error}"),
        }));
        Ok(())
    }

    /// Runs on the worker.
    fn welcome(
        self: Arc<Self>,
        worker: SharedWorker,
        endpoint: Arc<Endpoint>,
        tcp: TcpStream,
        peer: SocketAddr,
        permit: Permit,
    ) {
        let (listener, timeout) =
            (endpoint.listener.clone(), worker.borrow().config.limits.connect_timeout);
        let attempts = worker.borrow().gate.attempts.clone();
        let serve = move |arrival| {
            spawn_local(connection::serve(worker, Socket::new(arrival, permit), listener));
        };
        if endpoint.is_plain() {
            return serve(Arrival::new(Box::pin(tcp), peer));
        }
        // A task of its own, so that an idle connection keeps none of a handshake's state.
        spawn_local(async move {
            self.negotiator.negotiate(endpoint, tcp, peer, attempts, timeout).await.map(serve)
        });
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
