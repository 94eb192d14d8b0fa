//! Questions and orders from the broker on one node to the broker on others.
//!
//! They pass between the caller's thread and the links, and touch neither plane. Nothing is sent
//! twice, so a frame that is lost shows as a node that has not answered.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::net::Links;
use crate::frame::{self, Envelope, Network, Plane, Priority};
use crate::ids::NodeId;
use crate::metadata::Standing;
use crate::view::View;

/// Further questions are dropped while this many wait for the broker.
const MAX_WAITING: usize = 1024;

pub struct RpcEndpoint {
    id: NodeId,
    links: Links,
    state: Mutex<State>,
    arrivals: mpsc::Sender<RpcCall>,
    waiting: tokio::sync::Mutex<mpsc::Receiver<RpcCall>>,
}

#[derive(Default)]
struct State {
    view: Option<View>,
    last_token: u64,
    awaited: BTreeMap<u64, oneshot::Sender<Bytes>>,
}

/// Another node's question.
pub struct RpcCall {
    pub question: Bytes,
    from: NodeId,
    token: u64,
}

/// Why a node has not answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoAnswer {
    /// It has no lease, and so no connections. It was not asked.
    NotServing,
    /// It may or may not have got the question.
    TimedOut,
}

#[derive(Serialize, Deserialize)]
enum RpcMessage {
    Question(u64, Bytes),
    Answer(u64, Bytes),
}

impl RpcEndpoint {
    /// Tokens start at `seed`, so that a late answer to an earlier process matches no question of
    /// this one.
    pub(crate) fn new(id: NodeId, links: Links, seed: u64) -> Self {
        let (arrivals, waiting) = mpsc::channel(MAX_WAITING);
        let state = State { last_token: seed, ..State::default() }.into();
        Self { id, links, state, arrivals, waiting: waiting.into() }
    }

    /// Asks all other members at once, or the one called `only`. The answers come with their names.
    pub async fn ask(
        &self,
        only: Option<&str>,
        question: Vec<u8>,
        timeout: Duration,
    ) -> Vec<(String, Result<Bytes, NoAnswer>)> {
        let (deadline, question) = (Instant::now() + timeout, Bytes::from(question));
        let Some(metadata) = self.state().view.as_ref().map(|view| view.metadata.clone()) else {
            return Vec::new();
        };
        let asked = metadata.members.iter().filter(|(id, member)| {
            **id != self.id
                && member.standing != Standing::Removed
                && only.is_none_or(|name| name == member.name)
        });
        let asked = Vec::from_iter(asked.map(|(id, member)| {
            (member.name.clone(), member.lease.map(|_| self.send_question(*id, question.clone())))
        }));
        let mut answers = Vec::new();
        for (name, awaited) in asked {
            let answer = match awaited {
                Some(awaited) => timeout_at(deadline, awaited).await.ok().and_then(Result::ok),
                None => {
                    answers.push((name, Err(NoAnswer::NotServing)));
                    continue;
                }
            };
            answers.push((name, answer.ok_or(NoAnswer::TimedOut)));
        }
        answers
    }

    /// Waits for another node's question.
    pub async fn next(&self) -> Option<RpcCall> {
        self.waiting.lock().await.recv().await
    }

    pub fn answer(&self, call: &RpcCall, answer: Vec<u8>) {
        self.send(call.from, &RpcMessage::Answer(call.token, answer.into()));
    }

    pub(crate) fn set_view(&self, view: Option<View>) {
        self.state().view = view;
    }

    pub(crate) fn receive(&self, frame: &[u8]) {
        let Some((Envelope { cluster, from, to, .. }, items)) = Envelope::open(frame) else {
            return;
        };
        let is_ours = self.state().view.as_ref().is_some_and(|it| cluster == Some(it.cluster));
        match frame::items(items).next().filter(|_| is_ours && to == Some(self.id)) {
            Some(RpcMessage::Question(token, question)) => {
                _ = self.arrivals.try_send(RpcCall { question, from, token });
            }
            Some(RpcMessage::Answer(token, answer)) => {
                if let Some(reply) = self.state().awaited.remove(&token) {
                    _ = reply.send(answer);
                }
            }
            None => {}
        }
    }

    fn send_question(&self, to: NodeId, question: Bytes) -> oneshot::Receiver<Bytes> {
        let ((reply, answer), mut state) = (oneshot::channel(), self.state());
        let token = state.last_token.wrapping_add(1);
        state.last_token = token;
        state.awaited.retain(|_, reply| !reply.is_closed());
        state.awaited.insert(token, reply);
        drop(state);
        self.send(to, &RpcMessage::Question(token, question));
        answer
    }

    fn send(&self, to: NodeId, message: &RpcMessage) {
        let destination = |view: &View| Some((view.cluster, view.addresses.get(&to)?.clone()));
        let Some((cluster, address)) = self.state().view.as_ref().and_then(destination) else {
            return;
        };
        let envelope =
            Envelope { cluster: Some(cluster), from: self.id, to: Some(to), stamp: None };
        let mut frame = envelope.begin(Plane::Rpc);
        frame::append(message, &mut frame);
        self.links.clone().send(&address, Priority::Bulk, frame.into());
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
