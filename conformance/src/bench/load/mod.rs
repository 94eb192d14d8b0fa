//! The load generator: one task that serves every connection in passes.
//!
//! A pass reads each connection that has data, then writes once to each that has something to say.
//! Nothing is allocated per message, and the clock is read once per read or write.

mod frame;
mod link;
mod publisher;
mod ready;
pub mod relay;
mod subscriber;

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use self::link::Link;
use self::publisher::Publisher;
use self::ready::{ReadyList, Woken};
use self::subscriber::{Format, Subscriber, Tally};
use super::clients::{Clients, Connection};
use super::scenario::{Load, Shape};
use super::{Error, Loss};
use crate::target::Stream;

const READ_BYTES: usize = 256 * 1024;

pub struct Generator {
    shape: Shape,
    /// The publishers' connections, then the subscribers'.
    links: Vec<Link>,
    publishers: Vec<Publisher>,
    subscribers: Vec<Subscriber>,
    woken: Woken,
    ready: ReadyList,
    /// Publishers whose messages a subscriber has read in this pass.
    heard: ReadyList,
    buffer: Vec<u8>,
    tally: Tally,
    epoch: Instant,
    /// How many more messages may be published.
    budget: u64,
}

impl Generator {
    pub fn new(
        load: Load,
        clients: &Clients<'_>,
        publishers: Vec<Connection>,
        subscribers: Vec<Connection>,
    ) -> Self {
        let Load { shape, qos, window, payload_bytes, .. } = load;
        let format =
            Format { qos, payload_bytes, has_properties: clients.settings.has_properties() };
        let publisher = |(index, connection): (usize, &Connection)| {
            let template = clients.template(index, load);
            Publisher::new(index as u32, template, window, connection.receive_maximum)
        };
        let subscriber = |index| Subscriber::new(format, shape, index);
        let mut generator = Self {
            shape,
            ready: ReadyList::new(publishers.len() + shape.receivers()),
            heard: ReadyList::new(publishers.len()),
            publishers: publishers.iter().enumerate().map(publisher).collect(),
            subscribers: (0..shape.subscribers()).map(subscriber).collect(),
            links: Vec::new(),
            woken: Woken::default(),
            buffer: vec![0; READ_BYTES + payload_bytes],
            tally: Tally::new(),
            epoch: Instant::now(),
            budget: u64::MAX,
        };
        generator.attach(publishers.into_iter().chain(subscribers));
        generator
    }

    /// Takes over more connections, such as those of subscribers that were offline.
    pub fn attach(&mut self, connections: impl IntoIterator<Item = Connection>) {
        for Connection { stream, .. } in connections {
            self.links.push(Link::new(stream, self.woken.waker(self.links.len())));
        }
    }

    /// Runs passes for `period`, or until [`Self::is_drained`].
    pub async fn run_for(&mut self, period: Duration) -> Result<(), Error> {
        let mut timer = pin!(tokio::time::sleep(period));
        let passes = poll_fn(|context| {
            self.pass(context.waker())?;
            if self.is_drained() {
                return Poll::Ready(Ok(()));
            }
            timer.as_mut().poll(context).map(Ok)
        });
        // The runtime's budget of operations would cut a pass over many connections short.
        tokio::task::unconstrained(passes).await
    }

    fn pass(&mut self, task: &Waker) -> Result<(), Error> {
        self.woken.take(&mut self.ready, task);
        for at in 0..self.ready.links().len() {
            self.read(self.ready.links()[at])?;
        }
        self.heard.links().iter().for_each(|&publisher| self.ready.add(publisher));
        self.heard.clear();
        for at in 0..self.ready.links().len() {
            self.write(self.ready.links()[at])?;
        }
        self.ready.clear();
        Ok(())
    }

