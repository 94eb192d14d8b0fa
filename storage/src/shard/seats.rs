//! The seats that a session has in groups and streams, which hear of each change to it.

use serde::{Deserialize, Serialize};

use keelmq_protocol::Terms;

use super::backlog::{Attendance, Member, Name, Note, Seat};
use super::command::Replay;
use super::session::{Presence, Record};
use super::{Effects, Shard};
use crate::ids::SessionId;
use crate::{StoreError, Timestamp};

/// What one shared or replaying subscription takes from.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) number: u64,
    terms: Terms,
    backlogs: Vec<Name>,
    replay: Option<(Box<str>, Timestamp)>,
}

impl Shard {
    /// Takes a seat if `filter` is shared or has a `replay`. One that is taken keeps its position.
    pub(super) fn take_seat(
        &mut self,
        id: SessionId,
        filter: &str,
        terms: Terms,
        replay: Option<Replay>,
    ) {
        let (backlogs, replay) = match (replay, Name::shared(filter)) {
            (Some(Replay { streams, pattern, from }), _) => {
                (streams.iter().map(|it| Name::stream(it)).collect(), Some((pattern, from)))
            }
            (None, Some(name)) => (vec![name], None),
            (None, None) => return,
        };
        let key = self.key_of(id);
        self.touch(id);
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let borrower = session.inflight.borrower.get_or_insert_default();
        let place = borrower.places.entry(filter.into()).or_insert_with(|| {
            borrower.last_seat += 1;
            Place { number: borrower.last_seat, terms, backlogs: Vec::new(), replay }
        });
        place.terms = terms;
        let new = Vec::from_iter(backlogs.into_iter().filter(|it| !place.backlogs.contains(it)));
        place.backlogs.extend(new);
        place.join(
            Seat { session: key, number: place.number },
            &session.record,
            &mut self.header.outbox,
        );
    }

    pub(super) fn leave_seat(&mut self, id: SessionId, filter: &str) {
        let borrower = self.sessions.get_mut(&id).and_then(|it| it.inflight.borrower.as_mut());
        let Some(place) = borrower.and_then(|it| it.places.remove(filter)) else { return };
        self.touch(id);
        let seat = Seat { session: self.key_of(id), number: place.number };
        for name in place.backlogs {
            self.header.outbox.note(name.address(), Note::Leave(name, seat));
        }
    }

    /// Tells the backlogs that a connection has come or gone.
    pub(super) fn attend(&mut self, id: SessionId) {
        let (key, Some(session)) = (self.key_of(id), self.sessions.get(&id)) else { return };
        for place in session.inflight.borrower.iter().flat_map(|it| it.places.values()) {
            let seat = Seat { session: key, number: place.number };
            place.join(seat, &session.record, &mut self.header.outbox);
        }
    }

    pub(super) fn leave_seats(&mut self, id: SessionId) {
        let borrower = self.sessions.get(&id).and_then(|it| it.inflight.borrower.as_ref());
        let filters = Vec::from_iter(borrower.iter().flat_map(|it| it.places.keys().cloned()));
        filters.iter().for_each(|filter| self.leave_seat(id, filter));
    }

    /// Starts over between backlogs and members, after some shard has lost a part of its history.
    /// All shards have to. What was lent stays in the members' queues, and may be lent again.
    pub(crate) fn reseat(&mut self, effects: &mut impl Effects) -> Result<(), StoreError> {
        self.recall_loans()?;
        let mut ids = Vec::from_iter(self.sessions.keys().copied());
        ids.sort_unstable();
        for id in ids {
            if let Some(borrower) =
                self.sessions.get_mut(&id).and_then(|it| it.inflight.borrower.as_mut())
            {
                borrower.forget_loans();
                self.touch(id);
            }
            self.attend(id);
            for subscription in self.sessions[&id].subscriptions.clone() {
                self.take_seat(id, &subscription.filter, subscription.terms, None);
            }
        }
        self.finish_entry(effects)
    }
}

impl Place {
    fn join(&self, seat: Seat, record: &Record, outbox: &mut super::Outbox) {
        let attendance = match record.presence {
            Presence::Connected { window, .. } => Some(Attendance { epoch: record.epoch, window }),
            Presence::Away { .. } => None,
        };
        let member = Member {
            client_id: record.client_id.clone(),
            identity: record.identity.clone(),
            is_persistent: record.persistent,
            terms: self.terms,
            attendance,
            replay: self.replay.clone(),
        };
        for name in &self.backlogs {
            outbox.note(name.address(), Note::Join(name.clone(), seat, member.clone()));
        }
    }
}
