//! What the body of a login service's 200 says. Many services refuse with that status too.

use std::fmt;
use std::sync::Arc;

use keelmq_protocol::Namespace;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;

use super::rule::{Permission, Rule};

/// RabbitMQ's services may list these after `allow`. They grant nothing here.
const RABBITMQ_TAGS: [&str; 5] =
    ["administrator", "impersonator", "management", "monitoring", "policymaker"];

pub enum Answer {
    Yes(Terms),
    No,
    /// Why it is neither. This quotes no value, which could be a password.
    Unclear(String),
}

/// What a yes says of the client.
#[derive(Clone, Default)]
pub struct Terms {
    pub tenant: Option<Arc<str>>,
    /// `None` if the ACL file applies.
    pub rules: Option<Arc<[Rule]>>,
}

/// The fields of a JSON object, with the duplicates that a map would hide.
struct Fields(Vec<(String, Value)>);

impl Answer {
    pub fn read(body: &[u8]) -> Self {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii();
        let answer = match serde_json::from_slice(body) {
            Ok(Fields(fields)) => return Self::of_fields(&fields),
            Err(_) => str::from_utf8(body).ok().and_then(Self::of_text),
        };
        answer.unwrap_or_else(|| Self::Unclear("its body is neither a yes nor a no".into()))
    }

    fn of_text(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        match Vec::from_iter(text.split_ascii_whitespace())[..] {
            [] | ["ok"] => Some(Self::Yes(Terms::default())),
            ["allow", ref tags @ ..] if tags.iter().all(|tag| RABBITMQ_TAGS.contains(tag)) => {
                Some(Self::Yes(Terms::default()))
            }
            ["deny" | "ignore" | "false", ..] => Some(Self::No),
            _ => None,
        }
    }

    /// A yes counts only if every other field is known to take nothing back, or is enforced. EMQX's `acl` and
    /// `expire_at`, for example, are limits that the service expects us to enforce.
    fn of_fields(fields: &[(String, Value)]) -> Self {
        let (mut says_yes, mut says_no, mut doubt) = (false, false, None);
        let (mut seen, mut terms) = (foldhash::HashSet::default(), Terms::default());
        for (name, value) in fields {
            // Services written in Go send `Ok` and `Error`.
            let name = name.to_ascii_lowercase();
            match (&*name, value) {
                ("result", value) if value == "allow" || value == "ok" => says_yes = true,
                ("ok", Value::Bool(true)) => says_yes = true,
                ("result" | "ok", _) => says_no = true,
                ("error", value) if value == "" => {}
                ("is_superuser" | "client_attrs", _) | (_, Value::Null) => {}
                ("tenant" | "publish" | "subscribe" | "deny", value) => {
                    doubt = doubt.or(terms.add(&name, value).err());
                }
                _ => doubt = Some(format!("its yes has the field {name:.40}, which may limit it")),
            }
            if let Some(name) = seen.replace(name) {
                doubt = Some(format!("its body has the field {name:.40} twice"));
            }
        }
        match (says_yes, says_no) {
            (true, false) => doubt.map_or(Self::Yes(terms), Self::Unclear),
            (false, true) => Self::No,
            (true, true) => Self::Unclear("its body says both yes and no".into()),
            (false, false) => Self::Unclear("its body has no field \"result\" or \"ok\"".into()),
        }
    }
}

impl Terms {
    /// An error says what is wrong with the field.
    fn add(&mut self, field: &str, value: &Value) -> Result<(), String> {
        let permission = match field {
            "publish" => Permission::Write,
            "subscribe" => Permission::Read,
            "deny" => Permission::Deny,
            _ => {
                let namespace = Namespace::new(value.as_str().unwrap_or_default());
                let namespace =
                    namespace.map_err(|why| format!("its tenant is invalid: {}", why.detail))?;
                self.tenant = Some(namespace.tenant().into());
                return Ok(());
            }
        };
        let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let rule = |filter: &Value| Rule::new(permission, filter.as_str()?, true).ok();
        let added: Option<Vec<Rule>> = list.iter().map(rule).collect();
        let added = added.ok_or(format!("its field {field} is not a list of topic filters"))?;
        let known = self.rules.iter().flat_map(|rules| rules.iter().cloned());
        self.rules = Some(known.chain(added).collect());
        Ok(())
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}
