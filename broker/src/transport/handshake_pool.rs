//! Threads for handshakes, so that their public-key arithmetic never delays a worker.
//!
//! A socket stays registered with its worker's runtime, which wakes the handshake's task here.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::time::{Instant, sleep_until};

use super::acceptor::{Acceptor, ClientStream};
use super::connection_rate::ConnectionRate;
use super::stream::invalid;

pub struct HandshakePool {
    handle: Handle,
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
}

impl HandshakePool {
    /// Starts half as many threads as there are workers. The workers then still get cores while a
    /// whole fleet reconnects.
    pub fn start(workers: usize) -> io::Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(workers.div_ceil(2)).thread_name("keelmq-handshake").enable_time();
        let runtime = builder.build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    /// `None` if the client has failed, which is logged, or the broker is stopping.
    pub async fn handshake(
        &self,
        acceptor: Arc<Acceptor>,
        tcp: TcpStream,
        mut peer: SocketAddr,
        rate: Option<Arc<ConnectionRate>>,
        timeout: Duration,
    ) -> Option<ClientStream> {
        let deadline = Instant::now() + timeout;
        let task = self.handle.spawn(async move {
            let outcome = tokio::select! {
                // No work is spent on a client that has waited too long for its turn.
                biased;
                () = sleep_until(deadline) => {
                    Err(invalid("it has not finished within limits.connect_timeout"))
                }
                outcome = acceptor.handshake(tcp, &mut peer, rate.as_deref()) => outcome,
            };
            outcome.inspect_err(|error| log(error, peer)).ok()
        });
        task.await.ok()?
    }
}

/// Health checks that connect and hang up are no cause for a warning.
fn log(error: &io::Error, peer: SocketAddr) {
    let detail = error.to_string();
    match error.kind() {
        ErrorKind::InvalidData => tracing::warn!(%peer, detail, "closed: the handshake failed"),
        _ => tracing::debug!(%peer, detail, "disconnected during the handshake"),
    }
}

impl Drop for HandshakePool {
    /// A plain drop would panic within another runtime.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
