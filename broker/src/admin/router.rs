//! Maps each path of the admin listener to its handler, and says which paths need a token.

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Router, middleware};
use prometheus_client::encoding::prometheus_text;
use tokio::sync::watch;

use super::error::{self, ApiError};
use super::metrics::Metrics;
use super::openapi::{self, Routes};
use super::state::AdminState;
use super::token::{self, Tokens};
use super::{
    about, backlog, backup, bridge_dead_letters, bridges, cluster, connections, dashboard,
    dead_letters, delayed, health, publish, queues, reload, retained, scrub, sessions, stats,
    status, streams, tail,
};

pub fn build(admin: AdminState, tokens: watch::Receiver<Tokens>) -> Router {
    let guarded = Router::new()
        .nest("/api/v1", openapi::describe(resources()).fallback(error::no_route))
        .route("/metrics", get(scrape))
        .layer(middleware::from_fn_with_state(tokens, token::authorize));
    health::routes()
        .merge(dashboard::routes())
        .merge(guarded)
        .fallback(error::no_route)
        .layer(middleware::map_response(error::as_json))
        .with_state(admin)
}

fn resources() -> Routes {
    Routes::new()
        .merge(about::routes())
        .merge(backlog::routes())
        .merge(backup::routes())
        .merge(bridge_dead_letters::routes())
        .merge(bridges::routes())
        .merge(cluster::routes())
        .merge(connections::routes())
        .merge(dead_letters::routes())
        .merge(delayed::routes())
        .merge(publish::routes())
        .merge(queues::routes())
        .merge(reload::routes())
        .merge(retained::routes())
        .merge(scrub::routes())
        .merge(sessions::routes())
        .merge(stats::routes())
        .merge(status::routes())
        .merge(streams::routes())
        .merge(tail::routes())
}

/// `/metrics`. Each scrape gathers the metrics anew, so they cost nothing in between.
async fn scrape(State(admin): State<AdminState>) -> Result<impl IntoResponse, ApiError> {
    let mut metrics = Metrics::default();
    stats::metrics(&admin.node, &mut metrics).await;
    status::metrics(&admin.node, &mut metrics).await;
    backlog::metrics(&admin, &mut metrics).await;
    bridges::metrics(&admin.bridges.statuses, &mut metrics).await;
    queues::metrics(&admin.node, &mut metrics).await;
    scrub::metrics(&admin.node, &mut metrics);
    cluster::metrics(&admin, &mut metrics).await;
    let text = metrics.into_text().map_err(ApiError::unavailable)?;
    Ok(([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text))
}
