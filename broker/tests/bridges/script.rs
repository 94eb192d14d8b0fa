//! An upstream that says exactly what a test tells it to.

use std::net::{Ipv4Addr, SocketAddr};

use keelmq_conformance::wire::{Connack, Packet, Publish, Version, frame_length};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::harness::PATIENCE;

pub struct Script(TcpListener);

pub struct Call {
    /// The protocol level of the CONNECT, with its bridge bit.
    pub level: u8,
    stream: TcpStream,
    input: Vec<u8>,
}

impl Script {
    pub async fn start() -> (Self, SocketAddr) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let address = listener.local_addr().unwrap();
        (Self(listener), address)
    }

    /// Returns once it has read a CONNECT.
    pub async fn pick_up(&self) -> Call {
        let (stream, _) = timeout(PATIENCE, self.0.accept()).await.unwrap().unwrap();
        let mut call = Call { level: 0, stream, input: Vec::new() };
        let connect = call.frame().await;
        call.level = connect[connect.windows(4).position(|it| it == b"MQTT").unwrap() + 4];
        call
    }

    pub async fn accept(&self, session_present: bool) -> Call {
        let mut call = self.pick_up().await;
        call.send(Packet::Connack(Connack { session_present, ..Connack::default() })).await;
        call
    }
}

impl Call {
    pub async fn send(&mut self, packet: impl Into<Packet>) {
        let mut bytes = Vec::new();
        packet.into().encode_into(self.version(), &mut bytes);
        self.send_bytes(&bytes).await;
    }

    pub async fn send_bytes(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).await.unwrap();
    }

    /// Leaves pings unanswered. One comes whenever a test is slow to acknowledge.
    pub async fn next(&mut self) -> Packet {
        loop {
            match self.next_or_ping().await {
                Packet::Pingreq => {}
                packet => return packet,
            }
        }
    }

    pub async fn next_or_ping(&mut self) -> Packet {
        Packet::decode(&self.frame().await, self.version()).unwrap()
    }

    pub async fn publish(&mut self) -> Publish {
        match self.next().await {
            Packet::Publish(message) => message,
            other => panic!("{other:?} is not a PUBLISH"),
        }
    }

    fn version(&self) -> Version {
        if self.level == 5 { Version::V5 } else { Version::V311 }
    }

    async fn frame(&mut self) -> Vec<u8> {
        loop {
            if let Some(len) = frame_length(&self.input).unwrap().filter(|n| *n <= self.input.len())
            {
                return self.input.drain(..len).collect();
            }
            let read = timeout(PATIENCE, self.stream.read_buf(&mut self.input)).await.unwrap();
            assert_ne!(read.unwrap(), 0, "the bridge has hung up");
        }
    }
}
