//! A stream's readers, indexed so that a message costs nothing for those that it does not concern.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use keelmq_protocol::{Position, TopicTree};

use super::reader::{Reader, Standing};
use crate::format::encode;
use crate::log::MemberId;
use crate::message::Message;
use crate::shard::backlog::stored::PartKey;
use crate::shard::queue::Entry;

#[derive(Debug, Default)]
pub(super) struct Readers {
    by_id: BTreeMap<MemberId, Reader>,
    index: Index,
    /// Those that the next checkpoint writes or deletes.
    changed: Vec<MemberId>,
}

#[derive(Debug, Default)]
struct Index {
    ready: BTreeSet<MemberId>,
    /// Those that are behind, or one behind, by their cursor.
    behind: BTreeSet<(Position, MemberId)>,
    overtaken: u64,
    patterns: TopicTree<Audience>,
    /// The patterns whose count of missed messages the next checkpoint writes or deletes.
    changed: BTreeSet<Arc<str>>,
}

/// The readers of one pattern.
#[derive(Debug, Default)]
struct Audience {
    pattern: Arc<str>,
    len: usize,
    /// Those whose standing changes with the next message: they are caught up, or one behind.
    listening: BTreeSet<MemberId>,
    behind: BTreeSet<(Position, MemberId)>,
    overtaken: u64,
    /// How many messages have been removed while any of them was overtaken.
    missed: u64,
}

impl Readers {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (MemberId, &Reader)> {
        self.by_id.iter().map(|(id, reader)| (*id, reader))
    }

    /// The first in `range` that gets a turn, and whether it is ready. In format 1 all get one.
    pub(super) fn next_in(
        &self,
        range: (Bound<MemberId>, Bound<MemberId>),
        is_format_1: bool,
    ) -> Option<(MemberId, bool)> {
        if is_format_1 {
            return self.by_id.range(range).next().map(|(id, reader)| (*id, reader.is_ready()));
        }
        self.index.ready.range(range).next().map(|id| (*id, true))
    }

    /// There must be no reader with this id.
    pub(super) fn insert(&mut self, id: MemberId, mut reader: Reader, is_changed: bool) {
        if is_changed && !std::mem::replace(&mut reader.is_changed, true) {
            self.changed.push(id);
        }
        if let Some(pattern) = reader.pattern() {
            let audience = self.index.patterns.get_or_default(pattern);
            if audience.len == 0 {
                audience.pattern = pattern.into();
            }
            audience.len += 1;
        }
        // A stored reader has its own note of the count.
        let standing = reader.standing;
        self.index.add(id, &mut reader);
        if !is_changed {
            reader.standing = standing;
        }
        self.by_id.insert(id, reader);
    }

    pub(super) fn remove(&mut self, id: MemberId) -> Option<Reader> {
        let mut reader = self.by_id.remove(&id)?;
        if !std::mem::replace(&mut reader.is_changed, true) {
            self.changed.push(id);
        }
        self.index.subtract(id, &mut reader);
        if let Some(pattern) = reader.pattern()
            && let Some(audience) = self.index.patterns.get_mut(pattern)
        {
            audience.len -= 1;
            if audience.len == 0 {
                self.index.changed.extend((audience.missed > 0).then(|| audience.pattern.clone()));
                self.index.patterns.remove(pattern);
            }
        }
        Some(reader)
    }

    /// `edit` sees all that the reader has missed, and must leave its pattern alone.
    pub(super) fn edit<T>(
        &mut self,
        id: MemberId,
        edit: impl FnOnce(&mut Reader) -> T,
    ) -> Option<T> {
        let reader = self.by_id.get_mut(&id)?;
        if !std::mem::replace(&mut reader.is_changed, true) {
            self.changed.push(id);
        }
        self.index.subtract(id, reader);
        let result = edit(reader);
        self.index.add(id, reader);
        Some(result)
    }

    /// Tells the readers of a new entry. That changes each at most twice between two of its turns.
    #[inline]
    pub(super) fn on_added(&mut self, position: Position, message: &Message) {
        if self.by_id.is_empty() {
            return;
        }
        let mut ids = Vec::new();
        self.index.patterns.for_each_match(message.topic(), |it| ids.extend(&it.listening));
        for id in ids {
            self.edit(id, |reader| match reader.standing {
                Standing::CaughtUp => {
                    (reader.cursor, reader.standing) = (position, Standing::OneBehind)
                }
                _ => reader.standing = Standing::Behind,
            });
        }
    }

