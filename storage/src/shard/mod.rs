//! The state machine that holds a share of the sessions and retained messages.
//!
//! Applying a command reads no clock, random source or hash-map order, so replaying a log gives
//! the same state and the same packet ids. It may read the shard's own checkpoint, but no result
//! depends on what is in memory and what is on disk.

mod backlog;
mod bridge;
mod browse;
mod checkpoint;
mod command;
mod declaration;
mod delayed;
mod effect;
mod entry;
mod fresh;
mod identity;
mod in_use;
mod inspection;
mod intervention;
mod largest;
mod lifecycle;
mod listing;
mod loans;
mod origins;
mod outbox;
mod queue;
mod repair;
mod report;
mod retained;
mod revival;
mod seats;
mod session;
mod set_aside;
mod subscriptions;
mod tables;
mod timers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use keelmq_protocol::{PacketId, Position, Stage, Terms, TopicTree};
use serde::{Deserialize, Serialize};

pub(crate) use self::backlog::{Address, Name, Note};
pub use self::backlog::{
    Backlogs, DeadLetter, Dispatch, Extent, GroupReport, MemberReport, Policies, QueuePolicy,
    Retention, StreamPolicy, StreamReport,
};
pub use self::bridge::{Bridge, BridgeReport, Upstream};
pub use self::browse::{Branch, Branches, Browse, Subset};
pub use self::command::{
    Change, Connect, Disconnect, Lease, Overflow, Progress, Quota, Replay, Subscription, Will,
};
pub(crate) use self::command::{Command, SessionCommand, Share};
use self::declaration::Declarations;
pub use self::declaration::{Declaration, Declarer};
use self::delayed::Delayed;
pub use self::delayed::{Delay, DelayedId, DelayedReport};
pub use self::effect::{Connected, Delivery, OtherUser, RouteChange};
pub(crate) use self::effect::{Effects, Unheard, Welcome};
use self::entry::Entry;
pub use self::identity::{Identity, Principal, Scope};
pub use self::inspection::{Excerpt, Finding, Inspection, Peek, Queued, StoredSession};
pub use self::intervention::Intervention;
use self::largest::Largest;
pub use self::largest::{Inlet, QueueKind, QueueName};
pub use self::listing::{Listing, Order, Rank};
use self::origins::Origins;
pub(crate) use self::outbox::{Item, Outbox, Parcel, Stamp};
pub use self::outbox::{Relay, Targets};
use self::queue::Queue;
pub(crate) use self::repair::Repaired;
pub use self::report::{SessionReport, Totals};
pub use self::retained::RetainedCursor;
pub(crate) use self::retained::{Gathered, Spent};
use self::session::{Context, Presence, Session};
pub use self::set_aside::{
    RejectedIncoming, Rejection, RejectionReason, Resend, SetAside, SetAsidePage,
};
use self::subscriptions::Subscribers;
use self::tables::Tables;
pub(crate) use self::timers::TIMERS_PER_COMMAND;
use crate::disk::Disk;
use crate::ids::SessionId;
use crate::{Cut, DropCause, Drops, SessionKey, ShardId, StoreError, Tenure, Timestamp};

pub(crate) struct Shard {
    header: Header,
    sessions: HashMap<SessionId, Box<Session>>,
    tables: Tables,
    /// The sessions that the next checkpoint writes.
    dirty: Vec<SessionId>,

    // Derived from the above.
    by_client_id: BTreeMap<Arc<str>, SessionId>,
    backlogs: BTreeMap<Name, SessionId>,
    subscribers: TopicTree<Subscribers>,
    /// Among these are all sessions that hold a job with an acknowledgement timeout.
    timed: BTreeSet<SessionId>,
    deadlines: BTreeSet<(Timestamp, SessionId)>,
    /// No timer runs out before this.
    first_timer: Option<Timestamp>,
    totals: Totals,
    largest: Largest,

