//! `/api/v1/streams`: what is kept for replay, and who reads it.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use keelmq_storage::admin::StreamReport;
use utoipa_axum::routes;

use super::error::ApiError;
use super::metrics::Metrics;
use super::openapi::Routes;
use super::shards;
use crate::api::{Emptied, Reader, Stream, Streams};
use crate::node::Node;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_streams)).routes(routes!(purge_stream))
}

/// All streams, by name
#[utoipa::path(get, path = "/streams", tag = "queues",
    responses((status = OK, description = "The streams", body = Streams)))]
async fn list_streams(State(node): State<Arc<Node>>) -> Result<Json<Streams>, ApiError> {
    let mut streams = shards::all_backlogs(&node).await?.streams;
    streams.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Json(Streams { streams: streams.into_iter().map(stream).collect() }))
}

/// Remove what a stream holds now. Readers that are behind are told of the gap
#[utoipa::path(delete, path = "/streams/{name}/messages", tag = "queues",
    params(("name" = String, Path)),
    responses((status = OK, description = "They are gone, on disk", body = Emptied)))]
async fn purge_stream(
    State(node): State<Arc<Node>>,
    Path(name): Path<String>,
) -> Result<Json<Emptied>, ApiError> {
    let shard = node.shard_of(&name);
    let stream =
        shards::backlogs(&node, shard).await?.streams.into_iter().find(|it| it.name == name);
    let stream = stream.ok_or_else(|| ApiError::not_found("no stream has this name"))?;
    let purged = shards::purge(&node, shard, &stream.extent).await?;
    tracing::info!(stream = name, purged, "purged a stream for an operator");
    Ok(Json(Emptied { purged }))
}

pub fn metrics(streams: &[StreamReport], metrics: &mut Metrics) {
    for StreamReport { name: stream, extent, readers, skipped, .. } in streams {
        for (name, help, value) in [
            ("stream_messages", "Messages that a stream keeps.", extent.depth),
            ("stream_bytes", "Their size.", extent.bytes),
            ("stream_readers", "Subscriptions that replay it.", *readers),
        ] {
            metrics.gauge(name, help, value).label("stream", stream);
        }
        let age = extent.oldest_age.unwrap_or_default().as_secs_f64();
        metrics
            .gauge("stream_oldest_message_age_seconds", "In a stream.", age)
            .label("stream", stream);
        let help = "Messages that were removed before a reader had them.";
        metrics.counter("stream_skipped_messages", help, *skipped).label("stream", stream);
    }
}

fn stream(report: StreamReport) -> Stream {
    let listed = report.listed.into_iter();
    Stream {
        name: report.name,
        filter: report.pattern,
        max_age_seconds: report.retention.max_age.map(|age| age.as_secs_f64()),
        max_bytes: report.retention.max_bytes,
        depth: report.extent.depth,
        bytes: report.extent.bytes,
        oldest_age_seconds: report.extent.oldest_age.map(|age| age.as_secs_f64()),
        readers: report.readers,
        reader_list: listed
            .map(|it| Reader { client_id: it.client_id, connected: it.connected, lag: it.lag })
            .collect(),
        skipped: report.skipped,
    }
}
