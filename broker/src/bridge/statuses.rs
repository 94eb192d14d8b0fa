//! The status of each bridge in this node's config.

use std::sync::Arc;

use keelmq_session::link::{SESSION_PREFIX, Status};
use keelmq_storage::ids::ConnectionId;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::node::Node;
use crate::rpc::Rpc;

pub struct BridgeStatuses {
    pub node: Arc<Node>,
    /// In the config's order.
    list: watch::Sender<Vec<Arc<Status>>>,
}

/// Has the node that runs this bridge ask its upstream for all retained messages.
#[derive(Serialize, Deserialize)]
pub struct FetchRetained {
    pub(super) bridge: String,
}

impl BridgeStatuses {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self { node, list: watch::Sender::default() }
    }

    pub fn all(&self) -> Vec<Arc<Status>> {
        self.list.borrow().clone()
    }

    /// The bridge whose session has this client id.
    pub fn of_session(&self, client_id: &str) -> Option<Arc<Status>> {
        self.named(client_id.strip_prefix(SESSION_PREFIX)?)
    }

    /// The connection of that bridge, if this node has its link.
    pub fn holder(&self, client_id: &str) -> Option<ConnectionId> {
        self.of_session(client_id)?.report().connection
    }

    pub(super) fn named(&self, name: &str) -> Option<Arc<Status>> {
        self.list.borrow().iter().find(|status| status.name == name).cloned()
    }

    pub(super) fn replace(&self, list: Vec<Arc<Status>>) {
        self.list.send_replace(list);
    }
}

impl AsRef<Node> for BridgeStatuses {
    fn as_ref(&self) -> &Node {
        &self.node
    }
}

impl Rpc for FetchRetained {
    const NAME: &str = "fetch-retained";
    type State = BridgeStatuses;
    type Answer = ();

    async fn answer(self, statuses: &BridgeStatuses) {
        if let Some(status) = statuses.named(&self.bridge) {
            status.request_retained();
        }
    }
}
