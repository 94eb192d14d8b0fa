//! Runs a node for real: the data plane on the commit thread, and a thread each for the control
//! plane and for the links.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use keelmq_storage::StoreError;
use keelmq_storage::cluster::NodeHost;
use keelmq_storage::disk::Disk;
use keelmq_storage::request::Request;
use keelmq_storage::store::{CommitThread, Machine, Store};
use keelmq_storage::time::{ClockReading, Timestamp};
use tokio::sync::oneshot;

use crate::net::{self, Arrival, Links};
use crate::{
    ClusterError, Control, Data, Health, Inquiries, Moment, Order, Plane, Seeds, Settings, Status,
    Uptime, View, identify,
};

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
    inquiries: Arc<Inquiries>,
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
    _linked: oneshot::Sender<()>,
}

enum Event {
    Frame(Arrival),
    Seeds(Seeds),
    Status(oneshot::Sender<Status>),
    Order(Order, oneshot::Sender<Result<(), String>>),
    /// The data plane has stopped.
    Stop,
}

/// What the two planes and the links leave for each other.
#[derive(Default)]
struct Shared {
    frames: Vec<Arrival>,
    /// A view that the data plane has not taken yet.
    view: Option<Option<View>>,
    health: Option<(Uptime, Health)>,
}

#[derive(Clone, Default)]
struct Exchange(Arc<Mutex<Shared>>);

impl Exchange {
    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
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
        let (links, runtime, linked) = start_links(&access.secret)?;
        let (exchange, mut opened) = (Exchange::default(), None);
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
            Ok((
                DataPlane {
                    data,
                    exchange: exchange.clone(),
                    started: uptime,
                    next_health: Uptime::ZERO,
                },
                time,
            ))
        };
        let on_store_failure = on_failure.clone();
        let (store, commit) = Store::start(disk, open, |_| on_store_failure())?;
        let (id, control) = match opened.unwrap_or(Err(StoreError::Stopped.into())) {
            Ok(opened) => opened,
            Err(error) => return commit.stop().map_err(ClusterError::from).and(Err(error)),
        };

        let (events, inbox) = mpsc::channel();
        let inquiries = Arc::new(Inquiries::new(id, links.clone(), seed()));
        let receivers = (events.clone(), exchange.clone(), store.clone(), inquiries.clone());
        listen(access, links, &runtime, receivers)?;
        let plane = ControlPlane {
            control,
            store: store.clone(),
            exchange,
            inquiries: inquiries.clone(),
            orders: BTreeMap::new(),
            view: None,
        };
        let run = move || plane.run(&inbox, &settings).inspect_err(|_| on_failure());
        let thread = thread::Builder::new().name("keelmq-control".into()).spawn(run);
        let control = ControlThread {
            events: events.clone(),
            thread: thread.map_err(ClusterError::Start)?,
            _linked: linked,
        };
        Ok((store, Self { events, inquiries }, ClusterThreads { commit, control }))
    }

    pub fn inquiries(&self) -> &Inquiries {
        &self.inquiries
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
    /// Hands the leads over, checkpoints, and gives up the lease.
    pub fn stop(self) -> Result<(), ClusterError> {
        let stored = self.commit.stop();
        _ = self.control.events.send(Event::Stop);
        let controlled = self.control.thread.join().unwrap_or(Err(StoreError::Stopped.into()));
        controlled.and(stored.map_err(ClusterError::from))
    }
}

fn seed() -> u64 {
    getrandom::u64().expect("the system has a source of randomness")
}

fn start_links(
    secret: &str,
) -> Result<(Links, tokio::runtime::Handle, oneshot::Sender<()>), ClusterError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let (runtime, (linked, unlinked)) = (runtime.map_err(ClusterError::Start)?, oneshot::channel());
    let handle = runtime.handle().clone();
    let run = move || {
        _ = runtime.block_on(unlinked);
        // A name that is being resolved is not waited for.
        runtime.shutdown_background();
    };
    thread::Builder::new().name("keelmq-links".into()).spawn(run).map_err(ClusterError::Start)?;
    Ok((Links::new(secret, handle.clone())?, handle, linked))
}

