//! Answers questions about the directory.

use super::Directory;
use super::keys::{self, Counted, HEAD_LEN};
use super::records::Records;
use crate::directory::{
    Answer, AuditEntry, Lookup, Name, Question, SHARD, User, UserPage, UserQuery,
};
use crate::disk::{Family, Scan, key_after};
use crate::error::StoreError;
use crate::format::decode;
use crate::shard::tables::Tables;

/// How many users or audit entries one question looks at.
const KEYS_PER_QUESTION: usize = 4096;

impl Directory {
    pub(crate) fn answer(&self, question: Question, tables: &Tables) -> Result<Answer, StoreError> {
        Ok(match question {
            Question::User(name) => {
                let user = Records::user(&name, tables)?;
                let has_password = user.as_ref().is_some_and(|it| it.password.is_some());
                let samples =
                    if has_password { Box::default() } else { self.records.styles.samples() };
                Answer::User(Lookup { user, as_of: self.catalog().version(), samples })
            }
            Question::Users(query) => Answer::Users(find_users(&query, tables)?),
            Question::Counts => Answer::Counts(self.records.counts.clone()),
            Question::Audit { before, tenant, limit } => {
                find_entries(before, tenant, limit, tables)?
            }
            Question::LastDeletion(tenant) => {
                let key = keys::count(&Counted::Deletion(tenant));
                Answer::LastDeletion(tables.load(Family::Directory, &key)?)
            }
            Question::Outcome(id) => {
                let found = self.outcomes.iter().rfind(|(known, _)| *known == id);
                Answer::Outcome(found.map(|(_, outcome)| outcome.clone()))
            }
            Question::IsImporting(id) => Answer::IsImporting(self.imports.0.contains_key(&id)),
        })
    }
}

fn find_users(query: &UserQuery, tables: &Tables) -> Result<UserPage, StoreError> {
    let (first, mut page, mut seen) = (keys::user(&query.prefix), UserPage::default(), 0);
    // No UTF-8 text has this byte.
    let until = [&first[..], &[0xff]].concat();
    let after = query.after.as_deref().map(|name| key_after(&keys::user(name)));
    let from = after.unwrap_or_default().clamp(first, until.clone());
    tables.scan(Family::Directory, &from, &until, |key, value| {
        let name = Name::from(String::from_utf8_lossy(&key[HEAD_LEN..]));
        let user: User = decode(Family::Directory, value)?;
        if (query.tenant.is_none() || query.tenant == user.tenant)
            && query.role.as_ref().is_none_or(|role| user.roles.contains(role))
        {
            page.users.push((name.clone(), user));
        }
        seen += 1;
        page.rest = (page.users.len() >= query.limit || seen == KEYS_PER_QUESTION).then_some(name);
        Ok(if page.rest.is_some() { Scan::Stop } else { Scan::Next })
    })?;
    Ok(page)
}

fn find_entries(
    before: u64,
    tenant: Option<Name>,
    limit: usize,
    tables: &Tables,
) -> Result<Answer, StoreError> {
    let (from, until) = (key_after(&keys::audit(before)), keys::range(SHARD, keys::AUDIT).1);
    let (mut entries, mut rest, mut seen) = (Vec::new(), None, 0);
    tables.scan(Family::Directory, &from, &until, |_, value| {
        let entry: AuditEntry = decode(Family::Directory, value)?;
        let number = entry.number;
        if tenant.is_none() || tenant == entry.tenant {
            entries.push(entry);
        }
        seen += 1;
        rest = (entries.len() >= limit || seen == KEYS_PER_QUESTION).then_some(number);
        Ok(if rest.is_some() { Scan::Stop } else { Scan::Next })
    })?;
    Ok(Answer::Audit(entries, rest))
}
