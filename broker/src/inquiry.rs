//! How the broker on one node asks the broker on every node, itself included.
//!
//! A new kind of question is a type that implements [`Inquiry`], and a line in [`KINDS`].

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
pub use keelmq_cluster::Silence;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::node::Node;
use crate::{admin, bridge, cluster};

const KINDS: &[Kind] = &[
    Kind::of::<admin::bridges::ReadBridges>(),
    Kind::of::<admin::connections::Disconnect>(),
    Kind::of::<admin::connections::ListClean>(),
    Kind::of::<admin::connections::ReadConnections>(),
    Kind::of::<admin::connections::ReadSubscriptions>(),
    Kind::of::<admin::reload::Reload>(),
    Kind::of::<admin::stats::ReadStats>(),
    Kind::of::<bridge::FetchRetained>(),
    Kind::of::<cluster::differences::ReadDigests>(),
];

/// A question or an order. It travels as JSON, so a later version can add fields.
pub trait Inquiry: Serialize + DeserializeOwned + Send + 'static {
    /// Tells the kinds apart on the wire.
    const NAME: &str;
    const TIMEOUT: Duration = Duration::from_secs(2);

    type Answer: Serialize + DeserializeOwned + Send;

    /// Runs on the thread that accepts connections, so it must not block.
    fn answer(self, node: &Arc<Node>) -> impl Future<Output = Self::Answer> + Send;
}

/// Both lists are in the order of the nodes' names.
pub struct Answers<T> {
    pub given: Vec<(String, T)>,
    pub missing: Vec<(String, Silence)>,
}

struct Kind {
    name: &'static str,
    answer: fn(Arc<Node>, Vec<u8>) -> Answering,
}

type Answering = BoxFuture<'static, Option<Vec<u8>>>;

impl Node {
    pub async fn ask_all<I: Inquiry>(self: &Arc<Self>, inquiry: I) -> Answers<I::Answer> {
        let others = self.ask_others(None, &inquiry);
        let (mut answers, own) = tokio::join!(others, self.ask_self(inquiry));
        answers.push((self.name.clone(), own));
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

    async fn ask_self<I: Inquiry>(self: &Arc<Self>, inquiry: I) -> Result<I::Answer, Silence> {
        tokio::time::timeout(I::TIMEOUT, inquiry.answer(self)).await.or(Err(Silence::TimedOut))
    }

    /// Asks the node called `only`, or all but this one.
    pub fn ask_others<I: Inquiry>(
        &self,
        only: Option<&str>,
        inquiry: &I,
    ) -> impl Future<Output = Vec<(String, Result<I::Answer, Silence>)>> + use<I> {
        debug_assert!(KINDS.iter().any(|kind| kind.name == I::NAME), "add it to KINDS");
        let question = self.cluster.as_ref().and_then(|cluster| {
            let json = serde_json::to_vec(inquiry).ok()?;
            Some((cluster.handle.clone(), [I::NAME.as_bytes(), b" ", &json].concat()))
        });
        let only = only.map(String::from);
        async move {
            let Some((cluster, question)) = question else { return Vec::new() };
            let answers = cluster.inquiries().ask(only.as_deref(), question, I::TIMEOUT).await;
            let decode = |json: &[u8]| serde_json::from_slice(json).or(Err(Silence::TimedOut));
            answers.into_iter().map(|(name, it)| (name, it.and_then(|it| decode(&it)))).collect()
        }
    }
}

/// Answers the other nodes. A question that only a later version knows gets no answer.
pub async fn serve(node: Arc<Node>) {
    let Some(cluster) = &node.cluster else { return };
    while let Some(inquiry) = cluster.handle.inquiries().next().await {
        let mut words = inquiry.question.splitn(2, |byte| *byte == b' ');
        let Some((name, json)) = words.next().zip(words.next()) else { continue };
        let Some(kind) = KINDS.iter().find(|kind| kind.name.as_bytes() == name) else { continue };
        let (answer, cluster) = ((kind.answer)(node.clone(), json.into()), cluster.handle.clone());
        tokio::spawn(async move {
            if let Some(answer) = answer.await {
                cluster.inquiries().answer(&inquiry, answer);
            }
        });
    }
}

impl<T> Answers<T> {
    /// The names of the nodes that have not answered.
    pub fn unanswered(&self) -> Vec<String> {
        self.missing.iter().map(|(name, _)| name.clone()).collect()
    }
}

impl Kind {
    const fn of<I: Inquiry>() -> Self {
        let answer = |node: Arc<Node>, json: Vec<u8>| -> Answering {
            Box::pin(async move {
                let inquiry: I = serde_json::from_slice(&json).ok()?;
                serde_json::to_vec(&node.ask_self(inquiry).await.ok()?).ok()
            })
        };
        Self { name: I::NAME, answer }
    }
}
