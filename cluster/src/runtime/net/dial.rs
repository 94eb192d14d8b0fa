//! The links that this node sends on: one for each address and priority, made on first use.

use std::collections::hash_map::Entry;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use foldhash::HashMap;
use keelmq_storage::bodies::SharedBodies;
use keelmq_storage::encoding::Encoded;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;

use super::framing::{RecentBodies, write_frame};
use super::socket::{HANDSHAKE_TIMEOUT, configure};
use super::tls::{self, Tls};
use crate::error::ClusterError;
use crate::frame::{Network, Priority};
use crate::ids::Address;

/// A frame is dropped if this much is waiting before it.
const MAX_QUEUED_BYTES: usize = 32 << 20;

/// Small frames that wait together share a system call, up to this size.
const BUFFER_BYTES: usize = 64 << 10;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// A link with nothing to send for this long is closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(crate) struct Links {
    queues: Arc<Mutex<HashMap<(Address, Priority), Queue>>>,
    pub(super) tls: Tls,
    pub(super) bodies: SharedBodies,
    runtime: Handle,
}

struct Queue {
    frames: mpsc::UnboundedSender<Encoded>,
    bytes: Arc<AtomicUsize>,
}

struct Link {
    address: Address,
    frames: mpsc::UnboundedReceiver<Encoded>,
    bytes: Arc<AtomicUsize>,
    tls: Tls,
}

impl Links {
    pub(crate) fn new(
        secret: &str,
        bodies: SharedBodies,
        runtime: Handle,
    ) -> Result<Self, ClusterError> {
        let tls = Tls::new(secret).map_err(|error| ClusterError::Start(io::Error::other(error)))?;
        Ok(Self { queues: Arc::default(), tls, bodies, runtime })
    }
}

impl Network for Links {
    fn send(&mut self, to: &Address, priority: Priority, frame: Encoded) {
        let mut queues = self.queues.lock().unwrap_or_else(PoisonError::into_inner);
        queues.retain(|_, queue| !queue.frames.is_closed());
        let queue = match queues.entry((to.clone(), priority)) {
            Entry::Occupied(queue) => queue.into_mut(),
            Entry::Vacant(place) => {
                let ((sender, frames), bytes) =
                    (mpsc::unbounded_channel(), Arc::<AtomicUsize>::default());
                let link = Link {
                    address: to.clone(),
                    frames,
                    bytes: bytes.clone(),
                    tls: self.tls.clone(),
                };
                self.runtime.spawn(link.run(priority));
                place.insert(Queue { frames: sender, bytes })
            }
        };
        if queue.bytes.load(Ordering::Relaxed) < MAX_QUEUED_BYTES {
            queue.bytes.fetch_add(frame.weight(), Ordering::Relaxed);
            _ = queue.frames.send(frame);
        }
    }
}

impl Link {
    async fn run(mut self, priority: Priority) {
        let mut last_logged = None;
        while let Some(first) = self.next().await {
            let Err(error) = self.send_frames(first).await else { return };
            tracing::debug!(peer = &*self.address, %error, "a link is down");
            let cause = tls::explain(&error);
            if let Some(cause) =
                cause.filter(|_| cause != last_logged && priority == Priority::Urgent)
            {
                tracing::error!(peer = &*self.address, "cannot link to a node: {cause}");
                last_logged = Some(cause);
            }
            while let Ok(stale) = self.frames.try_recv() {
                self.bytes.fetch_sub(stale.weight(), Ordering::Relaxed);
            }
            sleep(if cause.is_some() { 10 * RETRY_INTERVAL } else { RETRY_INTERVAL }).await;
        }
    }

    /// Connects, and sends until the link breaks or falls idle.
    async fn send_frames(&mut self, mut frame: Encoded) -> io::Result<()> {
        let mut stream = BufWriter::with_capacity(BUFFER_BYTES, self.connect().await?);
        let mut recent = RecentBodies::default();
        loop {
            write_frame(&mut stream, &frame, &mut recent).await?;
            drop(frame);
            if self.frames.is_empty() {
                stream.flush().await?;
            }
            frame = tokio::select! {
                next = self.next() => match next {
                    Some(next) => next,
                    None => return Ok(()),
                },
                // The peer never writes, so this notices at once that it has gone.
                read = stream.read_u8() => return read.and(Err(io::ErrorKind::InvalidData.into())),
            };
        }
    }

    /// The name is resolved anew each time.
    async fn connect(&self) -> io::Result<TlsStream<TcpStream>> {
        let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(&*self.address)).await??;
        configure(&stream)?;
        let name = ServerName::IpAddress(stream.peer_addr()?.ip().into());
        timeout(HANDSHAKE_TIMEOUT, self.tls.connector.connect(name, stream)).await?
    }

    async fn next(&mut self) -> Option<Encoded> {
        let frame = timeout(IDLE_TIMEOUT, self.frames.recv()).await.ok()??;
        self.bytes.fetch_sub(frame.weight(), Ordering::Relaxed);
        Some(frame)
    }
}
