//! `/api/v1/bans`: who is kept out, whichever way they log in.

use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::middleware::from_fn;
use ipnet::{IpNet, Ipv4Net};
use keelmq_storage::directory::{self, BanKind, Change, Name};
use keelmq_storage::time::Timestamp;
use utoipa_axum::routes;

use super::{MAX_SECONDS, change, optional_json, read_catalog};
use crate::admin::caller::{Caller, refuse_tenants};
use crate::admin::error::ApiError;
use crate::admin::openapi::Routes;
use crate::admin::params::Page;
use crate::api::{Ban, BanPage, BanSettings, Deleted};
use crate::node::Node;

const MAX_VALUE_BYTES: usize = 1024;
const MAX_REASON_BYTES: usize = 1024;

/// An IPv6 address that stands for an IPv4 one has this many bits before that.
const MAPPED_PREFIX_LEN: u8 = 96;

pub fn routes() -> Routes {
    let routes =
        Routes::new().routes(routes!(list_bans)).routes(routes!(get_ban, put_ban, delete_ban));
    routes.route_layer(from_fn(refuse_tenants))
}

/// The bans, by kind and value
#[utoipa::path(get, path = "/bans", tag = "bans", params(Page),
    responses((status = OK, description = "A page", body = BanPage)))]
async fn list_bans(
    State(node): State<Arc<Node>>,
    Query(page): Query<Page>,
) -> Result<Json<BanPage>, ApiError> {
    let (limit, now) = (page.limit()?, node.store.clock().now());
    let (first, after) = page.cursor::<(BanKind, Name)>()?.unzip();
    read_catalog(&node, |catalog| {
        let mut all =
            BanKind::ALL.into_iter().filter(|kind| Some(*kind) >= first).flat_map(|kind| {
                let from = after
                    .clone()
                    .filter(|_| Some(kind) == first)
                    .map_or(Bound::Unbounded, Bound::Excluded);
                catalog
                    .bans(kind)
                    .range((from, Bound::Unbounded))
                    .map(move |(value, ban)| (kind, value, ban))
            });
        let found = Vec::from_iter(all.by_ref().take(limit));
        let next = all.next().and(found.last()).map(|(kind, value, _)| Page::next(&(kind, value)));
        let bans = found.into_iter().map(|(kind, value, ban)| describe(kind, value, ban, now));
        Json(BanPage { bans: bans.collect(), next })
    })
}

/// One ban
#[utoipa::path(get, path = "/bans/{kind}/{*value}", tag = "bans",
    params(("kind" = String, Path), ("value" = String, Path)),
    responses((status = OK, description = "The ban", body = Ban)))]
async fn get_ban(
    State(node): State<Arc<Node>>,
    Path((kind, value)): Path<(String, String)>,
) -> Result<Json<Ban>, ApiError> {
    let (kind, value) = parse(&kind, &value)?;
    let ban = read_catalog(&node, |catalog| catalog.bans(kind).get(&value).cloned())?;
    let ban = ban.ok_or_else(|| ApiError::not_found("there is no such ban"))?;
    Ok(Json(describe(kind, &value, &ban, node.store.clock().now())))
}

/// Ban a user, a client id, an address, a token or a certificate
///
/// `kind` is `user`, `client_id`, `address`, `token_id` or `certificate`. A user or a client id is
/// banned in all tenants, or in one if it is written `$tenant/NAME/VALUE`. An address may be a range such as
/// `10.0.0.0/8`. A token's id is its `jti`, and a certificate is named by its SHA-256 fingerprint.
///
/// The connections that it concerns are closed without their wills.
#[utoipa::path(put, path = "/bans/{kind}/{*value}", tag = "bans",
    params(("kind" = String, Path), ("value" = String, Path)), request_body = BanSettings,
    responses((status = OK, description = "The ban", body = Ban)))]
