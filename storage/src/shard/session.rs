//! One session: what is stored of it, and how its queue feeds its connection.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashSet;
use keelmq_protocol::{Grant, PacketId, Position, Stage};
use serde::{Deserialize, Serialize};

use super::backlog::{Backlog, Outcome};
use super::bridge::{self, Bridge};
use super::command::{Lease, Overflow, Progress, Quota, Subscription, Will};
use super::entry::Entry;
use super::loans::Borrower;
use super::queue::{Amount, Queue};
use super::tables::Tables;
use super::{Delivery, Effects, Outbox};
use crate::ids::{Epoch, Holder};
use crate::{DropCause, Drops, Identity, Message, Principal, StoreError, Timestamp};

/// A connection holds at most this many bytes of its queue, and one message more.
pub(super) const MAX_HANDED_OUT_BYTES: u64 = 192 << 10;

#[derive(Debug)]
pub(super) struct Session {
    pub(super) record: Record,
    /// Sorted by filter.
    pub(super) subscriptions: Vec<Subscription>,
    pub(super) inflight: Inflight,
}

// There may be millions, and the allocator's next size is 320 bytes.
const _: () = assert!(size_of::<Session>() <= 256);

/// The part of a session that changes when a connection comes or goes.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) client_id: Arc<str>,
    pub(super) identity: Identity,
    /// A session that is not persistent is stored only for its will, and for what it borrows.
    pub(super) persistent: bool,
    pub(super) epoch: Epoch,
    pub(super) expiry_secs: u32,
    pub(super) will: Option<Box<Will>>,
    pub(super) presence: Presence,
    pub(super) bridge: Option<Box<Bridge>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Presence {
    Connected { holder: Holder, window: u16 },
    Away { since: Timestamp },
}

/// The part of a session that changes with every message.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Inflight {
    pub(super) queue: Queue,
    /// The ids of the QoS 2 publishes that await their PUBREL.
    pub(super) received: BTreeSet<PacketId>,
    /// Set by a restore, until none of them is left.
    pub(super) is_received_stale: bool,
    pub(super) drops: Drops,
    pub(super) borrower: Option<Box<Borrower>>,
    /// If the session is no client's, but a group or a stream.
    pub(super) backlog: Option<Box<Backlog>>,
    /// Whether this has changed since the last checkpoint.
    #[serde(skip)]
    pub(super) dirty: bool,
}

/// What a session may use of its shard.
pub(super) struct Context<'a, E> {
    pub(super) now: Timestamp,
    pub(super) quota: Quota,
    pub(super) tables: &'a mut Tables,
    pub(super) drops: &'a mut Drops,
    pub(super) outbox: &'a mut Outbox,
    pub(super) effects: &'a mut E,
    /// Empty between uses.
    pub(super) scratch: &'a mut Vec<Entry>,
}

impl Record {
    pub(super) fn principal(&self) -> Principal {
        Principal { client_id: self.client_id.clone(), identity: self.identity.clone() }
    }

    pub(super) fn holder(&self) -> Option<Holder> {
        let Presence::Connected { holder, .. } = self.presence else { return None };
        Some(holder)
    }

    pub(super) fn expires_at(&self) -> Option<Timestamp> {
        let Presence::Away { since } = self.presence else { return None };
        (self.expiry_secs != u32::MAX).then(|| since.after_secs(self.expiry_secs))
    }

    pub(super) fn will_at(&self) -> Option<Timestamp> {
        let Presence::Away { since } = self.presence else { return None };
        self.will.as_ref().map(|will| since.after_secs(will.delay_secs))
    }

    /// When something next happens to the session if its client stays away.
    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.expires_at().into_iter().chain(self.will_at()).min()
    }
}

impl Session {
    pub(super) fn subscription_index(&self, filter: &str) -> Result<usize, usize> {
        self.subscriptions.binary_search_by(|known| (*known.filter).cmp(filter))
    }

    pub(super) fn has_room(&self, quota: &Quota, size: u64) -> bool {
        let Amount { len, bytes } = self.inflight.queue.all;
        quota.admits(len, bytes, size)
    }

    #[inline]
    pub(super) fn enqueue(
        &mut self,
        message: &Message,
        grant: Grant,
        cx: &mut Context<'_, impl Effects>,
    ) -> Result<(), StoreError> {
        let size = message.parts().size() as u64;
        if !self.has_room(&cx.quota, size) && !self.make_room(size, cx)? {
            self.count_drop(DropCause::Overflow, cx);
            return Ok(());
        }
        self.inflight.queue.push(message.clone(), grant.clone(), cx.now, cx.tables);
        // While a connection keeps up, there is nothing to read back.
        if let Some((holder, window)) = self.outlet()
            && let Some(position) = self.inflight.queue.hand_out_only(window)
        {
            let (stage, message) = (Stage::Unsent, message.clone());
            cx.effects.deliver(holder, Delivery { position, stage, grant, message });
            return Ok(());
        }
        self.hand_out(cx)
    }

    /// Applies the overflow policy, and returns whether the new message is to be queued.
    fn make_room(
        &mut self,
        size: u64,
        cx: &mut Context<'_, impl Effects>,
    ) -> Result<bool, StoreError> {
        let kept = self.inflight.queue.handed_out;
        match cx.quota.overflow {
            Overflow::DropOldest if cx.quota.admits(kept.len, kept.bytes, size) => {
                while !self.has_room(&cx.quota, size)
                    && let Some(oldest) = self.inflight.queue.skip_to_waiting(cx.tables)?
                {
                    self.remove_entry(&oldest, Some(DropCause::Overflow), cx)?;
                }
                Ok(true)
            }
            Overflow::DropOldest | Overflow::DropNewest => Ok(false),
            Overflow::Reject => Ok(true),
        }
    }

