//! The report for a terminal: each fault in full, the reasons for skipping, then the counts.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::{CaseResult, Outcome, Report, Summary};

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.faults().try_for_each(|case| writeln!(f, "{case}"))?;

        let mut skipped = BTreeMap::<&str, usize>::new();
        self.with_outcome(Outcome::Skipped)
            .for_each(|case| *skipped.entry(&case.detail).or_default() += 1);
        for (reason, count) in &skipped {
            writeln!(f, "Skipped {count}: {reason}")?;
        }
        let untidy = self.cases.iter().filter(|case| !case.cleaned_up).count();
        if untidy > 0 {
            writeln!(
                f,
                "{untidy} of the cases could not remove their sessions or retained messages"
            )?;
        }
        for part in self.parts() {
            let (version, counts) = (part.version, part.statement_counts);
            writeln!(f, "MQTT {version} statements: {counts}, {} not tested", part.untested())?;
        }
        writeln!(
            f,
            "Cases: {} in {:.1} s against {}",
            self.summary,
            self.seconds,
            self.targets.join(", ")
        )
    }
}

impl Display for CaseResult {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} (MQTT {}) {}",
            self.outcome.to_string().to_uppercase(),
            self.version,
            self.name
        )?;
        for statement in &self.statements {
            writeln!(f, "  [MQTT-{}] {}", statement.id, statement.text)?;
        }
        writeln!(f, "  {}", self.detail)?;
        self.exchange.iter().try_for_each(|line| writeln!(f, "    {line}"))
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { passed, failed, lenient, skipped } = self;
        write!(f, "{passed} passed, {failed} failed, {lenient} lenient, {skipped} skipped")
    }
}
