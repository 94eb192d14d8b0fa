//! One line of an ACL or a role, and which topics it covers.

use std::cell::RefCell;
use std::fmt;

use keelmq_protocol::{
    Access, Filter, TENANT_PREFIX, Violation, intersection, matches, split_tenant,
};

thread_local! {
    static EXPANSION: RefCell<String> = const { RefCell::new(String::new()) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Read,
    Write,
    ReadWrite,
    Deny,
}

#[derive(Clone)]
pub struct Rule {
    pub permission: Permission,
    /// The levels before the first wildcard or placeholder. Comparing them rules out most topics.
    head: Box<str>,
    /// The other levels, with the slash before them.
    tail: Box<str>,
    has_placeholder: bool,
    has_client_id: bool,
    /// A name could make the first level that of a `$` topic.
    starts_with_name: bool,
    /// The same for the first level within a tenant.
    starts_with_name_in_tenant: bool,
}

/// What `%c` and `%u` stand for.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub client_id: &'a str,
    pub user: Option<&'a str>,
}

impl Rule {
    /// Only in a template do `%c` and `%u` have a meaning.
    pub fn new(permission: Permission, filter: &str, is_template: bool) -> Result<Self, Violation> {
        // Rights are to topics, so `$share/` is no prefix here, and must not be parsed as one.
        Filter::parse(&filter[usize::from(filter.starts_with("$share/"))..])?;
        let has_name = |text: &str| is_template && (text.contains("%c") || text.contains("%u"));
        let has_placeholder = has_name(filter);
        let varies = |c| matches!(c, '+' | '#') || (c == '%' && has_placeholder);
        let end =
            filter.find(varies).map_or(filter.len(), |at| filter[..at].rfind('/').unwrap_or(0));
        // Whether a wildcard stands for a tenant's `$` level depends on all the levels above it. In
        // a denial it does, so that one which names a tenant leaves none of its topics out.
        let is_whole = filter.starts_with(TENANT_PREFIX) && permission != Permission::Deny;
        let (head, tail) = filter.split_at(if is_whole { 0 } else { end });
        Ok(Self {
            permission,
            head: head.into(),
            tail: tail.into(),
            has_placeholder,
            has_client_id: is_template && filter.contains("%c"),
            starts_with_name: filter.split('/').next().is_some_and(has_name),
            starts_with_name_in_tenant: filter.starts_with(TENANT_PREFIX)
                && filter.split('/').nth(2).is_some_and(has_name),
        })
    }

    /// Whether it gives a right to topics that have the user's name in them.
    pub fn grants_by_user(&self) -> bool {
        self.has_placeholder && self.permission != Permission::Deny && self.tail.contains("%u")
    }

    /// Whether it can take these names without being widened by them.
    #[inline]
    pub fn suits(&self, names: Names<'_>) -> bool {
        !self.has_placeholder || names.fit_patterns()
    }

    /// Whether it has a say on this access, as a denial has on both.
    #[inline]
    pub fn concerns(&self, access: Access) -> bool {
        !matches!(
            (self.permission, access),
            (Permission::Read, Access::Write) | (Permission::Write, Access::Read)
        )
    }

    #[inline]
    pub fn covers(&self, topic: &str, names: Names<'_>) -> bool {
        // An empty box points to no memory, and `memcmp` is very slow on such a pointer.
        let rest = if self.head.is_empty() { Some(topic) } else { topic.strip_prefix(&*self.head) };
        let Some(rest) = rest else { return false };
        match &*self.tail {
            "" => rest.is_empty(),
            "/#" => rest.is_empty() || rest.starts_with('/'),
            tail if !self.has_placeholder => matches(tail, rest),
            _ => EXPANSION.with_borrow_mut(|tail| {
                tail.clear();
                self.expand_tail(names, tail).is_some() && matches(tail, rest)
            }),
        }
    }

    /// `None` if it covers nothing for these names.
    pub fn filter(&self, names: Names<'_>) -> Option<String> {
        let mut filter = self.head.to_string();
        self.expand_tail(names, &mut filter).map(|()| filter)
    }