    // Kept only for their capacity.
    matches: Vec<(SessionId, Terms)>,
    entries: Vec<Entry>,
}

/// The state that belongs to no one session or topic.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Header {
    /// The index of the last entry that is wholly applied, and how many commands of the next are.
    applied: u64,
    begun: usize,
    origins: Origins,
    last_cut: Cut,
    /// How many changes of route it has announced.
    route_version: u64,
    now: Timestamp,
    quota: Quota,
    last_session: SessionId,
    last_body: u64,
    retained: u64,
    drops: Drops,
    outbox: Outbox,
    /// The queues of ended sessions, until their entries are deleted from disk.
    abandoned: Vec<Queue>,
    policies: Policies,
    /// The backlogs that take a step at the end of this log entry.
    stirred: BTreeSet<SessionId>,
    /// Those that take one when the outbox has room again, and the entry since which they wait.
    stalled: BTreeMap<SessionId, u64>,
    delayed: Delayed,
    /// `None` while the log of format 1 is replayed, which has to end as it did the first time.
    declarations: Option<Declarations>,
}

impl Shard {
    fn empty(id: ShardId, disk: Arc<dyn Disk>) -> Self {
        Self {
            header: Header::default(),
            sessions: HashMap::default(),
            tables: Tables::new(id, disk),
            dirty: Vec::new(),
            by_client_id: BTreeMap::new(),
            backlogs: BTreeMap::new(),
            subscribers: TopicTree::default(),
            timed: BTreeSet::new(),
            deadlines: BTreeSet::new(),
            first_timer: Some(Timestamp::default()),
            totals: Totals::default(),
            largest: Largest::default(),
            matches: Vec::new(),
            entries: Vec::new(),
        }
    }

    /// Moves the shard's time to `now`. Returns how many of the entry's commands were applied
    /// before a checkpoint in the middle of it.
    pub(crate) fn begin_entry(
        &mut self,
        now: Timestamp,
        effects: &mut impl Effects,
    ) -> Result<usize, StoreError> {
        self.header.now = self.header.now.max(now);
        self.meet_deadlines(effects)?;
        Ok(self.header.begun)
    }

    /// Does what is done once for all the commands of an entry.
    pub(crate) fn finish_entry(&mut self, effects: &mut impl Effects) -> Result<(), StoreError> {
        self.step_backlogs(effects)?;
        self.header.outbox.seal();
        Ok(())
    }

    pub(crate) fn end_entry(&mut self, stored_len: usize) {
        (self.header.applied, self.header.begun) = (self.header.applied + 1, 0);
        self.tables.weight += stored_len;
    }

    pub(crate) fn apply(
        &mut self,
        command: Command,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        self.header.begun += 1;
        match command {
            Command::From(origin, batch) => self.header.origins.begin(origin, batch, effects),
            _ if self.header.origins.is_skipping() => {}
            Command::Members(members) => self.set_members(*members, effects)?,
            Command::Restart => self.disconnect_where(|_| true, effects)?,
            Command::Cut(cut) if cut <= self.header.last_cut => {}
            Command::Cut(cut) => {
                self.header.last_cut = cut;
                effects.cut(cut);
            }
            Command::SetQuota(quota) => self.header.quota = quota,
            Command::Connect(connect) => self.connect(*connect, effects)?,
            Command::Session(tenure, command) => {
                if self.holder(tenure).is_some() {
                    self.apply_to_session(tenure.session.id, command, effects)?;
                }
            }
            Command::Store(share) => self.store(share, effects)?,
            Command::Forward(stamp, share) => {
                if self.header.outbox.accept(stamp) {
                    self.store(share, effects)?;
                }
            }
            Command::Post(parcel) => self.header.outbox.post(*parcel),
            Command::Routed(number, targets) => {
                self.header.outbox.route(number, *targets, &mut self.tables);
            }
            Command::Forwarded(number) => self.header.outbox.confirm(number, &mut self.tables),
            Command::Rejected(ids) => ids.into_iter().try_for_each(|id| {
                self.edit(id, effects, |session, cx| {
                    session.count_drop(DropCause::Rejected, cx);
                    Ok(())
                })
            })?,
            Command::Intervene(id, how) => self.intervene(id, how, effects)?,
            Command::Tick(timers) => {
                timers.into_iter().try_for_each(|timer| self.expire(timer, effects))?;
                self.release_delayed()?;
            }
            Command::Notes(stamp, notes) => {
                if self.header.outbox.accept(stamp) {
                    notes.into_iter().try_for_each(|note| self.take_note(note, effects))?;
                }
            }
            Command::SetPolicies(policies) => self.set_policies(*policies)?,
            Command::CancelDelayed(id) => self.cancel_delayed(id)?,
            Command::Declare(declarer, declaration) => self.declare(*declarer, *declaration)?,
            Command::DeleteBacklog(id) => self.delete_backlog(id)?,
        }
        Ok(())
    }

