//! The links that this node receives on.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};
use tokio_rustls::server::TlsStream;

use super::dial::Links;
use super::socket::{HANDSHAKE_TIMEOUT, configure};

/// The largest MQTT packet fits, and so do the routes of millions of filters.
const MAX_FRAME_BYTES: usize = 512 << 20;

/// Past this many, the oldest handshake is aborted. So peers that connect and send nothing neither
/// keep the nodes out nor use up the open files.
const MAX_HANDSHAKES: usize = 64;

/// A link is not read from while this much of it waits to be handled.
const MAX_UNHANDLED_BYTES: usize = 8 << 20;

/// A frame, which counts against its link until it is dropped.
pub(crate) struct ReceivedFrame {
    pub(crate) frame: Vec<u8>,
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
        let (acceptor, deliver) = (links.tls.acceptor.clone(), deliver.clone());
        let handshake = tokio::spawn(async move {
            let accepted = async {
                configure(&stream)?;
                timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await?
            };
            match accepted.await {
                Ok(stream) => drop(tokio::spawn(read(stream, deliver))),
                Err(error) => tracing::debug!(%peer, %error, "refused a link"),
            }
        });
        handshakes.push_back(handshake.abort_handle());
    }
}

async fn read(stream: TlsStream<TcpStream>, deliver: impl Fn(ReceivedFrame)) -> io::Result<()> {
    let (mut stream, budget) =
        (BufReader::new(stream), Arc::new(Semaphore::new(MAX_UNHANDLED_BYTES)));
    loop {
        let length = stream.read_u32_le().await? as usize;
        if length > MAX_FRAME_BYTES {
            tracing::error!(length, "a node has sent a frame that is too large");
            return Ok(());
        }
        let weight = length.clamp(256, MAX_UNHANDLED_BYTES);
        let _permit =
            budget.clone().acquire_many_owned(weight as u32).await.map_err(io::Error::other)?;
        // A larger frame's buffer grows only as its bytes arrive.
        let mut frame = Vec::with_capacity(weight);
        if (&mut stream).take(length as u64).read_to_end(&mut frame).await? < length {
            return Ok(());
        }
        deliver(ReceivedFrame { frame, _permit });
    }
}
