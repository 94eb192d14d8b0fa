//! Asks whether a topic has a retained message, when no further topic may get one.

use std::task::{Context, Poll};

use keelmq_storage::ids::ShardSet;
use keelmq_storage::request::{Request, RetainedPage, RetainedQuery};
use keelmq_storage::session::RetainedCursor;

use crate::end::End;
use crate::worker::{Pending, Worker};

pub(crate) struct TopicLookup(Pending<RetainedPage>);

impl TopicLookup {
    #[cold]
    pub(crate) fn begin(worker: &mut Worker, topic: &str) -> Self {
        let (pattern, cursor) = (topic.into(), RetainedCursor::default());
        let query = RetainedQuery { pattern, cursor, reader: None, skip: ShardSet::default() };
        Self(worker.requests.ask(|reply| Request::ReadRetained(query.into(), reply)))
    }

    /// Ready with whether it has one.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, End>> {
        self.0.poll(cx).map_ok(|page| !page.messages.is_empty())
    }
}
