//! What an import has brought over, and what it has not.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Default)]
pub struct Report {
    pub sessions: u64,
    pub subscriptions: u64,
    pub queued: u64,
    pub retained: u64,
    pub users_and_roles: Option<(u64, u64)>,
    pub expired_sessions: u64,
    pub expired_messages: u64,
    /// For each kind of warning: how often it applies, and to what it did first.
    warnings: BTreeMap<&'static str, (u64, String)>,
    remarks: Vec<String>,
}

impl Report {
    /// Only the first `example` of each `kind` is shown.
    pub fn warn(&mut self, kind: &'static str, example: impl fmt::Display) {
        self.warnings.entry(kind).or_insert_with(|| (0, example.to_string())).0 += 1;
    }

    /// A warning about the store as a whole.
    pub fn remark(&mut self, text: impl Into<String>) {
        self.remarks.push(text.into());
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let counted = self.warnings.iter().map(|(kind, (count, first))| match count {
            1 => format!("{kind} ({first})"),
            _ => format!("{kind} ({count} times, first {first})"),
        });
        self.remarks.iter().cloned().chain(counted)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sessions, subscriptions, queued, retained, .. } = self;
        let rows = [
            ("sessions", sessions),
            ("subscriptions", subscriptions),
            ("queued", queued),
            ("retained", retained),
        ];
        let directory = self
            .users_and_roles
            .iter()
            .flat_map(|(users, roles)| [("users", users), ("roles", roles)]);
        rows.into_iter()
            .chain(directory)
            .try_for_each(|(name, count)| writeln!(f, "  {name:<14} {count}"))?;
        match (self.expired_sessions, self.expired_messages) {
            (0, 0) => Ok(()),
            (sessions, messages) => {
                writeln!(f, "  {:<14} sessions: {sessions}, messages: {messages}", "expired")
            }
        }
    }
}
