//! Notices a client that has been silent for one and a half keepalives (MQTT-3.1.2-22).

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use keelmq_protocol::Reason;
use tokio::time::{Instant, Sleep, sleep_until};

use super::End;

/// A client that has sent this much of one packet is on a slow link, not silent.
const LARGE_PACKET_BYTES: usize = 1024;

/// `None` if the client has turned it off.
pub struct KeepAlive(Option<Watch>);

struct Watch {
    patience: Duration,
    last_heard: Instant,
    /// Moved only when it fires, so that traffic costs no timer operation.
    alarm: Pin<Box<Sleep>>,
}

impl KeepAlive {
    pub fn new(secs: u16) -> Self {
        Self((secs > 0).then(|| {
            let (patience, last_heard) = (Duration::from_secs(secs.into()) * 3 / 2, Instant::now());
            Watch { patience, last_heard, alarm: Box::pin(sleep_until(last_heard + patience)) }
        }))
    }

    /// Of `len` bytes of input, `unused` are not yet a whole packet.
    #[inline]
    pub fn on_input(&mut self, len: usize, unused: usize) {
        if unused < len || unused >= LARGE_PACKET_BYTES {
            self.restart();
        }
    }

    #[inline]
    pub fn restart(&mut self) {
        if let Some(watch) = &mut self.0 {
            watch.last_heard = Instant::now();
        }
    }

    #[inline]
    pub fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        let Some(watch) = &mut self.0 else { return Poll::Pending };
        loop {
            ready!(watch.alarm.as_mut().poll(cx));
            let deadline = watch.last_heard + watch.patience;
            if deadline <= watch.alarm.deadline() {
                let detail = "nothing has arrived for one and a half keepalives";
                return Poll::Ready(End::dismissed(Reason::KeepAliveTimeout, detail));
            }
            watch.alarm.as_mut().reset(deadline);
        }
    }
}
