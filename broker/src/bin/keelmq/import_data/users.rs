//! Stores the users and roles of a dynamic-security file.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use keelmq::user_list::dynamic_security::{self, DynamicSecurity};
use keelmq_storage::directory::{Name, Row};
use keelmq_storage::identity::Scope;
use keelmq_storage::import::Import;

use super::error::Cause;
use super::report::Report;

/// What a session needs to know of its user.
#[derive(Default)]
pub struct Users {
    roles: HashMap<Name, Arc<[Name]>>,
    /// The version of the catalog that has all roles.
    as_of: u64,
}

impl Users {
    pub fn import(path: &Path, import: &mut Import, report: &mut Report) -> Result<Self, Cause> {
        let fail = |cause: String| Cause::Users(path.into(), cause);
        let bytes = fs::read(path).map_err(|error| fail(error.to_string()))?;
        let DynamicSecurity { rows, notes } = dynamic_security::read(&bytes).map_err(fail)?;
        let roles = HashMap::from_iter(rows.iter().filter_map(|row| match row {
            Row::User(name, user) => Some((name.clone(), user.roles.clone())),
            Row::Role(..) => None,
        }));
        report.users_and_roles = Some((roles.len() as u64, (rows.len() - roles.len()) as u64));
        notes.into_iter().for_each(|note| report.remark(note));
        Ok(Self { roles, as_of: import.fill_directory(rows)? })
    }

    /// `None` if the file has no such user.
    pub fn scope(&self, user: &str) -> Option<Arc<Scope>> {
        let roles = self.roles.get(user)?.clone();
        Some(Arc::new(Scope::Roles { as_of: self.as_of, roles }))
    }
}
