//! The file of Mosquitto's dynamic-security plugin, as users and roles.
//!
//! The plugin goes through a client's roles by priority, and the first ACL that matches decides. Here
//! the order is of no account and a denial always wins. So a user keeps its roles only if they add up
//! to the same rights. Otherwise it gets one role that is worked out from all of them.
//!
//! Nobody may use a topic that the plugin kept from them. Whatever is narrowed has a note.

mod acls;
mod file;
mod rights;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use keelmq_storage::directory::{Name, Role, Row, User};

use self::acls::{Acls, Dialect};
use self::file::{Client, File, RoleLink};
use self::rights::{Effort, Rights};

const MAX_NAME_BYTES: usize = 256;
const MAX_ROLES: usize = 100_000;
const MAX_ROLES_OF_USER: usize = 64;
/// For clients without a role, if `defaultACLAccess` allows them anything.
const DEFAULT_ROLE: &str = "default-access";

/// What a file comes to.
#[derive(Debug)]
pub struct DynamicSecurity {
    /// The roles, and then the users.
    pub rows: Vec<Row>,
    /// What is narrowed or left out, a sentence each.
    pub notes: Vec<String>,
}

/// An error names the entry at fault, and quotes no password.
pub fn read(bytes: &[u8]) -> Result<DynamicSecurity, String> {
    let file = File::parse(bytes)?;
    let mut roles = Roles::of(&file, Effort::for_file(bytes.len()))?;
    let groups = groups_by_client(&file);
    let mut users = Vec::with_capacity(file.clients.len());
    for (index, client) in file.clients.iter().enumerate() {
        let groups = groups.get(&*client.username).into_iter().flatten().copied();
        let user = roles.user(client, [&client.roles[..]].into_iter().chain(groups));
        let user = user.map_err(|cause| file::blame("clients", index, &client.username, &cause))?;
        users.push(Row::User(client.username.as_str().into(), user));
    }
    let Roles { mut rows, mut notes, .. } = roles;
    if rows.len() > MAX_ROLES {
        return Err(format!("it comes to {} roles, and a cluster holds {MAX_ROLES}", rows.len()));
    }
    rows.append(&mut users);
    notes.extend(general_notes(&file));
    let mut seen = HashSet::new();
    notes.retain(|note| seen.insert(note.clone()));
    Ok(DynamicSecurity { rows, notes })
}

/// The file's roles, and those that are made for its clients.
struct Roles<'a> {
    file: &'a File,
    /// What applies when no ACL matches.
    defaults: Acls,
    known: HashMap<&'a str, KnownRole>,
    /// The roles to store for each order of the file's roles, and for whether `%u` can match.
    assigned: HashMap<(Vec<&'a str>, bool), Arc<[Name]>>,
    missing: HashSet<&'a str>,
    names: HashSet<Name>,
    rows: Vec<Row>,
    notes: Vec<String>,
    effort: Effort,
}

struct KnownRole {
    name: Name,
    acls: Acls,
    /// Of a client that has no other role.
    alone: Rights,
}

impl<'a> Roles<'a> {
    fn of(file: &'a File, effort: Effort) -> Result<Self, String> {
        let dialect = Dialect::of(file);
        let mut roles = Self {
            file,
            defaults: dialect.defaults(&file.default_access),
            known: HashMap::new(),
            assigned: HashMap::new(),
            missing: HashSet::new(),
            names: HashSet::new(),
            rows: Vec::new(),
            notes: Vec::new(),
            effort,
        };
        for (index, role) in file.roles.iter().enumerate() {
            let blame = |cause: String| file::blame("roles", index, &role.rolename, &cause);
            let (name, mut notes) = (Name::from(role.rolename.as_str()), Vec::new());
            let acls = dialect.acls(role, &mut notes).map_err(blame)?;
            let alone = Rights::of(&[&acls, &roles.defaults], &mut roles.effort).map_err(blame)?;
            notes.extend(alone.notes.iter().cloned());
            roles.add(name.clone(), alone.role.clone(), &notes);
            roles.known.insert(&role.rolename, KnownRole { name, acls, alone });
        }
        Ok(roles)
    }

    /// `lists` are its own roles, and then those of each group.
    fn user(
        &mut self,
        client: &Client,
        lists: impl Iterator<Item = &'a [RoleLink]>,
    ) -> Result<User, String> {
        let (name, order) = (&client.username, self.in_order(lists)?);
        let uses = |text| order.iter().any(|role| self.known[role].acls.mentions(text));
        // The plugin matches `%u` against one level, and a role would let it fill several.
        let drops_user = name.contains('/') && uses("%u");
        if name.contains(['+', '#']) && (uses("%u") || uses("%c")) {
            let why = "its name has a wildcard, so a rule with %c or %u grants it nothing";
            self.notes.push(format!("client {name:?}: {why}"));
        }
        let key = (order, drops_user);
        let roles = match self.assigned.get(&key) {
            Some(roles) => roles.clone(),
            None => {
                let roles = self.assign(&key.0, drops_user)?;
                self.assigned.entry(key).or_insert(roles).clone()
            }
        };
        Ok(User {
            roles,
            client_id: client.clientid.as_deref().map(Name::from),
            is_disabled: client.disabled,
            password: client.hash()?,
            ..User::default()
        })
    }