async fn put_ban(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path((kind, value)): Path<(String, String)>,
    body: Bytes,
) -> Result<Json<Ban>, ApiError> {
    let ((kind, value), BanSettings { seconds, reason }) =
        (parse(&kind, &value)?, optional_json(&body)?);
    if seconds.is_some_and(|seconds| !(1..=MAX_SECONDS).contains(&seconds)) {
        return Err(ApiError::invalid(
            "seconds must be from 1 to 100 years; leave it out for good",
        ));
    }
    if reason.as_ref().is_some_and(|reason| reason.len() > MAX_REASON_BYTES) {
        return Err(ApiError::invalid(format!("reason exceeds {MAX_REASON_BYTES} bytes")));
    }
    let (time, now) = (seconds.map(Duration::from_secs), node.store.clock().now());
    change(&node, &caller, Change::PutBan(kind, value.clone(), time, reason.clone())).await?;
    let ban = directory::Ban { until: time.map(|time| now.after(time)), reason };
    Ok(Json(describe(kind, &value, &ban, now)))
}

/// Lift a ban
#[utoipa::path(delete, path = "/bans/{kind}/{*value}", tag = "bans",
    params(("kind" = String, Path), ("value" = String, Path)),
    responses((status = OK, description = "It is gone", body = Deleted)))]
async fn delete_ban(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Path((kind, value)): Path<(String, String)>,
) -> Result<Json<Deleted>, ApiError> {
    let (kind, value) = parse(&kind, &value)?;
    change(&node, &caller, Change::DeleteBan(kind, value)).await.map(|_| Json(Deleted {}))
}

/// Gives the value in the one form that is stored.
fn parse(kind: &str, value: &str) -> Result<(BanKind, Name), ApiError> {
    let known = BanKind::ALL.into_iter().find(|it| it.name() == kind);
    let kinds = || BanKind::ALL.map(BanKind::name).join(", ");
    let kind =
        known.ok_or_else(|| ApiError::invalid(format!("the kind must be one of {}", kinds())))?;
    let (stored, expected) = match kind {
        BanKind::Address => {
            (range(value).map(|it| it.to_string()), "an IP address, or a range such as 10.0.0.0/8")
        }
        BanKind::Certificate => {
            (fingerprint(value), "a SHA-256 fingerprint, of 64 hexadecimal digits")
        }
        _ => {
            let is_valid = !value.contains('\0') && value.len() <= MAX_VALUE_BYTES;
            (is_valid.then(|| value.to_owned()), "text of at most 1,024 bytes, without a NUL")
        }
    };
    let stored =
        stored.ok_or_else(|| ApiError::invalid(format!("{value:.200?} is not {expected}")))?;
    Ok((kind, stored.into()))
}

fn range(text: &str) -> Option<IpNet> {
    let range = text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from)).ok()?;
    let IpNet::V6(v6) = range else { return Some(range.trunc()) };
    match v6.addr().to_ipv4_mapped().zip(v6.prefix_len().checked_sub(MAPPED_PREFIX_LEN)) {
        Some((address, len)) => Some(Ipv4Net::new(address, len).ok()?.trunc().into()),
        None => Some(range.trunc()),
    }
}

/// OpenSSL writes `sha256 Fingerprint=AB:CD:...`.
fn fingerprint(text: &str) -> Option<String> {
    let digits = text.rsplit('=').next()?.replace(':', "");
    hex::decode(digits.trim()).ok().filter(|bytes| bytes.len() == 32).map(hex::encode)
}

fn describe(kind: BanKind, value: &str, ban: &directory::Ban, now: Timestamp) -> Ban {
    let one_address =
        value.parse::<IpNet>().ok().filter(|it| it.prefix_len() == it.max_prefix_len());
    let one_address = one_address.filter(|_| kind == BanKind::Address);
    Ban {
        kind: kind.name().into(),
        value: one_address.map_or(value.into(), |range| range.addr().to_string()),
        expires_in_seconds: ban.until.map(|until| until.since(now).as_secs_f64()),
        reason: ban.reason.clone(),
    }
}
