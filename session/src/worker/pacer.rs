//! Lets only a little costly work be under way at once, so that cheap work never queues behind much.
//!
//! Costly work waits in one of four [lines](Line) before it begins, and its connection waits with
//! it. The unit of work is putting one message into one queue, which takes about a microsecond.
//!
//! | Line | Work | It moves while |
//! |---|---|---|
//! | `Direct` | A publish for many connections | No worker is behind with its copies |
//! | `Light` | A publish for a few stored queues | The same, and the store has few of those left to commit |
//! | `Heavy` | A publish for more | The same for its own kind, and the checkpoints keep up |
//! | Tasks | A connect, a page of retained messages, a slice of a large SUBSCRIBE | The store has few left to answer |
//!
//! If the checkpoints fall too far behind, the lanes stop for everyone. So from two thirds of the way, bulk
//! publishes count as heavy, and only light tasks begin.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use keelmq_storage::ids::ConnectionId;

use super::line::{Line, Place};
use super::{Incoming, Worker};
use crate::routes::Width;
use crate::shared::Mailbox;
use crate::time::Uptime;

/// A publish is wide from this many direct recipients, or this many queues.
const WIDE: Width = Width { connections: 32, queues: 4 };

/// How much work of each kind a worker gives the store at once.
const MAX_STORE_WORK: usize = 16 << 10;

/// A connection stores in bulk if it has more than this on its way to the store.
const BULK_BYTES: usize = 2 << 10;

/// A publish for up to this many queues is light, and so is a task up to this rank.
const LIGHT_WORK: usize = 128;

/// A checkpoint that takes longer is stuck. The store's own limits then decide what becomes of publishes.
const CHECKPOINT_TIME: Duration = Duration::from_secs(1);

/// Nothing tells the first of a line that another worker has caught up, so it looks this often.
const LOOK_PERIOD: Duration = Duration::from_millis(1);

/// Tasks that take longer wait for a leader, another node or an outbox, and not for a lane.
const TASK_TIME: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Pacer {
    /// By [`Class`].
    publishes: [Line; 3],
    /// By [`Class`], the queues of the wide publishes that the store has yet to commit.
    uncommitted: [usize; 3],
    tasks: Line,
    task_work: Rc<Cell<usize>>,
    last_task_began: Uptime,
    /// The running connection, if it has come to the front of a line. It stays there for its turn.
    pub(super) front: Option<ConnectionId>,
    /// Whether some worker had too much mail when this one last looked.
    pub(super) has_seen_congestion: bool,
    /// If not, only the worker's own copies can make a publish wait.
    is_busy: bool,
    is_disk_behind: bool,
    /// If so, it looks again by itself.
    first_task_waits_for_disk: bool,
    /// The write of checkpoints that was last seen to be behind, and since when.
    late_write: Option<(u64, Uptime)>,
}

/// The kinds of wide publish.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Direct,
    Light,
    Heavy,
}

/// A wide or bulk publish that has to wait.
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
    pub(super) fn on_storing(&mut self, queues: usize, is_paced: impl FnOnce() -> bool) -> usize {
        if queues < WIDE.queues || !is_paced() {
            return 0;
        }
        let uncommitted = &mut self.uncommitted[Class::of(queues) as usize];
        *uncommitted += queues;
        self.is_busy |= *uncommitted >= MAX_STORE_WORK;
        queues
    }

    #[inline]
    pub(super) fn on_committed(&mut self, work: usize) {
        self.uncommitted[Class::of(work) as usize] -= work;
    }

    fn line_of(&mut self, width: Width) -> &mut Line {
        &mut self.publishes[Class::of(width.queues) as usize]
    }

    #[inline]
    fn has_waiting_publishes(&mut self) -> bool {
        !self.publishes.iter_mut().all(Line::is_empty)
    }

    fn has_room_for_task(&self) -> bool {
        self.task_work.get() < MAX_STORE_WORK
    }
}

impl Worker {
    /// `Some` if the publish has to wait.
    #[inline]
    pub(crate) fn pace(&mut self, what: &Incoming<'_>, is_delayed: bool) -> Option<WidePublish> {
        let is_busy = self.pacer.is_busy || self.clients.copies.are_backed_up();
        if is_busy { self.pace_if_costly(what, is_delayed) } else { None }
    }

