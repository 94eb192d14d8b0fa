//! Makes the directory's rows from a file's entries, the request's defaults and what is stored.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::try_join_all;
use keelmq_storage::directory::{Name, Role, Row, User};

use super::{Settings, blame};
use crate::admin::caller::Caller;
use crate::admin::directory::{read_policy, users};
use crate::admin::error::ApiError;
use crate::api::{GeneratedPassword, Imported};
use crate::auth::{AuthPolicy, logins_waiting, secrets};
use crate::directory_limits as limits;
use crate::node::Node;
use crate::user_list::{Entry, ListedUser, Password, Record, slow_hash_note};

/// They wait in memory for the answer. The command generates its own, without this limit.
const MAX_GENERATED: u64 = 100_000;

const MAX_NOTES: usize = 1000;
const MAX_NAMED_TENANTS: usize = 20;

pub struct Rows<'a> {
    node: &'a Node,
    caller: &'a Caller,
    settings: &'a Settings,
    tenant: Option<Name>,
    roles: Option<Arc<[Name]>>,
    answer: Imported,
    generated: u64,
    plain_passwords: u64,
    without_role: u64,
    policy: Arc<AuthPolicy>,
    in_password_file: u64,
    /// The first that the file names. A tenant needs no record, so a misspelt one is no error.
    tenants: BTreeSet<Name>,
}

/// Why an entry has made no row.
enum Fault {
    Entry(&'static str),
    Broker(ApiError),
}

impl<'a> Rows<'a> {
    pub async fn new(
        node: &'a Node,
        caller: &'a Caller,
        settings: &'a Settings,
    ) -> Result<Self, ApiError> {
        let tenant = settings.tenant.as_deref().filter(|it| !it.is_empty());
        let roles = settings.roles.as_deref().filter(|it| !it.is_empty());
        let parse = |it: &str| limits::roles_of_user(&Vec::from_iter(it.split(',').map(str::trim)));
        Ok(Self {
            node,
            caller,
            settings,
            tenant: tenant.map(limits::tenant).transpose().map_err(ApiError::invalid)?,
            roles: roles.map(parse).transpose().map_err(ApiError::invalid)?,
            answer: Imported::default(),
            generated: 0,
            plain_passwords: 0,
            without_role: 0,
            policy: read_policy(node).await?,
            in_password_file: 0,
            tenants: BTreeSet::new(),
        })
    }

    /// The user that each entry replaces.
    pub async fn look_up(&self, batch: &[Entry]) -> Result<Vec<Option<User>>, ApiError> {
        let replaced = async |entry: &Entry| match entry.record {
            Record::User(_) if self.settings.replace => {
                users::find(self.node, self.caller, &entry.name).await
            }
            _ => Ok(None),
        };
        try_join_all(Vec::from_iter(batch.iter().map(replaced))).await
    }

    pub async fn make(&mut self, entry: Entry, stored: Option<User>) -> Result<Row, ApiError> {
        let Entry { line, name, record } = entry;
        match record {
            Record::Role(role) => {
                self.answer.roles += 1;
                Ok(Row::Role(name, Role { tenant: role.tenant.or(self.tenant.clone()), ..role }))
            }
            Record::User(listed) => match self.user(&name, listed, stored).await {
                Ok(user) => Ok(Row::User(name, user)),
                Err(Fault::Entry(cause)) => Err(ApiError::invalid(blame(line, &name, cause))),
                Err(Fault::Broker(error)) => Err(error),
            },
        }
    }

