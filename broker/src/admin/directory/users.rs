//! `/api/v1/users`: the users that the broker stores.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use keelmq_storage::directory::{
    self, Answer, Change, Expect, Name, NewPassword, Question, UserEdit, UserQuery,
};
use keelmq_storage::time::Timestamp;
use serde::Deserialize;
use tokio::sync::Semaphore;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{MAX_SECONDS, ask, change, counts, mismatch, read_policy};
use crate::admin::caller::Caller;
use crate::admin::error::ApiError;
use crate::admin::openapi::Routes;
use crate::admin::params::Page;
use crate::api::{Deleted, User, UserPage, UserSettings};
use crate::auth::{PasswordScheme, secrets};
use crate::directory_limits as limits;
use crate::node::Node;

/// One request asks the directory at most this often, which looks at a quarter of a million users.
const QUESTIONS_PER_PAGE: usize = 64;

/// A hash takes a core and 19 MiB, which are the logins' too.
static HASHING: Semaphore = Semaphore::const_new(1);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Search {
    /// What the name starts with.
    prefix: Option<String>,
    tenant: Option<String>,
    role: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Condition {
    /// Refuses with 409 if the user exists.
    new: Option<bool>,
}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_users)).routes(routes!(
        get_user,
        put_user,
        patch_user,
        delete_user
    ))
}

/// List and search the users
#[utoipa::path(get, path = "/users", tag = "users", params(Search, Page),
    responses((status = OK, description = "A page", body = UserPage)))]
async fn list_users(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Query(Search { prefix, tenant, role }): Query<Search>,
    Query(page): Query<Page>,
) -> Result<Json<UserPage>, ApiError> {
    let (counts, tenant) = (counts(&node).await?, tenant.map(Name::from));
    if tenant.as_ref().is_some_and(|tenant| !caller.sees(Some(tenant))) {
        caller.check_operator()?;
    }
    let limit = page.limit()?;
    let mut query = UserQuery {
        after: page.cursor()?,
        prefix: prefix.unwrap_or_default(),
        tenant: caller.tenant().cloned().or(tenant),
        role: role.map(Name::from),
        // One more tells whether there is a next page.
        limit: limit + 1,
    };
    let mut users = Vec::new();
    for asked in 1.. {
        let Answer::Users(found) = ask(&node, Question::Users(query.clone())).await? else {
            return Err(mismatch());
        };
        let now = node.store.clock().now();
        users.extend(found.users.iter().map(|(name, user)| describe(name, user, now)));
        (query.limit, query.after) = (query.limit - found.users.len(), found.rest);
        // A search that is cut short goes on from any user's name, which a tenant must not see.
        let may_rest = asked >= QUESTIONS_PER_PAGE && caller.tenant().is_none();
        if query.limit == 0 || query.after.is_none() || may_rest {
            break;
        }
    }
    if users.len() > limit {
        users.truncate(limit);
        query.after = users.last().map(|user| user.name.as_str().into());
    }
    let of_tenant = |tenant| counts.by_tenant.get(tenant).copied().unwrap_or(0);
    let total = caller.tenant().map_or(counts.users, of_tenant);
    Ok(Json(UserPage { users, next: query.after.as_ref().map(Page::next), total }))
}

/// One user
#[utoipa::path(get, path = "/users/{*name}", tag = "users", params(("name" = String, Path)),
    responses((status = OK, description = "The user", body = User)))]
async fn get_user(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<User>, ApiError> {
    let user = find(&node, &caller, &name).await?.ok_or_else(|| no_user(&name))?;
    Ok(Json(describe(&name, &user, node.store.clock().now())))
}

/// Add or replace a user
///
/// Its open connections get its new roles, or are closed if their login no longer holds.
#[utoipa::path(put, path = "/users/{*name}", tag = "users", params(("name" = String, Path), Condition),
    request_body = UserSettings, responses((status = OK, description = "The user", body = User)))]
