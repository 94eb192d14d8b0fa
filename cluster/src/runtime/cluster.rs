//! Starts and stops a node: the data plane on the commit thread, and a thread each for the control
//! plane and for the links.

use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use keelmq_storage::StoreError;
use keelmq_storage::cluster::NodeHost;
use keelmq_storage::disk::Disk;
use keelmq_storage::store::{CommitThread, Store};
use tokio::sync::oneshot;

use super::control_driver::{ControlDriver, Event};
use super::data_driver::DataDriver;
use super::mailbox::Mailbox;
use super::net;
use super::net::Links;
use super::rpc::RpcEndpoint;
use super::seed::seed;
use crate::control::{Control, Order, Status, identify};
use crate::data::Data;
use crate::error::ClusterError;
use crate::frame::Plane;
use crate::settings::Settings;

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
}

/// Stops the node's threads.
pub struct ClusterThreads {
    pub commit: CommitThread,
    control: ControlThread,
}

struct ControlThread {
    events: mpsc::Sender<Event>,
    thread: JoinHandle<Result<(), ClusterError>>,
    /// The links are served until this is dropped.
    _links_guard: oneshot::Sender<()>,
}

impl Cluster {
    /// Recovers the store and starts looking for the others. `on_failure` is dropped when the node
    /// cannot go on, or has stopped.
    pub fn start(
        disk: Box<dyn Disk>,
        settings: Settings,
        access: Access,
        host: impl NodeHost + Send + 'static,
        on_failure: impl FnOnce() + Clone + Send + 'static,
    ) -> Result<(Store, Self, ClusterThreads), ClusterError> {
        let (links, runtime, links_guard) = start_links(&access.secret)?;
        let (mailbox, mut opened) = (Mailbox::default(), None);
        let open = |disk: Arc<dyn Disk>, wall, uptime| {
            let id = identify(&*disk, seed())?;
            let (data, time) = Data::open(
                id,
                settings.clone(),
                disk.clone(),
                (host, links.clone()),
                wall,
                seed(),
            )?;
            let control =
                Control::open(settings.clone(), disk, links.clone(), data.has_data(), seed());
            opened = Some(control.map(|control| (id, control)));
            Ok((DataDriver::new(data, mailbox.clone(), uptime), time))
        };
        let on_store_failure = on_failure.clone();
        let (store, commit) = Store::start(disk, open, |_| on_store_failure())?;
        let (id, control) = match opened.unwrap_or(Err(StoreError::Stopped.into())) {
            Ok(opened) => opened,
            Err(error) => return commit.stop().map_err(ClusterError::from).and(Err(error)),
        };

        let (events, inbox) = mpsc::channel();
        let rpc = Arc::new(RpcEndpoint::new(id, links.clone(), seed()));
        let receivers = (events.clone(), mailbox.clone(), store.clone(), rpc.clone());
        listen(access, links, &runtime, receivers)?;
        let driver = ControlDriver::new(control, store.clone(), mailbox, rpc.clone());
        let run = move || driver.run(&inbox, &settings).inspect_err(|_| on_failure());
        let thread = thread::Builder::new().name("keelmq-control".into()).spawn(run);
        let control = ControlThread {
            events: events.clone(),
            thread: thread.map_err(ClusterError::Start)?,
            _links_guard: links_guard,
        };
        Ok((store, Self { events, rpc }, ClusterThreads { commit, control }))
    }

    pub fn rpc(&self) -> &RpcEndpoint {
        &self.rpc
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
    pub fn stop(self) -> Result<(), ClusterError> {
        let stored = self.commit.stop();
        _ = self.control.events.send(Event::Stop);
        let controlled = self.control.thread.join().unwrap_or(Err(StoreError::Stopped.into()));
        controlled.and(stored.map_err(ClusterError::from))
    }
}

fn start_links(
    secret: &str,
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
    Ok((Links::new(secret, handle.clone())?, handle, links_guard))
}

fn listen(
    access: Access,
    links: Links,
    runtime: &tokio::runtime::Handle,
    (events, mailbox, store, rpc): (mpsc::Sender<Event>, Mailbox, Store, Arc<RpcEndpoint>),
) -> Result<(), ClusterError> {
    let _context = runtime.enter();
    let listener = access.listener.try_into().map_err(ClusterError::Start)?;
    let (seeds, wake) = (events.clone(), store.waker());
    runtime.spawn(net::watch_seeds(access.seeds, move |found| _ = seeds.send(Event::Seeds(found))));
    runtime.spawn(net::accept(listener, links, move |received| match Plane::of(&received.frame) {
        Some(Plane::Control) => _ = events.send(Event::Frame(received)),
        Some(Plane::Data) => {
            mailbox.lock().frames.push(received);
            wake.unpark();
        }
        Some(Plane::Rpc) => rpc.receive(&received.frame),
        None => {}
    }));
    Ok(())
}
