//! `/api/v1/audit`: who has changed what, and when.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::{Query, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use keelmq_storage::directory::{self, Answer, Name, Question};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{ask, mismatch};
use crate::admin::caller::Caller;
use crate::admin::error::ApiError;
use crate::admin::openapi::Routes;
use crate::admin::params::Page;
use crate::api::{AuditEntry, AuditPage};
use crate::node::Node;

/// How long the answer to a change waits for its entry.
const RECORD_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Search {
    /// Only the entries that concern this tenant.
    tenant: Option<String>,
}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_entries))
}

/// The audit trail, the newest first
#[utoipa::path(get, path = "/audit", tag = "users", params(Search, Page),
    responses((status = OK, description = "A page", body = AuditPage)))]
async fn list_entries(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Query(Search { tenant }): Query<Search>,
    Query(page): Query<Page>,
) -> Result<Json<AuditPage>, ApiError> {
    let tenant = caller.tenant().cloned().or(tenant.map(Name::from));
    let (cursor, limit) = (page.cursor()?.unwrap_or(u64::MAX), page.limit()?);
    let deletion = last_deletion(&node, &caller).await?;
    let (mut next, mut entries) = (Some(cursor), Vec::new());
    while let Some(before) = next.filter(|_| entries.len() < limit) {
        let question =
            Question::Audit { before, tenant: tenant.clone(), limit: limit - entries.len() };
        let Answer::Audit(found, rest) = ask(&node, question).await? else {
            return Err(mismatch());
        };
        next = rest.filter(|number| *number > deletion);
        let own = found.into_iter().filter(|entry| entry.number > deletion);
        entries.extend(own.map(|entry| describe(entry, &caller)));
    }
    Ok(Json(AuditPage { entries, next: next.as_ref().map(Page::next) }))
}

/// The entries up to this number are hidden from the caller, as those of an earlier tenant.
async fn last_deletion(node: &Node, caller: &Caller) -> Result<u64, ApiError> {
    let Some(tenant) = caller.tenant() else { return Ok(0) };
    match ask(node, Question::LastDeletion(tenant.clone())).await? {
        Answer::LastDeletion(number) => Ok(number.unwrap_or(0)),
        _ => Err(mismatch()),
    }
}

/// Records the changes of the routes behind it. Those of the directory record themselves.
pub async fn record_change(
    State(node): State<Arc<Node>>,
    caller: Caller,
    request: Request,
    next: Next,
) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let response = next.run(request).await;
    if method.is_safe() || response.status().is_client_error() {
        return response;
    }
    let target = uri.path_and_query().map_or("", |it| it.as_str()).trim_start_matches('/');
    let resource = target.split(['/', '?']).next().unwrap_or_default();
    let action = format!("{resource}.{}", method.as_str().to_lowercase());
    let detail = match response.status() {
        status if status.is_success() => String::new(),
        status => format!("it failed with {}, and may or may not have been made", status.as_u16()),
    };
    let target = percent_decode_str(target).decode_utf8_lossy().into();
    let recorded = crate::audit::record(node, caller.actor, [action, target, detail]);
    _ = tokio::time::timeout(RECORD_TIMEOUT, recorded).await;
    response
}

fn describe(entry: directory::AuditEntry, reader: &Caller) -> AuditEntry {
    let directory::AuditEntry { number, date, actor, tenant, action, target, detail } = entry;
    let date = SystemTime::UNIX_EPOCH + Duration::from_millis(date.0);
    let is_known = reader.sees(actor.tenant.as_ref());
    AuditEntry {
        number,
        time: humantime::format_rfc3339_millis(date).to_string(),
        who: actor.tenant.map_or("operator".into(), |tenant| format!("tenant {tenant}")),
        actor: actor.name.filter(|_| is_known),
        address: actor.address.filter(|_| is_known),
        node: reader.tenant().is_none().then_some(actor.node),
        tenant: tenant.as_deref().map(String::from),
        action,
        target,
        detail,
    }
}
