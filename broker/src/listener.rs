//! Accepts connections, hands them to the workers in turn, and starts a task there for each.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use keelmq_session::client::{Accepted, ClientConnection};
use keelmq_session::worker::Worker;
use tokio::net::TcpStream;
use tokio::task::{JoinSet, spawn_local, yield_now};

use crate::auth::ConnectVerifier;
use crate::config::Limits;
use crate::node::Node;
use crate::ports::Registered;
use crate::socket_limit::{OpenSockets, Permit, max_sockets};
use crate::transport::{
    Acceptor, Arrival, ClientStream, ClientVerifier, ConnectionRate, HandshakePool, Incoming,
};
use crate::worker::{Driver, LocalWorker};

const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
/// When sockets have run out, the connections that are closed to make room get this long to end.
const EVICTION_TIME: Duration = Duration::from_millis(20);
const WARNING_PERIOD: Duration = Duration::from_secs(1);

/// What all the listeners of a broker share. It outlasts reloads.
pub struct Dispatcher {
    node: Arc<Node>,
    sockets: OpenSockets,
    next_worker: AtomicUsize,
    handshakes: HandshakePool,
}

/// One listener under one config.
struct ActiveListener {
    dispatcher: Arc<Dispatcher>,
    acceptor: Arc<Acceptor>,
    connections: Arc<OpenSockets>,
    max_sockets: usize,
    connect_timeout: Duration,
    /// Shared by all listeners. `None` if there is no limit.
    rate: Option<Arc<ConnectionRate>>,
}

/// What a connection takes of the two limits.
struct Permits {
    of_broker: Permit,
    of_listener: Permit,
}

impl Dispatcher {
    pub fn new(node: Arc<Node>) -> io::Result<Self> {
        let handshakes = HandshakePool::start(node.shared.clone(), node.store.clock().clone())?;
        Ok(Self { node, sockets: OpenSockets::default(), next_worker: 0.into(), handshakes })
    }

    /// Accepts on the current runtime until the tasks are dropped. Connections outlive them.
    pub fn listen(self: &Arc<Self>, ports: Registered<'_>, limits: &Limits) -> JoinSet<()> {
        let (max_sockets, connect_timeout) = (max_sockets(limits), limits.connect_timeout);
        let rate = limits.max_connection_rate.map(|rate| Arc::new(ConnectionRate::new(rate)));
        let mut tasks = JoinSet::new();
        for (port, sockets) in ports {
            let node = self.node.clone();
            tasks.spawn(
                port.acceptor.clone().watch_files(move |it| review_certificates(&node, &it)),
            );
            let listener = Arc::new(ActiveListener {
                dispatcher: self.clone(),
                acceptor: port.acceptor.clone(),
                connections: port.connections.clone(),
                max_sockets,
                connect_timeout,
                rate: rate.clone(),
            });
            for socket in sockets {
                tasks.spawn(listener.clone().accept(socket));
            }
        }
        tasks
    }
}

impl ActiveListener {
    async fn accept(self: Arc<Self>, socket: Incoming) {
        let (mut last_warning, mut was_full) = (None::<Instant>, false);
        loop {
            let accepted = socket.accept().await;
            let backs_off = accepted.is_err();
            if self.dispatcher.sockets.count() >= self.max_sockets {
                self.make_room().await;
            }
            // A client that hangs up and returns at once may be here before its old connection ends.
            if self.is_full() && !was_full {
                tokio::time::sleep(EVICTION_TIME).await;
            }
            was_full = self.is_full();
            let Err(error) = accepted.and_then(|arrival| self.dispatch(arrival)) else {
                continue;
            };
            if last_warning.is_none_or(|at| at.elapsed() >= WARNING_PERIOD) {
                let address = &self.acceptor.listener.bind;
                tracing::warn!(%address, "cannot accept a connection: {error}");
                last_warning = Some(Instant::now());
            }
            if backs_off && error.kind() != io::ErrorKind::ConnectionAborted {
                tokio::time::sleep(ACCEPT_BACKOFF).await;
            }
        }
    }

    fn max_connections(&self) -> usize {
        self.acceptor.listener.max_connections.unwrap_or(usize::MAX)
    }

