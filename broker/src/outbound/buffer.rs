//! The bytes that wait for a socket. An empty buffer holds no memory.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use keelmq_storage::message::Message;
use smallvec::SmallVec;
use tokio::io::AsyncWrite;

use crate::stats::Counter;

/// Copied bytes are kept in pieces of about this size, so that a backlog is freed as it is sent.
const PIECE_BYTES: usize = 64 << 10;

/// One write offers about this much.
const WRITE_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct SendBuffer {
    sealed: VecDeque<Piece>,
    sealed_len: usize,
    tail: Vec<u8>,
    /// How much of the first piece, or else of the tail, has been sent.
    sent: usize,
    /// The length of the last tail, as a guess at the next.
    last_len: usize,
}

enum Piece {
    Bytes(Vec<u8>),
    /// A large payload, which all its subscribers share. It ends the packet that precedes it.
    Payload(Message),
}

impl SendBuffer {
    #[inline]
    pub fn len(&self) -> usize {
        self.sealed_len + self.tail.len() - self.sent
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tail.is_empty() && self.sealed.is_empty()
    }

    /// Where to append the next packet.
    #[inline]
    pub fn next_packet(&mut self) -> &mut Vec<u8> {
        Counter::PacketsSent.add(1);
        if self.tail.len() >= PIECE_BYTES {
            self.seal();
        }
        if self.tail.capacity() == 0 {
            self.tail.reserve((self.last_len + self.last_len / 8).max(128));
        }
        &mut self.tail
    }

    /// Ends the current packet with the payload of `message`, without copying it.
    pub fn share_payload(&mut self, message: Message) {
        self.seal();
        self.sealed_len += message.parts().payload.len();
        self.sealed.push_back(Piece::Payload(message));
    }

    /// Writes until the buffer is empty. What each write offers ends where a packet ends.
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        mut stream: Pin<&mut (impl AsyncWrite + ?Sized)>,
    ) -> Poll<io::Result<()>> {
        while !self.is_empty() {
            let written = if self.sealed.is_empty() {
                stream.as_mut().poll_write(cx, &self.tail[self.sent..])
            } else {
                stream.as_mut().poll_write_vectored(cx, &self.slices())
            };
            match ready!(written)? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                len => self.advance(len),
            }
        }
        stream.poll_flush(cx)
    }

    fn slices(&self) -> SmallVec<[IoSlice<'_>; 40]> {
        let (mut slices, mut len, mut sent) = (SmallVec::new(), 0, self.sent);
        for piece in &self.sealed {
            if len >= WRITE_BYTES && matches!(piece, Piece::Bytes(_)) {
                return slices;
            }
            let bytes = &piece.bytes()[std::mem::take(&mut sent)..];
            len += bytes.len();
            slices.push(IoSlice::new(bytes));
        }
        slices.push(IoSlice::new(&self.tail));
        slices
    }

    fn advance(&mut self, len: usize) {
        Counter::BytesSent.add(len);
        self.sent += len;
        while let Some(piece) = self.sealed.pop_front_if(|piece| piece.bytes().len() <= self.sent) {
            self.sent -= piece.bytes().len();
            self.sealed_len -= piece.bytes().len();
        }
        if self.sealed.is_empty() && self.sent == self.tail.len() {
            *self = Self { last_len: self.sent.min(PIECE_BYTES), ..Self::default() };
        }
    }

    fn seal(&mut self) {
        let mut bytes = std::mem::take(&mut self.tail);
        bytes.shrink_to_fit();
        self.last_len = bytes.len();
        self.sealed_len += bytes.len();
        self.sealed.push_back(Piece::Bytes(bytes));
    }
}

impl Piece {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Payload(message) => message.parts().payload,
        }
    }
}

#[cfg(test)]
mod tests {
    use keelmq_protocol::QoS;
    use keelmq_storage::message::Parts;
    use tokio::io::AsyncReadExt;

    use super::*;

    fn message(payload: &[u8]) -> Message {
        let (qos, topic, publisher, properties) = (QoS::AtMostOnce, b"t", b"", b"");
        let (retain, expires_at) = (false, None);
        Message::new(Parts { qos, retain, expires_at, topic, publisher, properties, payload })
    }

    #[tokio::test]
    async fn short_writes_and_late_packets_lose_and_repeat_nothing() {
        let (mut near, mut far) = tokio::io::duplex(4099);
        let (mut buffer, mut expected, mut received) = (SendBuffer::default(), vec![], vec![]);
        let mut cx = Context::from_waker(std::task::Waker::noop());
        for round in 0..400_usize {
            let bytes: Vec<u8> = (0..1 + round * 37 % 9000).map(|i| (i + round) as u8).collect();
            buffer.next_packet().extend(&bytes);
            expected.extend(&bytes);
            if round % 50 == 7 {
                buffer.share_payload(message(&bytes.repeat(9)));
                expected.extend(bytes.repeat(9));
            }
            loop {
                _ = buffer.poll_write(&mut cx, Pin::new(&mut near));
                far.read_buf(&mut received).await.unwrap();
                tokio::task::yield_now().await;
                if round % 100 != 99 || received.len() == expected.len() {
                    break;
                }
            }
        }
        assert!(received == expected);
        assert_eq!((buffer.len(), buffer.tail.capacity(), buffer.sealed.capacity()), (0, 0, 0));
    }
}
