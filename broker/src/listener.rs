//! Accepts connections and deals them out to the workers.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use socket2::{Domain, Type};
use tokio::net::{TcpListener, TcpStream};

use crate::config::{Limits, Listener};
use crate::connection::{self, Socket};
use crate::error::{Cause, Error};
use crate::node::Node;
use crate::worker::Mail;

/// Open files that are kept for RocksDB, the runtimes and the admin listener.
const RESERVED_FILES: usize = 256;

/// Sockets allowed beyond `max_connections`, for handshakes, takeovers and polite refusals.
const SPARE_SOCKETS: usize = 1024;

/// The kernel lowers this to its own limit.
const BACKLOG: i32 = 65_535;

const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// What all the listeners of a broker share.
pub struct Acceptor {
    node: Arc<Node>,
    max_sockets: usize,
    sockets: Arc<AtomicUsize>,
    next_worker: AtomicUsize,
}

/// Counts one socket for as long as it lives.
pub struct Permit(Arc<AtomicUsize>);

/// `key` names the setting that `address` comes from.
pub fn bind(key: String, address: SocketAddr) -> Result<std::net::TcpListener, Error> {
    let bind = || {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Ok(socket.into())
    };
    bind().map_err(|cause| Error::new(Cause::Bind { key, address, cause }))
}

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
    pub fn new(node: Arc<Node>, limits: &Limits) -> Self {
        let max_sockets = max_open_sockets().min(max_connections(limits) + SPARE_SOCKETS);
        Self { node, max_sockets, sockets: Arc::default(), next_worker: AtomicUsize::new(0) }
    }

    pub async fn accept(self: Arc<Self>, socket: TcpListener, listener: Arc<Listener>) {
        let mut last_warning: Option<Instant> = None;
        loop {
            let accepted = socket.accept().await;
            let backs_off = accepted.is_err();
            let result = accepted.and_then(|(stream, peer)| self.deal(stream, peer, &listener));
            let Err(error) = result else { continue };
            if last_warning.is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
                tracing::warn!(address = %listener.bind, "cannot accept a connection: {error}");
                last_warning = Some(Instant::now());
            }
            if backs_off && error.kind() != io::ErrorKind::ConnectionAborted {
                tokio::time::sleep(ACCEPT_BACKOFF).await;
            }
        }
    }

    fn deal(
        &self,
        stream: TcpStream,
        peer: SocketAddr,
        listener: &Arc<Listener>,
    ) -> io::Result<()> {
        let permit = Permit(self.sockets.clone());
        if self.sockets.fetch_add(1, Ordering::Relaxed) >= self.max_sockets {
            let cause = "too many sockets are open (limits.max_connections, or ulimit -n)";
            return Err(io::Error::other(cause));
        }
        stream.set_nodelay(true)?;
        let (stream, listener) = (stream.into_std()?, listener.clone());
        let turn = self.next_worker.fetch_add(1, Ordering::Relaxed);
        let mailbox = &self.node.mailboxes[turn % self.node.mailboxes.len()];
        mailbox.send(Mail::call(move |worker| match TcpStream::from_std(stream) {
            Ok(stream) => {
                let socket = Socket::new(stream, peer, permit);
                tokio::task::spawn_local(connection::serve(worker.clone(), socket, listener));
            }
            Err(error) => tracing::warn!(%peer, "cannot serve a connection: {error}"),
        }));
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
