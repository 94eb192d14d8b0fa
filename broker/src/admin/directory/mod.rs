//! The resources that the [directory](keelmq_storage::directory) stores. A change to them is answered
//! once it holds on every node that serves clients.

mod audit;
mod bans;
mod imports;
mod rights;
mod roles;
mod tenants;
mod users;

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::StatusCode;
use keelmq_session::access::CatalogView;
use keelmq_storage::directory::{
    self, Answer, Change, Counts, Effect, Question, Refusal, RefusalKind,
};
use serde::de::DeserializeOwned;

pub use self::audit::record_change;
pub use self::tenants::{ReadTenantLoads, metrics};
use super::caller::Caller;
use super::error::{ApiError, await_store};
use super::openapi::Routes;
use crate::auth::AuthPolicy;
use crate::node::Node;

/// Nothing ends later than this, so that no sum of times overflows.
const MAX_SECONDS: u64 = 100 * 365 * 24 * 3600;

/// Each of these confines a tenant's token itself.
pub fn routes() -> Routes {
    let all = [
        audit::routes,
        bans::routes,
        imports::routes,
        rights::routes,
        roles::routes,
        tenants::routes,
        users::routes,
    ];
    all.into_iter().fold(Routes::new(), |all, routes| all.merge(routes()))
}

async fn change(node: &Node, caller: &Caller, change: Change) -> Result<Effect, ApiError> {
    let order = crate::audit::order(caller.actor.clone(), change).map_err(ApiError::unavailable)?;
    Ok(await_store(directory::administer(|request| node.store.submit(request), order)).await??)
}

async fn ask(node: &Node, question: Question) -> Result<Answer, ApiError> {
    await_store(directory::ask(|request| node.store.submit(request), question)).await
}

async fn counts(node: &Node) -> Result<Counts, ApiError> {
    let Answer::Counts(counts) = ask(node, Question::Counts).await? else { return Err(mismatch()) };
    Ok(counts)
}

/// A node that is not serving may have missed changes.
fn read_catalog<T>(node: &Node, read: impl FnOnce(&CatalogView) -> T) -> Result<T, ApiError> {
    let stale = || ApiError::unavailable("this node is not in touch with its cluster");
    node.is_leased().then(|| read(&node.shared.catalog.read())).ok_or_else(stale)
}

/// For a body whose fields are all optional, so that it may be left out too.
fn optional_json<T: DeserializeOwned + Default>(body: &Bytes) -> Result<T, ApiError> {
    if body.is_empty() {
        Ok(T::default())
    } else {
        serde_json::from_slice(body).map_err(ApiError::invalid)
    }
}

fn mismatch() -> ApiError {
    ApiError::unavailable("a shard has answered another question")
}

impl From<Refusal> for ApiError {
    fn from(Refusal { kind, cause, .. }: Refusal) -> Self {
        let status = match kind {
            RefusalKind::NotFound => StatusCode::NOT_FOUND,
            RefusalKind::Invalid => StatusCode::BAD_REQUEST,
            RefusalKind::Conflict => StatusCode::CONFLICT,
            RefusalKind::Forbidden => StatusCode::FORBIDDEN,
        };
        Self::new(status, cause)
    }
}

async fn read_policy(node: &Node) -> Result<Arc<AuthPolicy>, ApiError> {
    node.workers[0].spawn(async |worker| worker.auth.get()).await.map_err(ApiError::unavailable)
}
