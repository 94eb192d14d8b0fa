//! Starts and stops a node: the store's threads, one for the control plane, and one for the hub and
//! the links.

use std::net::TcpListener;
use std::sync::{Arc, Mutex, mpsc};
use std::task::Waker;
use std::thread::{self, JoinHandle};

use keelmq_storage::bodies::SharedBodies;
use keelmq_storage::cluster::NodeHost;
use keelmq_storage::ids::ShardSet;
use keelmq_storage::store::{Storage, Store, StoreThreads};
use keelmq_storage::{StoreError, time};
use tokio::sync::oneshot;

use super::control_driver::{ControlDriver, ControlWaker, Event};
use super::hub_driver::{self, HubHandle};
use super::net;
use super::net::Links;
use super::rpc::RpcEndpoint;
use super::seed::seed;
use crate::control::{Control, Order, Status};
use crate::data::{Comparison, Data, Exchange};
use crate::error::ClusterError;
use crate::frame::Plane;
use crate::settings::Settings;
use crate::start::identify;

/// What a node needs to reach the others.
pub struct Access {
    pub listener: TcpListener,
    pub secret: String,
    pub seeds: Vec<String>,
}

/// A handle for asking about the cluster from any thread.
#[derive(Clone)]
pub struct Cluster {
    events: mpsc::Sender<Event>,
    rpc: Arc<RpcEndpoint>,
    exchange: Arc<Exchange>,
}

/// Stops the node's threads.
pub struct ClusterThreads {
    pub store: StoreThreads,
    hub: Arc<HubHandle>,
    /// Its sender is dropped when the hub has stopped.
    hub_stopped: Mutex<mpsc::Receiver<()>>,
    events: mpsc::Sender<Event>,
    control: JoinHandle<Result<(), ClusterError>>,
    /// The links are served until this is dropped.
    _links_guard: oneshot::Sender<()>,
}

impl Cluster {
    /// Recovers the store and starts looking for the others. `on_failure` is called when the node
    /// cannot go on.
    pub fn start(
        storage: Storage,
        settings: Settings,
        access: Access,
        host: Arc<dyn NodeHost>,
        on_failure: impl Fn() + Clone + Send + Sync + 'static,
    ) -> Result<(Store, Self, ClusterThreads), ClusterError> {
        let (links, runtime, _links_guard) = start_links(&access.secret, storage.disk.bodies())?;
        let witness = identify(&storage, seed())?;
        let Data { store, exchange, hub, lanes, has_data, .. } = Data::open(
            &witness,
            &settings,
            storage.clone(),
            (host, links.clone()),
            time::wall(),
            seed(),
        )?;
        let id = witness.id;
        let mut control =
            Control::open(witness, settings.clone(), storage, links.clone(), has_data, seed())?;

        let ((events, inbox), handle) = (mpsc::channel(), Arc::<HubHandle>::default());
        let waker = Waker::from(Arc::new(ControlWaker(events.clone())));
        control.set_waker(&waker);
        let rpc = Arc::new(RpcEndpoint::new(id, links.clone(), seed()));
        listen(access, links, &runtime, (events.clone(), handle.clone(), rpc.clone()))?;
        let threads = StoreThreads::start(&store, lanes, on_failure.clone())?;

        let (clock, data) = (store.clock().clone(), (exchange.clone(), handle.clone()));
        let driver = ControlDriver::new(control, clock.clone(), data, rpc.clone());
        let run = move || driver.run(&inbox, &settings).inspect_err(|_| on_failure());
        let control = match thread::Builder::new().name("keelmq-control".into()).spawn(run) {
            Ok(control) => control,
            Err(error) => {
                return threads
                    .stop()
                    .map_err(ClusterError::from)
                    .and(Err(ClusterError::Start(error)));
            }
        };
        let (running, hub_stopped) = mpsc::channel::<()>();
        let hub = hub_driver::run(hub, exchange.clone(), handle.clone(), waker, clock);
        runtime.spawn(async move {
            hub.await;
            drop(running);
        });
        let (cluster, hub_stopped) =
            (Self { events: events.clone(), rpc, exchange }, hub_stopped.into());
        Ok((
            store,
            cluster,
            ClusterThreads {
                store: threads,
                hub: handle,
                hub_stopped,
                events,
                control,
                _links_guard,
            },
        ))
    }

    pub fn rpc(&self) -> &RpcEndpoint {
        &self.rpc
    }

    /// Has the replicas of `shards` compared, of those that this node leads.
    pub fn compare(&self, shards: ShardSet) {
        self.exchange.compare(shards);
    }

    pub fn set_comparison_rate(&self, rate_bytes: u64) {
        self.exchange.set_comparison_rate(rate_bytes);
    }

    pub fn comparison(&self) -> Comparison {
        self.exchange.comparison().clone()
    }

    /// `None` once the node has stopped.
    pub async fn status(&self) -> Option<Status> {
        let (reply, answer) = oneshot::channel();
        self.events.send(Event::Status(reply)).ok()?;
        answer.await.ok()
    }

    /// An error is the reason why the cluster refuses. The answer may never come.
    pub async fn order(&self, order: Order) -> Result<(), String> {
        let (reply, answer) = oneshot::channel();
        _ = self.events.send(Event::Order(order, reply));
        answer.await.unwrap_or_else(|_| Err("the node has stopped".into()))
    }
}

impl ClusterThreads {
    /// Transfers this node's leaderships, checkpoints, and gives up the lease.
    pub fn stop(mut self) -> Result<(), ClusterError> {
        self.store.give_up_on_errors();
        self.hub.stop();
        _ = self.hub_stopped.get_mut().map(|stopped| stopped.recv());
        self.store.stop_lanes();
        _ = self.events.send(Event::Stop);
        let controlled = self.control.join().unwrap_or(Err(StoreError::Stopped.into()));
        match (controlled, self.store.stop()) {
            (Ok(()) | Err(ClusterError::Store(StoreError::Stopped)), Err(error)) => {
                Err(error.into())
            }
            (controlled, _) => controlled,
        }
    }
}

fn start_links(
    secret: &str,
    bodies: &SharedBodies,
) -> Result<(Links, tokio::runtime::Handle, oneshot::Sender<()>), ClusterError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let (runtime, (links_guard, links_stopped)) =
        (runtime.map_err(ClusterError::Start)?, oneshot::channel());
    let handle = runtime.handle().clone();
    let run = move || {
        _ = runtime.block_on(links_stopped);
        // A name that is being resolved is not waited for.
        runtime.shutdown_background();
    };
    thread::Builder::new().name("keelmq-links".into()).spawn(run).map_err(ClusterError::Start)?;
    Ok((Links::new(secret, bodies.clone(), handle.clone())?, handle, links_guard))
}

fn listen(
    access: Access,
    links: Links,
    runtime: &tokio::runtime::Handle,
    (events, hub, rpc): (mpsc::Sender<Event>, Arc<HubHandle>, Arc<RpcEndpoint>),
) -> Result<(), ClusterError> {
    let _context = runtime.enter();
    let listener = access.listener.try_into().map_err(ClusterError::Start)?;
    let seeds = events.clone();
    runtime.spawn(net::watch_seeds(access.seeds, move |found| _ = seeds.send(Event::Seeds(found))));
    runtime.spawn(net::accept(listener, links, move |received| {
        match Plane::of(&received.frame.bytes) {
            Some(Plane::Control) => _ = events.send(Event::Frame(received)),
            Some(Plane::Data) => hub.frames.send(received),
            Some(Plane::Rpc) => rpc.receive(&received.frame.bytes),
            None => {}
        }
    }));
    Ok(())
}
