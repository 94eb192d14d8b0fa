//! Makes the column families of a checkpoint agree with each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelmq_protocol::{Filter, Terms};
use serde::de::DeserializeOwned;

use crate::disk::{Disk, Family};
use crate::format::{self, encode, with_added_field};
use crate::ids::SessionId;
use crate::shard::delayed;
use crate::shard::entry::Entry;
use crate::shard::retained::timer_of;
use crate::shard::session::Record;
use crate::shard::tables::Tables;
use crate::shard::timers::{Subject, Timer};
use crate::shard::{Delay, Item, RetainedCursor, Shard};
use crate::{DropCause, Message, RepairReport, ShardId, StoreError, Timestamp};

pub(super) struct Mender {
    /// Only its header and its tables are in use. The changes gather in the latter.
    pub(super) shard: Shard,
    pub(super) report: RepairReport,
    /// The sessions that are kept.
    pub(super) sessions: BTreeSet<SessionId>,
    /// Those of which something is stored, but no usable record.
    lost: BTreeSet<SessionId>,
    /// Those that are known to have ended, even if their keys are back.
    pub(super) ended: BTreeSet<SessionId>,
}

impl Mender {
    /// Returns the mended checkpoint, what was wrong with it, and whether the log will give new
    /// sessions the ids that it gave them the first time.
    pub(super) fn mend(
        id: ShardId,
        disk: Arc<dyn Disk>,
    ) -> Result<(Tables, RepairReport, bool), StoreError> {
        let stored = Tables::new(id, disk.clone());
        let mut mender = Self {
            shard: Shard::empty(id, disk),
            report: RepairReport::default(),
            sessions: BTreeSet::new(),
            lost: BTreeSet::new(),
            ended: BTreeSet::new(),
        };
        let key = stored.key(&[], &[]);
        let value = stored.get(Family::Meta, &key)?.unwrap_or_else(|| encode(&mender.shard.header));
        mender.shard.header = decoded(&with_added_field(&value)).unwrap_or_default();
        let last_session = mender.shard.header.last_session;

        mender.choose_records(&stored)?;
        mender.mend_subscriptions(&stored)?;
        mender.mend_queues(&stored)?;
        mender.mend_retained(&stored)?;
        mender.mend_outbox(&stored)?;
        mender.mend_delayed(&stored)?;
        mender.remove_stray_timers(&stored)?;

        mender.report.sessions_lost = mender.lost.len() as u64;
        let messages = mender.report.messages_lost + mender.report.retained_lost;
        mender.shard.header.drops.add(DropCause::Damaged, messages);
        mender.correct(Family::Meta, key, Some(&value), encode(&mender.shard.header));
        let ids_hold = mender.shard.header.last_session == last_session && mender.lost.is_empty();
        Ok((mender.shard.tables, mender.report, ids_hold))
    }

    /// Keeps the newest record of each client id.
    fn choose_records(&mut self, stored: &Tables) -> Result<(), StoreError> {
        self.ended.extend(self.shard.header.abandoned.iter().map(|queue| queue.owner));
        let (mut newest, mut found) = (BTreeMap::new(), BTreeSet::new());
        stored.scan_all(Family::Sessions, |key, value| {
            if let (Some((id, [])), Some(record)) = (split(key), decoded::<Record>(value)) {
                found.insert(SessionId(id));
                self.ended.extend(newest.insert(record.client_id, SessionId(id)));
            }
            Ok(())
        })?;
        self.sessions = &found - &self.ended;
        let header = &mut self.shard.header;
        header.last_session = found.into_iter().fold(header.last_session, SessionId::max);
        Ok(())
    }

    fn mend_subscriptions(&mut self, stored: &Tables) -> Result<(), StoreError> {
        stored.scan_all(Family::Sessions, |key, value| {
            let is_usable = split(key).is_some_and(|(id, filter)| {
                self.is_kept(SessionId(id)) && (filter.is_empty() || is_subscription(filter, value))
            });
            if !is_usable {
                self.remove(Family::Sessions, key);
            }
            Ok(())
        })
    }

    fn mend_retained(&mut self, stored: &Tables) -> Result<(), StoreError> {
        let (mut kept, mut unusable) = (0, 0);
        stored.scan_all(Family::Retained, |key, value| {
            match Message::from_stored(value)
                .filter(|it| self.shard.retained_key(it.topic()) == key)
            {
                Some(message) => {
                    kept += 1;
                    self.require_timer(timer_of(&message))?;
                }
                None => {
                    unusable += 1;
                    self.remove(Family::Retained, key);
                }
            }
            Ok(())
        })?;
        let expected = std::mem::replace(&mut self.shard.header.retained, kept);
        self.report.retained_lost = expected.saturating_sub(kept).max(unusable);
        Ok(())
    }

