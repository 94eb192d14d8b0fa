//! Checks the names and rules that an operator gives the directory, by the API or in a file.

use std::sync::Arc;

use keelmq_protocol::{Namespace, TENANT_PREFIX, has_disallowed_character};
use keelmq_session::access::rule::{Permission, Rule};
use keelmq_storage::directory::{Name, Role};

const MAX_NAME_BYTES: usize = 256;
const MAX_ROLES_OF_USER: usize = 64;
const MAX_RULES: usize = 1000;
const MAX_ROLE_BYTES: usize = 64 << 10;

/// `what` is `user name`, `role name` or `client id`.
pub fn name(what: &str, text: &str) -> Result<Name, String> {
    let problem = match text {
        "" => "is empty",
        _ if text.len() > MAX_NAME_BYTES => "is longer than 256 bytes",
        _ if has_disallowed_character(text) => "has a control character",
        _ if text.starts_with(TENANT_PREFIX) => "starts with $tenant/; name the tenant apart",
        // A URL cannot have these as a part of its path.
        "." | ".." => "is only dots",
        _ => return Ok(text.into()),
    };
    Err(format!("the {what} {:?} {problem}", &text[..text.floor_char_boundary(80)]))
}

pub fn tenant(text: &str) -> Result<Name, String> {
    let quoted = &text[..text.floor_char_boundary(80)];
    let namespace = Namespace::new(text).map_err(|why| format!("{quoted:?}: {}", why.detail))?;
    Ok(namespace.tenant().into())
}

pub fn roles_of_user(names: &[impl AsRef<str>]) -> Result<Arc<[Name]>, String> {
    if names.len() > MAX_ROLES_OF_USER {
        return Err(format!("a user has at most {MAX_ROLES_OF_USER} roles"));
    }
    names.iter().map(|it| name("role name", it.as_ref())).collect()
}

pub fn check_role(Role { publish, subscribe, deny, .. }: &Role) -> Result<(), String> {
    let all = publish.iter().chain(subscribe).chain(deny);
    if all.clone().count() > MAX_RULES || all.map(String::len).sum::<usize>() > MAX_ROLE_BYTES {
        return Err(format!("a role has at most {MAX_RULES} rules, of 64 KiB in all"));
    }
    for (list, filters) in [("publish", publish), ("subscribe", subscribe), ("deny", deny)] {
        for filter in filters {
            let rule = Rule::new(Permission::Deny, filter, true);
            rule.map_err(|why| format!("{list} has {filter:?}, but {}", why.detail))?;
        }
    }
    Ok(())
}
