//! `keelmq users`: the users that the broker stores.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, Subcommand};
use hyper::Method;
use keelmq::api::{About, Decision, Deleted, Tenant, User, UserPage, UserSettings};

use crate::admin::{AdminClient, Paging, escape, query, whole_seconds};
use crate::answer::Answer;
use crate::default_command::or_list;
use crate::error::Error;
use crate::output::{Output, warn};
use crate::passwd::read_password;
use crate::table::{Column, Table, plain, time_left};
use crate::users_import;

const USERS: &[Column<User>] = &[
    ("USER", |it| plain(&it.name)),
    ("TENANT", |it| plain(&it.tenant)),
    ("CLIENT", |it| plain(&it.client_id)),
    ("DISABLED", |it| plain(&it.disabled)),
    ("OVERLAP", |it| time_left(it.overlap_seconds)),
    ("ROLES", |it| plain(&it.roles)),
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
    /// List the users, as is done without a command
    List(List),
    /// Show a user
    Show(Named),
    /// Add a user. By default its password is generated, and printed once
    Add(Add),
    /// Add all the users of a file, or none if a row is bad
    Import(users_import::Options),
    /// Change a user's roles, tenant or client id. What is not named stays
    Set(Set),
    /// Give a user a new password. By default it is generated, and printed once
    Rotate(Rotate),
    /// Stop taking a user's previous password, and disconnect those who used it
    EndOverlap(Named),
    /// Disconnect a user, and keep it out until it is enabled
    Disable(Named),
    /// Let a disabled user log in again
    Enable(Named),
    /// Disconnect a user, and delete it
    Delete(Named),
    /// Say whether a user may use a topic, and which rule decides. Either answer exits with 0
    Check(Check),
}

#[derive(Parser, PartialEq)]
struct List {
    /// Only the names that start with this
    #[arg(long, value_name = "TEXT")]
    prefix: Option<String>,

    /// Only the users of this tenant
    #[arg(long)]
    tenant: Option<String>,

    /// Only the users that have this role
    #[arg(long)]
    role: Option<String>,

    #[command(flatten)]
    paging: Paging,
}

#[derive(Args)]
struct Named {
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    name: String,
}

#[derive(Args)]
struct Terms {
    /// Repeat this for each role. It then has these and no others
    #[arg(long = "role", value_name = "ROLE")]
    roles: Vec<String>,

    /// The tenant that it belongs to
    #[arg(long)]
    tenant: Option<String>,

    /// The only client id that it may connect with
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
}

/// A password is never an argument, which other users of the machine could read.
#[derive(Args)]
struct Password {
    /// Ask for the password, or read it from the first line of standard input
    #[arg(long)]
    password_stdin: bool,

    /// Like --password-stdin, and store it so that it serves SCRAM-SHA-256 too
    #[arg(long)]
    scram: bool,
}

#[derive(Args)]
struct Add {
    #[command(flatten)]
    user: Named,

    #[command(flatten)]
    terms: Terms,

    #[command(flatten)]
    password: Password,

    /// Give it no password, because it logs in with a certificate
    #[arg(long, conflicts_with_all = ["password_stdin", "scram"])]
    no_password: bool,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true)
    .args(["roles", "tenant", "client_id", "no_roles", "no_tenant", "any_client_id"]))]
struct Set {
    #[command(flatten)]
    user: Named,

    #[command(flatten)]
    terms: Terms,

    /// Take all its roles away
    #[arg(long, conflicts_with = "roles")]
    no_roles: bool,

    /// Take it out of its tenant
    #[arg(long, conflicts_with = "tenant")]
    no_tenant: bool,

    /// Let it connect with any client id
    #[arg(long, conflicts_with = "client_id")]
    any_client_id: bool,
}

#[derive(Args)]
struct Rotate {
    #[command(flatten)]
    user: Named,

    /// How long the old password still works, such as 7d [default: it ends now]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    overlap: Option<Duration>,

    #[command(flatten)]
    password: Password,

    /// Replace a password that serves SCRAM with one that does not
    #[arg(long, conflicts_with = "scram")]
    no_scram: bool,
}

#[derive(Args)]
struct Check {
    #[command(flatten)]
    user: Named,

    #[arg(value_parser = ["publish", "subscribe"])]
    action: String,

    /// As the client would write it. To subscribe, it may be a filter
    topic: String,

    /// What %c stands for [default: the id that the user is tied to, or else its name]
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,

    /// The listener's place in the config, from 0 [default: the first that knows the user]
    #[arg(long, value_name = "NUMBER")]
    listener: Option<usize>,
}

pub async fn users(admin: AdminClient, options: Options) -> Result<(), Error> {
    let Options { command, list, output } = options;
    let command = or_list(command, list, Command::List)?;
    if !admin.get::<About>("about").await?.body()?.stored_users {
        warn("stored users cannot log in until the config has `auth.users = true`");
    }
    let set_disabled = async |user: Named, disabled, text| {
        let settings = UserSettings { disabled: Some(disabled), ..UserSettings::default() };
        output.print(&user.patch(&admin, &settings).await?, |_| text)
    };
    match command {
        Command::List(List { prefix, tenant, role, paging }) => {
            let search = query([("prefix", prefix), ("tenant", tenant), ("role", role)]);
            let page = admin.pages::<UserPage>(&format!("users?{search}"), &paging).await?;
            output.print(&page, |it| Table::of(&it.users, USERS))
        }
        Command::Show(user) => output.print(&admin.get(&user.path()).await?, detail),
        Command::Add(options) => output.print(&add(&admin, options).await?, detail),
        Command::Import(options) => users_import::run(&admin, options, output).await,
        Command::Set(options) => output.print(&set(&admin, options).await?, detail),
        Command::Rotate(options) => output.print(&rotate(&admin, options).await?, detail),
        Command::EndOverlap(user) => {
            let settings = UserSettings { overlap_seconds: Some(0), ..UserSettings::default() };
            output
                .print(&user.patch(&admin, &settings).await?, |_| "Only the newest password works.")
        }
        Command::Disable(user) => set_disabled(user, true, "Disabled.").await,
        Command::Enable(user) => set_disabled(user, false, "Enabled.").await,
        Command::Delete(user) => {
            output.print(&admin.delete::<Deleted>(&user.path()).await?, |_| "Deleted.")
        }
        Command::Check(options) => output.print(&check(&admin, options).await?, verdict),
    }
}

