//! The result of a run, as text (`Display`), JSON, JUnit XML or an HTML page.

mod text;

use std::fmt;
use std::time::Duration;

use askama::Template;
use serde::Serialize;

use crate::statement::Statement;
use crate::target::Target;
use crate::wire::Version;

#[derive(Debug, Serialize)]
pub struct Report {
    /// The URLs, without credentials.
    pub targets: Vec<String>,
    pub seconds: f64,
    /// Counts of cases.
    pub summary: Summary,
    pub cases: Vec<CaseResult>,
    /// Every statement that the filters include.
    pub statements: Vec<StatementResult>,
}

/// In rising order of how much it says about a statement that several cases test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// The case needs something optional that the broker lacks.
    Skipped,
    Passed,
    /// The broker did what the standard discourages but does not forbid.
    Lenient,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct CaseResult {
    pub name: String,
    pub version: Version,
    pub statements: Vec<&'static Statement>,
    pub outcome: Outcome,
    /// What was expected and what happened, or why the case was skipped.
    pub detail: String,
    /// The decoded packets of a failed or lenient case.
    pub exchange: Vec<String>,
    /// Whether the case's sessions and retained messages were removed.
    pub cleaned_up: bool,
    pub seconds: f64,
}

#[derive(Debug, Serialize)]
pub struct StatementResult {
    #[serde(flatten)]
    pub statement: &'static Statement,
    /// The worst outcome of its cases, if any ran.
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Summary {
    pub passed: usize,
    pub failed: usize,
    pub lenient: usize,
    pub skipped: usize,
}

#[derive(Template)]
#[template(path = "report.html")]
struct Html<'a> {
    report: &'a Report,
}

#[derive(Template)]
#[template(path = "junit.xml")]
struct Junit<'a> {
    report: &'a Report,
}

impl Report {
    /// `statements` are those that the run selected, whether or not a case tests them.
    pub fn new(
        targets: &[Target],
        statements: impl Iterator<Item = &'static Statement>,
        mut cases: Vec<CaseResult>,
        elapsed: Duration,
    ) -> Self {
        for case in &mut cases {
            std::iter::once(&mut case.detail).chain(&mut case.exchange).for_each(make_printable);
        }
        let judge = |statement| {
            let testing = cases.iter().filter(|case| case.statements.contains(&statement));
            StatementResult { statement, outcome: testing.map(|case| case.outcome).max() }
        };
        Self {
            targets: targets.iter().map(ToString::to_string).collect(),
            seconds: elapsed.as_secs_f64(),
            summary: cases.iter().map(|case| case.outcome).collect(),
            statements: statements.map(judge).collect(),
            cases,
        }
    }

    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("a report has only string keys") + "\n"
    }

    pub fn junit(&self) -> String {
        Junit { report: self }.to_string()
    }

    /// One page that loads nothing and runs no script.
    pub fn html(&self) -> String {
        Html { report: self }.to_string()
    }

    pub fn with_outcome(&self, outcome: Outcome) -> impl Iterator<Item = &CaseResult> {
        self.cases.iter().filter(move |case| case.outcome == outcome)
    }

    fn faults(&self) -> impl Iterator<Item = &CaseResult> {
        self.with_outcome(Outcome::Failed).chain(self.with_outcome(Outcome::Lenient))
    }

    fn parts(&self) -> Vec<Part<'_>> {
        let part = |version| {
            let cases: Vec<_> = self.cases.iter().filter(|case| case.version == version).collect();
            let statements: Vec<_> =
                self.statements.iter().filter(|s| s.statement.version == version).collect();
            Part {
                version,
                case_counts: cases.iter().map(|case| case.outcome).collect(),
                statement_counts: statements
                    .iter()
                    .filter_map(|statement| statement.outcome)
                    .collect(),
                cases,
                statements,
            }
        };
        [Version::V5, Version::V311]
            .map(part)
            .into_iter()
            .filter(|part| !part.cases.is_empty())
            .collect()
    }
}

/// One version's share of a report.
struct Part<'a> {
    version: Version,
    cases: Vec<&'a CaseResult>,
    case_counts: Summary,
    statements: Vec<&'a StatementResult>,
    statement_counts: Summary,
}

impl Part<'_> {
    fn untested(&self) -> usize {
        self.statements.iter().filter(|statement| statement.outcome.is_none()).count()
    }

    fn cases_for(&self, result: &StatementResult) -> Vec<&CaseResult> {
        self.cases
            .iter()
            .copied()
            .filter(|case| case.statements.contains(&result.statement))
            .collect()
    }
}

/// A broker's text must not steer a terminal, and XML has no way to write these characters at all.
fn make_printable(text: &mut String) {
    *text =
        text.replace(|c: char| c.is_control() || matches!(c, '\u{FFFE}' | '\u{FFFF}'), "\u{FFFD}");
}

impl FromIterator<Outcome> for Summary {
    fn from_iter<I: IntoIterator<Item = Outcome>>(outcomes: I) -> Self {
        let mut summary = Self::default();
        for outcome in outcomes {
            *match outcome {
                Outcome::Passed => &mut summary.passed,
                Outcome::Failed => &mut summary.failed,
                Outcome::Lenient => &mut summary.lenient,
                Outcome::Skipped => &mut summary.skipped,
            } += 1;
        }
        summary
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::Lenient => "lenient",
            Self::Skipped => "skipped",
        })
    }
}
