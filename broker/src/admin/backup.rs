//! `/api/v1/backup`: streams all that the broker stores, as fast as the caller takes it.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::stream;
use keelmq_storage::backup::{Backup, Error};
use tokio::time::timeout;
use utoipa_axum::routes;

use super::error::ApiError;
use super::openapi::Routes;
use crate::node::Node;

/// How long a step may wait for a failing disk, or for a shard without a leader.
const STEP_TIMEOUT: Duration = Duration::from_secs(30);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(backup))
}

/// Take a backup of the node, or of its whole cluster
///
/// Save the body as `keelmq.backup`, in a folder to give to `keelmq restore`. If the backup fails
/// midway, the connection is closed before the body's end.
#[utoipa::path(post, path = "/backup", tag = "status",
    responses((status = OK, description = "The backup", content_type = "application/octet-stream")))]
async fn backup(State(node): State<Arc<Node>>) -> Result<impl IntoResponse, ApiError> {
    let store = node.store.clone();
    let backup = step(Backup::begin(move |request| store.submit(request)));
    let backup = backup.await.map_err(ApiError::unavailable)?;
    let body = stream::try_unfold(backup, |mut backup| async {
        let bytes = step(backup.next()).await?;
        if bytes.is_none() {
            tracing::info!("sent a backup");
        }
        Ok::<_, Error>(bytes.map(|bytes| (bytes, backup)))
    });
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(body)))
}

async fn step<T>(step: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let result = timeout(STEP_TIMEOUT, step).await.unwrap_or(Err(Error::Unavailable));
    result.inspect_err(|error| tracing::warn!(cause = error.to_string(), "a backup has failed"))
}
