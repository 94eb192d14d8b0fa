//! The floor of a comparison: a server that only copies bytes between the load's sockets.
//!
//! What a publisher sends goes to its subscribers, and their acknowledgements go back as its own.
//! It matches no topic and keeps nothing, so no broker can do less.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::task::{Poll, Waker};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::READ_BYTES;
use super::frame::{ACKNOWLEDGEMENT_BYTES, Frame};
use super::link::Link;
use super::ready::{ReadyList, Woken};
use crate::bench::clients::{Role, read_frame};
use crate::bench::scenario::{Load, Shape};
use crate::bench::{Error, Scenario};
use crate::target::{self, Stream};
use crate::wire::{Connack, Packet, Suback, Version};

#[derive(Debug, clap::Args)]
pub struct Args {
    address: SocketAddr,
    scenario: Scenario,
    mqtt: Version,
    payload_bytes: usize,
    /// A certificate and its key, for TLS
    #[arg(num_args = 2)]
    tls: Vec<PathBuf>,
}

/// Whether the scenario has traffic whose way is known beforehand.
pub(in crate::bench) fn carries(scenario: Scenario) -> bool {
    let shape = scenario.load().map(|load| load.shape);
    matches!(shape, Some(Shape::Pairs(_) | Shape::FanOut(_) | Shape::FanIn(_)))
}

/// Serves one run of one scenario, and then greets whoever comes until it is stopped.
pub async fn run(args: Args) -> Result<bool, Error> {
    let load = args.scenario.load().filter(|_| carries(args.scenario));
    let load = load.ok_or_else(|| Error::setup("that scenario takes more than a relay"))?;
    let tls = match &args.tls[..] {
        [cert, key] => Some(target::acceptor(cert, key).map_err(Error::setup)?),
        _ => None,
    };
    let listener = TcpListener::bind(args.address).await.map_err(Error::setup)?;
    let acceptor = Acceptor { listener, tls, version: args.mqtt, load };

    let clients = load.shape.publishers() + load.shape.subscribers();
    let mut streams = Vec::new();
    while streams.len() < clients {
        streams.extend(acceptor.greet().await);
    }
    streams.sort_by_key(|(index, _)| *index);
    let streams = streams.into_iter().map(|(_, stream)| stream);
    let mut relay = Relay::new(load.shape, streams, args.payload_bytes);
    let passes = poll_fn(|context| match relay.pass(context.waker()) {
        Ok(()) => Poll::Pending,
        Err(_) => Poll::Ready(()),
    });
    tokio::task::unconstrained(passes).await;
    loop {
        _ = acceptor.greet().await;
    }
}

struct Acceptor {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    version: Version,
    load: Load,
}

impl Acceptor {
    /// Accepts one client, and returns its place among the links.
    async fn greet(&self) -> Result<(usize, Stream), Error> {
        let (socket, _) = self.listener.accept().await?;
        socket.set_nodelay(true)?;
        let mut stream: Stream = match &self.tls {
            Some(tls) => Box::new(tls.accept(socket).await?),
            None => Box::new(socket),
        };
        let connect = self.answer(&mut stream, Packet::Connack(Connack::default())).await?;
        match Role::at_end_of(&connect).ok_or(Error::Protocol("a stranger's CONNECT"))? {
            (Role::Publisher, index) => Ok((index, stream)),
            (_, index) => {
                let suback = Suback { id: 1, reasons: vec![self.load.qos], ..Suback::default() };
                self.answer(&mut stream, Packet::Suback(suback)).await?;
                Ok((self.load.shape.publishers() + index, stream))
            }
        }
    }

    /// Returns the packet that it has answered.
    async fn answer(&self, stream: &mut Stream, answer: Packet) -> Result<Vec<u8>, Error> {
        let asked = read_frame(stream).await?;
        stream.write_all(&answer.encode(self.version)).await?;
        stream.flush().await?;
        Ok(asked)
    }
}

struct Relay {
    /// The publishers' connections, then the subscribers'.
    links: Vec<Link>,
    woken: Woken,
    buffer: Vec<u8>,
    switch: Switch,
}

/// Decides where bytes go.
struct Switch {
    shape: Shape,
    ready: ReadyList,
    /// What this pass has for each link.
    outs: Vec<Vec<u8>>,
    /// Where many publishers share a subscriber: who gets each of its next acknowledgements.
    awaiting_ack: VecDeque<usize>,
}

impl Relay {
    fn new(shape: Shape, streams: impl Iterator<Item = Stream>, payload_bytes: usize) -> Self {
        let woken = Woken::default();
        let link = |(index, stream)| Link::new(stream, woken.waker(index));
        let links: Vec<Link> = streams.enumerate().map(link).collect();
        let (ready, outs) = (ReadyList::new(links.len()), vec![Vec::new(); links.len()]);
        let switch = Switch { shape, ready, outs, awaiting_ack: VecDeque::new() };
        Self { links, woken, buffer: vec![0; READ_BYTES + payload_bytes], switch }
    }

    fn pass(&mut self, task: &Waker) -> Result<(), Error> {
        let Self { links, woken, buffer, switch } = self;
        woken.take(&mut switch.ready, task);
        for at in 0..switch.ready.links().len() {
            let from = switch.ready.links()[at];
            links[from].read(buffer, |input, _| switch.forward(from, input))?;
        }
        for &index in switch.ready.links() {
            let (link, out) = (&mut links[index], &mut switch.outs[index]);
            if link.out.is_empty() {
                std::mem::swap(&mut link.out, out);
            }
            link.out.append(out);
            link.write()?;
        }
        switch.ready.clear();
        Ok(())
    }
}

impl Switch {
    fn forward(&mut self, from: usize, input: &mut &[u8]) -> Result<(), Error> {
        let (shape, all) = (self.shape, *input);
        match (shape, from.checked_sub(shape.publishers())) {
            (Shape::FanIn(subscriber), None) => {
                while Frame::take(input)?.is_some() {
                    self.awaiting_ack.push_back(from);
                }
                self.send(subscriber, &all[..all.len() - input.len()]);
            }
            (Shape::FanIn(_), Some(_)) => {
                while let Some(acknowledgement) = input.split_off(..ACKNOWLEDGEMENT_BYTES) {
                    self.awaiting_ack
                        .pop_front()
                        .into_iter()
                        .for_each(|to| self.send(to, acknowledgement));
                }
            }
            (_, None) => {
                shape.audience(from).for_each(|to| self.send(shape.publishers() + to, all));
                *input = &[];
            }
            (_, Some(subscriber)) => {
                let publisher = shape.sources(subscriber).start;
                if shape.audience(publisher).start == subscriber {
                    self.send(publisher, all);
                }
                *input = &[];
            }
        }
        Ok(())
    }

    fn send(&mut self, to: usize, bytes: &[u8]) {
        self.outs[to].extend_from_slice(bytes);
        self.ready.add(to);
    }
}
