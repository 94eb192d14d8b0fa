//! A case: a script, and the statements that it tests in each version.

use futures_util::future::LocalBoxFuture;

use super::Context;
use super::verdict::Verdict;
use crate::statement::Statement;
use crate::wire::Version;

type Script = Box<dyn for<'a> Fn(&'a Context<'a>) -> LocalBoxFuture<'a, Verdict>>;

pub(super) struct Case {
    pub name: String,
    /// It could see other cases' traffic, so it runs after them.
    pub runs_alone: bool,
    pub script: Script,
    v5: String,
    v311: String,
}

impl Case {
    /// `v5` and `v311` list statement ids. The case does not run in a version for which it has none.
    pub fn new(
        name: impl Into<String>,
        v5: &str,
        v311: &str,
        script: impl AsyncFn(&Context) -> Verdict + Copy + 'static,
    ) -> Self {
        let script: Script = Box::new(move |cx| Box::pin(async move { script(cx).await }));
        Self { name: name.into(), runs_alone: false, script, v5: v5.into(), v311: v311.into() }
    }

    pub fn alone(self) -> Self {
        Self { runs_alone: true, ..self }
    }

    pub fn statements(&self, version: Version) -> Vec<&'static Statement> {
        self.ids(version).map(|id| Statement::find(version, id)).collect()
    }

    pub fn cites(&self, statement: &Statement) -> bool {
        self.ids(statement.version).any(|id| id == statement.id)
    }

    fn ids(&self, version: Version) -> impl Iterator<Item = &str> {
        if version == Version::V5 { &self.v5 } else { &self.v311 }.split_whitespace()
    }
}

/// A table of cases, each named after its function: `function: "MQTT 5 ids", "MQTT 3.1.1 ids";`.
macro_rules! cases {
    ($($script:ident: $v5:literal, $v311:literal;)*) => {
        vec![$($crate::suite::case::Case::new(stringify!($script).replace('_', " "), $v5, $v311, $script)),*]
    };
}
pub(super) use cases;
