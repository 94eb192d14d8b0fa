//! Shares a [`Line`] between the connections that wait in it and the runners that work it off.
//!
//! A runner is a thread or a task. It is started when needed, and ends when the line is empty.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use keelmq_protocol::{Reason, Violation};

use super::failures::Source;
use super::fingerprint::Fingerprint;
use super::line::{Check, Line, Outcome, Ticket, Turn};
use super::refusal::WRONG_PASSWORD;

const NOT_CHECKED: Violation =
    Violation::new(Reason::ServerUnavailable, "the login cannot be checked now");

/// The places that are taken, in all lines of the process.
static PLACES: AtomicU64 = AtomicU64::new(0);

pub struct Checks<W, T> {
    max_runners: u32,
    state: Mutex<State<W, T>>,
}

struct State<W, T> {
    line: Line<W, T>,
    runners: u32,
}

/// Leaves the line when it is dropped.
struct Place<'a, W, T: Clone> {
    checks: &'a Checks<W, T>,
    credentials: Fingerprint,
    ticket: Ticket,
}

impl<W, T: Clone> Checks<W, T> {
    pub fn new(max_runners: u32) -> Self {
        Self { max_runners, state: Mutex::new(State { line: Line::new(), runners: 0 }) }
    }

    /// Waits in line. `start_runner` returns whether it has started one, which then has to call
    /// [`Self::next_turn`] until that returns `None`.
    pub async fn ask(&self, check: Check<W>, start_runner: impl FnOnce() -> bool) -> Outcome<T> {
        let credentials = check.credentials;
        let (ticket, outcome, needs_runner) = {
            let mut state = self.state();
            let (ticket, outcome) = state.line.join(check, Instant::now());
            let needs_runner = state.runners < self.max_runners;
            state.runners += u32::from(needs_runner);
            (ticket, outcome, needs_runner)
        };
        PLACES.fetch_add(1, Ordering::Relaxed);
        let _place = Place { checks: self, credentials, ticket };
        let not_checked = Outcome { verdict: Err(NOT_CHECKED), not_before: None };
        if needs_runner && !start_runner() {
            self.state().runners -= 1;
            return not_checked;
        }
        outcome.await.unwrap_or(not_checked)
    }

    /// Refuses a password that is known to be wrong.
    pub fn refuse_again(&self, source: &Source) -> Outcome<T> {
        let not_before = self.state().line.failures.count(source, Instant::now());
        Outcome { verdict: Err(WRONG_PASSWORD), not_before: Some(not_before) }
    }

    pub fn next_turn(&self) -> Option<Turn<W>> {
        let mut state = self.state();
        let turn = state.line.next_turn(Instant::now());
        state.runners -= u32::from(turn.is_none());
        turn
    }

    pub fn finish(&self, turn: Turn<W>, verdict: Result<T, Violation>, took: Duration) {
        self.state().line.finish(turn, verdict, took / self.max_runners, Instant::now());
    }

    fn state(&self) -> MutexGuard<'_, State<W, T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Outcome<T> {
    pub async fn when_due(self) -> Result<T, Violation> {
        if let Some(due) = self.not_before.filter(|due| *due > Instant::now()) {
            tokio::time::sleep_until(due.into()).await;
        }
        self.verdict
    }
}

impl<W, T: Clone> Drop for Place<'_, W, T> {
    fn drop(&mut self) {
        self.checks.state().line.leave(self.credentials, self.ticket);
        PLACES.fetch_sub(1, Ordering::Relaxed);
    }
}

/// How many logins wait for a hash or for a login service.
pub fn logins_waiting() -> u64 {
    PLACES.load(Ordering::Relaxed)
}

/// Call it before costly work. The connection then looks whether its client has hung up, and if so
/// drops the check.
pub async fn unless_gone() {
    tokio::task::yield_now().await;
}
