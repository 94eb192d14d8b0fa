//! What a repair tells the operator.

use std::fmt;

/// What a repair found. Damage that leaves a consistent store behind cannot show here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RepairReport {
    pub sessions_lost: u64,
    /// Queued or on their way to a queue. They are counted as [`crate::drops::DropCause::Damaged`].
    pub messages_lost: u64,
    /// These are counted as damaged too.
    pub retained_lost: u64,
    /// Users, roles, tenants and bans.
    pub directory_lost: u64,
    /// Whether the shard that holds those was repaired, so that a change to them may be undone.
    pub is_directory_in_doubt: bool,
    /// The shards that miss a part of their log, with an unknown number of changes in it.
    pub logs_with_gaps: u64,
    /// They could not be decoded, or belonged to something that is gone.
    pub records_removed: u64,
    /// Counts, bounds and indexes.
    pub records_corrected: u64,
    /// Any shard may then miss the end of its log, which leaves no gap to find.
    pub journal_has_lost_writes: bool,
}

impl RepairReport {
    /// Whether the store was consistent, and so is unchanged.
    pub fn is_clean(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.sessions_lost += other.sessions_lost;
        self.messages_lost += other.messages_lost;
        self.retained_lost += other.retained_lost;
        self.directory_lost += other.directory_lost;
        self.is_directory_in_doubt |= other.is_directory_in_doubt;
        self.logs_with_gaps += other.logs_with_gaps;
        self.records_removed += other.records_removed;
        self.records_corrected += other.records_corrected;
        self.journal_has_lost_writes |= other.journal_has_lost_writes;
    }
}

impl fmt::Display for RepairReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_clean() {
            return f.write_str("The records agree with each other, and none was changed.");
        }
        writeln!(f, "The records were repaired:")?;
        let counts = [
            ("sessions lost", self.sessions_lost),
            ("queued messages lost", self.messages_lost),
            ("retained messages lost", self.retained_lost),
            ("users, roles and bans lost", self.directory_lost),
            ("shards with gaps in their log", self.logs_with_gaps),
            ("unusable records removed", self.records_removed),
            ("counts and indexes corrected", self.records_corrected),
        ];
        for (name, count) in counts {
            writeln!(f, "  {name:<30} {count}")?;
        }
        if self.logs_with_gaps > 0 || self.journal_has_lost_writes {
            writeln!(f, "Further messages and changes may be lost, which cannot be counted.")?;
        }
        if self.is_directory_in_doubt {
            writeln!(f, "A ban or a change to a user may be undone. Check those of late.")?;
        }
        f.write_str("Some messages may be delivered again, even at QoS 2.")
    }
}