    fn read(&mut self, index: usize) -> Result<(), Error> {
        let Self { links, publishers, subscribers, buffer, tally, heard, epoch, .. } = self;
        links[index].read(buffer, |input, out| match index.checked_sub(publishers.len()) {
            None => publishers[index].receive(input, out),
            Some(index) => {
                let heard = |publisher| heard.add(publisher);
                // The members of a group share one.
                let index = index % subscribers.len();
                subscribers[index].receive(input, out, nanos_since(*epoch), tally, heard)
            }
        })
    }

    fn write(&mut self, index: usize) -> Result<(), Error> {
        let mut held_back = false;
        if self.is_publishing() && index < self.publishers.len() {
            let seen = match self.shape {
                Shape::Replay(_) | Shape::Backlog(_) => u64::MAX,
                _ => self.seen(index).min().unwrap_or(0),
            };
            let (publisher, out) = (&mut self.publishers[index], &mut self.links[index].out);
            let (credit, sent) = (publisher.credit(seen).min(self.budget), publisher.sent());
            held_back = credit > 0 && !publisher.publish(credit, nanos_since(self.epoch), out);
            self.budget -= publisher.sent() - sent;
        }
        let link = &mut self.links[index];
        link.write()?;
        if held_back && link.out.is_empty() {
            link.wake();
        }
        Ok(())
    }

    /// How many of a publisher's messages each of its subscribers has seen.
    fn seen(&self, publisher: usize) -> impl Iterator<Item = u64> {
        let audience = &self.subscribers[self.shape.audience(publisher)];
        audience.iter().map(move |subscriber| subscriber.seen(publisher))
    }

    /// Keeps alive the connections that otherwise send nothing, such as QoS 0 subscribers.
    pub fn ping(&mut self) {
        for link in &mut self.links {
            link.out.extend(frame::PINGREQ_PACKET);
            link.wake();
        }
    }

    pub fn send_from_subscribers(&mut self, packet: &[u8]) {
        for link in &mut self.links[self.publishers.len()..] {
            link.out.extend(packet);
            link.wake();
        }
    }

    pub fn deliveries(&self) -> u64 {
        self.tally.deliveries
    }

    /// Deliveries that are still missing for what has been published.
    pub fn undelivered(&self) -> u64 {
        let missing = |(index, publisher): (usize, &Publisher)| {
            self.seen(index).map(|seen| publisher.sent().saturating_sub(seen)).sum::<u64>()
        };
        self.publishers.iter().enumerate().map(missing).sum()
    }

    pub fn acknowledged(&self) -> u64 {
        self.publishers.iter().map(Publisher::acknowledged).sum()
    }

    pub fn unacknowledged(&self) -> u64 {
        self.publishers.iter().map(Publisher::unacknowledged).sum()
    }

    /// Stops publishing after this many more messages.
    pub fn stop_after(&mut self, messages: u64) {
        self.budget = messages;
    }

    pub fn is_publishing(&self) -> bool {
        self.budget > 0
    }

    /// Whether publishing has stopped, and all that was published is acknowledged and, unless the
    /// subscribers are offline, delivered.
    pub fn is_drained(&self) -> bool {
        let offline = self.links.len() == self.publishers.len();
        !self.is_publishing() && self.unacknowledged() == 0 && (offline || self.undelivered() == 0)
    }

    /// The latencies since the last call.
    pub fn take_latency_ns(&mut self) -> Histogram<u64> {
        let empty = Histogram::new_from(&self.tally.latency_ns);
        std::mem::replace(&mut self.tally.latency_ns, empty)
    }

    /// The loss of the whole run, taking what is still undelivered as lost.
    pub fn loss(&self) -> Loss {
        Loss { gaps: self.tally.loss.gaps.saturating_add(self.undelivered()), ..self.tally.loss }
    }

    pub fn into_streams(self) -> impl Iterator<Item = Stream> {
        self.links.into_iter().map(Link::into_stream)
    }
}

fn nanos_since(epoch: Instant) -> u64 {
    epoch.elapsed().as_nanos() as u64
}
