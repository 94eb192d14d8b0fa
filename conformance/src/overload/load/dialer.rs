//! Opens many connections, from many loopback addresses to each node in turn.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::net::TcpSocket;
use tokio::time::timeout;

use crate::client::{Client, Transcript};
use crate::overload::Result;
use crate::overload::state::{client_over, log_in};
use crate::wire::Connect;

/// Small, or stalled sockets would use up the kernel's TCP memory and slow every other socket.
const SOCKET_BUFFER_BYTES: u32 = 128 * 1024;

pub struct Dialer {
    nodes: Vec<SocketAddr>,
    patience: Duration,
    turn: Cell<usize>,
    /// One for all clients, since one each would take more memory than the broker does.
    transcript: Transcript,
}

impl Dialer {
    pub fn new(nodes: &[SocketAddr], patience: Duration) -> Self {
        Self {
            nodes: nodes.into(),
            patience,
            turn: Cell::new(0),
            transcript: Transcript::default(),
        }
    }

    pub async fn connect(&self, connect: Connect) -> Result<Client> {
        log_in(self.open().await?, connect).await
    }

    /// Sends nothing.
    pub async fn open(&self) -> Result<Client> {
        let turn = self.turn.replace(self.turn.get() + 1);
        let socket = TcpSocket::new_v4()?;
        socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES)?;
        socket.set_send_buffer_size(SOCKET_BUFFER_BYTES)?;
        // Otherwise closed connections fill the kernel's table for tracking them, which Docker turns on.
        socket.set_zero_linger()?;
        // One address has about 28,000 ports, and a closed connection keeps its port for a minute.
        socket.bind((Ipv4Addr::new(127, 1, 0, fastrand::u8(1..=250)), 0).into())?;
        let connecting = socket.connect(self.nodes[turn % self.nodes.len()]);
        let stream = timeout(self.patience, connecting).await??;
        Ok(client_over(stream, self.patience)?.recording(&self.transcript, "load"))
    }
}