    pub fn into_answer(self, mut notes: Vec<String>) -> Imported {
        if notes.len() > MAX_NOTES {
            let more = notes.split_off(MAX_NOTES).len();
            notes.push(format!("There are {more} more notes on the file."));
        }
        if !self.tenants.is_empty() {
            let names = Vec::from_iter(self.tenants.iter().map(|it| &**it)).join(", ");
            let more = if self.tenants.len() < MAX_NAMED_TENANTS { "" } else { ", and maybe more" };
            notes.push(format!("Tenants that the file names: {names}{more}."));
        }
        if self.without_role > 0 {
            notes.push(format!("Users without a role, who may do nothing: {}.", self.without_role));
        }
        if self.in_password_file > 0 {
            notes.push(format!(
                "Users that log in by the password file until you take them out of it: {}.",
                self.in_password_file
            ));
        }
        notes.extend(slow_hash_note(self.plain_passwords));
        if self.settings.dry_run && self.generated > 0 {
            notes.push(format!("Passwords that would be generated: {}.", self.generated));
        }
        Imported { notes, ..self.answer }
    }

    async fn user(
        &mut self,
        name: &str,
        listed: ListedUser,
        stored: Option<User>,
    ) -> Result<User, Fault> {
        let password = self.hash(name, listed.password, stored.as_ref()).await?;
        let stored = stored.unwrap_or_default();
        let roles = match listed.roles {
            Some(own) if !own.is_empty() => own,
            none => self.roles.clone().or(none).unwrap_or(stored.roles),
        };
        self.answer.users += 1;
        self.tenants
            .extend(listed.tenant.clone().filter(|_| self.tenants.len() < MAX_NAMED_TENANTS));
        self.in_password_file += u64::from(self.policy.hides_stored_user(name));
        self.without_role += u64::from(roles.is_empty());
        Ok(User {
            tenant: listed.tenant.or(self.tenant.clone()),
            roles,
            client_id: listed.client_id.unwrap_or(stored.client_id),
            is_disabled: listed.is_disabled.unwrap_or(stored.is_disabled),
            password,
            previous_password: None,
        })
    }

    /// With `None`, the user keeps the password that it has.
    async fn hash(
        &mut self,
        name: &str,
        password: Password,
        stored: Option<&User>,
    ) -> Result<Option<Box<str>>, Fault> {
        let known = stored.and_then(|it| it.password.clone());
        match password {
            Password::Hash(hash) => Ok(Some(hash)),
            Password::Plain(password) => self.hash_slowly(password, known).await,
            Password::Unwanted if known.is_some() => Err(Fault::Entry(
                "the user has a password, which an import cannot remove; delete the user first",
            )),
            Password::Missing if known.is_none() && self.settings.generate_passwords => {
                self.generate(name)
            }
            Password::Missing if stored.is_none() => Err(Fault::Entry(
                "the row has no password. Give one, generate it (--generate-passwords), or write \
                 `none` under `password_hash` for a user that logs in with a certificate",
            )),
            Password::Missing | Password::Unwanted => Ok(None),
        }
    }

    /// While logins wait for their own hashes, it rests for as long as it has worked.
    async fn hash_slowly(
        &mut self,
        password: String,
        known: Option<Box<str>>,
    ) -> Result<Option<Box<str>>, Fault> {
        self.plain_passwords += 1;
        if self.settings.dry_run {
            return Ok(None);
        }
        let started = Instant::now();
        let hash = users::hash(password, false, known).await.map_err(Fault::Broker)?;
        if logins_waiting() > 0 {
            tokio::time::sleep(started.elapsed()).await;
        }
        Ok(Some(hash.into()))
    }

    fn generate(&mut self, name: &str) -> Result<Option<Box<str>>, Fault> {
        self.generated += 1;
        if self.generated > MAX_GENERATED {
            return Err(Fault::Entry(
                "one answer holds at most 100,000 generated passwords; use `keelmq users import`",
            ));
        }
        if self.settings.dry_run {
            return Ok(None);
        }
        let generated = secrets::generate_password();
        let (password, hash) = generated.map_err(|it| Fault::Broker(ApiError::unavailable(it)))?;
        self.answer.generated.push(GeneratedPassword { name: name.into(), password });
        Ok(Some(hash.into()))
    }
}
