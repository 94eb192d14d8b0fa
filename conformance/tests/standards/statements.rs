//! Every statement of both standards is accounted for.

use keelmq_conformance::statement::{Untested, statements};
use keelmq_conformance::suite::cases_for;
use keelmq_conformance::wire::Version;

#[test]
fn the_tables_hold_exactly_the_statements_of_the_standards() {
    let standards = [
        (Version::V5, include_str!("statement_ids/mqtt5.txt")),
        (Version::V311, include_str!("statement_ids/mqtt311.txt")),
    ];
    for (version, ids) in standards {
        let table = statements().iter().filter(|statement| statement.version == version);
        let listed: Vec<_> = table.map(|statement| format!("MQTT-{}", statement.id)).collect();
        assert_eq!(listed, ids.lines().collect::<Vec<_>>(), "MQTT {version}");
    }
}

#[test]
fn a_statement_has_either_cases_or_a_reason_for_none() {
    let wrong: Vec<_> = statements()
        .iter()
        .filter(|statement| match statement.untested {
            None => cases_for(statement).is_empty(),
            Some(Untested::Client(reason) | Untested::Unobservable(reason)) => {
                reason.is_empty() || !cases_for(statement).is_empty()
            }
        })
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn the_manual_gives_the_coverage_of_the_tables() {
    let manual = include_str!("../../../docs/conformance.md");
    for version in [Version::V5, Version::V311] {
        let count = |wanted: fn(Option<Untested>) -> bool| {
            statements().iter().filter(|s| s.version == version && wanted(s.untested)).count()
        };
        let row = format!(
            "| MQTT {version} | {} | {} | {} | {} |",
            count(|_| true),
            count(|untested| untested.is_none()),
            count(|untested| matches!(untested, Some(Untested::Client(_)))),
            count(|untested| matches!(untested, Some(Untested::Unobservable(_)))),
        );
        assert!(manual.contains(&row), "docs/conformance.md lacks {row}");
    }
}
