//! Counts what a client sends during its handshakes, since TLS and WebSocket keep that in memory.
//! It also keeps the first bytes, to tell an operator what a refused client has offered.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// The versions and ciphers of a TLS hello are well within this.
const KEPT_BYTES: usize = 2 << 10;

#[derive(Default)]
pub(super) struct Meter(Arc<Mutex<Reading>>);

#[derive(Default)]
struct Reading {
    bytes: usize,
    first_bytes: Vec<u8>,
}

/// It counts until its meter is dropped.
pub(super) struct Metered {
    tcp: TcpStream,
    reading: Weak<Mutex<Reading>>,
}

impl Meter {
    pub(super) fn attach(&self, tcp: TcpStream) -> Metered {
        Metered { tcp, reading: Arc::downgrade(&self.0) }
    }

    pub(super) fn bytes(&self) -> usize {
        lock(&self.0).bytes
    }

    pub(super) fn first_bytes(&self) -> Vec<u8> {
        lock(&self.0).first_bytes.clone()
    }
}

impl Reading {
    fn add(&mut self, input: &[u8]) {
        let room = KEPT_BYTES - self.first_bytes.len();
        self.first_bytes.extend_from_slice(&input[..input.len().min(room)]);
        self.bytes += input.len();
    }
}

fn lock(reading: &Mutex<Reading>) -> MutexGuard<'_, Reading> {
    reading.lock().unwrap_or_else(PoisonError::into_inner)
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.tcp).poll_read(cx, buffer))?;
        match self.reading.upgrade() {
            Some(reading) => lock(&reading).add(&buffer.filled()[before..]),
            None => self.reading = Weak::new(),
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}
