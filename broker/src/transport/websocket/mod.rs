//! MQTT in binary WebSocket frames (RFC 6455).
//!
//! A server gathers no frame, in either direction. So an idle connection holds no buffer, and the
//! limits on packets are the only ones needed. A client copies what it sends, in order to mask it.

mod decoder;
mod origin;
mod request;
mod upgrade;

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};

use self::decoder::{Decoder, End, unmask};
use super::stream::{Stream, invalid};
use crate::config::{Listener, Url};

const MAX_MASKED_BYTES: usize = 64 << 10;

struct WebSocket {
    stream: Stream,
    decoder: Decoder,
    /// Goes out before any more payload: the rest of a header, or whole frames.
    framing: SmallVec<[u8; 16]>,
    /// How much payload the frame that is being written still lacks.
    frame_left: usize,
    is_closing: bool,
}

/// Also returns the origin of a web page from another site.
pub async fn accept(
    mut stream: Stream,
    listener: &Listener,
) -> io::Result<(Stream, Option<Box<str>>)> {
    let request = upgrade::upgrade(&mut stream, listener).await?;
    Ok((WebSocket::over(stream, false), origin::foreign(&request, listener)))
}

pub async fn connect(mut stream: Stream, url: &Url) -> io::Result<Stream> {
    request::request(&mut stream, url).await?;
    Ok(WebSocket::over(stream, true))
}

impl WebSocket {
    fn over(stream: Stream, is_client: bool) -> Stream {
        let (mut decoder, framing) = (Decoder::default(), SmallVec::new());
        decoder.is_from_server = is_client;
        Box::pin(Self { stream, decoder, framing, frame_left: 0, is_closing: false })
    }

    fn begin_frame(&mut self, opcode: OpCode, len: usize, mask: Option<[u8; 4]>) -> io::Result<()> {
        let header = FrameHeader { opcode, mask, ..FrameHeader::default() };
        header.format(len as u64, &mut self.framing).map_err(io::Error::other)
    }

    fn queue_frame(&mut self, opcode: OpCode, payload: &[u8]) -> io::Result<()> {
        let mask = self.decoder.is_from_server.then(getrandom::u32).transpose();
        let mask = mask.map_err(|error| io::Error::other(error.to_string()))?.map(u32::to_ne_bytes);
        self.begin_frame(opcode, payload.len(), mask)?;
        let start = self.framing.len();
        self.framing.extend_from_slice(payload);
        mask.into_iter().for_each(|mut mask| unmask(&mut self.framing[start..], &mut mask));
        Ok(())
    }

    /// Only between frames, and only one at a time: a client that does not read cannot pile them up.
    fn queue_pong(&mut self) -> io::Result<()> {
        let is_between_frames = self.frame_left == 0 && self.framing.is_empty() && !self.is_closing;
        match self.decoder.ping.take_if(|_| is_between_frames) {
            Some(payload) => self.queue_frame(OpCode::Control(Control::Pong), &payload),
            None => Ok(()),
        }
    }

    /// Writes the framing and then `payload`. Returns how much of the payload was taken.
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        payload: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut slices: SmallVec<[_; 8]> = smallvec::smallvec![IoSlice::new(&self.framing)];
        let mut room = self.frame_left;
        for slice in payload {
            let len = slice.len().min(room);
            slices.push(IoSlice::new(&slice[..len]));
            room -= len;
        }
        let written = ready!(self.stream.as_mut().poll_write_vectored(cx, &slices))?;
        drop(slices);
        if written == 0 {
            return Poll::Ready(Err(ErrorKind::WriteZero.into()));
        }
        let framing = written.min(self.framing.len());
        self.framing.drain(..framing);
        self.framing.shrink_to_fit();
        self.frame_left -= written - framing;
        Poll::Ready(Ok(written - framing))
    }
}

impl AsyncRead for WebSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.decoder.end {
            // What is read after a shutdown is only discarded.
            _ if self.is_closing => return self.stream.as_mut().poll_read(cx, buffer),
            Some(End::Closed) => return Poll::Ready(Ok(())),
            Some(End::Violation(_, detail)) => {
                return Poll::Ready(Err(invalid(format!("WebSocket: {detail}"))));
            }
            None => {}
        }
        let start = buffer.filled().len();
        ready!(self.stream.as_mut().poll_read(cx, buffer))?;
        let fresh = &mut buffer.filled_mut()[start..];
        let (is_eof, len) = (fresh.is_empty(), self.decoder.decode(fresh));
        buffer.set_filled(start + len);
        if self.decoder.ping.is_some() {
            _ = self.as_mut().poll_flush(cx);
        }
        if len == 0 && !is_eof {
            // Reading on at once would let a flood of empty frames keep the worker to itself.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for WebSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    /// A frame holds all that is offered when it begins, so it ends where a packet does.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let offered = slices.iter().map(|slice| slice.len()).sum();
        if offered == 0 {
            return Poll::Ready(Ok(0));
        }
        if self.decoder.is_from_server {
            ready!(self.as_mut().poll_flush(cx))?;
            let first = slices.iter().find(|slice| !slice.is_empty()).map_or(&[][..], |it| it);
            let payload = &first[..first.len().min(MAX_MASKED_BYTES)];
            self.queue_frame(OpCode::Data(Data::Binary), payload)?;
            return Poll::Ready(Ok(payload.len()));
        }
        if self.frame_left == 0 {
            self.queue_pong()?;
            self.begin_frame(OpCode::Data(Data::Binary), offered, None)?;
            self.frame_left = offered;
        }
        loop {
            if let len @ 1.. = ready!(self.poll_send(cx, slices))? {
                return Poll::Ready(Ok(len));
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            self.queue_pong()?;
            if self.framing.is_empty() {
                return self.stream.as_mut().poll_flush(cx);
            }
            ready!(self.poll_send(cx, &[]))?;
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.is_closing, true) && self.frame_left == 0 {
            let code = match self.decoder.end {
                Some(End::Violation(code, _)) => code,
                Some(End::Closed) | None => CloseCode::Normal,
            };
            self.queue_frame(OpCode::Control(Control::Close), &u16::from(code).to_be_bytes())?;
        }
        ready!(self.as_mut().poll_flush(cx))?;
        self.stream.as_mut().poll_shutdown(cx)
    }
}
