//! Runs the hub as a task on the thread of the links, so that a frame changes no thread on its way
//! between the hub and a socket.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker};

use keelmq_storage::store::Inbox;
use keelmq_storage::time::Clock;
use tokio::time::{Instant, sleep};

use super::net::{Links, ReceivedFrame};
use crate::data::{Exchange, Hub};
use crate::ids::Uptime;
use crate::view::{Health, HealthUpdate};

/// What the other threads and tasks leave for the hub's, and it for them.
#[derive(Default)]
pub(super) struct HubHandle {
    pub(super) frames: Inbox<ReceivedFrame>,
    is_stopping: AtomicBool,
    health: Mutex<Option<(Uptime, Health)>>,
}

impl HubHandle {
    /// The task ends once the lanes have handed their shards over.
    pub(super) fn stop(&self) {
        self.is_stopping.store(true, Ordering::Release);
        self.frames.wake();
    }

    /// The data plane's health, if it is new, and when that was.
    pub(super) fn take_health(&self) -> Option<(Uptime, Health)> {
        self.health.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    pub(super) fn set_health(&self, health: (Uptime, Health)) {
        *self.health.lock().unwrap_or_else(PoisonError::into_inner) = Some(health);
    }
}

pub(super) async fn run(
    mut hub: Hub<Links>,
    exchange: Arc<Exchange>,
    handle: Arc<HubHandle>,
    control: Waker,
    clock: Clock,
) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    exchange.set_hub_waker(&waker);
    handle.frames.set_waker(&waker);
    let (mut timer, mut set_for) = (pin!(sleep(Uptime::ZERO)), Uptime::ZERO);
    let mut frames = Vec::new();
    poll_fn(|cx| {
        let now = clock.uptime();
        if handle.is_stopping.load(Ordering::Acquire) && hub.stop(now) {
            return Poll::Ready(());
        }
        handle.frames.take(&mut frames);
        let wait = hub.step(frames.drain(..).map(|received| received.frame), now);
        if let Some(HealthUpdate { is_urgent, at, health }) = hub.poll_health(now) {
            handle.set_health((at, health));
            if is_urgent {
                control.wake_by_ref();
            }
        }
        if std::mem::replace(&mut set_for, now + wait) != now + wait {
            timer.as_mut().reset(Instant::now() + wait);
        }
        if timer.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await;
    handle.frames.close();
    exchange.close();
}
