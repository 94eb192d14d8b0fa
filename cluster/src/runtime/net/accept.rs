//! The links that this node receives on.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use keelmq_storage::bodies::SharedBodies;
use keelmq_storage::encoding::Encoded;
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};
use tokio_rustls::server::TlsStream;

use super::dial::Links;
use super::framing::{RecentBodies, read_frame};
use super::socket::{HANDSHAKE_TIMEOUT, configure};

/// Past this many, the oldest handshake is aborted. So peers that connect and send nothing neither
/// keep the nodes out nor use up the open files.
const MAX_HANDSHAKES: usize = 64;

/// A link is not read from while this much of it waits to be handled.
const MAX_UNHANDLED_BYTES: usize = 8 << 20;

/// By itself, rustls would make a system call for every 4 KiB.
const READ_BYTES: usize = 64 << 10;

/// A frame, which counts against its link until it is dropped.
pub(crate) struct ReceivedFrame {
    pub(crate) frame: Encoded,
    _permit: OwnedSemaphorePermit,
}

pub(crate) async fn accept(
    listener: TcpListener,
    links: Links,
    deliver: impl Fn(ReceivedFrame) + Clone + Send + 'static,
) {
    let mut handshakes = VecDeque::<AbortHandle>::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        handshakes.retain(|handshake| !handshake.is_finished());
        if handshakes.len() >= MAX_HANDSHAKES {
            handshakes.pop_front().into_iter().for_each(|oldest| oldest.abort());
        }
        let (acceptor, bodies, deliver) =
            (links.tls.acceptor.clone(), links.bodies.clone(), deliver.clone());
        let handshake = tokio::spawn(async move {
            let accepted = async {
                configure(&stream)?;
                let stream = BufReader::with_capacity(READ_BYTES, stream);
                timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await?
            };
            match accepted.await {
                Ok(stream) => drop(tokio::spawn(read(stream, bodies, deliver))),
                Err(error) => tracing::debug!(%peer, %error, "refused a link"),
            }
        });
        handshakes.push_back(handshake.abort_handle());
    }
}

async fn read(
    stream: TlsStream<BufReader<TcpStream>>,
    bodies: SharedBodies,
    deliver: impl Fn(ReceivedFrame),
) -> io::Result<()> {
    let (mut stream, mut recent) = (BufReader::new(stream), RecentBodies::default());
    let budget = Arc::new(Semaphore::new(MAX_UNHANDLED_BYTES));
    loop {
        let frame = read_frame(&mut stream, &mut recent, &bodies).await?;
        let weight = frame.weight().clamp(256, MAX_UNHANDLED_BYTES);
        let _permit =
            budget.clone().acquire_many_owned(weight as u32).await.map_err(io::Error::other)?;
        deliver(ReceivedFrame { frame, _permit });
    }
}