fn listen(
    access: Access,
    links: Links,
    runtime: &tokio::runtime::Handle,
    (events, exchange, store, inquiries): (mpsc::Sender<Event>, Exchange, Store, Arc<Inquiries>),
) -> Result<(), ClusterError> {
    let _context = runtime.enter();
    let listener = access.listener.try_into().map_err(ClusterError::Start)?;
    let (seeds, wake) = (events.clone(), store.waker());
    runtime.spawn(net::watch_seeds(access.seeds, move |found| _ = seeds.send(Event::Seeds(found))));
    runtime.spawn(net::accept(listener, links, move |arrival| match Plane::of(&arrival.frame) {
        Some(Plane::Control) => _ = events.send(Event::Frame(arrival)),
        Some(Plane::Data) => {
            exchange.lock().frames.push(arrival);
            wake.unpark();
        }
        Some(Plane::Inquiry) => inquiries.receive(&arrival.frame),
        None => {}
    }));
    Ok(())
}

struct DataPlane<H> {
    data: Data<H, Links>,
    exchange: Exchange,
    started: std::time::Instant,
    next_health: Uptime,
}

impl<H: NodeHost> Machine for DataPlane<H> {
    #[inline]
    fn submit(&mut self, request: Request, now: Timestamp) -> Result<(), StoreError> {
        self.data.submit(request, now);
        Ok(())
    }

    fn step(&mut self, time: ClockReading) -> Result<Timestamp, StoreError> {
        let mut shared = self.exchange.lock();
        let (view, frames) = (shared.view.take(), std::mem::take(&mut shared.frames));
        drop(shared);
        view.into_iter().try_for_each(|view| self.data.set_view(view))?;
        frames.into_iter().for_each(|arrival| self.data.receive(&arrival.frame));
        let now = self.started.elapsed();
        let wait = self.data.step(time, now)?;
        if self.next_health <= now {
            self.next_health = now + Uptime::from_millis(50);
            self.exchange.lock().health = Some((now, self.data.health()));
        }
        // Rounded up, or the thread would spin through the last fraction of a millisecond.
        Ok(time.now.after(wait + Uptime::from_micros(999)))
    }

    fn stop(&mut self, time: ClockReading) -> Result<bool, StoreError> {
        self.data.stop(time, self.started.elapsed())
    }
}

struct ControlPlane {
    control: Control<Links>,
    store: Store,
    exchange: Exchange,
    inquiries: Arc<Inquiries>,
    /// Those that await the chair's answer, by token.
    orders: BTreeMap<u64, oneshot::Sender<Result<(), String>>>,
    /// The last that was passed on.
    view: Option<View>,
}

impl ControlPlane {
    fn run(
        mut self,
        inbox: &mpsc::Receiver<Event>,
        settings: &Settings,
    ) -> Result<(), ClusterError> {
        let (mut wake_at, mut stop_by) = (Uptime::ZERO, None);
        loop {
            let first = inbox.recv_timeout(wake_at.saturating_sub(self.now().uptime)).ok();
            for event in first.into_iter().chain(inbox.try_iter().take(1000)) {
                if let Event::Stop = event {
                    stop_by = Some(self.now().uptime + settings.failure_timeout);
                }
                self.handle(event)?;
            }
            wake_at = self.step()?;
            if stop_by.is_some_and(|at| at <= self.now().uptime || self.control.has_bowed_out()) {
                return Ok(());
            }
        }
    }

    fn handle(&mut self, event: Event) -> Result<(), ClusterError> {
        let now = self.now();
        match event {
            Event::Frame(arrival) => self.control.receive(&arrival.frame, now)?,
            Event::Seeds(seeds) => self.control.set_seeds(seeds),
            Event::Status(reply) => _ = reply.send(self.control.status(now.uptime)),
            Event::Order(order, reply) => {
                let token = seed();
                self.orders.retain(|_, reply| !reply.is_closed());
                self.orders.insert(token, reply);
                self.control.order(token, order);
            }
            Event::Stop => {
                self.exchange.lock().health = Some((now.uptime, Health::stopped()));
            }
        }
        Ok(())
    }

    fn step(&mut self) -> Result<Uptime, ClusterError> {
        if let Some((at, health)) = self.exchange.lock().health.take() {
            self.control.set_health(health, at);
        }
        let wake_at = self.control.step(self.now())?;
        if let Some(time) = self.control.take_time(self.now()) {
            self.store.clock().set(time);
        }
        self.store.clock().set_lag(self.control.clock_lag());
        for (token, decision) in self.control.take_decisions() {
            self.orders
                .remove(&token)
                .into_iter()
                .zip([decision])
                .for_each(|(it, decision)| _ = it.send(decision));
        }
        let view = self.control.view();
        if view != self.view {
            self.exchange.lock().view = Some(view.clone());
            self.store.waker().unpark();
            self.inquiries.set_view(view.clone());
            self.view = view;
        }
        Ok(wake_at)
    }

    fn now(&self) -> Moment {
        Moment { uptime: self.store.clock().uptime(), time: self.store.clock().now() }
    }
}
