//! `/api/v1/tail`: the messages of a filter as they pass, one JSON object to a line.
//!
//! A tail is a QoS 0 subscriber, so a reader that is slow misses messages and holds nobody up.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Extension;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use keelmq_protocol::{Packet, Violation};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::error::SendError;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{sleep, timeout};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::message::Content;
use super::params::{Cut, check_filter};
use super::{ApiError, Routes, publish};
use crate::node::Node;
use crate::worker::{Guest, Heard, packets};

/// Each holds one of the listener's connections for as long as it likes.
const MAX_TAILS: usize = 16;

/// A tail encodes at most this many messages in this time, on the thread that accepts connections.
const CHUNK_MESSAGES: usize = 500;
const PACE: Duration = Duration::from_millis(50);

/// Without a write, a reader that has vanished would never be noticed.
const IDLE_INTERVAL: Duration = Duration::from_secs(15);

const SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Topics {
    filter: String,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum TailLine {
    Message {
        /// When it was passed on, in RFC 3339.
        time: String,
        topic: String,
        #[serde(flatten)]
        content: Content,
    },
    /// The reader was too slow for this many messages.
    Dropped { count: u64 },
    /// Nothing has come for 15 seconds.
    Idle,
    /// The last line.
    End { reason: &'static str },
}

type News = Result<Heard, Violation>;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(tail)).layer(Extension(Arc::new(Semaphore::new(MAX_TAILS))))
}

/// Stream the messages that match a filter
///
/// The headers arrive once the filter holds on every node. Retained messages are not sent.
#[utoipa::path(get, path = "/tail", tag = "messages", params(Topics, Cut), responses((status = OK,
    description = "One object to a line", body = TailLine, content_type = "application/x-ndjson")))]
async fn tail(
    State(node): State<Arc<Node>>,
    Extension(places): Extension<Arc<Semaphore>>,
    Query(Topics { filter }): Query<Topics>,
    Query(cut): Query<Cut>,
) -> Result<impl IntoResponse, ApiError> {
    check_filter(&filter)?;
    let place = places.try_acquire_owned().map_err(|_| {
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, format!("{MAX_TAILS} tails are open already"))
    })?;
    let ((ready, subscribed), (sender, news)) = (oneshot::channel(), mpsc::channel(1));
    drop(Guest::visit(&node, async move |mut guest| {
        let outcome = guest.subscribe(filter).await;
        if ready.send(outcome).is_ok() {
            _ = relay(&guest, sender).await;
        }
        drop(place);
    }));
    let subscribed = timeout(SUBSCRIBE_TIMEOUT, subscribed).await;
    let subscribed = subscribed.map_err(|_| ApiError::unavailable("a node has not answered"))?;
    subscribed.map_err(|_| publish::stopping())?.map_err(|it| ApiError::unavailable(it.detail))?;

    let chunks = futures_util::stream::unfold(news, move |mut news| async move {
        let lines = match timeout(IDLE_INTERVAL, news.recv()).await {
            Ok(next) => lines(next?, cut),
            Err(_) => TailLine::Idle.encode(),
        };
        Some((Ok::<_, Infallible>(lines), news))
    });
    let kind = (header::CONTENT_TYPE, "application/x-ndjson");
    Ok(([kind, (header::CACHE_CONTROL, "no-store")], Body::from_stream(chunks)))
}

/// Runs on the worker until the reader has gone.
async fn relay(guest: &Guest, sender: mpsc::Sender<News>) -> Result<(), SendError<News>> {
    loop {
        let news = tokio::select! {
            news = guest.listen() => news,
            () = sender.closed() => return Ok(()),
        };
        let Ok(mut heard) = news else { return sender.send(news).await };
        while let Some(first) = heard.split_off_first(CHUNK_MESSAGES) {
            sender.send(Ok(first)).await?;
            sleep(PACE).await;
        }
    }
}

fn lines(news: News, cut: Cut) -> String {
    let Heard { bytes, dropped } = match news {
        Ok(heard) => heard,
        Err(why) => return TailLine::End { reason: why.detail }.encode(),
    };
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let messages = packets(&bytes).filter_map(|packet| {
        let Packet::Publish(it) = packet else { return None };
        let start = &it.payload[..it.payload.len().min(cut.max_payload())];
        let content = Content::new(start, it.payload.len(), it.retain, it.properties.as_bytes());
        Some(TailLine::Message { time: time.clone(), topic: it.topic.into(), content })
    });
    let gap = (dropped > 0).then_some(TailLine::Dropped { count: dropped });
    messages.chain(gap).map(|line| line.encode()).collect()
}

impl TailLine {
    fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default() + "\n"
    }
}