    fn apply_to_session(
        &mut self,
        id: SessionId,
        command: SessionCommand,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        match command {
            SessionCommand::Progress(progress) => {
                self.edit(id, effects, |session, cx| session.progress(progress, cx))
            }
            SessionCommand::Receive(packet_id, parcel) => {
                let mut is_new = false;
                self.edit(id, effects, |session, _| {
                    is_new = session.inflight.received.insert(packet_id);
                    Ok(())
                })?;
                if let Some(parcel) = parcel.filter(|_| is_new) {
                    self.header.outbox.post(*parcel);
                }
                Ok(())
            }
            SessionCommand::Complete(packet_id) => self.edit(id, effects, |session, _| {
                session.inflight.received.remove(&packet_id);
                session.inflight.is_received_stale &= !session.inflight.received.is_empty();
                Ok(())
            }),
            SessionCommand::Change(Change::Subscribe(subscriptions)) => {
                subscriptions.into_iter().for_each(|new| self.subscribe(id, new, None, effects));
                Ok(())
            }
            SessionCommand::Change(Change::Replay(subscription, replay)) => {
                self.subscribe(id, *subscription, Some(*replay), effects);
                Ok(())
            }
            SessionCommand::Change(Change::Unsubscribe(filters)) => {
                filters.iter().try_for_each(|filter| {
                    self.return_unsent(id, filter, effects)?;
                    self.unsubscribe(id, filter, effects);
                    Ok(())
                })
            }
            SessionCommand::Change(Change::Lease(lease)) => self.lease(id, *lease, effects),
            SessionCommand::Change(Change::Disconnect(how)) => self.disconnect(id, how, effects),
            SessionCommand::Change(Change::LookAhead) => {
                self.edit(id, effects, |session, cx| session.look_ahead(cx))
            }
            SessionCommand::SetAside(list) => {
                list.into_iter().try_for_each(|(at, why)| self.set_aside(id, at, why, effects))
            }
            SessionCommand::SetAsideIncoming(it) => self.set_aside_incoming(id, *it, effects),
        }
    }