    /// Looks once for each piece of input whether any publish may have to wait.
    #[inline]
    pub(super) fn review_load(&mut self) {
        self.watch_checkpoints();
        self.pacer.is_busy = self.pacer.has_waiting_publishes()
            || self.pacer.is_disk_behind
            || (self.pacer.has_seen_congestion && self.look_for_congestion())
            || self.pacer.uncommitted.iter().any(|work| *work >= MAX_STORE_WORK)
            || self.is_any_backed_up();
    }

    #[inline]
    fn watch_checkpoints(&mut self) {
        let (pacer, now) = (&mut self.pacer, self.now.uptime);
        let write = self.store.store().storage().checkpoints.falling_behind();
        let known = pacer.late_write.filter(|(known, _)| Some(*known) == write);
        pacer.late_write = known.or(write.map(|write| (write, now)));
        pacer.is_disk_behind =
            pacer.late_write.is_some_and(|(_, since)| now < since + CHECKPOINT_TIME);
    }

    /// Wakes the connections that have come to the front of a line.
    #[inline]
    pub(super) fn call_next(&mut self) {
        if self.pacer.has_waiting_publishes() {
            for class in [Class::Direct, Class::Light, Class::Heavy] {
                let may_begin = self.has_room(class);
                self.pacer.publishes[class as usize].call_first(may_begin);
            }
        }
        if !self.pacer.tasks.is_empty() {
            let may_begin = self.pacer.has_room_for_task() && !self.pacer.first_task_waits_for_disk;
            self.pacer.tasks.call_first(may_begin);
        }
    }

    #[cold]
    fn pace_if_costly(&mut self, what: &Incoming<'_>, is_delayed: bool) -> Option<WidePublish> {
        let (from, headers) = (what.from, what.headers());
        let mut width = match is_delayed {
            true => Width { connections: 0, queues: 1 },
            false => self.shared.routes.read().width(headers),
        };
        if self.pacer.is_disk_behind
            && (width.queues > 0 || headers.retain)
            && self.clients.own(from).storing_bytes + what.publication.weight() > BULK_BYTES
        {
            width.queues = width.queues.max(LIGHT_WORK + 1);
        }
        if !width.is_wide() {
            return None;
        }
        let is_next = self.pacer.front == Some(from) || self.pacer.line_of(width).is_empty();
        let may_begin = self.has_room(Class::of(width.queues)) && is_next;
        (!may_begin).then_some(WidePublish { width, place: None })
    }

    fn has_room(&mut self, class: Class) -> bool {
        let is_store_busy = self.pacer.uncommitted[class as usize] >= MAX_STORE_WORK
            || (class == Class::Heavy && self.pacer.is_disk_behind);
        !self.look_for_congestion() && !self.is_any_backed_up() && !is_store_busy
    }

    fn look_for_congestion(&mut self) -> bool {
        self.pacer.has_seen_congestion = self.shared.mailboxes.iter().any(Mailbox::is_congested);
        self.pacer.has_seen_congestion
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
        if !worker.has_room(Class::of(self.width.queues)) {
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
        worker.watch_checkpoints();
        let (pacer, now) = (&mut worker.pacer, worker.now.uptime);
        let waits_for_disk = pacer.is_disk_behind && rank > LIGHT_WORK;
        if !pacer.tasks.is_empty() || !pacer.has_room_for_task() || waits_for_disk {
            let place = self.place.get_or_insert_with(|| pacer.tasks.join(rank, cx.waker()));
            if !pacer.tasks.is_first(place) {
                return Poll::Pending;
            }
        }
        pacer.first_task_waits_for_disk = waits_for_disk;
        if waits_for_disk {
            return worker.pending_for(LOOK_PERIOD);
        }
        if !pacer.has_room_for_task() {
            let time_left = (pacer.last_task_began + TASK_TIME).saturating_sub(now);
            if !time_left.is_zero() {
                return worker.pending_for(time_left);
            }
            pacer.task_work = Rc::default();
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

impl Class {
    #[inline]
    fn of(queues: usize) -> Self {
        match queues {
            _ if queues < WIDE.queues => Self::Direct,
            ..=LIGHT_WORK => Self::Light,
            _ => Self::Heavy,
        }
    }
}

impl Width {
    #[inline]
    fn is_wide(self) -> bool {
        self.queues >= WIDE.queues || self.connections >= WIDE.connections
    }

    fn work(self) -> usize {
        self.connections + self.queues
    }
}
