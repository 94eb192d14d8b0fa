//! Turns ACLs of which the first match decides into a role, in which a denial always wins.

use std::collections::BTreeSet;

use keelmq_protocol::intersection;
use keelmq_storage::directory::Role;

use super::acls::{Acls, Entry, may_overlap, subscribable};

const MAX_RULES: usize = 1000;
const MAX_ROLE_BYTES: usize = 64 << 10;

/// What a client may do that has certain roles in a certain order.
pub struct Rights {
    pub role: Role,
    /// Where `role` is narrower than the ACLs.
    pub notes: Vec<String>,
    /// Whether it only adds its own rights to those of other such roles, in any order.
    pub is_independent: bool,
}

/// The comparisons of filters that a file may still take. They grow with the square of a client's
/// ACLs, and a small file must not keep a broker busy for hours.
pub struct Effort(usize);

/// The topics of `filter`, without those of the exceptions.
struct Grant {
    filter: String,
    exceptions: Vec<String>,
}

impl Rights {
    /// `roles` are in the order in which the plugin tries them.
    pub fn of(roles: &[&Acls], effort: &mut Effort) -> Result<Self, String> {
        let subscriptions = roles.iter().flat_map(|role| &role.subscribe);
        let denials = subscriptions.clone().filter(|entry| !entry.allows).count();
        effort.spend(subscriptions.count() * denials)?;
        let publish = grants(roles.iter().flat_map(|role| &role.send), effort)?;
        let receive = grants(roles.iter().flat_map(|role| &role.receive), effort)?;
        let subscribe = grants(subscribable(roles).iter(), effort)?;
        let mut notes = Vec::new();
        let read = readable(&subscribe, &receive, &mut notes, effort)?;

        let exceptions = publish.iter().chain(&read).flat_map(|grant| &grant.exceptions);
        let role = Role {
            tenant: None,
            publish: widest(publish.iter().map(|grant| &grant.filter), effort)?,
            subscribe: widest(read.iter().map(|grant| &grant.filter), effort)?,
            deny: widest(exceptions, effort)?,
        };
        check_size(&role)?;
        notes.extend(losses(&role.deny, &publish, "publishing to", effort)?);
        notes.extend(losses(&role.deny, &read, "reading", effort)?);

        effort.spend(subscribe.len() * read.len())?;
        let only_allows = |role: &&Acls| {
            let mut entries = role.send.iter().chain(&role.receive).chain(&role.subscribe);
            !role.refuses_wildcards && entries.all(|entry| entry.allows)
        };
        let is_independent = roles.iter().all(only_allows)
            && subscribe.iter().all(|it| is_among(&it.filter, &role.subscribe));
        Ok(Self { role, notes, is_independent })
    }
}

impl Effort {
    pub fn for_file(bytes: usize) -> Self {
        Self(bytes.saturating_mul(20).saturating_add(50_000_000))
    }

    pub fn spend(&mut self, comparisons: usize) -> Result<(), String> {
        let cause = "too many ACLs must be compared with each other; import the file in parts";
        self.0 = self.0.checked_sub(comparisons).ok_or(cause)?;
        Ok(())
    }
}

impl Grant {
    /// `None` if the denials leave nothing of it.
    fn new<'a>(filter: &str, denials: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut exceptions = Vec::new();
        for denial in denials.filter(|denial| may_overlap(denial, filter)) {
            // `a/%c` and `a/b` overlap for one client, and no filter says just that.
            match intersection(denial, filter).unwrap_or_else(|| denial.into()) {
                part if part == filter => return None,
                part => exceptions.push(part),
            }
        }
        Some(Self { filter: filter.into(), exceptions })
    }
}

/// The one role that gives what all of these give together.
pub fn sum<'a>(
    roles: impl Iterator<Item = &'a Role> + Clone,
    effort: &mut Effort,
) -> Result<Role, String> {
    Ok(Role {
        tenant: None,
        publish: widest(roles.clone().flat_map(|role| &role.publish), effort)?,
        subscribe: widest(roles.clone().flat_map(|role| &role.subscribe), effort)?,
        deny: widest(roles.flat_map(|role| &role.deny), effort)?,
    })
}

fn grants<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    effort: &mut Effort,
) -> Result<Vec<Grant>, String> {
    let (mut grants, mut decided, mut denials) = (Vec::new(), Vec::new(), Vec::new());
    for Entry { filter, allows, .. } in entries {
        // The two match the same topics, and a denial of one must cancel a grant of the other.
        let filter = if filter == "+/#" { "#" } else { filter };
        effort.spend(decided.len())?;
        if is_among(filter, &decided) {
            continue;
        }
        decided.push(filter);
        match allows {
            true => grants.extend(Grant::new(filter, denials.iter().copied())),
            false => denials.push(filter),
        }
        effort.spend(KEPT * grants.last().map_or(0, |it: &Grant| it.exceptions.len()))?;
    }
    Ok(grants)
}

