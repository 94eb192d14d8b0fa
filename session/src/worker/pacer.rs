//! Lets only a little costly work be under way at once, so that cheap work never queues behind much.
//!
//! Costly work waits in one of three [lines](Line) before it begins, and its connection waits with
//! it. The unit of work is putting one message into one queue, which takes about a microsecond.
//!
//! | Line | Work | It moves while |
//! |---|---|---|
//! | `direct` | A publish for many connections | No worker is behind with its copies |
//! | `queued` | A publish for several stored queues | The same, and the store has few left to commit |
//! | `tasks` | A connect, a page of retained messages, a slice of a large SUBSCRIBE | The store has few left to answer |

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use keelmq_storage::ids::ConnectionId;

use super::Worker;
use super::line::{Line, Place};
use crate::routes::{Headers, Width};
use crate::shared::Mailbox;
use crate::time::Uptime;

/// A publish is wide from this many direct recipients, or this many queues.
const WIDE: Width = Width { connections: 32, queues: 4 };

/// How much work of each kind a worker gives the store at once.
const MAX_STORE_WORK: usize = 16 << 10;

/// Nothing tells the first of a line that another worker has caught up, so it looks this often.
const LOOK_PERIOD: Duration = Duration::from_millis(1);

/// In a cluster, tasks that take longer wait for a leader or for another node, and not for a lane.
const TASK_TIME: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Pacer {
    direct: Line,
    queued: Line,
    tasks: Line,
    /// The queues of the wide publishes that the store has yet to commit.
    uncommitted: usize,
    task_work: Rc<Cell<usize>>,
    last_task_began: Uptime,
    /// The running connection, if it has come to the front of a line. It stays there for its turn.
    pub(super) front: Option<ConnectionId>,
    /// Whether some worker had too much mail when this one last looked.
    pub(super) has_seen_congestion: bool,
}

/// A wide publish that has to wait.
pub(crate) struct WidePublish {
    width: Width,
    place: Option<Place>,
}

/// Other work for the store. Once it has begun, it counts as under way until this is dropped.
#[derive(Default)]
pub(crate) struct Task {
    place: Option<Place>,
    /// Its work, and the total that this is a part of.
    begun: Option<(usize, Rc<Cell<usize>>)>,
}

impl Pacer {
    /// A publish has begun.
    #[inline]
    pub(super) fn on_published(&mut self, width: Width) {
        if width.is_wide() {
            self.line_of(width).count_begun(width.work());
        }
    }

    /// Returns how much is to be given to [`Self::on_committed`].
    #[inline]
    pub(super) fn on_storing(&mut self, queues: usize) -> usize {
        let work = if queues < WIDE.queues { 0 } else { queues };
        self.uncommitted += work;
        work
    }

    #[inline]
    pub(super) fn on_committed(&mut self, work: usize) {
        self.uncommitted -= work;
    }

    fn line_of(&mut self, width: Width) -> &mut Line {
        if width.is_queued() { &mut self.queued } else { &mut self.direct }
    }

    #[inline]
    fn has_waiting_publishes(&mut self) -> bool {
        !self.direct.is_empty() || !self.queued.is_empty()
    }

    fn has_room_for_task(&self) -> bool {
        self.task_work.get() < MAX_STORE_WORK
    }
}

impl Worker {
    /// `Some` if the publish has to wait.
    #[inline]
    pub(crate) fn pace(&mut self, from: ConnectionId, what: Headers<'_>) -> Option<WidePublish> {
        let is_busy = self.pacer.has_waiting_publishes()
            || self.pacer.has_seen_congestion
            || self.pacer.uncommitted >= MAX_STORE_WORK
            || self.is_any_backed_up();
        if is_busy { self.pace_if_wide(from, what) } else { None }
    }

    /// Wakes the connections that have come to the front of a line.
    #[inline]
    pub(super) fn call_next(&mut self) {
        if self.pacer.has_waiting_publishes() {
            let (direct, queued) = (self.has_room(false), self.has_room(true));
            self.pacer.direct.call_first(direct);
            self.pacer.queued.call_first(queued);
        }
        if !self.pacer.tasks.is_empty() {
            let has_room = self.pacer.has_room_for_task();
            self.pacer.tasks.call_first(has_room);
        }
    }

    fn pace_if_wide(&mut self, from: ConnectionId, what: Headers<'_>) -> Option<WidePublish> {
        let width = self.shared.routes.read().width(what);
        let is_next = self.pacer.front == Some(from) || self.pacer.line_of(width).is_empty();
        let may_begin = self.has_room(width.is_queued()) && is_next;
        (width.is_wide() && !may_begin).then_some(WidePublish { width, place: None })
    }

    fn has_room(&mut self, is_queued: bool) -> bool {
        self.pacer.has_seen_congestion = self.shared.mailboxes.iter().any(Mailbox::is_congested);
        let is_store_busy = is_queued && self.pacer.uncommitted >= MAX_STORE_WORK;
        !self.pacer.has_seen_congestion && !self.is_any_backed_up() && !is_store_busy
    }

    #[inline]
    fn is_any_backed_up(&self) -> bool {
        self.clients.copies.are_backed_up()
            || self.shared.backed_up_workers.load(Ordering::Relaxed) > 0
    }
}

impl WidePublish {
    /// Ready once it has to be published.
    pub(crate) fn poll(
        &mut self,
        from: ConnectionId,
        worker: &mut Worker,
        cx: &Context,
    ) -> Poll<()> {
        let line = worker.pacer.line_of(self.width);
        let place = self.place.get_or_insert_with(|| line.join(self.width.work(), cx.waker()));
        if !line.is_first(place) {
            return Poll::Pending;
        }
        if !worker.has_room(self.width.is_queued()) {
            return worker.pending_for(LOOK_PERIOD);
        }
        (self.place, worker.pacer.front) = (None, Some(from));
        Poll::Ready(())
    }
}

impl Task {
    /// Ready once `work` may begin. It is put in line as if it cost `rank`.
    pub(crate) fn poll(
        &mut self,
        work: usize,
        rank: usize,
        worker: &mut Worker,
        cx: &Context<'_>,
    ) -> Poll<()> {
        let (pacer, now) = (&mut worker.pacer, worker.now.uptime);
        if !pacer.tasks.is_empty() || !pacer.has_room_for_task() {
            let place = self.place.get_or_insert_with(|| pacer.tasks.join(rank, cx.waker()));
            if !pacer.tasks.is_first(place) {
                return Poll::Pending;
            }
        }
        if !pacer.has_room_for_task() {
            let time_left = (pacer.last_task_began + TASK_TIME).saturating_sub(now);
            match worker.shared.is_clustered {
                true if time_left.is_zero() => pacer.task_work = Rc::default(),
                true => return worker.pending_for(time_left),
                false => return Poll::Pending,
            }
        }
        pacer.tasks.count_begun(rank);
        pacer.task_work.update(|total| total + work);
        pacer.last_task_began = now;
        (self.place, self.begun) = (None, Some((work, pacer.task_work.clone())));
        Poll::Ready(())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.begun.iter().for_each(|(work, total)| total.update(|total| total - work));
    }
}

impl Width {
    #[inline]
    fn is_wide(self) -> bool {
        self.is_queued() || self.connections >= WIDE.connections
    }

    #[inline]
    fn is_queued(self) -> bool {
        self.queues >= WIDE.queues
    }

    fn work(self) -> usize {
        self.connections + self.queues
    }
}
