//! Which cases to run.

use super::case::Case;
use crate::statement::Statement;
use crate::wire::Version;

/// Filters, as command-line flags. A case must meet each kind that is given, and any value of it.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Selection {
    /// Only this version of MQTT: 5 or 3.1.1
    #[arg(id = "protocol", long, value_name = "VERSION", value_parser = version)]
    pub version: Option<Version>,
    /// Only these sections of the standard, such as 3.1 or 4.8.2
    #[arg(long = "section", value_name = "SECTION", value_delimiter = ',')]
    pub sections: Vec<String>,
    /// Only these statements, such as MQTT-3.1.2-4
    #[arg(long = "statement", value_name = "ID", value_delimiter = ',')]
    pub statements: Vec<String>,
    /// Only cases whose name contains this
    #[arg(long = "case", value_name = "TEXT")]
    pub names: Vec<String>,
}

fn version(text: &str) -> Result<Version, &'static str> {
    match text {
        "5" | "5.0" => Ok(Version::V5),
        "3.1.1" => Ok(Version::V311),
        _ => Err("the suite covers 5 and 3.1.1"),
    }
}

impl Selection {
    pub fn includes(&self, statement: &Statement) -> bool {
        self.version.is_none_or(|version| version == statement.version)
            && any_or_none(&self.sections, |section| statement.is_in(section))
            && any_or_none(&self.statements, |id| bare(id) == statement.id)
    }

    pub(super) fn includes_case(&self, case: &Case, version: Version) -> bool {
        any_or_none(&self.names, |name| case.name.contains(name))
            && case.statements(version).iter().any(|statement| self.includes(statement))
    }

    /// A section or statement that no standard has. Among others that match, it would go unnoticed.
    pub(super) fn misspelt(&self) -> Option<&String> {
        let all = super::statements();
        let section =
            self.sections.iter().find(|section| !all.iter().any(|known| known.is_in(section)));
        section.or_else(|| {
            self.statements.iter().find(|id| !all.iter().any(|known| known.id == bare(id)))
        })
    }
}

fn bare(id: &str) -> &str {
    id.trim_matches(['[', ']']).trim_start_matches("MQTT-")
}

fn any_or_none(values: &[String], matches: impl Fn(&String) -> bool) -> bool {
    values.is_empty() || values.iter().any(matches)
}
