//! Mosquitto's ACL file.

use std::sync::Arc;

use foldhash::HashMap;

use super::lines::{self, BadLine};
use super::rule::{Permission, Rule};

/// In each list the denials come first.
#[derive(Default)]
pub struct Acl {
    anonymous: Arc<[Rule]>,
    users: HashMap<Box<str>, Arc<[Rule]>>,
    pub patterns: Arc<[Rule]>,
    none: Arc<[Rule]>,
}

impl Acl {
    pub fn parse(bytes: &[u8]) -> Result<Self, BadLine> {
        let mut blocks: HashMap<Option<Box<str>>, Vec<Rule>> = HashMap::default();
        let (mut user, mut patterns) = (None, Vec::new());
        lines::each(bytes, |line| {
            match first_word(line) {
                ("user", "") => return Err("\"user\" needs a name".into()),
                ("user", name) => user = Some(name.into()),
                ("topic", rest) => blocks.entry(user.clone()).or_default().push(rule(rest, false)?),
                ("pattern", rest) => patterns.push(rule(rest, true)?),
                // The line is not quoted: this may be the password file, named by mistake.
                _ => return Err("a line starts with \"user\", \"topic\" or \"pattern\"".into()),
            }
            Ok(())
        })?;
        let mut acl = Self { patterns: denials_first(patterns), ..Self::default() };
        for (user, rules) in blocks {
            match user {
                Some(user) => _ = acl.users.insert(user, denials_first(rules)),
                None => acl.anonymous = denials_first(rules),
            }
        }
        Ok(acl)
    }

    /// The `topic` lines of a user, or those of anonymous clients.
    pub fn block(&self, user: Option<&str>) -> &Arc<[Rule]> {
        user.map_or(&self.anonymous, |user| self.users.get(user).unwrap_or(&self.none))
    }
}

fn rule(text: &str, is_template: bool) -> Result<Rule, String> {
    let (permission, filter) = match first_word(text) {
        ("", _) => return Err("the topic filter is missing".into()),
        (filter, "") => (Permission::ReadWrite, filter),
        ("read", filter) => (Permission::Read, filter),
        ("write", filter) => (Permission::Write, filter),
        ("readwrite", filter) => (Permission::ReadWrite, filter),
        ("deny", filter) => (Permission::Deny, filter),
        (word, _) => {
            return Err(format!(
                "{word:?} is not read, write, readwrite or deny; a filter with a space needs one \
                 of these before it"
            ));
        }
    };
    let rule = Rule::new(permission, filter, is_template);
    rule.map_err(|violation| format!("{filter:?}: {}", violation.detail))
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (word, rest.trim_ascii_start())
}

fn denials_first(mut rules: Vec<Rule>) -> Arc<[Rule]> {
    rules.sort_by_key(|rule| rule.permission != Permission::Deny);
    rules.into()
}