    /// Whether some reader may not have reached the entry at `position`.
    pub(super) fn is_any_before(&self, position: Position) -> bool {
        self.index.overtaken > 0 || self.index.behind.first().is_some_and(|(at, _)| *at <= position)
    }

    /// Counts the oldest entry, which is being removed, for the readers that miss it. Returns their
    /// number.
    pub(super) fn on_removed(&mut self, entry: &Entry, message: &Message) -> u64 {
        let (mut overtaken, mut passed, mut count) = (Vec::new(), Vec::new(), 0);
        self.index.patterns.for_each_match(message.topic(), |audience| {
            overtaken.extend((audience.overtaken > 0).then(|| audience.pattern.clone()));
            let behind = audience.behind.iter().take_while(|(at, _)| *at <= entry.position);
            passed.extend(
                behind.map(|(_, id)| *id).filter(|id| self.by_id[id].wants(entry, message)),
            );
            count += audience.overtaken;
        });
        for pattern in overtaken {
            self.index.patterns.get_mut(&pattern).into_iter().for_each(|it| it.missed += 1);
            self.index.changed.insert(pattern);
        }
        for id in &passed {
            self.edit(*id, |reader| {
                reader.skipped += 1;
                // With No Local it does not miss what it has published itself.
                if !reader.member.terms.options.no_local {
                    reader.standing = Standing::Overtaken { missed_before: 0 };
                }
            });
        }
        count + passed.len() as u64
    }

    /// Takes a stored count, once the readers are loaded. Returns whether its pattern has any.
    pub(super) fn load_missed(&mut self, pattern: &str, missed: u64) -> bool {
        self.index.patterns.get_mut(pattern).map(|it| it.missed = missed).is_some()
    }

    /// Shows `write` the parts that have changed. One that is gone has no value.
    pub(super) fn save(&mut self, write: &mut impl FnMut(PartKey, Option<Vec<u8>>)) {
        for id in std::mem::take(&mut self.changed) {
            let value = self.by_id.get_mut(&id).map(|reader| {
                reader.is_changed = false;
                encode(&(&*reader, reader.standing))
            });
            write(PartKey::Member(id), value);
        }
        for pattern in std::mem::take(&mut self.index.changed) {
            let missed = self.index.patterns.get(&pattern).map(|it| it.missed).filter(|it| *it > 0);
            write(PartKey::Missed(pattern), missed.map(|it| encode(&it)));
        }
    }
}

impl Index {
    fn add(&mut self, id: MemberId, reader: &mut Reader) {
        self.ready.extend(reader.is_ready().then_some(id));
        let Some(audience) = reader.pattern().and_then(|it| self.patterns.get_mut(it)) else {
            return;
        };
        if matches!(reader.standing, Standing::CaughtUp | Standing::OneBehind) {
            audience.listening.insert(id);
        }
        match &mut reader.standing {
            Standing::Behind | Standing::OneBehind => {
                audience.behind.insert((reader.cursor, id));
                self.behind.insert((reader.cursor, id));
            }
            Standing::Overtaken { missed_before } => {
                *missed_before = audience.missed;
                (audience.overtaken, self.overtaken) = (audience.overtaken + 1, self.overtaken + 1);
            }
            Standing::CaughtUp => {}
        }
    }

    fn subtract(&mut self, id: MemberId, reader: &mut Reader) {
        self.ready.remove(&id);
        let Some(audience) = reader.pattern().and_then(|it| self.patterns.get_mut(it)) else {
            return;
        };
        audience.listening.remove(&id);
        match reader.standing {
            Standing::Behind | Standing::OneBehind => {
                audience.behind.remove(&(reader.cursor, id));
                self.behind.remove(&(reader.cursor, id));
            }
            Standing::Overtaken { missed_before } => {
                reader.skipped += audience.missed.saturating_sub(missed_before);
                (audience.overtaken, self.overtaken) = (audience.overtaken - 1, self.overtaken - 1);
            }
            Standing::CaughtUp => {}
        }
    }
}
