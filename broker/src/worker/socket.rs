//! A connection's stream, as the session crate reads and writes it.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::task::{Context, Poll};
use std::time::Duration;

use keelmq_session::wire::{SendBuffer, Stream};
use tokio::io::{AsyncWriteExt, ReadBuf};

use crate::transport;

/// How long the peer of a closing connection has to take its last packets.
const LINGER: Duration = Duration::from_secs(2);

/// How much input a closing connection discards in one turn.
const DISCARD_BYTES: usize = 64 << 10;

pub(super) struct Socket(pub(super) transport::Stream);

impl Socket {
    /// Writes `last`, and then discards input until the peer hangs up. Closing with unread input
    /// would reset the connection, and the peer could lose the last packets.
    pub(super) async fn close(mut self, mut last: SendBuffer) {
        let close = async {
            poll_fn(|cx| last.poll_write(|bytes| self.poll_write(cx, bytes))).await?;
            self.0.flush().await?;
            self.0.shutdown().await?;
            while poll_fn(|cx| self.poll_discard(cx)).await? > 0 {
                tokio::task::yield_now().await;
            }
            io::Result::Ok(())
        };
        _ = tokio::time::timeout(LINGER, close).await;
    }

    fn poll_discard(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let mut bytes = [MaybeUninit::uninit(); DISCARD_BYTES];
        let mut buffer = ReadBuf::uninit(&mut bytes);
        self.0.as_mut().poll_read(cx, &mut buffer).map_ok(|()| buffer.filled().len())
    }
}

impl Stream for Socket {
    #[inline]
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(buffer);
        self.0.as_mut().poll_read(cx, &mut buffer).map_ok(|()| buffer.filled().len())
    }

    #[inline]
    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[IoSlice]) -> Poll<io::Result<usize>> {
        match bytes {
            [only] => self.0.as_mut().poll_write(cx, only),
            _ => self.0.as_mut().poll_write_vectored(cx, bytes),
        }
    }

    #[inline]
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.as_mut().poll_flush(cx)
    }
}
