//! `keelmq audit`: who has changed what, and when.

use clap::Args;
use keelmq::api::{AuditEntry, AuditPage};

use crate::admin::{AdminClient, Paging, query};
use crate::error::Error;
use crate::output::Output;
use crate::table::{Column, Table, plain};

const ENTRIES: &[Column<AuditEntry>] = &[
    ("TIME", |it| plain(&it.time)),
    ("WHO", who),
    ("FROM", |it| plain(&it.address)),
    ("ACTION", |it| plain(&it.action)),
    ("TARGET", |it| plain(&it.target)),
    ("DETAIL", |it| plain(&it.detail)),
];

#[derive(Args)]
pub struct Options {
    /// Only the changes that concern this tenant
    #[arg(long)]
    tenant: Option<String>,

    #[command(flatten)]
    paging: Paging,

    #[command(flatten)]
    output: Output,
}

pub async fn audit(admin: AdminClient, options: Options) -> Result<(), Error> {
    let Options { tenant, paging, output } = options;
    let path = format!("audit?{}", query([("tenant", tenant)]));
    let page = admin.pages::<AuditPage>(&path, &paging).await?;
    output.print(&page, |it| Table::of(&it.entries, ENTRIES))
}

/// The token comes first, because the name is only what the caller has claimed.
fn who(AuditEntry { who, actor, .. }: &AuditEntry) -> String {
    plain(&actor.as_ref().map_or(who.clone(), |actor| format!("{who} ({actor})")))
}
