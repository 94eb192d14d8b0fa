//! How a case ends, and the checks that end it early.

use std::fmt::Debug;

use crate::client;

pub(super) type Verdict<T = ()> = Result<T, Stop>;

/// Why a case did not pass.
#[derive(Debug)]
pub(super) enum Stop {
    Failed(String),
    /// The standard frowns on what the broker did, but does not forbid it.
    Lenient(String),
    /// The broker lacks something optional that the case needs.
    Skipped(String),
}

impl From<client::Error> for Stop {
    fn from(error: client::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

pub(super) fn ensure(holds: bool, expected: impl AsRef<str>) -> Verdict {
    if holds { Ok(()) } else { Err(Stop::Failed(format!("expected {}", expected.as_ref()))) }
}

pub(super) fn same<A: PartialEq<B> + Debug, B: Debug>(
    what: &str,
    found: A,
    expected: B,
) -> Verdict {
    ensure(found == expected, format!("{what} to be {expected:?}, but found {found:?}"))
}

pub(super) fn skip_unless(holds: bool, reason: &str) -> Verdict {
    if holds { Ok(()) } else { Err(Stop::Skipped(reason.to_owned())) }
}

pub(super) fn lenient_unless(holds: bool, expected: impl AsRef<str>) -> Verdict {
    if holds { Ok(()) } else { Err(Stop::Lenient(format!("expected {}", expected.as_ref()))) }
}
