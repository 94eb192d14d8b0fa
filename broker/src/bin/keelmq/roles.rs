//! `keelmq roles`: which topics stored users may publish to and receive.

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, Subcommand};
use hyper::Method;
use keelmq::api::{Deleted, Role, RolePage, RoleSettings};

use crate::admin::{AdminClient, Paging, escape};
use crate::answer::Answer;
use crate::default_command::or_list;
use crate::error::Error;
use crate::output::{Output, warn};
use crate::table::{Column, Table, plain};

/// A list shows this many filters in a cell. A role may have a thousand.
const FILTERS_PER_CELL: usize = 3;

const ROLES: &[Column<Role>] = &[
    ("ROLE", |it| plain(&it.name)),
    ("TENANT", |it| plain(&it.tenant)),
    ("USERS", |it| plain(&it.users)),
    ("PUBLISH", |it| first_of(&it.publish)),
    ("SUBSCRIBE", |it| first_of(&it.subscribe)),
    ("DENY", |it| first_of(&it.deny)),
];

const RULES: &[Column<(&str, String)>] =
    &[("RULE", |(kind, _)| plain(*kind)), ("FILTER", |(_, filter)| plain(filter))];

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
    /// List the roles, as is done without a command
    List(List),
    /// Show a role, with all its rules
    Show(Named),
    /// Add a role or change it. Each list that is named is replaced, and the others stay
    #[command(after_help = "In a filter, %c stands for the client id and %u for the user name.")]
    Set(Set),
    /// Delete a role. Its users lose what it granted, and what it denied
    Delete(Named),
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
    role: Named,

    /// Where its users may publish
    #[arg(long, value_name = "FILTER", num_args = 1..)]
    publish: Vec<String>,

    /// What its users may receive
    #[arg(long, value_name = "FILTER", num_args = 1..)]
    subscribe: Vec<String>,

    /// What its users may neither publish nor receive, whatever their roles grant
    #[arg(long, value_name = "FILTER", num_args = 1..)]
    deny: Vec<String>,

    /// Empty the list of --publish
    #[arg(long, conflicts_with = "publish")]
    no_publish: bool,

    /// Empty the list of --subscribe
    #[arg(long, conflicts_with = "subscribe")]
    no_subscribe: bool,

    /// Empty the list of --deny
    #[arg(long, conflicts_with = "deny")]
    no_deny: bool,

    /// Keep the role for this tenant's users, and let its token change it
    #[arg(long)]
    tenant: Option<String>,
}

pub async fn roles(admin: AdminClient, options: Options) -> Result<(), Error> {
    let Options { command, list, output } = options;
    match or_list(command, list, Command::List)? {
        Command::List(List { paging }) => {
            let page = admin.pages::<RolePage>("roles?", &paging).await?;
            output.print(&page, |it| Table::of(&it.roles, ROLES))
        }
        Command::Show(role) => output.print(&admin.get(&role.path()).await?, detail),
        Command::Set(options) => output.print(&set(&admin, options).await?, detail),
        Command::Delete(role) => {
            let Role { users, deny, .. } = admin.get(&role.path()).await?.body()?;
            let answer = admin.delete::<Deleted>(&role.path()).await?;
            if users > 0 && !deny.is_empty() {
                warn(format!("its users are no longer denied {}", first_of(&deny)));
            }
            output.print(&answer, |_| format!("Deleted. Users that had it: {users}."))
        }
    }
}

/// The API replaces a whole role. Sending only what is named would silently lift its `deny`.
async fn set(admin: &AdminClient, options: Set) -> Result<Answer<Role>, Error> {
    let path = options.role.path();
    let old = admin.find::<Role>(&path).await?.map(|it| it.body()).transpose()?;
    let [publish, subscribe, deny] =
        old.map(|it| [it.publish, it.subscribe, it.deny]).unwrap_or_default();
    let choose = |new: Vec<_>, empties, old| if empties || !new.is_empty() { new } else { old };
    let settings = RoleSettings {
        publish: choose(options.publish, options.no_publish, publish),
        subscribe: choose(options.subscribe, options.no_subscribe, subscribe),
        deny: choose(options.deny, options.no_deny, deny),
        tenant: options.tenant,
    };
    Ok(admin.send(Method::PUT, &path, &settings).await?)
}

fn detail(role: &Role) -> String {
    let fields = Table::fields([
        ("Role", Some(plain(&role.name))),
        ("Tenant", role.tenant.as_ref().map(plain)),
        ("Users", Some(plain(&role.users))),
    ]);
    let lists = [("deny", &role.deny), ("publish", &role.publish), ("subscribe", &role.subscribe)];
    let rules =
        lists.into_iter().flat_map(|(kind, all)| all.iter().map(move |it| (kind, it.clone())));
    format!("{fields}\n\n{}", Table::of(&Vec::from_iter(rules), RULES))
}

fn first_of(filters: &[String]) -> String {
    let (first, rest) = filters.split_at(filters.len().min(FILTERS_PER_CELL));
    match (plain(&first.to_vec()), rest.len()) {
        (first, 0) => first,
        (first, more) => format!("{first} and {more} more"),
    }
}

impl Named {
    fn path(&self) -> String {
        format!("roles/{}", escape(&self.name))
    }
}
