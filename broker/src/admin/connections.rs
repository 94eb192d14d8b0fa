//! `/api/v1/connections`, and what each node tells the others of its live connections.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use keelmq_protocol::{Reason, Terms, Version, Violation};
use keelmq_storage::admin::{Listing, Order, Rank, SessionReport};
use keelmq_storage::ids::ConnectionId;
use serde::{Deserialize, Serialize};
use utoipa_axum::routes;

use super::error::ApiError;
use super::openapi::Routes;
use super::params::ClientId;
use crate::api::Disconnected;
use crate::inquiry::{Answers, Inquiry, Silence};
use crate::node::Node;
use crate::worker::{Address, Client, Worker};

/// How many of a worker's slots are ranked in one turn.
const SLOTS_PER_TURN: usize = 2048;

const POLL_INTERVAL: Duration = Duration::from_millis(5);

const BY_OPERATOR: Violation =
    Violation::new(Reason::AdministrativeAction, "an operator has closed the connection");

/// Ranks a node's clean sessions.
#[derive(Serialize, Deserialize)]
pub struct ListClean(pub Listing);

/// Finds those of the client ids that are connected to a node.
#[derive(Serialize, Deserialize)]
pub struct ReadConnections(pub Vec<Arc<str>>);

/// Finds the subscriptions of a clean session, which only its connection's task knows.
#[derive(Serialize, Deserialize)]
pub struct ReadSubscriptions(pub Arc<str>);

/// Closes a client's connection, if the node has it, and waits until its session is released.
#[derive(Serialize, Deserialize)]
pub struct Disconnect(Arc<str>);

#[derive(Serialize, Deserialize)]
pub struct LiveConnection {
    pub client_id: Arc<str>,
    pub is_persistent: bool,
    pub peer: Option<SocketAddr>,
    pub version: Version,
    pub age: Duration,
    pub report: SessionReport,
}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(delete_connection))
}

/// Disconnect a client
///
/// An MQTT 5 client is told 0x98. Its will is published, and a persistent session stays.
#[utoipa::path(delete, path = "/connections/{*client_id}", tag = "sessions", params(ClientId),
    responses((status = OK, description = "It is closed", body = Disconnected)))]
async fn delete_connection(
    State(node): State<Arc<Node>>,
    ClientId(id): ClientId,
) -> Result<Json<Disconnected>, ApiError> {
    let node = disconnect(&node, &id).await?;
    let node = node.ok_or_else(|| ApiError::not_found("no connection has this client id"))?;
    Ok(Json(Disconnected { node }))
}

/// Returns the node that had the connection.
pub async fn disconnect(node: &Arc<Node>, id: &Arc<str>) -> Result<Option<String>, ApiError> {
    let answers = node.ask_all(Disconnect(id.clone())).await;
    match answers.given.iter().find(|(_, was_connected)| *was_connected) {
        Some((node, _)) => Ok(Some(node.clone())),
        None => all_have_answered(&answers).map(|()| None),
    }
}

/// Fails if a node that holds a lease has not answered, since a client that was not found may be
/// connected to that node.
pub fn all_have_answered<T>(answers: &Answers<T>) -> Result<(), ApiError> {
    match answers.missing.iter().find(|(_, why)| *why == Silence::TimedOut) {
        Some((node, _)) => Err(ApiError::unavailable(format!("{node} has not answered"))),
        None => Ok(()),
    }
}

impl Inquiry for ListClean {
    const NAME: &str = "list-clean";
    type Answer = Vec<Rank>;

    async fn answer(self, node: &Arc<Node>) -> Vec<Rank> {
        let (Self(mut listing), mut page) = (self, Vec::new());
        for worker in 0..node.mailboxes.len() {
            for first in (0..).step_by(SLOTS_PER_TURN) {
                let listing_now = listing.clone();
                let rank = move |worker: &mut Worker| {
                    let clients = worker.clients.in_slots(first..first + SLOTS_PER_TURN)?;
                    Some(clients.filter_map(|client| rank(client, &listing_now)).collect())
                };
                let Some(more) = node.call(worker, rank).await.flatten() else { break };
                listing.merge(&mut page, more);
            }
        }
        page
    }
}

