//! `/api/v1/tenants`: their quotas, their usage and their tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use keelmq_protocol::Namespace;
use keelmq_storage::cluster::TenantLoad;
use keelmq_storage::directory::{self, Change, Name, TENANT_DELETION};
use keelmq_storage::ids::ShardId;
use serde::{Deserialize, Serialize};
use utoipa_axum::routes;

use super::{change, counts, optional_json, read_catalog};
use crate::admin::caller::Caller;
use crate::admin::error::ApiError;
use crate::admin::metrics::Metrics;
use crate::admin::openapi::Routes;
use crate::admin::params::Page;
use crate::admin::{shards, tenant_data, token};
use crate::api::{Deleted, Quotas, Tenant, TenantPage, TenantToken, TenantUsage};
use crate::directory_limits as limits;
use crate::node::Node;
use crate::rpc::{self, Rpc};

/// Finds what each tenant's clients do on a node.
#[derive(Serialize, Deserialize)]
pub struct ReadTenantLoads;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_tenants))
        .routes(routes!(get_tenant, put_tenant, delete_tenant))
        .routes(routes!(make_token, delete_token))
}

/// The tenants, with their usage
#[utoipa::path(get, path = "/tenants", tag = "tenants", params(Page),
    responses((status = OK, description = "A page", body = TenantPage)))]
async fn list_tenants(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Query(page): Query<Page>,
) -> Result<Json<TenantPage>, ApiError> {
    let (after, limit) = (page.cursor::<Name>()?, page.limit()?);
    let is_wanted = |name: &Name| caller.sees(Some(name)) && Some(name) > after.as_ref();
    let mut all = gather(&node, is_wanted).await?.into_values();
    let tenants = Vec::from_iter(all.by_ref().take(limit));
    let next = all.next().and(tenants.last()).map(|last| Page::next(&last.name));
    Ok(Json(TenantPage { tenants, next }))
}

/// One tenant, with its usage
#[utoipa::path(get, path = "/tenants/{name}", tag = "tenants", params(("name" = String, Path)),
    responses((status = OK, description = "The tenant", body = Tenant)))]
async fn get_tenant(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Tenant>, ApiError> {
    let found = gather(&node, |it| **it == name && caller.sees(Some(it))).await?.pop_first();
    let missing = || ApiError::not_found(format!("there is no tenant {name:?}"));
    found.map(|(_, tenant)| Json(tenant)).ok_or_else(missing)
}

/// Add a tenant, or replace its quotas
///
/// A lower quota takes nothing away that the tenant has already.
#[utoipa::path(put, path = "/tenants/{name}", tag = "tenants", params(("name" = String, Path)),
    request_body = Quotas, responses((status = OK, description = "The tenant", body = Tenant)))]
async fn put_tenant(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path(name): Path<String>,
    body: Bytes,
) -> Result<Json<Tenant>, ApiError> {
    let Quotas { max_connections, max_sessions, max_stored_bytes, max_message_rate, max_users } =
        optional_json(&body)?;
    if max_message_rate == Some(0) {
        return Err(ApiError::invalid(
            "max_message_rate must be at least 1; leave it out for no limit",
        ));
    }
    let quotas = directory::Quotas {
        max_connections,
        max_sessions,
        max_stored_bytes,
        max_message_rate,
        max_users,
    };
    change(&node, &caller, Change::PutTenant(checked(&name)?, quotas)).await?;
    get_tenant(State(node), caller, Path(name)).await
}

/// Delete a tenant
///
/// Its connections are closed, and its roles, sessions, groups and messages are deleted. It is refused
/// while the tenant has users. After any other failure, send it again to delete the rest.
#[utoipa::path(delete, path = "/tenants/{name}", tag = "tenants", params(("name" = String, Path)),
    responses((status = OK, description = "It is gone", body = Deleted)))]
async fn delete_tenant(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Deleted>, ApiError> {
    caller.check_operator()?;
    let name = checked(&name)?;
    let tenant = Namespace::new(&name).map_err(|why| ApiError::invalid(why.detail))?;
    tenant_data::check_streams(&node, &tenant).await?;
    // The record goes first, and with it the token, which could add to what is being deleted.
    match change(&node, &caller, Change::DeleteTenant(name.clone())).await {
        Ok(_) => {}
        Err(error) if error.is_not_found() && tenant_data::exists(&node, &tenant).await? => {
            let [action, target, detail] =
                [TENANT_DELETION, &name, "it had no record"].map(String::from);
            change(&node, &caller, Change::Record { tenant: Some(name), action, target, detail })
                .await?;
        }
        Err(error) => return Err(error),
    }
    tenant_data::delete(&node, &tenant).await.map(|()| Json(Deleted {}))
}

/// Make an admin token that sees only this tenant
///
/// It replaces the one that the tenant has.
#[utoipa::path(post, path = "/tenants/{name}/token", tag = "tenants", params(("name" = String, Path)),
    responses((status = OK, description = "The token", body = TenantToken)))]
