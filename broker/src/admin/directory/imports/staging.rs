//! Takes one import through its steps in the directory.

use std::mem;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use keelmq_storage::directory::{
    self, Answer, Change, ImportId, ImportStep, Outcome, Question, Refusal, Row,
};
use tokio::time::{sleep, timeout};

use super::blame;
use crate::admin::caller::Caller;
use crate::admin::directory::ask;
use crate::admin::error::{ApiError, await_store};
use crate::admin::server::Requester;
use crate::node::Node;

/// The directory gives an import up after a minute without a step.
pub const STEP_INTERVAL: Duration = Duration::from_secs(5);

/// Long enough for an election, so that the loss of a leader does not waste the rows so far.
const STEP_TIMEOUT: Duration = Duration::from_secs(50);

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The directory discards the rows by itself. Waiting for that makes room for the next attempt.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Staging<'a> {
    node: &'a Node,
    caller: &'a Caller,
    requester: Requester,
    id: ImportId,
    /// The rows for the next step, with their lines.
    pending: Vec<(Option<u64>, Row)>,
    staged: u64,
    last_step: Instant,
}

impl<'a> Staging<'a> {
    pub async fn begin(
        node: &'a Node,
        caller: &'a Caller,
        requester: Requester,
        replaces: bool,
    ) -> Result<Self, ApiError> {
        let id = ImportId(getrandom::u64().map_err(ApiError::unavailable)?);
        let (pending, last_step) = (Vec::new(), Instant::now());
        let staging = Self { node, caller, requester, id, pending, staged: 0, last_step };
        staging.check_space()?;
        staging.step(ImportStep::Begin { replaces }).await.ok_or_else(not_imported)??;
        Ok(staging)
    }

    pub fn is_empty(&self) -> bool {
        self.staged == 0
    }

    /// Rows that are slow to make are staged before their batch is whole.
    pub async fn add(&mut self, line: Option<u64>, row: Row) -> Result<(), ApiError> {
        self.check_requester()?;
        self.pending.push((line, row));
        if self.last_step.elapsed() < STEP_INTERVAL { Ok(()) } else { self.flush().await }
    }

    pub async fn flush(&mut self) -> Result<(), ApiError> {
        self.check_space()?;
        let (mut places, mut rows) = (Vec::new(), Vec::new());
        for (index, (line, row)) in (0..).zip(mem::take(&mut self.pending)) {
            let (Row::Role(name, _) | Row::User(name, _)) = &row;
            places.push((line, name.clone()));
            rows.push((index, row));
        }
        let outcome = self.step(ImportStep::Stage(rows)).await.ok_or_else(not_imported)?;
        outcome.map_err(|refusal| match refusal.row.and_then(|it| places.get(it as usize)) {
            Some((line, name)) => Refusal { cause: blame(*line, name, &refusal.cause), ..refusal },
            None => refusal,
        })?;
        (self.staged, self.last_step) = (self.staged + places.len() as u64, Instant::now());
        self.check_requester()
    }

    /// Returns once the users hold on every node that serves clients.
    pub async fn commit(self) -> Result<(), ApiError> {
        let unknown = || {
            let cause = "the store has not answered. The file is imported in full or not at all, \
                         and the audit trail will tell which";
            ApiError::unavailable(cause)
        };
        self.step(ImportStep::Commit(self.staged)).await.ok_or_else(unknown)??;
        // Nothing can stop the import now, and the answer may be the only copy of its passwords. So
        // the store gets as much time as the caller has.
        let announce = || await_store(directory::announce(|it| self.node.store.submit(it)));
        while !(self.has_ended().await && announce().await.is_ok()) {
            if !self.requester.is_waiting() {
                return Err(ApiError::unavailable("the import goes on without its caller"));
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// A step that has been refused has aborted the import already.
    pub async fn abort(self) {
        let discard = async {
            self.step(ImportStep::Abort).await;
            while !self.has_ended().await {
                sleep(POLL_INTERVAL).await;
            }
        };
        _ = timeout(DISCARD_TIMEOUT, discard).await;
    }

    /// `None` if the store has not said how it ended.
    async fn step(&self, step: ImportStep) -> Option<Outcome> {
        let change = Change::Import(self.id, step);
        let order = crate::audit::order(self.caller.actor.clone(), change).ok()?;
        let outcome = directory::administer(|request| self.node.store.submit(request), order);
        timeout(STEP_TIMEOUT, outcome).await.ok()?.ok()
    }

    async fn has_ended(&self) -> bool {
        let answer = ask(self.node, Question::IsImporting(self.id)).await;
        matches!(answer, Ok(Answer::IsImporting(false)))
    }

    fn check_space(&self) -> Result<(), ApiError> {
        let store = &self.node.store;
        if store.is_low_on_space() || store.storage().replica_space.low().contains(directory::SHARD)
        {
            let cause = "the store is low on disk space, so nothing has been imported";
            return Err(ApiError::new(StatusCode::INSUFFICIENT_STORAGE, cause));
        }
        Ok(())
    }

    fn check_requester(&self) -> Result<(), ApiError> {
        let gone = || ApiError::invalid("the caller has hung up");
        self.requester.is_waiting().then_some(()).ok_or_else(gone)
    }
}

fn not_imported() -> ApiError {
    ApiError::unavailable("the store has not answered, so nothing has been imported")
}
