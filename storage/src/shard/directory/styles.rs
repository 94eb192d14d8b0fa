//! Counts the styles of the users' hashes, so that a login can make up one for a name that has none.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const MAX_STYLES: usize = 16;

/// No cost parameter of a hash has this many digits.
const MIN_SECRET_LEN: usize = 11;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Styles(BTreeMap<Box<str>, u64>);

impl Styles {
    pub(crate) fn count(&mut self, hash: &str, sign: i64) {
        let style = style_of(hash);
        let count = self.0.remove(&style).unwrap_or(0).saturating_add_signed(sign);
        if count > 0 && self.0.len() < MAX_STYLES {
            self.0.insert(style, count);
        }
    }

    pub(crate) fn samples(&self) -> Box<[Box<str>]> {
        self.0.keys().cloned().collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The same hash with zeros for its salt and its keys. It takes as long, and no password has it.
fn style_of(hash: &str) -> Box<str> {
    let is_digit = |it: char| it.is_ascii_alphanumeric() || matches!(it, '+' | '/');
    let blank = |part: &str| {
        let field = part.trim_end_matches(['$', ':', '=']);
        let is_secret = field.len() >= MIN_SECRET_LEN && field.chars().all(is_digit);
        if is_secret { part.replace(is_digit, "A") } else { part.into() }
    };
    hash.split_inclusive(['$', ':']).map(blank).collect()
}