async fn make_token(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<TenantToken>, ApiError> {
    let name = checked(&name)?;
    let (token, digest) = token::make_for_tenant(&name).map_err(ApiError::unavailable)?;
    change(&node, &caller, Change::SetTenantToken(name, Some(digest))).await?;
    Ok(Json(TenantToken { token }))
}

/// Revoke a tenant's admin token
#[utoipa::path(delete, path = "/tenants/{name}/token", tag = "tenants", params(("name" = String, Path)),
    responses((status = OK, description = "It is gone", body = Deleted)))]
async fn delete_token(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Deleted>, ApiError> {
    caller.check_operator()?;
    let token = read_catalog(&node, |catalog| catalog.tenants().get(&*name)?.token)?;
    token
        .ok_or_else(|| ApiError::not_found(format!("there is no tenant {name:?} with a token")))?;
    change(&node, &caller, Change::SetTenantToken(name.into(), None))
        .await
        .map(|_| Json(Deleted {}))
}

fn checked(name: &str) -> Result<Name, ApiError> {
    limits::tenant(name).map_err(ApiError::invalid)
}

/// The tenants that have a record, a user, a connection or stored data.
async fn gather(
    node: &Node,
    is_wanted: impl Fn(&Name) -> bool,
) -> Result<BTreeMap<Name, Tenant>, ApiError> {
    let mut usage = BTreeMap::<Name, TenantUsage>::new();
    for (name, users) in counts(node).await?.by_tenant {
        usage.entry(name).or_default().users = users;
    }
    for shard in ShardId::all(node.store.shards()) {
        for (name, tally) in shards::tenants(node, shard).await? {
            let usage = usage.entry(name).or_default();
            usage.sessions += tally.sessions;
            usage.stored_bytes += tally.stored_bytes;
        }
    }
    let loads = rpc::ask_all(node, ReadTenantLoads).await.given;
    for (name, load) in loads.into_iter().flat_map(|(_, loads)| loads) {
        let usage = usage.entry(name).or_default();
        usage.connections += load.connections;
        usage.messages += load.messages;
    }
    read_catalog(node, |catalog| {
        let is_in_use =
            |usage: &TenantUsage| TenantUsage { messages: 0, ..*usage } != TenantUsage::default();
        let in_use = usage.iter().filter(|(_, usage)| is_in_use(usage)).map(|(name, _)| name);
        let describe = |name: &Name| {
            let record = catalog.tenants().get(name).copied().unwrap_or_default();
            (name.clone(), describe(name, record, usage.get(name).copied().unwrap_or_default()))
        };
        catalog
            .tenants()
            .keys()
            .chain(in_use)
            .filter(|name| is_wanted(name))
            .map(describe)
            .collect()
    })
}

fn describe(
    name: &str,
    directory::Tenant { quotas, token }: directory::Tenant,
    usage: TenantUsage,
) -> Tenant {
    Tenant {
        name: name.into(),
        max_connections: quotas.max_connections,
        max_sessions: quotas.max_sessions,
        max_stored_bytes: quotas.max_stored_bytes,
        max_message_rate: quotas.max_message_rate,
        max_users: quotas.max_users,
        has_token: token.is_some(),
        usage,
    }
}

/// They need no shard and no other node.
pub async fn metrics(node: &Node, metrics: &mut Metrics) {
    for (tenant, load) in node.shared.tenants.here() {
        let help = "A tenant's connections to this node";
        metrics.gauge("tenant_connections", help, load.connections).label("tenant", &tenant);
        let help = "The publishes of a tenant's clients on this node";
        metrics.counter("tenant_messages", help, load.messages).label("tenant", &tenant);
    }
    for (tenant, tally) in node.workers[0].call(|it| it.tenant_tallies()).await.unwrap_or_default()
    {
        let help = "A tenant's persistent sessions, in the whole cluster";
        metrics.gauge("tenant_sessions", help, tally.sessions).label("tenant", &tenant);
        let help = "The bytes of a tenant's stored messages, in the whole cluster";
        metrics.gauge("tenant_stored_bytes", help, tally.stored_bytes).label("tenant", &tenant);
    }
    let catalog = node.shared.catalog.read();
    for (tenant, directory::Tenant { quotas, .. }) in catalog.tenants() {
        for (quota, max) in quotas.set() {
            let gauge = metrics.gauge("tenant_quota", "A quota of a tenant", max as f64);
            gauge.label("tenant", tenant).label("quota", quota);
        }
    }
    metrics.gauge("bans", "The bans that are in force", catalog.ban_count() as u64);
}

impl Rpc for ReadTenantLoads {
    const NAME: &str = "tenant-loads";
    type State = Node;
    type Answer = Vec<(Name, TenantLoad)>;

    async fn answer(self, node: &Node) -> Self::Answer {
        node.shared.tenants.here()
    }
}
