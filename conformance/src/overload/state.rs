//! What the threads of one run share.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::latency::{Latency, Probe, Samples};
use super::{Args, Node, Result};
use crate::client::{self, Client, ErrorKind};
use crate::wire::{Connect, Version};

/// Longer than any run.
const SESSION_EXPIRY_SECONDS: u32 = 7 * 24 * 3600;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Only the well-behaved clients run.
    Quiet,
    /// The loads create the sessions and topics that they need.
    Setup,
    Overload,
    /// The loads have closed their connections.
    Recovery,
    End,
}

/// A thread drops this once it is prepared. The run goes on when all have.
pub type Preparing = mpsc::Sender<()>;

pub struct RunState {
    pub mqtt: Vec<SocketAddr>,
    pub http: Vec<SocketAddr>,
    pub pids: Vec<u32>,
    pub duration: Duration,
    pub patience: Duration,
    phase: watch::Sender<Phase>,
    samples: Mutex<Samples>,
    failures: Mutex<BTreeMap<String, usize>>,
}

impl RunState {
    pub fn new(nodes: &[Node], args: &Args) -> Self {
        Self {
            mqtt: nodes.iter().map(|node| node.mqtt).collect(),
            http: nodes.iter().map(|node| node.http).collect(),
            pids: nodes.iter().map(|node| node.pid).collect(),
            duration: args.duration,
            patience: args.patience,
            phase: watch::Sender::new(Phase::Quiet),
            samples: Mutex::default(),
            failures: Mutex::default(),
        }
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.send_replace(phase);
    }

    pub fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub async fn reached(&self, phase: Phase) {
        // This cannot fail, since `self` holds the sender.
        let _ = self.phase.subscribe().wait_for(|&now| now >= phase).await;
    }

    /// Waits for the probe's next turn, and tells whether there is one.
    pub async fn pause(&self, probe: Probe) -> bool {
        timeout(probe.pause(), self.reached(Phase::End)).await.is_err()
    }

    /// Records how long `work` takes, also if it fails.
    pub async fn time<T>(&self, probe: Probe, work: impl Future<Output = T>) -> T {
        let (first, start) = (self.phase(), Instant::now());
        let result = work.await;
        let elapsed = start.elapsed();
        lock(&self.samples).record(probe, first..=self.phase(), elapsed);
        result
    }

    pub fn latencies(&self, phase: Phase) -> BTreeMap<Probe, Latency> {
        lock(&self.samples).of(phase)
    }

    /// Fails the run if `result` is an error.
    pub fn require<T>(&self, who: impl fmt::Display, result: Result<T>) -> Option<T> {
        let note = |error| *lock(&self.failures).entry(format!("{who}: {error}")).or_default() += 1;
        result.map_err(note).ok()
    }

    pub fn failures(&self) -> BTreeMap<String, usize> {
        lock(&self.failures).clone()
    }

    /// Connects from 127.0.0.1. Successive values of `turn` go to successive nodes.
    pub async fn connect(&self, turn: usize, connect: Connect) -> Result<Client> {
        let node = self.mqtt[turn % self.mqtt.len()];
        let stream = timeout(self.patience, TcpStream::connect(node)).await??;
        log_in(client_over(stream, self.patience)?, connect).await
    }
}

pub fn client_over(stream: TcpStream, patience: Duration) -> Result<Client> {
    stream.set_nodelay(true)?;
    let mut client = Client::over(Box::new(stream), Version::V5);
    client.timeout = patience;
    Ok(client)
}

pub async fn log_in(mut client: Client, connect: Connect) -> Result<Client> {
    match client.handshake(connect).await?.reason {
        0 => Ok(client),
        reason => Err(client::Error {
            kind: ErrorKind::Refused(reason),
            expected: "a successful CONNACK".into(),
            transcript: client.transcript().clone(),
        })?,
    }
}

/// Without a keep alive, since a client may be idle for as long as the setup takes.
pub fn clean(client_id: impl Into<String>) -> Connect {
    Connect::new(Version::V5, client_id).keep_alive(0)
}

pub fn persistent(client_id: impl Into<String>) -> Connect {
    clean(client_id).persistent(SESSION_EXPIRY_SECONDS)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
