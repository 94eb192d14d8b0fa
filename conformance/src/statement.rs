//! The numbered statements of both standards, read from the tables in `statements/`.

use std::fmt;
use std::sync::LazyLock;

use serde::Serialize;

use crate::wire::Version;

/// One numbered requirement. The same id means different things in different versions.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Statement {
    pub version: Version,
    /// Such as `3.1.2-4`, which the standard writes `[MQTT-3.1.2-4]`.
    pub id: &'static str,
    /// A paraphrase.
    pub text: &'static str,
    pub untested: Option<Untested>,
}

/// Why no case tests a statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", content = "reason", rename_all = "lowercase")]
pub enum Untested {
    Client(&'static str),
    Unobservable(&'static str),
}

/// Every statement of MQTT 5, then of 3.1.1.
pub fn statements() -> &'static [Statement] {
    static ALL: LazyLock<Vec<Statement>> = LazyLock::new(|| {
        let v5 = parse(Version::V5, include_str!("../statements/mqtt5.txt"));
        v5.chain(parse(Version::V311, include_str!("../statements/mqtt311.txt"))).collect()
    });
    &ALL
}

fn parse(version: Version, table: &'static str) -> impl Iterator<Item = Statement> {
    table.lines().filter(|line| !line.starts_with('#')).map(move |line| {
        let (id, text, untested) = match line.split(" | ").collect::<Vec<_>>()[..] {
            [id, text] => (id, text, None),
            [id, text, "client", why] => (id, text, Some(Untested::Client(why))),
            [id, text, "unobservable", why] => (id, text, Some(Untested::Unobservable(why))),
            _ => panic!("the built-in statement table has a bad line: {line}"),
        };
        Statement { version, id, text, untested }
    })
}

impl Statement {
    /// Whether it is in `section` or below: 3.1 holds 3.1.2-4, but not 3.10.1-1.
    pub fn is_in(&self, section: &str) -> bool {
        self.id.strip_prefix(section).is_some_and(|rest| rest.starts_with(['.', '-']))
    }

    pub(crate) fn find(version: Version, id: &str) -> &'static Self {
        let found = statements()
            .iter()
            .find(|statement| statement.version == version && statement.id == id);
        found.unwrap_or_else(|| {
            panic!("a built-in case cites {id}, which MQTT {version} does not have")
        })
    }
}

impl fmt::Display for Untested {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Client(why) => write!(f, "Binds only clients. {why}"),
            Self::Unobservable(why) => write!(f, "Not observable. {why}"),
        }
    }
}
