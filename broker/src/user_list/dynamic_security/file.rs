//! The plugin's JSON. An entry that the plugin would skip, or that its versions read differently,
//! is refused.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use serde::de::{DeserializeOwned, Error, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::MAX_NAME_BYTES;
use crate::auth::secrets::check_hash;

/// Mosquitto 2.1 caps priorities at this, in both directions.
const MAX_PRIORITY: i32 = 100_000;
/// The keys that have a say in access.
const KEYS: &str = "acls acltype allow allowwildcardsubs clientid clients defaultACLAccess disabled \
    encoded_password groupname groups iterations password priority publishClientReceive \
    publishClientSend rolename roles salt subscribe topic username";

pub struct File {
    /// Whether it has a key that only Mosquitto 2.1 and later write.
    pub is_from_2_1: bool,
    pub default_access: DefaultAccess,
    pub anonymous_group: Option<String>,
    pub clients: Vec<Client>,
    pub groups: Vec<Group>,
    pub roles: Vec<Role>,
}

/// The entries are parsed one by one, so that an error can name its own.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object with clients and roles")]
struct Outline<'a> {
    change_index: Option<IgnoredAny>,
    #[serde(default, rename = "defaultACLAccess")]
    default_access: DefaultAccess,
    anonymous_group: Option<String>,
    #[serde(borrow)]
    clients: Option<Vec<&'a RawValue>>,
    #[serde(borrow)]
    groups: Option<Vec<&'a RawValue>>,
    #[serde(borrow)]
    roles: Option<Vec<&'a RawValue>>,
    #[serde(flatten)]
    _other: OtherKeys,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DefaultAccess {
    #[serde(rename = "publishClientSend")]
    pub send: bool,
    #[serde(rename = "publishClientReceive")]
    pub receive: bool,
    pub subscribe: bool,
    pub unsubscribe: bool,
    #[serde(flatten)]
    _other: OtherKeys,
}

#[derive(Deserialize)]
pub struct Client {
    pub username: String,
    pub clientid: Option<String>,
    #[serde(default)]
    pub disabled: bool,
    #[serde(default)]
    pub roles: Vec<RoleLink>,
    // Of any type, as serde's error for a wrong one would quote the value.
    encoded_password: Option<Value>,
    password: Option<Value>,
    salt: Option<String>,
    iterations: Option<u32>,
    #[serde(flatten)]
    _other: OtherKeys,
}

#[derive(Deserialize)]
pub struct Group {
    pub groupname: String,
    #[serde(default)]
    pub roles: Vec<RoleLink>,
    #[serde(default)]
    pub clients: Vec<Member>,
    #[serde(flatten)]
    _other: OtherKeys,
}

#[derive(Deserialize)]
pub struct RoleLink {
    pub rolename: String,
    #[serde(default = "last")]
    pub priority: i32,
    #[serde(flatten)]
    _other: OtherKeys,
}

#[derive(Deserialize)]
pub struct Member {
    pub username: String,
    #[serde(default = "last")]
    pub priority: i32,
    #[serde(flatten)]
    _other: OtherKeys,
}

#[derive(Deserialize)]
pub struct Role {
    pub rolename: String,
    pub allowwildcardsubs: Option<bool>,
    #[serde(default)]
    pub acls: Vec<Acl>,
    #[serde(flatten)]
    _other: OtherKeys,
}

#[derive(Deserialize)]
pub struct Acl {
    pub acltype: String,
    pub topic: String,
    #[serde(default)]
    pub priority: i32,
    #[serde(default)]
    pub allow: bool,
    #[serde(flatten)]
    _other: OtherKeys,
}

/// They are ignored. But the plugin takes `Disabled` for `disabled`, so that must not be.
#[derive(Default)]
struct OtherKeys;

