//! Topic names, topic filters, and which match which.

mod tenant;
mod tree;

use std::fmt;

pub use tenant::{Namespace, TENANT_GROUP_PREFIX, TENANT_PREFIX, split_tenant, split_tenant_group};
pub use tree::TopicTree;

use crate::wire::{CONTAINS_NUL, MAX_FIELD_LEN, utf8};
use crate::{Reason, Violation, has_disallowed_character};

pub(crate) const SHARE_PREFIX: &str = "$share/";

/// What a client does with a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// Begins the topic `$delayed/SECONDS/TOPIC`.
pub const DELAY_PREFIX: &str = "$delayed/";

/// Begins the filter `$replay/FROM/FILTER`.
pub const REPLAY_PREFIX: &str = "$replay/";

/// A valid topic filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filter<'a> {
    /// The `GROUP` of `$share/GROUP/PATTERN`.
    pub group: Option<&'a str>,
    /// What topics are matched against.
    pub pattern: &'a str,
}

impl<'a> Filter<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Violation> {
        let invalid = |detail| Err(Violation::new(Reason::TopicFilterInvalid, detail));
        if text.len() > MAX_FIELD_LEN {
            return invalid("the topic filter is longer than 65,535 bytes"); // [MQTT-4.7.3-3]
        }
        if text.contains('\0') {
            return Err(CONTAINS_NUL); // [MQTT-4.7.3-2]
        }
        let (group, pattern) =
            match text.strip_prefix(SHARE_PREFIX).map(|rest| rest.split_once('/')) {
                None => (None, text),
                Some(Some((group, pattern))) if !group.is_empty() && !has_wildcard(group) => {
                    (Some(group), pattern)
                }
                // [MQTT-4.8.2-1], [MQTT-4.8.2-2]
                Some(_) => {
                    return invalid(
                        "a shared subscription is $share/GROUP/FILTER, with no wildcard in GROUP",
                    );
                }
            };
        if pattern.is_empty() {
            return invalid("the topic filter is empty"); // [MQTT-4.7.3-1]
        }
        let mut levels = pattern.split('/').peekable();
        while let Some(level) = levels.next() {
            match level {
                "#" if levels.peek().is_some() => return invalid("# is not the last level"), // [MQTT-4.7.1-1]
                "#" | "+" => {}
                _ if has_wildcard(level) => return invalid("a wildcard is not a whole level"), // [MQTT-4.7.1-2]
                _ => {}
            }
        }
        Ok(Self { group, pattern })
    }
}

impl fmt::Display for Filter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group {
            Some(group) => write!(f, "{SHARE_PREFIX}{group}/{}", self.pattern),
            None => f.write_str(self.pattern),
        }
    }
}

/// Whether a valid [`Filter::pattern`] matches a topic name.
pub fn matches(pattern: &str, topic: &str) -> bool {
    // A wildcard is always a whole level, so there is no need to split either into levels.
    let (pattern, mut rest) = (pattern.as_bytes(), topic.as_bytes());
    for (at, &byte) in pattern.iter().enumerate() {
        rest = match (byte, rest) {
            (b'#' | b'+', _) if is_hidden(topic.as_bytes(), rest) => return false,
            (b'#', _) => return true,
            (b'+', _) => &rest[rest.iter().position(|&it| it == b'/').unwrap_or(rest.len())..],
            (_, [first, rest @ ..]) if *first == byte => rest,
            _ => return rest.is_empty() && pattern[at..] == *b"/#",
        };
    }
    rest.is_empty()
}

/// Whether no wildcard stands for the first of these last `levels` of a topic. That goes for a first
/// level that starts with `$` [MQTT-4.7.2-1], and so for a tenant's first level too.
#[inline]
fn is_hidden(topic: &[u8], levels: &[u8]) -> bool {
    levels.starts_with(b"$") && {
        let above = &topic[..topic.len() - levels.len()];
        above.is_empty() || tenant::is_namespace(above)
    }
}

