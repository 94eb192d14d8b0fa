//! `/api/v1/tail`: the messages of a filter as they pass, one JSON object to a line.
//!
//! A tail is a QoS 0 subscriber, so a slow reader misses messages and delays no publisher.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use axum::Extension;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use keelmq_protocol::{Packet, Reason, Violation};
use keelmq_session::operator::Received;
use keelmq_storage::directory::Name;
use serde::Deserialize;
use tokio::sync::mpsc::error::SendError;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::caller::Caller;
use super::error::ApiError;
use super::internal_client::ApiClient;
use super::openapi::Routes;
use super::params::{PayloadLimit, check_filter};
use super::scope::Scope;
use super::{message, publish};
use crate::api::TailLine;
use crate::node::Node;

/// A tail occupies one of the listener's connections until its reader closes it.
const MAX_TAILS: usize = 16;

/// Tenants have as many again between them, and each may take this many of those.
const MAX_TAILS_OF_TENANT: usize = 4;

/// How often a tail without messages checks its token.
const TOKEN_INTERVAL: Duration = Duration::from_millis(250);

const REVOKED: Violation = Violation::new(Reason::NotAuthorized, "the token has been revoked");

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

/// The tenant of each open tail, or `None` for the operator.
#[derive(Clone, Default)]
struct OpenTails(Arc<Mutex<Vec<Option<Name>>>>);

/// A tail counts as open until this is dropped.
struct Permit(OpenTails, Option<Name>);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(tail)).layer(Extension(OpenTails::default()))
}

/// Stream the messages that match a filter
///
/// The headers arrive once the filter holds on every node. Retained messages are not sent.
/// A tenant's tail ends when its token is revoked or replaced.
#[utoipa::path(get, path = "/tail", tag = "messages", params(Topics, PayloadLimit),
    responses((status = OK, description = "One object to a line", body = TailLine,
        content_type = "application/x-ndjson")))]
async fn tail(
    State(node): State<Arc<Node>>,
    caller: Caller,
    Extension(tails): Extension<OpenTails>,
    Query(Topics { filter }): Query<Topics>,
    Query(payloads): Query<PayloadLimit>,
) -> Result<impl IntoResponse, ApiError> {
    check_filter(&filter)?;
    let (permit, filter) =
        (tails.admit(caller.tenant().cloned())?, caller.scope().qualify(&filter));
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

    let chunks =
        futures_util::stream::unfold(Some((batches, caller, node)), move |open| async move {
            let (mut batches, caller, node) = open?;
            let next = timeout(IDLE_INTERVAL, next_batch(&mut batches, &caller, &node)).await;
            let has_ended = matches!(next, Ok(Some(Err(_))));
            let lines = match next {
                Ok(next) => lines(next?, &caller.scope(), payloads),
                Err(_) => encode(&TailLine::Idle),
            };
            Some((Ok::<_, Infallible>(lines), (!has_ended).then_some((batches, caller, node))))
        });
    let kind = (header::CONTENT_TYPE, "application/x-ndjson");
    Ok(([kind, (header::CACHE_CONTROL, "no-store")], Body::from_stream(chunks)))
}

/// The token is checked after the batch has come, so nothing that follows its revocation is sent.
async fn next_batch(
    batches: &mut mpsc::Receiver<Batch>,
    caller: &Caller,
    node: &Node,
) -> Option<Batch> {
    loop {
        match timeout(TOKEN_INTERVAL, batches.recv()).await {
            _ if caller.bearer.is_revoked(node) => return Some(Err(REVOKED)),
            Ok(next) => return next,
            Err(_) => {}
        }
    }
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

fn lines(batch: Batch, scope: &Scope, payloads: PayloadLimit) -> String {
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
        Some(TailLine::Message { time: time.clone(), topic: scope.localize(it.topic)?, content })
    });
    let gap = (received.dropped > 0).then_some(TailLine::Dropped { count: received.dropped });
    messages.chain(gap).map(|line| encode(&line)).collect()
}

fn encode(line: &TailLine) -> String {
    serde_json::to_string(line).unwrap_or_default() + "\n"
}

impl OpenTails {
    fn admit(self, tenant: Option<Name>) -> Result<Permit, ApiError> {
        let mut open = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let max = if tenant.is_some() { MAX_TAILS_OF_TENANT } else { MAX_TAILS };
        if open.iter().filter(|it| **it == tenant).count() >= max {
            let cause = format!("{max} tails are open already");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, cause));
        }
        if tenant.is_some() && open.iter().flatten().count() >= MAX_TAILS {
            return Err(ApiError::unavailable("this node has no room for another tail"));
        }
        open.push(tenant.clone());
        Ok(Permit(self.clone(), tenant))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let Self(OpenTails(open), tenant) = self;
        let mut open = open.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(at) = open.iter().position(|it| it == tenant) {
            open.swap_remove(at);
        }
    }
}
