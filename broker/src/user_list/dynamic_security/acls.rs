//! A role's ACLs in the order in which the plugin tries them, written as our filters.

use std::collections::{BTreeSet, HashMap};

use keelmq_protocol::intersection;
use keelmq_session::access::rule::{Permission, Rule};

use super::file::{self, Acl, DefaultAccess, File};

/// More would take long to compare, and hardly fit into a role.
const MAX_ACLS: usize = 4000;
/// A bound on the copies that are made of a filter for `$` topics.
const MAX_DOLLAR_LEVELS: usize = 16;
const TYPES: [(&str, Kind); 6] = [
    ("publishClientSend", Kind::Send),
    ("publishClientReceive", Kind::Receive),
    ("subscribeLiteral", Kind::Literal),
    ("subscribePattern", Kind::Pattern),
    ("unsubscribeLiteral", Kind::Unsubscribe),
    ("unsubscribePattern", Kind::Unsubscribe),
];

#[derive(Clone, Default)]
pub struct Acls {
    pub send: Vec<Entry>,
    pub receive: Vec<Entry>,
    pub subscribe: Vec<Entry>,
    /// It refuses a filter with a wildcard, unless an earlier role has allowed that.
    pub refuses_wildcards: bool,
}

#[derive(Clone)]
pub struct Entry {
    /// `%c` and `%u` are whole levels, and stand for names.
    pub filter: String,
    pub allows: bool,
    /// It applies to a subscription with just this filter, and not to narrower ones.
    pub is_literal: bool,
}

/// In the order in which a role's ACLs are tried.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Send,
    Receive,
    Literal,
    Pattern,
    Unsubscribe,
}

/// How the plugin that wrote a file reads its filters.
pub struct Dialect<'a> {
    file: &'a File,
    /// The first levels of the `$` topics that the file knows of. No one filter covers them all.
    dollar_levels: BTreeSet<&'a str>,
}

impl Acls {
    pub fn mentions(&self, placeholder: &str) -> bool {
        let mut entries = self.send.iter().chain(&self.receive).chain(&self.subscribe);
        entries.any(|entry| entry.filter.contains(placeholder))
    }

    pub fn remove_all_with(&mut self, placeholder: &str) {
        for entries in [&mut self.send, &mut self.receive, &mut self.subscribe] {
            entries.retain(|entry| !entry.filter.contains(placeholder));
        }
    }
}

impl<'a> Dialect<'a> {
    pub fn of(file: &'a File) -> Self {
        let topics = file.roles.iter().flat_map(|role| &role.acls).map(|acl| &*acl.topic);
        let levels = topics.map(first_level).filter(|level| {
            level.starts_with('$') && *level != "$share" && !has_name(level) && !is_barred(level)
        });
        Self { file, dollar_levels: levels.chain(["$SYS"]).collect() }
    }

    /// As a role that is tried last.
    pub fn defaults(&self, access: &DefaultAccess) -> Acls {
        let all = |is_allowed: bool| {
            let filters = self.with_dollar_topics("#", true).filter(|_| is_allowed);
            Vec::from_iter(filters.map(|filter| Entry { filter, allows: true, is_literal: false }))
        };
        let mut send = all(access.send);
        send.retain(|entry| entry.filter != "$SYS/#");
        let (receive, subscribe) = (all(access.receive), all(access.subscribe));
        Acls { send, receive, subscribe, refuses_wildcards: false }
    }

    pub fn acls(&self, role: &file::Role, notes: &mut Vec<String>) -> Result<Acls, String> {
        let refuses_wildcards = role.allowwildcardsubs == Some(false);
        if refuses_wildcards {
            notes.push(format!("allowwildcardsubs is left out, {BY_TOPIC}"));
        }
        let mut acls = Acls { refuses_wildcards, ..Acls::default() };
        for (kind, acl) in self.in_order(role, notes)? {
            let entries = match kind {
                Kind::Send => &mut acls.send,
                Kind::Receive => &mut acls.receive,
                Kind::Literal | Kind::Pattern => &mut acls.subscribe,
                Kind::Unsubscribe => {
                    notes.extend((!acl.allow).then(|| "a client may always unsubscribe".into()));
                    continue;
                }
            };
            let Some(filter) = self.filter(kind, acl, notes) else { continue };
            let (allows, is_literal) = (acl.allow, kind == Kind::Literal);
            let entry = |filter| Entry { filter, allows, is_literal };
            // In 2.0, a wildcard at the start of a subscribePattern stands for a `$` level too.
            match kind == Kind::Pattern && !self.file.is_from_2_1 {
                true => entries.extend(self.with_dollar_topics(&filter, allows).map(entry)),
                false => entries.push(entry(filter)),
            }
            if entries.len() > MAX_ACLS * MAX_DOLLAR_LEVELS {
                return Err("its ACLs cover too many kinds of $ topic".into());
            }
        }
        Ok(acls)
    }