async fn put_user(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path(name): Path<String>,
    Query(Condition { new }): Query<Condition>,
    body: Bytes,
) -> Result<Json<User>, ApiError> {
    let mut settings = parse(&body)?;
    settings.roles.get_or_insert_default();
    settings.client_id.get_or_insert_default();
    settings.disabled.get_or_insert_default();
    let expect = if new == Some(true) { Expect::Nothing } else { Expect::Anything };
    write(&node, &caller, &name, expect, settings).await.map(Json)
}

/// Change a part of a user
#[utoipa::path(patch, path = "/users/{*name}", tag = "users", params(("name" = String, Path)),
    request_body = UserSettings, responses((status = OK, description = "The user", body = User)))]
async fn patch_user(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path(name): Path<String>,
    body: Bytes,
) -> Result<Json<User>, ApiError> {
    write(&node, &caller, &name, Expect::Existing, parse(&body)?).await.map(Json)
}

/// Delete a user
///
/// Its connections are closed without their wills. Its sessions stay, and take no more messages.
#[utoipa::path(delete, path = "/users/{*name}", tag = "users", params(("name" = String, Path)),
    responses((status = OK, description = "It is gone", body = Deleted)))]
async fn delete_user(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Deleted>, ApiError> {
    change(&node, &caller, Change::DeleteUser(name.as_str().into())).await?;
    check_not_in_file(&node, &name, "the stored user is deleted").await.map(|()| Json(Deleted {}))
}

/// The password file goes first, so a name that it has must not pass for revoked.
async fn check_not_in_file(node: &Node, name: &str, outcome: &str) -> Result<(), ApiError> {
    if !read_policy(node).await?.hides_stored_user(name) {
        return Ok(());
    }
    let cause = format!(
        "{name:?} logs in by the password file, so take it out of that file, or ban it; {outcome}"
    );
    Err(ApiError::new(StatusCode::CONFLICT, cause))
}

/// `None` for one that the caller may not know of, too.
pub(super) async fn find(
    node: &Node,
    caller: &Caller,
    name: &str,
) -> Result<Option<directory::User>, ApiError> {
    let Answer::User(lookup) = ask(node, Question::User(name.into())).await? else {
        return Err(mismatch());
    };
    Ok(lookup.user.filter(|user| caller.sees(user.tenant.as_ref())))
}

pub(super) fn no_user(name: &str) -> ApiError {
    ApiError::not_found(format!("there is no user {name:?}"))
}

/// Serde quotes a value of the wrong type, which here may be a password.
fn parse(body: &Bytes) -> Result<UserSettings, ApiError> {
    let value: serde_json::Value = serde_json::from_slice(body).map_err(ApiError::invalid)?;
    let is_text = |key: &&str| value.get(key).is_none_or(|it| it.is_string() || it.is_null());
    if !value.is_object() || !["password", "password_hash"].iter().all(is_text) {
        return Err(ApiError::invalid("the body must be an object, whose password is a string"));
    }
    serde_json::from_slice(body).map_err(ApiError::invalid)
}

async fn write(
    node: &Node,
    caller: &Caller,
    name: &str,
    expect: Expect,
    settings: UserSettings,
) -> Result<User, ApiError> {
    let name = limits::name("user name", name).map_err(ApiError::invalid)?;
    let mut edit = edit_of(&settings).map_err(ApiError::invalid)?;
    let overlap = Duration::from_secs(settings.overlap_seconds.unwrap_or(0));
    let (generated_password, hash) = match (settings.password, settings.password_hash) {
        (Some(password), _) => {
            let known = find(node, caller, &name).await?.and_then(|user| user.password);
            (None, Some(hash(password, settings.scram, known).await?))
        }
        _ if settings.generate_password => {
            let (password, hash) = secrets::generate_password().map_err(ApiError::unavailable)?;
            (Some(password), Some(hash))
        }
        (None, hash) => (None, hash),
    };
    edit.password = hash.map(|hash| NewPassword { hash: hash.into(), overlap });
    if expect != Expect::Nothing
        && edit.password.is_some()
        && find(node, caller, &name).await?.is_some()
    {
        check_not_in_file(node, &name, "nothing has changed").await?;
    }
    change(node, caller, Change::PutUser(name.clone(), expect, edit)).await?;
    if settings.disabled == Some(true) && generated_password.is_none() {
        check_not_in_file(node, &name, "the stored user is disabled").await?;
    }
    let user = find(node, caller, &name).await?.ok_or_else(|| no_user(&name))?;
    Ok(User { generated_password, ..describe(&name, &user, node.store.clock().now()) })
}

/// All but the new password, which is only checked.
fn edit_of(settings: &UserSettings) -> Result<UserEdit, String> {
    let UserSettings { password, password_hash, generate_password, overlap_seconds, .. } = settings;
    let given = [password.is_some(), password_hash.is_some(), *generate_password];
    match (given.into_iter().filter(|it| *it).count(), *overlap_seconds) {
        (2.., _) => {
            return Err("give only one of password, password_hash and generate_password".into());
        }
        (0, Some(1..)) => return Err("overlap_seconds needs a new password".into()),
        (_, Some(seconds)) if seconds > MAX_SECONDS => {
            return Err("overlap_seconds exceeds 100 years".into());
        }
        _ if settings.scram && password.is_none() => return Err("scram needs a password".into()),
        _ => {}
    }
    if password.as_ref().is_some_and(|it| it.is_empty() || it.len() > u16::MAX.into()) {
        return Err("a password has from 1 to 65,535 bytes".into());
    }
    password_hash.as_deref().map_or(Ok(()), secrets::check_hash)?;
    let tenant = settings.tenant.as_ref().map(|it| it.as_deref().map(limits::tenant).transpose());
    let client_id = |id: &str| limits::name("client id", id);
    let client_id = settings.client_id.as_ref().map(|it| it.as_deref().map(client_id).transpose());
    let roles = settings.roles.as_deref().map(limits::roles_of_user).transpose()?;
    Ok(UserEdit {
        password: None,
        ends_overlap: *overlap_seconds == Some(0),
        tenant: tenant.transpose()?,
        roles: roles.map(|roles| roles.to_vec()),
        client_id: client_id.transpose()?,
        is_disabled: settings.disabled,
    })
}

/// A password that the user has already keeps its hash. So a program that sends the same settings
/// again disconnects nobody.
pub(super) async fn hash(
    password: String,
    is_scram: bool,
    known: Option<Box<str>>,
) -> Result<String, ApiError> {
    let _turn = HASHING.acquire().await.map_err(ApiError::unavailable)?;
    let hashed = tokio::task::spawn_blocking(move || {
        let serves = |hash: &str| !is_scram || secrets::scheme_of(hash) == Some("scram");
        match known.filter(|it| serves(it) && secrets::is_password_of(it, password.as_bytes())) {
            Some(known) => Ok(known.into()),
            None if is_scram => secrets::hash_password(password.as_bytes(), PasswordScheme::Scram),
            None => secrets::hash_password(password.as_bytes(), PasswordScheme::Argon2id),
        }
    });
    hashed.await.map_err(ApiError::unavailable)?.map_err(ApiError::invalid)
}

fn describe(name: &str, user: &directory::User, now: Timestamp) -> User {
    User {
        name: name.into(),
        tenant: user.tenant.as_deref().map(String::from),
        roles: user.roles.iter().map(Name::to_string).collect(),
        client_id: user.client_id.as_deref().map(String::from),
        disabled: user.is_disabled,
        scheme: user.password.as_deref().and_then(secrets::scheme_of).map(String::from),
        overlap_seconds: user
            .previous_password
            .as_ref()
            .map(|(_, end)| end.since(now).as_secs_f64()),
        generated_password: None,
    }
}