    /// Queues a page of retained messages. It is small, and so exempt from the quota.
    pub(super) fn lease(
        &mut self,
        lease: Lease,
        cx: &mut Context<'_, impl Effects>,
    ) -> Result<(), StoreError> {
        let queue = &self.inflight.queue;
        let mut since = Vec::new();
        if !lease.messages.is_empty() {
            queue.read((lease.read_at, queue.tail), cx.tables, &mut since, |_| true)?;
        }
        let mut updated: HashSet<String> = HashSet::default();
        for entry in since.into_iter().filter(|entry| !entry.grant.is_apart) {
            let message = entry.message(cx.tables)?;
            updated.extend(message.parts().retain.then(|| message.topic().to_owned()));
        }
        for (message, grant) in lease.messages {
            if !updated.contains(message.topic()) {
                self.inflight.queue.push(message, grant, cx.now, cx.tables);
            }
        }
        self.hand_out(cx)
    }

    pub(super) fn progress(
        &mut self,
        progress: Progress,
        cx: &mut Context<'_, impl Effects>,
    ) -> Result<(), StoreError> {
        self.restart_unsent_clocks(cx.now);
        for position in progress.released {
            self.inflight.queue.set_released(position, true, cx.tables)?;
        }
        for (position, cause) in progress.ended {
            self.remove(position, cause, cx)?;
        }
        self.inflight.queue.remove_before(progress.ended_before, cx.tables)?;
        self.settle_delivered(cx.outbox);
        self.hand_out(cx)
    }

    pub(super) fn remove(
        &mut self,
        position: Position,
        cause: Option<DropCause>,
        cx: &mut Context<'_, impl Effects>,
    ) -> Result<(), StoreError> {
        let Some(entry) = self.inflight.queue.get(position, cx.tables)? else { return Ok(()) };
        self.remove_entry(&entry, cause, cx)
    }

    pub(super) fn remove_entry(
        &mut self,
        entry: &Entry,
        cause: Option<DropCause>,
        cx: &mut Context<'_, impl Effects>,
    ) -> Result<(), StoreError> {
        let outcome = cause.map_or(Outcome::Delivered, Outcome::Dropped);
        let is_job = self.settle(entry.position, outcome, cx.outbox);
        match cause {
            Some(cause) if !is_job => self.count_drop(cause, cx),
            // The group adds it to the totals, but a purge goes by the session's own count.
            Some(DropCause::Purged) => self.inflight.drops.add(DropCause::Purged, 1),
            _ => {}
        }
        self.inflight.queue.remove(entry, cx.tables)
    }

    pub(super) fn hand_out(
        &mut self,
        cx: &mut Context<'_, impl Effects>,
    ) -> Result<(), StoreError> {
        let Some((holder, window)) = self.outlet() else { return Ok(()) };
        self.hand_out_to(holder, window, cx)
    }

    #[inline]
    pub(super) fn hand_out_to(
        &mut self,
        holder: Holder,
        window: Amount,
        cx: &mut Context<'_, impl Effects>,
    ) -> Result<(), StoreError> {
        self.inflight.queue.hand_out(window, cx.tables, cx.scratch)?;
        for entry in cx.scratch.drain(..) {
            cx.effects.deliver(holder, entry.delivery(Stage::Unsent, cx.tables)?);
        }
        Ok(())
    }

    /// The connection that takes deliveries, and how much of the queue it may hold.
    #[inline]
    fn outlet(&self) -> Option<(Holder, Amount)> {
        let Presence::Connected { holder, window: window @ 1.. } = self.record.presence else {
            return None;
        };
        let mut window = hand_out_limit(window);
        if self.record.bridge.is_some() {
            window.bytes = bridge::MAX_HANDED_OUT_BYTES;
        }
        Some((holder, window))
    }

    /// The deliveries that an earlier connection may have begun (MQTT-4.4.0-1).
    pub(super) fn begun(&self, tables: &mut Tables) -> Result<Vec<Delivery>, StoreError> {
        let stage = |entry: &Entry| if entry.released { Stage::Released } else { Stage::Published };
        self.handed_out(Position::default(), stage, tables)
    }

    pub(super) fn handed_out(
        &self,
        from: Position,
        stage: impl Fn(&Entry) -> Stage,
        tables: &mut Tables,
    ) -> Result<Vec<Delivery>, StoreError> {
        let (queue, mut entries) = (&self.inflight.queue, Vec::new());
        queue.read((queue.head.max(from), queue.mark), tables, &mut entries, |_| true)?;
        let delivery = |entry: Entry| {
            let stage = stage(&entry);
            entry.delivery(stage, tables)
        };
        entries.into_iter().map(delivery).collect()
    }

    pub(super) fn count_drop(&mut self, cause: DropCause, cx: &mut Context<'_, impl Effects>) {
        self.inflight.drops.add(cause, 1);
        cx.drops.add(cause, 1);
        if matches!(cause, DropCause::Overflow | DropCause::Rejected) {
            cx.effects.overflowed(self.inflight.queue.owner, 1);
        }
    }
}

/// A connection gets its window and as much again, so that sending seldom waits for the commit of
/// an acknowledgement.
#[inline]
pub(super) fn hand_out_limit(window: u16) -> Amount {
    Amount { len: u64::from(window) + u64::from(window.max(32)), bytes: MAX_HANDED_OUT_BYTES }
}