    fn in_order<'r>(
        &self,
        role: &'r file::Role,
        notes: &mut Vec<String>,
    ) -> Result<Vec<(Kind, &'r Acl)>, String> {
        if role.acls.len() > MAX_ACLS {
            return Err(format!("it has more than {MAX_ACLS} ACLs"));
        }
        let (mut acls, mut seen) = (Vec::new(), HashMap::new());
        for (index, acl) in role.acls.iter().enumerate() {
            let known = TYPES.iter().find(|(name, _)| name.eq_ignore_ascii_case(&acl.acltype));
            let Some(&(name, kind)) = known else {
                notes
                    .push(format!("acls[{index}] has an unknown acltype, which Mosquitto ignores"));
                continue;
            };
            Rule::new(Permission::Read, &acl.topic, false)
                .map_err(|violation| format!("acls[{index}]: {}", violation.detail))?;
            match seen.insert((name, &acl.topic), (acl.allow, acl.priority)) {
                None => acls.push((kind, acl)),
                Some(earlier) if earlier == (acl.allow, acl.priority) => {}
                Some(_) => return Err(format!("acls[{index}]: an earlier {name} has this topic")),
            }
        }
        acls.sort_by_key(|(kind, acl)| (*kind, self.file.rank(acl.priority)));
        Ok(acls)
    }

    /// `None` if the ACL is left out.
    fn filter(&self, kind: Kind, acl: &Acl, notes: &mut Vec<String>) -> Option<String> {
        let Acl { topic, allow, .. } = acl;
        let is_subscription = matches!(kind, Kind::Literal | Kind::Pattern);
        let shared = shared_part(topic).filter(|_| is_subscription);
        if is_barred(first_level(shared.unwrap_or(topic))) {
            let why = "the admin API replaces $CONTROL, and $tenant belongs to the tenants";
            notes.extend(allow.then(|| format!("{topic:?} is left out: {why}")));
            return None;
        }
        if first_level(topic) == "$share" && !is_subscription {
            return None;
        }
        if shared.is_some() || (kind == Kind::Literal && !allow && topic.contains(['+', '#'])) {
            notes.push(format!("the filter {topic:?} has no rule of its own, {BY_TOPIC}"));
        }
        let has_names = self.file.is_from_2_1 && kind != Kind::Literal;
        let is_text = |level: &str| has_name(level) && !(has_names && matches!(level, "%c" | "%u"));
        if !topic.split('/').any(is_text) {
            return Some(topic.clone());
        }
        // A role has no way to write `%c` as text.
        let wider = Vec::from_iter(topic.split('/').map(|it| if is_text(it) { "+" } else { it }));
        let (wider, why) =
            (wider.join("/"), if self.file.is_from_2_1 { TEXT } else { TEXT_IN_2_0 });
        let outcome = if *allow { "is left out".into() } else { format!("denies {wider:?}") };
        notes.push(format!("{topic:?} {outcome}: {why}"));
        (!allow).then_some(wider)
    }

    /// `filter`, and what it would cover if a wildcard at its start matched a `$` level.
    fn with_dollar_topics(&self, filter: &str, allows: bool) -> impl Iterator<Item = String> {
        let rest = if filter == "#" { Some("/#") } else { filter.strip_prefix('+') };
        let levels = self.dollar_levels.iter().chain((!allows).then_some(&"$share"));
        let limit = if allows { MAX_DOLLAR_LEVELS } else { usize::MAX };
        let copies = levels.take(limit).map_while(move |level| Some(format!("{level}{}", rest?)));
        [filter.to_string()].into_iter().chain(copies)
    }
}

const BY_TOPIC: &str = "as rights are to topics: any subscription gets only what may be read";
const TEXT: &str = "to the plugin this %c or %u is plain text, which a role cannot express";
const TEXT_IN_2_0: &str = "to Mosquitto 2.0, %c and %u are plain text; if 2.1 runs this file, add \
    \"changeIndex\": 0 to it and import it again";

/// The entries that decide on subscriptions, as entries that decide on the topics behind them.
pub fn subscribable(roles: &[&Acls]) -> Vec<Entry> {
    let (mut entries, mut refuses_wildcards) = (Vec::new(), false);
    let mut denials: Vec<&Entry> = Vec::new();
    for role in roles {
        refuses_wildcards |= role.refuses_wildcards;
        for entry in &role.subscribe {
            let (filter, shared) = (&entry.filter, shared_part(&entry.filter));
            let is_one_filter = entry.is_literal && filter.contains(['+', '#']);
            let is_refused = match (entry.allows, shared) {
                // The topics behind such a filter can still be subscribed to one by one.
                (false, _) => is_one_filter || shared.is_some(),
                (true, Some(_)) => denials.iter().any(|it| may_overlap(&it.filter, filter)),
                (true, None) => is_one_filter && denials.iter().any(|it| it.filter == *filter),
            };
            denials.extend((!entry.allows).then_some(entry));
            if !(is_refused || (is_one_filter && refuses_wildcards)) {
                entries.push(Entry { filter: shared.unwrap_or(filter).into(), ..*entry });
            }
        }
    }
    entries
}

/// Whether two filters have a topic in common for some client.
pub fn may_overlap(a: &str, b: &str) -> bool {
    // Most pairs differ in a plain level, and this spares them the allocations.
    let is_open = |level| matches!(level, "+" | "#" | "%c" | "%u");
    if a.split('/').zip(b.split('/')).any(|(a, b)| a != b && !is_open(a) && !is_open(b)) {
        return false;
    }
    let widen = |filter: &str| filter.replace("%c", "+").replace("%u", "+");
    intersection(&widen(a), &widen(b)).is_some()
}

/// The topics that an ACL for shared subscriptions is about.
fn shared_part(filter: &str) -> Option<&str> {
    match filter.strip_prefix("$share/")? {
        "#" => Some("#"),
        rest => rest.split_once('/').map(|(_, topics)| topics).filter(|it| !it.is_empty()),
    }
}

/// Whether topics with this first level mean something else here than they did there.
fn is_barred(level: &str) -> bool {
    level.starts_with("$CONTROL") || level == "$tenant"
}

fn has_name(level: &str) -> bool {
    level.contains("%c") || level.contains("%u")
}

fn first_level(filter: &str) -> &str {
    filter.split('/').next().unwrap_or_default()
}
