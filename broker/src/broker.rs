//! Starts and stops a broker's threads: the commit thread, the workers, and one for the listeners.

use std::net::{SocketAddr, TcpListener};
use std::num::NonZero;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use keelmq_cluster::ClusterThreads;
use keelmq_storage::checkpoint::{DataDir, RocksDisk};
use keelmq_storage::disk::{self};
use keelmq_storage::store::{CommitThread, Engine, Settings, Store};
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, watch};

use crate::auth::Gate;
use crate::bridge::{self, Bridges, BrokerId, Plan};
use crate::config::{Durability, Listener};
use crate::error::Cause;
use crate::listener::Acceptor;
use crate::node::Node;
use crate::ports::{self, Ports};
use crate::registry::Registry;
use crate::reload::{Listening, ReloadReply, ReloadRequests, Reloadable, Reloaded};
use crate::routes::SharedRoutes;
use crate::stats::sys;
use crate::worker::{self, Courier, Mailbox, StoreHost};
use crate::{Config, Error, admin, cluster, declaration, inquiry};

/// A running broker. It has threads of its own, so it works with or without an async runtime.
///
/// Dropping it shuts it down.
pub struct Broker {
    listeners: Vec<SocketAddr>,
    admin: Option<SocketAddr>,
    /// `None` while it starts and stops.
    reloadable: Option<Reloadable>,
    /// The threads run until this is dropped.
    running: Option<watch::Sender<()>>,
    threads: Vec<JoinHandle<()>>,
    storing: Option<Storing>,
    /// It changes when the broker cannot go on.
    failure: watch::Receiver<()>,
}

enum Storing {
    Alone(CommitThread),
    Clustered(ClusterThreads),
}

impl Broker {
    /// Recovers the data folder, and returns once every listener accepts connections. A node of a
    /// cluster refuses clients until it has found the others.
    pub fn start(config: Config) -> Result<Self, Error> {
        Self::start_with(config, None)
    }

    /// Like [`start`](Self::start), for a program that can read its config again. The program
    /// receives a request whenever an operator runs `keelmq reload`, which otherwise fails.
    pub fn start_with_reloads(config: Config) -> Result<(Self, ReloadRequests), Error> {
        let (reloader, requests) = mpsc::channel(1);
        Ok((Self::start_with(config, Some(reloader))?, ReloadRequests(requests)))
    }

    fn start_with(
        config: Config,
        reloader: Option<mpsc::Sender<ReloadReply>>,
    ) -> Result<Self, Error> {
        config.validate()?;
        let config = Arc::new(config);
        let gates = watch::Sender::new(Arc::new(Gate::load(config.clone(), None)?));
        let bridges = Plan::load_all(&config)?;
        let (name, shards) = (config.node.name.as_deref(), config.storage.shards);
        let dir = DataDir::open(&config.node.data_dir, name, shards).map_err(Error::new)?;
        gates.borrow().prepare_decoys();
        // Before the data is recovered, so that a port in use is reported at once.
        let ports = Ports::default().prepare(&config.listeners)?;
        let admin =
            config.admin.enabled.then(|| ports::bind("admin.bind".into(), config.admin.bind));
        let admin = admin.transpose()?;
        let access = config.admin.enabled.then(|| admin::Access::load(&config)).transpose()?;

        let (fail, failure) = watch::channel(());
        let (node, storing) =
            open(dir, gates.subscribe(), reloader, move || fail.send_replace(()))?;
        let (running, is_running) = watch::channel(());
        let mut broker = Self {
            listeners: ports.iter().map(|port| port.address).collect(),
            admin: admin.as_ref().and_then(|socket| socket.local_addr().ok()),
            reloadable: None,
            running: Some(running),
            threads: Vec::new(),
            storing: Some(storing),
            failure,
        };
        for index in 0..node.mailboxes.len() {
            let worker =
                worker::spawn(index, node.clone(), gates.borrow().clone(), is_running.clone());
            broker.threads.push(worker.map_err(thread_error)?);
        }
        bridge::configure(&node, bridges);
        sys::start(&node, config.node.sys_interval);
        let tokens = access.as_ref().map(|access| access.tokens.clone());
        let listening = listen(&node, &config, ports, admin.zip(access), is_running);
        let (listening, thread) = listening.map_err(thread_error)?;
        broker.threads.push(thread);
        broker.announce(&node, &config);
        broker.reloadable = Some(Reloadable { node, gates, tokens, listening });
        Ok(broker)
    }

    /// Takes up `config`, and reads the files that it names again. It blocks until that is done.
    ///
    /// After an error nothing has changed. Clients that the new config would not admit are
    /// disconnected.
    pub fn reload(&mut self, config: Config) -> Result<Reloaded, Error> {
        let reloadable = self.reloadable.as_mut().expect("a broker that is handed out has started");
        let reloaded = reloadable.reload(config)?;
        self.listeners = reloadable.listening.ports.iter().map(|port| port.address).collect();
        Ok(reloaded)
    }

    /// The addresses of the MQTT listeners, in the config's order and with their real ports.
    pub fn listeners(&self) -> &[SocketAddr] {
        &self.listeners
    }

    /// The address of the admin listener, if it is enabled.
    pub fn admin(&self) -> Option<SocketAddr> {
        self.admin
    }

    /// Waits until the broker cannot go on, as when its data is damaged. It then acknowledges
    /// nothing more, and [`shutdown`](Self::shutdown) returns the cause.
    pub async fn failed(&self) {
        _ = self.failure.clone().changed().await;
    }

