//! The bytes of one connection.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::bench::Error;
use crate::target::Stream;

/// A broker that sends without pause must not keep the generator from its other connections.
const MAX_READS_PER_PASS: usize = 16;

pub struct Link {
    stream: Stream,
    waker: Waker,
    /// The start of a packet whose end has not arrived.
    partial: Vec<u8>,
    /// What the next write sends.
    pub out: Vec<u8>,
}

impl Link {
    /// The link starts out woken, since only a read subscribes it to its socket.
    pub fn new(stream: Stream, waker: Waker) -> Self {
        waker.wake_by_ref();
        Self { stream, waker, partial: Vec::new(), out: Vec::new() }
    }

    /// Reads what has arrived into `buffer`, which all links share. `consume` takes whole packets
    /// off the front of its first argument and appends any replies to its second.
    pub fn read(
        &mut self,
        buffer: &mut [u8],
        mut consume: impl FnMut(&mut &[u8], &mut Vec<u8>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut context = Context::from_waker(&self.waker);
        for _ in 0..MAX_READS_PER_PASS {
            let (head, tail) = buffer.split_at_mut(self.partial.len());
            if tail.is_empty() {
                return Err(Error::Protocol("a packet far larger than any that was published"));
            }
            let mut tail = ReadBuf::new(tail);
            if Pin::new(&mut self.stream).poll_read(&mut context, &mut tail)?.is_pending() {
                return Ok(());
            }
            if tail.filled().is_empty() {
                return Err(Error::Closed);
            }
            head.copy_from_slice(&self.partial);
            let end = head.len() + tail.filled().len();
            let mut input = &buffer[..end];
            consume(&mut input, &mut self.out)?;
            input.clone_into(&mut self.partial);
        }
        self.wake();
        Ok(())
    }

    /// Sends as much of `out` as the socket takes. The link is woken when it can take more.
    pub fn write(&mut self) -> Result<(), Error> {
        let mut context = Context::from_waker(&self.waker);
        while !self.out.is_empty() {
            match Pin::new(&mut self.stream).poll_write(&mut context, &self.out)? {
                Poll::Pending => return Ok(()),
                Poll::Ready(0) => return Err(Error::Closed),
                Poll::Ready(written) => drop(self.out.drain(..written)),
            }
        }
        // TLS and WebSocket hold bytes of their own. If some remain, the link is woken for them.
        let _ = Pin::new(&mut self.stream).poll_flush(&mut context)?;
        Ok(())
    }

    /// Asks for a visit in the next pass.
    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }

    pub fn into_stream(self) -> Stream {
        self.stream
    }
}
