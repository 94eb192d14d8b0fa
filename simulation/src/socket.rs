//! A connection between a client or a bridge and a broker.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use keelmq_session::wire::Stream;

/// A broker's write blocks while its peer has this much to read.
const BUFFER_BYTES: usize = 16 << 10;

/// One end. Dropping it hangs up, though the other end can still read what was sent.
pub struct Socket {
    incoming: Rc<RefCell<Pipe>>,
    outgoing: Rc<RefCell<Pipe>>,
    /// Cuts what is read into random pieces, if it is given.
    splitter: Option<Rng>,
}

/// Lets a fault break a connection that it does not own.
pub struct Cable([Rc<RefCell<Pipe>>; 2]);

/// One direction.
#[derive(Default)]
struct Pipe {
    bytes: VecDeque<u8>,
    is_closed: bool,
    /// The reader sees a timeout where it would see a hang-up, as when the other machine vanishes.
    times_out: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Socket {
    /// Returns the end that has dialled, and the one that has accepted.
    pub fn pair(splitter: Option<Rng>) -> (Self, Self) {
        let (up, down) = (Rc::<RefCell<Pipe>>::default(), Rc::<RefCell<Pipe>>::default());
        let near = Self { incoming: down.clone(), outgoing: up.clone(), splitter: None };
        (near, Self { incoming: up, outgoing: down, splitter })
    }

    /// From now on this end takes the other's hang-up for a timeout.
    pub fn expect_no_hang_up(&self) {
        self.incoming.borrow_mut().times_out = true;
    }

    pub fn cable(&self) -> Cable {
        Cable([self.incoming.clone(), self.outgoing.clone()])
    }

    /// Never blocks.
    pub fn send(&self, bytes: &[u8]) {
        let mut pipe = self.outgoing.borrow_mut();
        if !pipe.is_closed {
            pipe.bytes.extend(bytes);
            pipe.reader.take().into_iter().for_each(Waker::wake);
        }
    }

    /// Appends all that has arrived, and returns whether more can follow.
    pub fn receive(&self, buffer: &mut Vec<u8>) -> bool {
        let mut pipe = self.incoming.borrow_mut();
        if !pipe.bytes.is_empty() {
            buffer.append(&mut std::mem::take(&mut pipe.bytes).into());
            pipe.writer.take().into_iter().for_each(Waker::wake);
        }
        !pipe.is_closed
    }

    /// Whether the other end has read all that this one has sent.
    pub fn is_flushed(&self) -> bool {
        self.outgoing.borrow().bytes.is_empty()
    }
}

impl Stream for Socket {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let (mut pipe, mut most) = (self.incoming.borrow_mut(), buffer.len());
        if pipe.bytes.is_empty() {
            pipe.reader = Some(cx.waker().clone());
            return match (pipe.is_closed, pipe.times_out) {
                (false, _) => Poll::Pending,
                (true, false) => Poll::Ready(Ok(0)),
                (true, true) => Poll::Ready(Err(io::ErrorKind::TimedOut.into())),
            };
        }
        if let Some(rng) = &mut self.splitter {
            if rng.u32(..8) == 0 {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            most = most.min(rng.usize(1..=2 * pipe.bytes.len()));
        }
        pipe.writer.take().into_iter().for_each(Waker::wake);
        Poll::Ready(pipe.bytes.read(&mut buffer[..most]))
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[IoSlice]) -> Poll<io::Result<usize>> {
        let mut pipe = self.outgoing.borrow_mut();
        if pipe.is_closed {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let room = BUFFER_BYTES.saturating_sub(pipe.bytes.len());
        if room == 0 {
            pipe.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        drop(pipe);
        let first = bytes.iter().find(|it| !it.is_empty()).map_or(&[][..], |it| &it[..]);
        let taken = &first[..first.len().min(room)];
        self.send(taken);
        Poll::Ready(Ok(taken.len()))
    }

    fn poll_flush(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.outgoing.borrow_mut().close();
        self.incoming.borrow_mut().close();
    }
}

impl Cable {
    /// Loses the bytes on their way, and ends the connection for both sides.
    pub fn cut(&self) {
        for pipe in &self.0 {
            pipe.borrow_mut().bytes.clear();
            pipe.borrow_mut().close();
        }
    }
}

impl Pipe {
    fn close(&mut self) {
        self.is_closed = true;
        self.reader.take().into_iter().chain(self.writer.take()).for_each(Waker::wake);
    }
}
