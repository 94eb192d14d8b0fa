//! How frames follow each other on a link.
//!
//! A frame is the length of its bytes and the number of its bodies, then those bytes, and then each
//! body after its length. Numbers take four bytes, little-endian.
//!
//! A message that goes to many shards is in many frames, and crosses a link once. Both ends remember
//! the last few that have an id, and a length with [`REPEAT`] set names one of those by its age.

use std::collections::VecDeque;
use std::io;

use keelmq_storage::bodies::SharedBodies;
use keelmq_storage::encoding::Encoded;
use keelmq_storage::message::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The largest MQTT packet fits, and so do the routes of millions of filters.
const MAX_PART_BYTES: usize = 512 << 20;

/// A longer part's buffer grows only as its bytes arrive.
const RESERVED_BYTES: usize = 1 << 20;

const REPEAT: u32 = 1 << 31;

/// The most messages that a link remembers, and their most bytes beside the latest one.
const RECENT_LEN: usize = 256;
const RECENT_BYTES: usize = 4 << 20;

/// After this many frames without a body, a link forgets them all.
const FRAMES_TO_FORGET: u32 = 256;

/// The shared messages that have last crossed a link, the latest first.
#[derive(Default)]
pub(super) struct RecentBodies {
    messages: VecDeque<Message>,
    bytes: usize,
    /// How many frames in a row have had no body.
    plain_frames: u32,
}

impl RecentBodies {
    fn add(&mut self, message: &Message) {
        if message.id().is_none() {
            return;
        }
        self.bytes += self.messages.front().map_or(0, |it| it.as_stored().len());
        self.messages.push_front(message.clone());
        while self.messages.len() > RECENT_LEN || self.bytes > RECENT_BYTES {
            self.bytes -= self.messages.pop_back().map_or(0, |it| it.as_stored().len());
        }
    }

    fn count_frame(&mut self, bodies: usize) {
        self.plain_frames = if bodies == 0 { self.plain_frames + 1 } else { 0 };
        if self.plain_frames == FRAMES_TO_FORGET {
            *self = Self::default();
        }
    }
}

pub(super) async fn write_frame(
    stream: &mut (impl AsyncWrite + Unpin),
    frame: &Encoded,
    recent: &mut RecentBodies,
) -> io::Result<()> {
    stream.write_u32_le(frame.bytes.len() as u32).await?;
    stream.write_u32_le(frame.bodies.len() as u32).await?;
    stream.write_all(&frame.bytes).await?;
    for body in &frame.bodies {
        match body.id().and_then(|id| recent.messages.iter().position(|it| it.id() == Some(id))) {
            Some(age) => stream.write_u32_le(REPEAT | age as u32).await?,
            None => {
                stream.write_u32_le(body.as_stored().len() as u32).await?;
                stream.write_all(body.as_stored()).await?;
                recent.add(body);
            }
        }
    }
    recent.count_frame(frame.bodies.len());
    Ok(())
}

pub(super) async fn read_frame(
    stream: &mut (impl AsyncRead + Unpin),
    recent: &mut RecentBodies,
    shared: &SharedBodies,
) -> io::Result<Encoded> {
    let (len, count) = (stream.read_u32_le().await?, stream.read_u32_le().await?);
    let (mut bytes, mut bodies, mut stored) = (Vec::new(), Vec::new(), Vec::new());
    read_part(stream, len, &mut bytes).await?;
    for _ in 0..count {
        let len = stream.read_u32_le().await?;
        let body = if len & REPEAT == 0 {
            read_part(stream, len, &mut stored).await?;
            shared.decode(&stored).inspect(|body| recent.add(body))
        } else {
            recent.messages.get((len & !REPEAT) as usize).cloned()
        };
        bodies.push(body.ok_or(io::ErrorKind::InvalidData)?);
    }
    recent.count_frame(bodies.len());
    Ok(Encoded { bytes: bytes.into(), bodies })
}

async fn read_part(
    stream: &mut (impl AsyncRead + Unpin),
    len: u32,
    part: &mut Vec<u8>,
) -> io::Result<()> {
    let len = len as usize;
    if len > MAX_PART_BYTES {
        tracing::error!(length = len, "a node has sent a frame that is too large");
        return Err(io::ErrorKind::InvalidData.into());
    }
    part.clear();
    while part.len() < len {
        let rest = len - part.len();
        if part.len() == part.capacity() {
            part.reserve_exact(rest.min(RESERVED_BYTES.max(part.len())));
        }
        if (&mut *stream).take(rest as u64).read_buf(part).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use keelmq_protocol::QoS;
    use keelmq_storage::message::{BodyId, Parts};

    use super::*;

    fn shared(number: u64, len: usize) -> Message {
        let (qos, topic, publisher, properties) = (QoS::AtLeastOnce, b"t", b"", b"");
        let (retain, expires_at, payload) = (false, None, &vec![number as u8; len]);
        let mut message =
            Message::new(Parts { qos, retain, expires_at, topic, publisher, properties, payload });
        message.share(2, || BodyId { origin: 1, number });
        message
    }

    async fn cross(frames: &[Encoded]) -> usize {
        let (mut wire, mut sent, mut received) =
            (Vec::new(), RecentBodies::default(), RecentBodies::default());
        for frame in frames {
            write_frame(&mut wire, frame, &mut sent).await.unwrap();
        }
        let (mut rest, bodies) = (&wire[..], SharedBodies::default());
        for frame in frames {
            assert!(read_frame(&mut rest, &mut received, &bodies).await.unwrap() == *frame);
        }
        assert!(rest.is_empty());
        wire.len()
    }

    #[tokio::test]
    async fn a_message_in_many_frames_crosses_once() {
        let frame = Encoded { bytes: vec![7; 10].into(), bodies: vec![shared(1, 6 << 20)] };
        assert!(cross(&vec![frame; 8]).await < 7 << 20);
    }

    #[tokio::test]
    async fn both_ends_forget_the_same_messages() {
        let mut random = fastrand::Rng::with_seed(1);
        let messages =
            Vec::from_iter((1..400).map(|it| shared(it, if it % 50 == 0 { 1 << 20 } else { 600 })));
        let frames = (0..3000).map(|at| {
            let count = if at / 300 % 3 == 2 { 0 } else { random.usize(..3) };
            let bodies = (0..count).map(|_| messages[random.usize(..messages.len())].clone());
            Encoded { bytes: vec![1].into(), bodies: bodies.collect() }
        });
        cross(&Vec::from_iter(frames)).await;
    }
}
