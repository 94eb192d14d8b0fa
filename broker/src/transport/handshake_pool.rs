//! Threads for handshakes, so that their public-key arithmetic never delays a worker.
//!
//! A socket stays registered with its worker's runtime, which wakes the handshake's task here.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use keelmq_session::budget::{Account, Pool, Usage};
use keelmq_session::shared::Shared;
use keelmq_storage::time::Clock;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::time::{Instant, sleep_until};

use super::acceptor::{Acceptor, ClientStream};
use super::connection_rate::ConnectionRate;
use super::metered::Meter;
use super::stream::invalid;

/// A handshake of usual size is a part of what any connection costs, and not of the budget.
const USUAL_BYTES: usize = 8 << 10;

pub struct HandshakePool {
    shared: Arc<Shared>,
    clock: Clock,
    handle: Handle,
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
}

impl HandshakePool {
    /// Starts half as many threads as there are workers. The workers then still get cores while a
    /// whole fleet reconnects.
    pub fn start(shared: Arc<Shared>, clock: Clock) -> io::Result<Self> {
        let (mut builder, threads) = (Builder::new_multi_thread(), shared.workers().div_ceil(2));
        builder.worker_threads(threads).thread_name("keelmq-handshake").enable_time();
        let runtime = builder.build()?;
        Ok(Self { shared, clock, handle: runtime.handle().clone(), runtime: Some(runtime) })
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
        let (shared, clock) = (self.shared.clone(), self.clock.clone());
        let task = self.handle.spawn(async move {
            let meter = Meter::default();
            let outcome = tokio::select! {
                // No work is spent on a client that has waited too long for its turn.
                biased;
                () = sleep_until(deadline) => {
                    Err(invalid("it has not finished within limits.connect_timeout"))
                }
                outcome = acceptor.handshake(tcp, &mut peer, rate.as_deref(), &meter) => outcome,
                () = until_evicted(&shared, &clock, &meter) => {
                    Err(invalid("the broker is short of sockets or memory for new connections"))
                }
            };
            outcome.inspect_err(|error| log(error, peer)).ok()
        });
        task.await.ok()?
    }
}

/// Charges a handshake to the budget of the logins. It has to be polled after each step of that.
async fn until_evicted(shared: &Shared, clock: &Clock, meter: &Meter) {
    let (mut account, budget) = (Account::default(), shared.budgets.of(Pool::Logins));
    poll_fn(|cx| {
        let usage = Usage::awaiting_peer(meter.bytes().saturating_sub(USUAL_BYTES).max(1));
        account.settle(budget, usage, |_| {}, cx.waker(), clock.uptime());
        account.poll_eviction(cx)
    })
    .await;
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