/// The effort that counts for a filter that is kept, which bounds the memory too.
const KEPT: usize = 50;

/// To read a topic, a client must be allowed both to subscribe to it and to receive it.
fn readable(
    subscribe: &[Grant],
    receive: &[Grant],
    notes: &mut Vec<String>,
    effort: &mut Effort,
) -> Result<Vec<Grant>, String> {
    effort.spend(subscribe.len() * receive.len())?;
    let (mut read, mut unsure) = (Vec::new(), Vec::new());
    let pairs = subscribe.iter().flat_map(|a| receive.iter().map(move |b| (a, b)));
    for (a, b) in pairs.filter(|(a, b)| may_overlap(&a.filter, &b.filter)) {
        effort.spend(KEPT * (1 + a.exceptions.len() + b.exceptions.len()))?;
        let Some(filter) = intersection(&a.filter, &b.filter) else {
            unsure.push((&a.filter, &b.filter));
            continue;
        };
        effort.spend(a.exceptions.len() * b.exceptions.len())?;
        let was_delivered = |it: &&String| may_overlap(it, &filter) && !is_among(it, &b.exceptions);
        notes.extend(a.exceptions.iter().filter(was_delivered).map(|denial| {
            format!("{denial:?} may not be subscribed to, so a wider filter no longer reads it")
        }));
        let exceptions = a.exceptions.iter().chain(&b.exceptions);
        read.extend(Grant::new(&filter, exceptions.map(String::as_str)));
    }
    effort.spend(unsure.len() * read.len())?;
    let filters = Vec::from_iter(read.iter().map(|grant| &grant.filter));
    for (a, b) in
        unsure.into_iter().filter(|(a, b)| !is_among(a, &filters) && !is_among(b, &filters))
    {
        notes.push(format!("subscribing to {a:?} and receiving {b:?} give no right together"));
    }
    Ok(read)
}

/// A note for each part of a grant that a denial takes, though the plugin allowed it.
fn losses(
    denials: &[String],
    grants: &[Grant],
    action: &str,
    effort: &mut Effort,
) -> Result<Vec<String>, String> {
    let mut notes = Vec::new();
    for Grant { filter, exceptions } in grants {
        effort.spend(denials.len())?;
        for denial in denials.iter().filter(|denial| may_overlap(denial, filter)) {
            effort.spend(KEPT + exceptions.len())?;
            let part = intersection(denial, filter);
            if !is_among(part.as_ref().unwrap_or(denial), exceptions) {
                notes.push(format!(
                    "the denial of {denial:?} also stops {action} {:?}, as a denial covers both \
                     directions and goes before every grant",
                    part.as_ref().unwrap_or(filter)
                ));
            }
        }
    }
    Ok(notes)
}

/// Sorted, and without those that another one covers.
fn widest<'a>(
    filters: impl Iterator<Item = &'a String>,
    effort: &mut Effort,
) -> Result<Vec<String>, String> {
    let all = BTreeSet::from_iter(filters);
    let wide = Vec::from_iter(all.iter().filter(|filter| filter.contains(['+', '#'])));
    effort.spend(all.len() * wide.len())?;
    let is_needed = |filter: &&&String| !wide.iter().any(|it| it != filter && covers(it, filter));
    Ok(all.iter().filter(is_needed).map(|filter| filter.to_string()).collect())
}

fn is_among(filter: &str, others: &[impl AsRef<str>]) -> bool {
    others.iter().any(|other| covers(other.as_ref(), filter))
}

/// Whether `wide` has all topics of `narrow`, for every client.
fn covers(wide: &str, narrow: &str) -> bool {
    may_overlap(wide, narrow) && intersection(wide, narrow).is_some_and(|both| both == narrow)
}

fn check_size(role: &Role) -> Result<(), String> {
    let rules = role.publish.iter().chain(&role.subscribe).chain(&role.deny);
    let (count, bytes) = (rules.clone().count(), rules.map(String::len).sum::<usize>());
    if count > MAX_RULES || bytes > MAX_ROLE_BYTES {
        return Err(format!(
            "its rights take {count} rules with {bytes} bytes, and a role holds {MAX_RULES} rules \
             with {MAX_ROLE_BYTES} bytes"
        ));
    }
    Ok(())
}