    /// A name cannot widen a right: a client id fills one level, and no name opens a `$` topic.
    /// A denial takes names as they are, so that an odd one does not escape it.
    fn expand_tail(&self, names: Names<'_>, out: &mut String) -> Option<()> {
        let mut rest = &*self.tail;
        while self.has_placeholder
            && let Some(at) = rest.bytes().position(|byte| byte == b'%')
        {
            let (text, len) = match rest.as_bytes().get(at + 1) {
                Some(b'c') => (names.client_id, 2),
                Some(b'u') => (names.user?, 2),
                _ => ("%", 1),
            };
            out.extend([&rest[..at], text]);
            rest = &rest[at + len..];
        }
        out.push_str(rest);
        let is_widened = (self.has_client_id && names.client_id.contains('/'))
            || (self.starts_with_name && out.starts_with('$'))
            || (self.starts_with_name_in_tenant && split_tenant(out).1.starts_with('$'));
        (!is_widened || self.permission == Permission::Deny).then_some(())
    }
}

/// Its filter, as it was written.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.head, self.tail)
    }
}

/// The place of the first of `rules` that lets a subscription to `pattern` receive anything, if the
/// first that covers a topic decides.
pub fn first_to_allow<'a>(
    rules: impl Iterator<Item = &'a Rule>,
    names: Names<'_>,
    pattern: &str,
) -> Option<usize> {
    // Each grant is compared with each of these. Beyond them, only the messages are judged.
    const MAX_DENIALS: usize = 64;
    let mut denied: Vec<String> = Vec::new();
    for (place, rule) in rules.enumerate().filter(|(_, rule)| rule.concerns(Access::Read)) {
        let Some(part) = rule.filter(names).and_then(|it| intersection(&it, pattern)) else {
            continue;
        };
        if rule.permission != Permission::Deny {
            if !denied.iter().any(|it| intersection(it, &part).as_ref() == Some(&part)) {
                return Some(place);
            }
        } else if part == pattern {
            return None;
        } else if denied.len() < MAX_DENIALS {
            denied.push(part);
        }
    }
    None
}

impl Names<'_> {
    /// A wildcard in a name would widen the patterns that it is put into.
    pub fn fit_patterns(self) -> bool {
        let is_plain = |name: &str| !name.bytes().any(|byte| matches!(byte, b'+' | b'#'));
        is_plain(self.client_id) && self.user.is_none_or(is_plain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every sequence of up to three of `levels`.
    fn paths(levels: &[&str]) -> Vec<String> {
        let mut all = Vec::from_iter(levels.iter().map(|level| level.to_string()));
        for shorter in 0..levels.len() * (1 + levels.len()) {
            let stem = all[shorter].clone();
            all.extend(levels.iter().map(|level| format!("{stem}/{level}")));
        }
        all.retain(|path| Filter::parse(path).is_ok());
        all
    }

    #[test]
    fn a_denial_covers_what_its_expanded_filter_matches() {
        let names = Names { client_id: "a/b", user: Some("$u") };
        for template in paths(&["a", "", "+", "#", "%c", "%u", "a%c", "%"]) {
            let rule = Rule::new(Permission::Deny, &template, true).unwrap();
            let filter = template.replace("%c", "a/b").replace("%u", "$u");
            assert_eq!(rule.filter(names).unwrap(), filter);
            for topic in paths(&["a", "aa", "b", "", "$u", "%"]) {
                assert_eq!(
                    rule.covers(&topic, names),
                    matches(&filter, &topic),
                    "{template} {topic}"
                );
            }
        }
    }

    #[test]
    fn an_intersection_matches_what_both_patterns_match() {
        let (patterns, topics) =
            (paths(&["a", "$tenant", "+", "#"]), paths(&["a", "$tenant", "c"]));
        for (a, b) in patterns.iter().flat_map(|a| patterns.iter().map(move |b| (a, b))) {
            let both = intersection(a, b);
            for topic in &topics {
                let found = both.as_ref().is_some_and(|both| matches(both, topic));
                assert_eq!(found, matches(a, topic) && matches(b, topic), "{a} {b} {topic}");
            }
        }
    }
}