    /// Changes the inflight state of a session, if it still exists.
    #[inline]
    fn edit<E: Effects>(
        &mut self,
        id: SessionId,
        effects: &mut E,
        edit: impl FnOnce(&mut Session, &mut Context<'_, E>) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(()) };
        if !std::mem::replace(&mut session.inflight.dirty, true) {
            self.dirty.push(id);
        }
        let mut cx = Context {
            now: self.header.now,
            quota: session.quota(self.header.quota),
            tables: &mut self.tables,
            drops: &mut self.header.drops,
            outbox: &mut self.header.outbox,
            effects,
            scratch: &mut self.entries,
        };
        let before = session.inflight.queue.all;
        edit(session, &mut cx)?;
        let after = session.inflight.queue.all;
        self.totals.count_queue(before, -1);
        self.totals.count_queue(after, 1);
        self.largest.resize(id, before.bytes, after.bytes);
        Ok(())
    }

    /// Has the next checkpoint write the inflight state of a session.
    fn touch(&mut self, id: SessionId) {
        if self
            .sessions
            .get_mut(&id)
            .is_some_and(|it| !std::mem::replace(&mut it.inflight.dirty, true))
        {
            self.dirty.push(id);
        }
    }

    /// The session, if `tenure` still holds it.
    fn holder(&self, tenure: Tenure) -> Option<&Session> {
        let session = self.sessions.get(&tenure.session.id)?;
        let is_connected = matches!(session.record.presence, Presence::Connected { .. });
        (is_connected && session.record.epoch == tenure.epoch).then_some(session)
    }

    fn find(&self, client_id: &str) -> Option<(SessionId, &Session)> {
        let id = *self.by_client_id.get(client_id)?;
        Some((id, self.sessions.get(&id)?))
    }

    fn key_of(&self, id: SessionId) -> SessionKey {
        SessionKey { shard: self.id(), id }
    }

    pub(crate) fn id(&self) -> ShardId {
        self.tables.shard
    }

    pub(crate) fn applied(&self) -> u64 {
        self.header.applied
    }

    /// How much a checkpoint would gain, in bytes. Zero if nothing has changed since the last.
    pub(crate) fn weight(&self) -> usize {
        self.tables.weight
    }

    /// About how many keys a checkpoint would write.
    pub(crate) fn unwritten_keys(&self) -> usize {
        self.tables.keys
    }

    pub(crate) fn route_version(&self) -> u64 {
        self.header.route_version
    }

    pub(crate) fn is_empty(&self) -> bool {
        let is_blank = |it: &Session| it.record.is_backlog() && it.inflight.queue.all.len == 0;
        self.sessions.values().all(|session| is_blank(session))
            && self.header.retained + self.header.delayed.len == 0
            && self.outbox().is_empty()
    }

    pub(crate) fn last_cut(&self) -> Cut {
        self.header.last_cut
    }

    pub(crate) fn outbox(&self) -> &Outbox {
        &self.header.outbox
    }

    /// When the next will, session expiry or delayed message is due.
    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        self.deadlines.first().map(|(at, _)| *at).into_iter().chain(self.next_delayed()).min()
    }

    pub(crate) fn knows(&self, client_id: &str) -> bool {
        self.by_client_id.contains_key(client_id)
    }

    pub(crate) fn has_connections(&self) -> bool {
        (self.sessions.len() - self.backlogs.len()) as u64 > self.totals.sessions_away
    }

    /// Whether the session has entries that wait for room in its window, here or in a backlog.
    pub(crate) fn has_waiting(&self, tenure: Tenure) -> bool {
        self.holder(tenure).is_some_and(|it| it.inflight.queue.has_waiting() || it.has_loans())
    }

    /// Whether a QoS 2 publish with this packet id awaits its PUBREL.
    pub(crate) fn has_received(&self, tenure: Tenure, packet_id: PacketId) -> bool {
        self.holder(tenure).is_some_and(|session| session.inflight.received.contains(&packet_id))
    }

    /// The deliveries from `from` on that `tenure` has been given. `None` if it holds no session.
    pub(crate) fn handed_out(
        &mut self,
        tenure: Tenure,
        from: Position,
    ) -> Result<Option<Vec<Delivery>>, StoreError> {
        if self.holder(tenure).is_none() {
            return Ok(None);
        }
        let session = &self.sessions[&tenure.session.id];
        session.handed_out(from, |_| Stage::Unsent, &mut self.tables).map(Some)
    }

    pub(crate) fn queue_end(&self, tenure: Tenure) -> Position {
        self.holder(tenure).map(|session| session.inflight.queue.tail).unwrap_or_default()
    }
}
