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

use super::tenants::DELETION;
use super::{ask, mismatch};
use crate::admin::caller::Caller;
use crate::admin::error::ApiError;
use crate::admin::openapi::Routes;
use crate::admin::params::Page;
use crate::api::{AuditEntry, AuditPage};
use crate::node::Node;

/// How long the answer to a change waits for its entry.
const RECORD_TIMEOUT: Duration = Duration::from_secs(1);

/// How many entries are read at a time on the way to a cursor.
const SKIP_STEP: usize = 1000;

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
    // What precedes a deletion belongs to an earlier tenant of this name. A tenant's search starts at
    // the newest entry, so that no cursor gets it past one.
    let is_tenant = caller.tenant().is_some();
    let (mut next, mut entries) = (Some(if is_tenant { u64::MAX } else { cursor }), Vec::new());
    while let Some(before) = next.filter(|_| entries.len() < limit) {
        let wanted = if before > cursor { SKIP_STEP } else { limit - entries.len() };
        let question = Question::Audit { before, tenant: tenant.clone(), limit: wanted };
        let Answer::Audit(found, rest) = ask(&node, question).await? else {
            return Err(mismatch());
        };
        let own = found.iter().take_while(|it| !is_tenant || it.action != DELETION).count();
        next = rest.filter(|_| own == found.len());
        let listed = found.into_iter().take(own).filter(|it| it.number < cursor);
        entries.extend(listed.map(|entry| describe(entry, &caller)));
    }
    if entries.len() > limit {
        entries.truncate(limit);
        next = entries.last().map(|it| it.number);
    }
    Ok(Json(AuditPage { entries, next: next.as_ref().map(Page::next) }))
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