/// The pattern for the topics that both patterns match, if there are any.
pub fn intersection(a: &str, b: &str) -> Option<String> {
    let hides = |a: &str, b: &str| a.starts_with(['+', '#']) && b.starts_with('$');
    let local = |pattern| Some(split_tenant(pattern)).and_then(|(tenant, it)| tenant.and(Some(it)));
    let locals = local(a).zip(local(b));
    if [(a, b)].into_iter().chain(locals).any(|(a, b)| hides(a, b) || hides(b, a)) {
        return None; // MQTT-4.7.2-1
    }
    let (mut a, mut b, mut levels) = (a.split('/'), b.split('/'), Vec::new());
    loop {
        match (a.next(), b.next()) {
            (None, None) => {}
            (Some("#"), other) => levels.extend(other.into_iter().chain(b)),
            (other, Some("#")) => levels.extend(other.into_iter().chain(a)),
            (Some(left), Some(right)) if left == right || left == "+" || right == "+" => {
                levels.push(if left == "+" { right } else { left });
                continue;
            }
            _ => return None,
        }
        return Some(levels.join("/"));
    }
}

/// The number of levels in a topic name or pattern.
#[inline]
pub fn depth(topic: &str) -> usize {
    1 + topic.bytes().filter(|&byte| byte == b'/').count()
}

/// Checks that messages can be published to `topic`.
pub fn validate_topic(topic: &str) -> Result<(), Violation> {
    match topic.len() {
        0 => Err(Violation::new(Reason::TopicNameInvalid, "the topic is empty")), // [MQTT-4.7.3-1]
        1..=MAX_FIELD_LEN => decode_topic(topic.as_bytes()).and_then(check_topic_text),
        _ => Err(Violation::new(Reason::TopicNameInvalid, "the topic is longer than 65,535 bytes")), // [MQTT-4.7.3-3]
    }
}

/// Checks that no subscriber will hang up on a topic. Decoding leaves this to the server, which can
/// then refuse the message and keep the connection.
#[inline]
pub fn check_topic_text(topic: &str) -> Result<(), Violation> {
    if has_disallowed_character(topic) {
        let detail = "the topic contains a control character or a Unicode non-character";
        return Err(Violation::new(Reason::TopicNameInvalid, detail));
    }
    Ok(())
}

/// Validates the topic of a PUBLISH, which may be empty.
#[inline]
pub(crate) fn decode_topic(bytes: &[u8]) -> Result<&str, Violation> {
    let topic = utf8(bytes)?;
    if !has_nul_or_wildcard(bytes) {
        return Ok(topic);
    }
    if bytes.contains(&0) {
        return Err(CONTAINS_NUL); // [MQTT-4.7.3-2]
    }
    Err(Violation::new(Reason::TopicNameInvalid, "the topic contains a wildcard")) // [MQTT-3.3.2-2]
}

/// Looks at eight bytes at a time: most topics are too short for a vectorised loop to start.
#[inline]
fn has_nul_or_wildcard(bytes: &[u8]) -> bool {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let has_zero = |word: u64| word.wrapping_sub(ONES) & !word & (ONES * 0x80) != 0;
    let offends = |chunk: &[u8; 8]| {
        let word = u64::from_ne_bytes(*chunk);
        // `#` and `+` differ only in the bit 0x08.
        has_zero(word) | has_zero((word | (ONES * 0x08)) ^ (ONES * u64::from(b'+')))
    };
    match bytes.last_chunk() {
        Some(last) => offends(last) || bytes.as_chunks().0.iter().any(offends),
        None => bytes.iter().any(|byte| matches!(byte, 0 | b'+' | b'#')),
    }
}

pub(crate) fn has_wildcard(text: &str) -> bool {
    text.bytes().any(|byte| matches!(byte, b'+' | b'#'))
}

fn levels(topic: &str) -> impl Iterator<Item = &[u8]> {
    topic.as_bytes().split(|&byte| byte == b'/')
}
