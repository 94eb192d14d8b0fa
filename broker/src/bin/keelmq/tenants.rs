//! `keelmq tenants`: their usage, their quotas and their admin tokens.

use std::fmt::Display;
use std::str::FromStr;

use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, Subcommand};
use hyper::Method;
use keelmq::api::{Deleted, Quotas, Tenant, TenantPage, TenantToken};

use crate::admin::{AdminClient, Paging, escape};
use crate::answer::Answer;
use crate::default_command::or_list;
use crate::error::Error;
use crate::output::{Output, warn};
use crate::table::{Column, Table, bytes, plain};

const TENANTS: &[Column<Tenant>] = &[
    ("TENANT", |it| plain(&it.name)),
    ("USERS", |it| count_of(it.usage.users, it.max_users)),
    ("CONNECTIONS", |it| count_of(it.usage.connections, it.max_connections)),
    ("SESSIONS", |it| count_of(it.usage.sessions, it.max_sessions)),
    ("STORED", stored),
    ("MAX RATE", |it| plain(&max_rate(it))),
    ("TOKEN", |it| plain(&it.has_token)),
];

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    command: Option<Command>,

    #[command(flatten)]
    list: List,

    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Command {
    /// List the tenants with what they use of their quotas, as is done without a command
    List(List),
    /// Show a tenant
    Show(Named),
    /// Add a tenant or change its quotas. What is not named stays, and `unlimited` lifts a quota
    Set(Set),
    /// Print a new admin token that sees only this tenant. It replaces the one that it has
    Token {
        #[command(flatten)]
        tenant: Named,
        /// Revoke its token, and make no new one
        #[arg(long)]
        revoke: bool,
    },
    /// Delete a tenant that has no users, with its roles, sessions and messages
    Delete {
        #[command(flatten)]
        tenant: Named,
        /// Do it. Without this, the command only says what would be lost
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Parser, PartialEq)]
struct List {
    #[command(flatten)]
    paging: Paging,
}

#[derive(Args)]
struct Named {
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    name: String,
}

#[derive(Args)]
struct Set {
    #[command(flatten)]
    tenant: Named,

    /// Open connections, in the whole cluster
    #[arg(long, value_name = "COUNT")]
    max_connections: Option<Quota<u64>>,

    /// Persistent sessions
    #[arg(long, value_name = "COUNT")]
    max_sessions: Option<Quota<u64>>,

    /// Queued, retained and delayed messages, and dead letters, such as 1GiB
    #[arg(long, value_name = "SIZE")]
    max_stored_bytes: Option<Quota<ByteSize>>,

    /// Publishes in a second. Faster clients are slowed down
    #[arg(long, value_name = "COUNT")]
    max_message_rate: Option<Quota<u64>>,

    /// The tenant's own token adds no user beyond this
    #[arg(long, value_name = "COUNT")]
    max_users: Option<Quota<u64>>,
}

/// `None` is written `unlimited`.
#[derive(Clone)]
struct Quota<T>(Option<T>);

pub async fn tenants(admin: AdminClient, options: Options) -> Result<(), Error> {
    let Options { command, list, output } = options;
    match or_list(command, list, Command::List)? {
        Command::List(List { paging }) => {
            let page = admin.pages::<TenantPage>("tenants?", &paging).await?;
            output.print(&page, |it| Table::of(&it.tenants, TENANTS))
        }
        Command::Show(tenant) => output.print(&admin.get(&tenant.path()).await?, detail),
        Command::Set(options) => output.print(&set(&admin, options).await?, detail),
        Command::Token { tenant, revoke: false } => {
            let old = admin.find::<Tenant>(&tenant.path()).await;
            let answer = admin.post::<TenantToken>(&(tenant.path() + "/token")).await?;
            // It is only for a warning, so a failure to find out does not hold the change up.
            match old.map(|old| old.map(|it| it.body().is_ok_and(|it| it.has_token))) {
                Ok(None) => warn(format!("the tenant {:?} is new, and has no quotas", tenant.name)),
                Ok(Some(true)) => warn("the tenant's previous token has stopped working"),
                Ok(Some(false)) | Err(_) => {}
            }
            output.print(&answer, |it| plain(&it.token))
        }
        Command::Token { tenant, revoke: true } => output
            .print(&admin.delete::<Deleted>(&(tenant.path() + "/token")).await?, |_| "Revoked."),
        Command::Delete { tenant, yes: false } => {
            let Tenant { usage, .. } = admin.get(&tenant.path()).await?.body()?;
            Err(Error::Declined(format!(
                "this deletes the tenant's roles, its token, its sessions ({}) and its messages \
                 ({}) for good. To go ahead, add --yes",
                usage.sessions,
                bytes(usage.stored_bytes)
            )))
        }
        Command::Delete { tenant, yes: true } => {
            output.print(&admin.delete::<Deleted>(&tenant.path()).await?, |_| "Deleted.")
        }
    }
}

/// The API replaces all quotas at once, so those that are not named are sent back as they are.
async fn set(admin: &AdminClient, options: Set) -> Result<Answer<Tenant>, Error> {
    let path = options.tenant.path();
    let old = admin.find::<Tenant>(&path).await?.map(|it| it.body()).transpose()?;
    let old = old.unwrap_or_default();
    let choose = |new: Option<Quota<u64>>, old| new.map_or(old, |Quota(max)| max);
    let max_stored_bytes = options.max_stored_bytes.map(|Quota(max)| Quota(max.map(|it| it.0)));
    let quotas = Quotas {
        max_connections: choose(options.max_connections, old.max_connections),
        max_sessions: choose(options.max_sessions, old.max_sessions),
        max_stored_bytes: choose(max_stored_bytes, old.max_stored_bytes),
        max_message_rate: choose(options.max_message_rate, old.max_message_rate),
        max_users: choose(options.max_users, old.max_users),
    };
    Ok(admin.send(Method::PUT, &path, &quotas).await?)
}

fn detail(it: &Tenant) -> Table {
    Table::fields([
        ("Tenant", Some(plain(&it.name))),
        ("Users", Some(count_of(it.usage.users, it.max_users))),
        ("Connections", Some(count_of(it.usage.connections, it.max_connections))),
        ("Sessions", Some(count_of(it.usage.sessions, it.max_sessions))),
        ("Stored", Some(stored(it))),
        ("Publishes", Some(plain(&it.usage.messages))),
        ("Max rate", max_rate(it)),
        ("Admin token", Some(plain(&it.has_token))),
    ])
}

fn count_of(used: u64, max: Option<u64>) -> String {
    max.map_or(used.to_string(), |max| format!("{used} of {max}"))
}

fn stored(tenant: &Tenant) -> String {
    let used = bytes(tenant.usage.stored_bytes);
    tenant.max_stored_bytes.map_or(used.clone(), |max| format!("{used} of {}", bytes(max)))
}

fn max_rate(tenant: &Tenant) -> Option<String> {
    tenant.max_message_rate.map(|max| format!("{max}/s"))
}

impl Named {
    fn path(&self) -> String {
        format!("tenants/{}", escape(&self.name))
    }
}

impl<T: FromStr<Err: Display>> FromStr for Quota<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let max = (text != "unlimited").then(|| text.parse::<T>()).transpose();
        max.map(Self).map_err(|why| format!("{why}. To lift the quota, write `unlimited`"))
    }
}
