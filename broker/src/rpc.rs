//! Calls that the broker on one node makes to the broker on every node, itself included.
//!
//! A new kind of call is a type that implements [`Rpc`], and a line in `admin::rpc_server`.

use std::time::Duration;

use keelmq_cluster::NoAnswer;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::node::Node;

/// A question or an order. It travels as JSON, so a later version can add fields.
pub trait Rpc: Serialize + DeserializeOwned + Send + 'static {
    /// Tells the kinds apart on the wire.
    const NAME: &str;
    const TIMEOUT: Duration = Duration::from_secs(2);

    /// The part of a node that answers it.
    type State: AsRef<Node> + Sync;
    type Answer: Serialize + DeserializeOwned + Send;

    /// It may run on the thread that accepts connections, so it must not block.
    fn answer(self, state: &Self::State) -> impl Future<Output = Self::Answer> + Send;
}

/// Both lists are in the order of the nodes' names.
pub struct Answers<T> {
    pub given: Vec<(String, T)>,
    pub missing: Vec<(String, NoAnswer)>,
}

pub async fn ask_all<R: Rpc>(state: &R::State, call: R) -> Answers<R::Answer> {
    let (node, encoded) = (state.as_ref(), encode(&call));
    let (mut answers, own) = tokio::join!(ask_others::<R>(node, encoded), ask_self(state, call));
    answers.push((node.name.clone(), own));
    answers.sort_by(|(a, _), (b, _)| a.cmp(b));
    let (mut given, mut missing) = (Vec::new(), Vec::new());
    for (name, answer) in answers {
        match answer {
            Ok(answer) => given.push((name, answer)),
            Err(why) => missing.push((name, why)),
        }
    }
    Answers { given, missing }
}

/// Splits a call from another node into its [`Rpc::NAME`] and its JSON.
pub fn split(call: &[u8]) -> Option<(&str, &str)> {
    str::from_utf8(call).ok()?.split_once(' ')
}

/// Answers a call from another node, unless it is malformed or takes too long.
pub async fn answer<R: Rpc>(state: &R::State, json: &str) -> Option<Vec<u8>> {
    let call: R = serde_json::from_str(json).ok()?;
    serde_json::to_vec(&ask_self(state, call).await.ok()?).ok()
}

impl<T> Answers<T> {
    /// The names of the nodes that have not answered.
    pub fn unanswered(&self) -> Vec<String> {
        self.missing.iter().map(|(name, _)| name.clone()).collect()
    }
}

fn encode<R: Rpc>(call: &R) -> Option<Vec<u8>> {
    Some(format!("{} {}", R::NAME, serde_json::to_string(call).ok()?).into_bytes())
}

async fn ask_self<R: Rpc>(state: &R::State, call: R) -> Result<R::Answer, NoAnswer> {
    tokio::time::timeout(R::TIMEOUT, call.answer(state)).await.or(Err(NoAnswer::TimedOut))
}

async fn ask_others<R: Rpc>(
    node: &Node,
    call: Option<Vec<u8>>,
) -> Vec<(String, Result<R::Answer, NoAnswer>)> {
    let Some((cluster, call)) = node.cluster.as_ref().zip(call) else { return Vec::new() };
    let answers = cluster.rpc().ask(None, call, R::TIMEOUT).await;
    let decode = |json: &[u8]| serde_json::from_slice(json).or(Err(NoAnswer::TimedOut));
    answers.into_iter().map(|(name, it)| (name, it.and_then(|it| decode(&it)))).collect()
}
