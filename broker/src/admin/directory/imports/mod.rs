//! `/api/v1/imports`: adds all the users of a file, or none.
//!
//! The body is parsed as it arrives (`upload`), its entries become the directory's rows (`rows`), and
//! those are staged where nothing sees them until one step commits them (`staging`).

mod rows;
mod staging;
mod upload;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Query, State};
use axum::{Extension, Json};
use serde::Deserialize;
use tokio::time::timeout;
use utoipa::IntoParams;
use utoipa_axum::routes;

use self::rows::Rows;
use self::staging::{STEP_INTERVAL, Staging};
use self::upload::Upload;
use crate::admin::caller::Caller;
use crate::admin::error::ApiError;
use crate::admin::openapi::Routes;
use crate::admin::server::Requester;
use crate::api::Imported;
use crate::node::Node;
use crate::user_list::Format;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Settings {
    #[param(inline)]
    format: Format,
    /// Changes the users and roles that exist, instead of refusing the file. A user keeps what the
    /// file has no column for.
    #[serde(default)]
    replace: bool,
    /// For the rows that name none.
    tenant: Option<String>,
    /// For the users that name none, with commas between them.
    roles: Option<String>,
    /// For the rows of a CSV file that have no password, unless their user has one already.
    #[serde(default)]
    generate_passwords: bool,
    /// Checks all of the file, and changes nothing.
    #[serde(default)]
    dry_run: bool,
}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(import_users))
}

/// Import the users of a file
///
/// If a row is refused, or the caller hangs up before the last one is stored, nothing is imported.
#[utoipa::path(post, path = "/imports", tag = "users", params(Settings),
    request_body(content = String, description = "The file", content_type = "application/octet-stream"),
    responses((status = OK, description = "What has been imported", body = Imported)))]
async fn import_users(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Extension(requester): Extension<Requester>,
    Query(settings): Query<Settings>,
    body: Body,
) -> Result<Json<Imported>, ApiError> {
    let upload = Upload::receive(body, settings.format, &caller)?;
    let mut rows = Rows::new(&node, &caller, &settings).await?;
    let mut staging = Staging::begin(&node, &caller, requester, settings.replace).await?;
    let staged = stage(upload, &mut rows, &mut staging).await;
    if staged.is_ok() && !settings.dry_run {
        staging.commit().await?;
    } else {
        staging.abort().await;
    }
    Ok(Json(rows.into_answer(staged?)))
}

/// Returns the notes on the file.
async fn stage(
    mut upload: Upload,
    rows: &mut Rows<'_>,
    staging: &mut Staging<'_>,
) -> Result<Vec<String>, ApiError> {
    loop {
        match timeout(STEP_INTERVAL, upload.next_batch()).await {
            Ok(Some(batch)) => {
                let stored = rows.look_up(&batch).await?;
                for (entry, stored) in batch.into_iter().zip(stored) {
                    staging.add(entry.line, rows.make(entry, stored).await?).await?;
                }
            }
            Ok(None) => break,
            // A step without rows keeps the import alive.
            Err(_) => {}
        }
        staging.flush().await?;
    }
    let notes = upload.finish().await?;
    if staging.is_empty() { Err(ApiError::invalid("the file has no users")) } else { Ok(notes) }
}

/// Names the row at fault: by its line, or in JSON by its name.
fn blame(line: Option<u64>, name: &str, cause: &str) -> String {
    match line {
        Some(line) => format!("line {line}: {cause}"),
        None => format!("{name:?}: {cause}"),
    }
}
