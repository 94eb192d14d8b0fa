//! A persistent session that reconnects by itself.

use std::fmt::Display;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::Error;
use super::state::{POLL, RunState};
use crate::client::{self, Client, ErrorKind};
use crate::wire::{Connect, Packet};

const SESSION_EXPIRY_SECONDS: u32 = 7 * 24 * 3600;
const PING_INTERVAL: Duration = Duration::from_secs(1);
/// A paused or unreachable broker closes nothing, so silence ends a connection too.
const MAX_SILENCE: Duration = Duration::from_secs(5);

pub struct Session {
    state: Rc<RunState>,
    pub client_id: String,
    client: Option<Client>,
    /// Counts attempts to connect, and so picks the target.
    attempts: usize,
    heard: Instant,
    pinged: Instant,
}

pub enum Event {
    Packet(Packet),
    /// On a new connection, with the session or without it.
    Reconnected {
        resumed: bool,
    },
    /// Connected, and nothing to report.
    Quiet,
    Offline,
}

impl Session {
    /// Creates the session. No fault has been injected yet, so a failure is final.
    pub async fn create(state: &Rc<RunState>, role: &str, index: usize) -> Result<Self, Error> {
        let client_id = format!("{}{role}{index}", state.name);
        let attempts = state.client_ids.borrow().len();
        let (state, now) = (state.clone(), Instant::now());
        let mut session =
            Self { state, client_id, client: None, attempts, heard: now, pinged: now };
        session.client = Some(session.connect().await?);
        session.state.client_ids.borrow_mut().push(session.client_id.clone());
        Ok(session)
    }

    pub fn client(&mut self) -> Option<&mut Client> {
        self.client.as_mut()
    }

    /// Sends a packet when the client next waits. Without a connection it is forgotten.
    pub fn send(&mut self, packet: impl Into<Packet>) {
        if let Some(client) = &mut self.client {
            client.queue(packet);
        }
    }

    /// Disconnects. The session stays, and [`Self::next`] would resume it.
    pub async fn leave(&mut self) {
        if let Some(mut client) = self.client.take() {
            client.timeout = MAX_SILENCE;
            // A goodbye that fails still ends the connection.
            let _ = client.disconnect().await;
        }
    }

    pub async fn next(&mut self) -> Result<Event, Error> {
        let Some(client) = &mut self.client else { return Ok(self.reconnect().await) };
        if self.pinged.elapsed() >= PING_INTERVAL {
            client.queue(Packet::Pingreq);
            self.pinged = Instant::now();
        }
        Ok(match client.recv_within(POLL).await {
            Ok(Some(goodbye @ Packet::Disconnect(_))) => self.broken(goodbye),
            Ok(Some(packet)) => {
                self.heard = Instant::now();
                if packet == Packet::Pingresp { Event::Quiet } else { Event::Packet(packet) }
            }
            Ok(None) if self.heard.elapsed() < MAX_SILENCE => Event::Quiet,
            Ok(None) => self.broken("the broker fell silent"),
            Err(error) if matches!(error.kind, ErrorKind::Malformed(_)) => return Err(error.into()),
            Err(error) => self.broken(error),
        })
    }

    pub fn note(&self, problem: impl Display) {
        self.state.last_problem.replace(format!("{}: {problem}", self.client_id));
    }

    fn broken(&mut self, cause: impl Display) -> Event {
        self.note(cause);
        self.client = None;
        self.state.broken_connections.update(|count| count + 1);
        Event::Offline
    }

    async fn reconnect(&mut self) -> Event {
        match timeout(MAX_SILENCE, self.connect()).await {
            Ok(Ok(client)) => {
                let resumed = client.connack.session_present;
                if !resumed {
                    self.state.lost_sessions.borrow_mut().push(self.client_id.clone());
                }
                self.client = Some(client);
                return Event::Reconnected { resumed };
            }
            Ok(Err(error)) => self.note(error),
            Err(_) => self.note("no answer to CONNECT"),
        }
        sleep(POLL).await;
        Event::Offline
    }

    async fn connect(&mut self) -> client::Result<Client> {
        let target = &self.state.targets[self.attempts % self.state.targets.len()];
        self.attempts += 1;
        let connect = Connect::new(self.state.options.mqtt, &self.client_id);
        let client = Client::connect(target, connect.persistent(SESSION_EXPIRY_SECONDS)).await?;
        self.heard = Instant::now();
        Ok(client)
    }
}