async fn add(admin: &AdminClient, options: Add) -> Result<Answer<User>, Error> {
    let Add { user, terms: Terms { roles, tenant, client_id }, password, no_password } = options;
    let (has_no_role, new_tenant) = (roles.is_empty(), if_new(admin, &tenant).await);
    let settings = UserSettings {
        roles: Some(roles),
        tenant: tenant.map(Some),
        client_id: client_id.map(Some),
        ..if no_password { UserSettings::default() } else { password.settings()? }
    };
    let answer = admin.send(Method::PUT, &format!("{}?new=true", user.path()), &settings).await?;
    if has_no_role {
        warn("the user has no role, so it may do nothing. Give it one with `users set --role`");
    }
    new_tenant.into_iter().for_each(warn_of_new_tenant);
    Ok(answer)
}

async fn set(admin: &AdminClient, options: Set) -> Result<Answer<User>, Error> {
    let Set { user, terms, no_roles, no_tenant, any_client_id } = options;
    let Terms { roles, tenant, client_id } = terms;
    let new_tenant = if_new(admin, &tenant).await;
    let settings = UserSettings {
        roles: (no_roles || !roles.is_empty()).then_some(roles),
        tenant: (no_tenant || tenant.is_some()).then_some(tenant),
        client_id: (any_client_id || client_id.is_some()).then_some(client_id),
        ..UserSettings::default()
    };
    let answer = user.patch(admin, &settings).await?;
    new_tenant.into_iter().for_each(warn_of_new_tenant);
    Ok(answer)
}

async fn rotate(admin: &AdminClient, options: Rotate) -> Result<Answer<User>, Error> {
    let Rotate { user, overlap, password, no_scram } = options;
    let old = admin.get::<User>(&user.path()).await?.body()?;
    if old.scheme.as_deref() == Some("scram") && !password.scram && !no_scram {
        return Err(Error::Declined(
            "the user may log in with SCRAM, which the new password would not serve. \
             Add --scram, or else --no-scram"
                .into(),
        ));
    }
    let overlap_seconds = Some(overlap.map_or(0, whole_seconds));
    let settings = UserSettings { overlap_seconds, ..password.settings()? };
    let answer = user.patch(admin, &settings).await?;
    if old.overlap_seconds.is_some() {
        warn("an earlier overlap was still running. At most the two newest passwords work");
    }
    Ok(answer)
}

async fn check(admin: &AdminClient, options: Check) -> Result<Answer<Decision>, Error> {
    let Check { user, action, topic, client_id, listener } = options;
    let case = query([
        ("user", Some(user.name)),
        ("action", Some(action)),
        ("topic", Some(topic)),
        ("client_id", client_id),
        ("listener", listener.map(|it| it.to_string())),
    ]);
    Ok(admin.get(&format!("rights?{case}")).await?)
}

/// A tenant exists as soon as it is named, so a slip of the finger makes one. This is only for a
/// warning, so a failure to find out does not hold the change up.
async fn if_new(admin: &AdminClient, tenant: &Option<String>) -> Option<String> {
    let found = admin.find::<Tenant>(&format!("tenants/{}", escape(tenant.as_ref()?))).await;
    tenant.clone().filter(|_| matches!(found, Ok(None)))
}

fn warn_of_new_tenant(tenant: String) {
    warn(format!("the tenant {tenant:?} is new, and has no quotas"));
}

fn detail(user: &User) -> Table {
    let password = match (&user.generated_password, &user.scheme) {
        (Some(password), _) => format!("{}  (it cannot be shown again)", plain(password)),
        (None, Some(scheme)) => format!("stored as {}", plain(scheme)),
        (None, None) => "none".into(),
    };
    Table::fields([
        ("User", Some(plain(&user.name))),
        ("Tenant", user.tenant.as_ref().map(plain)),
        ("Roles", Some(plain(&user.roles))),
        ("Client id", user.client_id.as_ref().map(plain)),
        ("Disabled", user.disabled.then(|| plain(&true))),
        ("Password", Some(password)),
        ("Old password", user.overlap_seconds.map(|it| format!("works for {}", time_left(it)))),
    ])
}

fn verdict(Decision { allowed, reason, .. }: &Decision) -> String {
    format!("{}: {}", if *allowed { "allowed" } else { "denied" }, plain(reason))
}

impl Named {
    fn path(&self) -> String {
        format!("users/{}", escape(&self.name))
    }

    async fn patch(
        &self,
        admin: &AdminClient,
        settings: &UserSettings,
    ) -> Result<Answer<User>, Error> {
        Ok(admin.send(Method::PATCH, &self.path(), settings).await?)
    }
}

impl Password {
    fn settings(&self) -> Result<UserSettings, Error> {
        let password = (self.password_stdin || self.scram).then(read_password).transpose();
        let password =
            password.map_err(|cause| Error::Input { name: "a password".into(), cause })?;
        let (generate_password, scram) = (password.is_none(), self.scram);
        Ok(UserSettings { password, generate_password, scram, ..UserSettings::default() })
    }
}