    fn is_full(&self) -> bool {
        self.connections.count() >= self.max_connections()
    }

    /// Sockets on which nobody logs in must not keep out the clients that do.
    async fn make_room(&self) {
        let Node { shared, store, .. } = &*self.dispatcher.node;
        if shared.budgets.evict_stalled_logins(store.clock().uptime()) {
            tokio::time::sleep(EVICTION_TIME).await;
        }
    }

    /// Moves a new socket to the next worker.
    fn dispatch(self: &Arc<Self>, arrival: Arrival) -> io::Result<()> {
        let Dispatcher { node, sockets, next_worker, .. } = &*self.dispatcher;
        let (peer, limit) = (arrival.peer(), self.max_connections());
        let Some(of_listener) = self.connections.acquire(limit) else {
            let address = &self.acceptor.listener.bind;
            tracing::warn!(%peer, %address, limit, "closed: the listener is at its max_connections");
            return Ok(());
        };
        let of_broker = sockets.acquire(self.max_sockets).ok_or_else(|| {
            io::Error::other("too many sockets are open (limits.max_connections, or ulimit -n)")
        })?;
        let permits = Permits { of_broker, of_listener };
        let (tcp, listener) = (arrival.detach()?, self.clone());
        let index = next_worker.fetch_add(1, Ordering::Relaxed) % node.workers.len();
        node.workers[index].send(move |worker| match TcpStream::from_std(tcp) {
            Ok(tcp) => listener.handshake(worker.clone(), tcp, peer, permits),
            Err(error) => tracing::warn!(%peer, "cannot serve a connection: {error}"),
        });
        Ok(())
    }

    /// Runs the transport's handshakes, if it has any, and then serves the client.
    fn handshake(
        self: Arc<Self>,
        worker: Rc<LocalWorker>,
        tcp: TcpStream,
        peer: SocketAddr,
        permits: Permits,
    ) {
        if self.acceptor.is_plain() {
            return self.serve(worker, ClientStream::plain(tcp, peer), permits);
        }
        // A task of its own, so that an idle connection keeps none of a handshake's state.
        spawn_local(async move {
            let (pool, acceptor) = (&self.dispatcher.handshakes, self.acceptor.clone());
            let done = pool.handshake(acceptor, tcp, peer, self.rate.clone(), self.connect_timeout);
            if let Some(client) = done.await {
                self.serve(worker, client, permits);
            }
        });
    }

    /// Starts the task that drives the client's connection until it is closed.
    fn serve(&self, worker: Rc<LocalWorker>, mut client: ClientStream, permits: Permits) {
        let (listener, peer) = (self.acceptor.listener.clone(), client.peer);
        // A TLS listener has counted the attempt before its handshake.
        let rate = self.rate.as_ref().filter(|_| listener.tls.is_none());
        let is_within_rate = rate.is_none_or(|rate| rate.allow(peer.ip()));
        let verifier = Box::new(ConnectVerifier::new(worker.auth.clone(), listener, &mut client));
        let (accepted, now) = (Accepted { peer, verifier, is_within_rate }, worker.now().uptime);
        let mut connection = worker.with(|worker| ClientConnection::new(accepted, worker, now));
        let mut driver = Driver::new(worker);
        driver.set_stream(Some(client.stream));
        // Every idle connection holds this future, so the closing is boxed.
        spawn_local(async move {
            let close = loop {
                if let Some(last) = poll_fn(|cx| driver.poll(&mut connection, cx)).await {
                    break Box::pin(driver.close(last));
                }
                yield_now().await;
            };
            // The client may connect again as soon as it has its last packet.
            drop(permits.of_listener);
            close.await;
            drop(permits.of_broker);
        });
    }
}

/// Disconnects the clients that a new `client_ca` or `crl` no longer admits.
fn review_certificates(node: &Node, verifier: &Arc<ClientVerifier>) {
    for worker in &node.workers {
        let verifier = verifier.clone();
        worker.send(move |worker| {
            worker.auth.get().renew(verifier);
            worker.with(Worker::review_logins);
        });
    }
}