impl Inquiry for ReadConnections {
    const NAME: &str = "connections";
    type Answer = Vec<LiveConnection>;

    async fn answer(self, node: &Arc<Node>) -> Vec<LiveConnection> {
        let (mut by_worker, mut all) = (BTreeMap::<_, Vec<ConnectionId>>::new(), Vec::new());
        for id in self.0.iter().filter_map(|client_id| holder(node, client_id)) {
            by_worker.entry(id.worker()).or_default().push(id);
        }
        for (worker, ids) in by_worker {
            let describe_all = move |worker: &mut Worker| {
                // The caller reads the store next, which must have this worker's requests by then.
                worker.submit_requests();
                Vec::from_iter(ids.iter().filter_map(|id| describe(worker.clients.get(*id)?)))
            };
            all.extend(node.call(worker, describe_all).await.unwrap_or_default());
        }
        all
    }
}

impl Inquiry for ReadSubscriptions {
    const NAME: &str = "subscriptions";
    type Answer = Vec<(Box<str>, Terms)>;

    async fn answer(self, node: &Arc<Node>) -> Self::Answer {
        let Some(id) = node.registry.holder(&self.0) else { return Vec::new() };
        let ask = move |it: &mut Worker| it.clients.get(id).map(Client::ask_for_subscriptions);
        let Some(answer) = node.call(id.worker(), ask).await.flatten() else { return Vec::new() };
        answer.await.unwrap_or_default()
    }
}

impl Inquiry for Disconnect {
    const NAME: &str = "disconnect";
    const TIMEOUT: Duration = Duration::from_secs(5);
    type Answer = bool;

    async fn answer(self, node: &Arc<Node>) -> bool {
        let Some(id) = holder(node, &self.0) else { return false };
        let dismiss = move |it: &mut Worker| it.clients.get(id).map(|it| it.dismiss(BY_OPERATOR));
        while node.call(id.worker(), dismiss).await.flatten().is_some() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        true
    }
}

/// A bridge is no client of this broker, so the registry lacks it.
fn holder(node: &Node, client_id: &str) -> Option<ConnectionId> {
    node.registry.holder(client_id).or_else(|| node.bridges.holder(client_id))
}

fn rank(client: &Client, listing: &Listing) -> Option<Rank> {
    let (client_id, outbound) = (&client.login.principal.client_id, &client.outbound);
    let is_listed = client.has_clean_session()
        && listing.is_searched(client_id)
        && !(listing.only_behind && outbound.window.is_empty() && outbound.backlog_bytes() == 0);
    let weight = match listing.order {
        Order::MostQueued => outbound.window.len() as u64,
        Order::MostDropped => outbound.drops.total(),
        Order::ClientId | Order::OldestMessage => 0,
    };
    is_listed.then(|| listing.place(client_id, weight)).flatten()
}

/// `None` until the client's CONNECT has been accepted.
fn describe(client: &Client) -> Option<LiveConnection> {
    let (principal, outbound) = (&client.login.principal, &client.outbound);
    (outbound.is_open() || outbound.is_persistent()).then(|| LiveConnection {
        client_id: principal.client_id.clone(),
        is_persistent: outbound.is_persistent(),
        peer: client.peer,
        version: outbound.encoder.version,
        age: client.since.elapsed(),
        report: SessionReport {
            user: principal.identity.user.as_deref().map(String::from),
            connected: true,
            subscriptions: client.subscriptions,
            queued: outbound.window.len() as u64,
            queued_bytes: outbound.backlog_bytes() as u64,
            inflight: outbound.window.in_flight() as u64,
            drops: outbound.drops.clone(),
            ..SessionReport::default()
        },
    })
}
