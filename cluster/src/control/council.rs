//! The Raft group that keeps the roster. All members follow it, and up to three vote.

use std::sync::Arc;

use keelmq_storage::StoreError;
use keelmq_storage::disk::{Disk, Durability, Write};

use super::message::Message;
use crate::consensus::{Group, Point, RaftMessage, Seats};
use crate::record::{self, COUNCIL, ROSTER_KEY};
use crate::roster::Roster;
use crate::{NodeId, Uptime, frame};

/// The first byte of an entry that holds a roster.
const ROSTER: u8 = 2;

/// A member that is further behind is sent the roster instead.
const KEPT_ENTRIES: u64 = 8;

pub(super) struct Council {
    pub(super) group: Group,
    /// `None` until this node has been given a copy.
    pub(super) roster: Option<Arc<Roster>>,
    disk: Arc<dyn Disk>,
    contact: Contact,
}

/// When this node last heard a chair or was one. Before its start counts as at its start.
#[derive(Default)]
struct Contact {
    latest: Uptime,
    /// The last in any term before `term`.
    earlier: Uptime,
    /// The first in `term`.
    first: Option<Uptime>,
    term: u64,
}

impl Council {
    pub(super) fn open(id: NodeId, disk: Arc<dyn Disk>, seed: u64) -> Result<Self, StoreError> {
        let state = record::load(&*disk, &record::group_key(COUNCIL))?.unwrap_or_default();
        let group = Group::open(id, state, COUNCIL, disk.clone(), seed)?;
        let roster = record::load(&*disk, ROSTER_KEY)?.map(Arc::new);
        Ok(Self { group, roster, disk, contact: Contact::default() })
    }

    pub(super) fn receive(&mut self, from: NodeId, message: RaftMessage, now: Uptime) {
        self.group.receive(from, message);
        self.note_contact(self.group.leader() == Some(from), now);
    }

    /// This node's term, and since when it has vouched for no chair of an earlier one.
    pub(super) fn term_since(&self) -> (u64, Uptime) {
        (self.contact.term, self.contact.earlier)
    }

    /// When this node first heard the chair of its term, or became it.
    pub(super) fn chaired_since(&self) -> Option<Uptime> {
        self.contact.first
    }

    fn note_contact(&mut self, is_contact: bool, now: Uptime) {
        let Contact { latest, earlier, first, term } = &mut self.contact;
        if *term != self.group.term() {
            (*term, *earlier, *first) = (self.group.term(), *latest, None);
        }
        if is_contact {
            *latest = now;
            first.get_or_insert(now);
        }
    }

    /// Starts from `roster`, and writes that together with `writes`.
    pub(super) fn install(
        &mut self,
        point: Point,
        seats: Seats,
        roster: Roster,
        mut writes: Vec<Write>,
    ) -> Result<(), StoreError> {
        self.group.install(point, seats, &mut writes)?;
        writes.push(record::put(ROSTER_KEY, &roster));
        self.roster = Some(Arc::new(roster));
        Ok(self.disk.write(&writes, Durability::Fsync)?)
    }

    pub(super) fn propose(&mut self, roster: &Roster) {
        self.group.propose(frame::encode(&(ROSTER, roster)));
    }

    /// For a member whose log is too short, if there is one.
    pub(super) fn copy(&self) -> Option<(NodeId, Message)> {
        let (node, roster) =
            (self.group.in_need_of_copy().next()?, Roster::clone(self.roster.as_ref()?));
        let (term, point, seats) =
            (self.group.term(), self.group.applied(), self.group.seats().clone());
        Some((node, Message::Copy { term, point, seats, roster }))
    }

    /// Does all that the group has to. Returns the last token that a majority has confirmed.
    pub(super) fn turn(
        &mut self,
        out: &mut Vec<(NodeId, Message)>,
        now: Uptime,
    ) -> Result<Option<u64>, StoreError> {
        self.note_contact(self.group.is_elected(), now);
        let (mut confirmed, mut send) =
            (None, |to, message| out.push((to, Message::Raft(message))));
        while self.group.has_work() {
            let mut writes = Vec::new();
            let progress = self.group.prepare(&mut writes, &mut send)?;
            confirmed = confirmed.max(progress.confirmed);
            for (_, entry) in &progress.committed {
                if let Some((&ROSTER, roster)) = entry.split_first() {
                    let roster: Roster = record::decode(roster)?;
                    writes.push(record::put(ROSTER_KEY, &roster));
                    self.roster = Some(Arc::new(roster));
                }
            }
            if let Some((index, _)) = progress.committed.last() {
                self.group.trim(index.saturating_sub(KEPT_ENTRIES), &mut writes);
            }
            if !writes.is_empty() {
                self.disk.write(&writes, Durability::Fsync)?;
            }
            self.group.persisted(&mut send);
        }
        Ok(confirmed)
    }
}
