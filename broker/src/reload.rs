//! Changes the config of a running broker. All that can fail is done before anything changes.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use keelmq_storage::request::Request;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use crate::admin::Tokens;
use crate::auth::Gate;
use crate::bridge::{self, Plan};
use crate::error::Cause;
use crate::listener::Acceptor;
use crate::node::Node;
use crate::ports::Ports;
use crate::worker::Mail;
use crate::{Config, Error, cluster, declaration};

/// How long a reload waits for the shards, of which some may be down.
const DECLARE_TIMEOUT: Duration = Duration::from_secs(3);

/// The outcome of [`Broker::reload`](crate::Broker::reload).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reloaded {
    /// The keys that have changed, but keep their old value until the broker is restarted.
    pub needs_restart: Vec<&'static str>,
}

/// The reloads that operators ask for through the admin API. See
/// [`Broker::start_with_reloads`](crate::Broker::start_with_reloads).
pub struct ReloadRequests(pub(crate) tokio::sync::mpsc::Receiver<ReloadReply>);

/// Asks the program to read its config again, and pass it to
/// [`Broker::reload`](crate::Broker::reload).
pub struct ReloadRequest(ReloadReply);

impl ReloadRequests {
    /// Waits for the next request, or returns `None` once the broker has stopped. It is cancel
    /// safe.
    pub async fn recv(&mut self) -> Option<ReloadRequest> {
        self.0.recv().await.map(ReloadRequest)
    }
}

impl ReloadRequest {
    /// Tells the operator how the reload went.
    pub fn reply(self, outcome: Result<Reloaded, Error>) {
        _ = self.0.send(outcome.map_err(|error| error.to_string()));
    }
}

/// Takes the outcome of a reload that the admin API has asked for.
pub type ReloadReply = oneshot::Sender<Result<Reloaded, String>>;

/// What a reload replaces.
pub struct Reloadable {
    pub node: Arc<Node>,
    /// The commit thread listens to this.
    pub gates: watch::Sender<Arc<Gate>>,
    /// `None` without an admin listener.
    pub tokens: Option<watch::Sender<Tokens>>,
    pub listening: Listening,
}

pub struct Listening {
    pub ports: Ports,
    pub acceptor: Arc<Acceptor>,
    pub accepting: JoinSet<()>,
    /// That of the thread which accepts.
    pub runtime: Handle,
}

impl Reloadable {
    pub fn reload(&mut self, mut config: Config) -> Result<Reloaded, Error> {
        config.validate()?;
        let old = self.gates.borrow().clone();
        let needs_restart = keep_fixed_keys(&old.config, &mut config);
        let config = Arc::new(config);
        let gate = Arc::new(Gate::load(config.clone(), Some(&old))?);
        let bridges = Plan::load_all(&config)?;
        let ports = self.listening.ports.prepare(&config.listeners)?;
        let runtime = self.listening.runtime.clone();
        let _context = runtime.enter();
        let sockets = ports.register().map_err(|cause| Error::new(Cause::Accept(cause)))?;
        // Last of what can fail, since it makes a new token in place of one that was deleted.
        if let Some(tokens) = &self.tokens {
            tokens.send_replace(Tokens::load(&config)?);
        }

        self.install(gate);
        // A node that is out of touch with its cluster makes the new queues when it is back.
        _ = bridge::configure(&self.node, bridges).recv_timeout(config.limits.connect_timeout);
        let Listening { ports: known, acceptor, accepting, .. } = &mut self.listening;
        acceptor.set_limits(&config.limits);
        *accepting = acceptor.serve(sockets);
        for new in ports.iter().filter(|new| known.iter().all(|it| it.address != new.address)) {
            let (protocol, address) = (new.endpoint.listener.scheme(), new.address);
            tracing::info!(protocol, %address, "listening");
        }
        *known = ports;
        Ok(Reloaded { needs_restart })
    }

    /// Returns once every worker has held its clients to `gate`.
    fn install(&self, gate: Arc<Gate>) {
        // The store goes first, to judge the wills of the clients that are about to be dismissed.
        self.gates.send_replace(gate.clone());
        self.node.routes.write().set_gate(&gate);
        if let Some(membership) = &self.node.cluster {
            membership.digests.send_replace(cluster::digests::of(&gate.config));
        }
        let declared = self.declare(&gate.config);
        let (busy, all_done) = mpsc::channel::<()>();
        for mailbox in self.node.mailboxes.iter() {
            let (gate, busy) = (gate.clone(), busy.clone());
            mailbox.send(Mail::call(move |worker| {
                worker.borrow_mut().reload(gate);
                drop(busy);
            }));
        }
        drop(busy);
        _ = all_done.recv();
        self.await_declared(&declared, &gate.config);
    }

    fn await_declared(&self, declared: &mpsc::Receiver<()>, config: &Config) {
        if declared.recv_timeout(DECLARE_TIMEOUT).is_err() {
            tracing::warn!(
                "some shards are out of reach, and get the new config when they are back"
            );
            return;
        }
        let routes = self.node.routes.read();
        for stream in config.streams.iter().filter(|it| !routes.has_stream(&it.name, &it.filter)) {
            tracing::warn!(
                stream = stream.name,
                "a stream keeps another node's filter until every member has the new one, those \
                 that are down too"
            );
        }
    }

    /// The receiver hears when the queues and streams of `config` get what any node is sent.
    fn declare(&self, config: &Config) -> mpsc::Receiver<()> {
        let ((reply, applied), (done, declared)) = (oneshot::channel(), mpsc::channel());
        let store = self.node.store.clone();
        store.submit(&mut vec![Request::Declare(declaration::of(config), reply)]);
        self.listening.runtime.spawn(async move {
            if applied.await.is_ok() && store.call(Request::Announce).await.is_ok() {
                _ = done.send(());
            }
        });
        declared
    }
}

/// Puts back the values that cannot change while the broker runs, and names those that differed.
fn keep_fixed_keys(running: &Config, new: &mut Config) -> Vec<&'static str> {
    let mut changed = Vec::new();
    macro_rules! keep {
        ($($section:ident.$key:ident),*) => {$(
            if new.$section.$key != running.$section.$key {
                new.$section.$key.clone_from(&running.$section.$key);
                changed.push(concat!(stringify!($section), ".", stringify!($key)));
            }
        )*};
    }
    keep!(node.name, node.data_dir, node.workers, node.sys_interval);
    keep!(storage.durability, storage.shards, storage.min_free_space);
    keep!(admin.enabled, admin.bind, admin.token_file, admin.read_only_token_file);
    keep!(admin.tls, log.format);
    if new.cluster != running.cluster {
        new.cluster.clone_from(&running.cluster);
        changed.push("cluster");
    }
    changed
}