    fn mend_outbox(&mut self, stored: &Tables) -> Result<(), StoreError> {
        stored.scan_all(Family::Outbox, |key, value| {
            if let (Some((number, [])), Some(_)) = (split(key), decoded::<Item>(value)) {
                let outbox = &mut self.shard.header.outbox;
                outbox.last = outbox.last.max(number);
                outbox.saved = outbox.last;
            } else {
                self.report.messages_lost += 1;
                self.remove(Family::Outbox, key);
            }
            Ok(())
        })
    }

    fn mend_delayed(&mut self, stored: &Tables) -> Result<(), StoreError> {
        let (mut kept, mut unusable) = (0, 0);
        stored.scan_all(Family::Delayed, |key, value| {
            match delayed::split_key(key).zip(decoded::<(Delay, Message)>(value)) {
                Some((place, _)) => {
                    let known = &mut self.shard.header.delayed;
                    known.first = known.first.into_iter().chain([place]).min();
                    (known.last, kept) = (known.last.max(place.1), kept + 1);
                }
                None => {
                    unusable += 1;
                    self.remove(Family::Delayed, key);
                }
            }
            Ok(())
        })?;
        let expected = std::mem::replace(&mut self.shard.header.delayed.len, kept);
        self.report.messages_lost += expected.saturating_sub(kept).max(unusable);
        Ok(())
    }

    /// A stray timer could expire another message that takes the same position.
    fn remove_stray_timers(&mut self, stored: &Tables) -> Result<(), StoreError> {
        stored.scan_all(Family::Timers, |key, _| {
            let timer = split(key).and_then(|(at, rest)| Some((Timestamp(at), decoded(rest)?)));
            let is_wanted = match timer {
                Some((at, subject)) => self.expiry_of(&subject)? == Some(at),
                None => false,
            };
            if !is_wanted {
                self.remove(Family::Timers, key);
            }
            Ok(())
        })
    }

    fn expiry_of(&self, subject: &Subject) -> Result<Option<Timestamp>, StoreError> {
        let tables = &self.shard.tables;
        Ok(match subject {
            Subject::Entry(id, position) => tables
                .load::<Entry>(Family::Queues, &tables.key(&[id.0, position.0], &[]))?
                .and_then(|entry| entry.expires_at),
            Subject::Retained(topic) => {
                self.shard.retained(topic)?.and_then(|message| message.parts().expires_at)
            }
            Subject::Retention(_) | Subject::Acknowledgement(_) => None,
        })
    }

    /// Whether a session of which a key was found is kept. Its id is never given out again.
    pub(super) fn is_kept(&mut self, id: SessionId) -> bool {
        let is_kept = self.sessions.contains(&id);
        if !is_kept && !self.ended.contains(&id) {
            self.lost.insert(id);
            self.shard.header.last_session = self.shard.header.last_session.max(id);
        }
        is_kept
    }

    pub(super) fn require_timer(&mut self, timer: Option<Timer>) -> Result<(), StoreError> {
        let Some(key) = timer.map(|timer| timer.key(self.shard.id())) else { return Ok(()) };
        let found = self.shard.tables.get(Family::Timers, &key)?;
        self.correct(Family::Timers, key, found.as_deref(), Vec::new());
        Ok(())
    }

    pub(super) fn correct(
        &mut self,
        family: Family,
        key: Vec<u8>,
        found: Option<&[u8]>,
        right: Vec<u8>,
    ) {
        let is_format_1 = |found: &[u8]| {
            matches!(family, Family::Meta | Family::Inflight) && with_added_field(found) == right
        };
        if !found.is_some_and(|found| found == right || is_format_1(found)) {
            self.report.records_corrected += 1;
            self.shard.tables.put(family, key, right);
        }
    }

    pub(super) fn remove(&mut self, family: Family, key: &[u8]) {
        self.report.records_removed += 1;
        self.shard.tables.delete(family, key.into());
    }
}

fn is_subscription(filter: &[u8], value: &[u8]) -> bool {
    str::from_utf8(filter).is_ok_and(|filter| Filter::parse(filter).is_ok())
        && decoded::<(Terms, Option<RetainedCursor>)>(value).is_some()
}

// Which family a key or value is from matters only to the text of an error.

pub(super) fn split(key: &[u8]) -> Option<(u64, &[u8])> {
    format::split_key(Family::Meta, key).ok()
}

pub(super) fn decoded<T: DeserializeOwned>(value: &[u8]) -> Option<T> {
    format::decode(Family::Meta, value).ok()
}
