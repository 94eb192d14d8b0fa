//! The admin listener, over HTTP.

use std::collections::BTreeMap;
use std::fs;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Broker, PATIENCE, eventually};

#[derive(Debug, Deserialize)]
pub struct Session {
    pub client_id: String,
    pub connected: bool,
    pub persistent: bool,
    pub subscriptions: u64,
    pub queued: u64,
    pub queued_bytes: u64,
    pub inflight: u64,
    pub dropped: u64,
    pub dropped_by_cause: BTreeMap<String, u64>,
    pub oldest_age_seconds: Option<f64>,
}

#[derive(Debug, Deserialize)]
pub struct Status {
    pub node: String,
    pub version: String,
    pub connections: u64,
    pub sessions: u64,
    pub subscriptions: u64,
    pub queued: u64,
    pub queued_bytes: u64,
    pub retained: u64,
    pub dropped: u64,
    pub dropped_by_cause: BTreeMap<String, u64>,
    pub low_on_space: bool,
}

impl Broker {
    pub fn token(&self) -> String {
        fs::read_to_string(self.setup.token_file()).unwrap().trim().into()
    }

    /// The status code and body of a GET, with this `Authorization` header if any.
    pub async fn http_get(&self, path: &str, authorization: Option<&str>) -> (u16, String) {
        let settings = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = settings.timeout_global(Some(PATIENCE)).build().new_agent();
        let mut request = agent.get(format!("http://{}{path}", self.setup.admin_address()));
        if let Some(value) = authorization {
            request = request.header("Authorization", value);
        }
        let response = tokio::task::spawn_blocking(move || {
            let mut response = request.call()?;
            Ok::<_, ureq::Error>((
                response.status().as_u16(),
                response.body_mut().read_to_string()?,
            ))
        });
        response.await.unwrap().unwrap()
    }

    /// `GET /api/v1/PATH` with the token; `None` for a 404.
    pub async fn api<T: DeserializeOwned>(&self, path: &str) -> Option<T> {
        let bearer = format!("Bearer {}", self.token());
        match self.http_get(&format!("/api/v1/{path}"), Some(&bearer)).await {
            (200, body) => Some(serde_json::from_str(&body).expect(&body)),
            (404, _) => None,
            (code, body) => panic!("GET {path} gave {code}: {body}"),
        }
    }

    pub async fn status(&self) -> Status {
        self.api("status").await.unwrap()
    }

    pub async fn session(&self, client_id: &str) -> Option<Session> {
        self.api(&format!("sessions/{}", utf8_percent_encode(client_id, NON_ALPHANUMERIC))).await
    }

    /// Waits for a status that is `wanted`.
    pub async fn status_where(&self, wanted: impl Fn(&Status) -> bool) -> Status {
        eventually("another status", async || {
            let status = self.status().await;
            if wanted(&status) { Ok(status) } else { Err(status) }
        })
        .await
    }

    /// Waits until the session exists and is as `wanted`.
    pub async fn session_where(&self, id: &str, wanted: impl Fn(&Session) -> bool) -> Session {
        eventually(&format!("session {id:?} to change"), async || match self.session(id).await {
            Some(session) if wanted(&session) => Ok(session),
            other => Err(other),
        })
        .await
    }
}
