//! Wakes a connection's task at its deadline.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use keelmq_session::time::Uptime;
use keelmq_storage::time::Clock;
use tokio::time::{Instant, Sleep, sleep_until};

/// A later deadline takes several sleeps, since an `Instant` cannot hold every `Uptime`.
const MAX_SLEEP: Duration = Duration::from_hours(24);

/// Traffic moves a keepalive's deadline on with every packet. The timer follows only when it fires,
/// or when the deadline moves nearer, so traffic causes no timer operation.
#[derive(Default)]
pub(super) struct Timer {
    /// `None` until there is a deadline.
    sleep: Option<Pin<Box<Sleep>>>,
    /// The deadline that `sleep` was last set for.
    set_for: Uptime,
}

impl Timer {
    /// Ready once `deadline` has passed.
    #[inline]
    pub(super) fn poll(&mut self, deadline: Uptime, clock: &Clock, cx: &mut Context) -> Poll<()> {
        if let Some(sleep) = self.sleep.as_mut().filter(|_| self.set_for <= deadline) {
            ready!(sleep.as_mut().poll(cx));
        }
        self.set(deadline, clock, cx)
    }

    #[cold]
    fn set(&mut self, deadline: Uptime, clock: &Clock, cx: &mut Context<'_>) -> Poll<()> {
        let left = deadline.saturating_sub(clock.uptime());
        if left.is_zero() {
            return Poll::Ready(());
        }
        // The uptime was read first, so this is not before the deadline.
        let end = Instant::now() + left.min(MAX_SLEEP);
        let sleep = self.sleep.get_or_insert_with(|| Box::pin(sleep_until(end)));
        sleep.as_mut().reset(end);
        self.set_for = deadline;
        sleep.as_mut().poll(cx)
    }
}
