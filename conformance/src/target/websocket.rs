//! A WebSocket as a stream of bytes: each write is one binary frame.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_tungstenite::tungstenite::{
    self, Message, client::IntoClientRequest, protocol::WebSocketConfig,
};

use super::Stream;

pub type WebSocket = tokio_tungstenite::WebSocketStream<Stream>;

/// The default of 128 KiB is too much for thousands of connections.
const READ_BUFFER_BYTES: usize = 8 * 1024;
const LARGEST_PACKET_BYTES: usize = 268_435_460;

/// Returns the subprotocol that the server selected, too.
pub(super) async fn handshake(
    url: &str,
    subprotocols: &str,
    socket: Stream,
) -> io::Result<(WebSocket, String)> {
    let mut request = url.into_client_request().map_err(to_io)?;
    request
        .headers_mut()
        .insert("Sec-WebSocket-Protocol", subprotocols.parse().map_err(io::Error::other)?);
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_frame_size(Some(LARGEST_PACKET_BYTES))
        .max_message_size(Some(LARGEST_PACKET_BYTES));
    let (socket, response) =
        tokio_tungstenite::client_async_with_config(request, socket, Some(config))
            .await
            .map_err(to_io)?;
    let selected = response.headers().get("Sec-WebSocket-Protocol").map(|name| name.as_bytes());
    Ok((socket, String::from_utf8_lossy(selected.unwrap_or_default()).into_owned()))
}

pub(crate) struct ByteStream {
    socket: WebSocket,
    unread: Bytes,
}

impl ByteStream {
    pub(crate) fn new(socket: WebSocket) -> Self {
        Self { socket, unread: Bytes::new() }
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.socket.poll_next_unpin(cx)).transpose().map_err(to_io)? {
                Some(Message::Binary(data)) => self.unread = data,
                Some(Message::Text(_)) => {
                    return Poll::Ready(Err(io::Error::new(
                        io::ErrorKind::InvalidData,
                        "a WebSocket text frame",
                    )));
                }
                Some(Message::Close(_)) | None => return Poll::Ready(Ok(())),
                Some(_) => {}
            }
        }
        let count = self.unread.len().min(buf.remaining());
        buf.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.socket.poll_ready_unpin(cx)).map_err(to_io)?;
        self.socket
            .start_send_unpin(Message::Binary(Bytes::copy_from_slice(buf)))
            .map_err(to_io)?;
        Poll::Ready(Ok(buf.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_flush_unpin(cx).map_err(to_io)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_close_unpin(cx).map_err(to_io)
    }
}

fn to_io(error: tungstenite::Error) -> io::Error {
    match error {
        tungstenite::Error::Io(error) => error,
        other => io::Error::other(other),
    }
}
