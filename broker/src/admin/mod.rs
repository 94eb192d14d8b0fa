//! The HTTP listener: open health checks, and an API behind a token.

mod cluster;
mod reports;
mod token;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use keelmq_storage::StoreError;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub use self::token::Token;
use crate::node::Node;

/// More wait in the kernel's backlog, so that they cannot use up the broker's open files.
const MAX_CONNECTIONS: usize = 64;

/// How long a connection may take over a request's headers, or stay idle.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve(socket: TcpListener, node: Arc<Node>, token: Token) {
    let service = TowerToHyperService::new(router(node, token));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut socket = socket;
    while let Ok(place) = places.clone().acquire_owned().await {
        let (stream, _) = axum::serve::Listener::accept(&mut socket).await;
        let connection = http.serve_connection(TokioIo::new(stream), service.clone());
        tokio::spawn(async move {
            _ = connection.await;
            drop(place);
        });
    }
}

fn router(node: Arc<Node>, token: Token) -> Router {
    let api = Router::new()
        .route("/status", get(status))
        .route("/sessions/{*client_id}", get(session))
        .route("/cluster", get(cluster::status))
        .route("/cluster/nodes/{name}/drain", post(cluster::drain))
        .route("/cluster/nodes/{name}/remove", post(cluster::remove))
        .fallback(async || failure(StatusCode::NOT_FOUND, "there is no such route"))
        .layer(middleware::from_fn_with_state(Arc::new(token), authorize));
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .nest("/api/v1", api)
        .with_state(node)
}

async fn authorize(State(token): State<Arc<Token>>, request: Request, next: Next) -> Response {
    let presented = request.headers().get(header::AUTHORIZATION);
    if presented.is_some_and(|value| token.is_in(value.as_bytes())) {
        return next.run(request).await;
    }
    let refusal = failure(StatusCode::UNAUTHORIZED, "this needs `Authorization: Bearer TOKEN`");
    ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
}

/// A broker that is low on space is still ready: its consumers have to reach it.
async fn ready(State(node): State<Arc<Node>>) -> (StatusCode, String) {
    let mut problem = (!node.store.is_committing()).then(|| "the disk takes no writes".into());
    if let Some(cluster) = node.cluster.as_ref().filter(|_| problem.is_none()) {
        let status = cluster.handle.status().await;
        problem = status.map_or_else(|| Some("the node has stopped".into()), |it| it.problem);
        problem = problem.or_else(|| (!node.is_leased()).then(|| "it has no lease".into()));
    }
    match problem {
        Some(problem) => (StatusCode::SERVICE_UNAVAILABLE, problem + "\n"),
        None => (StatusCode::OK, "ready\n".into()),
    }
}

async fn status(State(node): State<Arc<Node>>) -> Response {
    reports::status(&node).await.map_or_else(unavailable, |status| Json(status).into_response())
}

async fn session(State(node): State<Arc<Node>>, Path(client_id): Path<String>) -> Response {
    match reports::session(&node, client_id).await {
        Ok(Some(session)) => Json(session).into_response(),
        Ok(None) => failure(StatusCode::NOT_FOUND, "no session has this client id"),
        Err(error) => unavailable(error),
    }
}

fn unavailable(error: StoreError) -> Response {
    failure(StatusCode::SERVICE_UNAVAILABLE, &error.to_string())
}

fn failure(status: StatusCode, error: &str) -> Response {
    (status, Json(json!({ "error": error }))).into_response()
}
