//! `/api/v1/roles`: which topics stored users may publish to and receive.

use std::ops::Bound;
use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use keelmq_storage::directory::{self, Change, Counts, Name};
use utoipa_axum::routes;

use super::{change, counts, read_catalog};
use crate::admin::caller::Caller;
use crate::admin::error::ApiError;
use crate::admin::openapi::Routes;
use crate::admin::params::Page;
use crate::api::{Deleted, Role, RolePage, RoleSettings};
use crate::directory_limits as limits;
use crate::node::Node;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_roles)).routes(routes!(get_role, put_role, delete_role))
}

/// The roles, in the order of their names
#[utoipa::path(get, path = "/roles", tag = "users", params(Page),
    responses((status = OK, description = "A page", body = RolePage)))]
async fn list_roles(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Query(page): Query<Page>,
) -> Result<Json<RolePage>, ApiError> {
    let (after, limit, counts) = (page.cursor::<Name>()?, page.limit()?, counts(&node).await?);
    let from = after.map_or(Bound::Unbounded, Bound::Excluded);
    let mut found = read_catalog(&node, |catalog| {
        let all = catalog.roles().range((from, Bound::Unbounded));
        let seen = all.filter(|(_, role)| caller.sees(role.tenant.as_ref()));
        Vec::from_iter(seen.take(limit + 1).map(|(name, role)| (name.clone(), role.clone())))
    })?;
    let next = (found.len() > limit).then(|| Page::next(&found[limit - 1].0));
    found.truncate(limit);
    let roles = found.iter().map(|(name, role)| describe(name, role, &counts)).collect();
    Ok(Json(RolePage { roles, next }))
}

/// One role
#[utoipa::path(get, path = "/roles/{*name}", tag = "users", params(("name" = String, Path)),
    responses((status = OK, description = "The role", body = Role)))]
async fn get_role(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Role>, ApiError> {
    let role = read_catalog(&node, |catalog| catalog.roles().get(&*name).cloned())?;
    let role = role.filter(|role| caller.sees(role.tenant.as_ref()));
    let role = role.ok_or_else(|| ApiError::not_found(format!("there is no role {name:?}")))?;
    Ok(Json(describe(&name, &role, &counts(&node).await?)))
}

/// Add or replace a role
///
/// It holds at once for the open connections of its users.
#[utoipa::path(put, path = "/roles/{*name}", tag = "users", params(("name" = String, Path)),
    request_body = RoleSettings, responses((status = OK, description = "The role", body = Role)))]
async fn put_role(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path(name): Path<String>,
    body: Bytes,
) -> Result<Json<Role>, ApiError> {
    let RoleSettings { publish, subscribe, deny, tenant } =
        serde_json::from_slice(&body).map_err(ApiError::invalid)?;
    let tenant = tenant.as_deref().map(limits::tenant).transpose().map_err(ApiError::invalid)?;
    let role = directory::Role { tenant, publish, subscribe, deny };
    let checked = limits::check_role(&role).and_then(|()| limits::name("role name", &name));
    change(&node, &caller, Change::PutRole(checked.map_err(ApiError::invalid)?, role)).await?;
    get_role(State(node), caller, Path(name)).await
}

/// Delete a role
///
/// Its users lose what it granted, and what it denied. They keep its name among their roles.
#[utoipa::path(delete, path = "/roles/{*name}", tag = "users", params(("name" = String, Path)),
    responses((status = OK, description = "It is gone", body = Deleted)))]
async fn delete_role(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Deleted>, ApiError> {
    change(&node, &caller, Change::DeleteRole(name.into())).await.map(|_| Json(Deleted {}))
}

fn describe(name: &str, role: &directory::Role, counts: &Counts) -> Role {
    let directory::Role { tenant, publish, subscribe, deny } = role.clone();
    let (tenant, users) = (tenant.as_deref().map(String::from), counts.by_role.get(name).copied());
    Role { name: name.into(), tenant, publish, subscribe, deny, users: users.unwrap_or(0) }
}
