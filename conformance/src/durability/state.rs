//! What the clients of one run share. They are all on one thread.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::{Error, Options, Published};
use crate::client::{self, Client};
use crate::target::Target;
use crate::wire::Connect;

/// How often a client that has nothing to do checks the shared state.
pub const POLL: Duration = Duration::from_millis(10);
/// How long a client that has every message it expects goes on listening for more.
pub const LINGER: Duration = Duration::from_millis(200);

pub struct RunState {
    pub targets: Vec<Target>,
    pub options: Options,
    /// Begins every client id and topic, so that runs never meet.
    pub name: String,
    pub faults_done: Cell<usize>,
    /// Whether each publisher has had an acknowledgement since the last fault.
    pub served: Vec<Cell<bool>>,
    pub publishing: Cell<bool>,
    /// The publishers' histories, once they are final.
    pub published: OnceCell<Vec<Published>>,
    pub client_ids: RefCell<Vec<String>>,
    pub lost_sessions: RefCell<Vec<String>>,
    pub broken_connections: Cell<usize>,
    /// The latest error that a client recovered from, to explain a broker that does not recover.
    pub last_problem: RefCell<String>,
}

impl RunState {
    pub fn new(targets: Vec<Target>, options: Options) -> Rc<Self> {
        Rc::new(Self {
            targets,
            name: format!("dur{:08x}", fastrand::u32(..)),
            faults_done: Cell::new(0),
            served: vec![Cell::new(false); options.publishers.get().into()],
            publishing: Cell::new(true),
            published: OnceCell::new(),
            client_ids: RefCell::default(),
            lost_sessions: RefCell::default(),
            broken_connections: Cell::new(0),
            last_problem: RefCell::new("none".to_owned()),
            options,
        })
    }

    /// Matches every topic of the run.
    pub fn filter(&self) -> String {
        format!("{}/#", self.name)
    }

    /// Opens a clean session with the first broker that accepts it.
    pub async fn connect_clean(&self, client_id: &str) -> client::Result<Client> {
        let connect = |target| Client::connect(target, Connect::new(self.options.mqtt, client_id));
        let mut client = connect(&self.targets[0]).await;
        for target in &self.targets[1..] {
            if client.is_err() {
                client = connect(target).await;
            }
        }
        client
    }

    /// Fails if the time allowed for recovery has passed `since` then.
    pub fn check_recovery_time(
        &self,
        since: Instant,
        stuck: impl FnOnce() -> String,
    ) -> Result<(), Error> {
        if since.elapsed() < self.options.recovery {
            return Ok(());
        }
        Err(Error::NoRecovery {
            faults: self.faults_done.get(),
            stuck: stuck(),
            waited: self.options.recovery,
            last: self.last_problem.borrow().clone(),
        })
    }
}
