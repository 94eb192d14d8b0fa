//! `mount_point`, which becomes a listener's `tenant`.

use keelmq_protocol::TENANT_PREFIX;
use toml::{Table, Value};

use super::directive::Directive;
use super::draft::{DisableReason, Keys, Notes};
use super::error::Error;

/// It leaves room for a number within the 64 bytes of a tenant's name.
const MAX_STEM_LEN: usize = 56;

#[derive(Clone, PartialEq)]
pub struct Mount {
    /// Mosquitto puts it before each topic as it is, with no slash in between.
    pub prefix: String,
    pub tenant: String,
}

/// Those of all listeners, each prefix once.
pub struct Mounts(Vec<Mount>);

impl Mounts {
    pub fn of<'a>(lines: impl Iterator<Item = &'a Directive>) -> Result<Self, Error> {
        let mut mounts = Vec::<Mount>::new();
        for line in lines {
            let prefix = line.text()?;
            if prefix.contains(['+', '#']) {
                return Err(line.error("must not have a wildcard"));
            }
            if mounts.iter().any(|it| it.prefix == prefix) {
                continue;
            }
            let stem = tenant_name(prefix);
            let (mut tenant, mut number) = (stem.clone(), mounts.len());
            while mounts.iter().any(|it| it.tenant == tenant) {
                number += 1;
                tenant = format!("{stem}-{number}");
            }
            mounts.push(Mount { prefix: prefix.into(), tenant });
        }
        Ok(Self(mounts))
    }

    /// `line` is one of those that it was made of.
    pub fn get(&self, line: &Directive) -> Option<&Mount> {
        self.0.iter().find(|it| line.text().is_ok_and(|prefix| it.prefix == prefix))
    }

    /// Returns a reason to disable the listener, if no tenant can stand for its mount point.
    pub fn check(&self, own: &Mount, line: &Directive, notes: &mut Notes) -> Option<DisableReason> {
        let why = if own.prefix.starts_with('$') {
            "a tenant cannot hold the broker's own $ topics; use an ACL instead"
        } else if self.0.iter().any(|other| other != own && own.overlaps(other)) {
            "it shares topics with another mount point, and tenants share none; decide whether \
             that will do"
        } else {
            return None;
        };
        Some(notes.disable(line, why))
    }
}

impl Mount {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.prefix.starts_with(&other.prefix) || other.prefix.starts_with(&self.prefix)
    }

    /// What `keelmq import --data` takes the mount point of a tenant to be.
    pub fn usual(tenant: &str) -> Self {
        Self { prefix: format!("{tenant}/"), tenant: tenant.into() }
    }

    pub fn note(&self, line: &Directive, notes: &mut Notes) {
        let Self { prefix, tenant } = self;
        let mut how = format!(
            "its clients are the tenant {tenant}, with client ids of their own; other clients reach \
             {prefix:?} as \"{}\", and only by a rule that names it",
            self.namespace()
        );
        if *self != Self::usual(tenant) {
            how += &format!("; add `{}` to `keelmq import --data`", self.flag());
        }
        notes.differs(line, &how);
    }

    /// Mosquitto's ACL sees topics with the prefix, so the tenant needs a file of its own.
    pub fn name_acl_file(
        &self,
        line: &Directive,
        listener: &mut Keys,
        notes: &mut Notes,
    ) -> Result<(), Error> {
        let old = line.path()?;
        let new = format!("{old}.{}", self.tenant);
        let [from, to] = [&old, &new].map(|path| Notes::shell_word(path));
        let how = format!(
            "a tenant's rules have no mount point in them, so the broker starts only after `keelmq \
             import --acl {from} {} > {to}`",
            self.flag()
        );
        notes.differs(line, &how);
        listener.set("auth.acl_file", new);
        Ok(())
    }

    /// Points a bridge's topic at the tenant, if all of it is under the mount point.
    pub fn redirect(&self, topic: &mut Table, line: &Directive, notes: &mut Notes) {
        let [local, filter, remote] = ["local_prefix", "filter", "remote_prefix"]
            .map(|key| topic.get(key).and_then(Value::as_str).unwrap_or_default().to_string());
        let (whole, namespace) = (format!("{local}{filter}"), self.namespace());
        if whole.len() <= self.prefix.len() || !whole.starts_with(&self.prefix) {
            if self.is_reached_by(&whole) {
                let how = format!(
                    "it no longer covers {:?}; for that, add a topic with local_prefix = \
                     \"{namespace}\"",
                    self.prefix
                );
                notes.differs(line, &how);
            }
            return;
        }
        // What the filter has of the mount point moves into the upstream's prefix.
        let (moved, filter) = filter.split_at(self.prefix.len().saturating_sub(local.len()));
        let local = format!("{namespace}{}", local.get(self.prefix.len()..).unwrap_or_default());
        topic.insert("local_prefix".into(), local.into());
        topic.insert("filter".into(), filter.into());
        topic.insert("remote_prefix".into(), format!("{remote}{moved}").into());
        notes.differs(line, &format!("it now joins the upstream to the tenant {}", self.tenant));
    }

    /// Whether a wildcard of `filter` lets it match topics under the mount point.
    fn is_reached_by(&self, filter: &str) -> bool {
        let (mut levels, mut own) = (filter.split('/'), self.prefix.split('/').peekable());
        while let Some(own_level) = own.next() {
            match levels.next() {
                Some("#") => return true,
                Some("+") => {}
                Some(level) if level == own_level && own.peek().is_some() => {}
                Some(level) if level.starts_with(own_level) && own.peek().is_none() => {}
                _ => return false,
            }
        }
        true
    }

    fn namespace(&self) -> String {
        format!("{TENANT_PREFIX}{}/", self.tenant)
    }

    fn flag(&self) -> String {
        format!("--mount-point {}", Notes::shell_word(&format!("{}={}", self.tenant, self.prefix)))
    }
}

/// `TENANT=PREFIX` on the command line.
impl std::str::FromStr for Mount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (tenant, prefix) = text.split_once('=').ok_or("it must be TENANT=PREFIX")?;
        if prefix.is_empty() || prefix.starts_with('$') || prefix.contains(['+', '#']) {
            return Err("the prefix must not be empty, start with $, or have a wildcard");
        }
        Ok(Self { prefix: prefix.into(), tenant: tenant.into() })
    }
}

/// `/sites/north/` becomes `sites-north`.
fn tenant_name(prefix: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "_.".contains(c) { c } else { '-' };
    let inner = prefix.trim_start_matches(|c: char| !c.is_ascii_alphanumeric());
    let name = String::from_iter(inner.trim_end_matches('/').chars().map(plain).take(MAX_STEM_LEN));
    if name.is_empty() { "tenant".into() } else { name }
}
