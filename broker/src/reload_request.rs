//! How the admin API asks the program around the broker for a reload, and what comes of one.

use tokio::sync::{mpsc, oneshot};

use crate::error::Error;

/// The outcome of [`Broker::reload`](crate::Broker::reload).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reloaded {
    /// The keys that have changed, but keep their old value until the broker is restarted.
    pub needs_restart: Vec<&'static str>,
}

/// The reloads that operators ask for through the admin API. See
/// [`Broker::start_with_reloads`](crate::Broker::start_with_reloads).
pub struct ReloadRequests(pub(crate) mpsc::Receiver<ReloadReply>);

/// Asks the program to read its config again, and pass it to
/// [`Broker::reload`](crate::Broker::reload).
pub struct ReloadRequest(ReloadReply);

impl ReloadRequests {
    /// Waits for the next request, or returns `None` once the broker has stopped. It is cancel
    /// safe.
    pub async fn recv(&mut self) -> Option<ReloadRequest> {
        self.0.recv().await.map(ReloadRequest)
    }
}

impl ReloadRequest {
    /// Tells the operator how the reload went.
    pub fn reply(self, outcome: Result<Reloaded, Error>) {
        _ = self.0.send(outcome.map_err(|error| error.to_string()));
    }
}

/// Takes the outcome of a reload that the admin API has asked for.
pub type ReloadReply = oneshot::Sender<Result<Reloaded, String>>;
