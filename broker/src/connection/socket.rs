//! A connection's byte stream. It reads into the thread's buffer, and keeps only what is left over.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncWriteExt, ReadBuf};

use crate::listener::Permit;
use crate::outbound::SendBuffer;
use crate::stats::Counter;
use crate::transport::{Arrival, Certificate, Stream};

const READ_BYTES: usize = 64 << 10;

/// How long a closing connection has to take its last packets.
const LINGER: Duration = Duration::from_secs(2);

thread_local! {
    static READ_BUFFER: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_BYTES].into());
}

pub struct Socket {
    /// The client's address: from the PROXY header, where there is one.
    pub peer: SocketAddr,
    /// Only one that has been verified.
    pub certificate: Option<Box<Certificate>>,
    /// As in [`Arrival`].
    pub foreign_origin: Option<Box<str>>,
    stream: Stream,
    /// What has arrived and not been consumed.
    rest: Vec<u8>,
    /// Whether `rest` may hold whole packets.
    was_interrupted: bool,
    _permit: Permit,
}

impl Socket {
    pub fn new(
        Arrival { stream, peer, certificate, foreign_origin }: Arrival,
        permit: Permit,
    ) -> Self {
        Counter::Connections.add(1);
        let rest = Vec::new();
        Self {
            peer,
            certificate,
            foreign_origin,
            stream,
            rest,
            was_interrupted: false,
            _permit: permit,
        }
    }

    /// Goes nowhere, and must not be read from.
    pub fn unconnected() -> Self {
        let (peer, stream) = (([0, 0, 0, 0], 0).into(), Box::pin(tokio::io::empty()));
        let (certificate, rest, was_interrupted, _permit) = Default::default();
        Self { peer, certificate, foreign_origin: None, stream, rest, was_interrupted, _permit }
    }

    /// Shows `consume` the bytes that have arrived, if there are any. It moves the start of the
    /// slice past what it uses, and returns something if it stops before the last whole packet.
    ///
    /// The result is `Ready(Ok(None))` if more may have arrived than one turn should take.
    #[inline]
    pub fn poll_input<T>(
        &mut self,
        cx: &mut Context<'_>,
        consume: impl FnOnce(&mut &[u8]) -> Option<T>,
    ) -> Poll<io::Result<Option<T>>> {
        READ_BUFFER.with_borrow_mut(|buffer| {
            // A short rest goes in front of what is read, which then needs no copying.
            let gap = if self.rest.len() <= READ_BYTES / 2 { self.rest.len() } else { 0 };
            let mut fresh = ReadBuf::new(&mut buffer[gap..]);
            let mut read = Poll::Ready(());
            if !self.was_interrupted {
                read = self.poll_fill(cx, &mut fresh)?;
                if fresh.filled().is_empty() {
                    return Poll::Pending;
                }
                Counter::BytesReceived.add(fresh.filled().len());
            }
            let fresh = gap..gap + fresh.filled().len();
            let mut input: &[u8] = if gap == self.rest.len() && gap <= fresh.len() {
                buffer[..gap].copy_from_slice(&self.rest);
                self.rest.clear();
                &buffer[..fresh.end]
            } else {
                self.rest.extend_from_slice(&buffer[fresh]);
                &self.rest
            };
            let before = input.len();
            let outcome = consume(&mut input);
            if input.len() < before || self.rest.is_empty() {
                self.rest = input.to_vec();
            }
            self.was_interrupted = outcome.is_some() && !self.rest.is_empty();
            if outcome.is_some() { Poll::Ready(Ok(outcome)) } else { read.map(|()| Ok(None)) }
        })
    }

    /// Reads until the stream has no more or `buffer` is full.
    #[inline]
    fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while buffer.remaining() > 0 {
            let before = buffer.filled().len();
            let error = match std::task::ready!(self.stream.as_mut().poll_read(cx, buffer)) {
                Ok(()) if buffer.filled().len() > before => continue,
                Ok(()) => io::ErrorKind::UnexpectedEof.into(),
                Err(error) => error,
            };
            // The next read fails too, once the bytes before the end have been consumed.
            return Poll::Ready(if before == 0 { Err(error) } else { Ok(()) });
        }
        Poll::Ready(Ok(()))
    }

    /// Writes what the stream takes, and returns how many bytes have left the buffer.
    ///
    /// An error only discards them. Reading meets it too, but first gets what the client sent
    /// before it closed, which may be publishes and a DISCONNECT.
    #[inline]
    pub fn write(&mut self, cx: &mut Context<'_>, buffer: &mut SendBuffer) -> usize {
        let before = buffer.len();
        if let Poll::Ready(Err(_)) = buffer.poll_write(cx, self.stream.as_mut()) {
            *buffer = SendBuffer::default();
        }
        before - buffer.len()
    }

    /// Sends the last packets and closes. Closing with unread input would reset the connection,
    /// and the client could lose them.
    pub async fn close(mut self, mut last: SendBuffer) {
        self.rest = Vec::new();
        let close = async {
            poll_fn(|cx| last.poll_write(cx, self.stream.as_mut())).await?;
            self.stream.shutdown().await?;
            loop {
                let discard = |input: &mut &[u8]| {
                    *input = &[];
                    None::<()>
                };
                self.was_interrupted = false;
                poll_fn(|cx| self.poll_input(cx, discard)).await?;
                tokio::task::yield_now().await;
            }
        };
        let _: Result<io::Result<()>, _> = tokio::time::timeout(LINGER, close).await;
    }
}