    /// As the plugin consults them. Like the plugin, it skips those that do not exist.
    fn in_order(
        &mut self,
        lists: impl Iterator<Item = &'a [RoleLink]>,
    ) -> Result<Vec<&'a str>, String> {
        let (mut order, mut seen) = (Vec::new(), HashSet::new());
        for list in lists {
            self.effort.spend(list.len())?;
            let mut listed = HashSet::new();
            let mut links = Vec::from_iter(list.iter().filter(|it| listed.insert(&it.rolename)));
            links.sort_by_key(|link| (self.file.rank(link.priority), &link.rolename));
            for RoleLink { rolename, .. } in links {
                if !self.known.contains_key(&**rolename) {
                    let note = || format!("role {rolename:?}: it is used, but does not exist");
                    self.notes.extend(self.missing.insert(rolename).then(note));
                } else if seen.insert(rolename) {
                    order.push(&**rolename);
                }
            }
        }
        Ok(order)
    }

    fn assign(&mut self, order: &[&str], drops_user: bool) -> Result<Arc<[Name]>, String> {
        let known = Vec::from_iter(order.iter().map(|name| &self.known[name]));
        let own = known.iter().map(|role| role.name.clone()).collect();
        let may_keep = !drops_user && (1..=MAX_ROLES_OF_USER).contains(&known.len());
        if may_keep && (known.len() == 1 || known.iter().all(|role| role.alone.is_independent)) {
            return Ok(own);
        }
        let mut acls = Vec::from_iter(known.iter().map(|role| role.acls.clone()));
        if drops_user {
            acls.iter_mut().for_each(|acls| acls.remove_all_with("%u"));
        }
        let acls = Vec::from_iter(acls.iter().chain([&self.defaults]));
        let Rights { role, notes, .. } = Rights::of(&acls, &mut self.effort)?;
        let parts = known.iter().map(|role| &role.alone.role);
        if may_keep && rights::sum(parts, &mut self.effort)? == role {
            let is_new = |it: &&String| !known.iter().any(|role| role.alone.notes.contains(it));
            let notes = notes.iter().filter(is_new);
            self.notes.extend(notes.map(|note| format!("roles {order:?} together: {note}")));
            return Ok(own);
        }
        if order.is_empty() && role == Role::default() {
            return Ok(own);
        }
        let name = self.unused_name(order);
        let origin = match order {
            [] => "it is new, and has what defaultACLAccess gave clients without a role".into(),
            _ => format!("it is new, and replaces {order:?} for clients with these in this order"),
        };
        self.add(name.clone(), role, &[vec![origin], notes].concat());
        Ok([name].into())
    }

    fn unused_name(&self, order: &[&str]) -> Name {
        let joined = if order.is_empty() { DEFAULT_ROLE.into() } else { order.join("+") };
        // The rest is room for a number, which no other role has.
        let stem = &joined[..joined.floor_char_boundary(MAX_NAME_BYTES - 24)];
        let (mut name, mut number) = (stem.to_string(), self.names.len());
        while self.names.contains(&*name) {
            number += 1;
            name = format!("{stem}-{number}");
        }
        name.into()
    }

    fn add(&mut self, name: Name, role: Role, notes: &[String]) {
        self.notes.extend(notes.iter().map(|note| format!("role {name:?}: {note}")));
        self.names.insert(name.clone());
        self.rows.push(Row::Role(name, role));
    }
}

/// For each client, the roles of each of its groups, from the group that is consulted first.
fn groups_by_client(file: &File) -> HashMap<&str, Vec<&[RoleLink]>> {
    let mut ranked: HashMap<&str, BTreeMap<_, &[RoleLink]>> = HashMap::new();
    for group in &file.groups {
        let mut listed = HashSet::new();
        for member in group.clients.iter().filter(|it| listed.insert(&it.username)) {
            let place = (file.rank(member.priority), &group.groupname);
            ranked.entry(&member.username).or_default().insert(place, &group.roles);
        }
    }
    ranked.into_iter().map(|(name, groups)| (name, groups.into_values().collect())).collect()
}

fn general_notes(file: &File) -> Vec<String> {
    let (defaults, mut notes) = (&file.default_access, Vec::new());
    if let Some(group) = &file.anonymous_group {
        notes.push(format!(
            "anonymousGroup {group:?}: left out, as only users have roles; an acl_file can give \
             anonymous clients their rights"
        ));
    }
    if file.groups.iter().any(|group| !group.clients.is_empty()) {
        notes.push("groups: there are none here, so each member has its groups' roles".into());
    }
    if defaults.send || (defaults.subscribe && defaults.receive) {
        let how = "each role includes it; of the $ topics it covers $SYS and those that ACLs name";
        notes.push(format!("defaultACLAccess: {how}"));
    }
    if !defaults.unsubscribe {
        notes.push("defaultACLAccess: a client may always unsubscribe".into());
    }
    let mut locked_out = file.clients.iter().filter(|client| client.hash() == Ok(None));
    if let Some(Client { username, .. }) = locked_out.next() {
        notes.push(format!(
            "clients without a password: {}, such as {username:?}; only a certificate logs them in",
            1 + locked_out.count()
        ));
    }
    notes
}