    /// Tells MQTT 5 clients why, closes all connections and checkpoints the data. It blocks
    /// until that is done, and waits at most five seconds for clients.
    pub fn shutdown(mut self) -> Result<(), Error> {
        self.stop()
    }

    fn stop(&mut self) -> Result<(), Error> {
        let Some(storing) = self.storing.take() else { return Ok(()) };
        let (Storing::Alone(commit) | Storing::Clustered(ClusterThreads { commit, .. })) = &storing;
        commit.give_up_on_errors();
        (self.reloadable, self.running) = (None, None);
        let mut result = Ok(());
        for thread in self.threads.drain(..) {
            let name = thread.thread().name().unwrap_or_default().to_owned();
            result = result.and(thread.join().map_err(|_| Error::new(Cause::Panic(name))));
        }
        match storing {
            Storing::Alone(thread) => thread.stop().map_err(Error::new).and(result),
            Storing::Clustered(threads) => threads.stop().map_err(Error::new).and(result),
        }
    }

    fn announce(&self, node: &Node, config: &Config) {
        let mqtt = config.listeners.iter().map(Listener::scheme).zip(&self.listeners);
        for (protocol, address) in mqtt.chain(self.admin.iter().map(|address| ("admin", address))) {
            tracing::info!(protocol, %address, "listening");
        }
        let (version, data_dir) = (env!("CARGO_PKG_VERSION"), &*node.data_dir.to_string_lossy());
        tracing::info!(version, node = node.name, data_dir, "ready");
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            tracing::error!("{error}");
        }
    }
}

fn open(
    dir: DataDir,
    gates: watch::Receiver<Arc<Gate>>,
    reloader: Option<mpsc::Sender<ReloadReply>>,
    on_failure: impl FnOnce() + Clone + Send + 'static,
) -> Result<(Arc<Node>, Storing), Error> {
    let gate = gates.borrow().clone();
    let config = &gate.config;
    let (name, started) = (dir.name().to_owned(), Instant::now());
    let data_dir = dir.path().to_owned();
    let settings = Settings {
        shards: dir.shards(),
        durability: match config.storage.durability {
            Durability::Fsync => disk::Durability::Fsync,
            Durability::Os => disk::Durability::Os,
        },
        declaration: declaration::of(config),
    };
    let disk = RocksDisk::open(dir, config.storage.min_free_space).map_err(Error::new)?;
    let cores = || thread::available_parallelism().map_or(1, NonZero::get).min(256);
    let workers = config.node.workers.unwrap_or_else(cores);
    let mailboxes: Arc<[Mailbox]> = (0..workers).map(|_| Mailbox::default()).collect();
    let routes = SharedRoutes::default();
    routes.write().set_gate(&gate);
    let host = StoreHost::new(routes.clone(), Courier::new(mailboxes.clone()), gates);
    let (disk, registry) = (Box::new(disk), Arc::<Registry>::default());
    let (store, cluster, storing) = if let Some(cluster) = &config.cluster {
        let (stored, served) = ((name.clone(), disk as _, settings), (host, registry.clone()));
        let (store, cluster, threads) = cluster::join(cluster, stored, served, on_failure)?;
        cluster.digests.send_replace(cluster::digests::of(config));
        (store, Some(cluster), Storing::Clustered(threads))
    } else {
        let open = |disk, wall, _| Engine::open(disk, settings, host, wall);
        let (store, thread) = Store::start(disk, open, |_| on_failure()).map_err(Error::new)?;
        (store, None, Storing::Alone(thread))
    };
    let node = Node {
        bridges: Bridges::new(BrokerId::load(config, &name), !config.bridges.is_empty()),
        name,
        started,
        data_dir,
        store,
        shards: config.storage.shards,
        routes,
        registry,
        cluster,
        sys: Default::default(),
        oldest: Default::default(),
        reloader,
        mailboxes,
    };
    Ok((Arc::new(node), storing))
}

/// Starts the thread that accepts connections and serves the admin API.
fn listen(
    node: &Arc<Node>,
    config: &Config,
    ports: Ports,
    admin: Option<(TcpListener, admin::Access)>,
    mut running: watch::Receiver<()>,
) -> std::io::Result<(Listening, JoinHandle<()>)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let spawn_tasks = |runtime: &Runtime| {
        let _context = runtime.enter();
        let acceptor = Arc::new(Acceptor::new(node.clone(), &config.limits)?);
        let accepting = acceptor.serve(ports.register()?);
        runtime.spawn(admin::bridges::warn_of_orphans(node.clone()));
        if let Some(cluster) = &config.cluster {
            runtime.spawn(cluster::send_clients_away(node.clone(), cluster.drain_rate));
            runtime.spawn(inquiry::serve(node.clone()));
            runtime.spawn(cluster::differences::watch(node.clone()));
        }
        if let Some((socket, access)) = admin {
            let socket = tokio::net::TcpListener::from_std(socket)?;
            runtime.spawn(admin::serve(socket, node.clone(), access));
        }
        Ok(Listening { ports, acceptor, accepting, runtime: runtime.handle().clone() })
    };
    let listening = match spawn_tasks(&runtime) {
        Ok(listening) => listening,
        Err(error) => {
            // A plain drop would panic in the async context of an embedding program.
            runtime.shutdown_background();
            return Err(error);
        }
    };
    let run = move || runtime.block_on(async { while running.changed().await.is_ok() {} });
    Ok((listening, thread::Builder::new().name("keelmq-listen".into()).spawn(run)?))
}

fn thread_error(cause: std::io::Error) -> Error {
    Error::new(Cause::Thread(cause))
}
