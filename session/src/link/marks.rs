//! Notices a message that goes round a ring of brokers.
//!
//! A message that crosses a bridge is marked with where it comes from: a hash of that broker's id
//! and of its topic there. No bridge carries a message to a place that it is marked with. The topic
//! is part of the mark, so that a reply which copies the properties of its request still crosses.

use keelmq_protocol::{Properties, Property};
use ring::digest::{SHA256, digest};

const MARK: &str = "keelmq-via";

/// If the topic grows on each round, no mark ever repeats. This limit ends such a loop.
pub(super) const MAX_MARKS: usize = 16;

/// A topic on a broker, whose id is known only if that is a KeelMQ.
pub(super) type Place<'a> = (Option<&'a str>, &'a str);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Loop {
    /// The message has been at one of the two places before.
    Certain,
    /// It has crossed [`MAX_MARKS`] bridges.
    Likely,
}

/// The properties that a message crosses with.
pub(super) fn cross<'a>(
    properties: Properties<'a>,
    from: Place,
    to: Place,
) -> Result<Properties<'a>, Loop> {
    let [from, to] = [from, to].map(|(broker, topic)| Some(hash(&[broker?, topic])));
    let marks = || {
        properties.iter().filter_map(|property| match property {
            Property::User(MARK, mark) => Some(mark),
            _ => None,
        })
    };
    let is_known = |mark| [from.as_deref(), to.as_deref()].contains(&Some(mark));
    if marks().any(is_known) {
        return Err(Loop::Certain);
    }
    if marks().count() >= MAX_MARKS {
        return Err(Loop::Likely);
    }
    let Some(from) = &from else { return Ok(properties) };
    let marked = Properties::build(properties.iter().chain([Property::User(MARK, from)]));
    Ok(marked.unwrap_or(properties))
}

/// Sixteen hex digits that stand for all of `texts`.
pub fn hash(texts: &[&str]) -> String {
    format!("{:016x}", fingerprint(&texts.join("\0")))
}

/// Stands for a text, such as the topic that a dead letter has failed with.
pub fn fingerprint(text: &str) -> u64 {
    digest(&SHA256, text.as_bytes()).as_ref().first_chunk().map_or(0, |it| u64::from_be_bytes(*it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_does_not_return_but_a_reply_with_its_properties_does() {
        let [a, b, c] = ["a", "b", "c"].map(|broker| (Some(broker), "request"));
        let at_c = cross(cross(Properties::default(), a, b).unwrap(), b, c).unwrap();
        assert_eq!(cross(at_c.clone(), c, a), Err(Loop::Certain));
        assert!(cross(at_c, (Some("c"), "reply"), (Some("a"), "reply")).is_ok());
    }

    #[test]
    fn a_loop_that_grows_its_topic_ends() {
        let hop = |properties, hops: usize| {
            cross(properties, (Some("a"), &"x/".repeat(hops)), (None, "elsewhere"))
        };
        let last = (0..MAX_MARKS).try_fold(Properties::default(), hop).unwrap();
        assert_eq!(hop(last, MAX_MARKS), Err(Loop::Likely));
    }
}
