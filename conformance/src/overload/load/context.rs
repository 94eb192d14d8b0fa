//! What every load works with: its clients, its turn in the run, and its figures.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::pending;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{sleep, timeout};

use super::Choice;
use super::dialer::Dialer;
use crate::client::{Client, ErrorKind};
use crate::overload::state::{clean, persistent};
use crate::overload::{Error, Phase, Preparing, Result, RunState};
use crate::wire::{Connect, Packet, Publish};

pub const SECOND: Duration = Duration::from_secs(1);
/// How many clients of one load set themselves up at a time.
pub const AT_ONCE: usize = 64;
const MAX_WINDOW: u16 = 1024;
const MAX_ROUNDS: usize = 1_000_000;

pub struct Load<'a> {
    pub count: usize,
    pub state: &'a RunState,
    pub dialer: Dialer,
    choice: Choice,
    preparing: Cell<Option<Preparing>>,
    figures: RefCell<BTreeMap<String, f64>>,
}

impl<'a> Load<'a> {
    pub fn new(choice: Choice, state: &'a RunState, preparing: Preparing) -> Self {
        let dialer = Dialer::new(&state.mqtt, state.patience);
        let (preparing, figures) = (Cell::new(Some(preparing)), RefCell::default());
        Self { count: choice.count, state, dialer, choice, preparing, figures }
    }

    pub fn id(&self, index: usize) -> String {
        self.choice.id(index)
    }

    /// A topic that no other load uses.
    pub fn topic(&self) -> &'static str {
        self.choice.kind.name
    }

    /// A client with a clean session and an id of the broker's choice.
    pub async fn client(&self) -> Result<Client> {
        self.dialer.connect(clean("")).await
    }

    pub async fn subscriber(&self, connect: Connect, filter: &str, qos: u8) -> Result<Client> {
        let mut client = self.dialer.connect(connect).await?;
        client.subscribe(filter, qos).await?;
        Ok(client)
    }

    /// Leaves offline sessions that subscribe to the load's topic.
    pub async fn abandon_sessions(&self, count: usize) -> Result<()> {
        let abandon = async |index| {
            let client = self.subscriber(persistent(self.id(index)), self.topic(), 1).await?;
            Ok(client.disconnect().await?)
        };
        self.for_each(count, abandon).await.map(drop)
    }

    /// Works through `count` clients, a few at a time, and stops at the first error.
    pub async fn for_each<T>(
        &self,
        count: usize,
        work: impl AsyncFn(usize) -> Result<T>,
    ) -> Result<Vec<T>> {
        stream::iter(0..count)
            .map(|index| work(index))
            .buffer_unordered(AT_ONCE)
            .try_collect()
            .await
    }

    /// Publishes at QoS 1 with a full window, and counts what is accepted and what is refused.
    pub async fn publish(&self, messages: impl Iterator<Item = Publish>) -> Result<()> {
        let mut client = self.client().await?;
        let window =
            client.connack.properties.receive_maximum().unwrap_or(u16::MAX).min(MAX_WINDOW);
        let (mut messages, mut inflight) = (messages.fuse(), 0);
        loop {
            for message in messages.by_ref().take(usize::from(window) - inflight) {
                let id = client.next_id();
                client.queue(message.qos(1).id(id));
                inflight += 1;
            }
            if inflight == 0 {
                return Ok(());
            }
            match client.recv().await? {
                Packet::Puback(ack) if ack.reason < 0x80 => self.add("published", 1),
                Packet::Puback(ack) => self.add(&format!("refused with {:#04x}", ack.reason), 1),
                other => return Err(client.unexpected(other, "PUBACK").into()),
            }
            inflight -= 1;
        }
    }

    /// Ends this load's setup, and waits for that of the others.
    pub async fn begin(&self) {
        self.preparing.take();
        self.state.reached(Phase::Overload).await;
    }

    /// Begins, runs `work`, and returns when the time is up, whether or not `work` has finished.
    pub async fn misbehave(&self, work: impl Future) -> Result<()> {
        self.begin().await;
        let _ = timeout(self.state.duration, async { (work.await, pending::<()>().await) }).await;
        Ok(())
    }

    /// Has `clients` clients do `round` again and again, whatever the broker makes of it.
    pub async fn repeat(
        &self,
        clients: usize,
        pause: Duration,
        round: impl AsyncFn(usize) -> Result<()>,
    ) {
        let client = async |index| {
            for _ in 0..MAX_ROUNDS {
                self.tolerate(round(index).await);
                sleep(pause).await;
            }
        };
        join_all((0..clients).map(&client)).await;
    }

    /// Keeps a connection open until the broker closes it.
    pub async fn hold(&self, mut client: Client) -> Result<()> {
        client.timeout += self.state.duration;
        client.until_closed().await?;
        self.add("closed", 1);
        Ok(())
    }

    /// Counts an error by its kind.
    pub fn tolerate<T>(&self, result: Result<T>) -> Option<T> {
        let kind = |error| match error {
            Error::Client(error) => match error.kind {
                ErrorKind::Refused(reason) => format!("refused with {reason:#04x}"),
                ErrorKind::Closed(_) => "closed".into(),
                ErrorKind::Unexpected(packet) if matches!(*packet, Packet::Disconnect(_)) => {
                    "closed".into()
                }
                ErrorKind::Timeout(_) => "timed out".into(),
                other => other.to_string(),
            },
            Error::NoAnswer(_) => "timed out".into(),
            other => other.to_string(),
        };
        result.map_err(|error| self.add(&kind(error), 1)).ok()
    }

    pub fn add(&self, name: &str, count: usize) {
        self.set(name, self.get(name) + count as f64);
    }

    /// Keeps the longest time since a `start`, in milliseconds.
    pub fn longest(&self, name: &str, start: Instant) {
        self.set(name, self.get(name).max(start.elapsed().as_secs_f64() * 1000.0));
    }

    /// Keeps the longest time that `work` took. The slowest may be the one that the end of the
    /// phase cuts short, so that counts too.
    pub async fn time<T>(&self, name: &str, work: impl Future<Output = T>) -> T {
        let _stopwatch = Stopwatch { load: self, name, start: Instant::now() };
        work.await
    }

    pub fn get(&self, name: &str) -> f64 {
        self.figures.borrow().get(name).copied().unwrap_or(0.0)
    }

    pub fn set(&self, name: &str, value: f64) {
        self.figures.borrow_mut().insert(name.into(), value);
    }

    pub fn figures(&self) -> BTreeMap<String, f64> {
        self.figures.borrow().clone()
    }
}

struct Stopwatch<'a> {
    load: &'a Load<'a>,
    name: &'a str,
    start: Instant,
}

impl Drop for Stopwatch<'_> {
    fn drop(&mut self) {
        self.load.longest(self.name, self.start);
    }
}
