//! Applies what is left of a log to a state that may not be the one it was written for.
//!
//! Commands name sessions, queue positions and parcels by numbers that earlier commands gave out.
//! Once something is missing those numbers come out differently, and must not be acted on.

use super::Repaired;
use super::checkpoint::split;
use crate::disk::{Family, Scan};
use crate::ids::SessionId;
use crate::log::LogEntry;
use crate::shard::{Command, Note, SessionCommand, Stamp, Unheard};
use crate::{Intervention, StoreError, format};

impl Repaired {
    pub(super) fn replay(&mut self, ids_hold: bool) -> Result<(), StoreError> {
        let untrimmed = self.count_untrimmed()?;
        let (entries, last_index) = self.read_log()?;
        let commands = entries.iter().flat_map(|(_, entry)| &entry.commands);
        let last_named = commands.filter_map(last_session_named).max().unwrap_or_default();
        let mut renumbered_after = (!ids_hold).then(|| self.skip_ids(last_named));
        for (index, entry) in entries {
            if index > self.shard.applied() + 1 {
                self.skip_to(index - 1);
                renumbered_after.get_or_insert_with(|| self.skip_ids(last_named));
            }
            let done = self.shard.begin_entry(entry.now, &mut Unheard)?;
            for command in entry.commands.into_iter().skip(done) {
                let command = if self.report.is_clean() { command } else { defused(command) };
                self.shard.apply(command, &mut Unheard)?;
            }
            self.shard.finish_entry(&mut Unheard)?;
            self.shard.end_entry(entry.stored_len);
        }
        if self.shard.applied() < last_index {
            self.skip_to(last_index);
        }
        renumbered_after.into_iter().try_for_each(|last| self.end_sessions_after(last))?;
        // Only now, because they have no bearing on the replay. The checkpoint deletes them.
        self.report.records_removed += untrimmed;
        Ok(())
    }

    fn skip_to(&mut self, index: u64) {
        self.report.logs_with_gaps = 1;
        (self.shard.header.applied, self.shard.header.begun) = (index, 0);
    }

    /// How many entries from before the checkpoint have come back.
    fn count_untrimmed(&self) -> Result<u64, StoreError> {
        let (tables, mut count) = (&self.shard.tables, 0);
        let until = tables.key(&[self.shard.applied() + 1], &[]);
        tables.scan(Family::Log, &tables.key(&[0], &[]), &until, |_, _| {
            count += 1;
            Ok(Scan::Next)
        })?;
        Ok(count)
    }

    /// The usable entries after the checkpoint, and the index that the log ends at.
    fn read_log(&mut self) -> Result<(Vec<(u64, LogEntry)>, u64), StoreError> {
        let tables = &mut self.shard.tables;
        let (mut entries, mut unusable, mut last_index) = (Vec::new(), Vec::new(), 0);
        let from = tables.key(&[self.shard.header.applied + 1], &[]);
        tables.scan(Family::Log, &from, &format::end_of(tables.shard), |key, value| {
            last_index = split(key).map_or(last_index, |(index, _)| index);
            match split(key).zip(LogEntry::decode(value).ok().filter(|it| !it.commands.is_empty()))
            {
                Some(((index, _), entry)) => entries.push((index, entry)),
                None => unusable.push(key.to_vec()),
            }
            Ok(Scan::Next)
        })?;
        self.report.records_removed += unusable.len() as u64;
        unusable.into_iter().for_each(|key| tables.delete(Family::Log, key));
        Ok((entries, last_index))
    }

    /// Keeps new sessions from taking the commands and messages that were meant for others.
    fn skip_ids(&mut self, last_named: SessionId) -> SessionId {
        let last = &mut self.shard.header.last_session;
        *last = last_named.max(*last);
        *last
    }

    /// No subscription has reached these sessions. Their clients subscribe again only if they find
    /// no session. Nor has a DISCONNECT, so their wills may not be due.
    fn end_sessions_after(&mut self, last: SessionId) -> Result<(), StoreError> {
        let mut ids: Vec<_> = self.shard.sessions.keys().copied().filter(|id| *id > last).collect();
        ids.sort_unstable();
        for id in ids {
            let was_persistent = self.shard.edit_record(id, |record| {
                record.will = None;
                record.persistent
            });
            self.report.sessions_lost += u64::from(was_persistent == Some(true));
            self.shard.end(id, &mut Unheard)?;
        }
        Ok(())
    }
}

/// The command, less what could hit the wrong message.
fn defused(command: Command) -> Command {
    match command {
        Command::Session(_, SessionCommand::Progress(_) | SessionCommand::SetAside(_))
        | Command::Tick(_)
        | Command::CancelDelayed(_)
        | Command::DeleteBacklog(_)
        | Command::Intervene(
            _,
            Intervention::Retry(..) | Intervention::Discard(_) | Intervention::Resend(_),
        )
        | Command::Routed(..) => Command::Tick(Vec::new()),
        // The parcel before it will never come.
        Command::Forward(stamp, share) => Command::Forward(Stamp { after: 0, ..stamp }, share),
        // What is lent stays in its backlog, which lends it again.
        Command::Notes(stamp, mut notes) => {
            notes.retain(|note| matches!(note, Note::Join(..) | Note::Leave(..)));
            Command::Notes(Stamp { after: 0, ..stamp }, notes)
        }
        command => command,
    }
}

fn last_session_named(command: &Command) -> Option<SessionId> {
    match command {
        Command::Session(tenure, _) => Some(tenure.session.id),
        Command::Store(share) | Command::Forward(_, share) => share.backlogs.iter().copied().max(),
        Command::Rejected(ids) => ids.iter().copied().max(),
        _ => None,
    }
}
