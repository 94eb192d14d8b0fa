//! Runs the data plane on the commit thread.

use keelmq_storage::StoreError;
use keelmq_storage::cluster::NodeHost;
use keelmq_storage::request::Request;
use keelmq_storage::store::Machine;
use keelmq_storage::time::{ClockReading, Timestamp};

use super::mailbox::Mailbox;
use super::net::Links;
use crate::data::Data;
use crate::ids::Uptime;

pub(super) struct DataDriver<H> {
    data: Data<H, Links>,
    mailbox: Mailbox,
    started: std::time::Instant,
    next_health: Uptime,
}

impl<H> DataDriver<H> {
    pub(super) fn new(data: Data<H, Links>, mailbox: Mailbox, started: std::time::Instant) -> Self {
        Self { data, mailbox, started, next_health: Uptime::ZERO }
    }
}

impl<H: NodeHost> Machine for DataDriver<H> {
    #[inline]
    fn submit(&mut self, request: Request, now: Timestamp) -> Result<(), StoreError> {
        self.data.submit(request, now);
        Ok(())
    }

    fn step(&mut self, time: ClockReading) -> Result<Timestamp, StoreError> {
        let mut shared = self.mailbox.lock();
        let (view, frames) = (shared.view.take(), std::mem::take(&mut shared.frames));
        drop(shared);
        view.into_iter().try_for_each(|view| self.data.set_view(view))?;
        frames.into_iter().for_each(|received| self.data.receive(&received.frame));
        let now = self.started.elapsed();
        let wait = self.data.step(time, now)?;
        if self.next_health <= now {
            self.next_health = now + Uptime::from_millis(50);
            self.mailbox.lock().health = Some((now, self.data.health()));
        }
        // Rounded up, or the thread would spin through the last fraction of a millisecond.
        Ok(time.now.after(wait + Uptime::from_micros(999)))
    }

    fn stop(&mut self, time: ClockReading) -> Result<bool, StoreError> {
        self.data.stop(time, self.started.elapsed())
    }
}
