//! `/api/v1/tail`: the messages of a filter as they pass, one JSON object to a line.
//!
//! A tail is a QoS 0 subscriber, so a slow reader misses messages and delays no publisher.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Extension;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use keelmq_protocol::{Packet, Violation};
use keelmq_session::operator::Received;
use serde::Deserialize;
use tokio::sync::mpsc::error::SendError;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{sleep, timeout};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::error::ApiError;
use super::internal_client::ApiClient;
use super::openapi::Routes;
use super::params::{PayloadLimit, check_filter};
use super::{message, publish};
use crate::api::TailLine;
use crate::node::Node;

/// A tail occupies one of the listener's connections until its reader closes it.
const MAX_TAILS: usize = 16;

/// A tail encodes at most this many messages in this time, on the thread that accepts connections.
const CHUNK_MESSAGES: usize = 500;
const CHUNK_INTERVAL: Duration = Duration::from_millis(50);

/// Without a write, a reader that has vanished would never be noticed.
const IDLE_INTERVAL: Duration = Duration::from_secs(15);

const SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Topics {
    filter: String,
}

/// The messages that the subscription has received, or why it has ended.
type Batch = Result<Received, Violation>;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(tail)).layer(Extension(Arc::new(Semaphore::new(MAX_TAILS))))
}

/// Stream the messages that match a filter
///
/// The headers arrive once the filter holds on every node. Retained messages are not sent.
#[utoipa::path(get, path = "/tail", tag = "messages", params(Topics, PayloadLimit),
    responses((status = OK, description = "One object to a line", body = TailLine,
        content_type = "application/x-ndjson")))]
async fn tail(
    State(node): State<Arc<Node>>,
    Extension(permits): Extension<Arc<Semaphore>>,
    Query(Topics { filter }): Query<Topics>,
    Query(payloads): Query<PayloadLimit>,
) -> Result<impl IntoResponse, ApiError> {
    check_filter(&filter)?;
    let permit = permits.try_acquire_owned().map_err(|_| {
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, format!("{MAX_TAILS} tails are open already"))
    })?;
    let ((ready, subscribed), (sender, batches)) = (oneshot::channel(), mpsc::channel(1));
    ApiClient::spawn(&node, async move |mut client| {
        let outcome = client.subscribe(filter).await;
        if ready.send(outcome).is_ok() {
            _ = relay(&client, sender).await;
        }
        drop(permit);
    });
    let subscribed = timeout(SUBSCRIBE_TIMEOUT, subscribed).await;
    let subscribed = subscribed.map_err(|_| ApiError::unavailable("a node has not answered"))?;
    subscribed.map_err(|_| publish::stopping())?.map_err(|it| ApiError::unavailable(it.detail))?;

    let chunks = futures_util::stream::unfold(batches, move |mut batches| async move {
        let lines = match timeout(IDLE_INTERVAL, batches.recv()).await {
            Ok(next) => lines(next?, payloads),
            Err(_) => encode(&TailLine::Idle),
        };
        Some((Ok::<_, Infallible>(lines), batches))
    });
    let kind = (header::CONTENT_TYPE, "application/x-ndjson");
    Ok(([kind, (header::CACHE_CONTROL, "no-store")], Body::from_stream(chunks)))
}

/// Runs on the worker until the reader has gone.
async fn relay(client: &ApiClient, sender: mpsc::Sender<Batch>) -> Result<(), SendError<Batch>> {
    loop {
        let batch = tokio::select! {
            batch = client.receive() => batch,
            () = sender.closed() => return Ok(()),
        };
        let Ok(mut received) = batch else { return sender.send(batch).await };
        while let Some(first) = received.split_off_first(CHUNK_MESSAGES) {
            sender.send(Ok(first)).await?;
            sleep(CHUNK_INTERVAL).await;
        }
    }
}

fn lines(batch: Batch, payloads: PayloadLimit) -> String {
    let received = match batch {
        Ok(received) => received,
        Err(why) => return encode(&TailLine::End { reason: why.detail.into() }),
    };
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let messages = received.packets().filter_map(|packet| {
        let Packet::Publish(it) = packet else { return None };
        let start = &it.payload[..it.payload.len().min(payloads.max_payload())];
        let content =
            message::content(start, it.payload.len(), it.retain, it.properties.as_bytes());
        Some(TailLine::Message { time: time.clone(), topic: it.topic.into(), content })
    });
    let gap = (received.dropped > 0).then_some(TailLine::Dropped { count: received.dropped });
    messages.chain(gap).map(|line| encode(&line)).collect()
}

fn encode(line: &TailLine) -> String {
    serde_json::to_string(line).unwrap_or_default() + "\n"
}