impl File {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let not_one = |cause: &str| format!("this is not a dynamic-security file: {cause}");
        let outline: Outline<'_> =
            serde_json::from_slice(bytes).map_err(|error| not_one(&error.to_string()))?;
        if outline.clients.is_none() && outline.roles.is_none() {
            return Err(not_one("it has neither \"clients\" nor \"roles\""));
        }
        let clients: Vec<Client> = entries("clients", "username", outline.clients, Client::check)?;
        let groups =
            entries("groups", "groupname", outline.groups, |it: &Group| Ok(&it.groupname))?;
        let roles = entries("roles", "rolename", outline.roles, |role: &Role| {
            check_name("its name", &role.rolename).map(|()| &*role.rolename)
        })?;
        Ok(Self {
            is_from_2_1: outline.change_index.is_some()
                || clients.iter().any(|client| client.encoded_password.is_some())
                || roles.iter().any(|role| role.allowwildcardsubs.is_some()),
            default_access: outline.default_access,
            anonymous_group: outline.anonymous_group,
            clients,
            groups,
            roles,
        })
    }

    /// Sorts the highest priority first.
    pub fn rank(&self, priority: i32) -> Reverse<i32> {
        Reverse(if self.is_from_2_1 {
            priority.clamp(-MAX_PRIORITY, MAX_PRIORITY)
        } else {
            priority
        })
    }
}

impl Client {
    /// As a password file has it.
    pub fn hash(&self) -> Result<Option<Box<str>>, String> {
        let hash = match (&self.encoded_password, &self.password, &self.salt, self.iterations) {
            (None, None, ..) => return Ok(None),
            (Some(Value::String(encoded)), ..) if encoded.starts_with('$') => encoded.clone(),
            (None, Some(Value::String(hash)), Some(salt), Some(iterations)) => {
                format!("$7${iterations}${salt}${hash}")
            }
            (Some(_), ..) => return Err("its encoded_password is not a known hash".into()),
            _ => return Err("its password must be a hash, with a salt and iterations".into()),
        };
        check_hash(&hash)?;
        Ok(Some(hash.into()))
    }

    fn check(&self) -> Result<&str, String> {
        check_name("its name", &self.username)?;
        self.clientid.iter().try_for_each(|id| check_name("its clientid", id))?;
        Ok(&self.username)
    }
}

impl<'de> Deserialize<'de> for OtherKeys {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        for key in BTreeMap::<String, IgnoredAny>::deserialize(input)?.keys() {
            if let Some(known) =
                KEYS.split(' ').find(|it| it != key && it.eq_ignore_ascii_case(key))
            {
                return Err(D::Error::custom(format!("write {key:?} as {known:?}")));
            }
        }
        Ok(Self)
    }
}

/// Puts an entry's place and name before the cause, as in `clients[3] "pump": …`.
pub fn blame(list: &str, index: usize, name: &str, cause: &str) -> String {
    let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
    format!("{list}[{index}] {name:?}: {cause}")
}

/// `check` returns the name of an entry, which is under `key`.
fn entries<T: DeserializeOwned>(
    list: &str,
    key: &str,
    raw: Option<Vec<&RawValue>>,
    check: impl Fn(&T) -> Result<&str, String>,
) -> Result<Vec<T>, String> {
    let mut names = HashSet::new();
    let mut parse = |text: &str| {
        if !text.starts_with('{') {
            return Err("it is not an object".into());
        }
        let entry = serde_json::from_str(text).map_err(|error| {
            // Its position counts from the start of the entry, and would mislead.
            let cause = error.to_string();
            cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause).to_string()
        })?;
        match names.insert(check(&entry)?.to_string()) {
            true => Ok(entry),
            false => Err("an earlier entry has this name too".to_string()),
        }
    };
    let parsed = raw.into_iter().flatten().enumerate().map(|(index, raw)| {
        parse(raw.get()).map_err(|cause| {
            let entry: Value = serde_json::from_str(raw.get()).unwrap_or_default();
            blame(list, index, entry[key].as_str().unwrap_or_default(), &cause)
        })
    });
    parsed.collect()
}

fn check_name(what: &str, name: &str) -> Result<(), String> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        return Err(format!(
            "{what} must have 1 to {MAX_NAME_BYTES} bytes, and no control character"
        ));
    }
    Ok(())
}

/// The priority of a role or a group that is given none.
fn last() -> i32 {
    -1
}
