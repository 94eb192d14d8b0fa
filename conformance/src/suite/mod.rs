//! The conformance suite for MQTT 5 and 3.1.1.
//!
//! ```no_run
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let report = keelmq_conformance::suite::Suite::new(vec!["mqtt://127.0.0.1:1883".parse()?]).run().await?;
//! assert_eq!(report.summary.failed, 0, "{report}");
//! # Ok(()) }
//! ```

mod case;
mod cases;
mod context;
mod limits;
mod peer;
mod preflight;
mod probe;
mod selection;
mod tamper;
mod verdict;
mod violation;

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use tokio::time::timeout;

pub use selection::Selection;

use crate::report::{CaseResult, Outcome, Report};
use crate::statement::{Statement, statements};
use crate::target::Target;
use crate::wire::Version;
use case::Case;
use context::Context;
use limits::Limits;
use peer::Peer;
use probe::Probe;
use verdict::Stop;

/// What a case may spend on timers of its own, such as keep alives and expiry.
const CASE_TIMERS: Duration = Duration::from_secs(20);

/// The settings of a run.
#[derive(Clone, Debug)]
pub struct Suite {
    /// One broker, or nodes of one cluster. The first one's credentials serve for all.
    pub targets: Vec<Target>,
    pub selection: Selection,
    /// The topic below which the cases work.
    pub prefix: String,
    /// How long to wait for something that must happen.
    pub timeout: Duration,
    /// How many cases run at once.
    pub jobs: usize,
    /// Whether a lenient result counts as a failure.
    pub strict: bool,
}

/// Why there is no report.
#[derive(Debug, thiserror::Error)]
pub enum CannotRun {
    #[error("no broker URL was given")]
    NoTarget,
    #[error("the topic prefix {0:?} must be 1 to 200 bytes, without wildcards or a leading $")]
    Prefix(String),
    #[error("neither standard has a section or statement {0:?}; --list shows them")]
    Misspelt(String),
    #[error("no case matches the filters; --list shows what is tested")]
    NothingSelected,
    #[error("{0}")]
    Unreachable(String),
    #[error("{target} does not let the suite in: {cause}")]
    Refused { target: String, cause: String },
    #[error(
        "a message below {prefix}/ did not come back: {cause}; allow those topics, or choose --prefix"
    )]
    NoAccess { prefix: String, cause: String },
}

impl Suite {
    /// Every case, with the default settings.
    pub fn new(targets: Vec<Target>) -> Self {
        Self {
            targets,
            selection: Selection::default(),
            prefix: "conformance".into(),
            timeout: Duration::from_secs(5),
            jobs: 32,
            strict: false,
        }
    }

    pub async fn run(&self) -> Result<Report, CannotRun> {
        self.run_with_progress(|_, _| {}).await
    }

    /// Calls `progress` with each result and the number of cases in the run.
    pub async fn run_with_progress(
        &self,
        mut progress: impl FnMut(&CaseResult, usize),
    ) -> Result<Report, CannotRun> {
        let (start, cases) = (Instant::now(), cases::all());
        let plan = self.plan(&cases)?;
        let mut versions: Vec<Version> = plan.iter().map(|(_, version)| *version).collect();
        versions.dedup();
        let probe = &probe::probe(self, &versions).await?;

        let mut results = Vec::new();
        for (alone, jobs) in [(false, self.jobs.max(1)), (true, 1)] {
            let batch = plan.iter().enumerate().filter(|(_, (case, _))| case.runs_alone == alone);
            let mut running = stream::iter(batch)
                .map(async |(number, (case, version))| {
                    (number, self.run_case(case, *version, number, probe).await)
                })
                .buffer_unordered(jobs);
            while let Some((number, result)) = running.next().await {
                progress(&result, plan.len());
                results.push((number, result));
            }
        }
        results.sort_by_key(|(number, _)| *number);
        Ok(Report::new(
            &self.targets,
            statements().iter().filter(|statement| self.selection.includes(statement)),
            results.into_iter().map(|(_, result)| result).collect(),
            start.elapsed(),
        ))
    }

    fn plan<'a>(&self, cases: &'a [Case]) -> Result<Vec<(&'a Case, Version)>, CannotRun> {
        if self.targets.is_empty() {
            return Err(CannotRun::NoTarget);
        }
        let prefix = &self.prefix;
        if !(1..=200).contains(&prefix.len())
            || prefix.contains(['+', '#', '\0'])
            || prefix.starts_with('$')
        {
            return Err(CannotRun::Prefix(prefix.clone()));
        }
        if let Some(name) = self.selection.misspelt() {
            return Err(CannotRun::Misspelt(name.clone()));
        }
        let all = [Version::V5, Version::V311]
            .into_iter()
            .flat_map(|v| cases.iter().map(move |case| (case, v)));
        let plan: Vec<_> =
            all.filter(|(case, version)| self.selection.includes_case(case, *version)).collect();
        if plan.is_empty() { Err(CannotRun::NothingSelected) } else { Ok(plan) }
    }

    async fn run_case(
        &self,
        case: &Case,
        version: Version,
        number: usize,
        probe: &Probe,
    ) -> CaseResult {
        let (start, cx) = (Instant::now(), Context::new(self, &probe.limits, version, number));
        let allowed = CASE_TIMERS.saturating_add(self.timeout.saturating_mul(2));
        let verdict = match probe.refused.iter().find(|(refused, _)| *refused == version) {
            Some((_, cause)) => {
                Err(Stop::Skipped(format!("the broker does not take MQTT {version}: {cause}")))
            }
            None => timeout(allowed, (case.script)(&cx)).await.unwrap_or_else(|_| {
                Err(Stop::Failed(format!("expected the case to end within {allowed:?}")))
            }),
        };
        let (outcome, detail) = match verdict {
            Ok(()) => (Outcome::Passed, String::new()),
            Err(Stop::Lenient(detail)) if !self.strict => (Outcome::Lenient, detail),
            Err(Stop::Failed(detail) | Stop::Lenient(detail)) => (Outcome::Failed, detail),
            Err(Stop::Skipped(detail)) => (Outcome::Skipped, detail),
        };
        let is_fault = matches!(outcome, Outcome::Failed | Outcome::Lenient);
        CaseResult {
            name: case.name.clone(),
            version,
            statements: case.statements(version),
            outcome,
            detail,
            exchange: if is_fault { cx.transcript.lines() } else { Vec::new() },
            cleaned_up: matches!(
                timeout(self.timeout.saturating_mul(2), cx.clean_up()).await,
                Ok(Ok(()))
            ),
            seconds: start.elapsed().as_secs_f64(),
        }
    }
}

/// The names of the cases that test `statement`.
pub fn cases_for(statement: &Statement) -> Vec<String> {
    let tests = |case: &Case| case.cites(statement);
    cases::all().into_iter().filter(tests).map(|case| case.name).collect()
}

/// Ten letters and digits, so that cases, and runs that share a broker, never meet.
fn unique_name() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(10).collect()
}
